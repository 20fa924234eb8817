"""The weights and optimizer state of some parts, laid end to end in flat buffers, and their update."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from swarm.model.common import DTYPES
from swarm.model.meta_model import MetaModel, Part
from swarm.scheduling.training.worker.interfaces import Bucket
from swarm.settings import Optimizer, TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.host_memory import has_room_for_snapshot
from swarm.worker.training.state.buffers import (
    ALIGNMENT,
    Buffer,
    DenseBuffer,
    DiskBuffer,
    Int8Buffer,
    ShardedBuffer,
    Snapshot,
    SnapshotFile,
    chunks,
)
from swarm.worker.training.state.optimizers import factor_count, is_hidden_matrix, outer_step, step

# These are indexes into `FlatParams.rows`.
WEIGHTS = 0
FACTORS = 1  # with Adafactor
_MOMENTUM = 1  # with Muon
ANCHOR = -2  # With DiLoCo, this row has the weights of the last outer step.
OUTER_MOMENTUM = -1

_CPU = torch.device("cpu")
# Work that makes temporary copies goes in smaller chunks than work that does not.
_IN_PLACE_CHUNK = 1 << 26
COPIED_CHUNK = 1 << 20
_GPU_COPIED_CHUNK = 1 << 23  # A GPU would be done with smaller ones before the next kernel is launched.


def aligned(count: int) -> int:
    """Round up to the alignment, with which an update vectorises, and rounds, alike on a bucket and on the whole."""
    return math.ceil(count / ALIGNMENT) * ALIGNMENT


def _padded_length(shape: torch.Size, is_factored: bool) -> int:
    """Return the room that a tensor takes in every row. A thin matrix has more Adafactor state than values."""
    return aligned(max(shape.numel(), factor_count(shape)) if is_factored else shape.numel())


def _with_decay(optimizer: Optimizer, decays: bool) -> Optimizer:
    return optimizer if decays else optimizer.model_copy(update={"weight_decay": 0.0})


def compute_dtype(meta_model: MetaModel, precision: str, name: str) -> torch.dtype:
    """Return the type in which a device may hold a tensor. Linear layers and experts round theirs for every product."""
    is_matrix = name in meta_model.aliases and (meta_model.is_matrix(name) or meta_model.is_stack(name))
    return DTYPES[precision] if is_matrix else torch.float32


@dataclass(frozen=True)
class StatePlacement:
    """Where a parameter group's state lies."""

    device: torch.device
    offload: str  # This is "host", "disk", or empty for the device.
    folder: Path  # for offloading to disk
    shards: int  # ZeRO-1 divides the optimizer state into this many. It is 0 if every replica has all of it.
    compute_dtype: Callable[[str], torch.dtype]  # The device may hold the named tensor so, if its master is offloaded.

    @property
    def home(self) -> torch.device:
        """The device that computes the updates."""
        return _CPU if self.offload else self.device

    def new_buffer(self, size: int, dtype: torch.dtype = torch.float32, is_sharded: bool = False) -> Buffer:
        """Return a buffer of zeros in the place where the state lies."""
        if self.offload == "disk":
            return DiskBuffer(size, dtype, self.folder)
        if is_sharded:
            return ShardedBuffer(self.home, dtype)
        return DenseBuffer(torch.zeros(size, device=self.home, dtype=dtype))


