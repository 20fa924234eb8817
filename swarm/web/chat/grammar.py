"""Writes the grammar of one request's replies, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from swarm.web.chat.formats import ANY_ID, CallFormat, TaggedArguments, after_trigger, trigger
from swarm.web.chat.parser import ReplyRules
from swarm.web.chat.requests import BadField, OutputFormat
from swarm.web.chat.schemas import rebased, without_unlisted_properties
from swarm.web.chat.tagged import ANNOTATIONS, raw_string

MAX_GRAMMAR_CHARACTERS = 1 << 20
# A model that may write any whitespace can write nothing else until `max_tokens`.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_ANYTHING = "/(?s:.*)/"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _pattern(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


class GrammarWriter:
    """Writes one grammar. Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, control_tokens: Mapping[str, int], param: str) -> None:
        """A grammar names `control_tokens` by id, as no text matches them. Errors name the field `param`."""
        self._control_tokens = control_tokens
        self._param = param
        self._lines: list[str] = []
        self._size = 0

    def write(self, rules: ReplyRules, output: OutputFormat | None, schemas: Mapping[str, dict[str, Any]]) -> str:
        """`schemas` has the arguments that each tool must get. An empty schema allows any."""
        reply = rules.format
        calls = reply.calls if schemas else None
        opening = "" if rules.position == "answer" else self._marker(reply.answer.open)
        closing = self._marker(reply.answer.close)
        if calls is None:
            assert output is not None
            body = f"{opening} {self._output(output)} {closing}"
        else:
            rest = self._calls(calls, schemas, rules.parallel_calls)
            body = f"/[ \\n]{{1,2}}/? {self._marker(calls.start[0])} {rest}"
            if output and not rules.must_call:
                body += f" | {opening} {self._output(output)} {closing}"
            elif not rules.must_call:
                body = self._text_or_calls(rules, calls, rest)
        return "\n".join([f"start: {self._reasoning(rules)} ({body})", *self._lines])

    def _rule(self, expression: str, attribute: str = "", prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self._lines)}"
        self._lines.append(f"{name}{attribute}: {expression}")
        self._size += len(expression)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise BadField(self._param, f"its grammar has more than {MAX_GRAMMAR_CHARACTERS:,} characters")
        return name

    def _marker(self, marker: str) -> str:
        present = sorted((token for token in self._control_tokens if token in marker), key=len, reverse=True)
        terms = []
        for piece in filter(None, re.split(f"({'|'.join(map(re.escape, [*present, ANY_ID]))})", marker)):
            if piece == ANY_ID:
                terms.append("/[A-Za-z0-9]{1,9}/")
            elif piece in self._control_tokens:
                terms.append(f"<[{self._control_tokens[piece]}]>")
            else:
                terms.append(_text(piece))
        return " ".join(terms)

    def _text_without(self, *literals: str) -> str:
        """The parser reads text, so a marker must not appear spelled out in ordinary tokens either."""
        excluded = " | ".join(map(_text, literals))
        return self._rule(f"{_ANYTHING} & ~({_ANYTHING} ({excluded}) {_ANYTHING})", prefix="TEXT")

    def _text_through(self, marker: str) -> str:
        """Any text, and then the marker."""
        first = trigger(marker)
        if self._marker(marker.lstrip()).startswith("<["):
            return f"{self._text_without(first)} {self._marker(marker.lstrip())}"
        return f"{self._rule(f'{_ANYTHING} {_text(first)}', '[lazy]')} {self._marker(after_trigger(marker))}"

    def _reasoning(self, rules: ReplyRules) -> str:
        markers = rules.format.reasoning
        if markers is None or rules.position not in ("start", "reasoning"):
            return ""
        rest = self._text_through(markers.close)
        return rest if rules.position == "reasoning" else f"({self._marker(markers.open)} {rest})?"

    def _text_or_calls(self, rules: ReplyRules, calls: CallFormat, rest: str) -> str:
        """The model chooses. Once it has begun a call, the call is well formed."""
        answer = rules.format.answer
        starts = " | ".join(self._marker(start) for start in calls.start)
        if calls.is_bare:
            return f"({starts}) {rest} | /\\s*([^\\s{{\\[<](?s:.*))?/"
        text = self._text_without(*filter(None, [trigger(calls.start[0]), trigger(answer.close)]))
        if answer.open and rules.position != "answer":
            return f"({starts}) {rest} | {self._marker(answer.open)} {text} {self._marker(answer.close)}"
        return f"{self._text_through(calls.start[0])} {rest} | {text}"

    def _output(self, output: OutputFormat) -> str:
        if output.kind == "json":
            return self._json(without_unlisted_properties(output.value))
        if output.kind == "regex":
            return self._rule(_pattern(output.value), prefix="PATTERN")
        return self._rule(" | ".join(map(_text, output.value)), prefix="CHOICE")

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}))

    def _calls(self, calls: CallFormat, schemas: Mapping[str, dict[str, Any]], is_parallel: bool) -> str:
        """What follows the start of the first call."""
        each = []
        for name, given in schemas.items():
            schema = without_unlisted_properties(given)
            if calls.tagged:
                arguments = self._tagged_arguments(calls.tagged, schema)
            else:
                arguments = self._json(schema | {"type": "object"})
            each.append(f"{self._marker(name + calls.middle[0])} {arguments}")
        call = self._rule(" | ".join(each))
        more = f"({self._marker(calls.between[0])} {call})*" if is_parallel and calls.between else ""
        return self._rule(f"{call} {more} {self._marker(calls.end[0])}")

    def _tagged_arguments(self, tags: TaggedArguments, schema: dict[str, Any]) -> str:
        first_key = self._marker(tags.first_key)
        next_key = self._marker(tags.next_key)
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if others := [key for key in schema.keys() - _OBJECT_KEYWORDS - ANNOTATIONS if not key.startswith("x-")]:
            raise BadField(self._param, f"in this model's calls, {min(others)} cannot hold for all arguments")
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise BadField(self._param, "properties must be an object, and required a list")
        if not all(isinstance(key, str) and key in properties for key in required):
            raise BadField(self._param, "every required parameter must be among the properties")
        unlisted = schema.get("additionalProperties", "properties" not in schema)
        if not properties and unlisted is not False:
            if unlisted not in (True, {}):
                raise BadField(self._param, "in this model's calls, a schema cannot hold for unlisted parameters")
            pair = self._rule(f"/[A-Za-z0-9_.-]+/ ({self._any_value(tags)})")
            return f"({first_key} {pair} ({next_key} {pair})*)?"
        # These are the parameters from some key on: if none has been written yet, and if some have.
        as_first = as_later = '""'
        for key in reversed(properties):
            if key != key.strip() or not key or any(sign in key for sign in trigger(tags.string.open)[0] + "\n\0})<"):
                raise BadField(self._param, f"this model's calls cannot have a parameter named {key[:100]!r}")
            pair = self._rule(f"{_text(key)} ({self._value(tags, properties[key], schema)})")
            if key in required:
                as_first = self._rule(f"{first_key} {pair} {as_later}")
                as_later = self._rule(f"{next_key} {pair} {as_later}")
            else:
                as_first = self._rule(f"{first_key} {pair} {as_later} | {as_first}")
                as_later = self._rule(f"({next_key} {pair})? {as_later}")
        return as_first

    def _any_value(self, tags: TaggedArguments) -> str:
        string = f"{self._marker(tags.string.open)} {self._text_through(tags.string.close)}"
        return f"{string} | {self._other_value(tags, self._json({}))}" if tags.marks_strings else string

    def _other_value(self, tags: TaggedArguments, value: str) -> str:
        return f"{self._marker(tags.other.open)} {value} {self._marker(tags.other.close)}"

    def _value(self, tags: TaggedArguments, parameter: Any, root: dict[str, Any]) -> str:
        raw = raw_string(parameter, root, tags)
        if raw is None:
            if '"$ref"' in json.dumps(parameter):
                return self._other_value(
                    tags, self._json({"allOf": [rebased(parameter)], "$defs": {"root": rebased(root)}})
                )
            return self._other_value(tags, self._json({"allOf": [parameter]}))
        if raw.choices is None:
            string = self._text_through(tags.string.close)
        else:
            string = f"({' | '.join(map(_text, raw.choices))}) {self._marker(tags.string.close)}"
        string = f"{self._marker(tags.string.open)} {string}"
        if raw.is_nullable and (tags.marks_strings or raw.choices):  # Otherwise `null` is among the strings.
            return f"{string} | {self._other_value(tags, _text('null'))}"
        return string
