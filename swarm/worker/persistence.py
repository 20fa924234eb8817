"""Filling a worker's groups from the model or a checkpoint, and writing them out."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property

from torch import Tensor

from swarm.errors import DamagedCheckpoint, SwarmError, describe
from swarm.model.skeleton import Part, Skeleton
from swarm.model.weights import Naming, Pretrained, Seeded
from swarm.settings import Settings
from swarm.storage.checkpoints import SLOT_SEPARATOR, Shard, read_shard, write_shard
from swarm.storage.folder import Folder, retrying
from swarm.wire import swarm_pb2 as pb
from swarm.worker.groups import Group
from swarm.worker.supplies import Supplies


class Persistence:
    def __init__(
        self, settings: Settings, skeleton: Skeleton, report: Callable[[pb.Saved], None], supplies: Supplies
    ) -> None:
        self._settings, self._skeleton, self._report, self._supplies = settings, skeleton, report, supplies
        self._naming = Naming(skeleton)
        self._suffixes = ["", *(SLOT_SEPARATOR + slot for slot in settings.optimizer.slots)]  # by row of the state
        supplies.prepare(settings.output)  # importing a store's client is slow
        self._newest_save = 0

    @cached_property
    def _origin(self) -> Pretrained | Seeded:
        settings = self._settings
        if settings.init == "random":
            return Seeded(self._skeleton, settings.seed)
        return Pretrained(self._skeleton, self._supplies.model(settings.model, settings.revision))

    def load_constants(self, group: Group) -> None:
        for part in group.parts.values():
            if part.constants:
                group.constants |= {name: value.to(group.state.device) for name, value in self._origin.constants(part)}

    def load(self, group: Group, load: pb.Load) -> None:
        shards = {shard.part: Shard(part=shard.part, size=shard.size, sha256=shard.sha256) for shard in load.shards}
        for part in group.parts.values():
            if not load.checkpoint:
                group.fill(0, self._origin.tensors(part))
            elif part.name in shards:
                self._load_shard(group, part, self._supplies.checkpoint_to_read(load), shards[part.name])
            else:
                raise SwarmError(f"checkpoint {load.checkpoint} has no part {part.name}")

    @retrying
    def _load_shard(self, group: Group, part: Part, folder: Folder, shard: Shard) -> None:
        stream = read_shard(folder, shard)
        missing = {(row, name) for row in range(len(self._suffixes)) for name in part.shapes}
        try:
            for suffix, run in itertools.groupby(stream, lambda item: "".join(item[0].partition(SLOT_SEPARATOR)[1:])):
                row = self._suffixes.index(suffix)
                tensors = self._naming.to_model((name.removesuffix(suffix), tensor) for name, tensor in run)
                missing -= {(row, name) for name in group.fill(row, tensors)}
        except DamagedCheckpoint:
            raise
        except Exception:
            deque(stream, 0)  # if damage is the cause, the hash at the end says so
            raise
        if missing:
            raise SwarmError(f"checkpoint {folder.url} lacks {min(missing)[1]}")

    def save(self, groups: Iterable[Group], save: pb.Save) -> None:
        self._newest_save = save.save
        wanted = [(group, part) for group in groups for part in group.parts.values() if part.name in save.parts]
        snapshots = {part.name: self._snapshot(group, part) for group, part in wanted}
        threading.Thread(target=self._write, args=(save, snapshots), name="checkpoint", daemon=True).start()

    @staticmethod
    def _snapshot(group: Group, part: Part) -> list[dict[str, Tensor]]:
        rows = [{name: group.view(name, row).to("cpu", copy=True) for name in part.shapes} for row in group.state]
        rows[0] |= {name: group.constants[name].cpu() for name in part.constants if name in group.constants}
        return rows

    def _write(self, save: pb.Save, snapshots: dict[str, list[dict[str, Tensor]]]) -> None:
        def stop_if_superseded() -> None:
            if self._newest_save != save.save:
                raise SwarmError("a later checkpoint replaces this one")

        saved = pb.Saved(save=save.save)
        try:
            folder = self._supplies.checkpoint_to_write(save)
            for part in list(snapshots):
                rows = zip(self._suffixes, map(self._naming.to_stored, snapshots.pop(part)), strict=True)
                tensors = {name + suffix: tensor for suffix, row in rows for name, tensor in row.items()}
                saved.shards.add(**write_shard(folder, part, tensors, stop_if_superseded).model_dump())
        except Exception as error:
            saved.error = describe(error)
        self._report(saved)
