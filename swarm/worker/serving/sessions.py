"""A worker's sessions: admission, and preemption when memory is short. A client can rebuild any of them by replay."""

import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from swarm.errors import BadCall
from swarm.model.serving.adapter import Adapter
from swarm.model.serving.kv_cache import ContiguousKVCache
from swarm.model.serving.page_pool import PAGE, PagePool, pages_for
from swarm.wire import serving_pb2 as sv
from swarm.wire.serving_codec import MAX_ROWS, MEMORY_IS_TAKEN
from swarm.worker.serving.client_stream import ClientStream
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.memory_budget import IDLE_SECONDS, Allocation
from swarm.worker.serving.paged_session import PagedKVCache
from swarm.worker.serving.refusals import RequestRefused, too_large

MAX_SESSIONS = 65_536
_MIN_SESSION_BYTES = 4 << 10
_PREEMPTED = "it was preempted by other work"


@dataclass(eq=False)
class Session:
    """One hop of a client's session: a KV cache on a range of this worker's blocks."""

    id: bytes
    stream: ClientStream
    client_session: int  # All hops of one client's session have the same number.
    blocks: range
    rows: int
    adapter: Adapter | None
    kv_cache: PagedKVCache | ContiguousKVCache
    allocation: Allocation  # It covers all of the session's memory but its pages.
    last_reorder: int
    started_at: float  # When the client's session had its first result, perhaps from other workers.
    is_for_rounds: bool
    reserved_slots: int = 0  # The slots that are set aside for its first tokens, and not yet used.
    last_step: int = 0
    has_sent_pages: bool = False
    is_closed: bool = False


