"""One version of a training worker's weights as it is served, with the KV caches that were computed from it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.ops.sampling import sample
from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.model.serving.span import SpanModel, avoid_cudnn_attention
from swarm.wire import serving_pb2 as sv
from swarm.wire.rounds import decode_entries, encode_samples
from swarm.worker.colocated.weights import ServingWeights
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.refusals import RequestRefused, too_large
from swarm.worker.serving.rounds import Push, RoundRunner
from swarm.worker.serving.sessions import SessionManager
from swarm.worker.training.current_weights import CurrentWeights

_PAGED_SHARE = 0.6


class _StagesContext(ServingContext):
    """A training worker's blocks need not be one range."""

    blocks: Sequence[int] = ()

    def check_span(self, span: sv.Span) -> range:
        wanted = range(span.first, span.end)
        if not wanted or not all(index in self.blocks for index in wanted):
            raise RequestRefused(sv.Refusal.NOT_HELD, "it no longer holds these blocks")
        return wanted


class Replica:
    """Its page pool and prefix cache end with it, so no cached token outlives the weights that made it."""

    def __init__(
        self, span: SpanModel, served: sv.ServedModel, weights: CurrentWeights, blocks: Sequence[int], push: Push
    ) -> None:
        """`span` is empty, and is so again after `close`."""
        converted = ServingWeights(weights, span.meta_model, blocks)
        if converted.nbytes >= weights.free_bytes:
            raise too_large(converted.nbytes, max(0, weights.free_bytes), "generating beside its training state")
        paged_share = _PAGED_SHARE if served.is_paged else 0.0
        self.context = _StagesContext(span, weights.free_bytes - converted.nbytes, paged_share)
        self.context.blocks = blocks
        self.sessions = SessionManager(self.context)
        self.rounds = RoundRunner(self.context, self.sessions, self if converted.has_head else None, push, False)
        self._has_embedding = converted.has_embedding
        self._ends: EmbeddingAndHead | None = None
        self._trains_with_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        avoid_cudnn_attention()
        try:
            self._load(converted, served.blocks_return_tuples)
        except BaseException:
            self.close()
            raise

    def _load(self, converted: ServingWeights, returns_tuples: bool) -> None:
        span = self.context.span
        for index in self.context.blocks:
            span.hold(index, converted.block(index))
            span.on_progress()
        if converted.has_embedding or converted.has_head:
            make = functools.partial(EmbeddingAndHead, span.meta_model.config, None, span.device, span.dtype)
            self._ends = make(returns_tuples, converted.has_embedding, converted.ends(), with_head=converted.has_head)

    def close(self) -> None:
        """Free its memory now, as training needs it before any garbage collection."""
        self.rounds.evict_if(lambda *_: True, "it has gone back to training")
        self.sessions.evict_if(lambda *_: True, "it has gone back to training")
        span = self.context.span
        if runner := self.context.runner:
            runner.reset_graphs()
            runner.close()
        for index in self.context.blocks:
            span.drop(index)
        self._ends = None
        torch.backends.cuda.enable_cudnn_sdp(self._trains_with_cudnn)
        if span.device.type == "cuda":  # A small tensor that landed in the pool's block would keep all of it.
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def embed(self, message: sv.Round) -> Tensor:
        """Take the token ids out of a round, and return the first block's input for them."""
        if not (self._ends and self._has_embedding):
            raise BadCall("only the first stage takes token ids")
        entries = decode_entries(message.entries)
        lengths = entries["length"]
        ids = np.frombuffer(message.tokens, "<i4").astype(np.int64)
        if len(ids) != lengths.sum() or ids.min() < 0 or ids.max() >= self._ends.vocabulary:
            raise BadCall("a round has one id of the vocabulary for each of its tokens")
        message.ClearField("tokens")
        positions = np.arange(len(ids)) + np.repeat(entries["start"] - (lengths.cumsum() - lengths), lengths)
        hidden = self._ends.embed(torch.from_numpy(ids)[None], torch.from_numpy(positions)[None])
        return hidden[0].to("cpu", self.context.span.dtype)

    # The rounds' `Sampler`.

    def is_ready(self) -> bool:
        return True

    def sample(self, hidden: Tensor, batch: SamplingBatch) -> sv.Samples:
        assert self._ends
        return encode_samples(sample(self._ends.logits(hidden), batch))
