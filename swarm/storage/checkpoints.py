"""Checkpoints: shards that are never rewritten, and a manifest written last. See docs/checkpoints.md."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pydantic
from torch import Tensor

from swarm.errors import DamagedCheckpoint, InputError
from swarm.storage.folder import Folder, retrying
from swarm.storage.safetensors_io import BadTensorFile, HashingFile, read_tensors, write_tensors

FORMAT = 1
MANIFEST = "manifest.json"
_BEST = "best.json"
SLOT_SEPARATOR = "@"  # Optimizer state is stored as `<tensor name>@<state key>`.
_NAME = re.compile(r"step-(\d+)-g(\d+)-(\d+)")


class ShardFile(pydantic.BaseModel):
    """A manifest's entry for the file that holds one part of the model."""

    part: str = pydantic.Field(pattern=r"^[\w-]+$")
    size: int
    sha256: str

    @property
    def file(self) -> str:
        return f"{self.part}.safetensors"


class Manifest(pydantic.BaseModel):
    """What a checkpoint holds, and how far the run had come."""

    format: int = FORMAT
    run: str
    progress: dict[str, Any]
    shards: list[ShardFile]
    settings: dict[str, Any]
    data_fingerprint: str

    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()


class BestMark(pydantic.BaseModel):
    """A checkpoint has this beside its manifest if its held-out loss was the lowest so far. The newest is the best."""

    loss: pydantic.FiniteFloat
    fingerprint: str  # That of the held-out data and the objective.


class CheckpointId(NamedTuple):
    """The name of a checkpoint's folder.

    It sorts oldest first: a later generation outranks a higher step, which it may have rolled back.
    """

    generation: int
    attempt: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:08d}-g{self.generation}-{self.attempt}"

    @classmethod
    def parse(cls, text: str) -> "CheckpointId | None":
        match = _NAME.fullmatch(text)
        if not match:
            return None
        step, generation, attempt = map(int, match.groups())
        return cls(generation, attempt, step)

    @classmethod
    def of(cls, save: int, step: int) -> "CheckpointId":
        """The number of a save has the generation in its upper 32 bits, and the attempt in the lower."""
        generation, attempt = divmod(save, 1 << 32)
        return cls(generation, attempt, step)


class Rewind(pydantic.BaseModel):
    """The latest return to a checkpoint that the user chose. It abandons every earlier generation's but `kept`."""

    step: int
    kept: list[str]
    skip_batches: list[str]  # The setting as it was then.
    generation: int = 0  # That of the coordinator which went back. It is 0 until the output records it.
    is_requested: bool = True  # Whether every start since has had the same `checkpoint.resume_from`.
    has_stepped: bool = False  # Until a step is taken from it, workers may still hold the abandoned weights.


