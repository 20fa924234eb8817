"""Errors whose message is written for the user."""

import re

GROUP_FAILED = "its device group failed: "  # Such a worker's stream closes before it can say why.
RANK_OUT_OF_MEMORY = "ran out of memory"


class SwarmError(Exception):
    """The run cannot go on. The command prints the message and exits with status 1."""


class InputError(SwarmError):
    """Something that the user supplied is wrong. The command exits with status 2."""


class BadCall(InputError, ValueError):
    """A model was asked for something that is wrong, or that remote blocks cannot do."""


class MissingBlocks(SwarmError, TimeoutError):
    """No worker took these blocks before the call's deadline. The call can be made again."""

    def __init__(self, message: str, blocks: list[range]) -> None:
        super().__init__(message)
        self.blocks = blocks


class BadRow(Exception):
    """What is wrong with one row of data, or with one conversation."""


class DamagedCheckpoint(SwarmError):
    """A checkpoint's files are not what its manifest says."""

    def __init__(self, folder: str, file: str, problem: str) -> None:
        super().__init__(f"checkpoint {folder} is damaged: {file} {problem}")
        self.folder = folder
        self.file = file


def without_secrets(text: str) -> str:
    """Take passwords and signatures out of any URL in a text."""
    return re.sub(r"(://[^\s?\"]*)\?[^\s\"]*=[^\s\"]*", r"\1", re.sub(r"://[^/\s@\"]*:[^/\s@\"]*@", "://", text))


def describe(error: BaseException) -> str:
    """Return an error as one line."""
    text = without_secrets(" ".join(str(error).split())[:4000])
    if isinstance(error, SwarmError):  # It may quote another error's line, and end with the place of its traceback.
        return text[:1500]
    return f"{type(error).__name__}: {text[:600]}"
