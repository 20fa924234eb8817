"""Rows in a standard form, whatever the file's format and the columns' names."""

import json
import string
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, Protocol

from swarm.data.cells import Cells, as_list, as_object, as_text, brief, is_empty, is_null, normalized
from swarm.data.chat.conversation import WeightedTurn, are_listed_in, read_tools, read_turns
from swarm.data.chat.template import RESERVED_OPTIONS
from swarm.data.formats import FileRange, Passage, Position, read_entries
from swarm.data.loss_columns import LossColumns, stored_bytes
from swarm.errors import BadRow
from swarm.model.labels import IGNORED

Record = dict[str, Any]
SKIPPED = {"skipped": True}  # The record of a row that is not to be trained on.

MESSAGES = "messages", "conversations", "conversation"
ANSWERS = "output", "response"  # These are Alpaca's and Dolly's names.
_CONTEXTS = "input", "context"
_TOOLS = "tools", "functions"
_MASKS = "completion_mask", "assistant_masks", "loss_mask"
VERDICTS = "label", "kto_tag"
PREFERRED = "chosen", "preferred_output"
_KNOWN = {
    *("input_ids", "labels", "attention_mask", "prompt", "completion", "text", "instruction", "history", "system"),
    *("chat_template_kwargs", *MESSAGES, *ANSWERS, *_CONTEXTS, *_TOOLS, *_MASKS, *VERDICTS, *PREFERRED),
}
_KINDS = ("input_ids",), ("messages",), ("prompt", "completion"), ("text",), ("instruction", "output")
_PARAGRAPH = "\n\n"


class Row(NamedTuple):
    """One row of a corpus in its standard form, its place for error messages, and what of it is not used."""

    record: Record | BadRow
    where: str
    warnings: tuple[str, ...] = ()
    ignored_columns: tuple[str, ...] = ()

    @property
    def weight(self) -> int:
        """The row's approximate size in bytes, which is the same for every way of storing it."""
        if isinstance(self.record, BadRow):
            return 64
        return _weight(self.record) + stored_bytes(self.record)


def _weight(record: Record) -> int:
    if "input_ids" in record:
        return 32 + 4 * len(record["input_ids"])
    if "messages" in record:
        return sum(32 + len(message["content"]) for message in record["messages"]) + record.get("other_bytes", 0)
    if "answers" in record:
        return sum(map(_weight, record["answers"]))
    return 32 + sum(len(value) for value in record.values() if isinstance(value, str))


class Reader(Protocol):
    def read(self, file_range: FileRange, start: Position | None = None) -> Iterator[tuple[Row, Position]]:
        """Yield rows with the position after each. Rows of empty text are passed over, like blank lines."""


