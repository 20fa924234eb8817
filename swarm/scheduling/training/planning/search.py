"""The search for a layout: an estimate of each candidate's step time and memory, and the fastest that fits.

The workers that these functions take have the pace of one device, since a group's depends on the microbatch size.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from swarm.scheduling.training.planning.cost_model import ModelCosts
from swarm.scheduling.training.planning.group_costs import rank_costs
from swarm.scheduling.training.planning.layout import Layout, best_layout, capacity, fewest_stages, interleaved
from swarm.scheduling.training.planning.links import Link
from swarm.scheduling.training.planning.recut import balanced_bounds
from swarm.scheduling.training.planning.replicas import SAFE_REPLICAS, WorkerSpec, place_workers
from swarm.scheduling.training.planning.step_model import StepModel
from swarm.wire import swarm_pb2 as pb

_NEARLY_FASTEST = 1.05  # Within this factor of the fastest layout, the simplest wins.
_CHEAP_REDUNDANCY = 1.15  # Within this factor, a layout that survives the loss of a worker comes first.
_HOPELESS = 1.5  # A candidate that must be this much slower than the fastest is not estimated.
_QUICK_HOP = 0.1  # Interleaving doubles the hops, so each may take only this share of a stage's time.


class LayoutOptions(NamedTuple):
    """What the planner chooses besides the stages. The simplest options sort first."""

    offload: str
    recompute: bool  # activation checkpointing
    microbatch_size: int


@dataclass(frozen=True)
class SearchSpace:
    """The options that a run's settings allow, and what follows from each."""

    options: Sequence[LayoutOptions]
    stages: int | None  # This is None unless the user has fixed it.
    costs: Callable[[LayoutOptions, int], ModelCosts]  # The number is that of a stage's replicas.
    partition: Callable[[LayoutOptions], pb.Partition]  # The result has no bounds yet.
    microbatches: Callable[[LayoutOptions], int]
    all_reduce_bytes: float  # A parameter takes this much in a message of the all-reduce, averaged over steps.
    overlaps_all_reduce: bool = True  # DiLoCo's synchronisation has no backward pass to overlap.


@dataclass(frozen=True)
class Estimate:
    """A layout on some workers, and what a step is expected to cost."""

    layout: Layout
    options: LayoutOptions
    workers: list[WorkerSpec]  # These have the pace of all their devices together.
    held: list[tuple[int, ...]]  # the stages of each worker
    peaks: list[int]  # the peak memory of each worker's fullest device
    host_peaks: list[int]  # that of each GPU's host
    seconds: dict[str, float]  # the time of each phase of a step
    links: dict[str, Link]  # the slowest in use within a "node" and over the "network"
    redundancy: str  # Without a checkpoint, it survives the loss of any one "node", any one "worker", or "none".
    is_split: bool  # Every stage defers its weight passes.

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def without_bubble(self) -> float:
        return self.total - self.seconds["filling the pipeline"]

    @property
    def replicas(self) -> list[int]:
        return [sum(stage in stages for stages in self.held) for stage in self.layout.stages]


def _redundancy(placed: Sequence[tuple[WorkerSpec, Sequence[int]]]) -> str:
    nodes = defaultdict(list)
    for worker, stages in placed:
        for stage in stages:
            nodes[stage].append(worker.node)
    if any(len(own) < SAFE_REPLICAS for own in nodes.values()):
        return "none"
    if any(len(set(own)) < SAFE_REPLICAS for own in nodes.values()):
        return "worker"
    return "node"


