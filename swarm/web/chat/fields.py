"""The fields of OpenAI's and vLLM's completion requests that concern messages, tools and structured output."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from swarm.web.chat.requests import BadField, ChatRequest, OutputFormat, Tool

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ANY_OBJECT = {"type": "object"}


def _parsed(schema: Any) -> Any:
    """vLLM also takes a schema as a string."""
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


Schema = Annotated[dict[str, Any], BeforeValidator(_parsed)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Part(BaseModel):
    """A part of a request's body, in which null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


def _check_tool_type(name: Any) -> Any:
    if name != "function":
        raise ValueError(f"{str(name)[:100]!r} is not supported, only tools of the type function")
    return name


FunctionType = Annotated[Literal["function"], BeforeValidator(_check_tool_type)]


class Function(Part):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Part):
    """An entry of `tools`, or the name of one in `tool_choice`."""

    type: FunctionType = "function"
    function: Function


class AllowedTools(Part):
    """The tools that may be called, out of those that the model sees."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], Field(min_length=1, fail_fast=True)]


class ToolChoice(Part):
    """A `tool_choice`. Its string form stands for the `type`."""

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


def as_typed(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class JsonSchema(Part):
    """A named schema. The reply fits it whether or not it is `strict`."""

    name: str = ""
    value: Schema = Field(alias="schema")


class ResponseFormat(Part):
    """A `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: Schema | None = Field(default=None, alias="schema")  # llama.cpp takes the schema here.

    def output_format(self, param: str) -> OutputFormat | None:
        schema = self.json_schema.value if self.json_schema else self.value
        if self.type == "text":
            return None
        if schema is None and self.type == "json_schema":
            raise BadField(param, "the type json_schema needs a schema")
        return OutputFormat("json", ANY_OBJECT if schema is None else schema, param)


class StructuredOutputs(Part):
    """vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="forbid")

    value: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None


class OutputFields(BaseModel):
    """The fields that constrain the text of an answer."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    def output_format(self) -> OutputFormat | None:
        """Raises BadField if several are given."""
        structured = self.structured_outputs
        formats = [
            self.response_format.output_format("response_format") if self.response_format else None,
            OutputFormat("json", structured.value, "structured_outputs.json"),
            OutputFormat("json", ANY_OBJECT if structured.json_object else None, "structured_outputs.json_object"),
            OutputFormat("regex", structured.regex, "structured_outputs.regex"),
            OutputFormat("choice", structured.choice, "structured_outputs.choice"),
            OutputFormat("json", self.guided_json, "guided_json"),
            OutputFormat("regex", self.guided_regex, "guided_regex"),
            OutputFormat("choice", self.guided_choice, "guided_choice"),
        ]
        given = [each for each in formats if each and each.value is not None]
        if len(given) > 1:
            raise BadField(given[1].param, f"it cannot be combined with {given[0].param}")
        return given[0] if given else None


def _text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        fields = part if isinstance(part, dict) else {"text": part}
        text = fields.get("refusal" if fields.get("type") == "refusal" else "text")
        if fields.get("type") == "thinking":
            parts.append(fields)
        elif isinstance(text, str):
            parts.append({"text": text})
        else:
            raise ValueError("only text is supported")
    return parts


class ChatMessage(Part):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | list[Any] | None, BeforeValidator(_text_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None

    def turn(self) -> dict[str, Any]:
        fields = {name: value for name, value in self if value is not None and name != "refusal"}
        if self.tool_calls:
            kept = "id", "type", "function"
            fields["tool_calls"] = [{key: call[key] for key in kept if key in call} for call in self.tool_calls]
            for call in fields["tool_calls"]:
                if isinstance(function := call.get("function"), dict):  # The client's `parse` adds fields to it.
                    call["function"] = {"name": function.get("name"), "arguments": function.get("arguments")}
        if self.role in ("assistant", "tool"):
            fields.setdefault("content", self.refusal or "")
        return fields


class ChatFields(OutputFields):
    """The fields of a chat completion request that decide its prompt and the form of its replies."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed, json_schema_input_type=str | ToolChoice)] = ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    # OpenAI's API lacks the fields below.
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    include_reasoning: bool = True

    def chat_request(self) -> ChatRequest:
        """Raises BadField."""
        if self.continue_final_message and self.add_generation_prompt:
            raise BadField("continue_final_message", "it cannot be combined with add_generation_prompt")
        choice = self.tool_choice
        mode: Literal["none", "auto", "required"]
        allowed = None
        if choice.type == "function" and choice.function:
            mode = "required"
            allowed = [choice.function.name]
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            mode = choice.allowed_tools.mode
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        elif choice.type == "function" or choice.type == "allowed_tools":
            raise BadField("tool_choice", f"it needs the field {choice.type}")
        else:
            mode = choice.type
        return ChatRequest(
            messages=[message.turn() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and choice.type != "function",
            output=self.output_format(),
            reasoning_effort=self.reasoning_effort,
            template_options=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
            continues_last_message=self.continue_final_message,
        )
