"""A conversation through the model's template, with the assistant's tokens marked.

Few templates mark what the assistant generates, and some render a turn differently once another follows it. So the
whole conversation is rendered again with one reply swapped for a marker: what differs is that reply.
"""

import datetime
import functools
import re
from os.path import commonprefix
from typing import Any

import jinja2

from swarm.data.formats import BadRow

_MARKER = "\ue000\ue001"  # private use: in no template, and no reply starts or ends with it


class ChatFormat:
    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        """`date` is what a template gets for today, so that a run's batches do not change overnight."""
        self._tokenizer, self._date = tokenizer, date

    def _render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, strftime_now=self._date.strftime
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from None

    @functools.cached_property
    def end_of_turn(self) -> str:
        """What closes a reply: a special token, or plain text if the template was written for another tokenizer."""
        rendered = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}])
        closing = rendered.partition(_MARKER)[2].strip()
        return next((token for token in self._special_tokens if closing.startswith(token)), closing)

    @functools.cached_property
    def _special_tokens(self) -> list[str]:
        return sorted((token for token in self._tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)

    @functools.cached_property
    def _closing(self) -> re.Pattern[str]:
        endings = [ending for ending in (self.end_of_turn, *self._special_tokens) if ending]
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, endings))})" if endings else "")

    def encode(self, record: dict[str, Any]) -> tuple[list[int], list[bool]]:
        """The token ids, and which of them are targets."""
        messages, tools = record["messages"], record["tools"]
        text = self._render(messages, tools)
        is_reply = bytearray(len(text) + 1)
        for index in range(record["first_target"], len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            swapped = [*messages[:index], {"role": "assistant", "content": _MARKER}, *messages[index + 1 :]]
            before, marker, after = self._render(swapped, tools).partition(_MARKER)
            if not marker:
                raise BadRow("the chat template leaves out the assistant's reply")
            start = len(before) if text.startswith(before) else len(commonprefix([before, text]))
            end = len(text) - (len(after) if text.endswith(after) else len(commonprefix([after[::-1], text[::-1]])))
            closing = self._closing.match(text, end)
            end = closing.end() if closing else end
            is_reply[start:end] = b"\1" * max(0, end - start)
        tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return tokens["input_ids"], [any(is_reply[a : max(b, a + 1)]) for a, b in tokens["offset_mapping"]]
