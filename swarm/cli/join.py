"""`swarm join`. The parts are in `swarm/cli/volunteer/`."""

import functools
import signal
from collections.abc import Callable

from pydantic import ByteSize, TypeAdapter

from swarm.cli.signals import on_stop_signals
from swarm.cli.volunteer.supervisor import Availability, Supervisor
from swarm.cli.volunteer.worker_process import WorkerProcess, WorkerProcessOptions
from swarm.errors import InputError
from swarm.settings.parsing import parse_parallel
from swarm.terminal.display import display
from swarm.wire.auth.pki import WORKER, parse_invite, role_of


def bytes_in(text: str, option: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise InputError(f"{option} takes a size such as 8GiB, not {text!r}") from None


def join(invite: str, options: WorkerProcessOptions, availability: Availability, as_json: bool) -> None:
    if role_of(parse_invite(invite)) != WORKER:
        raise InputError("that invite is not for workers: use the one called `join`")
    if options.parallel is not None:
        parse_parallel(options.parallel)
    with display(as_json, is_volunteer=True) as show:
        supervisor = Supervisor(functools.partial(WorkerProcess, invite, options), availability, show)
        _on_signals(supervisor.leave)
        supervisor.run()


def _on_signals(leave: Callable[[], None]) -> None:
    """A second Ctrl-C leaves at once."""
    seen = []

    def handle(number: int) -> None:
        seen.append(number)
        if seen.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        leave()

    on_stop_signals(handle)
