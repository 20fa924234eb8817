"""What sessions and fine-tuning passes share on a worker, and the checks that a request fits it."""

import time

from torch import Tensor

from swarm.errors import BadCall
from swarm.model.serving.adapter import Adapter
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.span import SpanModel
from swarm.model.side_inputs import stream_width
from swarm.wire import serving_pb2 as sv
from swarm.wire.serving_codec import MAX_ROWS, decode_positions
from swarm.worker.device import require_working
from swarm.worker.serving.active_users import ActiveUsers
from swarm.worker.serving.adapter_cache import AdapterCache
from swarm.worker.serving.group.group_runner import GroupRunner
from swarm.worker.serving.group.group_span import GroupSpan
from swarm.worker.serving.memory_budget import MemoryBudget
from swarm.worker.serving.profiler import SpanProfile
from swarm.worker.serving.refusals import RequestRefused, to_refusal

_UNLIMITED_POSITIONS = 1 << 30


class ServingContext:
    """A worker's blocks, its memory, its clients' adapters and its load."""

    profile: SpanProfile  # It is measured when the first span has loaded.

    def __init__(
        self, span: SpanModel | GroupSpan, memory: float, paged_share: float, has_int8_cache: bool = False
    ) -> None:
        """`memory` is what the weights leave of a device, and `paged_share` is the part for the paged KV cache."""
        config = span.meta_model.config
        self.span = span
        self.budget = MemoryBudget(memory * (1 - paged_share), time.monotonic)
        self.runner: ModelRunner | GroupRunner | None = None
        if paged_share and isinstance(span, GroupSpan):
            self.runner = GroupRunner(span, memory * paged_share)
        elif paged_share and isinstance(span, SpanModel):
            self.runner = ModelRunner(span, memory * paged_share, has_int8_cache)
        self.adapters = AdapterCache(self.budget, span.device)
        self.users = ActiveUsers()
        self.max_positions: int = getattr(config, "max_position_embeddings", None) or _UNLIMITED_POSITIONS
        self.held = range(0)  # The blocks that it serves now.
        self.tokens = 0  # The tokens of all requests so far.

    @property
    def has_profile(self) -> bool:
        return hasattr(self, "profile")

    def check_span(self, span: sv.Span) -> range:
        """Return the blocks that a request asks for, if this worker serves them."""
        if not span.first < span.end <= len(self.span.meta_model.blocks):
            raise BadCall(f"the model has no blocks {span.first} to {span.end - 1}")
        if span.first not in self.held or span.end - 1 not in self.held:
            raise RequestRefused(sv.Refusal.NOT_HELD, "it no longer holds these blocks")
        return range(span.first, span.end)

    def refusal_for(self, error: Exception, doing: str) -> sv.Refusal:
        """Return the answer to an exception. If the device has died this raises, which ends the worker."""
        refusal = to_refusal(error, doing)
        if refusal.cause == sv.Refusal.FAILED:
            require_working(self.span.device)
        return refusal

    def check_hidden(self, tensor: Tensor) -> None:
        dtype = self.span.dtype
        width = stream_width(self.span.meta_model.config)
        if tensor.ndim != 3 or tensor.shape[2] != width or tensor.dtype != dtype or not tensor.numel():
            raise BadCall(f"hidden states are [rows, tokens, {width}] in {dtype}, not {list(tensor.shape)}")
        if len(tensor) > MAX_ROWS:
            raise BadCall(f"a request has at most {MAX_ROWS} rows")

    def check_adapter(self, adapter: Adapter | None, blocks: range, rows: int) -> None:
        if adapter:
            self.span.check_adapter(adapter, blocks.start, blocks.stop)
            if any(len(tensor) != rows for pair in adapter.prefix.values() for tensor in pair):
                raise BadCall("a prefix must have a row for each of the request's")

    def check_base_dropout(self) -> None:
        """Ranks with different heads would draw the same masks for them, or different ones for what they share."""
        if isinstance(self.span, GroupSpan) and self.span.plan.parallel.tensor > 1:
            text = (
                "a worker with tensor parallelism cannot apply the base model's dropout; call eval() on the base model"
            )
            raise RequestRefused(sv.Refusal.FAILED, text)

    def read_positions(self, message: sv.PositionsAndMask, hidden: Tensor, past: int) -> tuple[Tensor, Tensor | None]:
        """Return a request's positions and mask, and count its tokens."""
        rows, tokens, _ = hidden.shape
        positions, mask = decode_positions(message, rows, tokens, past, self.max_positions)
        self.tokens += rows * tokens
        return positions, mask
