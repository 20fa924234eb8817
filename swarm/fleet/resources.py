"""What a Ray cluster has or can get, and so where workers go and on which kind of device."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from swarm.errors import InputError, SwarmError
from swarm.fleet.cluster import BOOTSTRAP, RayCluster
from swarm.fleet.node_selection import GPU_TYPE, NODE_ID, NODE_TYPE, WITHOUT_BF16, Labels, NodeSelector, avoiding_node
from swarm.scheduling.worker_kinds import NodeOffer
from swarm.settings import WorkerSettings
from swarm.storage.folder import Folder

Resources = dict[str, float]
_HEAD = "node:__internal_head__"
_RAY_UNITS = 10_000  # Ray counts a resource in this many parts.
_ASK_SECONDS = 10
_MAX_NEW_NODES = 4096  # No fleet has more workers.
_ACCELERATOR = "accelerator_type:"
_SHARED_FILESYSTEMS = "nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "fuse.", "virtiofs", "9p"


@dataclass(frozen=True)
class ClusterResources:
    """What a cluster offers to the fleet's workers."""

    gpus: int  # The GPUs that workers may use now.
    has_gpus: bool  # Workers run on GPUs, now or once the autoscaler adds some.
    old_gpus: tuple[str, ...]  # The types of GPU that lack bf16.
    shunned: str  # The head node's id, unless workers may run there.
    is_spread: bool  # There are, or may be, several nodes.
    has_unknown_gpus: bool  # No GPU is there yet, and nothing says which kind will come.
    nodes: tuple[NodeOffer, ...] = ()  # Those with room for a device, the running ones first.


def _gpu_types(resources: Resources) -> list[str]:
    return [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]


def assess(nodes: dict[str, Resources], types: Sequence[Resources], settings: WorkerSettings) -> ClusterResources:
    """`nodes` are alive, by id, and `types` are those that the autoscaler may add."""
    head = next((id for id, resources in nodes.items() if _HEAD in resources), "")
    is_headless = not any(nodes.get(head, {}).get(kind) for kind in ("CPU", "GPU"))
    is_spread = len(nodes) > 1 or bool(types)
    uses_head = not is_spread if settings.on_head == "auto" else settings.on_head
    usable = [resources for id, resources in nodes.items() if id != head or uses_head]
    candidates = [*usable, *types]
    if settings.device == "auto":
        has_gpus = any(resources.get("GPU") for resources in candidates)
    else:
        has_gpus = settings.device == "cuda"
    gpus = 0
    names: set[str] = set()
    if has_gpus:
        gpus = int(sum(resources.get("GPU", 0) for resources in usable))
        names = {name for resources in candidates for name in _gpu_types(resources)}
    return ClusterResources(
        gpus=gpus,
        has_gpus=has_gpus,
        old_gpus=tuple(name for name in WITHOUT_BF16 if name in names),
        shunned="" if uses_head else head,
        is_spread=is_spread or is_headless,
        has_unknown_gpus=has_gpus and not gpus and not names,
    )


def gpu_share(found: ClusterResources, settings: WorkerSettings, workers: int, is_private: bool) -> float:
    """Return the share of a GPU that each worker takes, or 0 on CPUs. A private cluster cannot get more GPUs."""
    if not found.has_gpus:
        return 0.0
    share = 1.0 if settings.gpus_per_worker == "auto" else settings.gpus_per_worker
    if is_private and workers > found.gpus * int(1 / share):
        if not found.gpus:
            raise InputError("device: cuda, but this machine has no GPU; see swarm doctor")
        if settings.gpus_per_worker != "auto":
            raise InputError(f"{workers} workers do not fit on {found.gpus} GPU(s) with gpus_per_worker: {share:g}")
        share = 1 / math.ceil(workers / found.gpus)
    return math.floor(share * _RAY_UNITS + 1e-6) / _RAY_UNITS  # Rounding up would leave a card's last worker no room.


def _node_types() -> dict[str, dict[str, Any]]:
    """Return the node types that the autoscaler may add, from the cluster file if `ray up` made this head."""
    path = Path.home() / BOOTSTRAP
    config = yaml.safe_load(path.read_bytes()) if path.exists() else {}
    return {name: kind for name, kind in config.get("available_node_types", {}).items() if kind.get("max_workers")}


def _declared_resources(kind: dict[str, Any]) -> Resources:
    """A node type may name its GPU in a resource, in a label or in both."""
    resources = dict(kind.get("resources") or {})
    if gpu := (kind.get("labels") or {}).get(GPU_TYPE):
        resources[_ACCELERATOR + gpu] = 1
    return resources


def _nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def node_labels() -> list[Labels]:
    return [node["Labels"] for node in ray.nodes() if node["Alive"]]


