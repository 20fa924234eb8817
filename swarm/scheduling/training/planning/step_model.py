"""The time and memory that one step takes under the workers' schedule, which `worker/passes.py` has."""

import heapq
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from swarm.scheduling.training.planning.group_costs import rank_costs
from swarm.scheduling.training.planning.layout import Layout, groups_of
from swarm.scheduling.training.planning.links import Link
from swarm.scheduling.training.planning.replicas import WorkerSpec, with_transfers
from swarm.scheduling.training.step.dispatch import IN_FLIGHT_PER_REPLICA

_OFFLOAD_BYTE_SECONDS = {"": 0.0, "host": 1 / 8e9, "disk": 1 / 1.5e9}
_UPDATE_BYTES = 40  # The update of one parameter causes this much memory traffic.


class PipelineSeconds(NamedTuple):
    """How the slowest stage spends the time until the last gradient is accumulated."""

    computing: float
    sending: float  # It waits this long for its link, beyond the transfers that overlap its computing.
    bubble: float


class _Traffic(NamedTuple):
    """A worker's links to some other workers, averaged over them."""

    byte_seconds: float
    round_trip: float


class _StagePasses(NamedTuple):
    """The seconds of a microbatch's passes on a typical replica of a stage."""

    forward: float
    backward: float  # The previous stage waits for this much of the backward pass.
    weights: float  # This much of it is deferred.
    deferred: int  # A replica has up to this many weight passes left when its last backward pass ends.


def _makespan(replica_seconds: Sequence[float], microbatches: int) -> float:
    """Return when a stage's replicas are done, if each microbatch goes to the one that would finish it first."""
    # Most microbatches are dealt in proportion to speed, which leaves fewer than one for each replica.
    if_divisible = microbatches / sum(1 / seconds for seconds in replica_seconds)
    remaining = microbatches
    makespan = 0.0
    next_finishes = []
    for seconds in replica_seconds:
        count = int(if_divisible / seconds)
        remaining -= count
        makespan = max(makespan, count * seconds)
        next_finishes.append(((count + 1) * seconds, seconds))
    heapq.heapify(next_finishes)
    for _ in range(remaining):
        makespan, seconds = next_finishes[0]
        heapq.heapreplace(next_finishes, (makespan + seconds, seconds))
    return makespan


