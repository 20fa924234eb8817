"""How a model is partitioned into pipeline stages, and what each stage then costs in time and memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from swarm.scheduling.decisions import BUCKET_SIZE
from swarm.scheduling.training.planning.cost_model import ModelCosts
from swarm.scheduling.training.planning.group_costs import rank_costs
from swarm.settings.parallel import ONE_DEVICE, Parallel
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import parallel_of

_EVEN_SHARDS = 24  # A multiple of this divides evenly among most numbers of replicas.


class _Limits(Protocol):
    """A device's memory, in bytes. A CPU or an Apple GPU has one memory for everything, and a `host_memory` of 0."""

    @property
    def memory(self) -> int: ...

    @property
    def host_memory(self) -> int: ...

    @property
    def parallel(self) -> Parallel: ...


MemoryLimits = _Limits | pb.Machine


def _parallel(worker: MemoryLimits) -> Parallel:
    return parallel_of(worker) if isinstance(worker, pb.Machine) else worker.parallel


def capacity(worker: MemoryLimits) -> tuple[int, int]:
    """Return the memory of all a worker's devices, and their host's."""
    devices = _parallel(worker).devices
    return devices * worker.memory, devices * worker.host_memory


def stage_count(partition: pb.Partition) -> int:
    return len(partition.bounds) - 1


def groups_of(partition: pb.Partition, stages: Iterable[int]) -> list[int]:
    """Return the parameter groups of some stages. Each stage is a group, and the tied tensors are the last."""
    groups = sorted(stages)
    count = stage_count(partition)
    if partition.tied and (0 in groups or count - 1 in groups):
        groups.append(count)
    return groups


def _shard_count(parameters: int) -> int:
    """Return the fewest shards that divide evenly among replicas and are no larger than a bucket."""
    return _EVEN_SHARDS * math.ceil(parameters / _EVEN_SHARDS / BUCKET_SIZE)


