"""Filling a worker's parameter groups from the model or a checkpoint, and writing them out. See docs/checkpoints.md.

A key in a checkpoint's file is a tensor's name, then its optimizer slot unless it is the weights, then an offset if it
is only a flat slice of the tensor. Whole tensors have the names and shapes of the model's own files.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from swarm.errors import DamagedCheckpoint, InputError, SwarmError
from swarm.model.common import DTYPES
from swarm.model.meta_model import Part
from swarm.model.training.lora import first_values, freeze
from swarm.model.weight_names import NamedTensors, WeightNameMapper
from swarm.model.weights import Pretrained, RandomInit
from swarm.scheduling.training.step.optimizer_shards import numbers_in, part_of
from swarm.storage.checkpoints import SLOT_SEPARATOR, ShardFile, read_shard, write_shard
from swarm.storage.folder import Folder, retrying
from swarm.storage.store_errors import explain_store_error
from swarm.wire import swarm_pb2 as pb
from swarm.worker.role import WorkerServices
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.state.buffers import ALIGNMENT, Snapshot, chunks
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.flat_state import ANCHOR, FACTORS, WEIGHTS, aligned

_CHUNK = 1 << 22
_WEIGHTS_SLOT = ""

FileSnapshot = Callable[[], dict[str, Tensor]]  # Any thread may call it, for the tensors of one file.
_ValueCounts = Counter[tuple[int, str]]  # by row and tensor


class ShardCheckpointer:
    """Loads a worker's parameter groups, and saves its files of a checkpoint in the background."""

    def __init__(self, context: TrainingContext, services: WorkerServices) -> None:
        settings = context.settings
        meta_model = context.meta_model
        self._context = context
        self._meta_model = meta_model
        self._services = services
        self._file_access = services.file_access
        self._name_mapper = None if settings.lora else WeightNameMapper(meta_model)
        self._slots = [_WEIGHTS_SLOT, *settings.slots]  # by row
        self._file_access.prepare(settings.output)  # Importing a store's client is slow.
        self._newest_save = 0
        self._unwritten: dict[str, FileSnapshot] = {}  # The newest save's snapshots, by file.

    # Loading.

    @cached_property
    def _initial_weights(self) -> Pretrained | RandomInit:
        settings = self._context.settings
        if settings.init == "random":
            return RandomInit(self._meta_model, settings.seed)
        return Pretrained(self._meta_model, self._file_access.model(settings.model, settings.revision))

    def load_constants(
        self, group: FlatParams, parts: Sequence[str], precision: str, loaded: Mapping[str, Any]
    ) -> None:
        """Load what is not trained: the model's stored buffers and, with LoRA, its frozen weights.

        The parts that are among the `loaded` constants already are not read again.
        """
        lora = self._context.settings.lora
        device = group.placement.device
        dtype = DTYPES[precision]
        for part_name in parts:
            part = self._meta_model.parts[part_name]
            if own := {name: loaded[name] for name in (*part.shapes, *part.constants) if name in loaded}:
                group.constants |= own
            elif lora:
                for name, weight in self._initial_weights.narrow_tensors(part):
                    if not group.trains(name):
                        group.put_constant(name, freeze(self._meta_model, name, weight, device, dtype, lora.quantize))
                    self._services.note_progress()
            elif part.constants:
                for name, tensor in self._initial_weights.constants(part):
                    group.put_constant(name, tensor.to(device))

    def load(self, group: FlatParams, load: pb.Load) -> None:
        """Load what is trained, from the checkpoint if there is one."""
        if load.checkpoint:
            for part in group.parts.values():
                self._load_part(group, part, load)
        else:
            self._initialise(group)

    def _initialise(self, group: FlatParams) -> None:
        settings = self._context.settings
        for part in group.parts.values():
            base = self._initial_weights
            if settings.lora:
                assert isinstance(base, Pretrained)
                tensors = first_values(part, settings.seed, settings.lora, base)
            else:
                tensors = base.tensors(part)
            _put_tensors(group, part, WEIGHTS, tensors)
        if settings.local_steps:
            for where in chunks(group.whole, _CHUNK):
                group.rows[ANCHOR].write(where, group.rows[WEIGHTS].read(where))

    def _load_part(self, group: FlatParams, part: Part, load: pb.Load) -> None:
        folder = self._file_access.checkpoint_to_read(load)
        loaded = _ValueCounts()
        for shard in load.shards:
            if part_of(shard.part) == part.name:
                file = ShardFile(part=shard.part, size=shard.size, sha256=shard.sha256)
                loaded += self._load_file(group, part, folder, file)
        for row, slot in enumerate(self._slots):
            for name in part.shapes:
                where = group.slice_of(name, row)
                if loaded[row, name] != where.stop - where.start:
                    raise SwarmError(f"checkpoint {folder.url} lacks {name} {slot}".strip())

    @retrying
    def _load_file(self, group: FlatParams, part: Part, folder: Folder, file: ShardFile) -> _ValueCounts:
        stream = read_shard(folder, file)
        loaded = _ValueCounts()
        try:
            # The tensors of a slot go together, since several stored ones may make up one of the model's.
            for (slot, offset), entries in itertools.groupby(stream, lambda entry: _slot_and_offset(entry[0])):
                row = self._slots.index(slot)
                tensors: NamedTensors = ((_tensor_name(key), tensor) for key, tensor in entries)
                if offset is not None:
                    loaded += _put_slices(group, row, tensors, offset)
                    continue
                if self._name_mapper:
                    tensors = self._name_mapper.to_model(tensors)
                loaded += _put_tensors(group, part, row, tensors)
        except DamagedCheckpoint:
            raise
        except Exception:
            for _ in stream:  # If damage is the cause, the check of the hash at the end says so.
                pass
            raise
        return loaded

    # Saving.

    def save(self, groups: Mapping[int, FlatParams], save: pb.Save) -> None:
        """Take the snapshots now, and write them on another thread. This cancels an earlier save."""
        self._newest_save = save.save
        self._unwritten.clear()  # A write that is stuck would hold them for ever.
        snapshots: dict[str, FileSnapshot] = {}
        self._unwritten = snapshots
        for number, group in groups.items():
            for file in save.parts:
                part = group.parts.get(part_of(file))
                if part is None:
                    continue
                if file == part.name:
                    snapshots[file] = self._snapshot_part(group, part)
                else:
                    shards = numbers_in(save.shard_masks.get(number, b""))
                    snapshots[file] = self._snapshot_shards(group, part, shards)
        threading.Thread(target=self._write, args=(save, snapshots), name="checkpoint", daemon=True).start()

    def _snapshot_part(self, group: FlatParams, part: Part) -> FileSnapshot:
        """Snapshot a part's weights and, unless it is sharded, its optimizer state."""
        whole = group.slice_of_part(part)
        within: dict[str, slice] = {}
        for name in part.shapes:
            where = group.slice_of(name)
            within[name] = slice(where.start - whole.start, where.stop - whole.start)

        rows = [WEIGHTS] if group.placement.shards else list(range(len(group.rows)))
        factors = {}
        if group.is_factored:  # Factors lack their tensor's shape, so they are stored as flat slices.
            rows.remove(FACTORS)
            for name in part.shapes:
                values = group.rows[FACTORS].read(group.slice_of(name, FACTORS))
                factors[_key(name, self._slots[FACTORS], 0)] = values.to("cpu", copy=True)
        snapshots = {self._slots[row]: group.snapshot(group.rows[row], whole) for row in rows}
        constants = {name: group.constants[name].cpu() for name in part.constants if name in group.constants}

        def read() -> dict[str, Tensor]:
            stored = {}
            for slot, snapshot in snapshots.items():
                flat = snapshot()
                tensors = {name: flat[where].view(part.shapes[name]) for name, where in within.items()}
                if slot == _WEIGHTS_SLOT:
                    tensors.update(constants)
                if self._name_mapper:
                    tensors = self._name_mapper.to_stored(tensors)
                for name, tensor in tensors.items():
                    stored[_key(name, slot)] = tensor
            return stored | factors

        return read

    def _snapshot_shards(self, group: FlatParams, part: Part, shards: Iterable[int]) -> FileSnapshot:
        """Snapshot the slices of a part's optimizer state that lie in these ZeRO-1 shards."""
        slices: dict[str, tuple[Snapshot, int]] = {}  # Each has its length without padding.
        for number in shards:
            shard = group.shard(number)
            for name in part.shapes:
                tensor = group.slice_of(name)
                start = max(shard.start, tensor.start)
                stop = min(shard.stop, tensor.stop)
                if start >= stop:
                    continue
                for row in range(1, len(group.rows)):
                    key = _key(name, self._slots[row], start - tensor.start)
                    snapshot = group.snapshot(group.rows[row], slice(start, aligned(stop)))
                    slices[key] = (snapshot, stop - start)
        return lambda: {key: snapshot()[:length] for key, (snapshot, length) in slices.items()}

    def _write(self, save: pb.Save, snapshots: dict[str, FileSnapshot]) -> None:
        def stop_if_superseded() -> None:
            if self._newest_save != save.save:
                raise SwarmError("a later checkpoint replaces this one")

        def between_chunks() -> None:
            stop_if_superseded()
            self._services.note_saved_chunk()

        def take(name: str) -> dict[str, Tensor]:
            snapshot = snapshots.pop(name, None)
            stop_if_superseded()
            assert snapshot
            return snapshot()

        saved = pb.Saved(save=save.save)
        try:
            folder = self._file_access.checkpoint_to_write(save)
            for name in list(snapshots):
                # No variable holds a snapshot or its tensors, so their memory is free as soon as they are written.
                file = write_shard(folder, name, take(name), between_chunks)
                saved.shards.add(part=file.part, size=file.size, sha256=file.sha256)
        except Exception as error:
            saved.error = explain_store_error(error, f"writing the checkpoint of step {save.step}")
        snapshots.clear()
        self._services.report(saved)


