"""`swarm train`."""

import signal
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from swarm.cli.signals import on_stop_signals, unwind
from swarm.runs.listen_options import ListenOptions
from swarm.settings import load_settings
from swarm.terminal.display import display


def train(run_file: Path, overrides: Sequence[str], as_json: bool, listen_options: ListenOptions) -> int:
    """Run the command, and return its exit status."""
    settings = load_settings(run_file, overrides)

    # Imported only now, so that a mistake in the run file is reported at once.
    from swarm.fleet.source import RayFleets
    from swarm.runs.assembly import TrainingRun

    on_stop_signals(unwind)
    signals: list[int] = []
    with display(as_json) as show, closing(RayFleets()) as fleets:
        run = TrainingRun(settings, fleets, show, listen_options, recall=show.recall)

        def on_signal(number: int) -> None:
            signals.append(number)
            if signals.count(signal.SIGINT) > 1:
                raise KeyboardInterrupt
            run.coordinator.stop()

        on_stop_signals(on_signal)
        return 0 if run.train() else 128 + signals[0]