def estimate(space: SearchSpace, options: LayoutOptions, layout: Layout, workers: Sequence[WorkerSpec]) -> Estimate:
    """Place the workers as a run would, and predict a step. They must be able to cover the layout."""
    workers = [worker.as_group(layout.model) for worker in workers]
    placement = place_workers(layout, workers)
    assert placement is not None
    placed = [(workers[index], stages) for index, stages in placement.items()]
    step = StepModel(layout, placed, space.microbatches(options))
    pipeline = step.pipeline_seconds()
    seconds = {"computing": pipeline.computing}
    if any(worker.parallel.devices > 1 for worker, _ in placed):
        rates = [1 / worker.pace for worker, _ in placed]
        share = sum(worker.collective_share / worker.pace for worker, _ in placed) / sum(rates)
        seconds = {"computing": (1 - share) * pipeline.computing, "collectives in groups": share * pipeline.computing}
    seconds |= {
        "sending activations": pipeline.sending,
        "filling the pipeline": pipeline.bubble,
        "reducing": step.all_reduce_seconds(space.all_reduce_bytes, space.overlaps_all_reduce),
        "updating": step.update_seconds(),
    }
    held = [placement.get(index, ()) for index in range(len(workers))]
    peaks = [step.peak_memory(worker, stages) for worker, stages in zip(workers, held, strict=True)]
    host_peaks = [step.peak_host_memory(stages) for stages in held]
    links = step.slowest_links()
    return Estimate(
        layout, options, workers, held, peaks, host_peaks, seconds, links, _redundancy(placed), step.is_split
    )


