"""A worker's parameter groups: their all-reduce, optimizer step, state transfers and checkpoints."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from swarm.errors import SwarmError
from swarm.model.meta_model import TIED, Part
from swarm.model.training.lora import trained_parts
from swarm.scheduling.sketches import ROUNDING
from swarm.scheduling.training.planning.layout import groups_of, stage_count
from swarm.scheduling.training.step.optimizer_shards import numbers_in
from swarm.scheduling.training.worker.interfaces import Bucket, Later, MalformedMessage, Piece
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import Deferred, Outgoing
from swarm.worker.role import WorkerServices
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.device_clock import read_later
from swarm.worker.training.payloads import expect_tensor
from swarm.worker.training.sketch import sketch
from swarm.worker.training.state.buffers import Buffer, chunks
from swarm.worker.training.state.checkpoint import ShardCheckpointer
from swarm.worker.training.state.error_feedback import ErrorFeedback
from swarm.worker.training.state.flat_params import FlatParams, squared_norms
from swarm.worker.training.state.flat_state import StatePlacement, compute_dtype
from swarm.worker.training.state.in_backward import InBackwardParams, is_block
from swarm.worker.training.state.part_copies import PartCopy, pieces_of, write_rows
from swarm.worker.training.state.sparse_updates import TopKUpdates, shared_rows

_CHUNK = 1 << 22


def _outgoing(group: FlatParams, count: int, read: Callable[[], Tensor]) -> Outgoing:
    """A snapshot that may be on disk stays there while it waits for the link."""
    may_be_on_disk = group.placement.offload == "disk" or group.placement.device.type != "cpu"
    return Deferred(4 * count, read) if may_be_on_disk else read()


def _length(where: slice) -> int:
    return where.stop - where.start


def _transferred_rows(group: FlatParams, settings: TrainSettings) -> list[Buffer]:
    """A joiner gets the weights and the optimizer state. Sharded state follows in the next all-reduce instead."""
    if settings.fragments:
        return shared_rows(group, settings)
    return group.rows[:1] if group.placement.shards else group.rows


class _Recipe(NamedTuple):
    """Two groups that are alike in these can stand for each other."""

    parts: tuple[str, ...]
    precision: str
    offload: str
    shards: int
    in_backward: bool

    @classmethod
    def of(cls, partition: pb.Partition, group: int, parts: Sequence[str]) -> "_Recipe":
        shards = partition.shards[group] if partition.shards else 0
        return cls(tuple(parts), partition.precision, partition.offload, shards, partition.in_backward)


class ParameterStore:
    """The real `Parameters` of `swarm.scheduling.training.worker.interfaces`."""

    def __init__(self, context: TrainingContext, device: torch.device, services: WorkerServices) -> None:
        self._context = context
        self._device = device
        self._services = services
        self._trained = trained_parts(context.meta_model, context.settings.lora)
        self._checkpointer = ShardCheckpointer(context, services)
        self._feedback: dict[FlatParams, ErrorFeedback] = {}
        self._shares: Mapping[int, float] = {}  # There are some only in a synchronisation after local steps.
        self._rounded: set[FlatParams] = set()  # These groups were sent in 8 bits in this attempt.
        self.groups: dict[int, FlatParams] = {}
        self._made_as = WeakKeyDictionary[FlatParams, _Recipe]()
        self.is_elementwise = context.settings.optimizer.is_elementwise
        self.sparse = TopKUpdates(context, self._locate)

    def load(self, load: pb.Load) -> None:
        groups = groups_of(load.partition, load.stages)
        self.allocate(load.partition, groups)
        for group in groups:
            if load.partition.shards:
                self.keep_shards(group, numbers_in(load.shard_masks.get(group, b"")))
            self._checkpointer.load(self.groups[group], load)

    def load_copies(self, load: pb.Load, held: Sequence[int], copies: Mapping[str, PartCopy]) -> None:
        """A group that does not change stays as it is. The others pass through the host, to leave the device room."""
        partition = load.partition
        wanted = {number: self._part_names(partition, number) for number in groups_of(partition, load.stages)}
        earlier = {self._made_as[group]: group for group in (self.groups[number] for number in held)}
        recipes = {number: _Recipe.of(partition, number, names) for number, names in wanted.items()}
        self.groups = {number: earlier.pop(recipe) for number, recipe in recipes.items() if recipe in earlier}
        missing = [number for number in wanted if number not in self.groups]
        names = [name for number in missing for name in wanted[number]]
        is_same_precision = all(recipe.precision == partition.precision for recipe in earlier)
        pieces, constants = self._set_aside(earlier.values(), names, is_same_precision)
        earlier.clear()
        self.retain(list(self.groups))

        self.allocate(partition, missing, constants)
        for number in missing:
            if partition.shards:
                self.keep_shards(number, numbers_in(load.shard_masks.get(number, b"")))
            group = self.groups[number]
            for part in group.parts:
                if part not in pieces and part not in copies:
                    raise SwarmError(f"told to load a copy of {part} that it does not have")
                for piece in pieces.pop(part, None) or copies[part].pieces(_CHUNK):
                    write_rows(group, part, piece.start, piece.read())
                self._services.note_progress()

    def _set_aside(
        self, groups: Collection[FlatParams], parts: Sequence[str], with_constants: bool
    ) -> tuple[dict[str, list[Piece]], dict[str, Any]]:
        """Return what these groups have of some parts: snapshots of their state, and their constants."""
        pieces = {}
        constants = {}
        model_parts = [self._context.meta_model.parts[part] for part in parts if with_constants]
        names = {name for part in model_parts for name in (*part.shapes, *part.constants)}
        for group in groups:
            for part in group.parts.keys() & parts:
                pieces[part] = pieces_of(group, part, group.whole, group.rows, _CHUNK, is_snapshot=True)
            constants.update({name: group.constants[name] for name in group.constants.keys() & names})
        return pieces, constants

    def allocate(
        self, partition: pb.Partition, groups: Sequence[int], constants: Mapping[str, Any] | None = None
    ) -> None:
        settings = self._context.settings
        meta_model = self._context.meta_model
        folder = self._services.file_access.scratch(settings.offload.folder)
        narrow = functools.partial(compute_dtype, meta_model, partition.precision)
        for number in groups:
            names = self._part_names(partition, number)
            recipe = _Recipe.of(partition, number, names)
            placement = StatePlacement(self._device, partition.offload, folder, recipe.shards, narrow)
            parts = [self._trained[name] for name in names if name in self._trained]
            if partition.in_backward and any(map(is_block, parts)):
                self.groups[number] = InBackwardParams(parts, settings, placement, self._services.note_progress)
            else:
                self.groups[number] = self._new_group(parts, placement)
                if partition.in_backward:  # The tied tensors keep a gradient and a reduce buffer.
                    self.groups[number].extra_bytes = 8 * self.groups[number].size
            self._made_as[self.groups[number]] = recipe
            self._checkpointer.load_constants(self.groups[number], names, partition.precision, constants or {})

    def _new_group(self, parts: Sequence[Part], placement: StatePlacement) -> FlatParams:
        return FlatParams(parts, self._context.settings, placement)

    def _part_names(self, partition: pb.Partition, group: int) -> list[str]:
        if group == stage_count(partition):
            return [TIED]
        names = self._context.meta_model.parts_of(*partition.bounds[group : group + 2])
        return [name for name in names if not (partition.tied and name == TIED)]

    def retain(self, groups: Sequence[int]) -> None:
        """Free every other group."""
        self.groups = {number: self.groups[number] for number in groups}
        self._rounded = set()
        self._feedback = {group: errors for group, errors in self._feedback.items() if group in self.groups.values()}

    def keep_shards(self, group: int, shards: Collection[int]) -> None:
        self.groups[group].keep(set(shards))

    def empty_accumulators(self) -> None:
        for group in self.groups.values():
            group.empty_accumulator(group.whole)

    def _locate(self, bucket: Bucket) -> tuple[FlatParams, slice]:
        group = self.groups[bucket.group]
        return group, group.range(bucket)

    # The all-reduce.

    def begin_reduce(self, shares: Mapping[int, float]) -> None:
        self._shares = shares
        self._rounded = set()

    def _feedback_of(self, group: FlatParams, where: slice) -> ErrorFeedback | None:
        """Return the error feedback of a range that travels in 8 bits. With local steps, only synchronisations do."""
        settings = self._context.settings
        is_local_step = settings.local_steps and not self._shares
        if settings.compression.gradients != "int8" or is_local_step or not _length(where):
            return None
        self._rounded.add(group)
        if group not in self._feedback:
            self._feedback[group] = ErrorFeedback(group)
        return self._feedback[group]

    def _own(self, number: int, where: slice) -> Tensor:
        group = self.groups[number]
        return group.drift(where).mul_(self._shares[number]) if self._shares else group.gradients.read(where)

    def sum_alone(self, group: int) -> Tensor:
        held = self.groups[group]
        if not self._shares:
            held.sum = held.gradients
            return held.gradient_norms()
        norms = [torch.zeros(1, device=held.placement.home)]
        for where in chunks(held.whole, _CHUNK):
            drift = self._own(group, where)
            held.use_buffer().write(where, drift)
            norms.append(squared_norms(drift))
        return torch.cat(norms)

    def total(self, squared_norms: Sequence[Tensor]) -> Later[float]:
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)  # An offloaded group's may be on the host.
        for norms in squared_norms:
            by_device[norms.device].append(norms)
        reads = [read_later(torch.cat(norms)) for norms in by_device.values()]
        return lambda: sum(read().double().sum().item() for read in reads)

    def contribution(self, bucket: Bucket) -> Outgoing:
        group, where = self._locate(bucket)
        own = self._own(bucket.group, where)
        if feedback := self._feedback_of(group, where):
            return feedback.round(where, feedback.corrected(where, own))[0]
        return own

    def add_to_sum(self, bucket: Bucket, contribution: Any, is_first: bool) -> None:
        group, where = self._locate(bucket)
        expect_tensor(contribution, (_length(where),))
        buffer = group.use_buffer()
        total = contribution if is_first else buffer.read(where).add_(contribution.to(group.placement.home))
        buffer.write(where, total)

    def finish_sum(self, bucket: Bucket, with_state: bool) -> tuple[Outgoing, Tensor]:
        group, where = self._locate(bucket)
        own = self._own(bucket.group, where).to(group.placement.home)
        total = group.use_buffer().read(where).add_(own)[None]
        payload: Outgoing = total
        if feedback := self._feedback_of(group, where):
            payload, total = feedback.round(where, feedback.corrected(where, total))
        group.sum.write(where, total[0])
        if with_state:
            payload = torch.stack([total[0].cpu(), *(row.read(where).cpu() for row in group.rows)])
        return payload, squared_norms(total[0])

    def put_sum(self, bucket: Bucket, payload: Any, with_state: bool = False) -> None:
        group, where = self._locate(bucket)
        state_rows = group.rows if with_state else []
        expect_tensor(payload, (1 + len(state_rows), _length(where)))
        if with_state:
            self._check_close(group, where, payload[1:])
        for row, values in zip([group.use_buffer(), *state_rows], payload, strict=True):
            row.write(where, values)

    def _check_close(self, group: FlatParams, where: slice, state: Tensor) -> None:
        """Replicas on unlike devices resynchronise, but a peer must not slip in other weights that way."""
        if self._context.settings.optimizer.magnifies_rounding:
            return  # No bound holds, which is why such a run takes only workers that it trusts.
        # State in 8 bits, and Lion's signs, can turn rounding into more.
        is_smooth = self._context.settings.optimizer.name not in ("adamw8bit", "lion")
        tolerance = ROUNDING * (0.1 if is_smooth else 10)
        for theirs, row in zip(state, _transferred_rows(group, self._context.settings), strict=False):
            own = row.read(where).cpu()
            if not (theirs - own).norm() <= tolerance * own.norm():
                raise MalformedMessage("weights that differ by more than rounding")

    # The update.

    def prepare_update(self, bucket: Bucket, update: pb.Update) -> Tensor:
        group, where = self._locate(bucket)
        return group.prepare_update(where, update, self._context.settings)[None]

    def apply(self, groups: Sequence[int], update: pb.Update) -> None:
        for number in groups:
            group = self.groups[number]
            if not update.skip:
                self._update(group, update)
            was_rounded = group in self._rounded
            if was_rounded and not update.skip:
                self._feedback[group].commit()
            elif was_rounded or update.kind != pb.Update.LOCAL:  # Its errors are stale, or at another scale.
                self._feedback.pop(group, None)
            group.empty_accumulator(group.whole)

    def _update(self, group: FlatParams, update: pb.Update) -> None:
        settings = self._context.settings
        if not group.placement.shards:
            group.update(group.whole, update, settings)
            return
        for number in range(group.placement.shards):
            where = group.shard(number)
            if number in group.kept:
                group.update(where, update, settings)
            else:  # The reduce buffer has the weights that the shard's primary prepared.
                group.rows[0].write(where, group.sum.read(where))

    # State transfers and checkpoints.

    def copy_state(self, bucket: Bucket) -> Outgoing:
        group, where = self._locate(bucket)
        snapshots = [group.snapshot(row, where) for row in _transferred_rows(group, self._context.settings)]
        return _outgoing(group, len(snapshots) * _length(where), lambda: torch.stack([read() for read in snapshots]))

    def put_state(self, bucket: Bucket, payload: Any) -> None:
        group, where = self._locate(bucket)
        rows = _transferred_rows(group, self._context.settings)
        expect_tensor(payload, (len(rows), _length(where)))
        if not torch.isfinite(payload[0]).all():
            raise MalformedMessage("weights that are not finite")
        for row, values in zip(rows, payload, strict=True):
            row.write(where, values)
        if self._context.settings.fragments:  # It starts at the anchor, with an inner optimizer that has no state.
            group.rows[0].write(where, payload[0])

    def copy_sum(self, bucket: Bucket) -> Outgoing:
        group, where = self._locate(bucket)
        snapshot = group.snapshot(group.rows[0] if group.placement.shards else group.sum, where)
        return _outgoing(group, _length(where), snapshot)

    def apply_bucket(self, bucket: Bucket, update: pb.Update, gradient: Any) -> None:
        if update.skip:
            return
        group, where = self._locate(bucket)
        expect_tensor(gradient, (_length(where),))
        if group.placement.shards:  # With sharded state, a donor sends the new weights.
            group.rows[0].write(where, gradient)
            return
        group.sum = group.gradients  # The accumulator is idle until the group is held.
        group.sum.write(where, gradient)
        if self.is_elementwise or bucket.number == bucket.total - 1:
            updated = where if self.is_elementwise else group.whole
            group.update(updated, update, self._context.settings)
            group.empty_accumulator(updated)

    def save(self, save: pb.Save) -> None:
        self._checkpointer.save(self.groups, save)

    # Copies.

    def part_names(self, groups: Sequence[int]) -> list[str]:
        return [part for number in groups for part in self.groups[number].parts]

    def take_pieces(self, order: pb.SendCopies.Order, size: int) -> list[Piece]:
        pieces = []
        for group in self.groups.values():
            rows = [group.sum] if order.is_gradient else group.rows
            for part in filter(group.parts.__contains__, order.parts):
                for number in numbers_in(order.mask):
                    where = group.range(Bucket(0, number, order.buckets))
                    pieces += pieces_of(group, part, where, rows, size, is_snapshot=True)
        return pieces

    # Spot checks.

    def sketch(self, bucket: Bucket, payload: Tensor) -> tuple[list[float], float]:
        _, where = self._locate(bucket)
        values = payload[0] if payload.ndim > 1 else payload
        return sketch(values, where.start).tolist(), self.total([squared_norms(values)])()

    def sketch_state(self, bucket: Bucket, seed: int) -> list[float]:
        group, where = self._locate(bucket)
        rows = _transferred_rows(group, self._context.settings)
        return torch.cat([sketch(row.read(where), where.start, seed).cpu() for row in rows]).tolist()
