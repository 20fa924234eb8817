"""`swarm plan`: the choice that a run would make on some workers, and the report."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch

from swarm.cli.plan_options import WorkerGroupSpec
from swarm.coordinator.training.model_preflight import resolve_model
from swarm.coordinator.training.planning import Planner, summary
from swarm.model.meta_model import MetaModel
from swarm.model.training.profiler import estimate_costs
from swarm.model.training.stage import StageOptions
from swarm.precision import device_precision, training_precision
from swarm.scheduling.training.planning.layout import in_units
from swarm.scheduling.training.planning.links import Link, WorkerLinks
from swarm.scheduling.training.planning.search import Estimate
from swarm.settings import TrainSettings
from swarm.storage.model_files import ModelFiles
from swarm.terminal.plan_text import memory_options, plan_notes
from swarm.wire import swarm_pb2 as pb
from swarm.worker.device import HOST_SHARE, USABLE, find_device, profile, tune_allocator

_ALTERNATIVES = 5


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


def _machines(settings: TrainSettings, meta_model: MetaModel, groups: Sequence[WorkerGroupSpec]) -> list[pb.Machine]:
    own = None if groups[0].memory else _measured(settings, meta_model)
    machines: list[pb.Machine] = []
    for number, group in enumerate(groups):
        machine = pb.Machine(round_trip=group.round_trip / 1000, byte_seconds=1 / group.link if group.link else 0)
        machine.MergeFrom(own or _described(settings, meta_model, group))
        for index in range(group.count):
            on_node = pb.Machine(node=f"{number}-{index // group.workers_per_node}")
            on_node.MergeFrom(machine)
            machines.append(on_node)
    return machines


def _links(groups: Sequence[WorkerGroupSpec]) -> list[WorkerLinks]:
    """Return each worker's links, as far as the options describe them."""
    links = []
    for group in groups:
        node = None
        network = None
        if group.node_link:
            node = Link("nccl" if group.memory else "direct", 1 / group.node_link, 0.0, "described")
        if group.link:
            network = Link("direct", 1 / group.link, group.round_trip / 1000, "described")
        links += [WorkerLinks(node, network)] * group.count
    return links


def _stages(estimate: Estimate) -> list[dict[str, Any]]:
    stages = []
    for stage, span in zip(estimate.layout.stages, estimate.layout.spans, strict=True):
        peaks = [peak for held, peak in zip(estimate.held, estimate.peaks, strict=True) if stage in held]
        stages.append({"blocks": list(span), "workers": len(peaks), "memory": max(peaks)})
    return stages


def plan(settings: TrainSettings, groups: Sequence[WorkerGroupSpec], as_json: bool) -> None:
    _, meta_model = resolve_model(ModelFiles(settings.model, settings.revision), settings)
    ranked = Planner(settings, meta_model, _machines(settings, meta_model, groups), _links(groups)).plan()
    chosen = ranked[0]
    tokens = settings.batch_size * settings.example_tokens
    report: dict[str, Any] = summary(ranked, settings)
    report |= {
        "parameters": sum(part.size for part in meta_model.parts.values()),
        "precision": chosen.layout.partition.precision,
        "stages": _stages(chosen),
        "host_memory": max(chosen.host_peaks),
        "idle_workers": chosen.held.count(()),
        "tokens_per_second": tokens / chosen.total,
        "step": chosen.seconds,
        "alternatives": [summary([other], settings) for other in ranked[1 : 1 + _ALTERNATIVES]],
    }
    if as_json:
        print(json.dumps(report))
        return
    source = "described" if groups[0].memory else "like this machine"
    print(f"{report['parameters']:,} parameters in {report['precision']}, on {len(chosen.held)} worker(s) {source}")
    print(f"{_name_layout(report)}\n")
    _print_stages(report)
    print()
    for note in plan_notes(report):
        print(note)
    if report["host_memory"]:
        print(f"during a checkpoint, a worker takes up to {in_units(report['host_memory'])} of its host's memory")
    print(f"\n{report['tokens_per_second']:,.0f} tokens a second, in steps of {tokens:,}; {report['reason']}")
    for what, seconds in chosen.seconds.items():
        print(f"  {what:<22}{seconds:>10.2f} s")
    if report["alternatives"]:
        print("\nothers that fit:")
    for other in report["alternatives"]:
        print(f"  {other['seconds']:>10.2f} s  {_name_layout(other)}")


def _name_layout(report: dict[str, Any]) -> str:
    stages = "interleaved stages" if report["interleaved"] else "stage(s)"
    return f"{len(report['replicas'])} {stages}, {memory_options(report)}"


def _print_stages(report: dict[str, Any]) -> None:
    """Print a table of the stages, in which neighbours that are alike share a line."""

    def cells(stage: dict[str, Any]) -> tuple[int, int, str, str]:
        fallback = report["fallbacks"][report["stages"].index(stage)]
        return stage["blocks"][1] - stage["blocks"][0], stage["workers"], in_units(stage["memory"]), fallback

    line = "{:>9}{:>8}{:>14}{:>15}{:>18}{:>16}".format
    print(line("blocks", "stages", "blocks each", "workers each", "a worker's peak", "falls back on"))
    for alike, run in itertools.groupby(report["stages"], cells):
        spans = [stage["blocks"] for stage in run]
        print(line(f"{spans[0][0]}-{spans[-1][1] - 1}", len(spans), *alike))
    if report["idle_workers"]:
        print(f"{report['idle_workers']} worker(s) have room for no stage")
