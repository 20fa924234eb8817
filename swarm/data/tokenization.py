"""From rows to sequences of token ids with labels."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from swarm.data.chat.conversation import Conversation
from swarm.data.chat.targets import RenderedChat, render_for_training
from swarm.data.chat.template import ChatFormat
from swarm.data.example import Example
from swarm.data.loss_columns import with_values
from swarm.data.rows import Record, Row
from swarm.errors import BadRow, InputError
from swarm.model.labels import IGNORED

_ROWS_AT_ONCE = 256  # The tokenizer's results take about a hundred times the memory of the ids.


class Tokenized(NamedTuple):
    """One row's ids and labels, before they are truncated."""

    ids: list[int]
    labels: list[int]


@dataclass
class Encoded:
    """The sequences that some rows give, and what became of the rows that give none."""

    examples: list[Example] = field(default_factory=list)
    truncated: int = 0
    without_targets: int = 0  # These rows are skipped.
    bad: list[str] = field(default_factory=list)
    leftover: Example | None = None  # The last of the text, which is too short to fill one more sequence.
    longest: int = 0  # The tokens of the longest row, before it was truncated.
    desirable: int = 0  # This many of KTO's examples are labelled good.
    # These three count rows.
    chats: int = 0
    warnings: Counter[str] = field(default_factory=Counter)
    ignored_columns: Counter[str] = field(default_factory=Counter)


