"""One batch on its way through the stages: who owns each (microbatch, stage), and which are accumulated.

Ownership moves in two cases only: the owner releases work under the current route, or it is evicted. Anything else
that goes wrong is repaired by sending the microbatch to the same owners again, who count it once.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from swarm.scheduling.decisions import Scalars, StepSpec
from swarm.scheduling.sketches import WIDTH, Sketch
from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.step.diloco import LocalPipelines
from swarm.scheduling.training.step.routing import ReplicaRouter
from swarm.scheduling.training.step.scalars import total_scalars
from swarm.wire import swarm_pb2 as pb

IN_FLIGHT_PER_REPLICA = 4
_WORTH_MOVING = 1.2  # A microbatch moves only if its owner would finish it this much later than another.


class StageOutcome(NamedTuple):
    """What a worker reported of one microbatch at one stage."""

    member: Member
    report: pb.Accumulated
    route: list[Member]
    is_traced: bool


class _Microbatch:
    __slots__ = ("accumulated", "asked", "index", "loss", "outcomes", "owners", "route", "traced")

    def __init__(self, index: int, stages: int) -> None:
        self.index = index
        self.route = 0
        self.loss = 0.0
        self.owners: list[Member | None] = [None] * stages
        self.accumulated = [False] * stages
        self.asked = False  # Its owner was asked to release it, under this route.
        self.traced: dict[int, list[Member]] = {}  # These routes had a volunteer in them.
        self.outcomes: dict[int, StageOutcome] = {}


class MicrobatchTracker:
    """Routes one batch's microbatches, and knows where each is accumulated."""

    def __init__(self, cluster: ClusterState, work: StepSpec, pipelines: LocalPipelines | None = None) -> None:
        self._cluster = cluster
        self.work = work
        self.pipelines = pipelines
        self.pipeline_of = pipelines.share_out(work.microbatches) if pipelines else []
        self.started_at = cluster.now
        self._first_route = cluster.serial()
        self._stages = len(cluster.replicas)
        self._microbatches = [_Microbatch(index, self._stages) for index in range(work.microbatches)]
        self._waiting = deque(self._microbatches)
        self._in_flight: dict[int, _Microbatch] = {}
        self._owned: dict[Member, dict[int, None]] = {}
        self._routers = [ReplicaRouter(cluster) for _ in cluster.replicas]
        self._window = 0
        # A message costs the coordinator more than a report does, and a deep pipeline has microbatches to spare.
        is_large = len(cluster.members) >= cluster.config.bundle_reports_from
        self._report_bundle = max(1, self._stages - 1) if is_large else 1
        self._completed: list[int] = []
        self._check_routes: set[int] = set()  # These routes accumulate nothing.
        for member in cluster.members.values():
            self.enlist(member)

    @property
    def is_complete(self) -> bool:
        return not self._waiting and not self._in_flight

    @property
    def is_ending(self) -> bool:
        """Whether all is sent, and the replicas are at about their last passes."""
        return not self._waiting and 2 * len(self._in_flight) <= self._window

    def owed(self) -> Counter[tuple[Member | None, int]]:
        """How many microbatches each worker's accumulators will have, by group."""
        groups = [self._cluster.groups([stage]) for stage in range(self._stages)]
        owners = (pair for batch in self._microbatches for pair in zip(batch.owners, groups, strict=True))
        return Counter((owner, group) for owner, own in owners for group in own)

    @property
    def mean_loss(self) -> float:
        return sum(batch.loss for batch in self._microbatches) / self.work.divisor if self.work.targets else math.nan

    @property
    def source_losses(self) -> dict[str, tuple[int, float]]:
        work = self.work
        targets: Counter[str] = Counter()
        divisors: Counter[str] = Counter()
        losses: dict[str, float] = defaultdict(float)
        for index, source in enumerate(work.each_source):
            targets[source] += work.each_targets[index]
            divisors[source] += work.each_divisor[index]
            losses[source] += self._microbatches[index].loss
        return {source: (count, losses[source] / divisors[source]) for source, count in targets.items() if count}

    @property
    def scalars(self) -> Scalars:
        """The step's figures. A (microbatch, stage) counts by the report of its last accumulation alone."""
        reports = (batch.outcomes[stage].report for batch in self._microbatches for stage in sorted(batch.outcomes))
        return {**total_scalars(part for report in reports for part in report.scalars), **self.work.scalars}

    @property
    def log_probs(self) -> list[Sequence[float]]:
        return [batch.outcomes[self._stages - 1].report.log_probs for batch in self._microbatches]

    def has_wrong_scores(self, member: Member, report: pb.Accumulated) -> bool:
        """Whether a report that would count in a scoring pass lacks a log-probability for each target."""
        if not self.work.is_scoring or report.stage != self._stages - 1 or self._pending(member, report) is None:
            return False
        return len(report.log_probs) != self.work.each_targets[report.microbatch]

    def involves(self, member: Member) -> bool:
        return member in self._owned

    def enlist(self, member: Member) -> None:
        """Call when a worker gains a stage or starts to drain."""
        for stage in member.stages:
            if member not in self._routers[stage].queues:
                self._window += IN_FLIGHT_PER_REPLICA
            self._routers[stage].add(member)

    def evict(self, member: Member) -> None:
        """Its accumulators are gone, so all that it owned is to be done again, accumulated or not."""
        for stage in member.stages:
            self._routers[stage].remove(member)
            self._window -= IN_FLIGHT_PER_REPLICA
        for index in self._owned.pop(member, ()):
            batch = self._microbatches[index]
            # A finished forward-only pass stands, unless a volunteer had a part in it that may be unchecked.
            is_final = self.work.is_forward_only and all(batch.accumulated) and not batch.traced
            if member in batch.owners and not is_final:
                is_waiting = index not in self._in_flight and not all(batch.accumulated)
                for stage, owner in enumerate(batch.owners):
                    if owner is member:
                        batch.owners[stage] = None
                        batch.accumulated[stage] = False
                if not is_waiting:
                    self._requeue(batch)

    def resend(self, affected: Callable[[list[Member | None]], bool] = lambda _: True) -> None:
        """Send again the microbatches in flight whose owners pass the test."""
        for batch in [batch for batch in reversed(self._in_flight.values()) if affected(batch.owners)]:
            self._requeue(batch)

    def _requeue(self, batch: _Microbatch) -> None:
        self._in_flight.pop(batch.index, None)
        self._waiting.appendleft(batch)

    def dispatch(self) -> None:
        while self._waiting and len(self._in_flight) < self._window and self._can_route():
            self._send(self._waiting.popleft())

    def _can_route(self) -> bool:
        """A worker that keeps failing is left in peace to hand over its stage."""
        return all(router.queues and not router.soonest.member.history.is_failing for router in self._routers)

    def _send(self, batch: _Microbatch) -> None:
        cluster = self._cluster
        owners = []
        route = self.pipelines and self.pipelines.routes[self.pipeline_of[batch.index]]
        for stage, router in enumerate(self._routers):
            if (owner := batch.owners[stage]) is None:
                queue = router.queues[route[stage]] if route else router.soonest
                if not queue.microbatches:
                    queue.since = cluster.now
                queue.microbatches[batch.index] = None
                router.refresh(queue)
                owner = batch.owners[stage] = queue.member
                self._owned.setdefault(owner, {})[batch.index] = None
            owners.append(owner)
        batch.route = cluster.serial()
        batch.asked = False
        self._in_flight[batch.index] = batch
        forward = self._forward(batch.index, batch.route, owners)
        if not self.work.is_forward_only:
            forward.first_backward = batch.accumulated.index(False)
        if not any(owner.is_volunteer for owner in owners):
            forward.report_bundle = self._report_bundle
        elif not self.work.is_eval:
            forward.is_traced = cluster.config.check_rate > 0 and not self.pipelines
            batch.traced[batch.route] = owners
        cluster.send(owners[0], forward)

    def _forward(self, index: int, route: int, owners: list[Member]) -> pb.Forward:
        state = self._cluster.state
        return pb.Forward(
            tokens=self.work.tokens[index] if self.work.tokens else None,
            commit=state.commit,
            step=state.progress.step + 1,
            microbatch=index,
            route=route,
            hops=[owner.hop for owner in owners],
            loss_weight=state.progress.loss_scale / max(1, self.work.divisor),
            first_backward=self._stages if self.work.is_forward_only else 0,
            is_scoring=self.work.is_scoring,
            without_adapter=self.work.without_adapter,
        )

    # For the checks.

    def send_check(self, index: int, owners: list[Member]) -> int:
        """Send a microbatch down a route that accumulates nothing, and return the route's number."""
        forward = self._forward(index, self._cluster.serial(), owners)
        forward.is_traced = forward.is_check = True
        self._check_routes.add(forward.route)
        self._cluster.send(owners[0], forward)
        return forward.route

    def take_completed(self) -> list[int]:
        """Microbatches with a volunteer in their past that have been accumulated at every stage since the last call."""
        completed = self._completed
        self._completed = []
        return [index for index in completed if all(self._microbatches[index].accumulated)]

    def outcomes(self, index: int) -> list[StageOutcome]:
        return [self._microbatches[index].outcomes[stage] for stage in range(self._stages)]

    def gradients(self) -> dict[tuple[Member, int], list[Sketch]]:
        """What each worker says that it accumulated in each group."""
        accumulated = defaultdict(list)
        for batch in self._microbatches:
            for stage, outcome in batch.outcomes.items():
                if outcome.is_traced:
                    weights = outcome.report.trace.weights
                    for n, group in enumerate(self._cluster.groups([stage])):
                        accumulated[outcome.member, group].append(weights[n * WIDTH : (n + 1) * WIDTH])
        return accumulated  # type: ignore[return-value]

    def _pending(self, member: Member, report: pb.Accumulated | pb.Released) -> _Microbatch | None:
        """The microbatch that a report is about, if the reporter still owes it."""
        index = report.microbatch
        stage = report.stage
        if report.route < self._first_route or index >= len(self._microbatches) or stage >= self._stages:
            return None
        if report.route in self._check_routes:
            return None
        batch = self._microbatches[index]
        if member.is_volunteer and not self.work.is_eval and member not in batch.traced.get(report.route, ()):
            return None
        return batch if batch.owners[stage] is member and not batch.accumulated[stage] else None

    def _dequeue(self, batch: _Microbatch, stage: int) -> None:
        if (owner := batch.owners[stage]) is not None:
            queue = self._routers[stage].queues[owner]
            if next(iter(queue.microbatches)) == batch.index:
                queue.since = self._cluster.now
            del queue.microbatches[batch.index]
            self._routers[stage].retime(queue)

    def accumulated(self, member: Member, report: pb.Accumulated) -> None:
        if (batch := self._pending(member, report)) is None:
            return
        stage = report.stage
        if report.seconds > 0:
            self._cluster.observe(member, stage, report.seconds)
        if stage == self._stages - 1:
            batch.loss = report.loss
        for done in range(self._stages) if self.work.is_eval else (stage,):  # An evaluation ends at the last stage.
            self._dequeue(batch, done)
            batch.accumulated[done] = True
        route = batch.traced.get(report.route)
        batch.outcomes[stage] = StageOutcome(member, report, route or [], route is not None)
        if all(batch.accumulated):
            if batch.traced:
                self._completed.append(batch.index)
            if self._in_flight.pop(batch.index, None) is None:
                self._waiting.remove(batch)
        if not self._waiting and not self.pipelines:
            self._relieve_straggler(stage)

    def released(self, member: Member, report: pb.Released) -> bool:
        """Return whether the release counts."""
        if (batch := self._pending(member, report)) is None or batch.route != report.route:
            return False
        self._dequeue(batch, report.stage)
        batch.owners[report.stage] = None
        if batch.index in self._in_flight:
            self._requeue(batch)
        return True

    def _relieve_straggler(self, stage: int) -> None:
        """Ask the replica that will finish last for the work that another would finish clearly sooner."""
        fast = self._routers[stage].soonest
        slow = self._routers[stage].latest
        taken = len(fast.microbatches)
        kept = len(slow.microbatches)
        # The earlier stages would run forward again. Queues also differ by reports that are only late, as for deferred
        # weight passes, and moving work for those would void the early all-reduce for nothing.
        detour = stage / 3 + stage + self._report_bundle - 1
        done = min(self._cluster.now - slow.since, slow.seconds)  # It has spent this on its current one.
        for index in reversed(slow.microbatches):
            if kept < 2 or kept * slow.seconds - done <= _WORTH_MOVING * (taken + 1 + detour) * fast.seconds:
                break
            batch = self._microbatches[index]
            if not batch.asked:
                batch.asked = True
                self._cluster.send(slow.member, pb.Release(microbatch=index, stage=stage, route=batch.route))
            taken = taken + 1
            kept = kept - 1
