"""The coordinator's side of a served model: who holds which span, and who may leave. Clients do the routing."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import Decision, SchedulerConfig
from swarm.scheduling.heartbeats import Heartbeats
from swarm.scheduling.ranges import gaps, name_blocks
from swarm.scheduling.serving.last_resort import last_resorts
from swarm.scheduling.serving.placement import SpanAssignment, next_move, place
from swarm.scheduling.serving.prefill_pool import is_spare, prefill_span
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb

_REST_SECONDS = 30.0  # This long passes between one worker's moves, unless some blocks are unserved.
_REVIEW_SECONDS = 5.0
_MOVE_OUT_SECONDS = 3.0  # Sessions have this long to leave a draining worker. Idle ones recover later.
_QUIET_WAIT_SECONDS = 5.0
_OFFLOADING_SPEED = 1e-3  # Clients take a worker that offloads only as a last resort, so it counts this little.


@dataclass(eq=False)
class _ServingWorker:
    machine: pb.Machine
    assignment: SpanAssignment
    placed_at: float
    is_measured: bool = False
    is_prefill: bool = False
    sessions: int = 0
    draining_since: float | None = None
    replaced_at: float | None = None
    announced: Any = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return self.machine.peer.id

    @property
    def speed_factor(self) -> float:
        return _OFFLOADING_SPEED if self.machine.offload else 1.0


class _Shortage:
    """Blocks that some workers lack. A shortage is reported once, when it has lasted for a while."""

    def __init__(self) -> None:
        self.blocks: list[range] = []
        self._since = 0.0

    def is_news(self, blocks: list[range], now: float) -> bool:
        if blocks != self.blocks:
            self.blocks = blocks
            self._since = now
        if not blocks or now - self._since <= _QUIET_WAIT_SECONDS:
            return False
        self._since = math.inf
        return True


def _pool(members: Iterable[_ServingWorker], is_prefill: bool) -> list[SpanAssignment]:
    return [member.assignment for member in members if member.is_prefill == is_prefill]


def _without_last_resorts(members: list[_ServingWorker]) -> list[_ServingWorker]:
    slow = last_resorts(member.machine for member in members)
    return [member for member in members if member.id not in slow]


class ServingScheduler:
    """Events and the time go in, as in training; decisions come out through `take`."""

    def __init__(self, blocks: int, config: SchedulerConfig) -> None:
        self._blocks = blocks
        self._config = config
        self._workers: dict[str, _ServingWorker] = {}
        self._decisions: list[Decision] = []
        self._now = 0.0
        self._started_at: float | None = None
        self._heartbeats = Heartbeats(config.silence)
        self._reviewed_at = 0.0
        self._failures = 0
        self._lacking = _Shortage()
        self._lacking_for_prefill = _Shortage()

    def take(self) -> list[Decision]:
        decisions = self._decisions
        self._decisions = []
        return decisions

    @property
    def missing(self) -> list[range]:
        return gaps(self._blocks, (member.assignment.held for member in self._workers.values()))

    @property
    def settled(self) -> int:
        """How many workers have all of their span."""
        return sum(member.assignment.held == member.assignment.span for member in self._workers.values())

    def at(self, now: float) -> "ServingScheduler":
        self._now = now
        if self._started_at is None:
            self._started_at = now
        return self

    def report(self, worker: str, report: Any) -> None:
        if isinstance(report, pb.Hello):
            self._hello(report)
        elif member := self._workers.get(worker):
            self._heartbeats.heard(worker, self._now)
            match report:
                case pb.Heartbeat() if report.busy_seconds > self._config.hang:
                    self._lose(member, f"stuck in one block for {report.busy_seconds:.0f} s")
                case pb.Heartbeat():
                    member.sessions = report.load.sessions
                case sv.SpanLoaded():
                    self._serving(member, report)
                case pb.Draining():
                    self.drain(worker)

    def disconnected(self, worker: str) -> None:
        if member := self._workers.get(worker):
            self._lose(member, "its connection closed")

    def died(self, worker: str, cause: str, is_failure: bool = True) -> None:
        if member := self._workers.get(worker):
            self._lose(member, cause)
        if is_failure and not any(member.assignment.held for member in self._workers.values()):
            self._failed(f"worker {worker} died: {cause}")

    def expel(self, worker: str, reason: str) -> None:
        if member := self._workers.get(worker):
            self._remove(member)
            reason = f"removed, as {reason}; it came with the invite {member.machine.invite}"
            self._decisions += [out.WorkerChanged(member.machine, "lost", [], reason), out.Ban(worker)]
            self._review()

    def drain(self, worker: str) -> None:
        if (member := self._workers.get(worker)) and member.draining_since is None:
            member.draining_since = self._now
            self._announce(member)
            self._review()

    def tick(self) -> None:
        for worker, seconds in self._heartbeats.silent(self._now).items():
            self._lose(self._workers[worker], f"silent for {seconds:.1f} s")
        self._release_leavers()
        if self._now - self._reviewed_at > (1.0 if self._lacking.blocks else _REVIEW_SECONDS):
            self._review()

    def _staying(self) -> list[_ServingWorker]:
        return [member for member in self._workers.values() if member.draining_since is None]

    def _dependable(self) -> list[_ServingWorker]:
        """A load that takes this long may never end, so others are placed as if it did not."""
        horizon = self._now - self._config.hang
        return [
            member
            for member in self._staying()
            if member.assignment.held == member.assignment.span or member.placed_at > horizon
        ]

    def _hello(self, hello: pb.Hello) -> None:
        earlier = self._workers.pop(hello.machine.peer.id, None)
        assignment = SpanAssignment(min(hello.machine.capacity, self._blocks))
        member = _ServingWorker(
            hello.machine, assignment, self._now, draining_since=earlier.draining_since if earlier else None
        )
        others = self._dependable()
        self._workers[member.id] = member
        self._heartbeats.heard(member.id, self._now)
        self._decisions.append(out.Send(member.id, pb.Welcome()))
        if hello.error or not assignment.capacity:
            self._dismiss(member, hello.error or "it lacks the memory for one block", has_failed=True)
            return
        speeds = [other.assignment.speed / other.speed_factor for other in self._workers.values() if other.is_measured]
        assignment.speed = member.speed_factor * (statistics.median(speeds) if speeds else 1.0)
        if member.machine.offload and not earlier:
            text = f"worker {member.id} offloads its blocks, so it is used only where no quicker worker is"
            self._decisions.append(out.Notice(text))
        kept = range(hello.span.first, min(hello.span.end, self._blocks))
        decoders = _pool(others, is_prefill=False)
        prefillers = _pool(others, is_prefill=True)
        has_vacancy = len(prefillers) < self._config.prefill_workers and not member.machine.is_volunteer
        counted = _without_last_resorts([*others, member])
        covering = [other.assignment.span for other in counted if other is not member and not other.is_prefill]
        if len(kept) == assignment.capacity:
            member.is_prefill = bool(earlier and earlier.is_prefill)
            self._assign(member, kept)
        elif has_vacancy and member in counted and not gaps(self._blocks, covering):
            member.is_prefill = True
            self._assign(member, prefill_span(self._blocks, assignment, prefillers, decoders))
        else:
            self._assign(member, place(self._blocks, assignment.capacity, decoders))

    def _assign(self, member: _ServingWorker, span: range, reason: str = "") -> None:
        assignment = member.assignment
        assignment.span = span
        member.placed_at = self._now
        assignment.held = range(max(span.start, assignment.held.start), min(span.stop, assignment.held.stop)) or range(
            0
        )
        self._decisions.append(out.Send(member.id, sv.Span(first=span.start, end=span.stop)))
        self._announce(member, reason)

    def _serving(self, member: _ServingWorker, report: sv.SpanLoaded) -> None:
        assignment = member.assignment
        if report.error and assignment.held:  # It hands over what it still has, and is replaced.
            self._decisions.append(out.Notice(f"worker {member.id} cannot load its new blocks: {report.error}"))
            self._assign(member, assignment.held)
            self.drain(member.id)
        elif report.error:
            self._dismiss(member, report.error, has_failed=True)
        elif (report.span.first, report.span.end) == (assignment.span.start, assignment.span.stop):
            assignment.held = assignment.span
            self._failures = 0
            if not member.is_measured:  # It is measured once, or noise would move workers about.
                assignment.speed = member.speed_factor / max(1e-9, report.load.block_seconds)
                member.is_measured = True
            self._reclaim_for_decoding(self._dependable())
            self._announce(member)
            self._review()

    def _announce(self, member: _ServingWorker, reason: str = "") -> None:
        held = member.assignment.held
        if member.draining_since is not None:
            state = "draining"
        else:
            state = "active" if held else "joined"
        if member.announced != (state, held) or reason:
            member.announced = state, held
            blocks = [(held.start, held.stop)] if held else []
            self._decisions.append(out.WorkerChanged(member.machine, state, blocks, reason, member.is_prefill))

    def _remove(self, member: _ServingWorker) -> None:
        del self._workers[member.id]
        self._heartbeats.forget(member.id)

    def _lose(self, member: _ServingWorker, reason: str) -> None:
        self._remove(member)
        self._decisions += [out.Disconnect(member.id), out.WorkerChanged(member.machine, "lost", [], reason)]
        self._review()

    def _dismiss(self, member: _ServingWorker, reason: str, has_failed: bool = False) -> None:
        self._remove(member)
        self._decisions.append(out.Send(member.id, pb.Leave(reason=reason, is_error=has_failed)))
        self._decisions.append(out.WorkerChanged(member.machine, "left", [], reason))
        if has_failed:
            self._decisions.append(out.Replace(member.id))
            if not member.machine.is_volunteer and not any(other.assignment.held for other in self._workers.values()):
                self._failed(reason)

    def _failed(self, cause: str) -> None:
        self._failures += 1
        if self._failures == 3 * max(1, self._config.workers):
            self._decisions.append(
                out.Failed(f"workers failed {self._failures} times and none serves; the last: {cause}")
            )

    def _release_leavers(self) -> None:
        """A draining worker goes once others serve its blocks and its sessions have moved, or after the grace."""
        for member in [member for member in self._workers.values() if member.draining_since is not None]:
            assert member.draining_since is not None
            if set(member.assignment.held).difference(*(other.assignment.held for other in self._staying())):
                member.replaced_at = None
                is_free = self._now - member.draining_since > self._config.grace
            else:
                if member.replaced_at is None:
                    member.replaced_at = self._now
                is_free = not member.sessions or self._now - member.replaced_at > _MOVE_OUT_SECONDS
            if is_free:
                self._dismiss(member, "drained")

    def _review(self) -> None:
        self._reviewed_at = self._now
        staying = self._dependable()
        for member in staying:
            member.assignment.may_move = self._now - member.placed_at > _REST_SECONDS
        self._reclaim_for_decoding(staying)
        # A restarted coordinator first lets its workers come back.
        if self._now - (self._started_at or 0.0) > self._config.silence:
            self._fill_prefill_pool(staying)
            self._move_decoders(staying)
            self._move_prefillers(staying)
        self._say_what_lacks(staying)

    def _move(self, member: _ServingWorker, span: range, reason: str) -> None:
        self._assign(member, span, f"moving to blocks {name_blocks([span])}: {reason}")

    def _move_decoders(self, staying: list[_ServingWorker]) -> None:
        decoders = {member.assignment: member for member in staying if not member.is_prefill}
        fast = [worker for worker, member in decoders.items() if not member.machine.offload]
        if 0 < len(fast) < len(decoders):  # They cover what they can by themselves, and the others fill the gaps.
            self._move_among(fast, decoders)
            for worker in fast:
                worker.may_move = False
        self._move_among(list(decoders), decoders)

    def _move_among(self, workers: list[SpanAssignment], members: dict[SpanAssignment, _ServingWorker]) -> None:
        while move := next_move(self._blocks, workers):
            self._move(members[move.holder], move.span, move.reason)

    def _say_what_lacks(self, staying: list[_ServingWorker]) -> None:
        spans = [
            *(member.assignment.span for member in staying),
            *(member.assignment.held for member in self._workers.values()),
        ]
        lacking = gaps(self._blocks, spans)
        if self._lacking.is_news(lacking, self._now):
            self._decisions.append(out.Notice(f"waiting for workers to hold blocks {name_blocks(lacking)}"))
        if self._config.prefill_workers and not lacking:
            lacking = gaps(self._blocks, (worker.span for worker in _pool(staying, is_prefill=True)))
            if self._lacking_for_prefill.is_news(lacking, self._now):
                advice = "it takes more --prefill-workers, or more --workers for decoding to spare them"
                self._decisions.append(out.Notice(f"no prefill worker holds blocks {name_blocks(lacking)}: {advice}"))

    # The prefill pool. It has only workers that decoding can do without.

    def _reclaim_for_decoding(self, staying: list[_ServingWorker]) -> None:
        """Take back the prefill workers that hold unserved blocks, and then any while memory is short."""
        staying = _without_last_resorts(staying)
        for member in [member for member in staying if member.is_prefill]:
            decoders = _pool(staying, is_prefill=False)
            if set(member.assignment.held).difference(*(decoder.held for decoder in decoders)):
                member.is_prefill = False
                self._announce(member, "now decodes, as no decoding worker serves its blocks")
        for member in [member for member in staying if member.is_prefill]:
            if sum(decoder.capacity for decoder in _pool(staying, is_prefill=False)) < self._blocks:
                member.is_prefill = False
                self._announce(member, "now decodes, as the decoding workers cannot hold the model")

    def _fill_prefill_pool(self, staying: list[_ServingWorker]) -> None:
        """Prefer a worker that need not move, and then the one with the fewest sessions."""
        staying = _without_last_resorts(staying)
        while len(prefillers := _pool(staying, is_prefill=True)) < self._config.prefill_workers:
            decoders = _pool(staying, is_prefill=False)
            costs = {}
            for member in staying:
                worker = member.assignment
                if not (member.is_prefill or member.machine.is_volunteer) and is_spare(self._blocks, worker, decoders):
                    rest = [decoder for decoder in decoders if decoder is not worker]
                    costs[member] = prefill_span(self._blocks, worker, prefillers, rest) != worker.span, member.sessions
            if not costs:
                return
            chosen = min(costs, key=costs.__getitem__)
            chosen.is_prefill = True
            self._announce(chosen, "now only prefills")

    def _move_prefillers(self, staying: list[_ServingWorker]) -> None:
        staying = _without_last_resorts(staying)
        decoders = _pool(staying, is_prefill=False)
        if gaps(self._blocks, (decoder.held for decoder in decoders)):
            return  # Their spans are about to change.
        for member in [member for member in staying if member.is_prefill and member.assignment.may_move]:
            worker = member.assignment
            others = [other for other in _pool(staying, is_prefill=True) if other is not worker]
            span = prefill_span(self._blocks, worker, others, decoders)
            if span != worker.span:
                self._move(member, span, "prefill workers copy the decoding workers' spans")
