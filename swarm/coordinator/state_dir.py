"""All that a coordinator keeps between starts, in a private folder: the swarm's key, its port and who is banned."""

import hashlib
import itertools
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import pydantic

from swarm.errors import InputError, describe
from swarm.wire.auth.pki import CertificateAuthority

FORMAT = 1
LOCAL_OPERATOR = "operator-local.invite"
_KEY = "identity.pem"
_RECORD = "state.json"
_LOCK = "lock"


class _Record(pydantic.BaseModel):
    format: int = FORMAT
    port: int = 0
    http_ports: tuple[int, int] = 0, 0  # For HTTP and for HTTPS.
    bans: list[str] = []
    issued: list[str] = []


def _home() -> Path:
    return platformdirs.user_state_path("swarm")


def _try_lock(folder: Path) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(folder / _LOCK, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def running_swarms() -> list[Path]:
    """Return the default state folders that are in use."""
    running = []
    for folder in sorted(path.parent for path in _home().glob(f"*/{_RECORD}")):
        if lock := _try_lock(folder):
            lock.release()
        else:
            running.append(folder)
    return running


class StateDir:
    """A swarm's state folder, which one coordinator at a time holds locked."""

    def __init__(self, folder: Path | None, subject: str, group: str = "") -> None:
        """Without a folder, take the first free one of those that are named after `subject`.

        Default folders in a `group` are not taken for those of swarms.
        """
        stem = hashlib.sha256(subject.encode()).hexdigest()[:12]
        defaults = (_home() / group / f"{stem}-{number}" for number in itertools.count(1))
        with ExitStack() as on_error:
            try:
                self._lock = self._lock_first_free([folder] if folder else defaults)
                on_error.callback(self.close)
                self.is_second = not folder and not self.folder.name.endswith("-1")
                if not (self.folder / _KEY).exists():
                    self.write(_KEY, CertificateAuthority.generate())
                self.authority = CertificateAuthority((self.folder / _KEY).read_bytes())
                stored = self.folder / _RECORD
                self._record = _Record.model_validate_json(stored.read_bytes()) if stored.exists() else _Record()
            except (OSError, ValueError) as error:
                raise self.unusable(error) from None
            if self._record.format > FORMAT:
                raise InputError(f"the state folder {self.folder} needs a newer release of swarm")
            on_error.pop_all()

    def unusable(self, error: Exception) -> InputError:
        """Return the error for a folder that cannot be read or written at the start."""
        return InputError(f"cannot use the state folder {self.folder}: {describe(error)}; --state DIR names another")

    def _lock_first_free(self, candidates: Iterable[Path]) -> filelock.BaseFileLock:
        for candidate in candidates:
            self.folder = candidate
            candidate.mkdir(0o700, parents=True, exist_ok=True)
            if lock := _try_lock(candidate):
                return lock
        raise InputError(f"another swarm is running with the state folder {self.folder}")

    @property
    def port(self) -> int:
        return self._record.port

    @property
    def http_ports(self) -> tuple[int, int]:
        return self._record.http_ports

    @property
    def bans(self) -> list[str]:
        return self._record.bans

    @property
    def issued(self) -> list[str]:
        return self._record.issued

    def update(self, **changes: Any) -> None:
        """Change the record. The change holds from now on, even if it cannot be written."""
        self._record = self._record.model_copy(update=changes)
        self.write(_RECORD, self._record.model_dump_json().encode())

    def write(self, name: str, content: bytes) -> None:
        """Write a file atomically, readable only by this user."""
        scratch = self.folder / f".{name}"
        with open(scratch, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(self.folder / name)

    def close(self) -> None:
        self._lock.release()
