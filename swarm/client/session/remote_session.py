"""One session's KV caches along a route of workers, and their repair by replay.

There is one rule: the first hop whose KV cache is behind gets the next chunk of its inputs, and pushes its output to
the hops after it that stand at the same token. Decoding, chunked prefill and the replay into a replacement worker all
follow from it.
"""

import contextlib
import functools
import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from swarm.client.adapter_snapshot import AdapterSnapshot
from swarm.client.block_inputs import BlockInputs
from swarm.client.client import Client
from swarm.client.connection import Answer, Inbox, WorkerConnection, poll
from swarm.client.retry import RetryState
from swarm.client.session.replay_log import ReplayLog
from swarm.client.spot_checks import passes_check
from swarm.model.recurrent import is_recurrent
from swarm.model.serving.page_pool import PAGE
from swarm.wire import serving_pb2 as sv
from swarm.wire.int8_codec import encode_int8
from swarm.wire.serving_codec import encode_positions

CHUNK_TOKENS = 1024  # The most tokens in one request, over all rows.
_MIN_CHUNK_TOKENS = 128
_MAX_CHUNKS_IN_FLIGHT = 8
_PUSH_TIMEOUT = 1.0  # After this long without an answer to a push, the client sends a hop its inputs itself.
_KEEPALIVE_SECONDS = 1.0
_MAX_PENDING_REORDERS = 256


@dataclass(eq=False)
class _SessionHop:
    """A range of blocks, and what the client knows of the KV cache for it."""

    blocks: range
    connection: WorkerConnection | None = None  # The hop is vacant while this is None.
    id: bytes = b""
    is_open: bool = False
    cached: int = 0  # The tokens that its KV cache is known to hold.
    last_reorder: int = 0  # The latest reorder that its KV cache is known to have had.

    @property
    def worker(self) -> str:
        return self.connection.peer.id if self.connection else ""


class _Chunk(NamedTuple):
    """Tokens [start, end) of every row, sent as the step with this number."""

    number: int
    start: int
    end: int


_EarlyAnswers = dict[tuple[_SessionHop, int], Answer]  # By hop and step number.


def _release(hops: list[_SessionHop], session_id: int) -> None:
    """Free the hops' KV caches, and leave them vacant."""
    for hop in hops:
        if hop.connection:
            hop.connection.close_id(hop.id, session_id)
        hop.connection = None
        hop.is_open = False
        hop.cached = 0


def _restricted(adapter: AdapterSnapshot, blocks: range) -> AdapterSnapshot:
    kept = [index for index, entry in enumerate(adapter.entries) if entry.block in blocks]
    return AdapterSnapshot([adapter.entries[index] for index in kept], [adapter.values[index] for index in kept])


