"""Turns a chat request into a prompt and the rules for its replies. Nothing here imports torch."""

import json
import re
from dataclasses import dataclass
from typing import Any

from swarm.data.chat.template import ChatFormat, ChatTemplate
from swarm.errors import BadRow
from swarm.web.chat.formats import NAME_PATTERN, ReplyFormat, trigger
from swarm.web.chat.parser import Position, ReplyParser, ReplyRules
from swarm.web.chat.probes import TemplateTraits
from swarm.web.chat.prompts import render_prompt
from swarm.web.chat.requests import BadField, ChatRequest, OutputFormat, Tool
from swarm.web.chat.schema_limits import check_output, check_schema

MAX_TOOLS = 512
_SCHEMAS_FOR_ALL_TOOLS = 5  # All tools together may be as large as this many schemas.
_TOOL_NAME = re.compile(NAME_PATTERN + "{1,128}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class PreparedChat:
    """A request's prompt, and what its replies can hold."""

    prompt: str
    keeps_special_tokens: bool  # The parser needs their text.
    rules: ReplyRules
    output: OutputFormat | None = None
    strict_tools: frozenset[str] = frozenset()

    @property
    def is_constrained(self) -> bool:
        return self.output is not None or self.rules.constrains_calls

    def new_parser(self) -> ReplyParser:
        return ReplyParser(self.rules)


class ChatPreparer:
    """A model's chat templates, and the reply format of each."""

    def __init__(self, chat: ChatFormat, tokenizer: Any) -> None:
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._special_tokens = [token.content for token in added.values() if token.special]
        self._templates: dict[bool, tuple[ChatTemplate, TemplateTraits]] = {}
        end_texts = [added[token].content for token in chat.stop_ids if token in added]
        end_texts.append(chat.stop_text)
        for has_tools in (False, True):
            try:
                template = chat.template(has_tools)
            except BadRow:
                continue
            traits = TemplateTraits(template, end_texts, getattr(tokenizer, "response_template", None))
            self._templates[has_tools] = template, traits

    def prepare(self, request: ChatRequest) -> PreparedChat:
        """Render the prompt, which takes long for a long conversation. Raises BadField."""
        check_schema([list(tool) for tool in request.tools], "tools", _SCHEMAS_FOR_ALL_TOOLS)
        if request.output:
            check_output(request.output)
        tools = [] if request.tool_choice == "none" else list(request.tools)
        if bool(tools) not in self._templates:
            raise BadField("messages", "none of the model's chat templates is the default")
        template, traits = self._templates[bool(tools)]
        callable_tools = _callable_tools(request, tools)
        if tools and traits.format.calls is None:
            if traits.shows_tools:
                raise BadField("tools", "the model's chat template has a format for calls that is not supported")
            raise BadField("tools", "the model's chat template does not take tools")
        prompt = render_prompt(template, traits, request, tools)
        must_call = request.tool_choice == "required"
        if must_call and request.continues_last_message:
            raise BadField("tool_choice", "a call cannot be required of a message that is being continued")
        if request.output and request.continues_last_message:
            raise BadField(request.output.param, "it cannot hold for a message that is being continued")
        strict_tools = frozenset(tool.name for tool in callable_tools if tool.strict)
        is_narrowed = len(callable_tools) < len(tools)
        rules = ReplyRules(
            format=traits.format,
            position="answer" if request.continues_last_message else _position(prompt, traits.format),
            tools={tool.name: tool.parameters or _NO_ARGUMENTS for tool in callable_tools},
            must_call=must_call,
            parallel_calls=request.parallel_calls,
            constrains_calls=bool(tools) and (must_call or is_narrowed or bool(strict_tools or request.output)),
            constrains_answer=request.output is not None,
        )
        markers = "\n".join(traits.format.markers(with_calls=bool(tools)))
        keeps_special_tokens = any(token in markers for token in self._special_tokens)
        return PreparedChat(prompt, keeps_special_tokens, rules, request.output, strict_tools)


def _callable_tools(request: ChatRequest, tools: list[Tool]) -> list[Tool]:
    if len(tools) > MAX_TOOLS:
        raise BadField("tools", f"there can be at most {MAX_TOOLS}")
    names: set[str] = set()
    for tool in tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise BadField("tools", f"a name has 1 to 128 letters, digits, _, . and -, unlike {tool.name[:200]!r}")
        if tool.name in names:
            raise BadField("tools", f"two are named {tool.name}")
        if (tool.parameters or {}).get("type", "object") != "object":
            raise BadField("tools", f"the parameters of {tool.name} must have the type object")
        names.add(tool.name)
    if request.tool_choice == "required" and not tools:
        raise BadField("tool_choice", "a call is required, but there are no tools")
    if request.allowed_tools is None or not tools:
        return tools
    if not request.allowed_tools:
        raise BadField("tool_choice", "it allows no tool")
    if unknown := set(request.allowed_tools) - names:
        raise BadField("tool_choice", f"there is no tool named {json.dumps(min(unknown)[:200])}")
    return [tool for tool in tools if tool.name in request.allowed_tools]


def _position(prompt: str, reply: ReplyFormat) -> Position:
    """Some templates open the reasoning in the prompt, or close it there to turn it off."""
    ending = prompt[-200:].rstrip()
    if reply.reasoning and ending.endswith(reply.reasoning.open.strip()):
        return "reasoning"
    if reply.reasoning and ending.endswith(trigger(reply.reasoning.close)):
        return "before_answer"
    return "start"
