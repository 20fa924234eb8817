"""Whether a machine's owner is using a GPU, judged by what NVIDIA's management library says of other processes."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from swarm.errors import InputError, SwarmError

POLL_SECONDS = 1.0
BUSY_SECONDS = 3.0  # Use that is shorter than this, such as a window being drawn, does not count.
# Once a card is in use, a lower load keeps it so.
_BUSY_PERCENT = 25
_STILL_BUSY_PERCENT = 10
# A desktop's programs hold some memory all day, while a compute job is there to be run, however small it starts.
_GRAPHICS_BYTES = 1 << 30
_COMPUTE_BYTES = 100 << 20
_SAMPLED_MICROSECONDS = 2_000_000


@dataclass
class GpuProcess:
    """What one process takes of a card."""

    pid: int
    memory: int = 0  # Windows does not tell it.
    percent: int = 0
    has_graphics: bool = False


class GpuUnreadable(SwarmError):
    """The driver did not say which processes use a card."""


class Card:
    """One NVIDIA GPU, read through NVML, which creates no CUDA context."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def processes(self) -> list[GpuProcess]:
        import pynvml

        try:
            computing = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            drawing = pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle)
        except pynvml.NVMLError as error:
            raise GpuUnreadable(f"NVIDIA's driver does not list the GPU's processes: {error}") from None
        found = {each.pid: GpuProcess(each.pid, each.usedGpuMemory or 0) for each in [*computing, *drawing]}
        for each in drawing:
            found[each.pid].has_graphics = True
        since = time.time_ns() // 1000 - _SAMPLED_MICROSECONDS
        with suppress(pynvml.NVMLError):  # It is an error if there is no recent sample, and on cards that take none.
            for sample in pynvml.nvmlDeviceGetProcessUtilization(self._handle, since):
                if sample.pid in found and sample.smUtil <= 100:
                    found[sample.pid].percent = max(found[sample.pid].percent, sample.smUtil)
        return list(found.values())


def open_cards(uuid: str | None) -> list[Card]:
    """Return the card with this UUID or, without one, all of the machine's."""
    import pynvml

    try:
        pynvml.nvmlInit()
        if uuid:
            handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid)]
        else:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        cards = [Card(handle) for handle in handles]
        for card in cards:
            card.processes()
    except (pynvml.NVMLError, GpuUnreadable) as error:
        raise InputError(f"--step-aside needs an NVIDIA GPU whose processes can be read: {error}") from None
    if not cards:
        raise InputError("--step-aside needs an NVIDIA GPU, and this machine has none")
    return cards


def _name_of(pid: int) -> str:
    with suppress(psutil.Error):
        return f"{psutil.Process(pid).name()} (pid {pid})"
    return f"process {pid}"


class OwnerUse:
    """Turns one card's readings into a steady answer: use counts after a few seconds, and ends after a long idle."""

    def __init__(self, read: Callable[[], Sequence[GpuProcess]], idle_seconds: float) -> None:
        self.user = ""  # It names the process while the card counts as in use.
        self._read = read
        self._idle_seconds = idle_seconds
        self._read_at: float | None = None
        self._differs_since: float | None = None  # Since then, the readings have contradicted `user`.
        self._before_worker: set[int] = set()
        self._worker_alias: int | None = None

    def update(self, now: float, has_worker: bool, worker_pid: int | None) -> None:
        """Take a reading if one is due. A worker that is still starting has no pid yet."""
        is_first = self._read_at is None
        if self._read_at is not None and now - self._read_at < POLL_SECONDS:
            return
        self._read_at = now
        busiest = self._busiest(self._others(self._read(), has_worker, worker_pid))
        if bool(busiest) == bool(self.user):
            self._differs_since = None
            return
        if self._differs_since is None:
            self._differs_since = now
        if is_first or now - self._differs_since >= (BUSY_SECONDS if busiest else self._idle_seconds):
            self.user = _name_of(busiest.pid) if busiest else ""
            self._differs_since = None

    def _others(self, processes: Sequence[GpuProcess], has_worker: bool, worker_pid: int | None) -> list[GpuProcess]:
        """In a container the driver may give the host's pids. The first new compute process is then the worker."""
        pids = {process.pid for process in processes}
        if not has_worker:
            self._before_worker = pids
            self._worker_alias = None
        elif worker_pid in pids:
            self._worker_alias = worker_pid
        elif worker_pid and self._worker_alias is None:
            new = (each.pid for each in processes if each.pid not in self._before_worker and not each.has_graphics)
            self._worker_alias = next(new, None)
        return [process for process in processes if process.pid != self._worker_alias]

    def _busiest(self, others: Sequence[GpuProcess]) -> GpuProcess | None:
        if sum(process.percent for process in others) >= (_STILL_BUSY_PERCENT if self.user else _BUSY_PERCENT):
            return max(others, key=lambda process: process.percent)
        large = [each for each in others if each.memory >= (_GRAPHICS_BYTES if each.has_graphics else _COMPUTE_BYTES)]
        return max(large, key=lambda process: process.memory, default=None)
