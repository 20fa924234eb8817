"""Continuous batching with chunked prefill, for the sessions of the SDK. The API's come batched: see rounds.py.

Each iteration (`BatchScheduler.work`) chooses a batch, executes it and records the results. A batch has the
decode tokens of many sessions, and a chunk of their waiting prompts.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.kv_cache import ContiguousKVCache
from swarm.model.serving.page_pool import PAGE
from swarm.model.serving.span import ForwardArgs
from swarm.wire import serving_pb2 as sv
from swarm.wire.serving_codec import MAX_ROWS
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.paged_session import PagedKVCache, token_digests
from swarm.worker.serving.refusals import RequestRefused
from swarm.worker.serving.sessions import Session, SessionManager

# Prefill may add this long to an iteration while other sessions are at work, and while none is.
_SHARED_PREFILL_SECONDS = 0.1
_SOLE_PREFILL_SECONDS = 0.5
_MAX_BATCH_TOKENS = 2048
_MAX_DECODE_TOKENS = 33  # A step with up to this many tokens in a row is a token and its draft, and not a prompt.
_MIN_QUEUE_BYTES = 64 << 20
_REQUEST_OVERHEAD_BYTES = 16 << 10


@dataclass(eq=False)
class StepRequest:
    """New tokens of one session. A long prompt takes several iterations."""

    session: Session
    step: sv.SessionStep
    hidden: Tensor  # [rows, tokens, hidden size]
    was_pushed: bool  # It came from the previous worker, and not from the client.
    # These three are set when the request is first chosen.
    positions: Tensor | None = None
    mask: Tensor | None = None
    digests: list[list[bytes]] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    done: int = 0  # The tokens of each row that have an output.

    @property
    def remaining(self) -> int:
        return self.hidden.shape[1] - self.done

    @property
    def is_prefill(self) -> bool:
        return self.remaining > _MAX_DECODE_TOKENS

    @property
    def max_position(self) -> int:
        return self.step.positions_and_mask.max_position

    @property
    def queued_bytes(self) -> int:
        return _REQUEST_OVERHEAD_BYTES + self.hidden.nbytes

    @property
    def paged_cache(self) -> PagedKVCache:
        assert isinstance(self.session.kv_cache, PagedKVCache)
        return self.session.kv_cache


class _Scheduled(NamedTuple):
    """A request in a batch, and how many tokens of each of its rows the batch computes."""

    request: StepRequest
    tokens: int


class BatchScheduler:
    """Queues each session's steps, and serves the sessions in turn."""

    def __init__(
        self, context: ServingContext, sessions: SessionManager, deliver: Callable[[StepRequest, Tensor], None]
    ) -> None:
        """`deliver` is called with each finished request and its output."""
        self._context = context
        self._sessions = sessions
        self._deliver = deliver
        self._queues: dict[Session, deque[StepRequest]] = {}  # The session that has waited longest comes first.
        self._queued_bytes = 0

    @property
    def has_work(self) -> bool:
        return bool(self._queues)

    def add(self, step: sv.SessionStep, tensors: Sequence[Tensor], was_pushed: bool) -> None:
        """Queue a step, unless its session has seen it or a later one."""
        session = self._sessions[step.hops[0].id]
        if step.number <= session.last_step:
            return
        session.last_step = step.number
        session.allocation.used_at = time.monotonic()
        try:
            if len(tensors) != 1:
                raise BadCall("a step has one tensor")
            if self._queued_bytes > max(_MIN_QUEUE_BYTES, self._context.budget.total / 2):
                raise RequestRefused(sv.Refusal.FULL, "too much work is waiting")
            if session.is_for_rounds:
                raise BadCall("this session takes only rounds")
            self._context.check_hidden(tensors[0])
        except Exception as error:
            self._refuse(session, step, self._context.refusal_for(error, "queueing a step"))
            return
        request = StepRequest(session, step, tensors[0], was_pushed)
        self._queues.setdefault(session, deque()).append(request)
        self._queued_bytes += request.queued_bytes

    @torch.inference_mode()
    def work(self) -> None:
        """Choose a batch, execute it and record the results. A failure ends the sessions that it concerns."""
        batch = self._choose()
        if batch:
            try:
                outputs = self._execute(batch)
                self._record(batch, outputs)
            except Exception as error:
                refusal = self._context.refusal_for(error, "running a batch")
                for request, _ in batch:
                    self._refuse(request.session, request.step, refusal)
        self._drop_closed_sessions()

    def _refuse(self, session: Session, step: sv.SessionStep, refusal: sv.Refusal) -> None:
        """Answer a step with a refusal, and close its session, whose KV cache may be half updated."""
        if not session.is_closed:
            session.stream.refuse(refusal, session.id, step.number)
            self._sessions.close(session.id)

    def _drop_closed_sessions(self) -> None:
        for session in [session for session in self._queues if session.is_closed]:
            self._queued_bytes -= sum(request.queued_bytes for request in self._queues.pop(session))

    # Choose.

    def _choose(self) -> list[_Scheduled]:
        """Return the request that has waited longest and those that can run with it, with memory for all of them."""
        oldest = next(iter(self._queues.values()))[0]
        if isinstance(oldest.session.kv_cache, PagedKVCache):
            return self._choose_paged(oldest.session.blocks, oldest.max_position)
        return self._choose_unpaged(oldest)

    def _choose_paged(self, blocks: range, max_position: int) -> list[_Scheduled]:
        users = max(self._context.users.count, len(self._queues))
        max_requests = self._max_requests(blocks, users)
        prefill_budget = self._prefill_budget(blocks, users)
        batch: list[_Scheduled] = []
        batch_tokens = 0
        for request in [queue[0] for queue in self._queues.values()]:
            session = request.session
            if len(batch) >= max_requests or batch_tokens >= _MAX_BATCH_TOKENS:
                break
            if session.is_closed or not isinstance(session.kv_cache, PagedKVCache):
                continue
            if session.blocks != blocks or request.max_position != max_position:
                continue
            if request.is_prefill and prefill_budget <= 0:
                continue
            try:
                self._reuse_prefix(request)
                if not request.remaining:
                    continue
                tokens = session.kv_cache.merge_equal_rows(request.digests, request.done) or request.remaining
                rows = len(session.kv_cache.page_tables)
                is_chunked = request.is_prefill or rows * tokens > _MAX_BATCH_TOKENS
                if is_chunked:
                    tokens = min(tokens, max(1, prefill_budget // rows))
                self._allocate_pages(request, tokens)
            except Exception as error:
                self._refuse(session, request.step, self._context.refusal_for(error, "scheduling a step"))
                continue
            batch.append(_Scheduled(request, tokens))
            batch_tokens += rows * tokens
            if is_chunked:
                prefill_budget -= rows * tokens
        # A later request may have preempted an earlier one.
        return [scheduled for scheduled in batch if not scheduled.request.session.is_closed]

    def _max_requests(self, blocks: range, users: int) -> int:
        """Return one hop's share of the users. If all moved as one batch, every hop but one would stand idle."""
        if self._context.span.is_offloaded:  # Each iteration costs it all its weights.
            return users
        model_blocks = len(self._context.span.meta_model.blocks)
        hops = max(1, round(model_blocks / len(blocks)))
        return math.ceil(users / hops)

    def _prefill_budget(self, blocks: range, users: int) -> int:
        """Return how many prompt tokens one iteration may compute."""
        profile = self._context.profile
        seconds = _SHARED_PREFILL_SECONDS if users > 1 else _SOLE_PREFILL_SECONDS
        if self._context.span.is_offloaded:  # The tokens are computed while the weights arrive.
            seconds = max(seconds, profile.block_seconds * len(blocks))
        seconds_per_token = max(1e-9, profile.token_seconds * len(blocks))
        tokens = int(min(_MAX_BATCH_TOKENS, seconds / seconds_per_token))
        tokens = max(2, tokens // PAGE) * PAGE
        prefilling = [session for session, queue in self._queues.items() if queue[0].is_prefill]
        past = max((session.kv_cache.length for session in prefilling), default=0)
        while tokens > 1 and profile.working_bytes(1, tokens, past) > self._context.budget.total / 2:
            tokens //= 2
        return tokens

    def _reuse_prefix(self, request: StepRequest) -> None:
        """Take the outputs of as many leading tokens as possible from the prefix cache."""
        kv_cache = request.paged_cache
        if request.positions is None:
            self._align_cache(request, self._check_step(request))
            assert request.positions is not None
            request.digests = token_digests(request.hidden, request.positions, request.mask, request.max_position)
        remaining_digests = [row[request.done :] for row in request.digests]
        output = kv_cache.reuse_prefix(remaining_digests, request.hidden.shape[2])
        if output is not None:
            self._sessions.use_reservation(request.session, kv_cache.slots_for(output.shape[1] // PAGE))
            self._advance(request, output.cpu())

    def _allocate_pages(self, request: StepRequest, tokens: int) -> None:
        kv_cache = request.paged_cache
        self._sessions.make_room_to_grow(request.session, kv_cache.slots_to_add(tokens))
        # While equal rows are merged, there is one page table for all of them.
        for page_table, digests in zip(kv_cache.page_tables, request.digests, strict=False):
            page_table.extend(digests[request.done : request.done + tokens])

    def _choose_unpaged(self, request: StepRequest) -> list[_Scheduled]:
        """A session with a contiguous KV cache runs alone, and its prompt is not chunked."""
        session = request.session
        if session.is_closed:
            return []
        try:
            new_order = self._check_step(request)
            self._sessions.grow_unpaged(session, len(request.hidden), request.step.start, request.remaining)
            self._align_cache(request, new_order)
        except Exception as error:
            self._refuse(session, request.step, self._context.refusal_for(error, "scheduling a step"))
            return []
        return [_Scheduled(request, request.remaining)]

    def _check_step(self, request: StepRequest) -> Tensor | None:
        """Check a step against its session and read its positions. Returns the rows' new order, if it changes."""
        session = request.session
        step = request.step
        cached = session.kv_cache.length
        past = session.kv_cache.prefix_length + step.start
        if past > cached:
            raise RequestRefused(sv.Refusal.UNKNOWN, f"the step starts at {past}, and the cache ends at {cached}")
        if past < cached and isinstance(session.kv_cache, ContiguousKVCache) and not session.kv_cache.can_rewind:
            # This ends the session here, and the client replays it from its first token.
            raise RequestRefused(sv.Refusal.UNKNOWN, f"its recurrent state cannot go back from {cached} to {past}")
        request.positions, request.mask = self._context.read_positions(step.positions_and_mask, request.hidden, past)
        new_order = _combine_reorders(session, step)
        rows = session.rows if new_order is None else len(new_order)
        if len(request.hidden) != rows:
            raise BadCall(f"the step has {len(request.hidden)} rows, and its cache another number")
        return new_order

    def _align_cache(self, request: StepRequest, new_order: Tensor | None) -> None:
        """Truncate the KV cache to where the step starts, and reorder its rows."""
        session = request.session
        session.kv_cache.cut(request.step.start)
        if new_order is not None:
            session.kv_cache.reorder(new_order)
            session.rows = len(new_order)
            session.last_reorder = request.step.reorders[-1].number

    # Execute.

    def _execute(self, batch: list[_Scheduled]) -> Sequence[Tensor]:
        """Run the blocks, and return each request's output as [rows, tokens, hidden size] on the CPU."""
        first = batch[0].request
        if isinstance(first.session.kv_cache, ContiguousKVCache):
            return [self._execute_unpaged(first, first.session.kv_cache)]
        return self._execute_paged(batch)

    def _execute_paged(self, batch: list[_Scheduled]) -> list[Tensor]:
        context = self._context
        assert context.runner
        first = batch[0].request
        sizes = []
        working_bytes = 0.0
        for request, tokens in batch:
            kv_cache = request.paged_cache
            rows = len(kv_cache.page_tables)
            sizes.append(rows * tokens)
            working_bytes += context.profile.working_bytes(rows, tokens, kv_cache.length - tokens)
        start = time.perf_counter()
        context.budget.evict_optional(working_bytes)
        output = context.runner.run(first.session.blocks, _batch_inputs(batch)).cpu()
        if first.session.adapter is None:
            seconds = time.perf_counter() - start
            context.profile.observe(seconds, len(first.session.blocks), sum(sizes), first.paged_cache.length)
        parts = zip(batch, output.split(sizes), strict=True)
        return [part.view(-1, tokens, part.shape[1]) for (_, tokens), part in parts]

    def _execute_unpaged(self, request: StepRequest, kv_cache: ContiguousKVCache) -> Tensor:
        context = self._context
        session = request.session
        past = kv_cache.length
        assert request.positions is not None
        call = ForwardArgs(
            session.blocks.start,
            session.blocks.stop,
            request.hidden,
            request.positions,
            request.mask,
            request.max_position,
            session.adapter,
        )
        start = time.perf_counter()
        output = context.span.run(call.to(context.span.device), kv_cache).cpu()
        if session.adapter is None:
            seconds = time.perf_counter() - start
            context.profile.observe(seconds, len(session.blocks), request.positions.numel(), past)
        return output

    # Record.

    def _record(self, batch: list[_Scheduled], outputs: Sequence[Tensor]) -> None:
        """Enter the new pages into the prefix cache, and deliver the requests that are finished."""
        for (request, tokens), output in zip(batch, outputs, strict=True):
            kv_cache = request.session.kv_cache
            rows = len(request.hidden)
            if isinstance(kv_cache, PagedKVCache):
                kv_cache.publish(tokens)
                kv_cache.unmerge_rows(rows)
            self._advance(request, output.expand(rows, -1, -1))

    def _advance(self, request: StepRequest, output: Tensor) -> None:
        """Add the output of a request's next tokens, and move its session to the back of the queue."""
        session = request.session
        request.outputs.append(output)
        request.done += output.shape[1]
        session.allocation.used_at = time.monotonic()
        queue = self._queues.pop(session)
        if not request.remaining:
            queue.popleft()
            self._queued_bytes -= request.queued_bytes
        if queue:
            self._queues[session] = queue
        if not request.remaining:
            whole_output = output if len(request.outputs) == 1 else torch.cat(request.outputs, 1)
            self._deliver(request, whole_output)


def _batch_inputs(batch: list[_Scheduled]) -> BatchInputs:
    """Return the next tokens of each row of each request."""
    hidden = []
    positions = []
    counts = []
    page_tables = []
    adapters = []
    masks = []
    for request, tokens in batch:
        assert request.positions is not None
        where = slice(request.done, request.done + tokens)
        for row, page_table in enumerate(request.paged_cache.page_tables):
            hidden.append(request.hidden[row, where])
            positions.append(request.positions.numpy()[row, where])
            counts.append(tokens)
            page_tables.append(page_table)
            adapters.append(request.session.adapter)
            masks.append(None if request.mask is None else request.mask[row].numpy())
    max_position = batch[0].request.max_position
    return BatchInputs(
        torch.cat(hidden), np.concatenate(positions), np.array(counts), page_tables, adapters, masks, max_position
    )


def _combine_reorders(session: Session, step: sv.SessionStep) -> Tensor | None:
    """Return the reorders that the session has not applied yet as one, or None if there are none."""
    order = None
    rows = session.rows
    number = session.last_reorder
    for reorder in step.reorders:
        if reorder.number <= session.last_reorder:
            continue
        number += 1
        if reorder.number != number or not 0 < len(reorder.rows) <= MAX_ROWS or max(reorder.rows) >= rows:
            raise BadCall("a reorder is out of turn, or names a row that the cache lacks")
        order = torch.tensor(reorder.rows) if order is None else order[list(reorder.rows)]
        rows = len(order)
    return order
