"""A parameter group that is spread over a device group's ranks, and is read and written as if it were whole.

So buckets, transfers and checkpoints are the same for every layout. Whole values pass through the leader's host memory.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swarm.model.meta_model import Part
from swarm.model.parallel.plan import ParallelPlan
from swarm.model.training.parallel.shards import Run, Shard, shard_of
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.training.group.rank_params import (
    ASIDE,
    GRADIENTS,
    REDUCED,
    BufferName,
    RankParams,
    read_snapshot,
    stored_parts,
    take_snapshot,
)
from swarm.worker.training.state.buffers import Buffer, Snapshot
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.flat_state import WEIGHTS, StatePlacement, aligned


class _Share(NamedTuple):
    """What one rank stores of a range of the whole: a range of its own buffers, and the runs in it."""

    where: slice
    runs: list[Run]


class _RankMap:
    """Finds a range of the whole flat buffer in one rank's."""

    def __init__(self, parts: Sequence[Part], shards: dict[str, Shard]) -> None:
        self._shards = list(shards.values())
        self._sizes = [shape.numel() for part in parts for shape in part.shapes.values()]
        self._whole_starts = _starts(self._sizes)
        self._own_starts = _starts([shard.length for shard in self._shards])

    def share_of(self, where: slice) -> _Share:
        runs = []
        first = max(0, bisect.bisect_right(self._whole_starts, where.start) - 1)
        for index in range(first, bisect.bisect_left(self._whole_starts, where.stop)):
            start = self._whole_starts[index]
            for run in self._shards[index].runs(
                max(0, where.start - start), min(self._sizes[index], where.stop - start)
            ):
                own_start = self._own_starts[index] + run.shard_start
                runs.append(run._replace(shard_start=own_start, whole_start=start + run.whole_start))
        return _Share(slice(runs[0].shard_start, runs[-1].shard_stop) if runs else slice(0, 0), runs)


def _starts(sizes: Sequence[int]) -> list[int]:
    """Return where tensors of these sizes start in a `FlatState`."""
    starts = []
    position = 0
    for size in sizes:
        starts.append(position)
        position += aligned(size)
    return starts


def _assemble(where: slice, shares: Sequence[_Share], stored: Sequence[Tensor]) -> Tensor:
    whole = torch.zeros(where.stop - where.start)
    for share, values in zip(shares, stored, strict=True):
        for run in share.runs:
            run.in_whole(whole, where.start).copy_(run.in_shard(values, share.where.start))
    return whole


class _Spread:
    """The ranks' shards of a parameter group, and where each value of the whole lies among them."""

    def __init__(
        self,
        group: DeviceGroup,
        plan: ParallelPlan,
        parts: Sequence[Part],
        settings: TrainSettings,
        placement: StatePlacement,
    ) -> None:
        self.group = group
        shapes = {name: shape for part in parts for name, shape in part.shapes.items()}
        ranks = range(group.parallel.devices)
        shards = [{name: shard_of(plan, name, shape, rank) for name, shape in shapes.items()} for rank in ranks]
        self._maps = [_RankMap(parts, own) for own in shards]
        dtypes = {name: placement.compute_dtype(name) for name in shapes}
        portable = replace(placement, compute_dtype=dtypes.__getitem__)
        parts_by_rank = [stored_parts(parts, own) for own in shards]
        self.ranks = group.create(RankParams, parts_by_rank, settings, portable)

    def shares_of(self, where: slice) -> list[_Share]:
        return [each.share_of(where) for each in self._maps]

    def run_on(self, where: slice, function: Callable[..., None], *arguments: Any) -> None:
        """Have each rank call a function with its own part of a range."""
        shares = self.shares_of(where)
        self.ranks.run_each(function, [(share.where, *arguments) if share.runs else None for share in shares])


class _SpreadBuffer(Buffer):
    def __init__(self, spread: _Spread, name: BufferName) -> None:
        self._spread = spread
        self.name = name
        self.writes = 0

    def read(self, where: slice) -> Tensor:
        shares = self._spread.shares_of(where)
        arguments = [(self.name, share.where) if share.runs else None for share in shares]
        stored = self._spread.ranks.ask(RankParams.read, arguments)
        return _assemble(where, [share for share in shares if share.runs], stored)

    def write(self, where: slice, values: Tensor) -> None:
        whole = values.cpu().contiguous()
        arguments: list[tuple | None] = []
        for share in self._spread.shares_of(where):
            stored = torch.zeros(share.where.stop - share.where.start)
            for run in share.runs:
                run.in_shard(stored, share.where.start).copy_(run.in_whole(whole, where.start))
            arguments.append((self.name, share.where, stored) if share.runs else None)
        self._spread.ranks.run_each(RankParams.write, arguments)
        self.writes += 1

    def snapshot(self, where: slice) -> Snapshot:
        """Each rank copies its own share now. They are put together only when they are read."""
        spread = self._spread
        shares = spread.shares_of(where)
        copies = spread.group.create(take_snapshot, spread.ranks, self.name, [share.where for share in shares])
        return lambda: _assemble(where, shares, copies.ask(read_snapshot))


class GroupParams(FlatParams):
    """It has no parameters of its own, and of its constants only the model's stored buffers."""

    def __init__(
        self,
        group: DeviceGroup,
        plan: ParallelPlan,
        parts: Sequence[Part],
        settings: TrainSettings,
        placement: StatePlacement,
    ) -> None:
        self._plan = plan
        self._spread = _Spread(group, plan, parts, settings, placement)
        self.ranks = self._spread.ranks
        self._updates = 0
        super().__init__(parts, settings, replace(placement, device=torch.device("cpu")))

    @property
    def version(self) -> int:
        return self._whole_weights.writes + self._updates

    def _new_weights(self) -> Buffer:
        self._whole_weights = _SpreadBuffer(self._spread, WEIGHTS)
        return self._whole_weights

    def _new_slot(self, slot: str, settings: TrainSettings) -> Buffer:
        return _SpreadBuffer(self._spread, 1 + settings.slots.index(slot))

    def _new_gradients(self) -> Buffer:
        return _SpreadBuffer(self._spread, GRADIENTS)

    def _new_reduce_buffer(self) -> Buffer:
        return _SpreadBuffer(self._spread, REDUCED)

    def put_constant(self, name: str, value: Any) -> None:
        ranks = range(self.ranks.count)
        if isinstance(value, nn.Parameter):
            shards = [shard_of(self._plan, name, value.shape, rank).take(value.detach()) for rank in ranks]
            self.ranks.run_each(RankParams.put_constant, [(name, shard, True) for shard in shards])
        else:
            self.constants[name] = value
            self.ranks.run(RankParams.put_constant, name, value, False)

    def snapshot(self, row: Buffer, where: slice) -> Snapshot:
        return row.snapshot(where)

    def empty_accumulator(self, where: slice) -> None:
        self._spread.run_on(where, RankParams.empty_accumulator)

    def gradient_norms(self) -> Tensor:
        return self.ranks.run(RankParams.gradient_norms)

    @contextmanager
    def accumulating_aside(self, keep: bool) -> Iterator[Buffer]:
        self.ranks.run(RankParams.begin_aside, keep)
        try:
            yield _SpreadBuffer(self._spread, ASIDE)
        finally:
            self.ranks.run(RankParams.end_aside)

    def update(self, where: slice, update: pb.Update, settings: TrainSettings) -> None:
        assert isinstance(self.sum, _SpreadBuffer)
        self._spread.run_on(where, RankParams.update, self.sum.name, update, settings)
        self._updates += 1
