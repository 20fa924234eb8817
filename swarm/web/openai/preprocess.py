"""Turns the body of an HTTP request into generation requests: model, chat template, tokens and sampling parameters."""

import secrets
from typing import Any

import torch

from swarm.client.client import Client
from swarm.client.generation.engine import GenerationEngine
from swarm.client.generation.requests import Deliver, GenerationRequest, ModelEnds, SamplingParams
from swarm.client.generation.speculative import load_draft_model
from swarm.coordinator.serving.preflight import ResolvedModel
from swarm.data.chat.template import ChatFormat
from swarm.errors import BadRow, InputError
from swarm.model.meta_model import parse_config
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.model.weights import derive_seed
from swarm.settings import ApiSettings
from swarm.web.openai.protocol import MAX_CHOICES, ApiError, ChatCompletionRequest, CompletionRequest, SamplingRequest
from swarm.web.openai.served_models import NamedModel, adapted_model, base_model

_DEFAULT_CONTEXT = 1 << 16  # For a model whose config gives none.
_MAX_CHARACTERS_PER_TOKEN = 256  # A prompt with more for each token of the context is not even tokenized.
_MAX_REPEATED_TOKENS = 1 << 17  # This limits a prompt's tokens times n, as each completion keeps its own history.
_GREEDY_TEMPERATURE = 1e-5  # A temperature up to this is taken as 0.


