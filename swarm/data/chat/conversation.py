"""The standard form of a conversation, from the forms of OpenAI, ShareGPT and TRL.

A turn has a `role` and text as its `content`. An assistant's may have `reasoning_content` and `tool_calls`, whose
arguments are objects. Any other field is left for the template.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from swarm.data.cells import as_list, as_object, as_text, brief, is_empty, is_null, normalized, parsed
from swarm.errors import BadRow

Turn = dict[str, Any]
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_CALL = "function_call"  # ShareGPT's role for an assistant's turn that calls tools.
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
    **dict.fromkeys([_CALL, "tool_call"], _CALL),
}
_WEIGHT_FIELDS = "weight", "loss_weight", "loss_mask", "step_loss_mask", "train", "training"
_ARGUMENT_FIELDS = "arguments", "parameters", "args", "input"
_PART_FIELDS = {"type", "text", "value", "content", "cache_control", "annotations", "signature", *REASONING_FIELDS}
_NULLABLE_KEYWORDS = "default", "const"  # In a JSON Schema, null is a value of these alone.


class Conversation(NamedTuple):
    """What a chat template renders."""

    turns: list[Turn]
    tools: list[Any] | None = None
    options: dict[str, Any] | None = None  # These are variables for the template, such as `enable_thinking`.


class WeightedTurn(NamedTuple):
    turn: Turn
    weight: bool | None  # Whether the turn is to be trained on, if it says.


def read_turns(cell: Any, template: str, tools: Sequence[Any] | None = None) -> list[WeightedTurn]:
    """Return turns in the standard form. A role that is not a usual one must be named in the `template`'s source."""
    turns = [_turn(turn, template, tools) for turn in as_list(cell, "messages")]
    if not turns:
        raise BadRow("the conversation is empty")
    _order_results(turns)
    return turns


def _order_results(turns: list[WeightedTurn]) -> None:
    """Put results in the order of their calls, as most templates show no ids."""
    for index, (turn, _) in enumerate(turns):
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            continue
        ranks = {str(call["id"]): rank for rank, call in reversed(list(enumerate(calls))) if "id" in call}
        results = slice(index + 1, index + 1 + len(calls))
        if all("tool_call_id" in each.turn and str(each.turn["tool_call_id"]) in ranks for each in turns[results]):
            turns[results] = sorted(turns[results], key=lambda each: ranks[str(each.turn["tool_call_id"])])


def _turn(stored: Any, template: str, tools: Sequence[Any] | None) -> WeightedTurn:
    if isinstance(stored, str) and stored.startswith("{"):
        stored = parsed(stored, "a turn")
    fields = {}
    if isinstance(stored, dict):
        fields = {normalized(name): value for name, value in stored.items() if not is_null(value)}
    stored_role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", None))
    if not isinstance(stored_role, str) or (
        content is None and not fields.keys() & {"tool_calls", _CALL, *REASONING_FIELDS}
    ):
        raise BadRow(f"a turn needs role and content (or from and value), not {brief(stored)}")
    role = _role(stored_role, template)
    if not fields and isinstance(content, str) and role != _CALL:
        return WeightedTurn({"role": role, "content": as_text(content, "content")}, None)

    weight = _pop_weight(fields)
    reasoning = "".join(dict.fromkeys(as_text(fields.pop(name, ""), name) for name in REASONING_FIELDS))
    calls = [*as_list(fields.pop("tool_calls", None) or [], "tool_calls")]
    if older_call := fields.pop(_CALL, None):
        calls.append(older_call)
    if role == _CALL:
        called = parsed(content, "a function_call turn") if content else []
        calls += called if isinstance(called, list) else [called]
        role, content = "assistant", ""
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        content, reasoning_parts = _join_parts(content)
        reasoning += reasoning_parts
    turn: Turn = {"role": role, "content": "" if content is None else as_text(content, "content")}
    if reasoning:
        turn["reasoning_content"] = reasoning
    if calls:
        if role != "assistant":
            raise BadRow(f"only an assistant's turn can call tools, and not one of role {stored_role!r}")
        turn["tool_calls"] = [_call(call, tools) for call in calls]
    return WeightedTurn(turn | {name: value for name, value in fields.items() if not is_empty(value)}, weight)