class Layout:
    """A model partitioned into stages, with the costs of each stage and parameter group."""

    def __init__(self, model: ModelCosts, bounds: Sequence[int], options: pb.Partition) -> None:
        """`options` has the precision and the memory options. Any shards in it mean that the state is sharded."""
        self.model = model
        self.spans = list(itertools.pairwise(bounds))
        self.stages = range(len(self.spans))
        self.partition = pb.Partition()
        self.partition.CopyFrom(options)
        self.partition.bounds[:] = bounds
        self.partition.tied = bool(model.tied) and len(self.spans) > 1
        self.seconds = [model.seconds(*span) for span in self.spans]
        self.group_parts = [model.parts(*span) for span in self.spans]
        if self.partition.tied:
            self.group_parts.append(model.tied)
        else:
            self.group_parts[0] += model.tied
        self.group_sizes = [sum(part.size for part in parts) for parts in self.group_parts]
        if options.shards:
            self.partition.shards[:] = [_shard_count(size) for size in self.group_sizes]
        self.part_sizes = {part.name: part.size for parts in self.group_parts for part in parts}
        self._memory: dict[tuple[tuple[int, ...], Parallel], int] = {}

    def _spans_of(self, stages: Iterable[int]) -> list[tuple[int, int]]:
        return [self.spans[stage] for stage in stages]

    def part_names(self, stages: Iterable[int]) -> frozenset[str]:
        return frozenset(part.name for group in groups_of(self.partition, stages) for part in self.group_parts[group])

    def held_with(self, stage: int) -> tuple[int, ...]:
        """Return the stages that a replica of this one is meant to hold: itself and, if interleaved, its mirror."""
        if not self.partition.is_interleaved:
            return (stage,)
        mirror = len(self.stages) - 1 - stage
        return min(stage, mirror), max(stage, mirror)

    @property
    def depth(self) -> int:
        """The number of workers in one pipeline, if each holds what it is meant to."""
        return len(self.stages) // len(self.held_with(0))

    def is_as_meant(self, stages: Sequence[int]) -> bool:
        """Whether a worker with these stages holds just what a replica is meant to."""
        return bool(stages) and tuple(sorted(stages)) == self.held_with(stages[0])

    def stages_for(self, stage: int, limits: MemoryLimits) -> tuple[int, ...]:
        """Return what a worker holds as a replica of this stage. It goes without a mirror that it has no room for."""
        meant = self.held_with(stage)
        if len(meant) == 1 or self.fits(meant, limits):
            return meant
        return (stage,)

    def memory(self, stages: Iterable[int], parallel: Parallel = ONE_DEVICE) -> int:
        """Return the least memory that each of a worker's devices needs to hold these stages."""
        key = tuple(sorted(stages)), parallel
        if key not in self._memory:
            self._memory[key] = rank_costs(self.model, parallel).memory(self._spans_of(key[0]))
        return self._memory[key]

    def host_memory(self, stages: Iterable[int]) -> float:
        """Return the bytes that these stages offload to the host."""
        per_parameter = self.model.parameter_bytes.host
        if not per_parameter:
            return 0.0
        return per_parameter * self.model.size(self._spans_of(stages))

    def fits(self, stages: Sequence[int], limits: MemoryLimits) -> bool:
        parallel = _parallel(limits)
        on_device = self.memory(stages, parallel)
        on_host = self.host_memory(stages) / parallel.devices
        if not limits.host_memory:
            return on_device + on_host <= limits.memory
        return on_device <= limits.memory and on_host <= limits.host_memory

    def link_seconds(self, stages: Sequence[int], byte_seconds: float) -> float:
        """Return the time that a microbatch takes, each way, on the link of a worker with these stages."""
        crossings = 0
        for stage in stages:
            for neighbour in (stage - 1, stage + 1):
                if neighbour in self.stages and neighbour not in stages:
                    crossings += 1
        return crossings * self.model.boundary_bytes * byte_seconds

    def max_shard_share(self, stages: Sequence[int], memory: int) -> float:
        """Return the share of these stages' optimizer state that a worker with this memory has room for."""
        shardable = self.model.size(self._spans_of(stages)) * self.model.parameter_bytes.shardable
        if not shardable:
            return 1.0
        spare = memory - self.memory(stages)
        return min(1.0, self.model.shard_share + spare / shardable)

    def cover(self, workers: Sequence[MemoryLimits]) -> dict[int, tuple[int, ...]] | None:
        """Give every stage one replica. Return the stages by the index of their worker, or None if they do not fit."""
        usable = [
            index for index, worker in enumerate(workers) if any(self.fits([stage], worker) for stage in self.stages)
        ]
        usable.sort(key=lambda index: capacity(workers[index]), reverse=True)
        largest_first = [workers[index] for index in usable]
        assigned = (
            self._as_meant(largest_first)
            or self._consecutive_stages(largest_first, evenly=True)
            or self._consecutive_stages(largest_first, evenly=False)
        )
        if assigned is None:
            return None
        return {index: stages for index, stages in sorted(zip(usable, assigned, strict=False)) if stages}

    def _as_meant(self, largest_first: Sequence[MemoryLimits]) -> list[tuple[int, ...]] | None:
        """Give the largest stage, or interleaved pair of stages, to the largest worker, and so on."""
        if len(largest_first) < self.depth:
            return None
        assigned = sorted(map(self.held_with, range(self.depth)), key=lambda stages: -self.memory(stages))
        if all(self.fits(stages, worker) for stages, worker in zip(assigned, largest_first, strict=False)):
            return assigned
        return None

    def _consecutive_stages(self, workers: Sequence[MemoryLimits], evenly: bool) -> list[tuple[int, ...]] | None:
        """Give each worker in turn as many of the next stages as fit, or no more than its even share."""
        assigned = []
        remaining = tuple(self.stages)
        for rank, worker in enumerate(workers):
            count = len(remaining)
            if evenly:
                count = math.ceil(count / (len(workers) - rank))
            while count and not self.fits(remaining[:count], worker):
                count -= 1
            assigned.append(remaining[:count])
            remaining = remaining[count:]
        return None if remaining else assigned


class _Bounds(NamedTuple):
    """A partition of the first blocks. The best sorts first: its costliest stage is cheapest, and it is most even."""

    max_cost: float
    squared_costs: float
    bounds: list[int]


def _best_bounds(blocks: int, costs: Sequence[Callable[[int, int], float]]) -> _Bounds:
    """Partition the blocks by dynamic programming. Each stage's cost is a function of its first block and its end.

    The result's `max_cost` is infinite if every partition has a stage of infinite cost.
    """
    best = {0: _Bounds(0.0, 0.0, [0])}  # by the number of blocks that the stages so far have
    for stage, cost in enumerate(costs):
        last_end = blocks - (len(costs) - 1 - stage)  # Each later stage needs a block.
        extended: dict[int, _Bounds] = {}
        for first, (max_cost, squared_costs, bounds) in best.items():
            for end in range(first + 1, last_end + 1):
                own = cost(first, end)
                if own == math.inf:
                    break
                option = _Bounds(max(max_cost, own), squared_costs + own * own, [*bounds, end])
                if end not in extended or option < extended[end]:
                    extended[end] = option
        best = extended
    return best.get(blocks, _Bounds(math.inf, 0.0, []))