def even_replicas(workers: int, stages: int) -> int:
    """Return the replicas that every stage has if any worker can take any stage."""
    return max(1, workers // stages)


def _stage_counts(space: SearchSpace, options: LayoutOptions, workers: Sequence[WorkerSpec]) -> list[int]:
    """Return the numbers of stages worth trying: the fewest that fit, and the most for each number of replicas."""
    if space.stages:
        return [space.stages]
    leanest = space.costs(options, len(workers))
    largest = max(workers, key=capacity)
    fewest = fewest_stages(rank_costs(leanest, largest.parallel), largest.memory)
    most = min(len(leanest.blocks), len(workers))
    counts = {fewest, fewest + 1}
    for replicas in range(1, len(workers) + 1):
        counts.add(min(most, len(workers) // replicas))
    widest = sum(worker.parallel.devices == largest.parallel.devices for worker in workers)
    for replicas in range(1, len(workers) - widest + 2):  # Narrower workers may share stages beside the widest ones.
        counts.add(min(most, widest + (len(workers) - widest) // replicas))
    return sorted(count for count in counts if fewest <= count <= most)


def _estimate_candidate(
    space: SearchSpace, options: LayoutOptions, stages: int, workers: Sequence[WorkerSpec]
) -> Estimate | None:
    """Estimate the best layout with so many stages, or return None if none fits.

    Shards are sized for the replicas that a stage really gets, which are fewer if some workers are too small.
    """
    replicas = even_replicas(len(workers), stages)
    while True:
        layout = best_layout(space.costs(options, replicas), stages, workers, space.partition(options))
        if layout is None:
            return None
        found = estimate(space, options, layout, workers)
        if not layout.partition.shards or min(found.replicas) >= replicas:
            return found
        replicas = min(found.replicas)


def _estimate_sized(
    space: SearchSpace, options: LayoutOptions, stages: int, workers: Sequence[WorkerSpec]
) -> Estimate | None:
    """Estimate a layout whose stages are sized to workers with unlike numbers of devices, if there are such."""
    if len({worker.parallel.devices for worker in workers}) == 1 or not 1 < stages <= len(workers):
        return None
    model = space.costs(options, even_replicas(len(workers), stages))
    fastest_first = sorted((worker.as_group(model) for worker in workers), key=lambda worker: worker.pace)
    # The ends come first, as the head and the embedding need the most room.
    order = [stages - 1, *range(stages - 1)]
    rates = [(0.0, position) for position in range(stages)]
    held: list[tuple[int, ...]] = []
    for worker in fastest_first:
        rate, position = rates[0]
        heapq.heapreplace(rates, (rate + 1 / worker.pace, position))
        held.append((order[position],))
    bounds = balanced_bounds(model, stages, fastest_first, held)
    if bounds is None:
        return None
    layout = Layout(model, bounds, space.partition(options))
    return estimate(space, options, layout, workers) if layout.cover(workers) else None


def _may_gain_by_interleaving(plain: Estimate) -> bool:
    """Whether the bubble is large and the links are fast."""
    size = plain.layout.model.boundary_bytes
    hop = max((link.round_trip / 2 + size * link.byte_seconds for link in plain.links.values()), default=0.0)
    return plain.total > _NEARLY_FASTEST * plain.without_bubble and hop <= _QUICK_HOP * max(plain.layout.seconds)


def _estimate_interleaved(space: SearchSpace, plain: Estimate, workers: Sequence[WorkerSpec]) -> Estimate | None:
    """Estimate a layout's interleaved form, if it may pay and every worker has room for two stages.

    Without weight passes to fill its gaps, a V is often slower than a plain pipeline.
    """
    if space.stages or not _may_gain_by_interleaving(plain):
        return None
    layout = interleaved(plain.layout)
    if layout is None or layout.cover(workers) is None:
        return None
    found = estimate(space, plain.options, layout, workers)
    is_complete = all(layout.is_as_meant(stages) for stages in found.held if stages)
    if not (is_complete and found.is_split) or min(found.replicas) < min(plain.replicas):
        return None
    return found


def _least_step_seconds(model: ModelCosts, microbatches: int, workers: Sequence[WorkerSpec]) -> float:
    """No step is shorter than its work spread perfectly over all workers, or than one microbatch on the fastest."""
    microbatch = model.seconds(0, len(model.blocks))
    paces = [worker.as_group(model).pace for worker in workers]
    return max(microbatch * microbatches / sum(1 / pace for pace in paces), microbatch * min(paces))


def estimates(space: SearchSpace, workers: Sequence[WorkerSpec]) -> Iterator[Estimate]:
    """Estimate the candidates that fit, except those that cannot be nearly the fastest."""
    fastest = math.inf
    for options in space.options:
        for stages in _stage_counts(space, options, workers):
            model = space.costs(options, even_replicas(len(workers), stages))
            if _least_step_seconds(model, space.microbatches(options), workers) > _HOPELESS * fastest:
                break
            candidates = (each(space, options, stages, workers) for each in (_estimate_candidate, _estimate_sized))
            found = min(filter(None, candidates), key=lambda found: found.total, default=None)
            if found is None:
                continue
            fastest = min(fastest, found.total)
            yield found
            may_be_chosen = found.without_bubble <= _CHEAP_REDUNDANCY * fastest
            if may_be_chosen and (in_v := _estimate_interleaved(space, found, workers)):
                yield in_v


def complexity(found: Estimate) -> tuple[int, str, bool, int]:
    """Fewer stages count most, since they mean more replicas, which spare rollbacks."""
    devices = max(worker.parallel.devices for worker in found.workers)
    return len(found.layout.stages), found.options.offload, found.options.recompute, devices


def ranked(space: SearchSpace, workers: Sequence[WorkerSpec]) -> list[Estimate]:
    return in_order(estimates(space, workers))


def in_order(candidates: Iterable[Estimate]) -> list[Estimate]:
    """Return the chosen candidate, and then the others by speed.

    It is the simplest of the nearly fastest, among those with cheap redundancy if there are any.
    """
    by_speed = sorted(candidates, key=lambda found: found.total)
    if not by_speed:
        return []
    affordable = [found for found in by_speed if found.total <= _CHEAP_REDUNDANCY * by_speed[0].total]
    preferred = [found for found in affordable if found.redundancy != "none"] or affordable
    nearly_fastest = [found for found in preferred if found.total <= _NEARLY_FASTEST * preferred[0].total]
    chosen = min(nearly_fastest, key=complexity)
    others = [found for found in by_speed if found is not chosen]
    return [chosen, *others]