def _role(stored: str, template: str) -> str:
    role = normalized(stored)
    if role in _ROLES:
        return _ROLES[role]
    if f"'{role}'" in template or f'"{role}"' in template:
        return role
    raise BadRow(f"unknown role {brief(stored)}; the roles are system, user, assistant and tool")


def _pop_weight(fields: dict[str, Any]) -> bool | None:
    weights = {name: fields.pop(name) for name in _WEIGHT_FIELDS if name in fields}
    for name, weight in weights.items():
        if weight not in (0, 1):
            raise BadRow(f"a turn's {name} must be 0 or 1, not {brief(weight)}")
    return all(weights.values()) if weights else None


def _is_parts(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return False
    kinds = ("text", "image", "image_url", "input_audio", "file")
    return all(isinstance(part, dict) and (part.get("type") in kinds or part.keys() == {"text"}) for part in content)


def _join_parts(parts: list[Any]) -> tuple[str, str]:
    """Return the text and the reasoning of a content that is a list."""
    texts: list[str] = []
    reasoning: list[str] = []
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        is_reasoning = kind in REASONING_FIELDS
        if not is_reasoning and kind not in ("text", "input_text", "output_text"):
            raise BadRow(f"content has a part of type {brief(kind)}, and only text can be used")
        if others := [name for name in fields.keys() - _PART_FIELDS if not is_empty(fields[name])]:
            raise BadRow(f"a part of content has {brief(min(others))}, which cannot be used")
        values = (fields.get(name) for name in ("text", "value", "content", kind))
        text = as_text(next((value for value in values if value is not None), None), "a part of content")
        (reasoning if is_reasoning else texts).append(text)
    return "".join(texts), "".join(reasoning)


def _call(stored: Any, tools: Sequence[Any] | None) -> dict[str, Any]:
    call = as_object(stored, "a tool call")
    function = as_object(call.get("function") or call, "a tool call's function")
    name = function.get("name")
    if not isinstance(name, str) or not name:
        raise BadRow(f"a tool call needs a name: {brief(stored)}")
    given = {key: value for key, value in function.items() if key not in ("name", "id", "type", "index") and value}
    if len(given) > 1 or not given.keys() <= set(_ARGUMENT_FIELDS):
        raise BadRow(f"a call of {name} has {', '.join(map(brief, given))}, where it should have only arguments")
    stored_arguments: Any = next(iter(given.values()), {})
    arguments = as_object(stored_arguments, f"the arguments of {name}")
    has_nulls = isinstance(stored_arguments, dict) and None in arguments.values()
    if has_nulls and (declared := _declared_parameters(name, tools)) is not None:
        # A file that has been through Arrow gives each call the other tools' arguments too, as nulls.
        arguments = {key: value for key, value in arguments.items() if value is not None or key in declared}
    identified = {"id": call["id"]} if call.get("id") else {}
    return identified | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _declared_parameters(name: str, tools: Sequence[Any] | None) -> Any:
    for tool in tools or ():
        function = tool.get("function", {})
        if function.get("name") == name and isinstance(function.get("parameters"), dict):
            return function["parameters"].get("properties")
    return None


def read_tools(cell: Any) -> list[Any] | None:
    """Return tools as OpenAI's `tools` has them. Its older `functions`, and ShareGPT, list the bare functions."""
    tools = []
    for stored in as_list(cell, "tools"):
        tool = _schema_without_nulls(as_object(stored, "a tool"))
        if "function" in tool:
            tool["function"] = as_object(tool["function"], "a tool's function")
        elif "name" in tool:
            function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
            tool = {"type": "function", "function": function}
        if isinstance(parameters := tool.get("function", {}).get("parameters"), str):
            tool["function"]["parameters"] = as_object(parameters, "a tool's parameters")
        tools.append(tool)
    return tools or None


def are_listed_in(text: str, tools: Sequence[Any]) -> bool:
    """Whether a text has every tool's name as a JSON string."""
    return all(json.dumps(tool.get("function", {}).get("name")) in text for tool in tools)


def _schema_without_nulls(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = ((key, value) for key, value in schema.items() if value is not None or key in _NULLABLE_KEYWORDS)
    return {key: _schema_without_nulls(value) for key, value in kept}
