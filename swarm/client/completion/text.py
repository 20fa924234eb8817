"""Tokens into text as they come, held back while a character or a stop string may be unfinished."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class Spelling:
    """`context` is the end of the text that this one continues, on which a first space may depend."""

    def __init__(self, tokenizer: Any, context: Sequence[int] = (), skip_special: bool = True) -> None:
        self._tokenizer, self._skip = tokenizer.backend_tokenizer, skip_special
        self._stream = DecodeStream(skip_special_tokens=skip_special)
        self._unspelt: list[int] = []
        for token in context:
            self.add(token)

    def add(self, token: int) -> str:
        text = self._stream.step(self._tokenizer, token) or ""
        self._unspelt = [] if text else [*self._unspelt, token]
        return text

    def rest(self) -> str:
        return str(self._tokenizer.decode(self._unspelt, skip_special_tokens=self._skip))


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = [stop for stop in stops if stop], ""
        self.is_hit = False

    def add(self, text: str, is_last: bool = False) -> str:
        """What is now sure to come before any stop string."""
        text = self._held + text
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_hit = True
            return text[: min(found)[1]]
        begun = (n for stop in self._stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        sure = len(text) - (0 if is_last else max(begun, default=0))
        self._held = text[sure:]
        return text[:sure]
