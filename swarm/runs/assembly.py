"""The one place where a training run is put together. The command, `swarm.train` and the tests all call it."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from swarm.client import offline
from swarm.coordinator.events import Event, Reporter
from swarm.coordinator.interfaces import EventSink, FleetSource
from swarm.coordinator.training.auto_parallel import with_chosen_degrees
from swarm.coordinator.training.coordinator import TrainingCoordinator
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.preflight import ResolvedRun, resolve_run
from swarm.logs import log_exception
from swarm.runs.listen_options import ListenOptions
from swarm.runs.process_state import quick_thread_switches
from swarm.settings import RAY_JOB, TrainSettings
from swarm.storage.deadline import within
from swarm.storage.output import EventLogReader
from swarm.web.app import WebApp
from swarm.web.checkpoint_list import CheckpointList
from swarm.web.trackers import require_libraries, trackers_of
from swarm.wire.channels import split_address

Notify = Callable[[str], None]
HttpPorts = tuple[int | None, int | None]
_EVENTS_READ_AT_ONCE = 5000


def dashboard(run: ResolvedRun, ports: HttpPorts, notify: Notify) -> EventSink:
    """Return what serves the run's dashboard and feeds its trackers."""
    return WebApp(
        ports,
        notify,
        history=lambda: EventLogReader(run.output).news(run.output.generation),
        trackers=trackers_of(run),
        checkpoints=CheckpointList(run.settings.output),
    )


def _history(run: ResolvedRun, notify: Notify) -> Iterator[Event]:
    """Yield the events of all earlier coordinators, as far as the store answers."""
    events = EventLogReader(run.output).news(before=sys.maxsize)
    try:
        while some := within(run.settings.timeouts.hang, list, itertools.islice(events, _EVENTS_READ_AT_ONCE)):
            yield from some
    except Exception as error:
        notify(f"earlier incidents are left out here: {log_exception(error, 'reading the earlier events')}")


def _lasting(path: str, notify: Notify) -> str:
    """Move a relative path out of a Ray job's working folder, which is deleted with the job."""
    is_relative = "://" not in path and not os.path.isabs(os.path.expanduser(path))
    if is_relative and RAY_JOB in os.environ and "runtime_resources" in Path.cwd().parts:
        notify(f"{path} is {Path.home() / path} on the head, because Ray deletes a job's own folder")
        return str(Path.home() / path)
    return path


def _with_lasting_paths(settings: TrainSettings, notify: Notify) -> TrainSettings:
    settings = settings.model_copy(deep=True)
    settings.output = _lasting(settings.output, notify)
    if isinstance(folder := settings.logging.tensorboard, str):
        settings.logging.tensorboard = _lasting(folder, notify)
    return settings


class TrainingRun:
    """A run that is checked and has taken over its output. `train` must follow, and frees all that it holds."""

    def __init__(
        self,
        settings: TrainSettings,
        fleets: FleetSource,
        show: Callable[[Event], None],
        options: ListenOptions,
        site: Callable[[ResolvedRun, HttpPorts, Notify], EventSink] | None = dashboard,
        recall: Callable[[Iterable[Event]], None] | None = None,
    ) -> None:
        """`show` gets every event, on any thread, and must not block. Without a `site` the run answers no HTTP.

        `recall` gets the events of earlier coordinators, before this one starts.
        """
        if options.listen:
            split_address(options.listen)
        require_libraries(settings.logging)
        notify = Reporter(show).notice
        checks: list[Event] = []
        notify_and_save = Reporter(show, checks.append).notice
        run = resolve_run(_with_lasting_paths(settings, notify), notify_and_save)
        with ExitStack() as on_error:
            on_error.callback(run.corpus.close)
            if recall:
                recall(_history(run, notify))
            inference = on_error.enter_context(closing(Inference(run, offline, notify)))
            if run.settings.parallel == "auto":
                run = with_chosen_degrees(run, fleets.usable_nodes(run.settings, notify), notify_and_save)
            settings, fleet = fleets.for_training(run.settings, run.record.id, notify)
            self.resolved = run = replace(run, settings=settings, inference_digest=inference.digest)
            event_sink = site(run, options.http_ports, notify) if site else None
            self.coordinator = TrainingCoordinator(
                run, inference, fleet, show, options.listen, options.advertise, options.state, event_sink, checks
            )
            on_error.pop_all()

    def train(self, is_held: Callable[[], bool] = lambda: False) -> bool:
        """Train until the end or until `coordinator.stop`, and return whether the run is done."""
        with quick_thread_switches():
            return self.coordinator.train(is_held)
