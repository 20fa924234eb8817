"""Which workers a run's or a served model's fleet has, and whether the cluster can hold them."""

from collections import Counter
from collections.abc import Sequence

from swarm.errors import InputError
from swarm.fleet.resources import ClusterResources
from swarm.scheduling.worker_kinds import deal_workers, least_workers
from swarm.settings import WorkerSettings
from swarm.settings.parallel import WorkerKind


def usual_count(found: ClusterResources, settings: WorkerSettings, otherwise: int) -> int:
    """Return the workers that fill the running nodes' GPUs or, if there are none, `otherwise`."""
    kinds = settings.worker_kinds
    if found.gpus or all(kind.workers for kind in kinds):
        return len(deal_workers(kinds, [node for node in found.nodes if node.id], None))
    return max(otherwise, least_workers(kinds))


def fleet_slots(found: ClusterResources, settings: WorkerSettings, count: int) -> list[WorkerKind]:
    """Return the kind of each of so many workers. Raise `InputError` if one of them could never start."""
    kinds = [slot.kind for slot in deal_workers(settings.worker_kinds, found.nodes, count)]
    for kind in dict.fromkeys(kinds):
        if kind.devices > 1 or kind.node_type:
            _require_node(found, kind)
    return kinds


def _require_node(found: ClusterResources, kind: WorkerKind) -> None:
    """A cluster that names no node yet, as on KubeRay, may still get any."""
    if not found.nodes or any(node.holds(kind) for node in found.nodes):
        return
    nodes = [node for node in found.nodes if kind.node_type in (None, node.node_type)]
    if not nodes:
        types = sorted({node.node_type for node in found.nodes if node.node_type})
        known = f"those for workers are {', '.join(types)}" if types else "no node has the label ray.io/node-group"
        raise InputError(f"parallel: there is no node_type {kind.node_type}; {known}")
    unit = "GPU(s)" if found.has_gpus else "process(es)"
    most = max(node.devices for node in nodes)
    raise InputError(
        f"parallel: a worker with {kind.degrees} needs {kind.devices} devices on one node, and the largest "
        f"{kind.node_type + ' ' if kind.node_type else ''}node has room for {most} {unit}"
    )


def require_gpus(found: ClusterResources, slots: Sequence[WorkerKind]) -> None:
    """A private cluster cannot grow, and the ranks of a group do not share cards."""
    needed = sum(kind.devices for kind in slots)
    if needed > found.gpus:
        counts = Counter(kind.degrees for kind in slots)
        workers = " and ".join(f"{count} worker(s) with {degrees}" for degrees, count in counts.items())
        raise InputError(f"parallel: {workers} need {needed} GPUs, and this machine has {found.gpus}")
