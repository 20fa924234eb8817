"""Where to cut a model, and what each stage then costs in time and memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from swarm.errors import InputError
from swarm.wire import swarm_pb2 as pb


class Part(NamedTuple):
    name: str
    size: int  # parameters


@dataclass(frozen=True)
class ModelCosts:
    """A model as the scheduler sees it. Seconds and activations are those of one microbatch."""

    front: tuple[Part, ...]
    blocks: tuple[Part, ...]
    back: tuple[Part, ...]
    tied: tuple[Part, ...]
    block_seconds: tuple[float, ...]
    head_seconds: float
    block_activation_bytes: tuple[int, ...]
    head_activation_bytes: int
    bytes_per_parameter: int

    def parts(self, first: int, end: int) -> tuple[Part, ...]:
        """Those of blocks [first, end), without the tied ones."""
        return self.front * (first == 0) + self.blocks[first:end] + self.back * (end == len(self.blocks))

    def seconds(self, first: int, end: int) -> float:
        return sum(self.block_seconds[first:end]) + self.head_seconds * (end == len(self.blocks))

    def memory(self, spans: Sequence[tuple[int, int]]) -> int:
        """The least with which one worker can hold these spans: their state, and one microbatch in one of them."""
        last = len(self.blocks)
        tied = self.tied if any(first == 0 or end == last for first, end in spans) else ()
        size = sum(part.size for span in spans for part in self.parts(*span)) + sum(part.size for part in tied)
        activations = (
            sum(self.block_activation_bytes[a:b]) + self.head_activation_bytes * (b == last) for a, b in spans
        )
        return size * self.bytes_per_parameter + max(activations, default=0)


def stage_count(cut: pb.Cut) -> int:
    return len(cut.bounds) - 1


def groups_of(cut: pb.Cut, stages: Iterable[int]) -> list[int]:
    """The parameter groups behind some stages: one each, and one more, numbered after them, for tied tensors."""
    groups, count = sorted(stages), stage_count(cut)
    return [*groups, count] if cut.tied and (0 in groups or count - 1 in groups) else groups


class Layout:
    def __init__(self, model: ModelCosts, bounds: Sequence[int], precision: str) -> None:
        self.model = model
        self.spans = list(itertools.pairwise(bounds))
        self.stages = range(len(self.spans))
        self.cut = pb.Cut(bounds=bounds, tied=bool(model.tied) and len(self.spans) > 1, precision=precision)
        self.seconds = [model.seconds(*span) for span in self.spans]
        self.group_parts = [model.parts(*span) for span in self.spans]
        if self.cut.tied:
            self.group_parts.append(model.tied)
        else:
            self.group_parts[0] += model.tied
        self.group_sizes = [sum(part.size for part in parts) for parts in self.group_parts]
        self._memory: dict[tuple[int, ...], int] = {}

    def memory(self, stages: Iterable[int]) -> int:
        key = tuple(sorted(stages))
        if key not in self._memory:
            self._memory[key] = self.model.memory([self.spans[stage] for stage in key])
        return self._memory[key]

    def cover(self, memories: Sequence[int]) -> list[tuple[int, ...]] | None:
        """The stages of each worker such that every stage is held once, or None. Spare workers get none."""
        largest_first = sorted(range(len(memories)), key=lambda worker: -memories[worker])
        held: list[tuple[int, ...]] = [()] * len(memories)
        if len(memories) >= len(self.stages):
            neediest_first = sorted(self.stages, key=lambda stage: -self.memory([stage]))
            for worker, stage in zip(largest_first, neediest_first, strict=False):
                held[worker] = (stage,)
            if all(self.memory(stages) <= memory for stages, memory in zip(held, memories, strict=True)):
                return held
        for evenly in (True, False):
            left = list(self.stages)
            for rank, worker in enumerate(largest_first):
                count = math.ceil(len(left) / (len(memories) - rank)) if evenly else len(left)
                while count and self.memory(left[:count]) > memories[worker]:
                    count -= 1
                held[worker], left = tuple(left[:count]), left[count:]
            if not left:
                return held
        return None


def _best_bounds(blocks: int, stages: int, cost: Callable[[int, int, int], float]) -> tuple[float, list[int]]:
    """The cut whose dearest stage is cheapest, and among those the most even. `cost` takes stage, first and end."""
    best = {0: (0.0, 0.0, [0])}
    for stage in range(stages):
        reached: dict[int, tuple[float, float, list[int]]] = {}
        for first, (worst, squares, bounds) in best.items():
            for end in range(first + 1, blocks - (stages - 1 - stage) + 1):
                own = cost(stage, first, end)
                option = max(worst, own), squares + own * own, [*bounds, end]
                reached[end] = min(option, reached.get(end, option))
        best = reached
    return best[blocks][0], best[blocks][2]


def plan_layout(model: ModelCosts, stages: int | None, memories: Sequence[int], precision: str) -> Layout:
    """The fastest cut that fits these workers: into `stages`, or else into the fewest."""
    blocks, largest_first = len(model.blocks), sorted(memories, reverse=True)
    memory = functools.cache(lambda first, end: model.memory([(first, end)]))
    seconds = functools.cache(model.seconds)

    def fitting(count: int) -> Layout | None:
        own_limits = (largest_first + largest_first[:1] * count)[:count]
        # Best of all, any worker can take any stage; failing that, stages are sized to particular workers.
        for limits in dict.fromkeys([(largest_first[-1],) * count, tuple(own_limits), tuple(own_limits[::-1])]):

            def cost(stage: int, first: int, end: int, limits: tuple[int, ...] = limits) -> float:
                return seconds(first, end) if memory(first, end) <= limits[stage] else math.inf

            worst, bounds = _best_bounds(blocks, count, cost)
            if worst < math.inf and (layout := Layout(model, bounds, precision)).cover(memories):
                return layout
        return None

    counts = [stages] if stages else range(1, min(blocks, len(memories)) + 1)
    if layout := next(filter(None, map(fitting, counts)), None):
        return layout
    raise InputError(_what_would_fit(blocks, counts[-1], largest_first, memory))


def _what_would_fit(blocks: int, stages: int, memories: Sequence[int], memory: Callable[[int, int], int]) -> str:
    need, bounds = _best_bounds(blocks, stages, lambda _, first, end: memory(first, end))
    need *= math.ceil(stages / len(memories))
    count, first = 1, 0
    for end in range(2, blocks + 1):
        if memory(first, end) > memories[0]:
            count, first = count + 1, end - 1
    smallest = max(memory(block, block + 1) for block in range(blocks))
    remedy = (
        f"It would fit with stages: {count} and {count} workers of {in_units(memories[0])}"
        if smallest <= memories[0]
        else f"Even with one block a stage, a worker needs {in_units(smallest)}"
    )
    have = " to ".join(dict.fromkeys(map(in_units, (memories[-1], memories[0]))))
    return (
        f"the model does not fit: {len(bounds) - 1} stage(s) on {len(memories)} worker(s) need {in_units(need)} "
        f"a worker, and they have {have}. {remedy}; a smaller microbatch_size or data.seq_len also helps"
    )


def in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
