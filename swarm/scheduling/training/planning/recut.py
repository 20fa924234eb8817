"""A better cut of the model for the workers that a run has now, at their measured speeds."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from swarm.scheduling.training.planning.cost_model import ModelCosts
from swarm.scheduling.training.planning.group_costs import rank_costs
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.planning.replicas import SAFE_REPLICAS, WorkerSpec
from swarm.scheduling.training.planning.step_model import StepModel
from swarm.settings.parallel import Parallel
from swarm.wire import swarm_pb2 as pb

_WITHOUT_REDUNDANCY = 1.15  # A cut in which some stage has one replica counts as this much slower.
_BISECTIONS = 30
_ENOUGH_VOLUNTEERS = 3  # Among this many volunteers, spot checks can tell which one is wrong.

Held = list[tuple[int, ...]]  # the stages of each worker


class Cut(NamedTuple):
    layout: Layout
    held: Held
    seconds: float  # A step should take this long.

    @property
    def replicas(self) -> list[int]:
        return [sum(stage in stages for stages in self.held) for stage in self.layout.stages]

    @property
    def cost(self) -> float:
        return self.seconds * (_WITHOUT_REDUNDANCY if min(self.replicas) < SAFE_REPLICAS else 1)


class Recutter:
    """Estimates cuts for some workers, which are in the order of their first blocks so that few blocks move."""

    def __init__(
        self, layout: Layout, workers: Sequence[WorkerSpec], held: Held, microbatches: int, all_reduce_bytes: float
    ) -> None:
        self._layout = layout
        self._workers = workers
        self._microbatches = microbatches
        self._all_reduce_bytes = all_reduce_bytes
        self.current = self._estimate(layout, held)

    def _estimate(self, layout: Layout, held: Held) -> Cut:
        placed = [(worker, stages) for worker, stages in zip(self._workers, held, strict=True) if stages]
        step = StepModel(layout, placed, self._microbatches)
        seconds = sum(step.pipeline_seconds()) + step.all_reduce_seconds(self._all_reduce_bytes, may_overlap=True)
        return Cut(layout, held, seconds + step.update_seconds())

    def best(self, is_stage_count_fixed: bool) -> Cut | None:
        """Return the best cut with other bounds than the current one, if any fits."""
        cuts = []
        for held in self._assignments(is_stage_count_fixed):
            stages = 1 + max(map(max, filter(None, held)))
            bounds = balanced_bounds(self._layout.model, stages, self._workers, held)
            if bounds is None or bounds == list(self._layout.partition.bounds):
                continue
            options = pb.Partition()
            options.CopyFrom(self._layout.partition)
            options.is_interleaved = options.is_interleaved and held is self.current.held
            layout = Layout(self._layout.model, bounds, options)
            if all(layout.fits(stages, worker) for worker, stages in zip(self._workers, held, strict=True) if stages):
                cuts.append(self._estimate(layout, held))
        if self._layout.partition.shards:  # The memory of a replica was planned for its share of the optimizer state.
            cuts = [
                cut for cut in cuts if min(cut.replicas) * self._layout.model.shard_share >= min(2, min(cut.replicas))
            ]
        cuts = list(filter(self._is_as_well_checked, cuts))
        return min(cuts, key=lambda cut: (cut.cost, len(cut.layout.stages)), default=None)

    def _is_as_well_checked(self, cut: Cut) -> bool:
        return all(map(operator.ge, self._trust(cut), self._trust(self.current)))

    def _trust(self, cut: Cut) -> Iterator[float]:
        """Yield for each block how many volunteers check each other on it, or infinity if the fleet holds it."""
        for stage, (first, end) in enumerate(cut.layout.spans):
            holders = [worker for worker, stages in zip(self._workers, cut.held, strict=True) if stage in stages]
            has_fleet = not all(worker.is_volunteer for worker in holders)
            yield from [math.inf if has_fleet else min(len(holders), _ENOUGH_VOLUNTEERS)] * (end - first)

    def _assignments(self, is_stage_count_fixed: bool) -> Iterator[Held]:
        yield self.current.held
        workers = len(self._workers)
        stages = len(self._layout.stages)
        depth = self._layout.depth
        # Over slow links, one stage fewer may gain nothing where two stages, with no middle one, gain much.
        free_counts = {1, 2, depth - 1, depth, depth + 1, workers // 2, workers}
        counts = {stages} if is_stage_count_fixed else free_counts
        for count in sorted(counts):
            if 1 <= count <= min(workers, len(self._layout.model.blocks)):
                yield [(rank * count // workers,) for rank in range(workers)]


def balanced_bounds(model: ModelCosts, stages: int, workers: Sequence[WorkerSpec], held: Held) -> list[int] | None:
    """Return the bounds with which the slowest stage is fastest, or None if the stages' workers lack the memory."""
    speeds = [0.0] * stages
    memories: list[dict[Parallel, float]] = [{} for _ in range(stages)]  # the least of each kind of replica
    for worker, own in zip(workers, held, strict=True):
        for stage in own:
            speeds[stage] += 1 / (worker.pace * len(own))
            least = memories[stage].get(worker.parallel, math.inf)
            memories[stage][worker.parallel] = min(least, worker.memory / len(own))

    seconds = functools.cache(model.seconds)

    @functools.cache
    def has_room(stage: int, first: int, end: int) -> bool:
        return all(rank_costs(model, kind).memory([(first, end)]) <= room for kind, room in memories[stage].items())

    def within(limit: float) -> list[int] | None:
        bounds = [0]
        for stage in range(stages):
            first = bounds[-1]
            last_end = len(model.blocks) - (stages - 1 - stage)  # Each later stage needs a block.

            def fits(end: int, first: int = first, stage: int = stage) -> bool:
                return seconds(first, end) <= limit * speeds[stage] and has_room(stage, first, end)

            ends = list(itertools.takewhile(fits, range(first + 1, last_end + 1)))
            if not ends:
                return None
            bounds.append(ends[-1])
        return bounds if bounds[-1] == len(model.blocks) else None

    low, high = 0.0, 2 * model.seconds(0, len(model.blocks)) / min(speeds)
    best = within(high)
    for _ in range(_BISECTIONS if best else 0):
        middle = (low + high) / 2
        if bounds := within(middle):
            best, high = bounds, middle
        else:
            low = middle
    return best
