"""The rounds of the API's front ends. Each is a batch that its front end chose, and goes once along its route."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.common import upload
from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.model.side_inputs import stream_width
from swarm.wire import rounds
from swarm.wire import serving_pb2 as sv
from swarm.wire.int8_codec import Int8Tensor, encode_int8
from swarm.worker.serving.client_stream import ClientStream
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.refusals import RequestRefused
from swarm.worker.serving.round_batch import RoundBatch
from swarm.worker.serving.sessions import Session, SessionManager

_MAX_ROUTES = 16_384
_MAX_QUEUED_BYTES = 512 << 20  # For each client.
_ROUND_OVERHEAD_BYTES = 256 << 10
_TOUCH_SECONDS = 0.5  # A session is marked as in use no more often than this.
_REMEMBERED_ROUNDS = 256
Push = Callable[[sv.Hop, sv.Round, Tensor | Int8Tensor], None]


class Sampler(Protocol):
    """An LM head on this worker."""

    def is_ready(self) -> bool: ...

    def sample(self, hidden: Tensor, batch: SamplingBatch) -> sv.Samples: ...


@dataclass(eq=False)
class _RouteHop:
    """This worker's part of one route."""

    request: sv.OpenRoute
    stream: ClientStream
    blocks: range
    arrived: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_ROUNDS))  # The rounds' numbers.


class _Round(NamedTuple):
    hop: _RouteHop
    message: sv.Round
    entries: np.ndarray
    hidden: Tensor
    sampling: SamplingBatch | None
    size: int


