"""The handlers of OpenAI's routes, and of vLLM's for tokens."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from swarm.client.generation.requests import GenerationRequest, SamplingParams
from swarm.model.weights import derive_seed
from swarm.web.api.call import Call
from swarm.web.api.endpoint import Endpoint
from swarm.web.api.formatter import Formatter
from swarm.web.openai import protocol, replies, tokenization
from swarm.web.openai.chat_formatter import ChatFormatter
from swarm.web.openai.completion_formatter import CompletionFormatter
from swarm.web.openai.embedding_formatter import EmbeddingFormatter
from swarm.web.openai.preprocess import Prepared, prepare_chat, prepare_completion, prepare_embedding

_GREEDY_TEMPERATURE = 1e-5  # A temperature up to this is taken as 0.
_STARTED_AT = int(time.time())


async def _list_models(call: Call) -> web.StreamResponse:
    cards = [_model_card(call, name) for name in call.models]
    return await call.respond(replies.ModelList(data=cards).model_dump_json())


async def _show_model(call: Call) -> web.StreamResponse:
    return await call.respond(_model_card(call, call.request.match_info["name"]).model_dump_json())


def _model_card(call: Call, name: str) -> replies.ModelCard:
    model = call.model(name)
    base = model.deployment.name
    context = model.prompter.context
    parent = None if call.catalog.listed_name(name) == base else base
    return replies.ModelCard(id=name, created=_STARTED_AT, max_model_len=context, context_length=context, parent=parent)


async def _complete(call: Call) -> web.StreamResponse:
    call.check_room()
    prepared = await call.prepare(prepare_completion)
    return await generate(call, prepared, CompletionFormatter(call, prepared))


async def _chat(call: Call) -> web.StreamResponse:
    call.check_room()
    prepared = await call.prepare(prepare_chat)
    return await generate(call, prepared, ChatFormatter(call, prepared))


async def generate(call: Call, prepared: Prepared[Any], formatter: Formatter) -> web.StreamResponse:
    """Run a prepared request, and send its reply in the formatter's wire format."""
    body: protocol.SamplingRequest = prepared.body
    model = call.model(body.model)
    chat = prepared.chat
    make_constraint = None
    if constrained := (chat if chat and chat.is_constrained else prepared.output):
        make_constraint = await call.compile(model, constrained, len(prepared.prompts))
    requests = [
        GenerationRequest(
            prompt=prompt,
            max_tokens=max_tokens,
            params=_sampling_params(body, prepared.alternatives),
            count=body.n,
            stops=prepared.stops,
            end_tokens=prepared.end_tokens,
            min_tokens=body.min_tokens,
            continues_text=isinstance(body, protocol.CompletionRequest),
            keeps_special_tokens=not body.skip_special_tokens or bool(chat and chat.keeps_special_tokens),
            scores_prompt=prepared.prompt_alternatives is not None,
            prompt_alternatives=prepared.prompt_alternatives or 0,
            speculate=body.speculate,
            make_constraint=make_constraint,
        )
        for prompt, max_tokens in zip(await _as_lists(prepared.prompts), prepared.max_tokens, strict=True)
    ]
    return await call.generate(model, requests, formatter)


async def _as_lists(prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    """A request may have millions of ids, so other requests run between its prompts."""
    lists: list[list[int]] = []
    for prompt in prompts:
        if lists:
            await asyncio.sleep(0)
        lists.append(list(prompt))
    return lists


def _sampling_params(body: protocol.SamplingRequest, alternatives: int | None) -> SamplingParams:
    return SamplingParams(
        seed=secrets.randbits(62) if body.seed is None else derive_seed(body.seed),
        temperature=body.temperature if body.temperature > _GREEDY_TEMPERATURE else 0,
        top_k=max(0, body.top_k),
        top_p=body.top_p,
        min_p=body.min_p,
        bias=body.logit_bias,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repetition_penalty=body.repetition_penalty,
        alternatives=alternatives,
    )


async def _embed(call: Call) -> web.StreamResponse:
    call.check_room()
    prepared = await call.prepare(prepare_embedding)
    model = call.model(prepared.body.model)
    pooling = model.prompter.pooling
    requests = [GenerationRequest(ids, 0, pooling=pooling.mode) for ids in await _as_lists(prepared.inputs)]
    return await call.generate(model, requests, EmbeddingFormatter(prepared, pooling), may_queue=True)


async def _tokenize(call: Call) -> web.StreamResponse:
    return await call.respond(await call.prepare(tokenization.tokenize))


async def _detokenize(call: Call) -> web.StreamResponse:
    return await call.respond(await call.prepare(tokenization.detokenize))


OPENAI_ENDPOINTS = [
    Endpoint("GET", "/v1/models", _list_models, "List the models and their adapters.", None, replies.ModelList),
    Endpoint("GET", "/v1/models/{name:.+}", _show_model, "Describe one model.", None, replies.ModelCard),
    Endpoint("POST", "/v1/completions", _complete, "Continue texts.", protocol.CompletionRequest, replies.Completion),
    Endpoint(
        "POST",
        "/v1/chat/completions",
        _chat,
        "Answer a conversation.",
        protocol.ChatCompletionRequest,
        replies.ChatCompletion,
    ),
    Endpoint("POST", "/v1/embeddings", _embed, "Embed texts.", protocol.EmbeddingRequest, replies.EmbeddingList),
    Endpoint("POST", "/tokenize", _tokenize, "Turn text into ids.", protocol.TokenizeRequest, replies.Tokenized),
    Endpoint(
        "POST", "/detokenize", _detokenize, "Turn ids into text.", protocol.DetokenizeRequest, replies.Detokenized
    ),
]
