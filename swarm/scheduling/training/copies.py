"""Which worker has a copy of which part in its host's memory, and the transfers that make copies.

Copies serve three ends: `backups.py` refreshes them after commits, `recovery.py` gathers them where a restore needs
them, and `repartition.py` has them made where blocks are to move. A part is a block, the embedding or the head, so a
copy outlasts any change of the layout.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from swarm.scheduling.training.cluster_state import ClusterState, Member, version_of
from swarm.scheduling.training.step.optimizer_shards import to_bytes
from swarm.wire import swarm_pb2 as pb
from swarm.wire.sizes import FP32_BYTES

_LEAST_PATIENCE_SECONDS = 10.0
_SLOWEST_BYTE_SECONDS = 1 / 20e6  # A transfer counts as lost if it is slower than this, and than a third of its link.
_FIRST_REST_SECONDS = 60.0
_MOST_REST_SECONDS = 3600.0

Parts = frozenset[str]


class Order(NamedTuple):
    """Some parts that go from one worker to another, or to its own host's memory."""

    sender: Member
    receiver: Member
    parts: Parts
    is_gradient: bool = False
    is_from_copy: bool = False
    buckets: int = 1  # Of the parts' group, the sender has the buckets in `mask` to send.
    mask: int = 1


@dataclass(eq=False)
class CopyTransfer:
    """The making of copies of one version."""

    id: int
    version: int
    members: set[Member]
    unfinished: dict[Member, set[str]]  # by receiver
    parts: dict[Member, set[str]]
    started_at: float
    deadline: float
    is_void: bool = False
    taking_seconds: dict[Member, float] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return not self.unfinished


