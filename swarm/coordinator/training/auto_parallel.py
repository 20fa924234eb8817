"""`parallel: auto`: the planner's choice of degrees for a cluster's nodes, before any worker has started."""

import os
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from swarm.coordinator.training.degree_choice import DegreeChoice, DegreePlanner, Node
from swarm.coordinator.training.degree_reasons import reasons
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.errors import InputError
from swarm.model.training.profiler import estimate_costs
from swarm.model.training.stage import StageOptions
from swarm.precision import training_precision
from swarm.scheduling.training.planning.hardware import (
    GPU_TYPES,
    HOST_SHARE,
    LOOPBACK,
    UNKNOWN_GPU,
    USABLE,
    GpuType,
)
from swarm.scheduling.training.planning.links import Link, WorkerLinks
from swarm.scheduling.worker_kinds import ClusterOffer, NodeOffer
from swarm.settings import TrainSettings, Workers
from swarm.wire import swarm_pb2 as pb

_CORE_TFLOPS = 0.03
_HOST_BYTES_PER_DEVICE = 32 << 30  # A node that does not run yet is taken to have this much.


def _most_workers(settings: TrainSettings, cluster: ClusterOffer) -> int | None:
    if settings.workers:
        return settings.workers.max
    if cluster.has_gpus:
        return None
    return 1 if settings.stages == "auto" else settings.stages


def _offers(settings: TrainSettings, cluster: ClusterOffer) -> list[NodeOffer]:
    """Only a run that names its `workers` has nodes bought beside those that run."""
    if cluster.is_local and not cluster.has_gpus:
        threads = 1 if settings.threads == "auto" else settings.threads
        processes = max((os.cpu_count() or 1) // threads, _most_workers(settings, cluster) or 1)
        return [NodeOffer(processes, "here", host_memory=psutil.virtual_memory().total)]
    running = sorted((node for node in cluster.nodes if node.id), key=lambda node: -node.devices)
    launchable = [node for node in cluster.nodes if not node.id]
    return running + launchable if settings.workers else running or launchable[:1]


def _device(offer: NodeOffer, cluster: ClusterOffer, host_bytes: int) -> GpuType:
    if not cluster.has_gpus:
        return GpuType(host_bytes, _CORE_TFLOPS, LOOPBACK)
    gpu = GPU_TYPES.get(offer.gpu, UNKNOWN_GPU)
    if cluster.is_local and torch.cuda.is_available():
        return gpu._replace(memory=torch.cuda.get_device_properties(0).total_memory)
    return gpu


def _node(run: ResolvedRun, cluster: ClusterOffer, offer: NodeOffer) -> Node:
    settings = run.settings
    host_bytes = offer.host_memory // offer.devices or _HOST_BYTES_PER_DEVICE
    device = _device(offer, cluster, host_bytes)
    options = StageOptions(training_precision(settings.precision, [cluster.precision]), lora=settings.lora)
    machine = pb.Machine(
        device="GPU" if cluster.has_gpus else "cpu",
        precision=cluster.precision,
        memory=settings.memory or int(USABLE * device.memory),
        host_memory=int(HOST_SHARE * host_bytes) if cluster.has_gpus else 0,
        profile=estimate_costs(run.meta_model, settings.data.seq_len or 0, options, device.tflops * 1e12)._asdict(),
    )
    within = Link("nccl" if cluster.has_gpus else "shm", 1 / device.link, 0.0, "assumed")
    return Node(offer.devices, machine, WorkerLinks(within, ranks=device.link))


def _nodes(run: ResolvedRun, cluster: ClusterOffer) -> list[Node]:
    offers = [offer._replace(id="") for offer in _offers(run.settings, cluster)]
    alike = {offer: _node(run, cluster, offer) for offer in set(offers)}
    nodes = []
    for number, offer in enumerate(offers):
        machine = pb.Machine(node=str(number))
        machine.MergeFrom(alike[offer].machine)
        nodes.append(alike[offer]._replace(machine=machine))
    return nodes


def _choose(run: ResolvedRun, nodes: list[Node], most_workers: int | None) -> DegreeChoice:
    """The nodes that the autoscaler prefers come first, unless only larger ones can hold the model."""
    planner = DegreePlanner(run.settings, run.meta_model, nodes)
    try:
        return planner.choose(nodes, most_workers)
    except InputError:
        largest_first = sorted(nodes, key=lambda node: -node.devices * node.machine.memory)
        if largest_first == nodes:
            raise
        return planner.choose(largest_first, most_workers)


def with_chosen_degrees(run: ResolvedRun, cluster: ClusterOffer, notify: Callable[[str], None]) -> ResolvedRun:
    """Return the run with degrees in place of `auto`."""
    settings = run.settings.model_copy(update={"parallel": None})
    nodes = _nodes(run, cluster)
    if settings.workers and not settings.workers.max:
        return replace(run, settings=settings)
    if run.has_dropout or all(node.devices == 1 for node in nodes):
        why = "the run has dropout" if run.has_dropout else "no node is known to have several"
        notify(f"parallel: auto gives each worker one device, as {why}")
        return replace(run, settings=settings)
    try:
        choice = _choose(run, nodes, _most_workers(settings, cluster))
    except InputError as error:
        raise InputError(f"parallel: auto, going by the GPUs' names or by `memory`: {error}") from None
    kinds = choice.kinds
    settings.parallel = kinds
    if settings.workers:
        count = sum(kind.workers or 0 for kind in kinds)
        most = count
        if len(kinds) == 1 and not cluster.is_local and all(node.id for node in cluster.nodes):
            settings.parallel = kinds[0].degrees  # Nodes may come that nobody has named, as on KubeRay.
            most = settings.workers.max
        settings.workers = Workers(min=min(settings.workers.min, count), max=most)
    named = " and ".join(
        f"{kind.workers} worker(s) with {kind if kind.devices > 1 else 'one device'}" for kind in kinds
    )
    notify("; ".join([f"parallel: auto chose {named}", *reasons(choice)]))
    return replace(run, settings=settings)
