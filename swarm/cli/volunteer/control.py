"""How `swarm pause` and `swarm resume` reach a running `swarm join`: through files, which work alike on every system.

Each `swarm join` holds the lock of a private folder. A command writes its request there, and reads the status.
"""

import os
import shutil
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import filelock
import platformdirs
import pydantic
import tenacity

_LOCK = "lock"
_REQUEST = "request.json"
_STATUS = "status.json"
Model = TypeVar("Model", bound=pydantic.BaseModel)


class Request(pydantic.BaseModel):
    """The owner's last word. It holds until the next."""

    id: str = ""
    is_paused: bool = False
    until: float | None = None  # In Unix seconds.
    skips_hand_over: bool = False


class DeviceStatus(pydantic.BaseModel):
    device: str
    state: Literal["working", "pausing", "paused"]
    text: str = ""  # Why it is not working.


class Status(pydantic.BaseModel):
    pid: int
    request: str = ""  # The id of the last request that it has acted on.
    devices: list[DeviceStatus] = []


def _home() -> Path:
    """A lab's machines may share one home folder."""
    return platformdirs.user_state_path("swarm") / "volunteers" / socket.gethostname()


def _read(path: Path, kind: type[Model]) -> Model | None:
    with suppress(OSError, ValueError):
        return kind.model_validate_json(path.read_bytes())
    return None


# Windows refuses to replace a file while somebody reads it.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(PermissionError),
    stop=tenacity.stop_after_attempt(20),
    wait=tenacity.wait_fixed(0.02),
    reraise=True,
)
def _write(path: Path, value: pydantic.BaseModel) -> None:
    scratch = path.with_suffix(f".{os.getpid()}")
    scratch.write_text(value.model_dump_json(), encoding="utf-8")
    scratch.replace(path)


class ControlFolder:
    """The side of `swarm join`."""

    def __init__(self) -> None:
        """It raises OSError if the folder cannot be made."""
        running_volunteers()  # This removes the folders of those that were killed.
        self._folder = _home() / uuid.uuid4().hex
        self._folder.mkdir(0o700, parents=True)
        self._lock = filelock.FileLock(self._folder / _LOCK, thread_local=False)
        self._lock.acquire()
        self._request = Request()
        self._status = Status(pid=os.getpid())
        _write(self._folder / _STATUS, self._status)

    def request(self) -> Request:
        self._request = _read(self._folder / _REQUEST, Request) or self._request
        return self._request

    def publish(self, request: Request, devices: list[DeviceStatus]) -> None:
        status = Status(pid=os.getpid(), request=request.id, devices=devices)
        if status != self._status:
            with suppress(OSError):  # The next call tries again.
                _write(self._folder / _STATUS, status)
                self._status = status

    def close(self) -> None:
        self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)


class RunningVolunteer:
    """The side of `swarm pause` and `swarm resume`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def is_running(self) -> bool:
        if not (self._folder / _STATUS).exists():
            return False
        try:
            with filelock.FileLock(self._folder / _LOCK, blocking=False):
                pass
        except filelock.Timeout:
            return True
        shutil.rmtree(self._folder, ignore_errors=True)
        return False

    def send(self, request: Request) -> None:
        _write(self._folder / _REQUEST, request)

    def last_request(self) -> Request | None:
        return _read(self._folder / _REQUEST, Request)

    def status(self) -> Status | None:
        return _read(self._folder / _STATUS, Status)


def running_volunteers() -> list[RunningVolunteer]:
    """Return this user's `swarm join` commands on this machine."""
    found = [RunningVolunteer(path.parent) for path in sorted(_home().glob(f"*/{_STATUS}"))]
    return [volunteer for volunteer in found if volunteer.is_running()]
