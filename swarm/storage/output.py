"""A run's `output` folder: which run it holds, who may write to it, and its metrics."""

import hashlib
import json
import math
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from swarm.errors import InputError, SwarmError, describe
from swarm.storage import reference_store
from swarm.storage.checkpoints import FORMAT, Checkpoints, Rewind
from swarm.storage.deadline import within
from swarm.storage.folder import Folder

RECORD = "run.json"
INVENTORY = "data-files.json"
_REWIND = "rewind.json"
_SUBFOLDERS = ("assets", "checkpoints", "generations", "metrics")
_LINES_PER_FILE = 5000
_VITALS = "vitals.json"
_FAILURE = "failure.json"


class Superseded(SwarmError):
    """A newer coordinator owns the output, so this one must stop."""

    def __init__(self) -> None:
        super().__init__("another coordinator has taken over this output")


class RunRecord(pydantic.BaseModel):
    """What is fixed when a run first starts."""

    format: int = FORMAT
    id: str
    model: str
    asked_revision: str
    revision: str
    date: str
    reading: int = 1  # The version of how rows become batches.
    identity: dict[str, Any]  # What a resume must not change, by the name of its setting.


def _create(folder: Folder, name: str, content: bytes) -> bool:
    """Do as `Folder.create` does, but raise the error of a full disk, and leave no part of the file behind."""
    if folder.create(name, content):
        return True
    if folder.sizes().get(name, 0) < len(content) and content.startswith(folder.read(name)):
        probe = f".{uuid.uuid4().hex}"
        try:
            folder.write(probe, content)  # If this works, the file is that of another writer, who is not done yet.
        except Exception:
            folder.remove(name)
            raise
        folder.remove(probe)
    return False


class Output:
    """A run's output folder. Each coordinator takes a new generation in it, which fences off the earlier ones."""

    def __init__(self, url: str) -> None:
        self.folder = Folder(url)
        self.checkpoints = Checkpoints(self.folder)
        self.assets = self.folder / "assets"  # The config, tokenizer and stop tokens, as they are exported.
        self._generations = self.folder / "generations"
        self._mark = uuid.uuid4().hex.encode()
        self._seen: RunRecord | None = None
        # What this coordinator has written, by name, so that it can be written again.
        self._files: dict[str, bytes] = {}
        self._assets: Mapping[str, bytes] = {}
        self.generation = 0

    def record(self) -> RunRecord | None:
        """Read which run the output holds, if any."""
        self._seen = self._read_record()
        self.checkpoints.run = self._seen.id if self._seen else None
        self.checkpoints.rewind = self._read_rewind() if self._seen else None
        return self._seen

    def _read_rewind(self) -> Rewind | None:
        try:
            return Rewind.model_validate_json(self.folder.read(_REWIND))
        except FileNotFoundError:
            return None
        except Exception as error:
            raise InputError(f"cannot read {self.folder.url}/{_REWIND}: {describe(error)}") from None

    def _read_record(self) -> RunRecord | None:
        url = self.folder.url
        try:
            if self.folder.fs.isfile(self.folder.path):
                raise InputError(f"output {url} is a file")
            present = self.folder.sizes()
            if not present.get(RECORD):  # A start on a full disk may have left an empty one.
                if foreign := [name for name in _SUBFOLDERS if name in present]:
                    raise InputError(f"output {url} holds {foreign[0]}/ but no {RECORD}: it is not a run of swarm's")
                return None
            text = self.folder.read(RECORD)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot read output {url}: {describe(error)}") from None
        try:
            record = RunRecord.model_validate_json(text)
        except ValueError:
            raise InputError(f"output {url} holds a {RECORD} that is not swarm's") from None
        if record.format > FORMAT:
            raise InputError(f"output {url} has format {record.format}: it needs a newer release of swarm")
        return record

    def has_progress(self) -> bool:
        return bool((self.folder / "checkpoints").sizes() or (self.folder / "metrics").sizes())

    def start(
        self, record: RunRecord, assets: Mapping[str, bytes], inventory: bytes = b"", rewind: Rewind | None = None
    ) -> None:
        """Record the run, and take the next generation. A run that `record` found, and that took no step, gives way."""
        try:
            self._claim(record)
            self._assets = assets
            self._write_missing_assets()
            earlier = self.checkpoints.rewind
            self.generation = max(self._newest_generation(), earlier.generation if earlier else 0)
            while not self._take_next():
                self.generation += 1
            if inventory:
                self._write(INVENTORY, inventory)
            if rewind:
                self.record_rewind(rewind.model_copy(update={"generation": rewind.generation or self.generation}))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot write to output {self.folder.url}: {describe(error)}") from None

    def _claim(self, record: RunRecord) -> None:
        content = record.model_dump_json(indent=1).encode()
        present = self._read_record()
        gives_way = present and present != record and present == self._seen and not self.has_progress()
        if gives_way or self.folder.sizes().get(RECORD) == 0:
            for name in ("assets", reference_store.FOLDER, "rollouts", _REWIND, RECORD):
                self.folder.remove(name)
            present = None
        if present is None:
            _create(self.folder, RECORD, content)
        if self.record() != record:
            raise InputError(f"output {self.folder.url} holds another run, which has just started")
        self._files[RECORD] = content

    def _write(self, name: str, content: bytes) -> None:
        self._files[name] = content
        self.folder.write(name, content)

    def _write_missing_assets(self) -> list[str]:
        written = []
        subfolders = {name.rpartition("/")[0] for name in self._assets}
        folders = {subfolder: self.assets / subfolder if subfolder else self.assets for subfolder in subfolders}
        present = {subfolder: folder.sizes() for subfolder, folder in folders.items()}
        for name, content in self._assets.items():
            subfolder, _, file = name.rpartition("/")
            if file not in present[subfolder]:
                folders[subfolder].write(file, content)
                written.append(f"assets/{name}")
        return written

    def record_rewind(self, rewind: Rewind) -> None:
        self.checkpoints.rewind = rewind
        self._write(_REWIND, rewind.model_dump_json(indent=1).encode())

    def repair(self, with_assets: bool) -> list[str]:
        """Write again what `start` wrote and somebody has deleted since, and return the names."""
        present = self.folder.sizes()
        try:
            if RunRecord.model_validate_json(self.folder.read(RECORD)) != self._seen:
                raise Superseded  # The folder was emptied, and another run has begun in it.
        except (FileNotFoundError, ValueError):
            present.pop(RECORD, None)
        missing = [name for name in list(self._files) if name not in present]
        for name in missing:
            self.folder.write(name, self._files[name])
        if missing or with_assets:
            missing += self._write_missing_assets()
            if self._newest_generation() < self.generation:  # The next coordinator must outrank this one.
                self._generations.write(f"{self.generation:06d}", self._mark)
        return missing

    def _newest_generation(self) -> int:
        return max((int(name) for name in self._generations.sizes() if name.isdecimal()), default=0)

    def _take_next(self) -> bool:
        """Try to take the generation after this one, and return whether it was still free."""
        number = self.generation + 1
        taken = _create(self._generations, f"{number:06d}", self._mark)
        if taken:
            self.generation = max(self.generation, number)
        return taken

    def next_generation(self) -> int:
        if not self._take_next():
            raise Superseded
        return self.generation

    def check_ownership(self) -> None:
        """Raise `Superseded` if a later generation is another coordinator's. This one may be taking it just now."""
        newest = self._newest_generation()
        if newest > self.generation and self._generations.read(f"{newest:06d}") not in (self._mark, b""):
            raise Superseded


