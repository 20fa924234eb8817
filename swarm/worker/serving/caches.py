"""Sessions' caches. Each is disposable: its client has what it takes to build it again, here or elsewhere."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swarm.model.adapter import Adapter
from swarm.model.keys import KeyCache
from swarm.model.span import Call
from swarm.wire import serving_pb2 as sv
from swarm.wire.requests import MAX_ROWS
from swarm.worker.serving.bench import Bench
from swarm.worker.serving.budget import Declined, Lease
from swarm.worker.serving.guest import Guest

MAX_CACHES = 65_536
_LEAST_BYTES = 32 << 10  # that a cache counts for


@dataclass(eq=False)
class _Cache:
    guest: Guest
    session: int
    blocks: range
    rows: int
    adapter: Adapter | None
    keys: KeyCache
    lease: Lease
    reorders: int
    number: int = 0


class Caches:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._caches: dict[bytes, _Cache] = {}

    @property
    def sessions(self) -> int:
        """Any thread may ask."""
        return len({(cache.guest, cache.session) for cache in list(self._caches.values())})

    def owner(self, id: bytes) -> Guest | None:
        return self._caches[id].guest if id in self._caches else None

    def touch(self, guest: Guest, id: bytes) -> None:
        """Any thread may."""
        if (cache := self._caches.get(id)) and cache.guest is guest:
            cache.lease.used_at = time.monotonic()

    def _size(self, blocks: range, rows: int, tokens: int, adapter: Adapter | None) -> float:
        own = adapter.flat.nbytes if adapter else 0
        return max(_LEAST_BYTES, own + rows * tokens * len(blocks) * self._bench.gauge.cache_bytes)

    def open(self, guest: Guest, request: sv.Open, tensors: Sequence[Tensor]) -> None:
        bench = self._bench
        adapter, blocks = bench.adapter(guest, request.adapter, tensors), bench.blocks(request.span)
        if len(request.id) != 16 or request.id in self._caches or not 0 < request.rows <= MAX_ROWS:
            raise ValueError(f"a cache needs a new id of 16 bytes, and 1 to {MAX_ROWS} rows")
        bench.check(adapter, blocks, request.rows)
        if len(self._caches) >= MAX_CACHES:
            raise Declined(sv.Refusal.FULL, f"it has {MAX_CACHES:,} caches")
        keys = bench.span.new_cache(adapter)
        size = self._size(blocks, request.rows, keys.prefix + request.tokens, adapter)
        bench.budget.make_room(size + bench.gauge.working_bytes(request.rows, 1, keys.prefix + request.tokens))
        lease = Lease(size, functools.partial(self.evict, request.id, "it gave way to other work"), is_spare=False)
        bench.budget.hold(lease)
        cache = _Cache(guest, request.session, blocks, request.rows, adapter, keys, lease, request.reorders)
        self._caches[request.id] = cache
        guest.answer(sv.Output(id=request.id, others=bench.note_use(guest, cache.session)))

    def step(self, step: sv.Step, tensors: Sequence[Tensor]) -> Tensor | None:
        """The output, or None if the step is not new."""
        bench, id = self._bench, step.legs[0].id
        cache, gauge = self._caches[id], bench.gauge
        if step.number <= cache.number:
            return None
        if len(tensors) != 1:
            raise ValueError("a step has one tensor")
        hidden, keys, cache.number = bench.hidden(tensors[0]), cache.keys, step.number
        (rows, tokens, _), past = hidden.shape, keys.prefix + step.start
        if past > keys.length:
            raise Declined(sv.Refusal.UNKNOWN, f"the step starts at {past}, and the cache ends at {keys.length}")
        positions, mask = bench.placing(step.placing, hidden, past)
        order = self._order(cache, step)
        if rows != (cache.rows if order is None else len(order)):
            raise ValueError(f"the step has {rows} rows, and its cache another number")
        size = max(cache.lease.size, self._size(cache.blocks, rows, past + tokens, cache.adapter))
        working = gauge.working_bytes(rows, tokens, past) + (cache.adapter.merged_bytes if cache.adapter else 0)
        bench.budget.make_room(size - cache.lease.size + working, cache.lease)
        bench.budget.hold(cache.lease, size)
        start = time.perf_counter()
        with torch.inference_mode():
            keys.cut(step.start)
            if order is not None:
                keys.select(order.to(hidden.device))
                cache.rows, cache.reorders = rows, step.reorders[-1].number
            call = Call(
                cache.blocks.start, cache.blocks.stop, hidden, positions, mask, step.placing.reach, cache.adapter
            )
            output = bench.span.run(call, keys).cpu()
        bench.budget.hold(cache.lease)
        if cache.adapter is None:
            gauge.observe(time.perf_counter() - start, len(cache.blocks), rows * tokens, past)
        return output

    def answer(self, step: sv.Step, output: Tensor, was_pushed: bool) -> None:
        cache = self._caches[id := step.legs[0].id]
        others = self._bench.note_use(cache.guest, cache.session)
        cache.guest.answer(sv.Output(id=id, number=step.number, was_pushed=was_pushed, others=others), output)

    @staticmethod
    def _order(cache: _Cache, step: sv.Step) -> Tensor | None:
        """The reorders that this cache has not had, as one."""
        order, number = None, cache.reorders
        for reorder in (reorder for reorder in step.reorders if reorder.number > cache.reorders):
            rows, number = cache.rows if order is None else len(order), number + 1
            if reorder.number != number or not 0 < len(reorder.rows) <= MAX_ROWS or max(reorder.rows) >= rows:
                raise ValueError("a reorder is out of turn, or names a row that the cache lacks")
            order = torch.tensor(reorder.rows) if order is None else order[list(reorder.rows)]
        return order

    def close(self, id: bytes) -> None:
        cache = self._caches.pop(id)
        self._bench.budget.release(cache.lease)
        self._bench.note_end(cache.guest, cache.session)

    def evict(self, id: bytes, reason: str) -> None:
        self._caches[id].guest.answer(sv.Refusal(id=id, cause=sv.Refusal.UNKNOWN, text=reason))
        self.close(id)

    def evict_if(self, condition: Callable[[Guest, range], bool], reason: str) -> None:
        for id in [id for id, cache in self._caches.items() if condition(cache.guest, cache.blocks)]:
            self.evict(id, reason)