class RowReader:
    """Reads a file's rows, and brings each into the standard form of its kind: ids, a chat, a prompt or text."""

    more_columns: tuple[str, ...] = ()  # A subclass reads these too.

    def __init__(
        self,
        columns: Mapping[Any, str],
        vocabulary: int,
        chat_template: str = "",
        prompts_as_chat: bool = False,
        prompt_template: str | None = None,
        loss_columns: LossColumns | None = None,
    ) -> None:
        """`chat_template` is the source of the model's, if it has one."""
        self._columns = {name: normalized(stored) for name, stored in columns.items()}
        self._vocabulary = vocabulary
        self._chat_template = chat_template
        self._prompts_as_chat = prompts_as_chat
        parts = string.Formatter().parse(prompt_template or "")
        self._prompt_parts = [(text, field and normalized(field)) for text, field, _, _ in parts]
        self._wanted = {*_KNOWN, *self._columns.values(), *(field for _, field in self._prompt_parts)}
        self._loss_columns = loss_columns if loss_columns and loss_columns.names else None
        self._wanted.update(self.more_columns, map(normalized, loss_columns.names if loss_columns else ()))
        self._kinds = [kind for kind in _KINDS if any(name in columns for name in kind)] or list(_KINDS)
        readers: dict[str, tuple[Any, ...]] = {
            "input_ids": (self._tokens, ("input_ids",)),
            "messages": (self._messages, MESSAGES),
            "prompt": (self._prompt_and_completion, ("prompt",), ("completion",)),
            "text": (_document, ("text",)),
            "instruction": (self._instruction, ("instruction",), ANSWERS),
        }
        self._readers = [readers[kind[0]] for kind in self._kinds]  # Each has the names that its cells may have.

    def read(self, file_range: FileRange, start: Position | None = None) -> Iterator[tuple[Row, Position]]:
        for value, place, after in read_entries(file_range, start, lambda name: normalized(name) in self._wanted):
            where = f"{file_range.file.path}, {place}"
            try:
                row = self._row(value, where, is_table=file_range.file.format == "csv")
            except BadRow as problem:
                yield Row(problem, where), after
                continue
            assert isinstance(row.record, dict)
            if "text" not in row.record or row.record["text"].strip():
                yield row, after

    def _row(self, value: Any, where: str, is_table: bool = False) -> Row:
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, Passage):
            if type(self) is not RowReader or self._loss_columns:
                raise BadRow("the objective needs rows with columns; plain text fits objective sft")
            return Row(value._asdict(), where)
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object with named columns, not {brief(value)}")
        cells = Cells(value, self._columns, is_table)
        record = self._record(cells)
        if self._loss_columns and record != SKIPPED:
            record = record | self._loss_columns.read(cells, self._vocabulary)
            if "text" in record:
                raise BadRow("rows of text are packed together, so they cannot have columns for the loss")
        ignored = tuple(name for name, cell in cells.unused.items() if not is_empty(cell)) if cells.unused else ()
        return Row(record, where, tuple(cells.warnings), ignored)

    def _record(self, cells: Cells) -> Record:
        """Return a row's standard form. The readers of other objectives replace this."""
        read = self._reader_of(cells)
        if read is None:
            _refuse_preferences(cells)
            alternatives = [" and ".join(self._columns.get(name, name) for name in kind) for kind in self._kinds]
            raise BadRow(
                f"it needs {', or '.join(alternatives)}, but has {cells.present}; "
                f"data.columns maps other names, and data.prompt_template joins several"
            )
        record = read(cells)
        if ("messages" in record or "prompt" in record) and _is_labelled_bad(cells):
            cells.warnings.append("rows whose label is false are skipped")
            return SKIPPED
        return record

    def _reader_of(self, cells: Cells) -> Callable[[Cells], Record] | None:
        """Return the method for the first kind of row that has all of its cells, and a value in one of them."""
        if self._prompt_parts:
            return self._templated_pair
        blank = None
        for read, *columns in self._readers:
            values = [cells.peek(*names) for names in columns]
            if None not in values:
                if not all(map(is_empty, values)):
                    return read
                blank = blank or read
        return blank

    # Prompts.

    def _instruction(self, cells: Cells) -> Record:
        prompt, as_chat = self._instruction_prompt(cells)
        return self._pair(cells, prompt, cells.take_text(*ANSWERS), as_chat)

    def _instruction_prompt(self, cells: Cells) -> tuple[str, bool]:
        """Return the prompt, and whether it is a chat's."""
        prompt = _with_context(cells.take_text("instruction"), cells)
        return (prompt, True) if self._chat_template else (prompt + _PARAGRAPH, False)

    def _templated_prompt(self, cells: Cells) -> str:
        stored = dict(cells.unused)
        prompt = ""
        for text, field in self._prompt_parts:
            prompt += text
            if field and field not in stored:
                raise BadRow(f"data.prompt_template needs {field!r}, but the row has {', '.join(stored)[:300]}")
            if field and not is_null(stored[field]):
                prompt += as_text(stored[field], field)
                cells.hide(field)
        return prompt

    def _templated_pair(self, cells: Cells) -> Record:
        prompt = self._templated_prompt(cells)
        names = ("completion",) if "completion" in self._columns else ("completion", *ANSWERS)
        if cells.peek(*names) is None:
            _refuse_preferences(cells)
            wanted = self._columns.get("completion", " or ".join(names))
            raise BadRow(f"data.prompt_template needs {wanted} as the answer; data.columns maps another to completion")
        return self._pair(cells, prompt, cells.take_text(*names), self._prompts_as_chat)

    def _prompt_and_completion(self, cells: Cells) -> Record:
        return self._pair(cells, self._stated_prompt(cells), turns_or_text(cells, "completion"), self._prompts_as_chat)

    def _stated_prompt(self, cells: Cells) -> Any:
        prompt = turns_or_text(cells, "prompt")
        if isinstance(prompt, str) and self._columns.get("prompt") == "instruction":
            return _with_context(prompt, cells)
        return prompt

    def _pair(self, cells: Cells, prompt: Any, completion: Any, as_chat: bool) -> Record:
        """Return the record of a prompt and its completion, each of which is text or a list of turns."""
        if isinstance(completion, str) and not completion.strip():
            cells.warnings.append("rows with an empty completion are skipped")
            return SKIPPED
        history = _history(cells) if self._chat_template else []
        if isinstance(prompt, str) and isinstance(completion, str) and not (as_chat or history):
            system = cells.take_text("system")
            return {"prompt": system + _PARAGRAPH + prompt if system else prompt, "completion": completion}
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        elif len(completion) > len(prompt) and self._repeats(completion, prompt):
            completion = completion[len(prompt) :]
        return self._chat(cells, history + prompt + completion, first_target=len(history + prompt))

    def _repeats(self, completion: list[Any], prompt: list[Any]) -> bool:
        """Whether a completion is the whole conversation, as the answers of many preference sets are."""
        return read_turns(completion[: len(prompt)], self._chat_template) == read_turns(prompt, self._chat_template)

    # Chats.

    def _messages(self, cells: Cells) -> Record:
        return self._chat(cells, cells.take(*MESSAGES), first_target=0)

    def _chat(self, cells: Cells, stored_turns: Any, first_target: int) -> Record:
        tools = None if is_empty(cell := cells.take(*_TOOLS)) else read_tools(cell)
        weighted = read_turns(stored_turns, self._chat_template, tools)
        if weighted[-1].turn["role"] != "assistant":
            _refuse_preferences(cells)
        system = cells.peek("system")
        opening = weighted[0].turn
        if not is_empty(system) and (opening["role"] != "system" or opening["content"] == system):
            system_turn = WeightedTurn({"role": "system", "content": cells.take_text("system")}, None)
            if opening["role"] != "system":
                weighted.insert(0, system_turn)
                first_target += 1
        targets = []
        for index, (turn, weight) in enumerate(weighted):
            is_reply = turn["role"] == "assistant" and index >= first_target and weight is not False
            if is_reply and not (turn["content"].strip() or turn.keys() & {"tool_calls", "reasoning_content"}):
                cells.warnings.append("empty replies are not trained on")
            elif is_reply:
                targets.append(index)
            elif weight:
                cells.warnings.append("a weight of 1 is ignored on a turn that is not a reply to be trained on")
        turns = [turn for turn, _ in weighted]
        if tools and turns[0]["role"] == "system" and are_listed_in(turns[0]["content"], tools):
            cells.warnings.append("the system turn lists the tools too, so the prompt has them twice")
        other_bytes = sum(len(repr(turn)) - len(turn["content"]) for turn in turns if len(turn) > 2)
        record = {"messages": turns, "tools": tools, "options": _template_options(cells), "targets": targets}
        return record | {"other_bytes": other_bytes + (len(repr(tools)) if tools else 0)}

    # Token ids.

    def _tokens(self, cells: Cells) -> Record:
        ids = self._integers(cells.take("input_ids"), "input_ids", set())
        if ids and not cells.unused:
            return {"input_ids": ids, "labels": None}
        labels = None
        if not is_empty(cell := cells.take("labels")):
            labels = self._integers(cell, "labels", {IGNORED})
            if len(labels) != len(ids):
                raise BadRow(f"{len(labels)} labels for {len(ids)} input_ids")
        for name in _MASKS:
            if name in cells.unused and (mask := _mask(cells, name, len(ids))):
                labels = [label if keep else IGNORED for label, keep in zip(labels or ids, mask, strict=True)]
        if mask := _mask(cells, "attention_mask", len(ids)):  # The row was saved with its padding.
            ids = list(compress(ids, mask))
            labels = labels and list(compress(labels, mask))
        if not ids:
            raise BadRow("input_ids is empty")
        return {"input_ids": ids, "labels": labels}

    def _integers(self, cell: Any, name: str, also: set[int]) -> list[int]:
        """Return a list of token ids. It may hold the values in `also` too."""
        values = as_list(cell, name)
        if set(map(type, values)) - {int}:
            wrong = next(value for value in values if type(value) is not int)
            raise BadRow(f"{name} must hold whole numbers, not {brief(wrong)}")
        distinct = set(values) - also if also else values
        for extreme in (min(distinct, default=0), max(distinct, default=0)):
            if not 0 <= extreme < self._vocabulary:
                raise BadRow(f"{name} has {extreme}, outside the model's vocabulary of {self._vocabulary}")
        return values


