"""The body of POST /v1/responses."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from swarm.web.api.turn_request import TurnRequest, merged_turns, string_field, text_of
from swarm.web.chat.fields import FunctionType, Part, ReasoningEffort, ResponseFormat, as_typed
from swarm.web.chat.requests import BadField, ChatRequest, Tool

Item = dict[str, Any]


class ResponseTool(Part):
    """A function that the client runs. The tools that OpenAI's servers run have other types."""

    type: FunctionType
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ResponseToolChoice(Part):
    """A `tool_choice`. Its string form stands for the `type`."""

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponseTool] = Field(default=[], fail_fast=True)

    def as_given(self) -> Any:
        return self.model_dump(exclude_unset=True) if self.type in ("function", "allowed_tools") else self.type


class TextFormat(ResponseFormat):
    name: str | None = None
    strict: bool | None = None


class TextOptions(Part):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Part):
    effort: ReasoningEffort | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseRequest(TurnRequest):
    """The body of POST /v1/responses."""

    ignored = frozenset(
        {
            *("user", "safety_identifier", "service_tier", "client_metadata", "stream_options"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
            "max_tool_calls",  # It limits only the tools that a server runs.
        }
    )
    inert_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    model: str = ""  # By default it is the first that the key can use.
    input: Annotated[
        list[Item], Field(fail_fast=True), BeforeValidator(_as_items, json_schema_input_type=str | list[Item])
    ]
    instructions: str | None = None
    previous_response_id: Annotated[str, Field(max_length=100)] | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[ResponseTool] = Field(default=[], fail_fast=True)
    tool_choice: Annotated[
        ResponseToolChoice, BeforeValidator(as_typed, json_schema_input_type=str | ResponseToolChoice)
    ] = ResponseToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], fail_fast=True)
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        default={}, max_length=16
    )

    def chat_request(self, turns: Sequence[dict[str, Any]]) -> ChatRequest:
        """`turns` is the whole conversation, from `turn_of`. Raises BadField."""
        if "message.output_text.logprobs" in self.include:
            raise BadField("include", "log-probabilities are not supported here: use /v1/chat/completions")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        mode: Literal["none", "auto", "required"]
        allowed = None
        if choice.type == "function":
            mode = "required"
            allowed = [choice.name]
        elif choice.type == "allowed_tools":
            mode = choice.mode
            allowed = [tool.name for tool in choice.tools]
        else:
            mode = choice.type
        return ChatRequest(
            messages=merged_turns([*system, *turns]),
            tools=[Tool(each.name, each.description, each.parameters, each.strict) for each in self.tools],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and choice.type != "function",
            output=self.text.format.output_format("text.format"),
            reasoning_effort=self.reasoning.effort,
            template_options=self.chat_template_kwargs or {},
        )

    def echoed_fields(self) -> dict[str, Any]:
        """Return what a response repeats of its request."""
        names = {"model", "instructions", "previous_response_id", "store", "max_output_tokens", "metadata"}
        names |= {"tools", "parallel_tool_calls", "reasoning"}
        return self.model_dump(include=names) | {
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": self.tool_choice.as_given(),
            "truncation": "disabled",
        }


def turn_of(item: Item) -> dict[str, Any]:
    """Return what a template needs of an item. Raises BadField."""
    kind = item.get("type") or "message"
    if kind == "message":
        role = item.get("role")
        if role not in ("system", "developer", "user", "assistant"):
            raise BadField("input", "a message's role is system, developer, user or assistant")
        if item.get("content") is None and role != "assistant":
            raise BadField("input", "a message needs content")
        return {"role": "system" if role == "developer" else role, "content": text_of(item.get("content"), "input")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning": text_of(item.get("content") or item.get("summary"), "input")}
    if kind == "function_call":
        function = {name: string_field(item, name, "input") for name in ("name", "arguments")}
        return {
            "role": "assistant",
            "tool_calls": [{"id": string_field(item, "call_id", "input"), "function": function}],
        }
    if kind == "function_call_output":
        call_id = string_field(item, "call_id", "input")
        return {"role": "tool", "tool_call_id": call_id, "content": text_of(item.get("output"), "input")}
    raise BadField("input", f"items of the type {str(kind)[:100]} are not supported")
