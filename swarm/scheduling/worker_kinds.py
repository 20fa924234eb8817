"""How many workers of each kind a fleet has, given the nodes that they must fit on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from swarm.settings.parallel import WorkerKind


class NodeOffer(NamedTuple):
    """A node that workers may use, or one that the autoscaler may add."""

    devices: int  # These are its GPUs or, on CPUs, the processes that its cores suffice for.
    id: str = ""  # It is empty until the node runs.
    node_type: str = ""
    gpu: str = ""  # This is the type of its GPUs, if that is known.
    host_memory: int = 0

    def holds(self, kind: WorkerKind) -> bool:
        return kind.devices <= self.devices and kind.node_type in (None, self.node_type)


class ClusterOffer(NamedTuple):
    """What a cluster has for a run's workers."""

    nodes: list[NodeOffer]
    has_gpus: bool
    precision: str  # All of its devices can compute in this.
    is_local: bool  # It is this machine alone.


class Slot(NamedTuple):
    """A worker that the fleet is to have."""

    kind: WorkerKind
    node: int | None  # This is the index of a node that has room for it, if any has.


class _FreeDevices:
    """The devices that are left on each node."""

    def __init__(self, nodes: Sequence[NodeOffer]) -> None:
        self._alike: dict[NodeOffer, list[int]] = defaultdict(list)
        for index, node in reversed(list(enumerate(nodes))):
            self._alike[NodeOffer(node.devices, "running" if node.id else "", node.node_type)].append(index)

    def has_room(self, kind: WorkerKind) -> bool:
        return any(free.holds(kind) for free in self._alike)

    def take(self, kind: WorkerKind) -> Slot:
        """Use a running node if possible, and the fullest one, which leaves the others to larger groups."""
        fitting = [free for free in self._alike if free.holds(kind)]
        if not fitting:
            return Slot(kind, None)
        free = min(fitting, key=lambda free: (not free.id, free.devices))
        index = self._alike[free].pop()
        if not self._alike[free]:
            del self._alike[free]
        self._alike[free._replace(devices=free.devices - kind.devices)].append(index)
        return Slot(kind, index)


def least_workers(kinds: Sequence[WorkerKind]) -> int:
    return sum(kind.workers or 1 for kind in kinds)


def deal_workers(kinds: Sequence[WorkerKind], nodes: Sequence[NodeOffer], count: int | None) -> list[Slot]:
    """Give each kind its own count of workers, or one. The kinds without a count then get the rest.

    They take turns until there are `count` workers, and one that has run out of room waits for the others to do so too.
    Without a `count` they fill the nodes, the largest kind first.
    """
    free = _FreeDevices(nodes)
    largest_first = sorted(kinds, key=lambda kind: -kind.devices)
    slots = [free.take(kind) for kind in largest_first for _ in range(kind.workers or 1)]
    uncounted = [kind for kind in largest_first if not kind.workers]
    if count is None:
        for kind in uncounted:
            while free.has_room(kind):
                slots.append(free.take(kind))
        return slots
    while uncounted and len(slots) < count:
        is_full = not any(map(free.has_room, uncounted))
        for kind in uncounted:
            if is_full or free.has_room(kind):
                slots.append(free.take(kind))
    return slots[:count]
