"""How long a microbatch takes a worker, and which stage a worker becomes a replica of.

The planner predicts with these rules and the scheduler places with them, so a run starts as it was planned.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from swarm.scheduling.training.planning.cost_model import ModelCosts
from swarm.scheduling.training.planning.group_costs import group_pace
from swarm.scheduling.training.planning.hardware import PCIE, THROUGH_LEADER, rank_link
from swarm.scheduling.training.planning.layout import Layout, MemoryLimits
from swarm.scheduling.training.planning.links import Link, WorkerLinks, assumed_link
from swarm.settings.parallel import ONE_DEVICE, Parallel
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import parallel_of

SAFE_REPLICAS = 2  # A second replica spares a rollback, so it comes before speed.


def microbatch_seconds(
    layout: Layout, stages: Sequence[int], pace: float, byte_seconds: float, round_trip: float, is_relayed: bool
) -> float:
    """Return the time that a microbatch takes a worker with these stages. The other arguments are `WorkerSpec`'s."""
    computing = pace * sum([layout.seconds[stage] for stage in stages])
    if not byte_seconds:
        return computing
    return with_transfers(computing, layout.link_seconds(stages, byte_seconds), round_trip, is_relayed)


def with_transfers(computing: float, sending: float, round_trip: float, is_relayed: bool) -> float:
    """Return the time that a microbatch takes a worker, whose direct transfers overlap its computing."""
    if is_relayed and sending:  # An activation and a gradient each take a detour through the coordinator.
        return computing + round_trip + 2 * sending
    return max(computing, sending)


class WorkerSpec(NamedTuple):
    """A worker, as far as planning and placement need to know it."""

    memory: int
    host_memory: int = 0
    pace: float = 1.0  # This is its compute time divided by the cost model's.
    byte_seconds: float = 0.0  # A byte takes this long on its link, or 0 if the link is too fast to matter.
    round_trip: float = 0.0
    memory_speed: float = 1e10  # bytes a second
    is_relayed: bool = False
    node: str = ""  # Workers on one node are lost together.
    links: WorkerLinks = WorkerLinks()  # Only the planner's estimate uses these.
    is_volunteer: bool = False
    parallel: Parallel = ONE_DEVICE  # A group's memory and memory speed are those of one device.
    rank_link: float = PCIE  # bytes a second
    collective_share: float = 0.0  # A group waits for its other ranks during this share of its compute time.

    @classmethod
    def of(cls, machine: pb.Machine, pace: float) -> "WorkerSpec":
        """A machine that `swarm plan` only describes has no peer, and counts as directly reachable."""
        return cls(
            memory=machine.memory,
            host_memory=machine.host_memory,
            pace=pace,
            byte_seconds=machine.byte_seconds,
            round_trip=machine.round_trip,
            is_relayed=bool(machine.peer.id) and not machine.peer.address,
            node=machine.node or machine.peer.id,
            is_volunteer=machine.is_volunteer,
            parallel=parallel_of(machine),
            rank_link=rank_link(machine.device),
        )

    def as_group(self, model: ModelCosts) -> "WorkerSpec":
        """Turn a `pace` that is one device's into that of the whole worker."""
        if self.parallel.devices == 1:
            return self
        pace = group_pace(model, self.parallel, self.pace, self.links.ranks or self.rank_link)
        return self._replace(pace=pace.total, collective_share=pace.collectives / pace.total)

    def _usable(self, link: Link) -> Link:
        if self.parallel.devices == 1 or link.byte_seconds >= 1 / THROUGH_LEADER:
            return link
        transport = "shm" if link.transport == "nccl" else link.transport
        return Link(transport, 1 / THROUGH_LEADER, link.round_trip, "assumed")

    @property
    def network_link(self) -> Link:
        return self._usable(self.links.network or assumed_link(self.byte_seconds, self.round_trip, self.is_relayed))

    @property
    def node_link(self) -> Link:
        return self._usable(self.links.node) if self.links.node else self.network_link

    def seconds(self, layout: Layout, stages: Sequence[int]) -> float:
        return microbatch_seconds(layout, stages, self.pace, self.byte_seconds, self.round_trip, self.is_relayed)


class StageCapacity:
    """What each stage has: microbatches a second, dedicated replicas (which hold no extra stage), and their nodes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.rates = [0.0] * len(layout.stages)
        self.dedicated = [0] * len(layout.stages)
        self._nodes: list[Counter[str]] = [Counter() for _ in layout.stages]

    def add(self, node: str, stages: Sequence[int], seconds: float) -> None:
        """Count a worker that takes this long for a microbatch over all of its stages."""
        is_dedicated = len(stages) == 1 or self._layout.is_as_meant(stages)
        for stage in stages:
            self.rates[stage] += 1 / seconds
            if is_dedicated:
                self.dedicated[stage] += 1
                self._nodes[stage][node] += 1

    def would_leave_on_one_node(self, node: str, stage: int) -> bool:
        """Whether the stage's other replicas, of which there are several, all share a node that is not this one."""
        nodes = self._nodes[stage]
        return len(nodes) == 2 and nodes[node] == 1 and nodes.total() > 2

    def neediest_stage(self, node: str, limits: MemoryLimits) -> int | None:
        """Choose a stage for a spare worker, among those that it has room for.

        Stages with too few replicas come first, then those that would gain a second node, and then the slowest.
        """

        def priority(stage: int) -> tuple[int, bool, float]:
            nodes = self._nodes[stage]
            gains_second_node = len(nodes) == 1 and node not in nodes
            return min(self.dedicated[stage], SAFE_REPLICAS), not gains_second_node, self.rates[stage]

        fitting = [stage for stage in self._layout.stages if self._layout.fits([stage], limits)]
        return min(fitting, key=priority, default=None)


def place_workers(layout: Layout, workers: Sequence[WorkerSpec]) -> dict[int, tuple[int, ...]] | None:
    """Give every stage a replica, and then each spare worker to the neediest stage.

    Returns the stages by the index of their worker, or None if the workers cannot cover every stage. A worker that has
    room for no stage is left out.
    """
    node_sizes = Counter(worker.node for worker in workers)

    def by_node(index: int) -> tuple[int, str]:
        """Workers that share a node come together, so that they cover different stages."""
        node = workers[index].node
        return -node_sizes[node], node if node_sizes[node] > 1 else ""

    order = sorted(range(len(workers)), key=by_node)
    covering = layout.cover([workers[index] for index in order])
    if covering is None:
        return None
    placed = {order[position]: stages for position, stages in covering.items()}
    if layout.partition.in_backward:  # A second replica could not get the gradient.
        return placed
    capacity = StageCapacity(layout)
    for index, stages in placed.items():
        capacity.add(workers[index].node, stages, workers[index].seconds(layout, stages))

    # Workers that share a node have the least choice, so they go first.
    spares = [index for index in order if index not in placed]
    spares.sort(key=lambda index: (-node_sizes[workers[index].node], workers[index].pace))
    for index in spares:
        worker = workers[index]
        stage = capacity.neediest_stage(worker.node, worker)
        if stage is not None:
            stages = placed[index] = layout.stages_for(stage, worker)
            capacity.add(worker.node, stages, worker.seconds(layout, stages))
    return placed
