"""Reads text that is still arriving.

The methods are generators, which yield when they need more text. Each decides only on text that it has seen or on the
end of the text, so no result depends on how the text was split.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from swarm.web.chat.formats import ANY_ID, lexemes

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
WHITESPACE = re.compile(r"\s*")
_ID = re.compile(r"\w*")
_IN_STRING = re.compile(r'[^"\\]*')
_ESCAPE = re.compile(r'\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\(?-i:u)d[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4})')
_LONGEST_ESCAPE = 12
_BETWEEN_SIGNS = re.compile(r'.[^"\[\]{}<,]*', re.DOTALL)


class TextReader:
    """A position in a growing text. Offsets count from that position, and looking ahead does not move it."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.is_complete = False

    def append(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def take(self, length: int) -> str:
        text = self.ahead(0, length)
        self._position += len(text)
        return text

    def ahead(self, start: int, end: int) -> str:
        return self._text[self._position + start : self._position + end]

    def peek(self, offset: int = 0) -> Reading[str]:
        """Return the character at an offset, which is empty past the end."""
        while self._position + offset >= len(self._text) and not self.is_complete:
            yield
        return self.ahead(offset, offset + 1)

    def run_end(self, characters: re.Pattern[str], offset: int = 0) -> Reading[int]:
        """Return where a run of characters of one class ends."""
        while True:
            offset += self._match_length(characters, offset)
            if self._position + offset < len(self._text) or self.is_complete:
                return offset
            yield

    def has(self, literal: str, offset: int = 0) -> Reading[bool]:
        while True:
            seen = self.ahead(offset, offset + len(literal))
            if seen == literal or self.is_complete or not literal.startswith(seen):
                return seen == literal
            yield

    def accept(self, literal: str) -> Reading[bool]:
        """Move past exactly this text, if it comes next."""
        is_next = yield from self.has(literal)
        if is_next:
            self.take(len(literal))
        return is_next

    def marker_end(self, markers: Sequence[str], offset: int = 0) -> Reading[int | None]:
        """Return the end of the first of these markers that stands at an offset, or None."""
        for marker in markers:
            end: int | None = offset
            for lexeme in lexemes(marker):
                if end is not None:
                    end = yield from self._lexeme_end(lexeme, end)
            if end is not None:
                return end
        return None

    def accept_marker(self, marker: str) -> Reading[bool]:
        """Move past a marker if it comes next, and past as much of its last whitespace as is there."""
        end = yield from self.marker_end([marker])
        if end is None:
            return False
        self.take(end)
        for space in marker[len(marker.rstrip()) :]:
            yield from self.accept(space)
        return True

    def skip_closer(self, marker: str) -> Reading[None]:
        """Move past whatever there is of a marker that the model may have shortened, or been cut off in."""
        if (yield from self.accept_marker(marker)):
            return
        for lexeme in lexemes(marker):
            start = yield from self.run_end(WHITESPACE)
            if (end := (yield from self._lexeme_end(lexeme, start))) is not None:
                self.take(end)
            elif self.is_complete and lexeme.startswith(self.ahead(start, start + len(lexeme))):
                self.take(start + len(lexeme))

    def until(self, literals: Sequence[str], emit: Emit) -> Reading[str]:
        """Emit the text before the first of these, and return that one without taking it. At the end it is empty."""
        initials = re.escape("".join(literal[0] for literal in literals))
        plain = re.compile(f"[^{initials}]*" if initials else r"(?s).*")
        while True:
            emit(self.take(self._match_length(plain)))
            character = yield from self.peek()
            if not character:
                return ""
            for literal in literals:
                if (yield from self.has(literal)):
                    return literal
            emit(self.take(1))

    def json_value(self, emit: Emit, quote: str = "") -> Reading[None]:
        """Emit the text of one JSON value, valid or not. Strings between two of `quote` come out as JSON's."""
        depth = 0
        while character := (yield from self.peek()):
            if character == '"':
                yield from self._json_string(emit)
            elif quote and (yield from self.accept(quote)):
                parts: list[str] = []
                yield from self.until([quote], parts.append)
                yield from self.accept(quote)
                emit(json.dumps("".join(parts), ensure_ascii=False))
            elif character == "<" or (depth == 0 and character in ",]}"):
                return
            elif character in "[]{}":
                depth += 1 if character in "[{" else -1
                emit(self.take(1))
            else:
                emit(self.take(self._match_length(_BETWEEN_SIGNS)))
                continue
            if depth == 0:
                return

    def string_contents(self, emit: Emit) -> Reading[None]:
        """Emit what the JSON string that comes next stands for. A wrong escape stays as it is."""
        self.take(1)
        while (character := (yield from self.peek())) not in ("", '"'):
            if character != "\\":
                emit(self.take(self._match_length(_IN_STRING)))
                continue
            if (yield from self.peek(1)) == "u":
                yield from self.peek(_LONGEST_ESCAPE)
            length = self._match_length(_ESCAPE)
            emit(json.loads(f'"{self.take(length)}"') if length else self.take(2))
        self.take(1)

    def _json_string(self, emit: Emit) -> Reading[None]:
        emit(self.take(1))
        while character := (yield from self.peek()):
            if character == "\\":
                yield from self.peek(1)
                emit(self.take(2))
            elif character == '"':
                emit(self.take(1))
                return
            else:
                emit(self.take(self._match_length(_IN_STRING)))

    def _lexeme_end(self, lexeme: str, offset: int) -> Reading[int | None]:
        offset = yield from self.run_end(WHITESPACE, offset)
        if lexeme == ANY_ID:
            return (yield from self.run_end(_ID, offset))
        is_there = yield from self.has(lexeme, offset)
        return offset + len(lexeme) if is_there else None

    def _match_length(self, pattern: re.Pattern[str], offset: int = 0) -> int:
        match = pattern.match(self._text, self._position + offset)
        return match.end() - match.start() if match else 0
