"""`swarm train`."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from swarm.cli.display import display
from swarm.cli.doors import Doors
from swarm.coordinator.events import Reporter
from swarm.settings import RAY_JOB, Settings, load_settings


def _keep_output(settings: Settings, notify: Callable[[str], None]) -> None:
    """A Ray job's working folder is deleted with the job."""
    is_relative = "://" not in settings.output and not Path(settings.output).expanduser().is_absolute()
    if is_relative and RAY_JOB in os.environ and "runtime_resources" in Path.cwd().parts:
        settings.output = str(Path.home() / settings.output)
        notify(f"the output is {settings.output} on the head, because Ray deletes a job's own folder")


def train(run_file: Path, overrides: Sequence[str], as_json: bool, doors: Doors) -> int:
    """Returns the exit status."""
    settings = load_settings(run_file, overrides)

    # Imported only now, so that a mistake in the run file is reported at once.
    from swarm.coordinator.coordinator import Coordinator
    from swarm.coordinator.run import prepare
    from swarm.fleet.cluster import ray_cluster
    from swarm.storage.output import History
    from swarm.web.site import Site
    from swarm.web.trackers import require_libraries, trackers_of
    from swarm.wire.channels import split_address

    if doors.listen:
        split_address(doors.listen)
    require_libraries(settings.logging)
    signals: list[int] = []
    with display(as_json) as show:
        notify = Reporter(show).notice
        _keep_output(settings, notify)
        run = prepare(settings, notify)
        site = Site(doors.http_ports, notify, lambda: History(run.output).news(run.output.generation), trackers_of(run))
        with ray_cluster() as cluster:
            from swarm.fleet.fleet import training_fleet

            fleet = training_fleet(cluster, run, notify)
            coordinator = Coordinator(run, fleet, show, doors.listen, doors.advertise, doors.state, site)

            def on_signal(number: int, _frame: Any) -> None:
                signals.append(number)
                if signals.count(signal.SIGINT) > 1:
                    raise KeyboardInterrupt
                coordinator.stop()

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, on_signal)
            sys.setswitchinterval(0.0005)  # preparing a batch must not hold up the commands
            return 0 if coordinator.train() else 128 + signals[0]
