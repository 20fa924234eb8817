"""Keeps a front end's adapters equal to the coordinator's list, fetching and loading them on a thread of its own."""

import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from swarm.errors import InputError, describe
from swarm.logs import log_exception
from swarm.wire import api_pb2 as api
from swarm.wire.adapter_files import write_chunks
from swarm.wire.coordinator_channel import CoordinatorChannel, NoAnswer, explained

_RETRY_SECONDS = 1.0


class AdapterRegistry(Protocol):
    """The models that a front end offers. Running requests keep the adapter that they began with."""

    def load_adapter(self, name: str, folder: Path) -> Any:
        """Read a folder, which is deleted afterwards. This may be slow, and may raise."""

    def add_adapter(self, name: str, loaded: Any) -> None:
        """Offer what `load_adapter` returned, in place of any adapter of that name."""

    def remove_adapter(self, name: str) -> None: ...


class AdapterFollower:
    """Any thread may call it."""

    def __init__(self, channel: CoordinatorChannel, registry: AdapterRegistry, notify: Callable[[str], None]) -> None:
        self._channel = channel
        self._registry = registry
        self._notify = notify
        self._changed = threading.Condition()
        self._wanted: dict[str, str] = {}  # The digest for each name.
        self._tried: dict[str, api.AdapterInfo] = {}
        # These two are read with no lock, which may be held while an adapter's LM head loads.
        self.tried: tuple[api.AdapterInfo, ...] = ()
        self.has_caught_up = False  # It stays true once there has been nothing left to load.
        self._is_closed = False
        threading.Thread(target=self._follow, name="adapters", daemon=True).start()

    def update(self, adapters: Iterable[api.AdapterInfo]) -> None:
        """Remove adapters at once, and start to load new ones. Those that failed are tried again."""
        with self._changed:
            earlier = self._wanted
            self._wanted = {adapter.name: adapter.digest for adapter in adapters}
            self._tried = {name: each for name, each in self._tried.items() if name in self._wanted and not each.error}
            for name in earlier.keys() - self._wanted.keys():
                self._registry.remove_adapter(name)
            self._publish()

    def wait(self, seconds: float) -> bool:
        """Wait until every adapter is loaded or has failed, and return whether that was in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._pending(), seconds)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _publish(self) -> None:
        self.tried = tuple(self._tried.values())
        self.has_caught_up = self.has_caught_up or not self._pending()
        self._changed.notify_all()

    def _pending(self) -> list[tuple[str, str]]:
        tried = {(each.name, each.digest) for each in self._tried.values()}
        return [wanted for wanted in self._wanted.items() if wanted not in tried]

    def _follow(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._pending())
                if self._is_closed:
                    return
                name, digest = self._pending()[0]
            try:
                self._finish(name, digest, self._fetch(name, digest), "")
            except NoAnswer:
                with self._changed:
                    self._changed.wait(_RETRY_SECONDS)
            except InputError as error:
                self._finish(name, digest, None, describe(error))
            except Exception as error:
                if not self._is_closed:
                    self._finish(name, digest, None, log_exception(error, f"loading the adapter {name}"))

    def _fetch(self, name: str, digest: str) -> Any:
        with tempfile.TemporaryDirectory(prefix="swarm-adapter-", ignore_cleanup_errors=True) as scratch:
            with explained(self._channel.address):
                if write_chunks(self._channel.read_adapter(digest), Path(scratch)) != digest:
                    raise InputError("its files in the state folder are damaged: add it again")
            return self._registry.load_adapter(name, Path(scratch))

    def _finish(self, name: str, digest: str, loaded: Any, error: str) -> None:
        with self._changed:
            if self._wanted.get(name) != digest:
                return  # It was removed or replaced meanwhile.
            if error:
                self._registry.remove_adapter(name)  # An older adapter of that name must not answer for it.
                self._notify(f"the adapter {name} cannot be loaded: {error}")
            else:
                self._registry.add_adapter(name, loaded)
            self._tried[name] = api.AdapterInfo(name=name, digest=digest, error=error)
            self._publish()