def failed_launches() -> dict[str, float]:
    """Return how many seconds ago the cloud last refused each node type, as it does when one is sold out."""
    client = ray._private.worker.global_worker.gcs_client
    status = GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=_ASK_SECONDS))
    failures = sorted(status.autoscaling_state.failed_instance_requests, key=lambda failure: failure.failed_ts)
    now = time.time()
    return {failure.ray_node_type_name: now - failure.failed_ts for failure in failures}


def discover_resources(
    cluster: RayCluster, settings: WorkerSettings, notify: Callable[[str], None], needs_gpu_type: bool = False
) -> ClusterResources:
    """With `needs_gpu_type`, a cluster that does not say which GPUs it can add is first made to add one."""
    if cluster.is_private:
        found = assess(_nodes(), [], settings.model_copy(update={"on_head": True}))
        return replace(found, is_spread=False, nodes=_running_nodes(found, settings))
    types = _node_types().values()
    # A cluster file for one's own machines does not say what they have, and they join well after `ray up` returns.
    expected = 1 + sum(kind.get("min_workers", 0) for kind in types if not kind.get("resources"))
    if len(_nodes()) < expected:
        notify(f"waiting up to {settings.timeouts.start:.0f} s for all {expected} machines, to see what they have")
        deadline = time.monotonic() + settings.timeouts.start
        while len(_nodes()) < expected and time.monotonic() < deadline:
            time.sleep(1)
    declared = [_declared_resources(kind) for kind in types]
    found = assess(_nodes(), declared, settings)
    if needs_gpu_type and found.has_unknown_gpus:
        notify("waiting for a first GPU, to see which precision it has; set precision to ask for all at once")
        _await_gpus(max(kind.devices for kind in settings.worker_kinds), found.shunned, settings.timeouts.wait)
        found = assess(_nodes(), declared, settings)
    running = _running_nodes(found, settings)
    return replace(found, nodes=running + _launchable_nodes(found, settings, running))


def _offer(found: ClusterResources, settings: WorkerSettings, resources: Resources, node_type: str) -> NodeOffer:
    host_memory = int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
    if found.has_gpus:
        gpu = next(iter(_gpu_types(resources)), "")
        return NodeOffer(int(resources.get("GPU", 0)), "", node_type, gpu, host_memory)
    threads = 1 if settings.threads == "auto" else settings.threads
    return NodeOffer(int(resources.get("CPU", 0)) // threads, "", node_type, host_memory=host_memory)


def _running_nodes(found: ClusterResources, settings: WorkerSettings) -> tuple[NodeOffer, ...]:
    """A private cluster declares no CPUs, as any number of processes may share them, and so has no such node."""
    types = {labels.get(NODE_ID): labels.get(NODE_TYPE, "") for labels in node_labels()}
    offers = [_offer(found, settings, own, types.get(id, ""))._replace(id=id) for id, own in _nodes().items()]
    return tuple(node for node in offers if node.devices and node.id != found.shunned)


def _launchable_nodes(
    found: ClusterResources, settings: WorkerSettings, running: Sequence[NodeOffer]
) -> tuple[NodeOffer, ...]:
    """Return the nodes that the autoscaler may still add, those that it prefers first."""
    counts = Counter(node.node_type for node in running)
    nodes = []
    for name, kind in sorted(_node_types().items(), key=lambda item: -item[1].get("priority", 0)):
        node_type = (kind.get("labels") or {}).get(NODE_TYPE, name)
        node = _offer(found, settings, _declared_resources(kind), node_type)
        if node.devices:
            nodes += [node] * min(kind["max_workers"] - counts[node_type], _MAX_NEW_NODES)
    return tuple(nodes)


def _await_gpus(count: int, shunned: str, seconds: float) -> None:
    """Have the autoscaler add one node with so many GPUs. The demand ends with this process at the latest."""
    demand = ray.util.placement_group([{"GPU": count}], bundle_label_selector=[avoiding_node(shunned)])
    deadline = time.monotonic() + seconds
    try:
        while not any(resources.get("GPU") for id, resources in _nodes().items() if id != shunned):
            if time.monotonic() > deadline:
                raise SwarmError(f"no node with a GPU joined the cluster in {seconds:.0f} s; see `ray status`")
            time.sleep(0.5)
    finally:
        ray.util.remove_placement_group(demand)


def node_selector(found: ClusterResources, precision: str, notify: Callable[[str], None]) -> NodeSelector:
    """Return a selector that knows what the cluster file says."""
    types = _node_types()
    labels = {name: kind.get("labels") or {} for name, kind in types.items()}
    selector = NodeSelector(found.shunned, precision if found.has_gpus else None, labels, node_labels(), notify)
    for name, kind in types.items():
        for gpu in _gpu_types(_declared_resources(kind)):
            selector.note_gpu(name, gpu)
    return selector


def is_on_own_disk(url: str) -> bool:
    """Whether a URL names a local path that other machines cannot see."""
    folder = Folder(url)
    if not folder.is_local:
        return False
    path = Path(folder.path).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return True
    # Of several mounts on one point, the last is on top.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return not innermost.fstype.startswith(_SHARED_FILESYSTEMS)
