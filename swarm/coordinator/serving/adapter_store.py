"""The adapters that a swarm's API offers. Their files lie in the state folder, each set under its digest."""

import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import pydantic

from swarm.coordinator.state_dir import StateDir
from swarm.errors import InputError, describe
from swarm.settings.serve import ADAPTER_NAME
from swarm.wire import api_pb2 as api
from swarm.wire.adapter_files import adapter_size, read_chunks, write_chunks

MAX_ADAPTERS = 1024
_FILE = "adapters.json"
_FOLDER = "adapters"
CheckAdapter = Callable[[str, Path], object]  # It takes a name and a folder, and raises if they cannot be served.


class _Adapter(pydantic.BaseModel):
    digest: str = pydantic.Field(pattern=r"^[0-9a-f]{64}$")
    size: int


class _Adapters(pydantic.BaseModel):
    # By the model's name and then the adapter's, as one state folder may be used for one model after another.
    models: dict[str, dict[str, _Adapter]] = {}


class AdapterStore:
    """Any thread may call it."""

    def __init__(self, state: StateDir, model: str, check: CheckAdapter, temporary: Mapping[str, str]) -> None:
        """`temporary` has the checked folders of `serve --adapter`. They hide kept adapters of the same names."""
        self._state = state
        self._model = model
        self._check = check
        self._folder = state.folder / _FOLDER
        self._changing = threading.Lock()  # It is held through a whole upload. Readers take no lock.
        self.version = secrets.token_hex(8)  # It changes after each change of the adapters.
        self._temporary: dict[str, _Adapter] = {}
        try:
            path = state.folder / _FILE
            self._stored = _Adapters.model_validate_json(path.read_bytes()) if path.exists() else _Adapters()
        except (OSError, ValueError) as error:
            raise state.unusable(error) from None
        for name, folder in temporary.items():
            self._temporary[name] = self._copy(name, folder)
        self._sweep()

    @property
    def _kept(self) -> dict[str, _Adapter]:
        return self._stored.models.get(self._model, {})

    def describe(self) -> list[api.AdapterInfo]:
        temporary = self._temporary
        return [
            api.AdapterInfo(name=name, digest=adapter.digest, size=adapter.size, is_temporary=name in temporary)
            for name, adapter in (self._kept | temporary).items()
        ]

    def _copy(self, name: str, path: str) -> _Adapter:
        try:
            return self._receive(name, read_chunks(Path(path).expanduser()), check=None)
        except (InputError, OSError) as error:
            raise InputError(f"--adapter {name}={path}: {describe(error)}") from None

    def add(self, name: str, chunks: Iterable[api.AdapterChunk]) -> None:
        """Check and keep an adapter, in place of any of that name."""
        with self._changing:
            try:
                self._keep(self._kept | {name: self._receive(name, chunks, self._check)})
                self._temporary = _without(self._temporary, name)
                self.version = secrets.token_hex(8)
            finally:
                self._sweep()

    def remove(self, name: str) -> None:
        with self._changing:
            if name not in self._kept | self._temporary:
                raise InputError(f"there is no adapter {name[:200]!r}; `swarm adapter list` shows them")
            self._keep(_without(self._kept, name))
            self._temporary = _without(self._temporary, name)
            self.version = secrets.token_hex(8)
            self._sweep()

    def read(self, digest: str) -> Iterator[api.AdapterChunk]:
        if not any(adapter.digest == digest for adapter in self.describe()):
            raise InputError("the swarm no longer has that adapter")
        return read_chunks(self._folder / digest)

    def _receive(self, name: str, chunks: Iterable[api.AdapterChunk], check: CheckAdapter | None) -> _Adapter:
        if not re.fullmatch(ADAPTER_NAME, name):
            raise InputError("an adapter's name has up to 200 letters, digits and . / : - _")
        if name == self._model:
            raise InputError("that is the name of the model itself")
        if len({*self._kept, *self._temporary, name}) > MAX_ADAPTERS:
            raise InputError(f"a swarm has at most {MAX_ADAPTERS:,} adapters")
        self._folder.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            folder = Path(scratch, "adapter")
            folder.mkdir()
            adapter = _Adapter(digest=write_chunks(chunks, folder), size=adapter_size(folder))
            try:
                if check:
                    check(name, folder)
            except Exception as error:
                raise InputError(describe(error).replace(f"{folder}/", "").replace(str(folder), "it")) from None
            place = self._folder / adapter.digest
            shutil.rmtree(place, ignore_errors=True)  # So adding an adapter again mends its files.
            folder.rename(place)
        return adapter

    def _keep(self, adapters: dict[str, _Adapter]) -> None:
        stored = _Adapters(models=self._stored.models | {self._model: adapters})
        self._state.write(_FILE, stored.model_dump_json().encode())
        self._stored = stored

    def _sweep(self) -> None:
        """Delete the files that no adapter uses."""
        groups = self._temporary, *self._stored.models.values()
        used = {adapter.digest for adapters in groups for adapter in adapters.values()}
        for path in self._folder.glob("*"):
            if path.name not in used:
                shutil.rmtree(path, ignore_errors=True)


def _without(adapters: dict[str, _Adapter], name: str) -> dict[str, _Adapter]:
    return {other: adapter for other, adapter in adapters.items() if other != name}