def best_layout(
    model: ModelCosts, stages: int, workers: Sequence[MemoryLimits], options: pb.Partition
) -> Layout | None:
    """Return the layout with the fastest slowest stage that fits these workers, or None."""

    @functools.cache
    def seconds_within(devices: frozenset[tuple[Parallel, int]]) -> Callable[[int, int], float]:
        ranks = [(rank_costs(model, parallel), memory) for parallel, memory in devices]

        def seconds(first: int, end: int) -> float:
            fits = all(rank.memory([(first, end)]) <= memory for rank, memory in ranks)
            return model.seconds(first, end) if fits else math.inf

        return functools.cache(seconds)

    # It is best if any worker can take any stage. Failing that, stages are sized to particular workers.
    largest_first = [(_parallel(worker), worker.memory) for worker in sorted(workers, key=capacity, reverse=True)]
    smallest_for_all = (frozenset(dict(largest_first).items()),) * stages
    padded = largest_first + [largest_first[0]] * stages
    one_each = tuple(frozenset([each]) for each in padded[:stages])
    for limits in dict.fromkeys([smallest_for_all, one_each, one_each[::-1]]):
        found = _best_bounds(len(model.blocks), [seconds_within(each) for each in limits])
        if found.max_cost == math.inf:
            continue
        layout = Layout(model, found.bounds, options)
        if layout.cover(workers):
            return layout
    return None


def interleaved(plain: Layout) -> Layout | None:
    """Return the layout in which each of the same workers has about the same work, as two stages in a V.

    Worker i of p holds stages i and 2p - 1 - i. The result is None if a worker has only one block.
    """
    model = plain.model
    counts = [end - first for first, end in reversed(plain.spans)]  # The first worker has the head.
    if len(counts) < 2 or min(counts) < 2:
        return None
    returning = [count // 2 for count in counts]
    head_blocks = model.head_seconds / model.block_seconds[-1]
    returning[0] = max(1, round((counts[0] - head_blocks) / 2))
    outgoing = [count - back for count, back in zip(counts, returning, strict=True)]
    options = pb.Partition()
    options.CopyFrom(plain.partition)
    options.is_interleaved = True
    return Layout(model, [0, *itertools.accumulate(outgoing + returning[::-1])], options)


def fewest_stages(model: ModelCosts, memory: int) -> int:
    """Return the fewest stages that each fit this memory, provided that each block does."""
    count = 1
    first = 0
    for end in range(2, len(model.blocks) + 1):
        if model.memory([(first, end)]) > memory:
            count += 1
            first = end - 1
    return count


def what_would_fit(model: ModelCosts, stages: int, memories: Sequence[int], parallel: Parallel = ONE_DEVICE) -> str:
    """Tell the user how much memory these stages need, and how many stages and workers would do."""
    model = rank_costs(model, parallel)
    each = "a worker" if parallel.devices == 1 else f"a device with {parallel}"
    blocks = len(model.blocks)
    memory = functools.cache(lambda first, end: model.memory([(first, end)]))
    leanest = _best_bounds(blocks, [memory] * stages)
    stages_per_worker = math.ceil(stages / len(memories))
    need = in_units(leanest.max_cost * stages_per_worker)

    least = in_units(min(memories))
    most = in_units(max(memories))
    have = most if least == most else f"{least} to {most}"

    largest_block = max(memory(block, block + 1) for block in range(blocks))
    if largest_block <= max(memories):
        count = fewest_stages(model, max(memories))
        size = most if parallel.devices == 1 else f"{parallel.devices} x {most}"
        remedy = f"It would fit with stages: {count} and {count} workers of {size}"
    else:
        remedy = f"Even with one block a stage, {each} needs {in_units(largest_block)}"
    return (
        f"the model does not fit: {len(leanest.bounds) - 1} stage(s) on {len(memories)} worker(s) need {need} "
        f"{each}, and they have {have}. {remedy}"
    )


def in_units(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB"
