"""Workers coming and going, and gaining and losing stages. Nothing else adds, removes or reassigns a member."""

from collections.abc import Sequence

from swarm.errors import GROUP_FAILED
from swarm.scheduling import decisions as out
from swarm.scheduling.training.checkpointing import CheckpointScheduler
from swarm.scheduling.training.cluster_state import ClusterState, Member, Resident, WorkerHistory, version_of
from swarm.scheduling.training.copies import Copies
from swarm.scheduling.training.failure_detector import FailureDetector
from swarm.scheduling.training.recovery import Recovery, can_reach, shard_masks_at
from swarm.scheduling.training.state_transfer import StateTransfers
from swarm.scheduling.training.step.driver import StepDriver
from swarm.scheduling.training.step.optimizer_shards import from_bytes
from swarm.wire import swarm_pb2 as pb

_MAX_HISTORIES = 10_000


class Membership:
    """Changes the cluster's members, and tells each part of the scheduler what a change means for it."""

    def __init__(
        self,
        cluster: ClusterState,
        failures: FailureDetector,
        recovery: Recovery,
        transfers: StateTransfers,
        checkpoints: CheckpointScheduler,
        driver: StepDriver,
        copies: Copies,
    ) -> None:
        self._copies = copies
        self._cluster = cluster
        self._failures = failures
        self._recovery = recovery
        self._transfers = transfers
        self._checkpoints = checkpoints
        self._driver = driver
        self._histories: dict[str, WorkerHistory] = {}
        self.inherited: set[str] = set()  # These outlived the last coordinator.
        self.expected: set[str] = set()  # These of them have yet to say Hello.

    # Arrivals.

    def hello(self, hello: pb.Hello) -> bool:
        """Take in a new worker, or one that has given up its accumulators. Return whether it is welcome."""
        cluster = self._cluster
        worker = hello.machine.peer.id
        self.expected.discard(worker)
        if self._turn_away(hello):
            return False
        if earlier := cluster.members.get(worker):
            self._remove(earlier)
        member = cluster.members[worker] = Member(hello, self._history_of(worker))
        if hello.parts and not member.is_volunteer:
            is_whole = not (cluster.config.local_steps or hello.partition.shards)
            member.resident = Resident(version_of(hello.state) if is_whole else 0, frozenset(hello.parts))
        self._copies.joined(member)
        self._recovery.forget(worker)
        self._failures.joined(member)
        cluster.send(member, pb.Welcome(generation=cluster.generation))
        if hello.error:
            self._note_error(member)
        cluster.announce(member)
        if cluster.replicas:
            self._recovery.screen([member])
            self.admit(member)
        return True

    def _turn_away(self, hello: pb.Hello) -> bool:
        cluster = self._cluster
        worker = hello.machine.peer.id
        is_volunteer = hello.machine.is_volunteer
        if hello.generation > cluster.generation:
            # A volunteer's word ends no run. If there is a newer coordinator, the output tells of it too.
            leave = pb.Leave(reason="it has obeyed a newer coordinator", is_error=True)
            cluster.decisions.append(out.Send(worker, leave) if is_volunteer else out.Fenced())
            return True
        if is_volunteer and (why := cluster.config.bars_volunteers):
            cluster.notice(f"volunteer {worker} is turned away: {why}")
            cluster.decisions.append(out.Send(worker, pb.Leave(reason=f"it takes no volunteers: {why}", is_error=True)))
            return True
        return False

    def _history_of(self, worker: str) -> WorkerHistory:
        """The histories of those who have been away longest are dropped first."""
        history = self._histories[worker] = self._histories.pop(worker, WorkerHistory())
        if len(self._histories) > _MAX_HISTORIES:
            del self._histories[next(iter(self._histories))]
        return history

    def _note_error(self, member: Member) -> None:
        hello = member.hello
        self._cluster.notice(f"worker {member.id}: {hello.error}")
        if hello.damaged_shard:
            self._cluster.decisions.append(out.Damaged(hello.damaged_shard))
            return
        member.history.note_error()
        self._failures.member_failed(member, hello.error)

    def admit(self, member: Member) -> None:
        """Take a worker back with the weights that it has, if they are the run's."""
        cluster = self._cluster
        hello = member.hello
        has_weights = can_reach(hello, cluster.state) and hello.partition == cluster.layout.partition
        is_needed = any(stage < len(cluster.replicas) and cluster.lacks(stage) for stage in hello.stages)
        if has_weights and (is_needed or cluster.is_available(member)):
            cluster.send(member, cluster.state)  # It applies the commit only if it is behind, and answers either way.
            member.shard_masks = from_bytes(shard_masks_at(hello, cluster.state))
            self.hold(member, hello.stages)
        elif not self._recovery.may_use(member):
            member.resident = None
            cluster.send(member, pb.Hold())

    # Stages.

    def hold(self, member: Member, stages: Sequence[int], reason: str = "") -> None:
        """Set a worker's stages. Within a step it may gain stages or give up all; between steps, anything."""
        if not stages:
            self._take_stages(member)
        elif not member.stages:
            self._renew_accumulator(member)
        self._cluster.set_stages(member, stages)
        member.resident = None
        self._send_hold(member)
        self._cluster.announce(member, reason=reason)
        if stages:
            self._driver.add_replica(member)

    def empty_accumulators(self) -> None:
        for member in self._cluster.members.values():
            if member.stages:
                self._renew_accumulator(member)
                self._send_hold(member)

    def drop_all_stages(self, announce: bool) -> None:
        cluster = self._cluster
        for member in cluster.members.values():
            had_stages = bool(member.stages)
            if held := member.stages or (member.loading if self._recovery.commit == cluster.state.commit else ()):
                version = version_of(cluster.state) if cluster.are_replicas_whole else 0
                member.resident = Resident(version, cluster.layout.part_names(held))
            cluster.set_stages(member, ())
            if had_stages and announce:
                cluster.announce(member)
        cluster.drop_weights()

    def _renew_accumulator(self, member: Member) -> None:
        member.hop = pb.StageOwner(peer=member.peer, accumulator=self._cluster.serial())

    def _send_hold(self, member: Member) -> None:
        hold = pb.Hold(stages=member.stages, accumulator=member.hop.accumulator, state=self._cluster.state)
        self._cluster.send(member, hold)

    def _take_stages(self, member: Member) -> None:
        if member.stages:
            self._driver.evict(member)
        self._cluster.set_stages(member, ())

    # Departures.

    def lose(self, member: Member, reason: str) -> None:
        """Evict a worker that may yet come back."""
        cluster = self._cluster
        self._recovery.note_absent(member)
        if any(len(cluster.replicas[stage]) == 2 for stage in member.stages):
            self._checkpoints.note_exposure()
        self._checkpoints.note_loss()
        self._remove(member)
        cluster.decisions.append(out.Disconnect(member.id))
        cluster.announce(member, "lost", reason)

    def died(self, worker: str, cause: str, is_failure: bool) -> None:
        cluster = self._cluster
        self.expected.discard(worker)
        if member := cluster.members.get(worker):
            self.lose(member, cause)
        elif cause.startswith(GROUP_FAILED) and worker in self._histories:
            cluster.notice(f"worker {worker} ended, as {cause}", worker=worker, cause=cause)
        self._recovery.forget(worker)
        if history := self._histories.pop(worker, None):
            counts = not history.is_draining
        else:
            cluster.notice(f"worker {worker} ended before it joined: {cause}")
            counts = not cluster.members
        if is_failure and counts:
            self._failures.failed(f"worker {worker} died: {cause}")

    def ban(self, member: Member, reason: str) -> None:
        cluster = self._cluster
        if cluster.members.get(member.id) is member:
            self._remove(member)
            cluster.announce(member, "lost", f"removed, as {reason}; it came with the invite {member.machine.invite}")
        cluster.decisions.append(out.Ban(member.id))

    def drain(self, member: Member) -> None:
        member.history.is_draining = True
        self._cluster.announce(member)
        self._transfers.abort(lambda transfer: transfer.joiner is member)
        self._driver.reroute(member)

    def release_drained(self) -> None:
        for member in list(self._cluster.members.values()):
            if member.history.is_draining and self._may_leave(member):
                self._dismiss(member)

    def _may_leave(self, member: Member) -> bool:
        """A draining worker goes once nothing is lost with it: its stages have other replicas, or are checkpointed."""
        cluster = self._cluster
        if self._checkpoints.involves(member) or self._transfers.involves(member):
            return False
        if not member.stages:
            return True
        if all(cluster.staying(stage) for stage in member.stages):
            return not self._driver.involves(member) and cluster.can_drop(member, member.stages)
        return self._checkpoints.is_current and not self._driver.is_reducing

    def _dismiss(self, member: Member) -> None:
        is_failing = member.history.is_failing
        reason = "it keeps failing" if is_failing else "drained"
        self._cluster.send(member, pb.Leave(reason=reason, is_error=member.is_volunteer and is_failing))
        self._remove(member)
        self._cluster.announce(member, "left", reason)
        if is_failing:
            self._cluster.decisions.append(out.Replace(member.id))

    def _remove(self, member: Member) -> None:
        del self._cluster.members[member.id]
        self._take_stages(member)
        self._transfers.lose(member)
        self._checkpoints.lose(member)
        self._copies.lose(member)
        self._failures.left(member)