def _mask(cells: Cells, name: str, length: int) -> list[Any] | None:
    if is_empty(cell := cells.take(name)):
        return None
    mask = as_list(cell, name)
    if len(mask) != length:
        raise BadRow(f"{len(mask)} values of {name} for {length} input_ids")
    if name in _MASKS and mask.count(0) + mask.count(1) < length:
        raise BadRow(f"{name} must hold only 0 and 1")
    return mask


def _document(cells: Cells) -> Record:
    return {"text": cells.take_text("text"), "opens": True, "closes": True}


def turns_or_text(cells: Cells, name: str, *other_names: str) -> Any:
    cell = cells.take(name, *other_names)
    if cells.is_table and name in ("chosen", "rejected") and cell.startswith(('{"role"', '{"from"')):
        cell = as_object(cell, name)
    if isinstance(cell, dict):
        return [cell]
    if cells.is_table and cell.startswith(("[{'role'", "[{'content'", '[{"')):
        with suppress(ValueError, RecursionError):
            turns = json.loads(cell)
            return (
                turns if all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in turns) else cell
            )
        return cell if cell.startswith('[{"') else as_list(cell, name)
    return cell if isinstance(cell, list) else as_text(cell, name)


def _with_context(instruction: str, cells: Cells) -> str:
    return _PARAGRAPH.join(filter(None, [instruction, cells.take_text(*_CONTEXTS)]))