class Encoder:
    """Tokenizes rows into sequences of up to `seq_len` tokens."""

    def __init__(
        self, tokenizer: Any, seq_len: int, vocabulary: int, chat: ChatFormat | None, closes_chats: bool = False
    ) -> None:
        """With `closes_chats`, the model also learns to follow a chat's last reply with its end-of-text token."""
        self._given_tokenizer = tokenizer
        self.seq_len = seq_len
        self._vocabulary = vocabulary
        self._chat = chat
        self._closes_chats = closes_chats

    @property
    def _tokenizer(self) -> Any:
        if self._given_tokenizer is None:
            raise InputError("the model has no tokenizer, so rows must hold input_ids")
        return self._given_tokenizer

    def encode(self, rows: Sequence[Row]) -> Encoded:
        """Pack text into full sequences, and make one sequence of any other row."""
        result = Encoded()
        documents = [np.empty(0, np.int32)]
        remarks = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            texts: list[tuple[Record, str]] = []
            others: list[tuple[Record, str]] = []
            for record, where, warnings, ignored_columns in rows[start : start + _ROWS_AT_ONCE]:
                if warnings or ignored_columns:
                    remarks.append((warnings, ignored_columns))
                if isinstance(record, BadRow):
                    result.bad.append(f"{where}: {record}")
                else:
                    (texts if "text" in record else others).append((record, where))
            self._add_examples(others, result)
            documents += self._checked_documents(texts, result)
        self._pack(np.concatenate(documents), result)
        for (warnings, ignored_columns), count in Counter(remarks).items():
            result.warnings.update(dict.fromkeys(warnings, count))
            result.ignored_columns.update(dict.fromkeys(ignored_columns, count))
        return result

    def _array(self, ids: list[int]) -> np.ndarray:
        array = np.array(ids, np.int32)
        if array.max(initial=0) >= self._vocabulary:
            raise BadRow(f"the tokenizer gives id {array.max()}, outside the model's vocabulary of {self._vocabulary}")
        return array

    # Plain text.

    @functools.cached_property
    def _opening(self) -> list[int]:
        """The beginning-of-sequence token, if the tokenizer puts one there."""
        first = self._tokenizer("a")["input_ids"][:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    @functools.cached_property
    def _closing(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._opening else self._opening + ids

    def _closed(self, ids: list[int], text: str) -> list[int]:
        is_closed = self._closing and self._closing[0] in ids[-3:] and text.rstrip().endswith(self._end_of_text)
        return ids if is_closed else ids + self._closing

    @functools.cached_property
    def _end_of_text(self) -> str:
        return self._tokenizer.eos_token or ""

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    @functools.cached_property
    def _line_break(self) -> list[int]:
        """A line break's ids, if the tokenizer adds a space before any text as SentencePiece does. Otherwise none."""
        line_break, alone, following = self._tokenize(["\n", "a", "\na"])
        return line_break if following[: len(line_break)] == line_break and following != line_break + alone else []

    def _tokenize_parts(self, texts: list[str], continue_others: list[bool]) -> list[list[int]]:
        """Tokenize texts, with no space added to those that continue another."""
        if not any(continue_others) or not (line_break := self._line_break):
            return self._tokenize(texts)
        parts = self._tokenize(
            ["\n" * continues + text for text, continues in zip(texts, continue_others, strict=True)]
        )
        for index in itertools.compress(range(len(texts)), continue_others):
            is_separate = parts[index][: len(line_break)] == line_break
            parts[index] = parts[index][len(line_break) :] if is_separate else self._tokenize([texts[index]])[0]
        return parts

    def _documents(self, records: list[Record]) -> list[list[int]]:
        texts = [record["text"] for record in records]
        documents = self._tokenize_parts(texts, [not record["opens"] for record in records])
        for index, record in enumerate(records):
            if record["opens"]:
                documents[index] = self._opened(documents[index])
            if record["closes"]:
                documents[index] = self._closed(documents[index], record["text"])
        return documents

    def _checked_documents(self, texts: list[tuple[Record, str]], result: Encoded) -> list[np.ndarray]:
        documents = []
        for (_, where), ids in zip(texts, self._documents([record for record, _ in texts]), strict=True):
            try:
                documents.append(self._array(ids))
            except BadRow as problem:
                result.bad.append(f"{where}: {problem}")
        return documents

    def _pack(self, stream: np.ndarray, result: Encoded) -> None:
        full = len(stream) - len(stream) % self.seq_len
        result.examples += [Example(ids, ids) for ids in stream[:full].reshape(-1, self.seq_len)]
        rest = stream[full:]
        if len(rest) > 1:  # A single token has no target.
            result.leftover = Example(rest, rest)

    # Rows that are one sequence each.

    def _add_examples(self, rows: list[tuple[Record, str]], result: Encoded) -> None:
        for (record, where), tokenized in zip(rows, self._examples([row[0] for row in rows], result), strict=True):
            try:
                example = self._sequence(tokenized, record, where)
            except BadRow as problem:
                result.bad.append(f"{where}: {problem}")
                continue
            assert isinstance(tokenized, Tokenized)
            self._count(record, len(tokenized.ids), result)
            # Whoever prepared ids counts on each row's place. An empty column has no shape to go with the others'.
            if ("input_ids" in record and not example.per_target) or example.targets:
                result.examples.append(example)
            else:
                result.without_targets += 1

    def _sequence(self, tokenized: Tokenized | BadRow, record: Record, where: str) -> Example:
        """Return a row's sequence, truncated, with any values that the row has for the loss."""
        if isinstance(tokenized, BadRow):
            raise tokenized
        has_values = "per_target" in record
        length = None if has_values else self.seq_len
        ids = self._array(tokenized.ids[:length])
        labels = ids if tokenized.labels is tokenized.ids else np.array(tokenized.labels[:length], np.int32)
        example = Example(ids, labels, where)
        return with_values(example, record).truncated(self.seq_len) if has_values else example

    def _count(self, record: Record, tokens: int, result: Encoded) -> None:
        result.truncated += tokens > self.seq_len
        result.longest = max(result.longest, tokens)
        result.chats += "messages" in record

    def _examples(self, records: list[Record], result: Encoded) -> list[Tokenized | BadRow]:
        """Tokenize rows in their order. Those of one kind go to the tokenizer together."""
        pairs = iter(self._pairs([record for record in records if "prompt" in record]))
        chats = iter(self._chats([record for record in records if "messages" in record], result))
        examples: list[Tokenized | BadRow] = []
        for record in records:
            if "input_ids" in record:
                examples.append(Tokenized(record["input_ids"], record["labels"] or record["input_ids"]))
            elif "skipped" in record:
                examples.append(Tokenized([], []))
            else:
                examples.append(next(pairs if "prompt" in record else chats))
        return examples

    def _pairs(self, records: list[Record]) -> list[Tokenized]:
        """A prompt is tokenized alone, as it is at inference."""
        prompts = self._tokenize([record["prompt"] for record in records])
        texts = [record["completion"] for record in records]
        completions = self._tokenize_parts(texts, [bool(record["prompt"]) for record in records])
        examples = []
        for prompt, completion, text in zip(prompts, completions, texts, strict=True):
            completion = self._closed(completion, text)
            ids = self._opened(prompt + completion)
            examples.append(Tokenized(ids, [IGNORED] * (len(ids) - len(completion)) + completion))
        return examples

    def _chats(self, records: list[Record], result: Encoded) -> list[Tokenized | BadRow]:
        rendered: list[RenderedChat | BadRow] = []
        for record in records:
            try:
                rendered.append(self._render(record, result))
            except BadRow as problem:
                rendered.append(problem)
        texts = [chat.text for chat in rendered if isinstance(chat, RenderedChat)]
        if not texts:
            return [problem for problem in rendered if isinstance(problem, BadRow)]
        tokens = self._tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False, verbose=False
        )
        each = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
        return [chat if isinstance(chat, BadRow) else _labelled(chat, *next(each)) for chat in rendered]

    def _render(self, record: Record, result: Encoded) -> RenderedChat:
        if self._chat is None:
            name = self._tokenizer.__class__.__name__
            raise InputError(f"the data has chats, but the model's {name} has no template: set data.chat_template")
        conversation = Conversation(record["messages"], record["tools"], record["options"])
        chat = render_for_training(self._chat.template(bool(record["tools"])), conversation, record["targets"])
        result.warnings.update(chat.warnings)
        if self._closes_chats and chat.targets and len(conversation.turns) - 1 in record["targets"]:
            text = chat.text + self._end_of_text
            return chat._replace(text=text, targets=[*chat.targets, (chat.targets[-1][1], len(text))])
        return chat


def _labelled(chat: RenderedChat, ids: list[int], offsets: list[tuple[int, int]]) -> Tokenized:
    """A token is a target if any of its characters is."""
    labels = [IGNORED] * len(ids)
    for start, end in chat.targets:
        first = bisect.bisect_right(offsets, start, key=lambda offset: max(offset[1], offset[0] + 1))
        last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
        if start < end:
            labels[first:last] = ids[first:last]
    return Tokenized(ids, labels)
