"""`swarm.train`. It loads torch only when it is called, so that a mistake in the settings is reported at once."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from swarm.runs.arguments import Run, settings_of
from swarm.runs.callbacks import Callback, Event, EventLoop
from swarm.runs.listen_options import ListenOptions
from swarm.runs.process_state import fatal_signals_put_off, library_variables_removed
from swarm.runs.result import TrainResult

if TYPE_CHECKING:
    from swarm.coordinator.interfaces import FleetSource
    from swarm.coordinator.training.preflight import ResolvedRun
    from swarm.terminal.display import Display

_RESULT_EVENTS = "step", "eval", "restore", "best", "done", "stopped"
T = TypeVar("T")


def _print_line(line: str) -> None:
    with suppress(OSError, ValueError):  # The run goes on if nobody reads its output.
        print(line, file=sys.stdout, flush=True)


def _line_display() -> "Display":
    """A notebook is saved with its output, so the lines hold no invite or token."""
    from swarm.terminal.display import LineDisplay, TerminalSummary

    return LineDisplay(TerminalSummary(), _print_line)


def _result(run: "ResolvedRun", generation: int, events: list[Event]) -> TrainResult:
    """Add what the output has of the starts before this generation. The run is saved, so an outage only warns."""
    from swarm.storage.deadline import within
    from swarm.storage.output import EventLogReader
    from swarm.storage.store_errors import explain_store_error

    def read(call: Callable[[], T], otherwise: T, what: str) -> T:
        try:
            return within(run.settings.timeouts.hang, call)
        except Exception as error:
            cause = explain_store_error(error, "reading the run's result")
            warnings.warn(f"the result lacks {what}, as the output cannot be read: {cause}", stacklevel=4)
            return otherwise

    def stored_best() -> int | None:
        best = run.best_checkpoint()
        return best[0].step if best else None

    def stored_events() -> list[Event]:
        return list(EventLogReader(run.output).news(generation))

    own_best = next((event["step"] for event in reversed(events) if event["event"] == "best"), None)
    best_step = read(stored_best, own_best, "any earlier start's best step")
    earlier: list[Event] = read(stored_events, [], "any earlier start's events")
    return TrainResult.of(run.output.folder.url, [*earlier, *events], best_step)


def train(
    run: Run = None,
    /,
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    callbacks: Callback | Iterable[Callback] | None = None,
    quiet: bool = False,
    listen: str | None = None,
    advertise: str | None = None,
    state: str | os.PathLike[str] | None = None,
    http_port: int | None = None,
    https_port: int | None = None,
    fleets: "FleetSource | None" = None,
    **overrides: Any,
) -> TrainResult:
    """Train, or resume if the run's output has a checkpoint. See docs/python.md.

    Args:
        run: The path of a run file, or a dict with the same keys.
        data: A `datasets.Dataset`, a list of rows or a path, in place of `data.path`; or keys of that section.
        eval_data: The same for `eval.path`.
        rewards: GRPO's reward functions, in place of `objective.rewards`.
        callbacks: Functions that get each event as a dict. One that returns True stops the run.
        quiet: Print no progress.
        listen: As the command's --listen. `advertise`, `state`, `http_port` and `https_port` are as its flags too.
        fleets: Where workers come from, in place of Ray.
        overrides: Keys of the run file, as in `steps=200` or `optimizer={"lr": 3e-5}`.

    Raises:
        InputError: Something that was given is wrong.
        SwarmError: The run cannot go on.
        KeyboardInterrupt: After a checkpoint, as is any exception that a callback raises.
    """
    given = {"data": data, "eval.path": eval_data, "objective.rewards": rewards}
    sources = {key: value for key, value in given.items() if value is not None}
    options = ListenOptions(listen, advertise, Path(state) if state else None, (http_port, https_port))
    with ExitStack() as signals, library_variables_removed(), ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="swarm-rows-", ignore_cleanup_errors=True))
        settings = settings_of(run, overrides | sources, Path(scratch))
        lines = None if quiet else _line_display()
        events: list[Event] = []

        def show(event: Event) -> None:
            if event["event"] in _RESULT_EVENTS:
                events.append(event)
            if lines:
                lines(event)

        loop = EventLoop(callbacks, show)

        from swarm.fleet.driver_process import DriverProcess
        from swarm.runs.assembly import TrainingRun

        source = fleets or stack.enter_context(closing(DriverProcess()))
        training = TrainingRun(settings, source, loop.add, options, recall=lines.recall if lines else None)
        generation = training.resolved.output.generation
        signals.enter_context(fatal_signals_put_off(loop.stop))
        loop.train(training)
        return _result(training.resolved, generation, events)
