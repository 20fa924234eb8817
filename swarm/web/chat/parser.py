"""Splits a reply into reasoning, content and tool calls while it is being generated."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from swarm.web.chat.formats import NAME_PATTERN, CallFormat, ReplyFormat, after_trigger, trigger
from swarm.web.chat.reader import WHITESPACE, Emit, Reading, TextReader
from swarm.web.chat.tagged import read_tagged_arguments

Kind = Literal["reasoning", "content", "call", "arguments"]
# Where the prompt leaves the reply: before optional reasoning, within it, after it, or within the answer.
Position = Literal["start", "reasoning", "before_answer", "answer"]
_NAME = re.compile(NAME_PATTERN + "*")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME_PATTERN}+)")


class Delta(NamedTuple):
    """More of a reply. The text of a `call` is the tool's name, and `arguments` belong to the latest call."""

    kind: Kind
    text: str


class Call(NamedTuple):
    name: str
    arguments: str  # They are JSON, unless the model erred or was cut off.


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


@dataclass(frozen=True)
class ReplyRules:
    """What one request's replies can hold. The parser and the grammar both follow these."""

    format: ReplyFormat = field(default_factory=ReplyFormat)
    position: Position = "start"
    tools: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # The schemas of those that may be called.
    must_call: bool = False
    parallel_calls: bool = True
    constrains_calls: bool = False
    constrains_answer: bool = False  # The answer is then passed on untouched, and calls can only take its place.


def assemble(deltas: Sequence[Delta]) -> Reply:
    calls: list[tuple[str, list[str]]] = []
    for kind, text in deltas:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls[-1][1].append(text)
    return Reply(
        "".join(text for kind, text in deltas if kind == "reasoning"),
        "".join(text for kind, text in deltas if kind == "content"),
        [Call(name, "".join(parts)) for name, parts in calls],
    )


class _SpaceHolder:
    """Passes text on, but holds whitespace back until more text follows it."""

    def __init__(self, emit: Emit, strips_start: bool) -> None:
        self._emit = emit
        self.strips_start = strips_start
        self.held = ""

    def __call__(self, text: str) -> None:
        if self.strips_start:
            text = text.lstrip()
        if kept := text.rstrip():
            self._emit(self.held + kept)
            self.held = ""
            self.strips_start = False
        self.held += text[len(kept) :]


