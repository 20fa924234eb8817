"""`swarm train`."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swarm.cli.display import display
from swarm.settings import load_settings


def train(
    run_file: Path,
    overrides: Sequence[str],
    as_json: bool,
    listen: str | None,
    advertise: str | None,
    state: Path | None,
) -> int:
    """Returns the exit status."""
    settings = load_settings(run_file, overrides)
    # Imported only now, so that a mistake in the run file is reported at once.
    from swarm.coordinator.coordinator import Coordinator
    from swarm.coordinator.events import make_event
    from swarm.coordinator.run import prepare
    from swarm.fleet.cluster import ray_cluster
    from swarm.wire.channels import split_address

    if listen:
        split_address(listen)
    signals: list[int] = []
    with display(as_json) as show:
        run = prepare(settings, lambda text: show(make_event("notice", text=text)))
        with ray_cluster() as cluster:
            from swarm.fleet.fleet import training_fleet

            coordinator = Coordinator(run, training_fleet(cluster, run), show, listen, advertise, state)

            def on_signal(number: int, _frame: Any) -> None:
                signals.append(number)
                if signals.count(signal.SIGINT) > 1:
                    raise KeyboardInterrupt
                coordinator.stop()

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, on_signal)
            sys.setswitchinterval(0.0005)  # preparing a batch must not hold up the commands
            return 0 if coordinator.train() else 128 + signals[0]
