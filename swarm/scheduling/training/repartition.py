"""Moving blocks between stages, and changing the number of stages, while training goes on.

The workers that are to gain blocks first get copies of them, which follow the commits as backups do. Training then
pauses only until the newest update has reached those copies, and each worker rebuilds its stage from its own memory.
Until then nothing has changed, so any failure simply ends the move.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from swarm.scheduling.training.backups import BackupScheduler
from swarm.scheduling.training.cluster_state import ClusterState, Member, version_of
from swarm.scheduling.training.copies import Copies, CopyTransfer, Parts
from swarm.scheduling.training.planning.links import WorkerLinks
from swarm.scheduling.training.planning.recut import Cut, Recutter
from swarm.scheduling.training.planning.replicas import WorkerSpec
from swarm.wire.sizes import FP32_BYTES

# A new cut must be this much faster. The way back would need as much again, so noise in the speeds moves nothing.
_LEAST_GAIN = 1.08
_SETTLE_SECONDS = 10.0  # A better cut must stay better for this long, and for this many looks.
_SETTLE_LOOKS = 3
_LONG_STEP_SECONDS = 60.0  # The speeds of a step this long need no second look.
_SECONDS_PER_WORKER = 0.05  # A look takes time, so those at a large swarm are further apart.
_FIRST_REST_SECONDS = 60.0  # After a move, the same workers rest for this long, and twice as long after the next.
_HORIZON_SECONDS = 900.0  # A move must repay its cost twice within this time, and before the run ends.
_REBUILD_SECONDS = 1.0
_REBUILD_BYTE_SECONDS = 1 / 2e9
_ASSUMED_BYTE_SECONDS = 1 / 1e9
_BRIEF_PAUSE = 0.1  # Training waits for the first copies if that takes less than this share of a step.


@dataclass
class Move:
    """A cut that the workers are about to take up."""

    cut: Cut
    placed: dict[Member, tuple[int, ...]]
    needs: dict[Member, Parts]  # Each worker must have copies of these.
    seconds_before: float
    pauses_at_once: bool
    members: set[Member]  # These were in the swarm when it was chosen.
    transfer: CopyTransfer | None = None  # It is the newest that has the copies.
    is_pausing: bool = False


class Repartitioner:
    """Decides on moves, and owns the one in progress."""

    def __init__(self, cluster: ClusterState, copies: Copies, backups: BackupScheduler) -> None:
        self._cluster = cluster
        self._copies = copies
        self._backups = backups
        self.move: Move | None = None
        self._looked_at = -math.inf
        self._better_since: float | None = None
        self._looks = 0
        self._rest_seconds = 0.0
        self._rest_until = 0.0
        self._rested: set[str] = set()  # These were the workers at the last move.

    @property
    def needs(self) -> Mapping[Member, Parts]:
        return self.move.needs if self.move else {}

    def cancel(self) -> None:
        self.move = None

    def consider(self, microbatches: int, step_seconds: float, links: Mapping[str, WorkerLinks]) -> None:
        """Look for a better cut. Call it after a commit, if no worker is joining or changing its stage."""
        cluster = self._cluster
        if cluster.layout.partition.in_backward:  # A new cut counts on replicas.
            return
        if self.move or cluster.now - self._looked_at < _SECONDS_PER_WORKER * len(cluster.members):
            return
        self._looked_at = cluster.now
        move = self._best_move(microbatches, step_seconds, links)
        if move is None:
            self._better_since = None
            return
        if self._better_since is None:
            self._better_since, self._looks = cluster.now, 0
        self._looks += 1
        has_settled = cluster.now - self._better_since >= _SETTLE_SECONDS and self._looks >= _SETTLE_LOOKS
        if not has_settled and step_seconds < _LONG_STEP_SECONDS:
            return
        self.move = move
        self._better_since = None
        is_same_fleet = self._rested == cluster.members.keys()
        self._rest_seconds = 2 * self._rest_seconds if is_same_fleet else _FIRST_REST_SECONDS
        self._rest_until = cluster.now + self._rest_seconds
        self._rested = set(cluster.members)

    def _best_move(self, microbatches: int, step_seconds: float, links: Mapping[str, WorkerLinks]) -> Move | None:
        cluster = self._cluster
        layout = cluster.layout
        if cluster.now < self._rest_until and self._rested == cluster.members.keys():
            return None
        members = [member for member in cluster.members.values() if member.stages or cluster.is_available(member)]
        if not all(self._copies.may_keep(member) and not member.loading for member in members):
            return None
        if any(member.stages and not member.history.is_measured for member in members):
            return None
        members.sort(key=lambda member: member.stages[:1] or (math.inf,))
        workers = [
            WorkerSpec.of(member.machine, cluster.pace(member))._replace(links=links.get(member.id, WorkerLinks()))
            for member in members
        ]
        held = [member.stages for member in members]
        recutter = Recutter(layout, workers, held, microbatches, cluster.config.all_reduce_bytes)
        cut = recutter.best(cluster.config.is_stage_count_fixed)
        if cut is None or cut.cost * _LEAST_GAIN > recutter.current.cost:
            return None

        placed = {member: stages for member, stages in zip(members, cut.held, strict=True) if stages}
        needs = {}
        for member, stages in placed.items():
            reused = layout.part_names(member.stages) if cluster.are_replicas_whole else frozenset()
            needs[member] = cut.layout.part_names(stages) - reused
        if not self._unchecked_parts().isdisjoint(frozenset[str]().union(*needs.values())):
            return None
        sending = max(
            self._state_bytes(needs[each]) * (each.machine.byte_seconds or _ASSUMED_BYTE_SECONDS) for each in needs
        )
        rebuilding = max(self._state_bytes(cut.layout.part_names(stages)) for stages in placed.values())
        cost = sending + _REBUILD_SECONDS + rebuilding * _REBUILD_BYTE_SECONDS
        # The estimates know nothing of the overheads, which the measured step has too.
        saved_seconds = min(1.0, step_seconds / recutter.current.seconds) * (recutter.current.cost - cut.cost)
        steps = min(_HORIZON_SECONDS / step_seconds, cluster.config.last_step - cluster.state.progress.step - 2)
        if saved_seconds * steps < 2 * cost:
            return None
        # Copies that follow the commits cost no pause, but put the move off by a step at least.
        is_pause_cheap = sending < max(_BRIEF_PAUSE * step_seconds, saved_seconds)
        pauses_at_once = is_pause_cheap or not self._backups.replays_updates
        return Move(cut, placed, needs, recutter.current.seconds, pauses_at_once, set(cluster.members.values()))

    def _unchecked_parts(self) -> Parts:
        """Return the parts of stages that several volunteers hold alone. A copy is not compared between them."""
        cluster = self._cluster
        if not cluster.config.check_rate:
            return frozenset()
        stages = [
            stage
            for stage, replicas in enumerate(cluster.replicas)
            if len(replicas) > 1 and all(member.is_volunteer for member in replicas.values())
        ]
        return cluster.layout.part_names(stages)

    def _state_bytes(self, parts: Parts) -> float:
        cluster = self._cluster
        return FP32_BYTES * cluster.config.state_rows * sum(cluster.layout.part_sizes[part] for part in parts)

    def committed(self, transfer: CopyTransfer | None) -> None:
        """Take note of a commit, and of the transfer that copies it."""
        move = self.move
        if move is None or self._cluster.state.progress.has_diverged:
            return
        if transfer is None and any(move.needs.values()):
            self.cancel()
            return
        has_caught_up = move.transfer is not None and len(self._copies.in_progress) <= 2
        move.is_pausing = move.pauses_at_once or has_caught_up
        move.transfer = transfer

    def ready_move(self) -> Move | None:
        """Return the move and forget it, if every worker has all that it needs. End it if it cannot go on."""
        cluster = self._cluster
        move = self.move
        if move is None:
            return None
        is_intact = all(
            cluster.members.get(member.id) is member and self._copies.may_keep(member) for member in move.placed
        )
        # A newcomer would have to wait for a cut that was not made for it.
        has_newcomer = move.transfer is None and not move.members.issuperset(cluster.members.values())
        if has_newcomer or not is_intact or (move.transfer and move.transfer.is_void):
            self.cancel()
            return None
        if not move.is_pausing or self._copies.in_progress:
            return None
        self.move = None
        version = version_of(cluster.state)
        return (
            move if all(parts <= set(self._copies.kept(each, version)) for each, parts in move.needs.items()) else None
        )
