"""Which worker holds which stage: at a restore, as workers arrive and leave, and when the load is uneven."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.planning.replicas import SAFE_REPLICAS, StageCapacity, WorkerSpec, place_workers
from swarm.scheduling.training.state_transfer import StateTransfers

# A move must leave its old stage ahead of where the new one was, by this share of the mover's own throughput.
# The move back would need the opposite, so workers cannot oscillate unless their speeds do.
_MARGIN = 0.25
_SETTLE_SECONDS = 5.0  # An imbalance must last this long before a worker moves.
_REST_SECONDS = 60.0  # A worker waits this long between two moves.
_HORIZON_SECONDS = 1800.0  # A move must repay its cost within this time.


def first_placement(cluster: ClusterState, members: Sequence[Member]) -> dict[Member, tuple[int, ...]] | None:
    """Return the stages that each worker loads at a restore, or None if these workers cannot cover every stage."""
    workers = [WorkerSpec.of(member.machine, cluster.pace(member)) for member in members]
    placed = place_workers(cluster.layout, workers)
    if placed is None:
        return None
    return {members[index]: stages for index, stages in placed.items()}


def placement_as_before(cluster: ClusterState, members: Sequence[Member]) -> dict[Member, tuple[int, ...]] | None:
    """Leave workers the stages that they still have on their devices, and find room for the others, if there is any."""
    layout = cluster.layout
    placed = {}
    for member in members:
        parts = member.resident.parts if member.resident else frozenset()
        placed[member] = tuple(stage for stage in layout.stages if layout.part_names([stage]) <= parts)
        if layout.partition.in_backward:  # A stage has one replica.
            taken = {stage for other, stages in placed.items() if other is not member for stage in stages}
            placed[member] = tuple(stage for stage in placed[member] if stage not in taken)
        if not layout.fits(placed[member], member.machine):
            placed[member] = ()
    if not any(placed.values()):
        return None
    replicas = Counter(stage for stages in placed.values() for stage in stages)
    for stage in layout.stages:
        if replicas[stage]:
            continue
        options = []
        for rank, (member, stages) in enumerate(placed.items()):
            is_spare = all(replicas[own] > 1 for own in stages)
            wanted = (stage,) if is_spare else tuple(sorted((*stages, stage)))
            if layout.fits(wanted, member.machine):
                options.append(((not is_spare, bool(stages), cluster.seconds(member, wanted), rank), member, wanted))
        if not options:
            return None
        _, member, wanted = min(options, key=lambda option: option[0])
        replicas.subtract(placed[member])
        replicas.update(wanted)
        placed[member] = wanted
    return {member: stages for member, stages in placed.items() if stages}


class _StageCapacity(StageCapacity):
    """The capacity that a running swarm's members give each stage, at their measured speeds."""

    def __init__(self, cluster: ClusterState, placed: Mapping[Member, tuple[int, ...]]) -> None:
        super().__init__(cluster.layout)
        self._cluster = cluster
        for member, stages in placed.items():
            if stages:
                self.add(member.node, stages, cluster.seconds(member, stages))

    def place(self, member: Member) -> int | None:
        """Count a spare worker towards the neediest stage that it has room for, and return that stage."""
        stage = self.neediest_stage(member.node, member.machine)
        if stage is not None:
            stages = self._cluster.layout.stages_for(stage, member.machine)
            self.add(member.node, stages, self._cluster.seconds(member, stages))
        return stage


def slowest_stage_seconds(cluster: ClusterState, placed: Mapping[Member, tuple[int, ...]]) -> float:
    """Return the slowest stage's time for a microbatch, with its replicas working side by side."""
    rates = _StageCapacity(cluster, placed).rates
    return 1 / min(rates[stage] for stage in cluster.layout.stages)