class RemoteSession:
    """Runs the growing sequences of one batch through remote blocks. It outlives any of its workers."""

    def __init__(
        self,
        client: Client,
        blocks: range | None = None,
        excluded: Collection[str] = (),
        id: int = 0,
    ) -> None:
        """By default it goes through every block. Workers are excluded for a spot check.

        Sessions with the same `id` count as one user of a worker.
        """
        blocks = blocks or client.blocks
        self.blocks = blocks
        self._client = client
        self._is_recurrent = is_recurrent(client.config)
        self._excluded = excluded
        self._id = id or secrets.randbits(64)
        self._lock = threading.RLock()

        self.length = 0  # The tokens that count. The log may hold more, which are reused if they come again.
        self._log = ReplayLog(blocks.start)
        self._adapter = AdapterSnapshot()
        self.prefix = AdapterSnapshot()  # Prefix tuning's keys and values.
        self._prefix_mask = torch.ones(0, 0, dtype=torch.bool)
        self._pending_reorders: list[sv.Reorder] = []  # Those that some hop may not have had.
        self._last_reorder = 0

        self._hops = [_SessionHop(blocks)]
        self._inbox = Inbox()
        self._last_step = 0
        self._max_chunk_tokens = CHUNK_TOKENS
        self._first_result_at = 0.0
        self._last_keepalive_at = 0.0
        weakref.finalize(self, _release, self._hops, self._id)

    @property
    def route(self) -> list[tuple[str, range]]:
        """The workers in use, and their blocks."""
        return [(hop.worker, hop.blocks) for hop in self._hops if hop.is_open]

    @property
    def rows(self) -> int:
        return self._log.rows

    def close(self) -> None:
        """Free the workers' memory. The replay log stays, so the session can still go on."""
        with self._lock:
            _release(self._hops, self._id)

    def copy(self, blocks: range | None = None, excluded: Collection[str] = (), id: int = 0) -> "RemoteSession":
        """Return a session with the same inputs and no results. `blocks` must start where a hop does."""
        copy = RemoteSession(self._client, blocks or self.blocks, excluded, id=id)
        with self._lock, torch.inference_mode():
            copy.prefix = self.prefix
            copy._prefix_mask = self._prefix_mask
            copy._adapter = self._adapter
            copy._log.copy_inputs(self._log, self.length)
            copy.length = self.length
        return copy

    def split(self, block: int) -> list["RemoteSession"]:
        """Close this session, and return one for the blocks before `block` and one for the rest.

        The first is replayed now, as its outputs are the inputs of the second.
        """
        with self._lock, torch.inference_mode():
            self.close()
            first = self.copy(range(self.blocks.start, block), id=self._id)
            first._adapter = _restricted(self._adapter, first.blocks)
            first._compute(RetryState(self._excluded), self.length)
            second = first.copy(range(block, self.blocks.stop), id=self._id)
            second._adapter = _restricted(self._adapter, second.blocks)
            return [first, second]

    def changes_the_past(self, inputs: BlockInputs) -> bool:
        """Return whether these inputs come with another adapter or another mask than the cached tokens had."""
        cached_mask = torch.cat([self._prefix_mask, self._log.mask[: self.length]], 1)
        if inputs.mask is None:
            is_mask_same = bool(cached_mask.all())
        else:
            is_mask_same = torch.equal(cached_mask, inputs.mask[:, : cached_mask.shape[1]])
        return not (is_mask_same and self._adapter.matches(inputs.adapter))

    def restart(self, prefix: AdapterSnapshot) -> None:
        """Begin again at the first token. Tokens that come again unchanged are not computed again."""
        with self._lock:
            self.length = 0
            self._first_result_at = 0.0
            if not prefix.matches(self.prefix):
                self.prefix = prefix
                self._discard_results()

    def _discard_results(self) -> None:
        self.close()
        self._log.truncate_results(0)

    def reorder(self, rows: Tensor) -> None:
        """Make row i the old row `rows[i]`. The workers learn of it with the next step."""
        with self._lock, torch.inference_mode():
            order = rows.tolist()
            if not self._log.length or order == list(range(self.rows)):
                return
            self._log.reorder(rows)
            self.prefix = self.prefix.with_rows(rows)
            self._prefix_mask = self._prefix_mask[rows]
            self._last_reorder += 1
            self._pending_reorders.append(sv.Reorder(number=self._last_reorder, rows=order))
            if len(self._pending_reorders) > _MAX_PENDING_REORDERS:
                self.close()
                self._pending_reorders.clear()

    def record(self, inputs: BlockInputs) -> None:
        """Append tokens to the log. They are run when a result is needed."""
        with self._lock, torch.inference_mode():
            prefix_length = self.prefix.prefix_length
            rows, tokens, _ = inputs.hidden.shape
            mask = inputs.mask
            if mask is None:
                mask = torch.ones(rows, prefix_length + self.length + tokens, dtype=torch.bool)
            prefix_mask = mask[:, :prefix_length]
            token_mask = mask[:, prefix_length:]
            if not (self._adapter.matches(inputs.adapter) and torch.equal(prefix_mask, self._prefix_mask)):
                self._discard_results()
            self._adapter = inputs.adapter
            self._prefix_mask = prefix_mask.clone()
            unchanged = self._log.put(self.length, inputs.hidden, inputs.positions, token_mask, inputs.max_position)
            if self._is_recurrent:  # Such a state cannot go back, so it is rebuilt by replay.
                _release([hop for hop in self._hops if hop.cached > unchanged], self._id)
            for hop in self._hops:
                hop.cached = min(hop.cached, unchanged)
            self.length += tokens

    def run(self, inputs: BlockInputs, every_block: bool = False) -> dict[int, Tensor]:
        """Append tokens, and return their hidden states after each hop, by the hop's last block.

        With `every_block`, each block is a hop. A call that fails appends nothing.
        """
        with self._lock, torch.inference_mode():
            start = self.length
            retry = RetryState(self._excluded)
            self.record(inputs)
            try:
                self._leave_unusable_workers(retry, every_block)
                self._compute(retry, self.length - start, every_block)
            except BaseException:
                self.length = start
                self._release_empty_hops()
                raise
            if not self._first_result_at:
                self._first_result_at = time.monotonic()
            self._pending_reorders = self._reorders_unseen_by(self._hops)
            return {hop.blocks[-1]: self._log.states[hop.blocks.stop][start : self.length] for hop in self._hops}

    def _compute(self, retry: RetryState, new_tokens: int, every_block: bool = False) -> None:
        self._catch_up(retry, every_block)
        while not self._passes_spot_checks(new_tokens):
            self._catch_up(retry, every_block)

    def _catch_up(self, retry: RetryState, every_block: bool = False) -> None:
        """Bring every hop's KV cache up to `length`, replacing the workers that fail."""
        while behind := [hop for hop in self._hops if hop.cached < self.length]:
            if all(hop.is_open for hop in self._hops):
                self._advance(behind[0], retry)
            else:
                self._open_vacant_hops(retry, every_block)

    def _reorders_unseen_by(self, hops: list[_SessionHop]) -> list[sv.Reorder]:
        seen = min(hop.last_reorder for hop in hops)
        return [reorder for reorder in self._pending_reorders if reorder.number > seen]

    # Spot checks.

    def _passes_spot_checks(self, new_tokens: int) -> bool:
        """A check covers all that a hop has returned. If it fails, the results of the later hops are discarded too."""
        if self._excluded:
            return True  # This session is itself a check.
        for index, hop in enumerate(self._hops):
            if hop.connection and self._client.is_check_due(hop.worker, new_tokens / self.length):
                result = [self._log.states[hop.blocks.stop][: self.length]]
                recompute = functools.partial(self._recompute, hop.blocks)
                if not passes_check(self._client, hop.worker, hop.blocks, result, recompute):
                    _release(self._hops[index:], self._id)
                    self._log.truncate_results(0, from_block=hop.blocks.start)
                    return False
        return True

    def _recompute(self, blocks: range, excluded: Collection[str]) -> tuple[list[Tensor], set[str]]:
        with contextlib.closing(self.copy(blocks, excluded)) as copy:
            copy._catch_up(RetryState(excluded))
            workers = {worker for worker, _ in copy.route}
            return [copy._log.states[blocks.stop][: self.length]], workers

    # Choosing workers.

    def _leave_unusable_workers(self, retry: RetryState, every_block: bool) -> None:
        """Leave the workers that are gone or ruled out, and those that drain if others can take over."""
        while not self._inbox.empty():
            self._receive(retry, self._hops)
        for hop in self._hops:
            if hop.connection and self._should_leave(hop, retry, every_block):
                _release([hop], self._id)

    def _should_leave(self, hop: _SessionHop, retry: RetryState, every_block: bool) -> bool:
        if not self._client.may_use(hop.worker) or (every_block and len(hop.blocks) > 1):
            return True
        if self._client.is_draining(hop.worker):
            return self._client.route_now(hop.blocks, retry, self._id, avoid_draining=True) is not None
        return False

    def _release_empty_hops(self) -> None:
        _release([hop for hop in self._hops if not hop.cached], self._id)

    def _open_vacant_hops(self, retry: RetryState, every_block: bool) -> None:
        """Route each run of vacant hops anew, and wait until those workers have opened the session or refused."""
        hops: list[_SessionHop] = []
        for is_vacant, group in itertools.groupby(self._hops, lambda hop: hop.connection is None):
            adjacent = list(group)
            if is_vacant:
                hops += self._new_hops(range(adjacent[0].blocks.start, adjacent[-1].blocks.stop), retry, every_block)
            else:
                hops += adjacent
        self._hops[:] = hops  # The finalizer holds this list.
        self._log.set_boundaries([hop.blocks.stop for hop in hops])
        adapter = self._adapter + self.prefix
        for hop in hops:
            if not hop.id:
                self._send_open(hop, adapter)
        while opening := [hop for hop in hops if hop.connection and not hop.is_open]:
            if received := self._receive(retry, opening):
                hop, answer = received
                if answer.message.number == 0:  # Otherwise it is a late answer to a step.
                    hop.is_open = True
        if not all(hop.is_open for hop in hops):
            self._release_empty_hops()  # Two sessions must not each hold the memory that the other waits for.

    def _new_hops(self, blocks: range, retry: RetryState, every_block: bool) -> list[_SessionHop]:
        route = self._client.route(blocks, retry, self._id)
        if every_block:
            return [_SessionHop(range(block, block + 1), hop.connection) for hop in route for block in hop.blocks]
        return [_SessionHop(hop.blocks, hop.connection) for hop in route]

    def _send_open(self, hop: _SessionHop, adapter: AdapterSnapshot) -> None:
        assert hop.connection
        hop.id = secrets.token_bytes(16)
        hop.last_reorder = self._last_reorder
        request = sv.OpenSession(
            id=hop.id,
            session=self._id,
            span=sv.Span(first=hop.blocks.start, end=hop.blocks.stop),
            rows=self.rows,
            tokens=self.length,
            common=self._log.common_tokens(),
            reorders=hop.last_reorder,
        )
        if self._first_result_at:
            request.age = time.monotonic() - self._first_result_at
        hop.connection.expect(hop.id, self._inbox)
        hop.connection.send(request, adapter=adapter.pack(hop.blocks))

    # Sending tokens.

    def _advance(self, first: _SessionHop, retry: RetryState) -> None:
        """Send the next chunks to a hop, and collect its outputs and those of the hops that it pushes to."""
        hops = self._push_path(first)
        chunks = self._next_chunks(first.cached, len(hops))
        limits_before = dict(retry.max_blocks)
        early_answers: _EarlyAnswers = {}
        for chunk in chunks:
            self._send(hops, chunk)
        for chunk in chunks:
            hops = self._collect(hops, chunk, early_answers, retry)
        tokens = chunks[0].end - chunks[0].start
        if retry.max_blocks != limits_before and tokens > 1:
            # A worker lacked the memory. Try shorter chunks before giving it fewer blocks.
            self._max_chunk_tokens = max(1, self.rows * tokens // 4)
            retry.max_blocks = limits_before

    def _push_path(self, first: _SessionHop) -> list[_SessionHop]:
        """Return a hop and those after it that can take its outputs without the client."""
        hops = [first]
        for hop in self._hops[self._hops.index(first) + 1 :]:
            if hop.cached != first.cached or not self._client.can_push(hops[-1].worker, hop.worker):
                break
            hops.append(hop)
        return hops

    def _next_chunks(self, start: int, hops: int) -> list[_Chunk]:
        """Split the tokens from `start` on into enough chunks to keep every hop busy at once."""
        max_tokens = self._max_chunk_tokens
        if hops > 1:
            pages_per_chunk = math.ceil((self.length - start + start % PAGE) / (2 * hops * PAGE))
            max_tokens = min(max_tokens, max(_MIN_CHUNK_TOKENS, self.rows * pages_per_chunk * PAGE))
        chunks: list[_Chunk] = []
        while start < self.length and len(chunks) < min(_MAX_CHUNKS_IN_FLIGHT, 2 * hops):
            end = self._log.chunk_end(start, max_tokens)
            self._last_step += 1
            chunks.append(_Chunk(self._last_step, start, end))
            start = end
        return chunks

    def _send(self, hops: list[_SessionHop], chunk: _Chunk) -> None:
        """Send a chunk to the first hop, with the list of hops that it is to be pushed along."""
        log = self._log
        first = hops[0]
        assert first.connection
        number, start, end = chunk
        mask = torch.cat([self._prefix_mask, log.mask[:end]], 1)
        max_position = int(log.max_position[start : start + 1][0])
        positions_and_mask = encode_positions(log.positions[start:end], None if mask.all() else mask, max_position)
        step = sv.SessionStep(number=number, start=start, positions_and_mask=positions_and_mask)
        step.reorders.extend(self._reorders_unseen_by(hops))
        for hop in hops:
            if hop.connection is None:
                break
            step.hops.add(peer=hop.connection.peer, id=hop.id)
        hidden = log.states[first.blocks.start][start:end]
        # The inputs of later blocks have been quantized once already, and a replay must not round them again.
        is_int8 = self._client.spec.served.int8_activations and first.blocks.start == 0
        first.connection.send_step(step, encode_int8(hidden) if is_int8 else hidden.clone())

    def _collect(
        self, hops: list[_SessionHop], chunk: _Chunk, early_answers: _EarlyAnswers, retry: RetryState
    ) -> list[_SessionHop]:
        """Log each hop's output for a chunk. Returns the hops before the first that fails."""
        for index, hop in enumerate(hops):
            is_pushed = index > 0
            answer = self._await(hops[index:], chunk, is_pushed, early_answers, retry)
            if answer is None or not self._accept(hop, answer, chunk, retry):
                return hops[:index]
            if is_pushed and not answer.message.was_pushed:
                self._client.record_failed_push(hops[index - 1].worker, hop.worker)
        return hops

    def _await(
        self, hops: list[_SessionHop], chunk: _Chunk, is_pushed: bool, early_answers: _EarlyAnswers, retry: RetryState
    ) -> Answer | None:
        """Return the first hop's answer for a chunk, or None if that hop fails."""
        hop = hops[0]
        resend_at = time.monotonic() + _PUSH_TIMEOUT if is_pushed else math.inf
        while hop.connection and (hop, chunk.number) not in early_answers:
            if received := self._receive(retry, hops):
                sender, answer = received
                early_answers[sender, answer.message.number] = answer
            elif hop.connection and time.monotonic() > resend_at:
                resend_at = math.inf
                self._send(hops, chunk)  # If the push did arrive, the worker ignores this copy.
        return early_answers.pop((hop, chunk.number)) if hop.connection else None

    def _accept(self, hop: _SessionHop, answer: Answer, chunk: _Chunk, retry: RetryState) -> bool:
        """Log a valid output, or else leave the hop vacant."""
        assert hop.connection
        states = self._log.states
        hop_input = states[hop.blocks.start][chunk.start : chunk.end]
        if not retry.accepts(hop.connection, answer, hop.blocks, [hop_input]):
            _release([hop], self._id)
            return False
        states[hop.blocks.stop].write(chunk.start, answer.tensors[0])
        hop.cached = chunk.end
        hop.last_reorder = self._last_reorder
        hop.connection.record_use(self._id)
        return True

    def _receive(self, retry: RetryState, awaited: list[_SessionHop]) -> tuple[_SessionHop, Answer] | None:
        """Return an output with its hop, if one comes soon. A hop that fails meanwhile is left vacant."""
        answer = poll(self._inbox)
        if answer is None:
            retry.check(*{hop.connection for hop in awaited if hop.connection})
            self._keep_alive()
            return None
        for hop in self._hops:
            connection = hop.connection
            if connection and hop.id == answer.id:
                if isinstance(answer.message, sv.Output):
                    return hop, answer
                _release([hop], self._id)
                retry.accepts(connection, answer, hop.blocks)  # This records the failure, and may raise.
        return None

    def _keep_alive(self) -> None:
        """While one worker takes long, tell the others that this session is not idle."""
        if time.monotonic() - self._last_keepalive_at > _KEEPALIVE_SECONDS:
            self._last_keepalive_at = time.monotonic()
            for hop in self._hops:
                if hop.connection:
                    hop.connection.send(sv.Ping(id=hop.id))