@retrying
def write_shard(folder: Folder, part: str, tensors: Mapping[str, Tensor], between: Callable[[], None]) -> ShardFile:
    """Write one part's tensors. `between` runs before each chunk, and may raise to cancel."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    with folder.stream(f"{part}.safetensors", size) as file:
        hashing = HashingFile(file)
        write_tensors(hashing, tensors, between)
    return ShardFile(part=part, size=hashing.size, sha256=hashing.sha256)


def read_shard(folder: Folder, shard: ShardFile) -> Iterator[tuple[str, Tensor]]:
    """Yield one tensor at a time. The hash is checked after the last, so nothing may be trusted before then."""
    try:
        with folder.open(shard.file) as file:
            hashing = HashingFile(file)
            yield from read_tensors(hashing, shard.size)
    except FileNotFoundError:
        raise DamagedCheckpoint(folder.url, shard.file, "is missing") from None
    except BadTensorFile as problem:
        raise DamagedCheckpoint(folder.url, shard.file, f"is unreadable: {problem}") from None
    if hashing.sha256 != shard.sha256:
        raise DamagedCheckpoint(folder.url, shard.file, "has another hash than the manifest's")


def check_shard(folder: Folder, shard: ShardFile) -> None:
    """Read a shard to its end, and raise `DamagedCheckpoint` if it is not what the manifest says."""
    for _ in read_shard(folder, shard):
        pass


class Checkpoints:
    """The checkpoints in a run's output."""

    def __init__(self, output: Folder) -> None:
        self._root = output / "checkpoints"
        self.run: str | None = None  # Once this is known, another run's manifests are passed over.
        self.rewind: Rewind | None = None
        self.damaged: set[str] = set()  # The URLs of the folders whose contents failed a check.

    def folder(self, name: CheckpointId) -> Folder:
        return self._root / str(name)

    def _names(self) -> list[CheckpointId]:
        return sorted(filter(None, map(CheckpointId.parse, self._root.sizes())), reverse=True)

    def is_abandoned(self, name: CheckpointId) -> bool:
        rewind = self.rewind
        return rewind is not None and name.generation < rewind.generation and str(name) not in rewind.kept

    def is_present(self, name: CheckpointId) -> bool:
        """Whether a checkpoint still has its manifest and all of its shards."""
        try:
            return self._open(name) is not None
        except DamagedCheckpoint:
            return False

    def publish(self, name: CheckpointId, manifest: Manifest) -> None:
        """Write the manifest, which makes the shards a checkpoint."""
        self._check_sizes(self.folder(name), manifest)
        content = manifest.model_dump() | {"checksum": manifest.checksum()}
        self.folder(name).write(MANIFEST, json.dumps(content, indent=1).encode())

    @staticmethod
    def _check_sizes(folder: Folder, manifest: Manifest) -> None:
        sizes = folder.sizes()
        for shard in manifest.shards:
            if sizes.get(shard.file) != shard.size:
                problem = "has the wrong size" if shard.file in sizes else "is missing"
                raise DamagedCheckpoint(folder.url, shard.file, problem)

    def _open(self, name: CheckpointId) -> Manifest | None:
        """Return the manifest, or None if the checkpoint is unfinished, another run's or known to be damaged."""
        folder = self.folder(name)
        if folder.url in self.damaged:
            return None
        try:
            content = json.loads(folder.read(MANIFEST))
            if content["format"] > FORMAT:
                raise InputError(f"{folder.url} has format {content['format']}: it needs a newer release of swarm")
            manifest = Manifest.model_validate(content)
            if content["checksum"] != manifest.checksum():
                raise ValueError
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise DamagedCheckpoint(folder.url, MANIFEST, "is corrupt") from None
        if self.run not in (None, manifest.run):
            return None
        self._check_sizes(folder, manifest)
        return manifest

    def verify(self, url: str) -> bool:
        """Read one shard to its end. If it is bad, its checkpoint counts as damaged from then on."""
        folder, _, file = url.rpartition("/")
        name = CheckpointId.parse(folder.rpartition("/")[2])
        if name is None:
            return False
        try:
            manifest = self._open(name)
            if manifest is None:
                return False
            for shard in manifest.shards:
                if shard.file == file:
                    check_shard(self.folder(name), shard)
        except DamagedCheckpoint as error:
            self.damaged.add(error.folder)
            return False
        return True

    def newest_first(
        self, warn: Callable[[str], None], with_abandoned: bool = False
    ) -> Iterator[tuple[CheckpointId, Manifest]]:
        """Yield the checkpoints that look whole. Hashes are checked when the shards are read."""
        for name in self._names():
            if self.is_abandoned(name) and not with_abandoned:
                continue
            try:
                if manifest := self._open(name):
                    yield name, manifest
            except DamagedCheckpoint as error:
                self.damaged.add(error.folder)
                warn(str(error))

    def mark_best(self, step: int, mark: BestMark) -> CheckpointId | None:
        """Mark the newest checkpoint, if it is of this step, and return its name."""
        name, _ = next(self.newest_first(lambda _: None), (None, None))
        if name is None or name.step != step:
            return None
        self.folder(name).write(_BEST, mark.model_dump_json().encode())
        return name

    def _best_mark(self, name: CheckpointId) -> BestMark | None:
        try:
            return BestMark.model_validate_json(self.folder(name).read(_BEST))
        except (FileNotFoundError, ValueError):
            return None

    def best(self) -> tuple[CheckpointId, BestMark] | None:
        """Return the checkpoint with the lowest held-out loss, if the run has kept one."""
        for name in self._names():
            if not self.is_abandoned(name) and (mark := self._best_mark(name)) and self.is_present(name):
                return name, mark
        return None

    def best_step(self) -> int:
        if best := self.best():
            return best[0].step
        raise InputError("the run has no best checkpoint: that needs checkpoint.keep_best, and an evaluation")

    def sweep(self, newest: CheckpointId, keep: int, keep_every: int | None) -> None:
        """After publishing `newest`, remove what is older and no longer wanted. Nothing later is ever touched."""
        kept = {newest}
        steps = {newest.step}
        best = self.best()
        for name, _ in self.newest_first(lambda _: None):
            is_milestone = keep_every and name.step % keep_every == 0
            is_chosen = self.rewind and self.rewind.is_requested and self.rewind.step == name.step
            if name < newest and name.step not in steps and (len(steps) < keep or is_milestone or is_chosen):
                kept.add(name)
                steps.add(name.step)
        if best:
            kept.add(best[0])
        for name in self._names():
            if name < newest and name not in kept:
                self.folder(name).remove(MANIFEST)  # It goes first, so that a half-removed folder is no checkpoint.
                self._root.remove(str(name))
        for key, handle in self._root.open_uploads():
            owner = CheckpointId.parse(key.partition("/")[0])
            if owner and owner < newest:
                self._root.abort_upload(handle)