class RoundRunner:
    """Queues rounds, runs them in their order of arrival, and passes them on."""

    def __init__(
        self, context: ServingContext, sessions: SessionManager, head: Sampler | None, push: Push, is_int8: bool
    ) -> None:
        """With `is_int8`, hidden states leave in 8 bits."""
        self._context = context
        self._sessions = sessions
        self._head = head
        self._push = push
        self._is_int8 = is_int8
        self._width = stream_width(context.span.meta_model.config)
        self._hops: dict[bytes, _RouteHop] = {}
        self._queue: list[_Round] = []

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    # Routes.

    def open(self, stream: ClientStream, request: sv.OpenRoute) -> None:
        blocks = self._context.check_span(request.span)
        if len(request.id) != 16 or request.id in self._hops or len(request.sessions) != 8:
            raise BadCall("a route needs a new id of 16 bytes, and 8 bytes for its sessions")
        if (request.is_last and request.HasField("next")) or (
            request.samples and (request.copies or not request.is_last)
        ):
            raise BadCall("only the last hop samples, and it passes on no hidden states")
        if len(self._hops) >= _MAX_ROUTES:
            raise RequestRefused(sv.Refusal.FULL, f"it is on {_MAX_ROUTES:,} routes")
        self._hops[request.id] = _RouteHop(request, stream, blocks)
        if request.samples and self._head:
            self._head.is_ready()
        stream.answer(sv.Output(id=request.id))

    def owner(self, id: bytes) -> ClientStream | None:
        hop = self._hops.get(id)
        return hop.stream if hop else None

    def close(self, id: bytes) -> None:
        hop = self._hops.pop(id)
        self._queue = [queued for queued in self._queue if queued.hop is not hop]

    def evict_if(self, condition: Callable[[ClientStream, range], bool], reason: str) -> None:
        for id, hop in list(self._hops.items()):
            if condition(hop.stream, hop.blocks):
                hop.stream.answer(sv.Refusal(id=id, cause=sv.Refusal.NOT_HELD, text=reason))
                self.close(id)

    def find(self, request: sv.FindRound) -> None:
        hop = self._hops[request.id]
        request.has_arrived = request.number in hop.arrived
        request.is_queued = any(each.hop is hop and each.message.number == request.number for each in self._queue)
        hop.stream.answer(request)

    # Rounds.

    def add(self, message: sv.Round, tensors: Sequence[Tensor]) -> None:
        """Queue a round, unless its route has been closed."""
        hop = self._hops.get(message.id)
        if hop is None or message.number in hop.arrived:
            return
        hop.arrived.append(message.number)
        try:
            if sum(queued.size for queued in self._queue if queued.hop.stream is hop.stream) > _MAX_QUEUED_BYTES:
                raise RequestRefused(sv.Refusal.FULL, "too much work is waiting")
            self._queue.append(self._read(hop, message, tensors))
        except Exception as error:
            hop.stream.refuse(self._context.refusal_for(error, "queueing a round"), message.id, message.number)

    def _read(self, hop: _RouteHop, message: sv.Round, tensors: Sequence[Tensor]) -> _Round:
        """Check all of a round now, as it may share a batch with those of other clients."""
        context = self._context
        entries = rounds.decode_entries(message.entries)
        if len(tensors) != 1 or tensors[0].shape != (entries["length"].sum(), self._width):
            raise BadCall(f"a round has one tensor, with {self._width} values for each of its tokens")
        if tensors[0].dtype != context.span.dtype:
            raise BadCall(f"hidden states are in {context.span.dtype}")
        end = int((entries["start"].astype(np.int64) + entries["length"]).max())
        if max(end - 1, message.max_position) >= context.max_positions:
            raise BadCall(f"a position is outside the model's context of {context.max_positions}")
        sampling = None
        if hop.request.samples and message.HasField("sampling"):
            vocabulary = context.span.meta_model.config.vocab_size
            sampling = rounds.decode_sampling(message.sampling, int(entries["wanted"].sum()), vocabulary)
        size = _ROUND_OVERHEAD_BYTES + message.ByteSize() + tensors[0].nbytes
        return _Round(hop, message, entries, tensors[0], sampling, size)

    @torch.inference_mode()
    def work(self) -> None:
        """Run the oldest round. A failure ends the sessions that it concerns, whose KV caches may be half updated."""
        batch = self._choose()
        sessions = self._find_sessions(batch)
        try:
            self._run(batch, sessions)
        except Exception as error:
            refusal = self._context.refusal_for(error, "running a batch")
            for session in sessions:
                if session and not session.is_closed:
                    self._sessions.close(session.id)
            for hop, message, *_ in batch:
                hop.stream.refuse(refusal, message.id, message.number)

    def _choose(self) -> list[_Round]:
        """Rounds of other routes join the oldest. Those of one route stay apart, so that all its hops work at once."""
        oldest = self._queue[0]
        batch = []
        remaining = []
        hops = set()
        tokens = 0
        for queued in self._queue:
            is_alike = queued.hop.blocks == oldest.hop.blocks
            is_alike = is_alike and queued.message.max_position == oldest.message.max_position
            if is_alike and queued.hop not in hops and tokens + len(queued.hidden) <= rounds.MAX_ROUND_TOKENS:
                batch.append(queued)
                tokens += len(queued.hidden)
            else:
                remaining.append(queued)
            hops.add(queued.hop)
        self._queue = remaining
        return batch

    def _find_sessions(self, batch: list[_Round]) -> list[Session | None]:
        """Return each entry's session, or None for an entry that is left out."""
        found: list[Session | None] = []
        taken = set()
        now = time.monotonic()
        for hop, message, entries, *_ in batch:
            prefix = hop.request.sessions
            number = message.number
            for index, (sequence, length) in enumerate(entries[["sequence", "length"]].tolist()):
                session = self._sessions.get(prefix + sequence.to_bytes(8)) if length else None
                cause = 0
                if not (
                    session and session.is_for_rounds and (session.stream, session.blocks) == (hop.stream, hop.blocks)
                ):
                    cause = rounds.LOST
                elif number <= session.last_step or session in taken:
                    cause = rounds.BEHIND
                else:
                    session.last_step = number
                    taken.add(session)
                    if now - session.allocation.used_at > _TOUCH_SECONDS:
                        session.allocation.used_at = now
                        self._context.users.touch(hop.stream, session.client_session)
                if cause and length:
                    entries[["cause", "block"]][index] = cause, hop.blocks.start
                found.append(None if cause else session)
        return found

    def _run(self, batch: list[_Round], sessions: list[Session | None]) -> None:
        started_at = time.perf_counter()
        hop, message, entries, output, *_ = batch[0]
        if len(batch) > 1:
            entries = np.concatenate([each.entries for each in batch])
            output = torch.cat([each.hidden for each in batch])
        are_sampled = [self._is_sampled(each) for each in batch]
        if len(output):
            work = RoundBatch(
                self._context, self._sessions, hop.blocks, message.max_position, entries, sessions, output
            )
            output = work.run(to_host=not all(are_sampled))
        for each, is_sampled in zip(batch, are_sampled, strict=True):
            own_entries = entries[: len(each.entries)]
            entries = entries[len(own_entries) :]
            tokens = int(own_entries["length"].sum())
            self._finish(each._replace(entries=own_entries, hidden=output[:tokens]), is_sampled, started_at)
            output = output[tokens:]

    def _is_sampled(self, queued: _Round) -> bool:
        return queued.sampling is not None and self._head is not None and self._head.is_ready()

    def _finish(self, done: _Round, is_sampled: bool, started_at: float) -> None:
        """Send a round's outputs to the next hop first, as the client's copy is not on the critical path."""
        hop, message, entries, output, sampling, _ = done
        route = hop.request
        if not is_sampled:  # The sampler finds such values without a further wait for the device.
            output = _without_overflows(entries, output.cpu(), hop.blocks)
        if route.is_last and not route.copies and len(output):
            output = _wanted(entries, output)
        if is_sampled and len(output):
            assert self._head and sampling
            message.samples.CopyFrom(self._head.sample(output, sampling))
        # The head gets exact values wherever it runs, or a seed's tokens would depend on that.
        payload = encode_int8(output) if self._is_int8 and len(output) and not route.is_last else output
        if route.is_last:
            message.ClearField("sampling")
        message.entries = entries.tobytes()
        message.seconds = max(message.seconds, time.perf_counter() - started_at)
        if route.HasField("next"):
            pushed = sv.Round()
            pushed.CopyFrom(message)
            pushed.id = route.next.id
            self._push(route.next, pushed, payload)
        if route.copies or not route.HasField("next"):
            hop.stream.answer(message, None if is_sampled else payload)


def _wanted(entries: np.ndarray, output: Tensor) -> Tensor:
    if entries["wanted"].sum() == len(output) == entries["asked"].sum():
        return output
    return output[upload(torch.from_numpy(rounds.wanted_rows(entries)), output.device)]


def _without_overflows(entries: np.ndarray, output: Tensor, blocks: range) -> Tensor:
    """Leave out the entries with an output that is not finite."""
    is_finite = np.isfinite(output.float().numpy()).all(1)
    if is_finite.all():
        return output
    owners = np.repeat(np.arange(len(entries)), entries["length"])
    spoilt = np.unique(owners[~is_finite])
    entries[["length", "cause", "block"]][spoilt] = 0, rounds.NOT_FINITE, blocks.start
    return output[torch.from_numpy(~np.isin(owners, spoilt))]