class RequestProcessor:
    """Holds what is served over HTTP (the model, its adapters and its draft model), and checks requests against it."""

    def __init__(self, served: ResolvedModel, settings: ApiSettings) -> None:
        """Raises InputError for a wrong adapter or draft model."""
        self._served = served
        self.settings = settings
        self._base = base = base_model(served, parse_config(served.config))
        # If the swarm starts workers of its own, this machine's GPUs are theirs.
        has_free_gpu = served.settings.workers == 0 and torch.cuda.is_available()
        self._device = torch.device("cuda" if has_free_gpu else "cpu")
        if served.model.name in settings.adapter:
            raise InputError(f"--adapter {served.model.name}: that is the name of the model itself")
        self.models = {served.model.name: base}
        for name, path in settings.adapter.items():
            self.models[name] = adapted_model(base, served, name, path)
        self._draft_model = None
        if settings.draft:
            self._draft_model = load_draft_model(settings.draft, base.tokenizer, self._device, base.config)
        self._max_positions: int = getattr(base.config, "max_position_embeddings", None) or _DEFAULT_CONTEXT

    def make_engine(self, invite: str, deliver: Deliver) -> GenerationEngine:
        """Connect to the swarm as a client, and load the embeddings and the LM heads."""
        client = Client(invite)
        dtype = torch.float32 if self._device.type == "cpu" else client.dtype
        served = self._served

        def load(model: NamedModel) -> EmbeddingAndHead:
            returns_tuples = served.model.blocks_return_tuples
            return EmbeddingAndHead(
                model.config, served.files, self._device, dtype, returns_tuples, replaced=model.replaced
            )

        embed_head = load(self._base)
        for model in self.models.values():
            model.ends = ModelEnds(model.tokenizer, load(model) if model.replaced else embed_head)
        assert self._base.ends
        return GenerationEngine(client, self._base.ends, deliver, self.settings.head, self._draft_model)

    def model(self, name: str) -> NamedModel:
        """Return the model that a request names."""
        if name == self._served.settings.model:
            name = self._served.model.name
        if name not in self.models:
            message = f"there is no model {name[:200]!r}; there is {', '.join(self.models)}"
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]

    def generation_requests(self, body: SamplingRequest) -> list[GenerationRequest]:
        """Return a generation request for each prompt."""
        model = self.model(body.model)
        if not hasattr(model.tokenizer, "backend_tokenizer"):
            raise ApiError(400, "the model has no tokenizer.json, so it can be used only through the SDK", "model")
        if max(body.logit_bias, default=0) >= model.config.vocab_size:
            raise ApiError(400, f"logit_bias: the model has {model.config.vocab_size} tokens", "logit_bias")
        end_tokens, stops = model.end_tokens, body.stop
        if isinstance(body, ChatCompletionRequest):
            chat = model.chat
            if chat is None:
                raise ApiError(400, "the model has no chat template: use /v1/completions", "messages")
            prompt_field = "messages"
            prompts = [self._tokenize(model, _chat_prompt(chat, body), add_special_tokens=False)]
            end_tokens = frozenset(chat.stop_ids)
            if chat.stop_text and not body.ignore_eos:
                stops = [*stops, chat.stop_text]
            max_tokens = body.max_completion_tokens or body.max_tokens
            alternatives = body.top_logprobs if body.logprobs or body.top_logprobs else None
            scores_prompt = False
        else:
            assert isinstance(body, CompletionRequest)
            if len(body.prompt) * body.n > MAX_CHOICES:
                raise ApiError(400, f"prompts times n is at most {MAX_CHOICES}", "prompt")
            prompt_field = "prompt"
            prompts = [self._tokenize(model, prompt) for prompt in body.prompt]
            max_tokens = body.max_tokens
            alternatives = body.logprobs
            scores_prompt = body.echo and alternatives is not None
        if body.n > 1 and body.n * max(map(len, prompts)) > _MAX_REPEATED_TOKENS:
            raise ApiError(400, f"n times the prompt's tokens is at most {_MAX_REPEATED_TOKENS:,}", "n")
        return [
            GenerationRequest(
                prompt=prompt,
                max_tokens=self._fit_max_tokens(prompt, max_tokens, prompt_field),
                params=_sampling_params(body, alternatives),
                count=body.n,
                stops=stops,
                end_tokens=frozenset() if body.ignore_eos else end_tokens,
                adapter=model.adapter,
                ends=model.ends,
                continues_text=isinstance(body, CompletionRequest),
                scores_prompt=scores_prompt,
                prompt_alternatives=alternatives or 0,
                speculate=self.settings.speculate if body.speculate is None else body.speculate,
            )
            for prompt in prompts
        ]

    def _tokenize(self, model: NamedModel, prompt: str | list[int], **options: Any) -> list[int]:
        if len(prompt) > _MAX_CHARACTERS_PER_TOKEN * self._max_positions:
            message = f"the prompt is far beyond the context of {self._max_positions} tokens"
            raise ApiError(400, message, code="context_length_exceeded")
        ids = model.tokenizer.encode(prompt, verbose=False, **options) if isinstance(prompt, str) else prompt
        if not ids and model.tokenizer.bos_token_id is not None:
            return [model.tokenizer.bos_token_id]
        if not ids or min(ids) < 0 or max(ids) >= model.config.vocab_size:
            raise ApiError(400, f"a prompt needs a token, and ids are below {model.config.vocab_size}", "prompt")
        return ids

    def _fit_max_tokens(self, prompt: list[int], asked: int | None, prompt_field: str) -> int:
        """Return the number of tokens to generate, which by default fills the context."""
        room = self._max_positions + 1 - len(prompt)  # The last token is never fed back, so it needs no position.
        if room <= 0 or (asked or 0) > room:
            message = f"the model's maximum context length is {self._max_positions} tokens"
            message += f", and the {prompt_field} took {len(prompt)}"
            if asked:
                message += f" with {asked} more asked for"
            raise ApiError(400, message, prompt_field, "context_length_exceeded")
        return room if asked is None else asked


def _chat_prompt(chat: ChatFormat, body: ChatCompletionRequest) -> str:
    try:
        return chat.prompt([{"role": message.role, "content": message.content} for message in body.messages])
    except BadRow as problem:
        raise ApiError(400, f"the conversation cannot be used: {problem}", "messages") from None


def _sampling_params(body: SamplingRequest, alternatives: int | None) -> SamplingParams:
    return SamplingParams(
        temperature=body.temperature if body.temperature > _GREEDY_TEMPERATURE else 0,
        top_k=max(0, body.top_k),
        top_p=body.top_p,
        min_p=body.min_p,
        seed=secrets.randbits(62) if body.seed is None else derive_seed(body.seed),
        bias=body.logit_bias,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        alternatives=alternatives,
    )