def _key(name: str, slot: str, offset: int | None = None) -> str:
    fields = [name]
    if slot != _WEIGHTS_SLOT:
        fields.append(slot)
    if offset is not None:
        fields.append(str(offset))
    return SLOT_SEPARATOR.join(fields)


def _tensor_name(key: str) -> str:
    return key.split(SLOT_SEPARATOR)[0]


def _slot_and_offset(key: str) -> tuple[str, int | None]:
    fields = key.split(SLOT_SEPARATOR)
    slot = fields[1] if len(fields) > 1 else _WEIGHTS_SLOT
    offset = int(fields[2]) if len(fields) > 2 else None
    return slot, offset


def _put_tensors(group: FlatParams, part: Part, row: int, tensors: NamedTensors) -> _ValueCounts:
    """Write whole tensors into a row. Those that the part does not train are skipped."""
    written = _ValueCounts()
    for name, tensor in tensors:
        shape = part.shapes.get(name)
        if shape is None:
            continue
        if shape != tensor.shape:
            raise InputError(f"{name} is stored as {list(tensor.shape)}, but the config says {list(shape)}")
        group.put(name, row, tensor)
        written[row, name] = tensor.numel()
    return written


def _put_slices(group: FlatParams, row: int, slices: NamedTensors, offset: int) -> _ValueCounts:
    """Write flat slices into a row, each at this offset within its tensor."""
    written = _ValueCounts()
    for name, values in slices:
        where = group.slice_of(name, row)
        is_inside = offset >= 0 and where.start + offset + values.numel() <= where.stop
        if offset % ALIGNMENT or not is_inside:
            raise SwarmError(f"a checkpoint has optimizer state that does not fit {name}")
        group.put(name, row, values, offset)
        written[row, name] += values.numel()
    return written
