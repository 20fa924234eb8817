"""The bodies of Anthropic's requests, and what they become for a model."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from swarm.web.api.parsing import parse
from swarm.web.api.prompter import Catalog
from swarm.web.api.turn_request import TurnRequest, merged_turns, string_field, text_of
from swarm.web.chat.fields import Part, ReasoningEffort, ResponseFormat
from swarm.web.chat.requests import BadField, ChatRequest, Tool
from swarm.web.openai.preprocess import Prepared, prepare_conversation
from swarm.web.openai.protocol import SamplingRequest, StopString
from swarm.web.openai.tokenization import encode_any_length

# Claude Code begins its system prompt with a block that differs in each request, and would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"


class InputMessage(Part):
    """One turn, as text or as blocks."""

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)]


def _check_tool_type(name: Any) -> Any:
    if name != "custom":
        raise ValueError(f"{str(name)[:100]!r} is not supported, only tools with an input_schema of their own")
    return name


class MessageTool(Part):
    """A tool that the client runs. Those that Anthropic defines have other types."""

    type: Annotated[Literal["custom"], BeforeValidator(_check_tool_type)] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class MessageToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Part):
    effort: ReasoningEffort | None = None
    format: ResponseFormat | None = None


class CountTokensRequest(TurnRequest):
    """The body of POST /v1/messages/count_tokens."""

    ignored = frozenset(
        {"metadata", "service_tier", "cache_control", "context_management", "diagnostics", "inference_geo", "speed"}
    )
    inert_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mcp_servers": ([],)}

    messages: Annotated[list[InputMessage], Field(min_length=1, fail_fast=True)]
    system: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = ""
    tools: list[MessageTool] = Field(default=[], fail_fast=True)
    tool_choice: MessageToolChoice = MessageToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # The earlier name of `output_config.format`.
    stop_sequences: list[StopString] = Field(default=[], max_length=64, fail_fast=True)
    max_tokens: Annotated[int, Field(ge=0)] | None = None

    def chat_request(self) -> ChatRequest:
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not str(block.get("text")).startswith(_BILLING_BLOCK)]
        turns = [{"role": "system", "content": text_of(system, "system")}] if system else []
        for index, message in enumerate(self.messages):
            turns += _turns(message, f"messages.{index}.content")
        choice = self.tool_choice
        answer = self.output_config.format or self.output_format
        return ChatRequest(
            messages=merged_turns(turns),
            tools=[Tool(each.name, each.description, each.input_schema, each.strict) for each in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            output=answer.output_format("output_config.format") if answer else None,
            thinks=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            template_options=self.chat_template_kwargs or {},
            continues_last_message=self.messages[-1].role == "assistant",
        )


class MessagesRequest(CountTokensRequest):
    """The body of POST /v1/messages."""

    max_tokens: Annotated[int, Field(ge=0)]


def _turns(message: InputMessage, param: str) -> Iterator[dict[str, Any]]:
    """Yield a turn for each block."""
    role = message.role
    if isinstance(message.content, str) or not message.content:
        yield {"role": role, "content": message.content or ""}
        return
    for block in message.content:
        kind = block.get("type")
        if kind in ("tool_use", "thinking", "redacted_thinking") and role != "assistant":
            raise BadField(param, f"only the assistant's messages can have a {kind} block")
        if kind == "tool_use":
            function = {"name": string_field(block, "name", param), "arguments": block.get("input")}
            yield {"role": role, "tool_calls": [{"id": string_field(block, "id", param), "function": function}]}
        elif kind == "tool_result":
            result = text_of(block.get("content"), param)
            if block.get("is_error") and "error" not in result[:100].lower():  # Templates have no such flag.
                result = f"Error: {result}"
            yield {"role": "tool", "tool_call_id": string_field(block, "tool_use_id", param), "content": result}
        elif kind == "thinking":
            yield {"role": role, "reasoning": string_field(block, "thinking", param)}
        elif kind != "redacted_thinking":
            yield {"role": role, "content": text_of([block], param)}


def prepare_message(catalog: Catalog, data: bytes) -> Prepared[SamplingRequest]:
    body = parse(catalog, MessagesRequest, data)
    prepared = prepare_conversation(catalog, body.sampling(stop=body.stop_sequences), body.chat_request(), 0)
    # Clients ask for as many tokens as Anthropic's models can give, so the context is a limit and not an error.
    room = catalog.find(body.model).context + 1 - len(prepared.prompts[0])
    prepared.max_tokens = [min(body.max_tokens, room)]
    return prepared


def count_tokens(catalog: Catalog, data: bytes) -> str:
    body = parse(catalog, CountTokensRequest, data)
    model = catalog.find(body.model)
    prompt = model.chat_preparer.prepare(body.chat_request()).prompt
    return json.dumps({"input_tokens": len(encode_any_length(model, prompt, "messages", add_special_tokens=False))})
