"""One lent device, or group. Its worker runs while nothing pauses it, and hands over and ends when something does.

Only the end of a process gives back all that it took, as a CUDA context cannot be freed in any other way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from swarm.cli.volunteer.control import DeviceStatus
from swarm.cli.volunteer.worker_process import Unreachable, WorkerProcess
from swarm.coordinator.events import Event, make_event
from swarm.errors import GROUP_FAILED, SwarmError

HAND_OVER_SECONDS = 300.0  # After this long, a pause ends the worker anyway, and the swarm recovers as from a crash.
_FIRST_RETRY_SECONDS = 5.0
_SLOWEST_RETRY_SECONDS = 300.0
_GROUP_RESTARTS = 3


class Pause(NamedTuple):
    """Why a device is not lent now."""

    cause: str  # It is `command`, `hours` or `gpu`.
    text: str
    until: float | None = None  # In Unix seconds.
    skips_hand_over: bool = False


class DeviceLoan:
    """Starts and ends one device's worker, and reports what it does."""

    def __init__(
        self, device: str, index: int, new_process: Callable[[], WorkerProcess], show: Callable[[Event], None]
    ) -> None:
        self.device = device
        self.process: WorkerProcess | None = None
        self.is_over = False
        self.error: SwarmError | None = None
        self._index = index
        self._new_process = new_process
        self._show = show
        self._pause: Pause | None = None
        self._announced: dict[str, Any] | None = None  # This is the last event about a pause that goes on.
        self._draining_since: float | None = None
        self._has_been_paused = False
        self._group_failures = 0
        self._retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS

    @property
    def status(self) -> DeviceStatus:
        if self._pause:
            return DeviceStatus(
                device=self.device, state="pausing" if self.process else "paused", text=self._pause.text
            )
        if self._announced:
            return DeviceStatus(device=self.device, state="pausing", text="it starts again after the hand-over")
        return DeviceStatus(device=self.device, state="working")

    def update(self, now: float, pause: Pause | None, is_leaving: bool) -> None:
        """Take one step towards what is wanted."""
        self._pause = pause
        if self.process:
            for event in self.process.poll():
                self._show(event)
            if self.process.has_ended:
                self._on_ended(self.process, now, is_leaving)
            elif pause or is_leaving:
                self._wind_down(self.process, now, pause, is_leaving)
        if self.process or self.is_over:
            return
        if is_leaving:
            self.is_over = True
        elif pause:
            self._announce("paused", pause)
        elif now >= self._retry_at:
            self._start()

    def _announce(self, kind: str, pause: Pause) -> None:
        fields = {"device": self.device, "cause": pause.cause, "text": pause.text, "until": pause.until}
        if self._announced != fields | {"event": kind}:
            self._announced = fields | {"event": kind}
            self._show(make_event(kind, **fields))
        self._has_been_paused = True
        self._retry_at = 0.0

    def _start(self) -> None:
        if self._announced:
            self._show(make_event("resumed", device=self.device))
        self._announced = None
        self.process = self._new_process()
        self.process.start_on(self._index)

    def _wind_down(self, process: WorkerProcess, now: float, pause: Pause | None, is_leaving: bool) -> None:
        if pause and not is_leaving:
            self._announce("pausing", pause)
        if self._draining_since is None:
            self._draining_since = now
            process.drain()
        is_late = pause is not None and now - self._draining_since > HAND_OVER_SECONDS
        if is_late or process.last_state is None or (pause and pause.skips_hand_over):
            process.kill()

    def _on_ended(self, process: WorkerProcess, now: float, is_leaving: bool) -> None:
        was_asked_to_end = self._draining_since is not None
        self.process = None
        self._draining_since = None
        last = process.last_state
        error = None if is_leaving and last is None else process.error()  # The signal may have hit it as it started.
        if last:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        if last and last["state"] != "left":
            self._show(last | make_event("worker", state="left", blocks=[], reason="it ended with no hand-over"))
        has_lost_rank = last is not None and str(error).startswith(GROUP_FAILED)
        self._group_failures += has_lost_rank
        is_replaced = has_lost_rank and self._group_failures <= _GROUP_RESTARTS and not is_leaving
        # After a pause, a worker that had stayed would have waited for the swarm too.
        if is_replaced or (isinstance(error, Unreachable) and self._has_been_paused):
            self._show(make_event("notice", text=f"{error}; trying again in {self._retry_seconds:.0f} s"))
            self._retry_at = now + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _SLOWEST_RETRY_SECONDS)
            return
        has_run_ended = last is not None and last["reason"] not in ("", "drained")
        self.error = error
        self.is_over = bool(error) or has_run_ended or not was_asked_to_end
