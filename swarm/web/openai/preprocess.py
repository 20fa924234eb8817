"""Turns the body of a request into tokens and options. This runs off the event loop, often in a helper process."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from swarm.data.chat.conversation import Conversation
from swarm.errors import BadRow
from swarm.web.api.errors import ApiError, too_long, unsupported
from swarm.web.api.parsing import parse
from swarm.web.api.prompter import Catalog, Prompter
from swarm.web.chat.fields import ChatFields, OutputFields
from swarm.web.chat.prepare import PreparedChat
from swarm.web.chat.requests import ChatRequest, OutputFormat
from swarm.web.chat.schema_limits import check_output
from swarm.web.openai.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    CompletionRequest,
    EmbeddingRequest,
    SamplingRequest,
)

_MAX_REPEATED_TOKENS = 1 << 17  # This limits a prompt's tokens times n, as each completion keeps its own history.
MAX_SCORES = 1 << 23  # The most log-probabilities that the front end holds for a request: some hundreds of MiB.
_MAX_EMBEDDED_TOKENS = 1 << 20
BodyT = TypeVar("BodyT", bound=SamplingRequest)


@dataclass
class Prepared(Generic[BodyT]):
    """A checked request for completions. It is small, however large the request was, except for the prompts."""

    body: BodyT  # It has the model's defaults, and no longer has its prompts.
    prompts: list[Sequence[int]]
    max_tokens: list[int]  # For each prompt.
    end_tokens: frozenset[int]
    stops: Sequence[str]
    alternatives: int | None  # It is None unless the completions' log-probabilities are asked for.
    echoes: list[str] = field(default_factory=list)  # The prompts' texts, if they are to be sent back.
    chat: PreparedChat | None = None  # It no longer has its prompt.
    output: OutputFormat | None = None  # This is for a request that is not a chat.

    @property
    def prompt_alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each of the prompts'. It is None unless those are scored."""
        asked = [self.body.prompt_logprobs, self.alternatives if self.echoes else None]
        return max((count for count in asked if count is not None), default=None)


def prepare_completion(catalog: Catalog, data: bytes) -> Prepared[CompletionRequest]:
    body = parse(catalog, CompletionRequest, data)
    model = catalog.find(body.model)
    body = _checked(model, body)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"prompts times n is at most {MAX_CHOICES}", "prompt")
    prompts = [_prompt_ids(model, prompt, "prompt", body.add_special_tokens) for prompt in body.prompt]
    prepared = Prepared(
        body=_without(body, "prompt", *OutputFields.model_fields),
        prompts=prompts,
        max_tokens=_fit_max_tokens(model, prompts, body, body.max_tokens, "prompt"),
        end_tokens=_end_tokens(body, model.end_tokens),
        stops=body.stop,
        alternatives=body.logprobs,
    )
    if output := body.output_format():
        check_output(output)
        _check_constrained(body)
        prepared.output = output
        prepared.end_tokens |= model.reply_end_tokens
    if body.echo:
        prepared.echoes = [each if isinstance(each, str) else model.tokenizer.decode(each) for each in body.prompt]
    alternatives = prepared.prompt_alternatives
    if alternatives is not None and sum(map(len, prompts)) * (1 + alternatives) > MAX_SCORES:
        raise ApiError(400, f"the prompts may have {MAX_SCORES:,} log-probabilities in all: send fewer", "prompt")
    return prepared


def prepare_chat(catalog: Catalog, data: bytes) -> Prepared[ChatCompletionRequest]:
    body = parse(catalog, ChatCompletionRequest, data)
    max_tokens = body.max_completion_tokens or body.max_tokens
    prepared = prepare_conversation(catalog, body, body.chat_request(), max_tokens, body.add_special_tokens)
    prepared.body = _without(prepared.body, *ChatFields.model_fields.keys() - {"include_reasoning"})
    if body.logprobs or body.top_logprobs:
        prepared.alternatives = body.top_logprobs
    return prepared


def prepare_conversation(
    catalog: Catalog, body: BodyT, request: ChatRequest, max_tokens: int | None, add_special_tokens: bool = False
) -> Prepared[BodyT]:
    """Prepare a chat, whichever route it came through. `body` has its model and its sampling fields."""
    model = catalog.find(body.model)
    body = _checked(model, body)
    chat = model.chat_preparer.prepare(request)
    if chat.is_constrained:
        _check_constrained(body)
    prompts = [_prompt_ids(model, chat.prompt, "messages", add_special_tokens)]
    stops = body.stop
    if model.chat.stop_text and not body.ignore_eos and not chat.is_constrained:
        stops = [*stops, model.chat.stop_text]
    return Prepared(
        body=body,
        prompts=prompts,
        max_tokens=_fit_max_tokens(model, prompts, body, max_tokens, "messages"),
        end_tokens=_end_tokens(body, model.reply_end_tokens),
        stops=stops,
        alternatives=None,
        chat=replace(chat, prompt=""),
    )


def _without(body: BodyT, *names: str) -> BodyT:
    return body.model_copy(update=dict.fromkeys(names))


