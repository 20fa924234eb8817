"""`swarm pause` and `swarm resume`."""

import json
import sys
import time
import uuid

from swarm.cli.volunteer.control import Request, RunningVolunteer, Status, running_volunteers
from swarm.cli.volunteer.device_loan import HAND_OVER_SECONDS
from swarm.coordinator.events import make_event
from swarm.errors import InputError, SwarmError
from swarm.terminal.display import printable

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 120.0  # A `swarm join` that has just started answers once it has found its devices.


def pause(seconds: float | None, skips_hand_over: bool, as_json: bool) -> None:
    """Return once every worker's process has ended."""
    until = None if seconds is None else time.time() + seconds
    _send(Request(id=uuid.uuid4().hex, is_paused=True, until=until, skips_hand_over=skips_hand_over), as_json)


def resume(as_json: bool) -> None:
    _send(Request(id=uuid.uuid4().hex), as_json)


def _send(request: Request, as_json: bool) -> None:
    volunteers = running_volunteers()
    if not volunteers:
        raise InputError("no `swarm join` of this user is running on this machine")
    for volunteer in volunteers:
        volunteer.send(request)
    for volunteer in volunteers:
        if status := _await_answer(volunteer, request):
            _show(status, as_json)


def _await_answer(volunteer: RunningVolunteer, request: Request) -> Status | None:
    """Return the status in which the request is carried out, or None if that `swarm join` has ended."""
    deadline = time.monotonic() + _ANSWER_SECONDS + (HAND_OVER_SECONDS if request.is_paused else 0)
    has_told = False
    while volunteer.is_running():
        status = volunteer.status()
        if status and status.request == request.id:
            if not (request.is_paused and any(device.state == "pausing" for device in status.devices)):
                return status
            if not has_told:
                has_told = True
                print("handing over; `swarm pause --now` does not wait for that", file=sys.stderr, flush=True)
        elif (last := volunteer.last_request()) and last.id != request.id:
            if last.is_paused != request.is_paused:
                raise SwarmError("another `swarm pause` or `swarm resume` has taken this one's place")
            request = last
        if time.monotonic() > deadline:
            raise SwarmError("`swarm join` does not answer; is it suspended?")
        time.sleep(_POLL_SECONDS)
    return None


def _show(status: Status, as_json: bool) -> None:
    for device in status.devices:
        if as_json:
            print(json.dumps(make_event("volunteer", pid=status.pid, **device.model_dump())))
        else:
            reason = f": {device.text}" if device.text else ""
            print(printable(f"swarm join (pid {status.pid}), {device.device}: {device.state}{reason}"))
