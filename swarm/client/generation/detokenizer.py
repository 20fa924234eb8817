"""Turns tokens into text as they come, and holds text back while a character or a stop string may be unfinished."""

import functools
from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class IncrementalDetokenizer:
    """Decodes one token at a time.

    The tokenizer's own stream raises when a stray byte changes the text before it, as it can with byte fallback.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int] = (), skip_special: bool = True) -> None:
        """`context` is the end of the text that this one continues, on which a first space may depend."""
        self._decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=skip_special)
        self._context = list(context)  # The latest tokens whose text has been returned.
        self._pending: list[int] = []
        while self._decode(self._context).startswith(_INCOMPLETE):
            del self._context[0]

    def add(self, token: int) -> str:
        """Return the new text, which is empty while a character is incomplete."""
        self._pending.append(token)
        text = self.pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context = self._pending
        self._pending = []
        return text

    def pending_text(self) -> str:
        """Return the text that is held back, complete or not."""
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        return self._decode(self._pending)


class StopChecker:
    """Finds the first stop string in a stream of text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.hit: str | None = None  # The stop string that was found.

    def add(self, new_text: str, is_last: bool = False) -> str:
        """Return the text that is now sure to come before any stop string."""
        if not self._stops:
            return new_text
        text = self._held + new_text
        hits = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if hits:
            # The one that ends first counts.
            _, start, self.hit = min((start + len(stop), start, stop) for start, stop in hits)
            return text[:start]
        end = len(text)
        if not is_last:
            end -= self._partial_stop_length(text)
        self._held = text[end:]
        return text[:end]

    def _partial_stop_length(self, text: str) -> int:
        """Return the length of the longest end of the text that begins a stop string."""
        longest = 0
        for stop in self._stops:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            if start >= 0:
                longest = max(longest, len(text) - start)
        return longest
