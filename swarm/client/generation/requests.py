"""What the generation engine takes, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from swarm.client.adapter_snapshot import AdapterSnapshot


class Ends(Protocol):
    """What lies outside the blocks, as `EmbeddingAndHead` has it."""

    device: torch.device
    vocabulary: int

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the first block's input, or the ids themselves if the first hop has the embedding."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def normalize(self, hidden: Tensor) -> Tensor: ...


class ModelEnds(NamedTuple):
    """What turns text into the blocks' input, and their output into text. An adapter may have its own."""

    tokenizer: Any  # With none, completions have tokens and no text.
    embed_head: Ends


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen."""

    seed: int = 0  # Each token's seed is derived from this, its completion's number and its position.
    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # As in `transformers`, it covers the prompt's tokens too.
    alternatives: int | None = None  # Give log-probabilities, with this many of the likeliest tokens.


class Constraint(Protocol):
    """The tokens that may come next in one completion. One thread calls it at a time, and never the engine's own."""

    def masks(self, accepted: Sequence[int], draft: Sequence[int]) -> np.ndarray:
        """Take in the tokens accepted since the last call, and return the masks for the next positions.

        Row i is for the token after `draft[:i]`, as in `SamplingBatch.masks`. The rows end where the draft leaves the
        grammar, so there are 1 to len(draft) + 1. The draft is not taken in. Raises BadCall at a limit of the grammar.
        """


@dataclass(frozen=True)
class GenerationRequest:
    """One tokenized prompt, and how to complete it."""

    prompt: list[int]
    max_tokens: int  # With 0, each completion gets one `TokenOutput` with no token.
    params: SamplingParams = field(default_factory=SamplingParams)
    count: int = 1  # The number of completions.
    stops: Sequence[str] = ()
    end_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # A completion has this many tokens before an end token or a stop string can end it.
    adapter: AdapterSnapshot = field(default_factory=AdapterSnapshot)
    ends: ModelEnds | None = None  # By default they are the engine's.
    continues_text: bool = False  # The completion goes on from the prompt's text, unlike a chat reply.
    keeps_special_tokens: bool = False  # Their text is part of the completion's, except for the end token's.
    scores_prompt: bool = False  # `PromptLogprobs` comes first.
    first_scored: int = 1  # It has the prompt's tokens from this one on.
    prompt_alternatives: int = 0
    # With this the only result is an `Embedding`, and `max_tokens` is 0.
    pooling: Literal["first", "last", "mean", "weighted_mean", "max"] | None = None
    speculate: int = 0  # The most draft tokens in one step.
    make_constraint: Callable[[], Constraint] | None = (
        None  # It is called for each completion, off the engine's thread.
    )
    owner: str = ""  # Owners take turns, and share no cached prefix.


class SampledToken(NamedTuple):
    """A token and, if they were asked for, its log-probability and the likeliest tokens in its place."""

    token: int
    logprob: float = 0.0
    ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()


class TokenOutput(NamedTuple):
    """A new token of one of a request's completions."""

    completion: int
    text: str  # The text that can be shown now.
    sampled: SampledToken | None
    token_text: str = ""  # The token's own text, which a possible stop string may still hold back.
    finish_reason: str | None = None  # On the last token, "stop" or "length".
    stop_string: str | None = None  # The one that ended the completion, if any did.


class PromptLogprobs(NamedTuple):
    """The log-probabilities of the prompt's tokens, from `first_scored` on."""

    tokens: list[SampledToken]


class Embedding(NamedTuple):
    """The prompt's hidden states after the final norm, pooled."""

    values: np.ndarray


class Finished(NamedTuple):
    """The last output of a request that succeeded. That of a request that failed is the exception."""

    cached_tokens: int  # The prompt's tokens that no worker had to compute.


Output = TokenOutput | PromptLogprobs | Embedding | Finished | Exception
# The engine's thread calls this once for each round, with each output beside the tag of its request.
Deliver = Callable[[list[tuple[Any, Output]]], None]


class RequestHandle(Protocol):
    """A running request. Any thread may call these, also after it has ended."""

    def cancel(self) -> None:
        """End it and free its KV caches. Outputs that were on their way may still come, but no `Finished`."""

    def pause(self) -> None:
        """Compute no more of it until `resume`, as its reader is behind."""

    def resume(self) -> None: ...


@dataclass
class EngineStats:
    """The engine's thread writes these, and any may read them."""

    running: int = 0  # Prompts that have KV caches on workers.
    waiting: int = 0  # Prompts that wait for a route, or for room in the workers' KV caches.
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    preemptions: int = 0  # Completions whose KV cache a worker dropped, and which were replayed.
    failovers: int = 0  # Completions that moved to another route because a worker failed.
    timeouts: int = 0  # Workers that were left because they fell silent or got stuck.
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    sampled_here: int = 0
    sampled_on_workers: int = 0
    moved_pages: int = 0  # From prefill workers to those that decode.
