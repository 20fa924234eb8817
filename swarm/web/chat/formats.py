"""The text that a model writes around its reasoning, its answer and its tool calls.

Each piece is a marker: the text exactly as the template writes it. A grammar requires that text, and the parser takes
it with any whitespace between its lexemes.
"""

import functools
import re
from dataclasses import dataclass

ANY_ID = "\0"  # In a marker, this stands for a call's id or number.
NAME_PATTERN = r"[A-Za-z0-9_.-]"
_LEXEME = re.compile(r"<[^<>\s\0]{1,48}>|\[/?[A-Z][A-Z_]{1,30}\]|</?[^\s<>=\"\0]+|\w+|\S")


@functools.lru_cache(maxsize=1024)
def lexemes(marker: str) -> tuple[str, ...]:
    """Split a marker into tags, words and single signs."""
    return tuple(_LEXEME.findall(marker))


def trigger(marker: str) -> str:
    """Return a marker's first lexeme, which is what ends the free text before it."""
    return next(iter(lexemes(marker)), "")


def after_trigger(marker: str) -> str:
    return marker.lstrip().removeprefix(trigger(marker))


def common_start(first: str, second: str) -> str:
    """Return the whole lexemes with which both texts begin, and the whitespace that follows them in both."""
    end = 0
    for one, other in zip(_LEXEME.finditer(first), _LEXEME.finditer(second), strict=False):
        if first[: one.end()] != second[: other.end()]:
            break
        end = one.end()
    while first[end : end + 1].isspace() and first[end] == second[end : end + 1]:
        end += 1
    return first[:end]


@dataclass(frozen=True)
class Enclosure:
    """The markers before and after a piece of text. Either may be empty."""

    open: str = ""
    close: str = ""


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that are written one by one, as a key and a value between markers, with strings unescaped."""

    first_key: str  # This comes before the first key.
    next_key: str  # This comes before each later key.
    string: Enclosure  # It opens right after the key.
    other: Enclosure  # The same for a value that is not a string.

    @property
    def marks_strings(self) -> bool:
        """Whether the text shows which values are strings. Otherwise only the tool's schema does."""
        return self.string.open != self.other.open


@dataclass(frozen=True)
class CallFormat:
    """Calls are `start` NAME `middle` ARGUMENTS, then `between` NAME `middle` ARGUMENTS and so on, then `end`.

    Each lists the ways in which models write it, the longest last. A grammar requires the first way.
    """

    start: tuple[str, ...]
    middle: tuple[str, ...]
    between: tuple[str, ...]  # It is empty if a turn has at most one call.
    end: tuple[str, ...]
    tagged: TaggedArguments | None = None  # Without this, the arguments are a JSON object.

    @property
    def is_bare(self) -> bool:
        """Whether a call begins as any JSON does, and so counts only at the start of an answer."""
        return trigger(self.start[0]) in ("{", "[")


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is optional reasoning, then an answer, then calls."""

    reasoning: Enclosure | None = None
    answer: Enclosure = Enclosure()
    calls: CallFormat | None = None
    has_channels: bool = False  # The reply is a series of messages with headers, as in OpenAI's harmony format.

    def markers(self, with_calls: bool) -> list[str]:
        enclosures = [self.answer, self.reasoning or Enclosure()]
        texts: list[str] = []
        if with_calls and (calls := self.calls):
            texts += [*calls.start, *calls.middle, *calls.between, *calls.end]
            if calls.tagged:
                texts += [calls.tagged.first_key, calls.tagged.next_key]
                enclosures += [calls.tagged.string, calls.tagged.other]
        return texts + [marker for each in enclosures for marker in (each.open, each.close)]


# These models put a call's recipient after the channel, where their template puts it before.
HARMONY = ReplyFormat(
    reasoning=Enclosure("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer=Enclosure("<|channel|>final<|message|>"),
    calls=CallFormat(("<|channel|>commentary to=functions.",), (" <|constrain|>json<|message|>",), (), ("",)),
    has_channels=True,
)