class FlatState:
    """`rows` has one buffer for the weights, then one for each of `TrainSettings.slots`.

    A tensor starts at the same offset in every row, and lies to the start of its part alike in any group.
    """

    sum: Buffer  # An update takes its gradient from here.

    def __init__(self, parts: Sequence[Part], settings: TrainSettings, placement: StatePlacement) -> None:
        self.parts = {part.name: part for part in parts}
        self.placement = placement
        self.is_factored = settings.optimizer.name == "adafactor"
        self._starts: dict[str, int] = {}
        self._shapes: dict[str, torch.Size] = {}
        self.size = 0
        for part in parts:
            for name, shape in part.shapes.items():
                self._starts[name] = self.size
                self._shapes[name] = shape
                self.size += _padded_length(shape, self.is_factored)
        self.whole = slice(0, self.size)
        self._muon_matrices: list[str] = []
        if settings.optimizer.name == "muon":
            self._muon_matrices = [name for part in parts for name in part.shapes if is_hidden_matrix(part, name)]

        self.rows: list[Buffer] = [self._new_weights(), *(self._new_slot(slot, settings) for slot in settings.slots)]
        self._spool: Callable[[], SnapshotFile | None] = lambda: None  # a weak reference

    @staticmethod
    def length_of(part: Part, settings: TrainSettings) -> int:
        return sum(_padded_length(shape, settings.optimizer.name == "adafactor") for shape in part.shapes.values())

    def _new_weights(self) -> Buffer:
        return self.placement.new_buffer(self.size)

    def _new_slot(self, slot: str, settings: TrainSettings) -> Buffer:
        placement = self.placement
        is_sharded = bool(placement.shards)
        if slot == "factors":
            factors = ShardedBuffer(placement.home, torch.float32)
            factors.keep([self.slice_of(name, FACTORS) for name in self._shapes])
            return factors
        if slot == "exp_avg_sq" and self._muon_matrices and placement.offload != "disk":
            moments = ShardedBuffer(placement.home, torch.float32)  # Only AdamW's tensors have a second moment.
            moments.keep([self._room_of(name) for name in self._shapes if name not in self._muon_matrices])
            return moments
        if settings.optimizer.name == "adamw8bit" and slot in settings.optimizer.slots:
            codes = placement.new_buffer(self.size, torch.uint8, is_sharded)
            scales = placement.new_buffer(self.size // ALIGNMENT, torch.float32, is_sharded)
            return Int8Buffer(codes, scales, is_signed=slot == "exp_avg")
        return placement.new_buffer(self.size, torch.float32, is_sharded)

    # Slices.

    def slice_of(self, name: str, row: int = WEIGHTS) -> slice:
        """Return where a tensor's values lie in a row."""
        start = self._starts[name]
        shape = self._shapes[name]
        length = factor_count(shape) if self.is_factored and row == FACTORS else shape.numel()
        return slice(start, start + length)

    def _room_of(self, name: str) -> slice:
        """Return where a tensor lies, with its padding."""
        start = self._starts[name]
        return slice(start, start + _padded_length(self._shapes[name], self.is_factored))

    def slice_of_part(self, part: Part) -> slice:
        """Return where all of a part's tensors lie, with their padding."""
        names = list(part.shapes)
        return slice(self._starts[names[0]], self._room_of(names[-1]).stop)

    def range(self, bucket: Bucket) -> slice:
        """Return where a bucket lies. Buckets are aligned, and as equal as that allows."""
        blocks = self.size // ALIGNMENT
        first = blocks * bucket.number // bucket.total
        end = blocks * (bucket.number + 1) // bucket.total
        return slice(first * ALIGNMENT, end * ALIGNMENT)

    def snapshot(self, row: Buffer, where: slice) -> Snapshot:
        """Do as `Buffer.snapshot` does, but keep the copy on disk if the state is there or a GPU's host is full."""
        if self.placement.offload != "disk" and self._has_room_for_snapshot(4 * (where.stop - where.start)):
            return row.snapshot(where)
        file = self._spool()
        if file is None:
            file = SnapshotFile(self.placement.folder)
            self._spool = weakref.ref(file)
        return file.snapshot(row, where)

    def _has_room_for_snapshot(self, size: int) -> bool:
        return self.placement.device.type == "cpu" or has_room_for_snapshot(size)

    # Updates.

    def _read(self, buffer: Buffer, where: slice, copy: bool = False) -> Tensor:
        """Read values onto the device that computes the updates."""
        return buffer.read(where).to(self.placement.home, copy=copy)

    def update(self, where: slice, update: pb.Update, settings: TrainSettings) -> None:
        """Apply an update to a slice, which uses up the sum there. One that is not elementwise takes whole parts."""
        if update.kind in (pb.Update.AVERAGE, pb.Update.OUTER):
            for chunk in chunks(where, COPIED_CHUNK):
                self._synchronise(chunk, update, settings)
        elif settings.optimizer.is_elementwise:
            for run, optimizer in self._runs(where, settings.optimizer):
                for chunk in chunks(run, self._step_chunk(settings)):
                    self._step_slice(chunk, update, optimizer)
        else:
            for name in [name for name, start in self._starts.items() if where.start <= start < where.stop]:
                optimizer = _with_decay(settings.optimizer, settings.optimizer.decays(name))
                if self.is_factored or name in self._muon_matrices:
                    self._step_tensor(name, update, optimizer)
                    continue
                for chunk in chunks(self._room_of(name), self._step_chunk(settings)):
                    self._step_slice(chunk, update, optimizer)

    def _runs(self, where: slice, optimizer: Optimizer) -> Iterator[tuple[slice, Optimizer]]:
        """Divide a slice where `no_decay` begins or ends, and yield each run with the settings that apply to it."""
        if where.start == where.stop:
            return
        if not (optimizer.no_decay and optimizer.weight_decay):
            yield where, optimizer
            return
        for decays, names in itertools.groupby(self._shapes, optimizer.decays):
            rooms = list(map(self._room_of, names))
            run = slice(max(where.start, rooms[0].start), min(where.stop, rooms[-1].stop))
            if run.start < run.stop:
                yield run, _with_decay(optimizer, decays)

    def _step_chunk(self, settings: TrainSettings) -> int:
        """Return how many weights the optimizer updates at a time."""
        if not self.placement.offload and settings.optimizer.name in ("adamw", "sgd"):
            return _IN_PLACE_CHUNK
        return _GPU_COPIED_CHUNK if self.placement.home.type == "cuda" else COPIED_CHUNK

    def _step_slice(self, where: slice, update: pb.Update, optimizer: Optimizer) -> None:
        rows = self.rows[: 1 + len(optimizer.slots)]  # This leaves out the outer optimizer's.
        values = [self._read(row, where) for row in rows]
        weights, *slots = values
        step(weights, slots, self._read(self.sum, where), update, optimizer)
        for row, updated in zip(rows, values, strict=True):
            row.write(where, updated)

    def _step_tensor(self, name: str, update: pb.Update, optimizer: Optimizer) -> None:
        where = self.slice_of(name)
        shape = self._shapes[name]
        gradient = self._read(self.sum, where)
        weights = self._read(self.rows[WEIGHTS], where)
        row = FACTORS if self.is_factored else _MOMENTUM
        state = self._read(self.rows[row], self.slice_of(name, row))
        step(weights.view(shape), [state], gradient.view(shape), update, optimizer)
        self.rows[WEIGHTS].write(where, weights)
        self.rows[row].write(self.slice_of(name, row), state)

    def _synchronise(self, where: slice, update: pb.Update, settings: TrainSettings) -> None:
        """Give the weights DiLoCo's outer step, or the replicas' average. The sum is their mean drift."""
        mean_drift = self._read(self.sum, where)
        anchor = self._read(self.rows[ANCHOR], where)
        if update.kind == pb.Update.AVERAGE:
            self.rows[WEIGHTS].write(where, anchor - mean_drift)
            return
        assert settings.local_steps
        momentum = self._read(self.rows[OUTER_MOMENTUM], where)
        outer_step(anchor, momentum, mean_drift, settings.local_steps)
        self.rows[WEIGHTS].write(where, anchor)
        self.rows[ANCHOR].write(where, anchor)
        self.rows[OUTER_MOMENTUM].write(where, momentum)