class StagePlacer:
    """Moves stages among the workers of a swarm in which every stage has a replica.

    A worker gains a stage by a state transfer, and gives up stages through `hold`. Only this class writes
    `WorkerHistory.moved_at`.
    """

    def __init__(
        self, cluster: ClusterState, transfers: StateTransfers, hold: Callable[[Member, Sequence[int], str], None]
    ) -> None:
        self._cluster = cluster
        self._transfers = transfers
        self._hold = hold
        self._uneven_since: float | None = None
        self._moving: dict[Member, int] = {}  # Each is moving to this stage, and may still hold the one that it leaves.
        self.move_seconds = 0.0  # The last transfer took this long.

    @property
    def is_settled(self) -> bool:
        """Whether no worker is changing its stage, or about to."""
        return self._uneven_since is None and not self._moving

    def review(self, between_steps: bool, disputed: Sequence[int] = ()) -> None:
        """Start whatever moves are due. `disputed` stages need one more replica, to settle which other one is wrong."""
        if self._cluster.layout.partition.in_backward:  # A joiner could not follow the commits without gradients.
            return
        self._forget_ended_moves()
        for stage in disputed:
            self._add_replica(stage)
        self._place_idle_workers()
        for stage in self._cluster.endangered():
            self._add_replica(stage)
        if between_steps:
            self._spread_stages()
        if self._cluster.layout.partition.is_interleaved:
            self._add_mirrors()
        if self._cluster.config.rebalance:
            self._rebalance(between_steps)

    def _forget_ended_moves(self) -> None:
        arriving = {(transfer.joiner, transfer.stage) for transfer in self._transfers}
        for member, stage in list(self._moving.items()):
            holds_both = stage in member.stages and len(member.stages) > 1
            if (member, stage) not in arriving and not holds_both:
                del self._moving[member]

    def _planned_capacity(self) -> _StageCapacity:
        """Return the capacity once the joiners have arrived, the movers have moved and the draining are gone."""
        members = self._cluster.members.values()
        planned = {member: member.stages for member in members if not member.history.is_draining}
        for transfer in self._transfers:
            planned[transfer.joiner] = (*transfer.joiner.stages, transfer.stage)
        for member, stage in self._moving.items():
            planned[member] = (stage,)
        for member, stages in planned.items():
            if len(stages) == 1:
                planned[member] = self._cluster.layout.stages_for(stages[0], member.machine)
        return _StageCapacity(self._cluster, planned)

    def _fits(self, member: Member, *stages: int) -> bool:
        return self._cluster.layout.fits(stages, member.machine)

    def _free_workers(self) -> list[Member]:
        """Return the available workers that are not loading, and have no part in a transfer."""
        available = filter(self._cluster.is_available, self._cluster.members.values())
        return [member for member in available if not member.loading and not self._transfers.involves(member)]

    def _is_spare(self, member: Member) -> bool:
        """Whether nothing is lost if this worker gives up all of its stages."""
        is_replicated = all(len(self._cluster.staying(stage)) > 1 for stage in member.stages)
        return is_replicated and self._cluster.can_drop(member, member.stages)

    def _place_idle_workers(self) -> None:
        idle = [member for member in self._free_workers() if not member.stages]
        if not idle:
            return
        capacity = self._planned_capacity()
        for member in sorted(idle, key=self._cluster.pace):
            stage = capacity.place(member)
            if stage is not None:
                self._transfers.start(member, stage)  # If the donors are busy, a later review tries again.

    def _add_mirrors(self) -> None:
        """In an interleaved layout, a worker fetches one stage of its pair, and then the other."""
        for member in self._free_workers():
            if len(member.stages) != 1:
                continue
            for stage in self._cluster.layout.stages_for(member.stages[0], member.machine):
                if stage not in member.stages:
                    self._transfers.start(member, stage)

    def _add_replica(self, stage: int) -> None:
        """Copy a stage to a worker with room for one more, or else to one whose own stages can do without it."""
        if any(transfer.stage == stage for transfer in self._transfers):
            return
        candidates = [member for member in self._free_workers() if stage not in member.stages]
        candidates.sort(key=lambda member: len(member.stages))
        for member in candidates:
            if self._fits(member, *member.stages, stage):
                self._transfers.start(member, stage)
                return
        for member in candidates:
            if self._fits(member, stage) and self._is_spare(member):
                self._hold(member, (), f"takes over stage {stage}")
                self._transfers.start(member, stage)
                return

    def _spread_stages(self) -> None:
        """Relieve the workers that hold several stages after a move or a shortage of workers."""
        loaded = [member for member in self._free_workers() if len(member.stages) > 1]
        loaded.sort(key=lambda member: -len(member.stages))
        for member in loaded:
            self._drop_replicated_stages(member)
            if len(member.stages) > 2 and not any(self._transfers):
                self._copy_to_lighter_worker(member)

    def _drop_replicated_stages(self, member: Member) -> None:
        """Give up each stage that a worker with no more stages also holds, but keep one, or an interleaved pair.

        A mover keeps its new stage.
        """
        cluster = self._cluster
        target = self._moving.pop(member, None)

        def worth_keeping(stage: int) -> tuple[bool, bool, tuple[int, ...]]:
            meant = cluster.layout.held_with(stage)
            return stage == target, set(meant) <= set(member.stages), meant

        for stage in sorted(member.stages, key=worth_keeping):
            if len(member.stages) > 1 and cluster.layout.is_as_meant(member.stages):
                return
            others = [other for other in cluster.staying(stage) if other is not member]
            if not any(len(other.stages) <= len(member.stages) for other in others):
                continue
            if not cluster.can_drop(member, [stage]):  # The next commit gives its shards a backup.
                if target is not None:
                    self._moving[member] = target
                return
            if len(member.stages) > 1:
                reason = f"others hold stage {stage}" if target is None else f"moves to stage {target}, the slowest"
                self._hold(member, [kept for kept in member.stages if kept != stage], reason)

    def _copy_to_lighter_worker(self, member: Member) -> None:
        """Copy one of its stages to a worker that holds at least two fewer, next to that one's own if possible."""
        copies = []
        for other in self._free_workers():
            if not other.stages or len(other.stages) > len(member.stages) - 2:
                continue
            for stage in member.stages:
                if stage not in other.stages and self._fits(other, *other.stages, stage):
                    distance = min(abs(stage - own) for own in other.stages)
                    copies.append((distance, other, stage))
        if copies:
            _, other, stage = min(copies, key=lambda copy: copy[0])
            self._transfers.start(other, stage)

    def _rebalance(self, between_steps: bool) -> None:
        """Move workers to the slowest stage.

        A mover with room for both stages keeps working while it fetches the new one, and helps within the step. One
        with an interleaved pair gives that up first.
        """
        now = self._cluster.now
        move = self._best_move()
        if move is None:
            self._uneven_since = None
            return
        if self._uneven_since is None:
            self._uneven_since = now
        if now - self._uneven_since < _SETTLE_SECONDS:
            return
        while move:
            member, stage = move
            if len(member.stages) > 1 or not self._fits(member, *member.stages, stage):
                if not between_steps:
                    return
                self._hold(member, (), f"moves to stage {stage}, the slowest")
            if not self._transfers.start(member, stage):
                return
            self._moving[member] = stage
            member.history.moved_at = now
            move = self._best_move()

    def _best_move(self) -> tuple[Member, int] | None:
        """Return the worker whose move to the slowest stage gains most, and that stage, if any move is worth it."""
        cluster = self._cluster
        capacity = self._planned_capacity()
        slowest = min(cluster.layout.stages, key=lambda stage: capacity.rates[stage])
        best = None
        best_gain = 0.0
        for member in self._free_workers():
            is_dedicated = len(member.stages) == 1 or cluster.layout.is_as_meant(member.stages)
            if not is_dedicated or cluster.now - member.history.moved_at < _REST_SECONDS:
                continue
            source = member.stages[0]
            rate_here = 1 / cluster.seconds(member)
            rate_there = 1 / cluster.seconds(member, cluster.layout.stages_for(slowest, member.machine))
            gain = min(capacity.rates[source] - rate_here - capacity.rates[slowest], rate_there)
            is_better = gain > max(best_gain, _MARGIN * rate_there)
            repays = gain * _HORIZON_SECONDS > rate_here * self.move_seconds
            if is_better and repays and self._may_move(member, slowest, capacity):
                best = (member, slowest)
                best_gain = gain
        return best

    def _may_move(self, member: Member, target: int, capacity: StageCapacity) -> bool:
        """Whether a worker has room for the target, and the stage that it leaves stays at least as safe as that."""
        source = member.stages[0]
        must_stay = max(1, min(capacity.dedicated[target], SAFE_REPLICAS))
        if capacity.dedicated[source] <= must_stay or capacity.would_leave_on_one_node(member.node, source):
            return False
        return self._fits(member, target) and self._is_spare(member)
