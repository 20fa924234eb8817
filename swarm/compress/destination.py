"""The output folder, which also holds what a resume needs. It is no model until config.json is written, last of all."""

import contextlib
import datetime
import json
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from swarm.errors import InputError, SwarmError
from swarm.storage.export import without_remote_code
from swarm.storage.folder import Folder
from swarm.storage.model_files import WEIGHTS_INDEX
from swarm.storage.safetensors_io import BadTensorFile, StoredTensor, read_header, read_tensor, write_tensors

RECORD = "swarm-compress.json"
_SCRATCH = ".unfinished"
_LOCK = ".lock"
_OWN_WEIGHTS = re.compile(r"model-[a-z][\w-]*\.safetensors")  # Each is named after a part, and not by a number.


@dataclass
class Record:
    """What a compression is, and how far it has come."""

    identity: dict[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())  # Some chat templates print it.
    tasks_done: int = 0
    influences: list[float] = field(default_factory=list)  # Each of the original blocks has one.
    losses: dict[str, float] = field(default_factory=dict)  # These are on the held-out data, by phase.
    fallbacks: dict[str, int] = field(default_factory=dict)  # This counts the matrices that took each.
    files: dict[str, int] = field(default_factory=dict)  # These are the weights' files so far, with their sizes.
    report: dict[str, Any] | None = None


class Destination:
    def __init__(self, path: str) -> None:
        """This only reads. Write within `locked`."""
        self._folder = Folder(path)
        if not self._folder.is_local:
            raise InputError(
                f"{path} is not a local folder, which each block's hidden states need; upload it afterwards"
            )
        self.path = Path(self._folder.path)
        self._scratch = self._folder / _SCRATCH
        if self.path.is_file() or (self._folder.sizes().keys() - {_SCRATCH, _LOCK} and not self._has(RECORD)):
            raise InputError(f"{path} exists and is not an earlier compression; choose an empty folder")
        self.record = self._read_record()

    def _has(self, file: str) -> bool:
        return (self.path / file).exists()

    def _read_record(self) -> Record:
        if not self._has(RECORD):
            return Record()
        try:
            return Record(**json.loads(self._folder.read(RECORD)))
        except (ValueError, TypeError):
            raise InputError(f"{self.path / RECORD} is damaged; choose an empty folder") from None

    @contextlib.contextmanager
    def locked(self, identity: dict[str, Any]) -> Iterator[None]:
        """Keep other processes out, and refuse a folder that holds another compression."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another swarm compress is writing to {self.path}") from None
        try:
            if self._has(RECORD):
                self.record = self._read_record()
            self._check(identity)
            self.record.identity = identity
            self._save()
            yield
        finally:
            lock.release()

    def _check(self, identity: dict[str, Any]) -> None:
        earlier = self.record.identity
        if self.record.tasks_done and earlier != identity:
            key = next(key for key in identity if identity[key] != earlier.get(key))
            raise InputError(
                f"{self.path} holds another compression, whose {key} was different; choose an empty folder"
            )
        sizes = self._folder.sizes()
        if self.record.report is None and (foreign := list(filter(self._is_foreign, sizes))):
            raise InputError(
                f"{self.path} holds {min(foreign)}, which its unfinished compression did not write; move that away, "
                f"or choose an empty folder"
            )
        for file, size in self.record.files.items():
            if sizes.get(file) != size:
                raise InputError(f"{self.path / file} has changed since it was written; choose an empty folder")

    def _is_foreign(self, file: str) -> bool:
        if file == RECORD or file.startswith("."):
            return False
        return not (self.record.tasks_done and _OWN_WEIGHTS.fullmatch(file))

    def require_space(self, total: int) -> None:
        """Refuse to start unless the folder can grow to this many bytes."""
        needed = total - sum(self._folder.sizes().values()) - sum(self._scratch.sizes().values())
        free = shutil.disk_usage(self.path).free
        if free < needed:
            other_way = "move the folder to a larger disk" if self.record.tasks_done else "lower --samples"
            raise SwarmError(
                f"{self.path} needs {needed / 2**20:,.0f} MiB more, and its disk has {free / 2**20:,.0f} MiB free: "
                f"make room, or {other_way}"
            )

    def _replace(self, file: str, content: bytes) -> None:
        """Write a file atomically. What a kill leaves of it lies in the scratch folder."""
        with self._scratch.stream("next") as stream:
            stream.write(content)
        (self.path / file).parent.mkdir(exist_ok=True)
        Path(self._scratch.path, "next").replace(self.path / file)

    def _save(self) -> None:
        self._replace(RECORD, json.dumps(asdict(self.record), indent=2).encode())

    def finish_task(self) -> None:
        """Save the record. Until then a resume repeats the task, from the hidden states of the one before."""
        self.record.tasks_done += 1
        self._save()
        for file in self._scratch.sizes():
            if not file.endswith(f"-{self.record.tasks_done}"):
                self._scratch.remove(file)

    def write_hidden(self, stream: str, batches: Iterable[Tensor]) -> None:
        """Store hidden states for the next task."""
        with self._scratch.stream(f"{stream}-{self.record.tasks_done + 1}") as file:
            for hidden in batches:
                file.write(hidden.contiguous().numpy().data)

    def read_hidden(self, stream: str, shapes: Iterable[list[int]]) -> Iterator[Tensor]:
        """Yield the hidden states that the previous task stored."""
        try:
            with self._scratch.open(f"{stream}-{self.record.tasks_done}") as file:
                for shape in shapes:
                    yield read_tensor(file, StoredTensor(torch.float32, shape, 0))
        except (FileNotFoundError, BadTensorFile):
            raise InputError(f"{self._scratch.path} has lost what a resume needs; choose an empty folder") from None

    def write_weights(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        with self._folder.stream(file) as stream:
            write_tensors(stream, tensors)
        self.record.files[file] = (self.path / file).stat().st_size

    def weights(self) -> "WrittenWeights":
        return WrittenWeights(self._folder, self.record.files)

    def finish(self, assets: Mapping[str, bytes], config: dict[str, Any], report: dict[str, Any]) -> None:
        """Make the folder a model. One that is a model already keeps its files, which its owner may have edited."""
        if not self._has("config.json"):
            self.record.report = report
            self._save()
            weights = self.weights()
            index = {"metadata": {"total_size": weights.nbytes()}, "weight_map": weights.files}
            for file, content in {**assets, WEIGHTS_INDEX: json.dumps(index, indent=2).encode()}.items():
                self._replace(file, content)
            self._replace("config.json", without_remote_code(json.dumps(config, indent=2).encode()))
        shutil.rmtree(self._scratch.path)
        with contextlib.suppress(OSError):  # Windows does not remove a file that is open.
            (self.path / _LOCK).unlink()


class WrittenWeights:
    """Reads back the tensors of an unfinished folder."""

    def __init__(self, folder: Folder, sizes: Mapping[str, int]) -> None:
        self._folder = folder
        self._stored: dict[str, StoredTensor] = {}
        self.files: dict[str, str] = {}
        for file, size in sizes.items():
            with folder.open(file) as stream:
                header = read_header(stream, size)
            self._stored |= header
            self.files |= dict.fromkeys(header, file)

    def names(self) -> Collection[str]:
        return self.files.keys()

    def read(self, name: str) -> Tensor:
        with self._folder.open(self.files[name]) as stream:
            stream.seek(self._stored[name].offset)
            return read_tensor(stream, self._stored[name])

    def nbytes(self, endings: tuple[str, ...] = ("",)) -> int:
        return sum(stored.nbytes for name, stored in self._stored.items() if name.endswith(endings))
