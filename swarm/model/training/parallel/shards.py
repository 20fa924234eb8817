"""Which values of each tensor a rank stores in training. Every value is stored on exactly one rank.

A rank computes with a slice of a tensor, as the plan says. The ranks that have the same slice store equal flat shards
of it, as in ZeRO. A rank's values keep their order, so any range of a flat tensor is one range of each rank's shard.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.meta_model import EMBEDDING, HEAD, TIED, MetaModel, Part
from swarm.model.parallel.mesh import all_but, coordinates, ranks_along
from swarm.model.parallel.plan import ParallelPlan, Split
from swarm.model.training.lora import A, B
from swarm.settings.parallel import Parallel


class Run(NamedTuple):
    """Consecutive values of a shard, which in the flat whole tensor are rows with gaps between them."""

    shard_start: int
    whole_start: int
    rows: int
    width: int
    stride: int

    @property
    def shard_stop(self) -> int:
        return self.shard_start + self.rows * self.width

    def in_shard(self, values: Tensor, start: int) -> Tensor:
        """View the run in flat values of the shard that begin at `start`."""
        return values[self.shard_start - start : self.shard_stop - start].view(self.rows, self.width)

    def in_whole(self, values: Tensor, start: int) -> Tensor:
        offset = values.storage_offset() + self.whole_start - start
        return values.as_strided((self.rows, self.width), (self.stride, 1), offset)


class Shard:
    """One rank's share of one tensor."""

    def __init__(self, whole: torch.Size, split: Split | None, parallel: Parallel, rank: int) -> None:
        self._split = split
        self.degree = split.degree if split else None
        self._index = coordinates(parallel, rank)[split.degree] if split else 0
        self.compute_shape = split.shape(whole, self._index) if split else whole
        replicas = ranks_along(parallel, rank, all_but(self.degree))
        self.is_gathered = len(replicas) > 1
        self.length = math.ceil(self.compute_shape.numel() / len(replicas))  # The last shards end in zeros.
        self._start = replicas.index(rank) * self.length
        # The flat whole is rows of `_stride` values. The slice has `_width` of each, from `_first` on.
        self._stride = whole[split.dimension :].numel() if split else whole.numel()
        self._width = self.compute_shape[split.dimension :].numel() if split else whole.numel()
        self._first = split.bounds[self._index] * whole[split.dimension + 1 :].numel() if split else 0

    @property
    def stored_shape(self) -> torch.Size:
        return torch.Size([self.length]) if self.is_gathered else self.compute_shape

    def take(self, whole: Tensor) -> Tensor:
        """Return a copy of what the rank stores of a tensor."""
        own = self._split.take(whole, self._index) if self._split else whole
        flat = own.reshape(-1)[self._start : self._start + self.length]
        return functional.pad(flat, (0, self.length - len(flat))).view(self.stored_shape)

    def _count_before(self, position: int) -> int:
        """Return how many of the slice's values come before a position in the flat whole."""
        rows, column = divmod(position, self._stride)
        return rows * self._width + min(max(column - self._first, 0), self._width)

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Yield the shard's part of a range of the flat whole."""
        position = max(self._count_before(start), self._start)
        end = min(self._count_before(stop), self._start + self.length)
        while position < end:
            row, column = divmod(position, self._width)
            whole_rows = 0 if column else (end - position) // self._width
            width = self._width if whole_rows else min(self._width - column, end - position)
            whole_start = row * self._stride + self._first + column
            yield Run(position - self._start, whole_start, max(1, whole_rows), width, self._stride)
            position += max(1, whole_rows) * width


def shard_of(plan: ParallelPlan, name: str, shape: torch.Size, rank: int) -> Shard:
    """Return a rank's share of one of the model's tensors, or of a LoRA factor."""
    return Shard(shape, _split_of(plan, name), plan.parallel, rank)


def _split_of(plan: ParallelPlan, name: str) -> Split | None:
    """The factor on a layer's split side is split with it, and the other is whole."""
    for factor, dimension in ((A, 1), (B, 0)):
        if name.endswith(factor):
            split = plan.splits.get(name.removesuffix(factor) + ".weight")
            return split if split and split.dimension == dimension else None
    return plan.splits.get(name)


def gathered_bytes(
    meta_model: MetaModel, parallel: Parallel, parts: Sequence[Part], dtype: torch.dtype, is_trained: bool
) -> int:
    """Return the most that a rank holds of these parts beyond its shards: gathered weights and unreduced gradients."""
    if parallel.devices == 1:
        return 0
    plan = ParallelPlan(meta_model, parallel)
    blocks = []
    others = 0
    for part in parts:
        shards = [shard_of(plan, name, shape, parallel.devices - 1) for name, shape in part.shapes.items()]
        size = sum(shard.compute_shape.numel() for shard in shards if shard.is_gathered)
        if part.name in (EMBEDDING, HEAD, TIED):
            others += size
        else:
            blocks.append(size)
    in_use = sum(sorted(blocks)[-2:])
    weights = dtype.itemsize * (in_use if parallel.shards_weights else sum(blocks)) + 4 * others
    return weights + (4 * (in_use + others) if is_trained else 0)