class SessionManager:
    """Opens, finds and closes sessions, and decides which are preempted."""

    def __init__(self, context: ServingContext) -> None:
        self._context = context
        self._sessions: dict[bytes, Session] = {}
        self._reserved_slots = 0

    def __getitem__(self, id: bytes) -> Session:
        return self._sessions[id]

    def get(self, id: bytes) -> Session | None:
        return self._sessions.get(id)

    @property
    def count(self) -> int:
        """The number of clients' sessions, each of which may have several hops here. Any thread may ask."""
        return len({(session.stream, session.client_session) for session in list(self._sessions.values())})

    def owner(self, id: bytes) -> ClientStream | None:
        session = self._sessions.get(id)
        return session.stream if session else None

    def touch(self, stream: ClientStream, id: bytes) -> None:
        """Mark a session as not idle. Any thread may call this."""
        session = self._sessions.get(id)
        if session and session.stream is stream:
            session.allocation.used_at = time.monotonic()

    def unpaged_bytes(self, blocks: range, rows: int, tokens: int, adapter: Adapter | None) -> float:
        """Return the memory of a session with its own copy of an adapter, and this many tokens outside the pool."""
        adapter_bytes = adapter.flat.nbytes if adapter else 0
        profile = self._context.profile
        cache_bytes = rows * len(blocks) * (tokens * profile.cache_bytes + profile.state_bytes)
        return max(_MIN_SESSION_BYTES, adapter_bytes + cache_bytes)

    # Admission.

    def open(self, stream: ClientStream, request: sv.OpenSession, tensors: Sequence[Tensor]) -> None:
        """Admit a session if there is room for the tokens that it announces, and answer the client."""
        context = self._context
        rows = request.rows
        adapter = context.adapters.resolve(stream, request.adapter, tensors)
        blocks = context.check_span(request.span)
        if len(request.id) != 16 or request.id in self._sessions or not 0 < rows <= MAX_ROWS:
            raise BadCall(f"a cache needs a new id of 16 bytes, and 1 to {MAX_ROWS} rows")
        context.check_adapter(adapter, blocks, rows)
        if request.is_for_rounds and (rows > 1 or (adapter and adapter.prefix)):
            raise BadCall("a session in rounds has one row, and no prefix tuning")
        if len(self._sessions) >= MAX_SESSIONS:
            raise RequestRefused(sv.Refusal.FULL, f"it has {MAX_SESSIONS:,} caches")
        started_at = time.monotonic()
        if request.age > 0:
            started_at -= request.age

        kv_cache: PagedKVCache | ContiguousKVCache
        if context.runner and (adapter is None or adapter.is_only_lora):
            # The prefix cache is shared only by sessions with the same invite, owner, blocks and adapter.
            scope = stream.credential, request.owner, blocks, request.adapter.hash, adapter is None
            kv_cache = PagedKVCache(self._pool, len(blocks), rows, hashlib.sha256(repr(scope).encode()).digest())
            slots = self._pool.slots_for(len(blocks), _announced_pages(request))
            self._make_room_in_pool(slots, started_at)
            # Sessions share one copy of an adapter, unless there was no room to cache it.
            own_adapter = None if context.adapters.contains(stream, request.adapter.hash) else adapter
            size = self.unpaged_bytes(blocks, rows, 0, own_adapter)
            context.budget.make_room(size)
        else:
            kv_cache = context.span.new_cache(adapter)
            slots = 0
            tokens = kv_cache.prefix_length + request.tokens
            size = self.unpaged_bytes(blocks, rows, tokens, adapter)
            context.budget.make_room(size + context.profile.working_bytes(rows, 1, tokens))

        allocation = Allocation(size, functools.partial(self.evict, request.id, _PREEMPTED), is_optional=False)
        context.budget.hold(allocation)
        self._reserved_slots += slots
        self._sessions[request.id] = Session(
            id=request.id,
            stream=stream,
            client_session=request.session,
            blocks=blocks,
            rows=rows,
            adapter=adapter,
            kv_cache=kv_cache,
            allocation=allocation,
            last_reorder=request.reorders,
            started_at=started_at,
            is_for_rounds=request.is_for_rounds,
            reserved_slots=slots,
        )
        stream.answer(sv.Output(id=request.id, others=context.users.touch(stream, request.session)))

    def grow_unpaged(self, session: Session, rows: int, start: int, tokens: int) -> None:
        """Make room for a contiguous KV cache to take this many tokens from `start` on, or raise."""
        budget = self._context.budget
        past = session.kv_cache.prefix_length + start
        cache_bytes = self.unpaged_bytes(session.blocks, rows, past + tokens, session.adapter)
        cache_bytes = max(cache_bytes, session.allocation.size)
        working_bytes = self._context.profile.working_bytes(rows, tokens, past)
        if session.adapter:
            working_bytes += session.adapter.merged_bytes
        budget.make_room(cache_bytes - session.allocation.size + working_bytes, session.allocation)
        budget.hold(session.allocation, cache_bytes)

    # Room in the page pool.

    @property
    def _pool(self) -> PagePool:
        assert self._context.runner
        return self._context.runner.pool

    def make_room_to_grow(self, session: Session, slots: int) -> None:
        """Make sure that a session can take this many more slots, or raise."""
        self.use_reservation(session, slots)
        self._make_room_in_pool(slots, session.started_at, session)

    def use_reservation(self, session: Session, slots: int) -> None:
        """Take up to this many slots off a session's reservation."""
        used = min(slots, session.reserved_slots)
        session.reserved_slots -= used
        self._reserved_slots -= used

    def _has_room_in_pool(self, slots: int) -> bool:
        pool = self._pool
        return pool.used + self._reserved_slots + slots <= pool.total

    def _make_room_in_pool(self, slots: int, started_at: float, growing: Session | None = None) -> None:
        """Preempt idle sessions and then younger ones, so that the oldest always finishes. Raises if that is short."""
        if self._has_room_in_pool(slots):
            return
        pool = self._pool
        needed = slots + (_used_slots(growing) if growing else 0)
        if needed > pool.total:
            raise too_large(needed * pool.slot_bytes, pool.total * pool.slot_bytes, "all its caches")
        candidates = self._preemption_order(started_at, growing)
        freed_at_most = sum(session.reserved_slots + _used_slots(session) for session in candidates)
        if self._has_room_in_pool(slots - freed_at_most):
            for session in candidates:
                self.evict(session.id, _PREEMPTED)
                if self._has_room_in_pool(slots):
                    return
        raise RequestRefused(sv.Refusal.FULL, MEMORY_IS_TAKEN)

    def _preemption_order(self, started_at: float, growing: Session | None) -> list[Session]:
        """Return the longest idle sessions, and then the youngest of those that started after `started_at`."""
        paged = [
            session
            for session in self._sessions.values()
            if isinstance(session.kv_cache, PagedKVCache) and session is not growing
        ]
        idle_before = time.monotonic() - IDLE_SECONDS
        idle = [session for session in paged if session.allocation.used_at < idle_before]
        idle.sort(key=lambda session: session.allocation.used_at)
        younger = [session for session in paged if session.started_at > started_at]
        younger.sort(key=lambda session: -session.started_at)
        return list(dict.fromkeys(idle + younger))

    # Closing.

    def close(self, id: bytes) -> None:
        session = self._sessions.pop(id)
        session.is_closed = True
        self.use_reservation(session, session.reserved_slots)
        if isinstance(session.kv_cache, PagedKVCache):
            session.kv_cache.cut(0)
        self._context.budget.release(session.allocation)
        self._context.users.remove(session.stream, session.client_session)

    def evict(self, id: bytes, reason: str) -> None:
        """Close a session, and tell its client, unless the next round will."""
        session = self._sessions[id]
        if not session.is_for_rounds:
            session.stream.answer(sv.Refusal(id=id, cause=sv.Refusal.UNKNOWN, text=reason))
        self.close(id)

    def evict_if(self, condition: Callable[[ClientStream, range], bool], reason: str) -> None:
        for session in list(self._sessions.values()):
            if condition(session.stream, session.blocks):
                self.evict(session.id, reason)


def _announced_pages(request: sv.OpenSession) -> int:
    """Return the pages that a new session's first tokens need. Its rows share the pages of their common start."""
    shared = min(request.common, request.tokens) // PAGE
    return shared + request.rows * (pages_for(request.tokens) - shared)


def _used_slots(session: Session) -> int:
    assert isinstance(session.kv_cache, PagedKVCache)
    return session.kv_cache.slots
