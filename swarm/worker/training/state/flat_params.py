"""A parameter group laid end to end in flat buffers, so that updating, reducing and transferring it are all slices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.meta_model import Part
from swarm.model.training.stage import trainable
from swarm.scheduling.training.worker.interfaces import Bucket
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.training.sketch import sketch
from swarm.worker.training.state.buffers import (
    Buffer,
    DenseBuffer,
    MasterCopyBuffer,
    ShardedBuffer,
    chunks,
)
from swarm.worker.training.state.flat_state import ANCHOR, COPIED_CHUNK, WEIGHTS, FlatState, StatePlacement, aligned
from swarm.worker.training.state.optimizers import step

_SKETCHED_CHUNK = 1 << 26


def squared_norms(flat: Tensor) -> Tensor:
    """Return those of short runs, to be summed in double precision. One long fp32 sum would lose digits."""
    runs = flat.split(1 << 16 if flat.is_cpu else 1 << 26)
    return torch.stack([torch.dot(run, run) for run in runs])


class _CountingBuffer(Buffer):
    """A buffer that counts the writes to another."""

    def __init__(self, inner: Buffer) -> None:
        self._inner = inner
        self.nbytes = inner.nbytes
        self.writes = 0

    def read(self, where: slice) -> Tensor:
        return self._inner.read(where)

    def write(self, where: slice, values: Tensor) -> None:
        self._inner.write(where, values)
        self.writes += 1


class FlatParams(FlatState):
    """A parameter group that is being trained: its state, the parameters over it, and their gradient accumulator."""

    extra_bytes = 0  # It has these on the device beyond what `parameter_bytes` counts.

    def __init__(self, parts: Sequence[Part], settings: TrainSettings, placement: StatePlacement) -> None:
        super().__init__(parts, settings, placement)
        self.kept: set[int] = set()  # the shards of the optimizer state that this replica has
        self._reduce_buffer: Buffer | None = None
        self.constants: dict[str, Any] = {}  # the model's stored buffers, and its frozen weights
        self.parameters: dict[str, Any] = {}
        self.gradients = self._new_gradients()
        # The reduced gradient is in the reduce buffer or, if the group has no other replica, in the accumulator.
        self.sum = self.gradients

    def _new_gradients(self) -> Buffer:
        """Make the accumulator, and the parameters whose gradients add up in it."""
        self.accumulator = torch.zeros(self.size, device=self.placement.device)
        for name in self._shapes:
            # `.data` has a version counter of its own: autograd must not mind a write to another part of the buffer.
            value = self._compute_weights.read(self.slice_of(name)).view(self._shapes[name]).data
            self.parameters[name] = trainable(value, self._gradient(name, self.accumulator))
        self._ends = {id(parameter): aligned(self.slice_of(name).stop) for name, parameter in self.parameters.items()}
        return DenseBuffer(self.accumulator)

    @property
    def version(self) -> int:
        """A number that rises whenever the weights change."""
        return self._weights.writes

    def _new_weights(self) -> Buffer:
        weights, self._compute_weights = self._new_masters_and_copies()
        self._weights = _CountingBuffer(weights)
        return self._weights

    def _new_masters_and_copies(self) -> tuple[Buffer, Buffer]:
        """Return the master weights and those that the device computes with.

        They are one buffer, unless the masters are offloaded and narrower copies save memory on the device.
        """
        placement = self.placement
        dtypes = {name: placement.compute_dtype(name) for name in self._shapes}
        if not placement.offload or set(dtypes.values()) == {torch.float32}:
            weights = DenseBuffer(torch.zeros(self.size, device=placement.device))
            return weights, weights
        copies = ShardedBuffer(placement.device, torch.float32)
        for name, shape in self._shapes.items():
            copies.segments[self._starts[name]] = torch.zeros(
                shape.numel(), device=placement.device, dtype=dtypes[name]
            )
        return MasterCopyBuffer(placement.new_buffer(self.size), copies), copies

    def end_of(self, parameter: Tensor) -> int | None:
        """Return where a parameter ends in every row, or None if it is not this group's."""
        return self._ends.get(id(parameter))

    def shard(self, number: int) -> slice:
        return self.range(Bucket(0, number, self.placement.shards))

    # State.

    def keep(self, shards: set[int]) -> None:
        """Keep only these shards of the optimizer state. New ones start at zero."""
        self.kept = shards
        slices = [self.shard(number) for number in shards]
        for row in self.rows[1:]:
            row.keep(slices)

    def trains(self, name: str) -> bool:
        return name in self._shapes

    def put_constant(self, name: str, value: Any) -> None:
        self.constants[name] = value

    def put(self, name: str, row: int, values: Tensor, offset: int = 0) -> None:
        """Write a tensor into a row, or a flat slice of it that starts at an aligned `offset`."""
        position = self._starts[name] + offset
        flat = values.reshape(-1)
        for where in chunks(slice(0, len(flat)), COPIED_CHUNK):
            chunk = flat[where].float()
            padded = functional.pad(chunk, (0, aligned(len(chunk)) - len(chunk)))
            self.rows[row].write(slice(position, position + len(padded)), padded)
            position += len(chunk)

    # Gradients.

    def empty_accumulator(self, where: slice) -> None:
        self.accumulator[where].zero_()

    def gradient_norms(self) -> Tensor:
        """Return squared norms that add up to the accumulator's."""
        return squared_norms(self.accumulator)

    def _gradient(self, name: str, flat: Tensor) -> Tensor:
        return flat[self.slice_of(name)].view(self._shapes[name]).data

    def _point_gradients_at(self, flat: Tensor) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = self._gradient(name, flat)

    def use_buffer(self) -> Buffer:
        """Make the reduce buffer the place of the sum, and return it. It is allocated at its first use."""
        if self._reduce_buffer is None:
            self._reduce_buffer = self._new_reduce_buffer()
        self.sum = self._reduce_buffer
        return self.sum

    def _new_reduce_buffer(self) -> Buffer:
        return self.placement.new_buffer(self.size)

    @contextmanager
    def accumulating_aside(self, keep: bool) -> Iterator[Buffer]:
        """Have gradients go into an empty buffer, and afterwards into the accumulator if `keep`.

        This borrows the reduce buffer.
        """
        # With offloading, the device has no room for a second accumulator.
        accumulating = self._accumulating_with_backup if self.placement.offload else self._accumulating_in_buffer
        with accumulating(keep) as aside:
            yield DenseBuffer(aside)

    def sketch_of(self, gradients: Buffer) -> Tensor:
        ranges = list(chunks(self.whole, _SKETCHED_CHUNK)) or [self.whole]
        return torch.stack([sketch(gradients.read(where), where.start) for where in ranges]).sum(0)

    @contextmanager
    def _accumulating_in_buffer(self, keep: bool) -> Iterator[Tensor]:
        aside = self.use_buffer().read(self.whole).zero_()
        try:
            self._point_gradients_at(aside)
            yield aside
        finally:
            self._point_gradients_at(self.accumulator)
        if keep:
            self.accumulator.add_(aside)

    @contextmanager
    def _accumulating_with_backup(self, keep: bool) -> Iterator[Tensor]:
        """Move the accumulated gradients to the offloaded buffer, and add them back afterwards."""
        backup = self.use_buffer()
        accumulator = self.accumulator
        for where in chunks(self.whole, COPIED_CHUNK):
            backup.write(where, accumulator[where])
        try:
            yield accumulator.zero_()
        finally:
            if not keep:
                accumulator.zero_()
            for where in chunks(self.whole, COPIED_CHUNK):
                accumulator[where] += backup.read(where).to(accumulator.device)

    def drift(self, where: slice) -> Tensor:
        """Return DiLoCo's outer gradient: how far the local steps have taken the weights from the anchor."""
        return self.rows[ANCHOR].read(where) - self._read(self.rows[WEIGHTS], where)

    def prepare_update(self, where: slice, update: pb.Update, settings: TrainSettings) -> Tensor:
        """Return the weights that `update` would give, and change nothing."""
        gradient = self._read(self.sum, where, copy=True)
        weights, *slots = (self._read(row, where, copy=True) for row in self.rows)
        for run, optimizer in self._runs(where, settings.optimizer):
            own = slice(run.start - where.start, run.stop - where.start)
            step(weights[own], [slot[own] for slot in slots], gradient[own], update, optimizer)
        return weights
