"""Finds a model's reply format by rendering small conversations through its template.

A format for calls is kept only if the parser reads the template's own rendering of a harder conversation correctly.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from swarm.data.chat.conversation import Conversation, Turn
from swarm.data.chat.template import ChatTemplate
from swarm.data.chat.turn_format import QUESTION, REPLY, RESULT
from swarm.errors import BadRow
from swarm.web.chat.formats import (
    ANY_ID,
    HARMONY,
    CallFormat,
    Enclosure,
    ReplyFormat,
    TaggedArguments,
    common_start,
    lexemes,
    trigger,
)
from swarm.web.chat.parser import ReplyParser, ReplyRules

THINKING_SWITCHES = "enable_thinking", "thinking"  # Each family's template reads one of these.
_MAX_CLOSING_LEXEMES = 20
_THOUGHT = "zqThought"
_NAMES = "zqFirst", "zqSecond"
_KEYS = "zqKeyA", "zqKeyB"
_STRINGS = dict(zip(_KEYS, ("zqValueA", "zqValueB"), strict=True))
_NUMBERS = dict(zip(_KEYS, (73101, 73102), strict=True))
_HARD = {"text": 'It\'s "x",\n <y> \\ é', "digits": "12", "number": 1.5, "flag": True, "list": [1, {"k": "v"}]}
_HARD_TYPES = dict(zip(_HARD, ("string", "string", "number", "boolean", "array"), strict=True))
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A key"} for key, kind in _HARD_TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": _SCHEMA}} for name in _NAMES
]
_ID_OR_NUMBER = re.compile(r"(<[^<>\s]{1,48}>)|zqCallId\d|\b\d\b")
# Templates write these parts for their own records, and models often leave them out.
_ID_PARTS = re.compile(rf',\s*"\w*id":\s*"{ANY_ID}"|\[CALL_ID\]{ANY_ID}')
# A template that drops all reasoning still names its closing tag.
_USUAL_REASONING = Enclosure("<think>\n", "\n</think>\n\n"), Enclosure("[THINK]", "[/THINK]")
# Some templates never write a call, and only tell the model to use one of these tags.
_INSTRUCTED_CALLS = (
    CallFormat(
        ('<tool_call>\n{"name": "',), ('", "arguments": ',), ('}\n</tool_call>\n<tool_call>\n{"name": "',),
        ("}\n</tool_call>",),
    ),
    CallFormat(('<|tool_call|>[{"name": "',), ('", "arguments": ',), ('}, {"name": "',), ("}]",)),
)  # fmt: skip


def _calling(*arguments: Mapping[str, Any], id_suffix: str = "") -> Turn:
    functions = [{"name": name, "arguments": each} for name, each in zip(_NAMES, arguments, strict=False)]
    calls = [
        {"id": f"zqCallId{index}{id_suffix}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _split(text: str, *placeholders: object) -> list[str]:
    """Return the text around the placeholders. Raises ValueError unless each is there once, in this order."""
    pieces = []
    for placeholder in placeholders:
        before, text = text.split(str(placeholder))
        pieces.append(before)
    return [*pieces, text]


def _ways(marker: str) -> tuple[str, ...]:
    marker = _ID_OR_NUMBER.sub(lambda match: match[1] or ANY_ID, marker)
    return tuple(dict.fromkeys([_ID_PARTS.sub("", marker), marker]))


class TemplateTraits:
    """What one template shows of tools, and the format of the replies that it stands for."""

    def __init__(self, template: ChatTemplate, end_texts: Collection[str], response_template: Any = None) -> None:
        """`end_texts` end a reply. The `response_template` is the tokenizer's, if it has one."""
        self._template = template
        self._end_texts = [text for text in end_texts if text]
        self._prompt = self._render()
        calling = _calling(_STRINGS)
        result = RESULT | {"tool_call_id": calling["tool_calls"][0]["id"]}
        history = self._render(calling, result)
        self.shows_tools = _NAMES[1] in self._render(whole=True)
        self.shows_calls = _STRINGS[_KEYS[0]] in history
        self.shows_results = RESULT["content"] in history
        self.needs_short_ids = self.shows_calls and not self._render(_calling(_STRINGS, id_suffix="_long"))
        if all(tag in template.source for tag in ("<|channel|>analysis", "<|channel|>final", "<|message|>")):
            self.format = HARMONY
            return
        self._answer = Enclosure()
        self._reasoning = _declared_reasoning(response_template) or self._find_reasoning()
        self._answer = self._find_answer()
        if self._reasoning and self._answer.open:
            closer = self._reasoning.close.removesuffix(self._answer.open)
            self._reasoning = Enclosure(self._reasoning.open, closer) if trigger(closer) else None
        self.format = ReplyFormat(self._reasoning, self._answer)
        if self.shows_tools or self.shows_calls:
            self.format = dataclasses.replace(self.format, calls=self._find_calls())

    def _render(self, *turns: Turn, whole: bool = False) -> str:
        """Return what follows the question, which is empty if the template refuses. With no turns it is a prompt."""
        conversation = Conversation([QUESTION, *turns], _TOOLS, dict.fromkeys(THINKING_SWITCHES, True))
        try:
            text = self._template.render(conversation, as_prompt=not turns)
        except BadRow:
            return ""
        return text if whole else text.partition(QUESTION["content"])[2]

    def _after_header(self, text: str) -> str:
        """Drop what the prompt has too, and empty reasoning."""
        text = text[len(common_start(self._prompt, text)) :]
        if self._reasoning and (closer := trigger(self._reasoning.close)) in text:
            rest = self._reasoning.close.partition(closer)[2]
            text = text.partition(closer)[2]
            text = text[len(common_start(rest, text)) :]
        return text

    def _before_end(self, text: str) -> str:
        for end in self._end_texts:
            text = text.partition(end)[0]
        return text.rstrip()

    def _find_reasoning(self) -> Enclosure | None:
        thought = {"reasoning_content": _THOUGHT}
        before, found, after = self._render(REPLY | thought).partition(_THOUGHT)
        closer = after.partition(REPLY["content"])[0]
        if not found:  # Some templates keep only the reasoning that led to a call.
            before, found, after = self._render(_calling(_STRINGS) | thought).partition(_THOUGHT)
            closer = "".join(after.partition(trigger(after) or " ")[:2])
        opener = before[len(common_start(self._prompt, before)) :]
        if not opener.strip() and (tags := lexemes(before)):  # The prompt opens it.
            opener = before[before.rindex(tags[-1]) :]
        if found and len(trigger(closer)) > 1 and trigger(closer)[0] in "<[" and trigger(opener):
            return Enclosure(opener, closer)
        return next((usual for usual in _USUAL_REASONING if trigger(usual.close) in self._template.source), None)

    def _find_answer(self) -> Enclosure:
        before, found, after = self._render(REPLY).partition(REPLY["content"])
        opener = before[len(common_start(self._prompt, before)) :]
        if self._reasoning:
            for marker in (self._reasoning.open, trigger(self._reasoning.close)):
                opener = opener.rpartition(marker.strip())[2]
        if not found or not trigger(opener).startswith("<") or opener.strip() in self._prompt:
            return Enclosure()
        closer = self._before_end(after)
        return Enclosure(opener, closer if len(lexemes(closer)) == 1 else "")

    def _find_calls(self) -> CallFormat | None:
        if not self.shows_calls:
            prompt = self._render(whole=True)
            return next((calls for calls in _INSTRUCTED_CALLS if trigger(calls.start[0]) in prompt), None)
        try:
            calls = self._derive_calls()
        except ValueError:
            return None
        if "<|python_tag|>" in self._template.source and calls.is_bare:
            calls = dataclasses.replace(calls, start=(*calls.start, "<|python_tag|>" + calls.start[0]))
        return calls if self._reads_own_calls(calls) else None

    def _derive_calls(self) -> CallFormat:
        """Raises ValueError if the template's calls do not have the shape of any format."""
        start, rest = _split(self._render(_calling(_STRINGS)), _NAMES[0])
        start = self._after_header(start).lstrip()
        if not trigger(start) or trigger(start)[0].isalnum() or self._before_end(start) != start.rstrip():
            raise ValueError("nothing sets a call apart from text")
        first_key, string_open, next_key, _, tail = _split(rest, *(each for pair in _STRINGS.items() for each in pair))
        two_calls = self._render(_calling(_STRINGS, _STRINGS))
        _, shows_second, _ = two_calls.partition(_NAMES[1])
        between = two_calls.partition(_STRINGS[_KEYS[1]])[2].partition(_NAMES[1])[0]
        tagged = None
        if (opening := re.search(r'\{\s*"$', first_key)) and (closing := re.match(r'"\s*\}', tail)):
            middle = first_key[: opening.start()]
            closer = closing[0]
        else:
            closer = common_start(next_key, tail)
            middle = common_start(first_key, _split(self._render(_calling({})), _NAMES[0])[1])
            numbers = _split(self._render(_calling(_NUMBERS)), *(each for pair in _NUMBERS.items() for each in pair))
            other = Enclosure(numbers[1], common_start(numbers[2], numbers[4]))
            if not trigger(closer) or not trigger(string_open):
                raise ValueError("nothing ends a key or a string")
            tagged = TaggedArguments(
                first_key.removeprefix(middle), next_key.removeprefix(closer), Enclosure(string_open, closer), other
            )
        between = between[len(common_start(closer, between)) :]
        is_parallel = shows_second and not any(end in between for end in self._end_texts)
        end = self._before_end(tail.removeprefix(closer))
        if len(lexemes(end)) > _MAX_CLOSING_LEXEMES:
            raise ValueError("the template goes on after the calls, and nothing ends the turn")
        return CallFormat(_ways(start), _ways(middle), _ways(between) if is_parallel else (), _ways(end), tagged)

    def _reads_own_calls(self, calls: CallFormat) -> bool:
        arguments = [_HARD, {}] if calls.between else [_HARD]
        before, name, after = self._render(_calling(*arguments)).partition(_NAMES[0])
        reply_format = ReplyFormat(self._reasoning, self._answer, calls)
        parser = ReplyParser(ReplyRules(reply_format, "before_answer", dict.fromkeys(_NAMES, _SCHEMA)))
        parser.feed(self._after_header(before) + name + self._before_end(after), is_last=True)
        reply = parser.reply
        try:
            found = [(call.name, json.loads(call.arguments)) for call in reply.calls]
        except ValueError:
            return False
        return not reply.content and found == list(zip(_NAMES, arguments, strict=False))


def _declared_reasoning(response_template: Any) -> Enclosure | None:
    fields = response_template.get("fields", {}) if isinstance(response_template, dict) else {}
    declared = fields.get("reasoning_content") or fields.get("thinking") or {}
    markers = declared.get("open"), declared.get("close")
    if all(isinstance(marker, str) and marker.strip() for marker in markers):
        return Enclosure(declared["open"], declared["close"])
    return None