class Copies:
    """Owns the inventory of copies, and the transfers in progress."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._kept: dict[Member, dict[int, set[str]]] = {}  # by keeper and version
        self._states: dict[int, pb.Update] = {}  # by version
        self._transfers: dict[int, CopyTransfer] = {}  # A void one stays until the next `keep`, as it may yet finish.
        self._involved: set[Member] = set()  # These may have something to free.
        self._stalls = 0
        self._rests: dict[str, tuple[float, float]] = {}  # A worker that failed keeps nothing until then, for so long.

    # The inventory.

    def joined(self, member: Member) -> None:
        """Take note of the copies in a Hello. A volunteer's word is not taken, as nothing could check it."""
        hello = member.hello
        if hello.copies:
            self._involved.add(member)
        if member.is_volunteer:
            return
        for copies in hello.copies:
            version = version_of(copies.state)
            if version in self._states or not self._cluster.replicas:  # Any other is from a history that was given up.
                self._states.setdefault(version, copies.state)
                self._kept.setdefault(member, {})[version] = set(copies.parts)
        if member.resident and member.resident.version and not self._cluster.replicas:
            self._states.setdefault(member.resident.version, hello.state)

    def lose(self, member: Member) -> None:
        self._kept.pop(member, None)
        self._involved.discard(member)
        self.void(member)

    def kept(self, member: Member, version: int) -> Collection[str]:
        return self._kept.get(member, {}).get(version, ())

    def step_of(self, version: int) -> int:
        return self._states[version].progress.step

    def state_of(self, version: int) -> pb.Update:
        """Return the state that copies of a version restore. That of the newest commit may not have been copied."""
        return self._states.setdefault(version, self._cluster.state)

    def promised(self, member: Member, version: int) -> set[str]:
        """Return the parts that a worker has copies of, or is about to."""
        coming = (each.parts.get(member, ()) for each in self.in_progress if each.version == version)
        return set(self.kept(member, version)).union(*coming)

    def available(self, member: Member, version: int) -> set[str]:
        """Return the parts that a worker could load or send, from its copies or from its device."""
        resident = member.resident
        return {*self.kept(member, version), *(resident.parts if resident and resident.version == version else ())}

    def newest(self, parts: Collection[str], without: Collection[Member] = ()) -> pb.Update | None:
        """Return the newest state of which the workers have all these parts between them, on their devices too."""
        for version in sorted(self._states, key=lambda version: (-self._states[version].progress.step, -version)):
            if self.covers(version, parts, without):
                return self._states[version]
        return None

    def covers(self, version: int, parts: Collection[str], without: Collection[Member] = ()) -> bool:
        cluster = self._cluster
        is_current = bool(cluster.replicas) and version == version_of(cluster.state) and cluster.are_replicas_whole
        missing = set(parts)
        for member in cluster.members.values():
            if member.has_copies and member not in without:
                missing -= self.available(member, version)
                if is_current:
                    missing -= cluster.layout.part_names(member.stages or member.loading)
        return not missing

    def newest_backup(self) -> int | None:
        """Return the newest version of which the fleet's workers have copies of every part."""
        for version in sorted(self._states, reverse=True):
            kept = (self.kept(member, version) for member in self._kept if not member.is_volunteer)
            if set[str]().union(*kept) >= self._cluster.layout.part_sizes.keys():
                return version
        return None

    def may_keep(self, member: Member) -> bool:
        rested = self._rests.get(member.id, (-math.inf, 0.0))[0] <= self._cluster.now
        return member.has_copies and rested and not member.history.is_draining

    def keep(self, versions: Iterable[int | None]) -> None:
        """Free all copies but those of these versions, and of the transfers in progress."""
        self._transfers = {transfer.id: transfer for transfer in self.in_progress}
        kept = {*filter(None, versions), *(transfer.version for transfer in self._transfers.values())}
        self._states = {version: state for version, state in self._states.items() if version in kept}
        command = pb.KeepCopies(versions=sorted(kept), transfers=self._transfers)
        for member in sorted(self._involved, key=lambda member: member.id):
            self._cluster.send(member, command)
        self._kept = {
            member: {version: own[version] for version in own.keys() & kept}
            for member, own in self._kept.items()
            if own.keys() & kept
        }
        self._involved = set(self._kept).union(*(transfer.members for transfer in self._transfers.values()))

    def discard(self) -> None:
        """Give up every copy and transfer."""
        self.void()
        self.keep([])

    # Transfers.

    @property
    def in_progress(self) -> list[CopyTransfer]:
        return [transfer for transfer in self._transfers.values() if not (transfer.is_void or transfer.is_done)]

    def bytes_of(self, order: Order) -> float:
        cluster = self._cluster
        rows = 1 if order.is_gradient else cluster.config.state_rows
        parameters = sum(cluster.layout.part_sizes[part] for part in order.parts)
        return FP32_BYTES * rows * parameters * order.mask.bit_count() / order.buckets

    def link_seconds(self, orders: Iterable[Order]) -> dict[Member, float]:
        """Return how long each worker's link is busy with these orders, in its busier direction."""
        sent: dict[Member, float] = defaultdict(float)
        received: dict[Member, float] = defaultdict(float)
        for order in orders:
            if order.sender is not order.receiver:
                sent[order.sender] += self.bytes_of(order)
                received[order.receiver] += self.bytes_of(order)
        return {each: max(sent[each], received[each]) * each.machine.byte_seconds for each in [*sent, *received]}

    def start(self, state: pb.Update, base: int, orders: Sequence[Order]) -> CopyTransfer:
        """Begin to make copies of a state. Gradients are replayed on the version `base`."""
        cluster = self._cluster
        version = version_of(state)
        by_sender: dict[Member, list[Order]] = defaultdict(list)
        by_receiver: dict[Member, list[Order]] = defaultdict(list)
        for order in orders:
            by_sender[order.sender].append(order)
            by_receiver[order.receiver].append(order)
        parts = {receiver: {part for order in own for part in order.parts} for receiver, own in by_receiver.items()}
        most_bytes = max(
            (sum(map(self.bytes_of, own)) for own in (*by_sender.values(), *by_receiver.values())), default=0
        )
        slowest = max(most_bytes * _SLOWEST_BYTE_SECONDS, 3 * max(self.link_seconds(orders).values(), default=0))
        begins_at = max((transfer.deadline for transfer in self.in_progress), default=cluster.now)
        deadline = begins_at + (_LEAST_PATIENCE_SECONDS + slowest) * 2 ** min(self._stalls, 6)
        members = {*by_sender, *by_receiver}
        transfer = CopyTransfer(cluster.serial(), version, members, dict(parts), parts, cluster.now, deadline)
        self._transfers[transfer.id] = transfer
        self._states.setdefault(version, state)
        self._involved |= transfer.members
        for receiver, own in by_receiver.items():
            cluster.send(receiver, self._receive_command(transfer.id, state, base, receiver, own))
        for sender, own in by_sender.items():
            send = pb.SendCopies(transfer=transfer.id, version=version, orders=map(_as_message, own))
            send.piece_size = cluster.config.bucket_size
            send.window = cluster.config.copy_window
            cluster.send(sender, send)
        return transfer

    def _receive_command(
        self, transfer: int, state: pb.Update, base: int, receiver: Member, orders: Sequence[Order]
    ) -> pb.ReceiveCopies:
        parts = {part for order in orders for part in order.parts}
        gradient_parts = {part for order in orders if order.is_gradient for part in order.parts}
        return pb.ReceiveCopies(
            transfer=transfer,
            state=state,
            parts=sorted(parts - gradient_parts),
            gradient_parts=sorted(gradient_parts),
            base=base,
            senders=sorted({order.sender.id for order in orders}),
            is_on_disk=not self._has_room(receiver, parts.union(*self._kept.get(receiver, {}).values())),
        )

    def _has_room(self, member: Member, parts: Collection[str]) -> bool:
        """Whether a host's memory holds two versions of these parts, beside what the worker's stages need of it."""
        layout = self._cluster.layout
        machine = member.machine
        size = 2 * FP32_BYTES * self._cluster.config.state_rows * sum(layout.part_sizes.get(part, 0) for part in parts)
        stages = member.stages or [max(layout.stages, key=lambda stage: layout.memory([stage]))]
        size += int(layout.host_memory(stages))
        if machine.host_memory:
            return size <= member.parallel.devices * machine.host_memory
        return size + layout.memory(stages, member.parallel) <= machine.memory

    def gather(self, state: pb.Update, needs: Mapping[Member, Parts]) -> CopyTransfer:
        """Copy to each worker the parts of a version that it needs and lacks. Others must have them."""
        version = version_of(state)
        sources = {each: self.available(each, version) for each in self._cluster.members.values() if each.has_copies}
        sent = Counter[Member]()
        chosen: dict[tuple[Member, Member, bool], set[str]] = defaultdict(set)
        for receiver, parts in needs.items():
            for part in sorted(parts - sources[receiver]):
                able = (member for member, own in sources.items() if part in own)
                sender = min(able, key=lambda member: (member.is_volunteer, sent[member]))
                sent[sender] += self._cluster.layout.part_sizes[part]
                chosen[sender, receiver, part in self.kept(sender, version)].add(part)
        orders = [
            Order(sender, receiver, frozenset(parts), is_from_copy=is_from_copy)
            for (sender, receiver, is_from_copy), parts in chosen.items()
        ]
        return self.start(state, 0, orders)

    def report(self, member: Member, report: pb.Copied | pb.CopiesTaken) -> None:
        transfer = self._transfers.get(report.transfer)
        if isinstance(report, pb.CopiesTaken):
            if transfer and member in transfer.members:
                transfer.taking_seconds[member] = min(report.seconds, self._cluster.now - transfer.started_at)
        elif report.error and member in self._involved:
            self._failed(member, report.error)
        elif transfer and (parts := transfer.unfinished.pop(member, None)):
            self._kept.setdefault(member, {}).setdefault(transfer.version, set()).update(parts)
            if transfer.is_done:
                self._stalls = 0

    def _failed(self, member: Member, error: str) -> None:
        seconds = min(2 * self._rests.get(member.id, (0.0, _FIRST_REST_SECONDS / 2))[1], _MOST_REST_SECONDS)
        self._rests[member.id] = self._cluster.now + seconds, seconds
        self._cluster.notice(f"worker {member.id} keeps no backups for {seconds:.0f} s: {error}")
        self._kept.pop(member, None)
        self.void(member)

    def void(self, *members: Member) -> None:
        """Stop waiting for the transfers if one involves all of these workers. Later ones build on earlier ones."""
        transfers = self.in_progress
        if any(transfer.members.issuperset(members) for transfer in transfers):
            for transfer in transfers:
                transfer.is_void = True

    def tick(self) -> None:
        if any(transfer.deadline < self._cluster.now for transfer in self.in_progress):
            self._stalls += 1
            self.void()


def _as_message(order: Order) -> pb.SendCopies.Order:
    return pb.SendCopies.Order(
        receiver=order.receiver.peer,
        parts=sorted(order.parts),
        is_gradient=order.is_gradient,
        is_from_copy=order.is_from_copy,
        buckets=order.buckets,
        mask=to_bytes({0: order.mask})[0],
    )
