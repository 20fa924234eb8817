"""Rows that have only a prompt, for the model to complete, and other columns for whatever rates the completions."""

import json
import string
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from swarm.data.cells import as_object, as_text, brief, is_empty, is_null, normalized
from swarm.data.chat.conversation import Conversation, read_tools, read_turns
from swarm.data.chat.template import RESERVED_OPTIONS
from swarm.data.example import Example, PromptRow
from swarm.data.formats import FileRange, Passage, Position, read_entries
from swarm.data.rows import Record, Row
from swarm.data.tokenization import Encoded, Encoder
from swarm.errors import BadRow
from swarm.model.labels import IGNORED

_PROMPTS = "prompt", "messages", "conversations", "conversation"
# Reward functions have arguments of these names already.
_RESERVED = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}


class PromptReader:
    """Reads a file's rows as prompts: text, or a chat that waits for a reply."""

    def __init__(
        self, columns: Mapping[Any, str], chat_template: str, prompts_as_chat: bool, prompt_template: str | None
    ) -> None:
        """`chat_template` is the source of the model's, if it has one."""
        mapped = columns.get("prompt") or columns.get("messages")
        self._names = (normalized(mapped),) if mapped else _PROMPTS
        self._chat_template = chat_template
        self._prompts_as_chat = prompts_as_chat
        parts = string.Formatter().parse(prompt_template or "")
        self._prompt_parts = [(text, field and normalized(field)) for text, field, _, _ in parts]

    def read(self, file_range: FileRange, start: Position | None = None) -> Iterator[tuple[Row, Position]]:
        for value, place, after in read_entries(file_range, start):
            record: Record | BadRow
            try:
                record = self._record(value, is_table=file_range.file.format == "csv")
            except BadRow as problem:
                record = problem
            yield Row(record, f"{file_range.file.path}, {place}"), after

    def _record(self, value: Any, is_table: bool) -> Record:
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, Passage):
            raise BadRow("it is plain text, which objective sft trains on; grpo needs rows with a prompt")
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object with named columns, not {brief(value)}")
        cells = {normalized(name): cell for name, cell in value.items()}
        if len(cells) < len(value):
            raise BadRow("two columns have the same name but for case or spaces")
        if not is_empty(cells.get("history")) and cells["history"] != "[]":
            raise BadRow("grpo does not read history: make the prompt a list of turns that begins with those")
        used, prompt = ("", self._from_template(cells)) if self._prompt_parts else self._stored(cells, is_table)
        others = {name.strip(): cell for name, cell in value.items() if normalized(name) not in (used, "")}
        if clashing := others.keys() & _RESERVED:
            raise BadRow(f"reward functions have an argument {min(clashing)} already, so no column can have that name")
        return self.record_of(prompt, cells, others)

    def _from_template(self, cells: Mapping[str, Any]) -> str:
        prompt = ""
        for text, field in self._prompt_parts:
            if field and field not in cells:
                raise BadRow(f"data.prompt_template needs {field!r}, but the row has {', '.join(cells)[:300]}")
            prompt += text + (as_text(cells[field], field) if field and not is_null(cells[field]) else "")
        return prompt

    def _stored(self, cells: Mapping[str, Any], is_table: bool) -> tuple[str, Any]:
        """Return the name of the prompt's column, and the prompt."""
        name = next((name for name in self._names if not is_empty(cells.get(name))), None)
        if name is None:
            raise BadRow(_why_no_prompt(self._names[0], cells))
        cell = cells[name]
        if is_table and cell.startswith(('[{"', "[{'role'", "[{'content'")):
            with suppress(BadRow):
                return name, [turn for turn, _ in read_turns(cell, self._chat_template)]
            if cell.startswith("[{'"):
                read_turns(cell, self._chat_template)  # This says that they must be JSON.
        if isinstance(cell, dict):
            return name, [cell]
        return name, cell if isinstance(cell, list) else as_text(cell, name)

    def record_of(self, prompt: str | list[Any], cells: Mapping[str, Any], others: Mapping[str, Any]) -> Record:
        """Return the standard form of a prompt. It has the other columns as JSON, whatever types the file has."""
        system = "" if is_empty(cells.get("system")) else as_text(cells["system"], "system")
        if isinstance(prompt, str) and not prompt.strip():
            raise BadRow("the prompt is empty")
        if isinstance(prompt, str) and not self._prompts_as_chat:
            text = f"{system}\n\n{prompt}" if system else prompt
            return {"prompt": text, "row": json.dumps([prompt, others], default=str)}
        tools = None if is_empty(cells.get("tools")) else read_tools(cells["tools"])
        stored = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [turn for turn, _ in read_turns(stored, self._chat_template, tools)]
        if turns[-1]["role"] == "assistant":
            raise BadRow("it ends with a reply, which objective sft trains on; a prompt ends before the reply")
        row = json.dumps([prompt if isinstance(prompt, str) else turns, others], default=str)
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        return {"messages": turns, "tools": tools, "options": _options(cells), "row": row, "other_bytes": len(row)}


def _options(cells: Mapping[str, Any]) -> dict[str, Any] | None:
    if is_empty(cell := cells.get("chat_template_kwargs")):
        return None
    options = as_object(cell, "chat_template_kwargs")
    if reserved := options.keys() & RESERVED_OPTIONS:
        raise BadRow(f"chat_template_kwargs cannot set {min(reserved)}")
    return options


def _why_no_prompt(wanted: str, cells: Mapping[str, Any]) -> str:
    present = ", ".join(f"{name!r} (empty)" if is_empty(cell) else repr(name) for name, cell in cells.items())
    text = f"it needs {wanted}, but has {present[:300] or 'nothing'}"
    if {"chosen", "rejected"} <= cells.keys():
        return f"{text}; it is preference data, which objective dpo trains on"
    if cells.keys() & {"text", "input_ids"}:
        text += "; objective sft trains on such rows"
    return f"{text}; data.columns maps another name to prompt, and data.prompt_template joins several"


class PromptEncoder(Encoder):
    """Makes an example with no targets of each prompt. One that is longer than `seq_len` is skipped."""

    def encode(self, rows: Sequence[Row]) -> Encoded:
        result = Encoded()
        for record, where, _, _ in rows:
            try:
                if isinstance(record, BadRow):
                    raise record
                example = self.example_of(record, where)
            except BadRow as problem:
                result.bad.append(f"{where}: {problem}")
                continue
            result.chats += "messages" in record
            result.longest = max(result.longest, len(example.ids))
            if len(example.ids) <= self.seq_len:
                result.examples.append(example)
            else:
                result.without_targets += 1
                result.warnings["prompts that leave no room for a completion in data.seq_len are skipped"] += 1
        return result

    def example_of(self, record: Record, where: str) -> Example:
        if "prompt" in record:
            ids = self._opened(self._tokenize([record["prompt"]])[0])
        elif self._chat is None:
            raise BadRow("it is a chat, but the model has no template: set data.chat_template")
        else:
            conversation = Conversation(record["messages"], record["tools"], record["options"])
            text = self._chat.template(bool(record["tools"])).render(conversation, as_prompt=True)
            ids = self._tokenize([text])[0]
        if not ids:
            raise BadRow("the prompt has no tokens")
        row = PromptRow(*json.loads(record["row"]))
        return Example(self._array(ids), np.full(len(ids), IGNORED, np.int32), where, prompt_row=row)
