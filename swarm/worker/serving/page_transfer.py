"""Moving a prompt's pages from a prefill worker to the one that decodes. Whatever does not arrive is computed there."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.serving.page_pool import PAGE, PagePool
from swarm.wire import serving_pb2 as sv
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.paged_session import PagedKVCache
from swarm.worker.serving.sessions import Session, SessionManager

_MESSAGE_BYTES = 4 << 20  # A message has as many pages as fit in this, and at least one.
_DIGEST_BYTES = 32


def largest_message(pool: PagePool, blocks: int) -> int:
    return max(_MESSAGE_BYTES, pool.slots_for(blocks, 1) * pool.slot_bytes)


def _cache_of(session: Session) -> PagedKVCache:
    if not (session.is_for_rounds and isinstance(session.kv_cache, PagedKVCache)):
        raise BadCall("only the pages of a session in rounds can move")
    return session.kv_cache


class PageTransfers:
    """Sends pages a message at a time, between other work, and takes in those that come."""

    def __init__(
        self, context: ServingContext, sessions: SessionManager, push: Callable[[sv.Hop, sv.Pages, Tensor], None]
    ) -> None:
        self._context = context
        self._sessions = sessions
        self._push = push
        self._moves: deque[tuple[Session, sv.Hop, int]] = deque()  # Each has the next page to send.

    @property
    def has_work(self) -> bool:
        return bool(self._moves)

    def start(self, session: Session, to: sv.Hop) -> None:
        _cache_of(session)
        if session.has_sent_pages:
            raise BadCall("a session's pages move only once")
        session.has_sent_pages = True
        self._moves.append((session, to, 0))

    @torch.inference_mode()
    def work(self) -> None:
        session, to, first = self._moves.popleft()
        kv_cache = _cache_of(session)
        (table,) = kv_cache.page_tables
        total = table.length // PAGE
        if session.is_closed or first >= total:
            return
        assert self._context.runner
        pool = self._context.runner.pool
        count = max(1, _MESSAGE_BYTES // (pool.slots_for(len(session.blocks), 1) * pool.slot_bytes))
        pages = table.pages[first : min(total, first + count)]
        try:
            values = pool.read(np.stack([page.slots for page in pages])).flatten(1).cpu()
            values = values.view(pool.output_dtype)  # The bytes of an 8-bit pool travel as such values too.
        except Exception as error:
            session.stream.refuse(self._context.refusal_for(error, "sending pages"), session.id)
            return
        digests = b"".join(digest for page in pages for digest in page.digests)
        self._push(to, sv.Pages(id=to.id, first=first, total=total, digests=digests, scope=kv_cache.scope), values)
        self._moves.appendleft((session, to, first + len(pages)))

    def receive(self, message: sv.Pages, tensors: Sequence[Tensor]) -> None:
        """Append pages to a KV cache that has had no round. Those that the prefix cache has are shared instead."""
        session = self._sessions.get(message.id)
        if session is None or session.last_step:
            return
        try:
            with_all = self._append(session, message, tensors)
        except Exception as error:
            session.stream.refuse(self._context.refusal_for(error, "taking in pages"), session.id)
            self._sessions.close(session.id)
            return
        if with_all:
            session.stream.answer(sv.Output(id=session.id, number=1))

    @torch.inference_mode()
    def _append(self, session: Session, message: sv.Pages, tensors: Sequence[Tensor]) -> bool:
        """Return whether the session now has all of its pages."""
        kv_cache = _cache_of(session)
        if message.scope != kv_cache.scope:
            raise BadCall("the pages were computed for other blocks, or with another adapter or owner")
        (table,) = kv_cache.page_tables
        start = message.first * PAGE
        if table.length != start:
            return False
        assert self._context.runner
        pool = self._context.runner.pool
        slots = pool.slots_for(len(session.blocks), 1)
        (values,) = tensors
        data = message.digests
        if len(data) != len(values) * PAGE * _DIGEST_BYTES or values.dtype != pool.output_dtype:
            raise BadCall("the pages do not match their hashes, or the KV cache's type")
        values = values.view(pool.dtype).view(len(values), slots, *pool.slot_shape)
        digests = [data[at : at + _DIGEST_BYTES] for at in range(0, len(data), _DIGEST_BYTES)]
        shared = table.reuse_prefix(digests) // PAGE
        self._sessions.use_reservation(session, shared * slots)
        if shared < len(values):
            self._sessions.make_room_to_grow(session, (len(values) - shared) * slots)
            table.extend(digests[shared * PAGE :])
            targets = np.stack([page.slots for page in table.pages[message.first + shared :]])
            pool.write(targets, values[shared:])
            table.publish(start + shared * PAGE)
        return table.length == message.total * PAGE