def _history(cells: Cells) -> list[Any]:
    """Return the earlier turns in `history`, which Alpaca has as pairs. If it holds anything else, it is not used."""
    try:
        entries = as_list(cells.peek("history") or [], "history")
    except BadRow:
        return []
    turns: list[Any] = []
    for entry in entries:
        if isinstance(entry, list) and len(entry) == 2:
            turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
        elif isinstance(entry, dict) and entry.keys() & {"role", "from"}:
            turns.append(entry)
        else:
            return []
    cells.take("history")
    return turns


def _template_options(cells: Cells) -> dict[str, Any] | None:
    if is_empty(cell := cells.take("chat_template_kwargs")):
        return None
    options = as_object(cell, "chat_template_kwargs")
    if reserved := options.keys() & RESERVED_OPTIONS:
        raise BadRow(f"chat_template_kwargs cannot set {min(reserved)}")
    return options or None


def _is_labelled_bad(cells: Cells) -> bool:
    """Only true and false are verdicts on the answer, as a number may well be a class."""
    verdict = str(cells.peek(*VERDICTS)).casefold()
    if verdict in ("true", "false"):
        cells.take(*VERDICTS)
    return verdict == "false"


def _refuse_preferences(cells: Cells) -> None:
    better = next((name for name in PREFERRED if name in cells.unused and not is_empty(cells.unused[name])), None)
    if better:
        prompt = next((name for name in ("prompt", *MESSAGES, "instruction", "question") if name in cells.stored), "")
        mapping = f"prompt: {prompt}, completion: {better}" if prompt else f"messages: {better}"
        raise BadRow(
            f"it is preference data, which fits objective dpo; "
            f"or data.columns: {{{mapping}}} trains on the better answers alone"
        )