class EventLogWriter:
    """Writes events as JSON Lines. Object stores cannot append, so each coordinator rewrites small files of its own."""

    def __init__(self, output: Output, patience: float = math.inf) -> None:
        """A write is given up after `patience` seconds."""
        self._patience = patience
        self._folder = output.folder / "metrics"
        self._generation = output.generation
        self._output = output.folder
        self.vitals: Mapping[str, Any] | None = None  # Only the newest are kept. Any thread may set them.
        self._lines: list[str] = []
        self._file = 0
        self._written = 0
        self._failure = ""
        self._has_step = False  # Until then no metrics are written, and another run may take the output.

    def add(self, event: Mapping[str, Any]) -> None:
        line = json.dumps(event) + "\n"
        self._lines.append(line)
        if event.get("step", 0) > 0:
            self._has_step = True
        if event["event"] == "failed":
            self._failure = line

    def flush(self) -> None:
        while self._has_step and self._written < len(self._lines):
            lines = self._lines[:_LINES_PER_FILE]
            name = f"{self._generation:06d}-{self._file:04d}.jsonl"
            within(self._patience, self._folder.write, name, "".join(lines).encode())
            self._written = len(lines)
            if len(lines) == _LINES_PER_FILE:
                del self._lines[:_LINES_PER_FILE]
                self._file += 1
                self._written = 0
        if self._failure and not self._has_step:
            within(self._patience, self._output.write, _FAILURE, self._failure.encode())
        if self._has_step and self.vitals:
            within(self._patience, self._output.write, _VITALS, json.dumps(self.vitals).encode())


class EventLogReader:
    """Reads what `EventLogWriter` wrote."""

    def __init__(self, output: Output) -> None:
        self._output = output.folder
        self._folder = output.folder / "metrics"
        self._bytes_read: dict[str, int] = {}

    def news(self, before: int | None = None) -> Iterator[dict[str, Any]]:
        """Yield the events that were not read yet: those of the generations `before` one, or else of all."""
        for name, size in sorted(self._folder.sizes().items()):
            if not re.fullmatch(r"\d{6}-\d{4}\.jsonl", name):
                continue
            generation = int(name[:6])
            if before is not None and generation >= before:
                continue
            start = self._bytes_read.get(name, 0)
            if size > start:
                content = self._folder.read(name)
                self._bytes_read[name] = len(content)
                yield from (json.loads(line) for line in content[start:].splitlines() if line.strip())
        if before is not None:
            return
        present = self._output.sizes()
        if _FAILURE in present and not self._bytes_read:  # The run failed before its first step.
            self._bytes_read[_FAILURE] = 0
            yield json.loads(self._output.read(_FAILURE))
        if _VITALS in present:
            yield json.loads(self._output.read(_VITALS))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def model_digest(config: Mapping[str, Any], weights_fingerprint: str | None) -> str:
    """Return the digest by which a run's identity knows its model."""
    return digest([config, weights_fingerprint])