class StepModel:
    """Predicts the phases of one step, and the memory that it takes, for workers that each have some stages."""

    def __init__(self, layout: Layout, placed: Sequence[tuple[WorkerSpec, tuple[int, ...]]], microbatches: int) -> None:
        self._layout = layout
        self._placed = placed
        self._microbatches = microbatches
        self._max_in_flight = IN_FLIGHT_PER_REPLICA * sum(len(stages) for _, stages in placed)
        self._replicas: list[list[tuple[WorkerSpec, tuple[int, ...]]]] = [[] for _ in layout.stages]
        self._group_nodes = [Counter[str]() for _ in layout.group_sizes]  # These count the replicas on each node.
        for worker, stages in placed:
            for stage in stages:
                self._replicas[stage].append((worker, stages))
            for group in groups_of(layout.partition, stages):
                self._group_nodes[group][worker.node] += 1
        self._group_replicas = [nodes.total() for nodes in self._group_nodes]
        self._passes = [self._stage_passes(stage) for stage in layout.stages]
        self._used_links: dict[tuple[str, Link], None] = {}

    # Links.

    def _traffic(self, worker: WorkerSpec, group: int, is_replica: bool) -> _Traffic:
        """Average a worker's links to a group's other replicas, since a route may lead to any of them."""
        others = self._group_replicas[group]
        on_node = self._group_nodes[group][worker.node]
        if is_replica:
            others -= 1
            on_node -= 1
        if not others:
            return _Traffic(0.0, 0.0)
        links = (("node", worker.node_link, on_node), ("network", worker.network_link, others - on_node))
        byte_seconds = 0.0
        round_trip = 0.0
        for scope, link, count in links:
            if count:
                self._used_links[scope, link] = None
                byte_seconds += link.byte_seconds * count / others
                round_trip += link.round_trip * count / others
        return _Traffic(byte_seconds, round_trip)

    def _crossing(self, worker: WorkerSpec, stages: Sequence[int], neighbour: int) -> _Traffic:
        """Return the traffic to a neighbouring stage, of which a worker that holds it too keeps its own share."""
        is_replica = neighbour in stages
        traffic = self._traffic(worker, neighbour, is_replica)
        if not is_replica:
            return traffic
        leaving = 1 - 1 / self._group_replicas[neighbour]
        return _Traffic(leaving * traffic.byte_seconds, leaving * traffic.round_trip)

    def slowest_links(self) -> dict[str, Link]:
        """Return the slowest link that the phases predicted so far use, within a "node" and over the "network"."""
        by_speed = sorted(self._used_links, key=lambda used: (used[0], used[1].byte_seconds))
        return dict(by_speed)

    def _hop_seconds(self, stage: int) -> float:
        """Return the time that a microbatch takes from the previous stage to this one. The slower end sets it."""
        ends = []
        for here, there in ((stage - 1, stage), (stage, stage - 1)):
            crossings = [self._crossing(worker, stages, there) for worker, stages in self._replicas[here]]
            size = self._layout.model.boundary_bytes
            ends.append(statistics.fmean(each.round_trip / 2 + size * each.byte_seconds for each in crossings))
        return max(ends)

    # Activations.

    def _activation_bytes(self, worker: WorkerSpec, stage: int) -> float:
        return rank_costs(self._layout.model, worker.parallel).activation_bytes(*self._layout.spans[stage])

    def _own_microbatches(self, stage: int) -> int:
        return math.ceil(self._microbatches / len(self._replicas[stage]))

    def _awaiting_gradients(self, stage: int) -> float:
        """An early stage runs ahead, and keeps activations, until the first gradient comes back."""
        model = self._layout.model
        later_stages = len(self._layout.stages) - 1 - stage
        forwards_per_stage = (1 - model.weight_share) / model.forward_share
        own_share = min(self._microbatches, self._max_in_flight) / len(self._replicas[stage])
        return min(math.ceil(own_share), forwards_per_stage * later_stages + 1)

    def _room(self, worker: WorkerSpec, stages: Sequence[int]) -> float:
        """Count the microbatches whose activations a worker can keep, beside the one that it is computing."""
        each = sum(self._activation_bytes(worker, stage) for stage in stages)
        if not each:
            return math.inf
        return (worker.memory - self._layout.memory(stages, worker.parallel)) // each

    def _recomputed_share(self, stage: int, room: float) -> float:
        """Return the share of microbatches whose forward pass runs twice, as their activations find no room."""
        if stage == self._layout.stages[-1]:  # Its backward pass follows the forward pass at once.
            return 0.0
        return max(0.0, 1 - room / self._awaiting_gradients(stage))

    # The pipeline.

    def _stage_passes(self, stage: int) -> _StagePasses:
        model = self._layout.model
        replicas = self._replicas[stage]
        pace = len(replicas) / sum(1 / worker.pace for worker, _ in replicas)
        seconds = pace * self._layout.seconds[stage]
        room = min(self._room(worker, stages) for worker, stages in replicas)
        forward = model.forward_share * seconds
        recomputing = forward * self._recomputed_share(stage, room)
        has_group = any(worker.parallel.devices > 1 for worker, _ in replicas)  # A group defers no weight pass.
        if recomputing or has_group or not room or not model.weight_share:
            return _StagePasses(forward, seconds - forward + recomputing, 0.0, 0)
        weights = model.weight_share * seconds
        deferred = min(self._own_microbatches(stage), stage + 1, room)
        return _StagePasses(forward, seconds - forward - weights, weights, int(deferred))

    def _microbatch_seconds(self, worker: WorkerSpec, stages: Sequence[int]) -> tuple[float, float]:
        """Return the time that a worker computes for a microbatch, and the time that it takes with the transfers."""
        layout = self._layout
        room = self._room(worker, stages)
        computing = 0.0
        sending = 0.0
        for stage in stages:
            recomputing = layout.model.forward_share * self._recomputed_share(stage, room)
            computing += worker.pace * layout.seconds[stage] * (1 + recomputing)
            for neighbour in (stage - 1, stage + 1):
                if neighbour in layout.stages:
                    sending += layout.model.boundary_bytes * self._crossing(worker, stages, neighbour).byte_seconds
        return computing, with_transfers(computing, sending, worker.round_trip, worker.is_relayed)

    def pipeline_seconds(self) -> PipelineSeconds:
        """Transfers overlap computing, so a replica goes at the pace of its device or of its link."""
        computing = []
        busy = []
        for replicas in self._replicas:
            alone, with_link = zip(*itertools.starmap(self._microbatch_seconds, replicas), strict=True)
            computing.append(_makespan(alone, self._microbatches))
            busy.append(_makespan(with_link, self._microbatches))

        # The first microbatch reaches each stage after `fill`, and a gradient needs `drain` from there to the end.
        passes = self._passes
        fill = [0.0]
        drain = [passes[0].weights]
        for stage in self._layout.stages[1:]:
            hop = self._hop_seconds(stage)
            fill.append(fill[-1] + passes[stage - 1].forward + hop)
            drain.append(drain[-1] + passes[stage - 1].backward + hop)
        latency = fill[-1] + passes[-1].forward + passes[-1].backward + drain[-1]

        # With a long latency, the limit on microbatches in flight sets the pace.
        total = latency * max(1.0, self._microbatches / self._max_in_flight)
        for stages in {stages for _, stages in self._placed}:
            first = min(stages)
            last = max(stages)
            # Until the first gradient comes back, there are only forward passes to run.
            first_gradient = latency - drain[last] - passes[last].backward - fill[first]
            forwards = sum(self._own_microbatches(stage) * passes[stage].forward for stage in stages)
            starved = max(0.0, first_gradient - forwards)
            # Deferred weight passes fill the time in which the last gradient goes on to the first stage.
            tail = max(0.0, drain[first] - self._deferred_seconds(stages))
            total = max(total, fill[first] + min(busy[stage] for stage in stages) + starved + tail)
        total = max(total, *busy)
        if self._layout.partition.is_interleaved:  # A worker's two stages get in each other's way at times.
            total += max(each.forward for each in passes)
        return PipelineSeconds(max(computing), max(0.0, max(busy) - max(computing)), total - max(busy))

    @property
    def is_split(self) -> bool:
        """Whether every stage defers its weight passes."""
        return all(each.deferred for each in self._passes)

    def _deferred_seconds(self, stages: Sequence[int]) -> float:
        return sum(self._passes[stage].deferred * self._passes[stage].weights for stage in stages)

    # After the pipeline.

    def all_reduce_seconds(self, bytes_per_parameter: float, may_overlap: bool) -> float:
        """In the reduce-scatter, and again in the all-gather, one of n replicas sends (n - 1) / n of a group."""
        layout = self._layout
        slowest = 0.0
        round_trips = []
        for worker, stages in self._placed:
            sending = 0.0
            for group in groups_of(layout.partition, stages):
                replicas = self._group_replicas[group]
                size = 2 * bytes_per_parameter * layout.group_sizes[group] * (replicas - 1) / replicas
                sending += size * self._traffic(worker, group, is_replica=True).byte_seconds
            if may_overlap:  # The last weight passes go a block at a time, and each block's buckets leave at once.
                first, end = layout.spans[min(stages)]
                one_block = 1 / (end - first)
                overlap = (1 - one_block) * self._deferred_seconds([min(stages)])
                sending = max(sending - overlap, one_block * sending)
            slowest = max(slowest, sending)
            round_trips.append(worker.round_trip)
        return slowest + 2 * statistics.fmean(round_trips)

    def update_seconds(self) -> float:
        layout = self._layout
        offloading = 2 * layout.model.parameter_bytes.offloaded * _OFFLOAD_BYTE_SECONDS[layout.partition.offload]
        slowest = 0.0
        for worker, stages in self._placed:
            parameters = sum(layout.group_sizes[group] for group in groups_of(layout.partition, stages))
            per_parameter = _UPDATE_BYTES / worker.memory_speed + offloading
            # An update inside the backward pass runs the step's microbatch again, on all stages at once.
            repeating = (
                worker.pace * sum(layout.seconds[stage] for stage in stages) if layout.partition.in_backward else 0
            )
            slowest = max(slowest, per_parameter * parameters / worker.parallel.devices + repeating)
        return slowest

    # Memory.

    def peak_memory(self, worker: WorkerSpec, stages: Sequence[int]) -> int:
        """Return the peak of a worker's fullest device."""
        layout = self._layout
        per_parameter = rank_costs(layout.model, worker.parallel).parameter_bytes
        total = float(layout.memory(stages, worker.parallel))
        for group in groups_of(layout.partition, stages):
            replicas = self._group_replicas[group]
            unused = per_parameter.buffer if replicas == 1 else per_parameter.snapshot * (1 - 1 / replicas)
            total -= layout.group_sizes[group] * unused
        for stage in stages:
            # A deferred weight pass holds its activations too. The newest is among those that await a gradient.
            kept = self._awaiting_gradients(stage) + max(0, self._passes[stage].deferred - 1)
            further = min(kept, self._own_microbatches(stage)) - 1  # `Layout.memory` counts the first.
            total += further * self._activation_bytes(worker, stage)
        return int(min(total, worker.memory))  # A worker recomputes the activations that it has no room for.

    def peak_host_memory(self, stages: Sequence[int]) -> int:
        """Return what a GPU's host holds while the replicas write a checkpoint, each its share."""
        layout = self._layout
        total = layout.host_memory(stages)
        for group in groups_of(layout.partition, stages):
            total += layout.model.host_snapshot_bytes * layout.group_sizes[group] / self._group_replicas[group]
        return int(total)
