"""A helper process, which runs the front end's long jobs so that they do not hold its GIL.

The two exchange pickles over the helper's standard input and output. The helper ends when its input does.
"""

import functools
import os
import pickle
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import psutil

from swarm.errors import BadCall
from swarm.web.api.errors import ApiError
from swarm.web.api.prompter import Catalog, Prompter

# The kinds of message from a helper.
NEEDS_PROMPTER, RETURNED, REFUSED, FAILED = range(4)
_KEPT_PROMPTERS = 4
_MAX_MEMORY_BYTES = 4 << 30


def send(stream: IO[bytes], message: Any) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


class _Pipe:
    """The helper's end of its pipes."""

    def __init__(self) -> None:
        self.input = sys.stdin.buffer
        self.output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # Whatever a library prints must not pass for a message.
        self.prompter = functools.lru_cache(_KEPT_PROMPTERS)(self._fetch_prompter)

    def _fetch_prompter(self, key: str) -> Prompter:
        send(self.output, (NEEDS_PROMPTER, key))
        return pickle.load(self.input)


class _FetchedPrompters(Mapping[str, Prompter]):
    def __init__(self, keys: dict[str, str], pipe: _Pipe) -> None:
        self._keys = keys
        self._pipe = pipe

    def __getitem__(self, name: str) -> Prompter:
        return self._pipe.prompter(self._keys[name])

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _run_next_job(pipe: _Pipe) -> None:
    keys, aliases, function, arguments = pickle.load(pipe.input)
    try:
        send(pipe.output, (RETURNED, function(Catalog(_FetchedPrompters(keys, pipe), aliases), *arguments)))
    except (ApiError, BadCall) as error:
        send(pipe.output, (REFUSED, error))
    except Exception:
        send(pipe.output, (FAILED, traceback.format_exc()))


def main() -> None:
    if sys.platform == "linux":
        with suppress(psutil.Error, OSError, ValueError):  # A lower limit is in force.
            psutil.Process().rlimit(psutil.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    pipe = _Pipe()
    with suppress(EOFError, BrokenPipeError):
        while True:
            _run_next_job(pipe)


if __name__ == "__main__":
    main()