def _check_constrained(body: SamplingRequest) -> None:
    for name in ("ignore_eos", "min_tokens"):
        if getattr(body, name):
            raise ApiError(400, f"{name} cannot be combined with a grammar, which decides where a reply ends", name)


def _checked(model: Prompter, body: BodyT) -> BodyT:
    """Check what both routes take, and return the body with the model's defaults for the fields that it left out."""
    if not model.has_head:
        raise ApiError(400, "the model has no LM head, so it only answers /v1/embeddings", "model")
    if body.best_of not in (1, body.n):
        raise unsupported("best_of")
    if body.stream and body.prompt_logprobs is not None:
        raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
    model.check_ids(list(body.logit_bias), "logit_bias")
    model.check_ids(body.stop_token_ids, "stop_token_ids")
    unset = type(body).model_fields.keys() - body.model_fields_set
    return body.model_copy(update={name: value for name, value in model.defaults.items() if name in unset})


def _end_tokens(body: SamplingRequest, own: frozenset[int]) -> frozenset[int]:
    return frozenset(body.stop_token_ids) | (frozenset() if body.ignore_eos else own)


def _prompt_ids(model: Prompter, prompt: str | list[int], param: str, add_special_tokens: bool) -> Sequence[int]:
    ids = model.encode(prompt, param, add_special_tokens) if isinstance(prompt, str) else prompt
    if len(ids) > model.context:
        raise too_long(model.context, param, str(len(ids)))
    start_token = model.tokenizer.bos_token_id
    if not ids and start_token is not None:
        ids = [start_token]
    if not ids:
        raise ApiError(400, "a prompt needs a token", param)
    model.check_ids(ids, param)
    return array("i", ids)  # Unlike a list, this is unpickled in no time.


def _fit_max_tokens(
    model: Prompter, prompts: Sequence[Sequence[int]], body: SamplingRequest, asked: int | None, param: str
) -> list[int]:
    """Return the number of tokens to generate for each prompt, which by default fills the context."""
    longest = max(map(len, prompts))
    if body.n > 1 and body.n * longest > _MAX_REPEATED_TOKENS:
        raise ApiError(400, f"n times the prompt's tokens is at most {_MAX_REPEATED_TOKENS:,}", "n")
    positions = model.context + 1  # The last token is never fed back, so it needs no position.
    needed = body.min_tokens if asked is None else asked
    if longest + needed > positions:
        raise too_long(model.context, param, str(longest), needed)
    if asked is None:
        default = max(model.defaults.get("max_new_tokens", positions), body.min_tokens)
        return [min(default, positions - len(prompt)) for prompt in prompts]
    if body.min_tokens > asked:
        raise ApiError(400, f"min_tokens is at most max_tokens, which is {asked}", "min_tokens")
    return [asked] * len(prompts)


# Embeddings.


@dataclass
class PreparedEmbedding:
    body: EmbeddingRequest  # It no longer has its inputs.
    inputs: list[Sequence[int]]


def prepare_embedding(catalog: Catalog, data: bytes) -> PreparedEmbedding:
    body = parse(catalog, EmbeddingRequest, data)
    model = catalog.find(body.model)
    pooling = model.pooling
    if pooling.refusal:
        raise ApiError(400, f"the model's embeddings cannot be made here: {pooling.refusal}", "model")
    instruction = _instruction(model, body.prompt_name or pooling.default_prompt)
    limit = min(pooling.max_tokens or model.context, model.context)
    most_tokens = max(_MAX_EMBEDDED_TOKENS, limit)
    tokens = 0
    inputs: list[Sequence[int]] = []
    for given in body.input:
        if not given:
            raise ApiError(400, "an input cannot be empty", "input")
        if body.prompt_name and not isinstance(given, str):
            raise ApiError(400, "prompt_name goes with texts, and not with ids", "prompt_name")
        text = _embedded_text(model, instruction, given) if isinstance(given, str) else given
        inputs.append(_prompt_ids(model, text, "input", add_special_tokens=not pooling.uses_chat_template))
        if len(inputs[-1]) > limit:
            raise too_long(limit, "input", str(len(inputs[-1])))
        tokens += len(inputs[-1])
        if tokens > most_tokens:
            raise ApiError(400, f"the inputs may have {most_tokens:,} tokens in all: send fewer", "input")
    return PreparedEmbedding(body.model_copy(update={"input": []}), inputs)


def _instruction(model: Prompter, name: str | None) -> str:
    prompts = model.pooling.prompts
    if name is None:
        return ""
    if name not in prompts:
        raise ApiError(400, f"the model has no prompt {name!r}; it has {', '.join(prompts) or 'none'}", "prompt_name")
    if prompts[name] and not model.pooling.pools_prompt:
        raise ApiError(400, "the model leaves its prompts out of the pooling, which is not supported", "prompt_name")
    return prompts[name] or ""


def _embedded_text(model: Prompter, instruction: str, text: str) -> str:
    if not model.pooling.uses_chat_template:
        return instruction + text
    turns = [{"role": "user", "content": text}]
    if instruction:
        turns.insert(0, {"role": "system", "content": instruction})
    try:
        return model.chat.template().render(Conversation(turns))
    except BadRow as problem:
        raise ApiError(400, f"the input cannot be used: {problem}", "input") from None
