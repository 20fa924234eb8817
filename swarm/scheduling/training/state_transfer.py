"""Bringing a worker up to date while training goes on: a snapshot from several donors, then each later update."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.step.streaming import fragment_plan
from swarm.scheduling.training.verification.blame import FaultAttribution
from swarm.scheduling.training.verification.transfer_checks import TransferCheck
from swarm.wire import swarm_pb2 as pb
from swarm.wire.sizes import FP32_BYTES, gradient_bytes

_DONORS_PER_GROUP = 4
_TRANSFERS_PER_DONOR = 2  # Each transfer costs a donor a copy of its share of the state.
# Donors keep a log of the updates that the joiner has yet to take. When it is full, training pauses.
_LOG_BYTES = 256 << 20
_MIN_LOG = 3
MAX_LOG = 200


@dataclass(eq=False)
class StateTransfer:
    """The copying of one stage to one worker, the joiner."""

    id: int
    joiner: Member
    stage: int
    donors: list[Member]  # These include the witnesses, which send only sketches.
    first_donors: dict[int, Member]  # by group
    log_room: int  # The donors' logs can take this many more updates.
    started_at: float
    reached_commit: int = 0
    paused_at: float | None = None
    check: TransferCheck | None = None


class StateTransfers:
    """The state transfers in progress. A worker is the joiner of one at most."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._by_joiner: dict[Member, StateTransfer] = {}
        self._transfers_from: Counter[Member] = Counter()

    def __iter__(self) -> Iterator[StateTransfer]:
        return iter(list(self._by_joiner.values()))

    @property
    def is_log_full(self) -> bool:
        return any(transfer.log_room <= 0 for transfer in self._by_joiner.values())

    def involves(self, member: Member) -> bool:
        return member in self._by_joiner or member in self._transfers_from

    def start(self, joiner: Member, stage: int) -> bool:
        """Start to copy a stage to a worker. Returns False if the donors are all busy."""
        cluster = self._cluster
        missing_groups = set(cluster.groups([stage])) - set(cluster.groups(joiner.stages))
        donors: dict[int, list[Member]] = {}
        witnesses: dict[int, Member] = {}
        for group in sorted(missing_groups):
            donors[group] = self._choose_donors(group)
            if not donors[group]:
                return False
            if cluster.config.check_rate and any(donor.is_volunteer for donor in donors[group]):
                witnesses[group] = self._choose_witness(group, donors[group])

        update_bytes = gradient_bytes(sum(cluster.layout.group_sizes[group] for group in donors))
        if cluster.config.fragments:  # The log has only every replica's sparse updates.
            each_bytes = cluster.config.all_reduce_bytes * len(cluster.replicas[stage])
            update_bytes = math.ceil(update_bytes * each_bytes / FP32_BYTES)
        transfer = StateTransfer(
            id=cluster.serial(),
            joiner=joiner,
            stage=stage,
            donors=list(dict.fromkeys(itertools.chain(*donors.values(), witnesses.values()))),
            first_donors={group: members[0] for group, members in donors.items()},
            log_room=min(max(_LOG_BYTES // update_bytes, _MIN_LOG), MAX_LOG),
            started_at=cluster.now,
        )
        if witnesses:
            transfer.check = TransferCheck(joiner, donors, witnesses)
            transfer.check.expect(cluster.state.commit)
        self._by_joiner[joiner] = transfer
        self._transfers_from.update(transfer.donors)
        self._send_commands(transfer, donors, witnesses)
        return True

    def _choose_donors(self, group: int) -> list[Member]:
        """Prefer replicas that stay, then those whose state is most complete, and then the least busy."""
        cluster = self._cluster
        replicas = cluster.group_replicas(group)
        staying = [member for member in replicas if not member.history.is_draining]
        free = [member for member in staying or replicas if self._transfers_from[member] < _TRANSFERS_PER_DONOR]
        cluster.random.shuffle(free)
        free.sort(key=lambda member: (cluster.missed(member, group), self._transfers_from[member]))
        # After DiLoCo's local steps no two replicas have the same state. In sparse ones, a joiner gets only the anchor.
        if cluster.config.local_steps and not cluster.config.fragments:
            return free[:1]
        return free[:_DONORS_PER_GROUP]

    def _choose_witness(self, group: int, donors: Sequence[Member]) -> Member:
        """Donors check each other. One more replica settles a tie, and a trusted one settles everything."""
        others = [member for member in self._cluster.group_replicas(group) if member not in donors]
        return min(others, key=lambda member: member.is_volunteer, default=donors[0])

    def _send_commands(
        self, transfer: StateTransfer, donors: Mapping[int, Sequence[Member]], witnesses: Mapping[int, Member]
    ) -> None:
        cluster = self._cluster
        plan_of = functools.partial(fragment_plan, cluster) if cluster.config.fragments else cluster.plan
        plans = {group: plan_of(group, members) for group, members in donors.items()}
        seed = cluster.config.dice.randrange(1, 1 << 62) if transfer.check else 0  # A seed asks for sketches.
        receive = pb.ReceiveState(
            transfer=transfer.id,
            partition=cluster.layout.partition,
            plans=plans.values(),
            commit=cluster.state.commit,
            seed=seed,
        )
        cluster.send(transfer.joiner, receive)
        for donor in transfer.donors:
            own = [plan for group, plan in plans.items() if donor in donors[group] or donor is witnesses.get(group)]
            cluster.send(donor, pb.SendState(transfer=transfer.id, joiner=transfer.joiner.peer, plans=own, seed=seed))

    def note_sketches(self, member: Member, report: pb.StateSketches, blame: FaultAttribution) -> bool:
        """Pass sketches to their transfer's check. Returns whether replicas differ and none can be proved right."""
        for transfer in self:
            if transfer.id == report.transfer and transfer.check:
                transfer.check.note(member, report, blame)
                return transfer.check.is_split
        return False

    def loaded(self, member: Member, report: pb.Loaded) -> None:
        transfer = self._by_joiner.get(member)
        if transfer and transfer.id == report.transfer:
            transfer.reached_commit = max(transfer.reached_commit, report.commit)

    def is_caught_up(self, transfer: StateTransfer) -> bool:
        is_verified = transfer.check is None or transfer.check.verified_commit == transfer.reached_commit
        return transfer.reached_commit == self._cluster.state.commit and is_verified

    def end(self, transfer: StateTransfer) -> None:
        """End a transfer. The joiner drops whatever it has not been told to hold by now."""
        del self._by_joiner[transfer.joiner]
        self._transfers_from -= Counter(transfer.donors)
        for member in (transfer.joiner, *transfer.donors):
            if self._cluster.members.get(member.id) is member:
                self._cluster.send(member, pb.EndTransfer(transfer=transfer.id))

    def abort(self, affected: Callable[[StateTransfer], bool] = lambda _: True) -> None:
        for transfer in self:
            if affected(transfer):
                self.end(transfer)

    def lose(self, member: Member) -> None:
        """End the transfers that cannot finish without this worker."""
        for transfer in self:
            is_needed_donor = member in transfer.donors and not self.is_caught_up(transfer)
            if transfer.joiner is member or is_needed_donor:
                self.end(transfer)

    def committed(self) -> None:
        for transfer in self:
            transfer.log_room -= 1
            if transfer.check:
                transfer.check.expect(self._cluster.state.commit)

    def holding_up(self, limit: float) -> str | None:
        """Return what a commit must wait for, if anything. A joiner that delays it beyond `limit` s is turned away."""
        awaited = None
        now = self._cluster.now
        for transfer in self:
            if transfer.log_room > 0:
                continue
            if transfer.paused_at is None:
                transfer.paused_at = now
            if now - transfer.paused_at <= limit:
                awaited = f"worker {transfer.joiner.id} to catch up"
            else:
                self.end(transfer)
                self._cluster.back_off(transfer.joiner, "its link is too slow to catch up with the run")
        return awaited
