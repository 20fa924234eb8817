"""One batch of rounds' entries: the KV caches are brought into line with them, and what they lack is computed."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.kv_cache import ContiguousKVCache
from swarm.model.serving.page_pool import PAGE
from swarm.model.serving.span import ForwardArgs
from swarm.wire import rounds
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.paged_session import PagedKVCache, token_digests
from swarm.worker.serving.refusals import RequestRefused
from swarm.worker.serving.sessions import Session, SessionManager


class RoundBatch:
    """Runs entries through one range of blocks, and changes them to say what was done."""

    def __init__(
        self,
        context: ServingContext,
        manager: SessionManager,
        blocks: range,
        max_position: int,
        entries: np.ndarray,
        sessions: Sequence[Session | None],
        hidden: Tensor,
    ) -> None:
        """An entry with no session is left out. `hidden` has every entry's tokens, in order."""
        self._context = context
        self._manager = manager
        self._blocks = blocks
        self._max_position = max_position
        self._entries = entries
        self._sessions = sessions
        self._hidden = hidden
        lengths = entries["length"]
        self._offsets = lengths.cumsum() - lengths
        self._positions = np.arange(len(hidden)) + np.repeat(entries["start"] - self._offsets, lengths)
        self._digests: list[bytes] = []
        # These are by the entry's index.
        self._stored: dict[int, Tensor] = {}  # The outputs of its leading tokens, which need no computing.
        self._paged: dict[int, int] = {}  # How many tokens to compute in the shared batch.
        self._unpaged: dict[int, int] = {}  # How many to compute alone.

    def run(self, to_host: bool) -> Tensor:
        """Return the outputs of the tokens that are left in the entries."""
        self._prepare()
        self._context.tokens += len(self._hidden)
        is_plain = not self._stored and sum(self._paged.values()) == len(self._hidden)
        if is_plain:
            self._entries["reused"] = 0
            return self._run_paged(self._hidden, self._positions, to_host)
        pieces = {index: [stored] for index, stored in self._stored.items()}
        for index, output in self._run_parts():
            pieces.setdefault(index, []).append(output)
        lengths = np.zeros(len(self._entries), np.int32)
        reused = lengths.copy()
        for index, own in pieces.items():
            lengths[index] = sum(map(len, own))
            reused[index] = len(self._stored.get(index, ()))
        self._entries["length"] = lengths
        self._entries["reused"] = np.minimum(self._entries["reused"], reused)
        if not pieces:
            return self._hidden[:0]
        output = torch.cat([piece for index in sorted(pieces) for piece in pieces[index]])
        return output.cpu() if to_host else output

    # The KV caches.

    def _prepare(self) -> None:
        if self._context.runner:
            positions = torch.from_numpy(self._positions)[None]
            (self._digests,) = token_digests(self._hidden[None], positions, None, self._max_position)
        columns = (self._entries[name].tolist() for name in ("start", "length", "keep", "limit"))
        for index, (session, offset, start, length, keep, limit) in enumerate(
            zip(self._sessions, self._offsets.tolist(), *columns, strict=True)
        ):
            if session is None or session.is_closed:
                continue
            try:
                if not isinstance(session.kv_cache, PagedKVCache):
                    self._prepare_unpaged(index, session, start, min(length, limit))
                elif length == 1 and session.kv_cache.append_in_place(self._digests[offset], start, keep):
                    self._paged[index] = 1
                else:
                    self._prepare_paged(index, session, self._digests[offset : offset + length], start, keep, limit)
            except RequestRefused:  # The client learns the cause when it opens the session again.
                self._manager.close(session.id)
        for index, session in enumerate(self._sessions):
            if session and session.is_closed:  # A later entry may have preempted an earlier one.
                self._leave_out(index, rounds.LOST)

    def _leave_out(self, index: int, cause: int) -> None:
        self._entries[["cause", "block"]][index] = cause, self._blocks.start
        for planned in (self._stored, self._paged, self._unpaged):
            planned.pop(index, None)

    def _prepare_paged(
        self, index: int, session: Session, digests: list[bytes], start: int, keep: int, limit: int
    ) -> None:
        kv_cache = session.kv_cache
        assert isinstance(kv_cache, PagedKVCache)
        (table,) = kv_cache.page_tables
        if table.length > keep:
            table.cut(keep)
        if table.length < start:
            self._leave_out(index, rounds.BEHIND)
            return
        end = start + len(digests)
        if end - table.length > 1:
            found = table.reuse_prefix(digests[table.length - start :])
            self._manager.use_reservation(session, kv_cache.slots_for(found // PAGE))
        held = min(table.length, end)
        if held > start:
            self._stored[index] = kv_cache.stored_outputs(start, held, self._hidden.shape[1])
        count = end - held
        if count > 1:
            count = self._tokens_that_fit(held, count, limit)
        if count:
            if slots := table.slots_to_add(count):
                self._manager.make_room_to_grow(session, slots)
            table.extend(digests[held - start : held - start + count])
            self._paged[index] = count

    def _tokens_that_fit(self, past: int, count: int, limit: int) -> int:
        """Return how many of the tokens to compute. A shortened entry ends with a page, for the next hop's cache."""
        fitting = max(1, min(count, limit))
        while fitting > 1 and self._context.profile.working_bytes(1, fitting, past) > self._context.budget.total / 2:
            fitting //= 2
        beyond_page = (past + fitting) % PAGE
        return fitting - beyond_page if beyond_page < fitting < count else fitting

    def _prepare_unpaged(self, index: int, session: Session, start: int, count: int) -> None:
        """A contiguous KV cache stores no outputs, so tokens that come again are computed again."""
        kv_cache = session.kv_cache
        assert isinstance(kv_cache, ContiguousKVCache)
        if kv_cache.length < start or not count:
            self._leave_out(index, rounds.BEHIND)
            return
        if not start:
            session.kv_cache = self._context.span.new_cache(session.adapter)
        elif kv_cache.length > start and not kv_cache.can_rewind:
            self._manager.close(session.id)
            return
        session.kv_cache.cut(start)
        self._manager.grow_unpaged(session, 1, start, count)
        self._unpaged[index] = count

    # Computing.

    def _rows(self, index: int, count: int) -> np.ndarray:
        """Return where an entry's tokens to compute are in the batch."""
        return self._offsets[index] + len(self._stored.get(index, ())) + np.arange(count)

    def _run_parts(self) -> list[tuple[int, Tensor]]:
        outputs = [(index, self._run_unpaged(index, count)) for index, count in self._unpaged.items()]
        if self._paged:
            rows = np.concatenate([self._rows(index, count) for index, count in self._paged.items()])
            output = self._run_paged(self._hidden[torch.from_numpy(rows)], self._positions[rows], to_host=False)
            outputs += zip(self._paged, output.split(list(self._paged.values())), strict=True)
        return outputs

    def _run_paged(self, hidden: Tensor, positions: np.ndarray, to_host: bool) -> Tensor:
        context = self._context
        assert context.runner
        sessions: list = [self._sessions[index] for index in self._paged]
        tables = [session.kv_cache.page_tables[0] for session in sessions]
        adapters = [session.adapter for session in sessions]
        counts = list(self._paged.values())
        inputs = BatchInputs(hidden, positions, np.array(counts), tables, adapters, None, self._max_position)
        context.budget.evict_optional(context.profile.working_bytes(1, len(hidden), int(positions.max())))
        started_at = time.perf_counter()
        output = context.runner.run(self._blocks, inputs)
        if to_host:
            output = output.cpu()
        if output.is_cpu and adapters[0] is None:
            seconds = time.perf_counter() - started_at
            context.profile.observe(seconds, len(self._blocks), len(hidden), tables[0].length)
        for table, count in zip(tables, counts, strict=True):
            if table.length % PAGE < count:
                table.publish(table.length - count)
        return output

    def _run_unpaged(self, index: int, count: int) -> Tensor:
        span = self._context.span
        session = self._sessions[index]
        assert session and isinstance(session.kv_cache, ContiguousKVCache)
        rows = self._rows(index, count)
        hidden = self._hidden[torch.from_numpy(rows)][None]
        positions = torch.from_numpy(self._positions[rows])[None]
        blocks = self._blocks
        call = ForwardArgs(blocks.start, blocks.stop, hidden, positions, None, self._max_position, session.adapter)
        return span.run(call.to(span.device), session.kv_cache)[0]
