"""The bodies of requests."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from swarm.web.api.parsing import RequestBody, Text
from swarm.web.chat.fields import ChatFields, OutputFields

MAX_CHOICES = 128  # The limit on prompts times n.
MAX_ALTERNATIVES = 20
MAX_INPUTS = 2048


def _as_list(value: Any) -> Any:
    """Wrap one string, or one list of token ids, in a list."""
    is_ids = isinstance(value, list) and bool(value) and type(value[0]) is int
    if isinstance(value, str) or is_ids:
        return [value]
    return value


Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
StopString = Annotated[Text, Field(max_length=1000)]
TokenId = Annotated[int, Field(ge=0)]
Bias = Annotated[float, Field(ge=-100, le=100)]
# With `fail_fast`, a list of millions of wrong items makes one error.
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_OneOrMoreStops = BeforeValidator(_as_list, json_schema_input_type=str | list[str])
_OneOrMorePrompts = BeforeValidator(_as_list, json_schema_input_type=str | list[int] | list[str | list[int]])


class StreamOptions(BaseModel):
    """The `stream_options` of a request."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # With `include_usage`, every chunk has the usage so far.


class SamplingRequest(RequestBody):
    """The fields that both completion routes take."""

    ignored = frozenset(
        {
            *(
                "user",
                "safety_identifier",
                "metadata",
                "store",
                "service_tier",
                "prediction",
            ),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
        }
    )
    inert_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "suffix": ("",),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "parallel_tool_calls": (True, False),
    }

    model: str
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Probability = 1.0
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: Annotated[int, Field(description="It must be 1 or `n`.")] = 1
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=64, fail_fast=True), _OneOrMoreStops] = Field(default=[])
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[TokenId, Bias], Field(max_length=1024)] = Field(default={})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # OpenAI's API lacks the fields below.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024, fail_fast=True)] = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    ignore_eos: bool = False
    speculate: Annotated[int, Field(ge=0, le=32)] = 0


class CompletionRequest(SamplingRequest, OutputFields):
    """The body of POST /v1/completions."""

    prompt: Annotated[list[Text | Ids], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True), _OneOrMorePrompts]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatCompletionRequest(SamplingRequest, ChatFields):
    """The body of POST /v1/chat/completions."""

    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_special_tokens: bool = False  # The template adds its own.


class EmbeddingRequest(RequestBody):
    """The body of POST /v1/embeddings."""

    ignored = frozenset({"user"})

    model: str
    input: Annotated[list[Text | Ids], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True), _OneOrMorePrompts]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: Annotated[str, Field(max_length=200)] | None = None  # One of the model's own, such as `query`.


class TokenizeRequest(RequestBody):
    """The body of POST /tokenize. With `messages`, it also takes the fields of a chat that shape its prompt."""

    model: str | None = None
    prompt: Text | None = None
    content: Text | None = None  # This is llama.cpp's name for `prompt`.
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    tools: list[Any] | None = None


class DetokenizeRequest(RequestBody):
    """The body of POST /detokenize."""

    model: str | None = None
    tokens: Ids
