"""The loop of `swarm join`. It loads no PyTorch, so a paused volunteer holds next to nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from swarm.cli.volunteer.control import ControlFolder, Request
from swarm.cli.volunteer.device_loan import DeviceLoan, Pause
from swarm.cli.volunteer.gpu_use import GpuUnreadable, OwnerUse, open_cards
from swarm.cli.volunteer.hours import Hours
from swarm.cli.volunteer.worker_process import WorkerProcess
from swarm.coordinator.events import Event, make_event
from swarm.errors import describe

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Availability:
    """When the owner lends the machine."""

    hours: Hours
    idle_seconds: float | None = None  # With `--step-aside`, others must have left a GPU alone for this long.


def _clock_time(moment: datetime) -> str:
    return moment.strftime("%a %H:%M")


class Supervisor:
    """Keeps a worker on each device for as long as the owner allows it."""

    def __init__(
        self,
        new_process: Callable[[], WorkerProcess],
        availability: Availability,
        show: Callable[[Event], None],
        local_time: Callable[[], datetime] = datetime.now,
    ) -> None:
        self._new_process = new_process
        self._availability = availability
        self._show = show
        self._local_time = local_time
        self._is_leaving = False
        self._spare: WorkerProcess | None = None  # It has listed the devices, and is yet to be given one.
        self._loans: list[DeviceLoan] = []
        self._owner_use: dict[DeviceLoan, list[tuple[int, OwnerUse]]] = {}  # Each card is that of a rank.
        self._said: set[str] = set()

    def leave(self) -> None:
        """Hand over and end. It is safe in a signal handler."""
        self._is_leaving = True

    def run(self) -> None:
        """Return when every worker has left for good, and raise the first error of any."""
        control = self._open_control()
        try:
            self._find_devices()
            while loans := [loan for loan in self._loans if not loan.is_over]:
                request = control.request() if control else Request()
                self._update(loans, request)
                if control:
                    control.publish(request, [loan.status for loan in loans if not loan.is_over])
                time.sleep(_POLL_SECONDS)
        finally:
            for process in filter(None, [self._spare, *(loan.process for loan in self._loans)]):
                process.kill()
            if control:
                control.close()
        for loan in self._loans:
            if loan.error:
                raise loan.error

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._show(make_event("notice", text=text))

    def _open_control(self) -> ControlFolder | None:
        try:
            return ControlFolder()
        except OSError as error:
            self._say_once(f"warning: `swarm pause` will not find this volunteer: {describe(error)}")
            return None

    def _find_devices(self) -> None:
        """Only PyTorch knows them, so the first worker's process is asked."""
        spare = self._new_process()
        self._spare = spare
        while spare.machine is None and not spare.has_ended and not self._is_leaving:
            time.sleep(_POLL_SECONDS)
            spare.poll()
        if self._is_leaving:
            return
        if spare.machine is None:
            if error := spare.error():
                raise error
            return
        for warning in spare.machine["warnings"]:
            self._say_once(warning)
        idle_seconds = self._availability.idle_seconds
        for index, device in enumerate(spare.machine["devices"]):
            loan = DeviceLoan(device["name"], index, self._take_process, self._show)
            self._loans.append(loan)
            if idle_seconds is not None:
                cards = [(rank, card) for rank, uuid in enumerate(device["uuids"]) for card in open_cards(uuid)]
                self._owner_use[loan] = [(rank, OwnerUse(card.processes, idle_seconds)) for rank, card in cards]

    def _take_process(self) -> WorkerProcess:
        process = self._spare or self._new_process()
        self._spare = None
        return process

    def _update(self, loans: list[DeviceLoan], request: Request) -> None:
        now = time.monotonic()
        is_leaving = self._is_leaving
        if is_leaving and any(loan.process and loan.process.last_state for loan in loans):
            self._say_once("waiting for others to take over; Ctrl-C again leaves at once")
        machine_pause = self._pause_of_machine(request)
        for loan in loans:
            gpu_pause = self._pause_for_gpu(loan, now)
            loan.update(now, machine_pause or gpu_pause, is_leaving)
            if loan.error and not all(each.is_over for each in loans):
                self._say_once(f"{loan.device} is no longer lent: {loan.error}")
        if self._spare:
            self._spare.kill()
            self._spare = None

    def _pause_of_machine(self, request: Request) -> Pause | None:
        now = self._local_time()
        if request.is_paused and request.until is None:
            return Pause("command", "`swarm resume` ends the pause", None, request.skips_hand_over)
        if request.is_paused and request.until is not None and now.timestamp() < request.until:
            text = f"the pause ends on {_clock_time(datetime.fromtimestamp(request.until))}, or with `swarm resume`"
            return Pause("command", text, request.until, request.skips_hand_over)
        if start := self._availability.hours.next_start(now):
            return Pause("hours", f"its hours begin on {_clock_time(start)}", start.timestamp())
        return None

    def _pause_for_gpu(self, loan: DeviceLoan, now: float) -> Pause | None:
        uses = self._owner_use.get(loan, [])
        # A worker on the CPU is on no card, so all that a card shows is the owner's.
        process = loan.process if loan.device.startswith("cuda") else None
        for rank, use in uses:
            try:
                use.update(now, process is not None, process.pid_of(rank) if process else None)
            except GpuUnreadable as error:
                self._say_once(f"warning: {error}; going by the last reading")
        user = next((use.user for _, use in uses if use.user), None)
        if user is None:
            return None
        return Pause("gpu", f"{user} uses the GPU, which must then be idle for {self._availability.idle_seconds:g} s")
