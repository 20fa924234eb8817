"""The nodes that the options of `swarm plan` describe, and the workers that a run would start on them."""

import math
from collections.abc import Sequence

import torch

from swarm.cli.plan_options import WorkerGroupSpec
from swarm.coordinator.training.degree_choice import Node, Placed
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.training.profiler import estimate_costs
from swarm.model.training.stage import StageOptions
from swarm.precision import device_precision, training_precision
from swarm.scheduling.training.planning.hardware import HOST_SHARE, USABLE
from swarm.scheduling.training.planning.links import Link, WorkerLinks
from swarm.scheduling.worker_kinds import NodeOffer, deal_workers
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.device import find_device, profile, tune_allocator


def _described(settings: TrainSettings, meta_model: MetaModel, group: WorkerGroupSpec) -> pb.Machine:
    """Return a GPU as the options describe it."""
    best = device_precision(is_gpu=True)
    options = StageOptions(training_precision(settings.precision, [best]), lora=settings.lora)
    costs = estimate_costs(meta_model, settings.data.seq_len or 0, options, group.tflops * 1e12)
    memory = int(USABLE * (group.memory or 0))
    host_memory = int(HOST_SHARE * group.host_memory)
    return pb.Machine(device="GPU", precision=best, memory=memory, host_memory=host_memory, profile=costs._asdict())


def _measured(settings: TrainSettings, meta_model: MetaModel) -> pb.Machine:
    """Return this machine's device, with its measured costs."""
    device = find_device(settings.memory, kind=None if settings.device == "auto" else settings.device)
    tune_allocator(keep_freed=not device.is_capped)
    if settings.threads != "auto":
        torch.set_num_threads(settings.threads)
    return pb.Machine(
        device=device.name,
        precision=device.precision,
        memory=device.memory,
        host_memory=device.host_memory,
        profile=profile(settings, meta_model.config, device),
    )


def _links(group: WorkerGroupSpec) -> WorkerLinks:
    """Return a worker's links, as far as the options describe them."""
    node = None
    network = None
    if group.node_link:
        node = Link("nccl" if group.memory else "direct", 1 / group.node_link, 0.0, "described")
    if group.link:
        network = Link("direct", 1 / group.link, group.round_trip / 1000, "described")
    return WorkerLinks(node, network, group.node_link or 0.0)


def nodes_by_kind(
    settings: TrainSettings, meta_model: MetaModel, groups: Sequence[WorkerGroupSpec]
) -> list[list[Node]]:
    """With --workers, a node has a device for each of its workers."""
    own = None if groups[0].memory else _measured(settings, meta_model)
    kinds = []
    for number, group in enumerate(groups):
        machine = pb.Machine(round_trip=group.round_trip / 1000, byte_seconds=1 / group.link if group.link else 0)
        machine.MergeFrom(own or _described(settings, meta_model, group))
        if group.gpus_per_node:
            sizes = [group.gpus_per_node] * group.count
        else:
            each = group.workers_per_node
            sizes = [min(each, group.count - index * each) for index in range(math.ceil(group.count / each))]
        nodes = []
        for index, devices in enumerate(sizes):
            on_node = pb.Machine(node=f"{number}-{index}")
            on_node.MergeFrom(machine)
            nodes.append(Node(devices, on_node, _links(group), bool(group.gpus_per_node), group.price or 0.0))
        kinds.append(nodes)
    return kinds


def place_given(settings: TrainSettings, nodes: Sequence[Node], are_devices: bool) -> list[Placed]:
    """Place workers with the run file's own `parallel`. Unless `are_devices`, a node's devices count its workers."""
    kinds = [kind.model_copy(update={"node_type": None}) for kind in settings.worker_kinds]
    if not are_devices:
        places = [node for node in nodes for _ in range(node.devices)]
        slots = deal_workers(kinds, [], len(places))
        return [Placed(node, slot.kind.degrees) for node, slot in zip(places, slots, strict=False)]
    slots = deal_workers(kinds, [NodeOffer(node.devices) for node in nodes], None)
    for slot in slots:
        if slot.node is None:
            raise InputError(f"parallel: the nodes have no room for a worker with {slot.kind}")
    return [Placed(nodes[slot.node or 0], slot.kind.degrees) for slot in slots]