class ReplyParser:
    """Parses one reply. The result is the same however its text is split."""

    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._reader = TextReader()
        self._deltas: list[Delta] = []
        self._new: list[tuple[Kind, list[str]]] = []
        self._call_count = 0
        self._is_plain = not (rules.tools or rules.format.reasoning or rules.format.answer.open)
        self._content = _SpaceHolder(self._emitter("content"), strips_start=False)
        self._reading = self._read_channels() if rules.format.has_channels else self._read_reply()

    def feed(self, text: str, is_last: bool = False) -> list[Delta]:
        """Take in more text, and return what has become certain."""
        if self._is_plain:
            deltas = [Delta("content", text)] if text else []
            self._deltas += deltas
            return deltas
        self._reader.append(text)
        self._reader.is_complete = is_last
        next(self._reading, None)
        deltas = [Delta(kind, "".join(parts)) for kind, parts in self._new]
        self._new.clear()
        self._deltas += deltas
        return deltas

    @property
    def reply(self) -> Reply:
        """All that `feed` has returned."""
        return assemble(self._deltas)

    def _emitter(self, kind: Kind) -> Emit:
        def emit(text: str) -> None:
            if not text:
                return
            if kind == "call" or not self._new or self._new[-1][0] != kind:
                self._new.append((kind, []))
            self._new[-1][1].append(text)

        return emit

    def _read_reply(self) -> Reading[None]:
        rules = self._rules
        reader = self._reader
        answer = rules.format.answer
        calls = rules.format.calls if rules.tools else None
        yield from self._read_reasoning()
        if calls and (calls.is_bare or rules.constrains_answer) and rules.position != "answer":
            yield from self._read_calls(calls)
        if rules.position != "answer":
            yield from reader.accept_marker(answer.open)
        closers = [trigger(answer.close)] if answer.close else []
        triggers = []
        if calls and not calls.is_bare and not rules.constrains_answer:
            triggers = [trigger(start) for start in calls.start]
        content: Emit = self._content
        if not self._call_count and (rules.constrains_answer or not (calls or self._content.strips_start)):
            content = self._emitter("content")
        while found := (yield from reader.until(triggers + closers, content)):
            if found in closers:
                reader.take(len(found))
            elif calls and not (yield from self._read_calls(calls)):
                content(reader.take(len(found)))
        if not self._call_count and not rules.must_call:
            self._emitter("content")(self._content.held)

    def _read_reasoning(self) -> Reading[None]:
        rules = self._rules
        markers = rules.format.reasoning
        if markers is None or rules.position not in ("start", "reasoning"):
            return
        if rules.position == "start" and not (yield from self._reader.accept_marker(markers.open)):
            return
        reasoning = _SpaceHolder(self._emitter("reasoning"), strips_start=True)
        found = yield from self._reader.until([trigger(markers.close)], reasoning)
        self._reader.take(len(found))
        yield from self._reader.skip_closer(after_trigger(markers.close))
        self._content.strips_start = True

    def _read_calls(self, calls: CallFormat) -> Reading[bool]:
        """Read the calls that come next, and return whether any text was taken."""
        name = yield from self._read_name(calls.start, calls)
        if name is None and self._rules.must_call:  # The reply was cut off before the name was complete.
            yield from self._reader.until([], lambda _: None)
            return True
        if name is None:
            return (yield from self._read_calls_as_json(calls))
        while name is not None:
            emit = self._begin_call(name)
            if calls.tagged:
                schema = self._rules.tools.get(name, {})
                yield from read_tagged_arguments(self._reader, calls.tagged, schema, self._rules.constrains_calls, emit)
            else:
                yield from self._read_json_arguments(emit)
            name = yield from self._read_name(calls.between, calls)
        yield from self._reader.skip_closer(calls.end[-1])
        return True

    def _read_name(self, before: Sequence[str], calls: CallFormat) -> Reading[str | None]:
        """Move to the next call's arguments and return its name, or return None and stay."""
        reader = self._reader
        start = yield from reader.marker_end(before)
        if start is None:
            return None
        start = yield from reader.run_end(WHITESPACE, start)
        name_end = yield from reader.run_end(_NAME, start)
        name = reader.ahead(start, name_end)
        end = yield from reader.marker_end(calls.middle, name_end)
        if end is None or not name or (calls.is_bare and name not in self._rules.tools):
            return None
        if not (yield from reader.peek(end)) and name not in self._rules.tools:
            return None
        reader.take(end)
        return name

    def _read_json_arguments(self, emit: Emit) -> Reading[None]:
        reader = self._reader
        reader.take((yield from reader.run_end(WHITESPACE)))
        first = yield from reader.peek()
        if first == "{":
            yield from reader.json_value(emit)
        elif first == '"':  # Some models write the arguments' JSON inside a string.
            yield from reader.string_contents(emit)
        elif first:
            parts: list[str] = []
            yield from reader.json_value(parts.append)
            emit(_arguments_text(_loaded("".join(parts))))

    def _read_calls_as_json(self, calls: CallFormat) -> Reading[bool]:
        """Read calls that stray from the template, such as with their keys in another order. They come out whole."""
        reader = self._reader
        if self._rules.constrains_calls:
            return False
        tags = [tag for start in calls.start if (tag := trigger(start)) not in ("{", "[")]
        start = yield from reader.marker_end([*tags, ""])
        start = yield from reader.run_end(WHITESPACE, start or 0)
        if (yield from reader.peek(start)) not in ("{", "["):
            return False
        opening = reader.take(start)
        parts: list[str] = []
        yield from reader.json_value(parts.append)
        found = _calls_in(_loaded("".join(parts)))
        if not found or (calls.is_bare and any(name not in self._rules.tools for name, _ in found)):
            self._content(opening + "".join(parts))
            return True
        for name, arguments in found:
            self._begin_call(name)(arguments)
        yield from reader.skip_closer(calls.end[-1])
        return True

    def _begin_call(self, name: str) -> Emit:
        """Announce a call, and return what takes its arguments."""
        self._call_count += 1
        self._content.held = ""
        if self._call_count > 1 and not self._rules.parallel_calls:
            return lambda _: None
        self._emitter("call")(name)
        return self._emitter("arguments")

    def _read_channels(self) -> Reading[None]:
        """Read messages of the form HEADER<|message|>TEXT<|end|>, whose headers have a channel or a recipient."""
        reader = self._reader
        content = self._emitter("content")
        reasoning = _SpaceHolder(self._emitter("reasoning"), strips_start=True)
        while self._rules.position != "answer":
            parts: list[str] = []
            found = yield from reader.until(["<|message|>"], parts.append)
            header = "".join(parts)
            reader.take(len(found))
            if not found and "<|" not in header:
                content(header)
            if not found or "<|channel|>final" in header:
                break
            recipient = _RECIPIENT.search(header)
            if recipient and self._rules.tools:
                yield from self._read_json_arguments(self._begin_call(recipient[1]))
            else:
                yield from reader.until(["<|end|>"], reasoning if "<|channel|>analysis" in header else content)
        yield from reader.until([], content)


def _loaded(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # This raises for half of a surrogate pair.
    except (ValueError, RecursionError):
        return None
    return value


def _arguments_text(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps({} if arguments is None else arguments, ensure_ascii=False)


def _calls_in(value: Any) -> list[Call]:
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return []
        calls.append(Call(call["name"], _arguments_text(call.get("arguments", call.get("parameters")))))
    return calls
