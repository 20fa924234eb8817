"""What caches and passes have in common: the blocks, the budget, the clients' adapters and the checks on a request."""

import time
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from swarm.model.adapter import Adapter
from swarm.model.span import Span
from swarm.wire import serving_pb2 as sv
from swarm.wire.requests import KEPT_ADAPTERS, MAX_ROWS, from_adapter, from_placing
from swarm.worker.serving.budget import Budget, Declined, Lease
from swarm.worker.serving.gauge import Gauge
from swarm.worker.serving.guest import Guest

_IN_USE_SECONDS = 2.0
_NO_CONTEXT = 1 << 30


class Bench:
    def __init__(self, span: Span, memory: float) -> None:
        self.span, self.budget = span, Budget(memory, time.monotonic)
        self.context: int = getattr(span.skeleton.config, "max_position_embeddings", None) or _NO_CONTEXT
        self.held, self.tokens = range(0), 0
        self.gauge: Gauge  # once blocks are held
        self._adapters: dict[Guest, dict[bytes, tuple[Adapter, Lease]]] = defaultdict(dict)
        self._users: dict[tuple[Guest, object], float] = {}

    def blocks(self, span: sv.Span) -> range:
        if not span.first < span.end <= len(self.span.skeleton.blocks):
            raise ValueError(f"the model has no blocks {span.first} to {span.end - 1}")
        if span.first not in self.held or span.end - 1 not in self.held:
            raise Declined(sv.Refusal.NOT_HELD, "it no longer holds these blocks")
        return range(span.first, span.end)

    def hidden(self, tensor: Tensor) -> Tensor:
        span = self.span
        width = span.skeleton.config.hidden_size
        if tensor.ndim != 3 or tensor.shape[2] != width or tensor.dtype != span.dtype or not tensor.numel():
            raise ValueError(f"hidden states are [rows, tokens, {width}] in {span.dtype}, not {list(tensor.shape)}")
        if len(tensor) > MAX_ROWS:
            raise ValueError(f"a request has at most {MAX_ROWS} rows")
        return tensor.to(span.device)

    def placing(self, placing: sv.Placing, hidden: Tensor, past: int) -> tuple[Tensor, Tensor | None]:
        positions, mask = from_placing(placing, len(hidden), hidden.shape[1], past, self.context)
        self.tokens += positions.numel()
        return positions.to(self.span.device), None if mask is None else mask.to(self.span.device)

    def adapter(self, guest: Guest, message: sv.Adapter, rest: Sequence[Tensor]) -> Adapter | None:
        """`rest` is what is left of a request's tensors. Each client sees only the adapters that it sent itself."""
        if len(rest) != bool(message.entries):
            raise ValueError("the request has the wrong number of tensors")
        known = self._adapters[guest]
        if message.entries:
            adapter, key = from_adapter(message, rest[0].to(self.span.device)), message.hash
            for stale in {key, *list(known)[: -KEPT_ADAPTERS + 1]} & known.keys():
                self.budget.release(known.pop(stale)[1])
            if self.budget.has_room(adapter.flat.nbytes):
                known[key] = adapter, Lease(adapter.flat.nbytes, lambda: known.pop(key), is_spare=True)  # type: ignore[arg-type]
                self.budget.hold(known[key][1])
            return adapter
        if message.hash and message.hash not in known:
            raise Declined(sv.Refusal.UNKNOWN, "it does not have the adapter")
        return known[message.hash][0] if message.hash else None

    def check(self, adapter: Adapter | None, blocks: range, rows: int) -> None:
        if adapter:
            self.span.check(adapter, blocks.start, blocks.stop)
            if any(len(tensor) != rows for pair in adapter.prefix.values() for tensor in pair):
                raise ValueError("a prefix must have a row for each of the request's")

    def note_use(self, guest: Guest, user: object) -> int:
        """Returns how many users are other clients'."""
        now = time.monotonic()
        self._users = {key: at for key, at in self._users.items() if now - at < _IN_USE_SECONDS} | {(guest, user): now}
        return sum(owner is not guest for owner, _ in self._users)

    def note_end(self, guest: Guest, user: object) -> None:
        self._users = {key: at for key, at in self._users.items() if key != (guest, user)}

    @property
    def users(self) -> int:
        """Any thread may ask."""
        return sum(time.monotonic() - at < _IN_USE_SECONDS for at in self._users.values())

    def farewell(self, guest: Guest) -> None:
        for _, lease in self._adapters.pop(guest, {}).values():
            self.budget.release(lease)
