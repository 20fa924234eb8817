"""Renders a request's conversation and tools, and supplies what a model's template leaves out."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from swarm.data.chat.conversation import Conversation, Turn, read_turns
from swarm.data.chat.template import RESERVED_OPTIONS, ChatTemplate
from swarm.errors import BadRow
from swarm.web.chat.formats import ANY_ID, CallFormat
from swarm.web.chat.probes import THINKING_SWITCHES, TemplateTraits
from swarm.web.chat.requests import BadField, ChatRequest, Tool

MAX_OPTIONS_BYTES = 16 << 10  # A template may write a variable once for each turn.
_SPECIAL_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_END_OF_TEXT = "zqContinueHere"


def render_prompt(template: ChatTemplate, traits: TemplateTraits, request: ChatRequest, tools: list[Tool]) -> str:
    """Return the text that the reply continues. Raises BadField."""
    try:
        turns = [turn for turn, _ in read_turns(list(map(_with_readable_calls, request.messages)), template.source)]
        has_last_calls = "tool_calls" in turns[-1]
        turns = _with_history_shown(turns, traits)
        listed = [_listed(tool) for tool in tools] or None
        if listed and not traits.shows_tools:
            assert traits.format.calls
            turns = _with_tools_described(turns, listed, traits.format.calls)
        if request.continues_last_message:
            if has_last_calls:
                raise BadRow("a message with tool calls cannot be continued")
            turns[-1] = turns[-1] | {"content": turns[-1]["content"] + _END_OF_TEXT}
        as_prompt = request.add_generation_prompt and not request.continues_last_message
        text = _render(template, Conversation(turns, listed, _template_options(request)), as_prompt)
    except BadRow as problem:
        raise BadField("messages", f"the conversation cannot be used: {problem}") from None
    except RecursionError:
        raise BadField("tools" if tools else "messages", "the chat template recurses too deeply on them") from None
    if not request.continues_last_message:
        return text
    if _END_OF_TEXT not in text:
        raise BadField("messages", "the chat template does not show the last message, so it cannot be continued")
    return text.rpartition(_END_OF_TEXT)[0]


def _with_readable_calls(message: dict[str, Any]) -> dict[str, Any]:
    """An agent sends back a call that the model spoiled, with an error as its result. Templates need an object."""

    def readable(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
            return call
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(function["arguments"]), dict):
                return call
        return call | {"function": function | {"arguments": "{}"}}

    if not message.get("tool_calls"):
        return message
    return message | {"tool_calls": list(map(readable, message["tool_calls"]))}


def _template_options(request: ChatRequest) -> dict[str, Any]:
    if reserved := (RESERVED_OPTIONS | _SPECIAL_TOKENS) & request.template_options.keys():
        raise BadField("chat_template_kwargs", f"{min(reserved)} cannot be set here")
    if len(json.dumps(request.template_options)) > MAX_OPTIONS_BYTES:
        raise BadField("chat_template_kwargs", f"they have at most {MAX_OPTIONS_BYTES >> 10} KiB")
    options: dict[str, Any] = {}
    thinks = request.thinks
    if request.reasoning_effort is not None:
        options["reasoning_effort"] = request.reasoning_effort
        if thinks is None:
            thinks = request.reasoning_effort != "none"
    if thinks is not None:
        options |= dict.fromkeys(THINKING_SWITCHES, thinks)
    return options | dict(request.template_options)


def _listed(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _render(template: ChatTemplate, conversation: Conversation, as_prompt: bool) -> str:
    """Many templates fail on a tool that lacks a description or properties, and then get empty ones."""
    try:
        return template.render(conversation, as_prompt)
    except BadRow:
        if not conversation.tools:
            raise
    completed = []
    for tool in conversation.tools:
        parameters = {"type": "object", "properties": {}} | tool["function"].get("parameters", {})
        function = tool["function"] | {"description": tool["function"].get("description", ""), "parameters": parameters}
        completed.append(tool | {"function": function})
    return template.render(conversation._replace(tools=completed), as_prompt)


def _written_calls(calls: CallFormat, functions: list[dict[str, Any]]) -> str:
    each = [
        function["name"] + calls.middle[0] + json.dumps(function["arguments"], ensure_ascii=False)
        for function in functions
    ]
    between = calls.between[0] if calls.between else calls.end[0] + calls.start[0]
    return (calls.start[0] + between.join(each) + calls.end[0]).replace(ANY_ID, "0")


def _with_history_shown(turns: list[Turn], traits: TemplateTraits) -> list[Turn]:
    """Raises BadRow if earlier calls or results would be lost."""
    shown = []
    for turn in turns:
        if turn["role"] == "tool" and not traits.shows_results:
            raise BadRow("the model's chat template does not show the results of tools")
        if "tool_calls" in turn and not traits.shows_calls:
            if traits.format.calls is None:
                raise BadRow("the model's chat template does not show tool calls")
            written = _written_calls(traits.format.calls, [call["function"] for call in turn["tool_calls"]])
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] += written
        if "tool_calls" in turn and traits.format.has_channels:
            turn = _as_one_channel_call(turn)
        shown.append(_with_short_ids(turn) if traits.needs_short_ids else turn)
    return shown


def _as_one_channel_call(turn: Turn) -> Turn:
    """The template of gpt-oss shows a turn's first call, and refuses it if it has both content and reasoning."""
    if len(turn["tool_calls"]) > 1:
        raise BadRow("the model's chat template shows only one call in a turn")
    if not (turn["content"] and turn.get("reasoning_content")):
        return turn
    return turn | {"content": "", "reasoning_content": f"{turn['reasoning_content']}\n\n{turn['content']}"}


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates refuse an id unless it has nine letters and digits."""

    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in fields:
            return fields
        return fields | {key: hashlib.sha256(ascii(fields[key]).encode()).hexdigest()[:9]}

    if "tool_calls" in turn:
        return turn | {"tool_calls": [shortened(call, "id") for call in turn["tool_calls"]]}
    return shortened(turn, "tool_call_id")


def _with_tools_described(turns: list[Turn], tools: list[dict[str, Any]], calls: CallFormat) -> list[Turn]:
    """DeepSeek's templates write calls, and leave it to the system message to list the tools."""
    lines = ["## Tools", "You can call these tools:"]
    lines += [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    if not calls.tagged:
        example = _written_calls(calls, [{"name": "tool_name", "arguments": {"parameter": "value"}}])
        lines += ["Write a call in exactly this form:", example]
    description = "\n".join(lines)
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{description}"}, *turns[1:]]
    return [{"role": "system", "content": description}, *turns]
