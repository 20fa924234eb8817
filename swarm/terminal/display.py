"""Three ways to show a swarm's events: JSON, plain lines, and a live panel."""

import datetime
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, Protocol, TextIO, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from swarm.coordinator.events import make_event, prompt_text
from swarm.scheduling.ranges import name_blocks
from swarm.terminal.plan_text import memory_options, name_degrees, plan_notes
from swarm.terminal.queued_stream import QueuedStream, discard_output
from swarm.web.incident import Incident, name_duration
from swarm.web.incidents import Incidents
from swarm.web.throughput import Throughput

Event = dict[str, Any]
_SPARKS = "▁▂▃▄▅▆▇█"
_WORKERS_SHOWN = 12
_SCALARS_SHOWN = 4
_INCIDENTS_SHOWN = 3
_RECOVERY_WORDS = {"recovering": "recovering", "repeating": "repeating steps"}
_STATE_STYLES = {"active": "green", "joined": "yellow", "draining": "magenta"}


def _number(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def _source_losses(event: Event) -> str:
    sources = event.get("sources", {}).items()
    return "".join(f"; {name}: {_number(own['loss'], '.4f')} on {own['tokens']:,} tokens" for name, own in sources)


def _scalars(event: Event) -> str:
    """Vectors, and all but the first few scalars, are left to the events and the trackers."""
    numbers = [(name, value) for name, value in event.get("scalars", {}).items() if not isinstance(value, list)]
    return "".join(f"  {name} {_number(value, '.4g')}" for name, value in numbers[:_SCALARS_SHOWN])


def name_ranges(spans: list[list[int]]) -> str:
    return name_blocks(range(first, end) for first, end in spans)


def printable(text: str, but: str = "") -> str:
    """Escape control characters other than `but`. File contents and workers' names must not steer the terminal."""
    return "".join(c if c.isprintable() or c in but else repr(c)[1:-1] for c in text)


def _samples(event: Event) -> str:
    """Each prompt and completion has one line, so that no text can pass for a line of the run's."""
    lines = [f"samples after step {event['step']}:"]
    for sample in event["samples"]:
        ending = " [...]" if sample["is_truncated"] else ""
        lines += [f"  > {prompt_text(sample)}", f"    {sample['completion']}{ending}"]
    return "\n".join(map(printable, lines))


class TerminalSummary:
    """The state of a swarm as the terminal shows it, folded from its events."""

    def __init__(self, shows_secrets: bool = False, is_volunteer: bool = False) -> None:
        self._shows_secrets = shows_secrets
        self._is_volunteer = is_volunteer
        self._is_serving = False
        self._is_front_end = False
        self._contributions: dict[str, Event] = {}
        self._pauses: dict[str, Event] = {}  # A volunteer's, by device.
        self.steps = 0
        self.losses: deque[float] = deque(maxlen=48)
        self.workers: dict[str, Event] = {}
        self._throughput = Throughput()
        self._incidents = Incidents()
        self._changed_incidents: list[Incident] = []

    @property
    def step(self) -> int:
        return self._incidents.position.step

    def recall(self, events: Iterable[Event]) -> None:
        """Take in the incidents of the run's earlier coordinators. This comes before the `listening` event."""
        incidents = Incidents()
        for event in events:
            incidents.add(event)
        self._incidents = incidents

    def add(self, event: Event) -> None:
        previous_step = self.step
        if not self._is_volunteer:  # A volunteer hears only of its own workers.
            self._changed_incidents = self._incidents.add(event)
        if going_back := self._incidents.going_back:
            for _ in range(min(previous_step - going_back.step, len(self.losses))):
                self.losses.pop()
        match event["event"]:
            case "listening":
                self._throughput.restart()
                self._is_front_end = "models" in event
            case "plan":
                self.steps = event["steps"]
            case "contribution":
                self._contributions[event["worker"]] = event
            case "pausing" | "paused":
                self._pauses[event["device"]] = event
            case "resumed":
                self._pauses.pop(event["device"], None)
            case "ready":
                self._is_serving = True
            case "step":
                self._throughput.add(event)
                if event["loss"] is not None:
                    self.losses.append(event["loss"])
            case "worker" if event["state"] in ("left", "lost"):
                self.workers.pop(event["worker"], None)
            case "worker":
                self.workers[event["worker"]] = event

    def speed(self, now: float | None = None) -> str:
        """With `now`, the rate falls and the time left rises while a step is overdue."""
        is_running = self._incidents.is_running
        rates = self._throughput.rates(now if is_running else None)
        parts = [f"{rates.tokens_per_second:,.0f} tokens/s"] if rates else []
        if recovery := self._incidents.recovery:
            parts.append(_RECOVERY_WORDS[recovery])
        elif rates and is_running:
            parts.append(f"{datetime.timedelta(seconds=round(rates.seconds_left(self.step, self.steps)))} left")
        return "  ".join(parts)

    def line(self, event: Event, with_routine: bool = True) -> str | None:
        """Return the text that reports the event just added and its news of incidents, or None if there is none."""
        lines = [self._event_line(event)] if with_routine or not _is_routine(event) else []
        lines += map(self._incident_line, self._changed_incidents)
        return "\n".join(filter(None, lines)) or None

    def _incident_line(self, incident: Incident) -> str:
        sentences = incident.headline(), *incident.details(self._incidents.is_running)
        return printable(f"incident {incident.number}: {' '.join(sentences)}")

    def _event_line(self, event: Event) -> str | None:
        match event["event"]:
            case "listening" if "models" in event:
                return self._api_addresses(event)
            case "listening":
                return self._invitation(event)
            case "samples":
                return _samples(event)
            case "contribution":
                text = self._contribution_line()
            case "pausing":
                text = f"{event['device']} is handing over, to pause: {event['text']}"
            case "paused":
                text = f"{event['device']} is paused, and its memory is free: {event['text']}"
            case "resumed":
                text = f"{event['device']} is lent again"
            case "ready":
                text = "ready: a token has crossed every block"
            case "plan":
                stages = name_ranges(event["stages"])
                text = f"{event['steps']} steps in {event['precision']}; stages hold blocks {stages}"
                if "reason" in event:
                    text += f"; {memory_options(event)}; {event['reason']}"
                if "redundancy" in event:
                    text = "; ".join([text, *plan_notes(event)])
            case "step":
                loss = _number(event["loss"], ".4f")
                norm = _number(event["grad_norm"], ".3f")
                text = f"step {event['step']}/{self.steps}  loss {loss}  grad norm {norm}{_scalars(event)}"
                text += f"  {self.speed()}{_source_losses(event)}"
            case "eval":
                loss = _number(event["loss"], ".4f")
                text = f"held-out data after step {event['step']}: loss {loss}"
                if event["perplexity"] is not None:
                    text += f", perplexity {event['perplexity']:.2f}"
                text += _scalars(event) + _source_losses(event)
            case "worker":
                held = f", blocks {name_ranges(event['blocks'])}" if event["blocks"] else ""
                why = f": {event['reason']}" if event["reason"] else ""
                where = f"{event['host']}, pid {event['pid']}"
                if event.get("parallel"):
                    where += f", {name_degrees(event['parallel'])}"
                text = f"worker {event['worker']} ({where}) {event['state']}{held}{why}"
            case "data" if event["truncated"] or event["skipped"]:
                text = f"rows so far: {event['truncated']} truncated to data.seq_len, {event['skipped']} skipped"
            case "checkpoint":
                text = f"checkpoint of step {event['step']}: {event['path']}"
            case "best":
                text = f"step {event['step']} has the lowest held-out loss so far, and its checkpoint is kept"
            case "restore":
                text = f"continuing after step {event['step']}"
            case "done":
                text = f"done after step {event['step']}"
            case "stopped" if not event.get("has_unsaved_steps"):
                text = f"stopped after step {event['step']}; the same command resumes"
            case "notice":
                text = event["text"]
            case _:
                return None
        return printable(text)

    def _invitation(self, event: Event) -> str:
        """What is not a terminal may be a log, which is no place for an invite."""
        lines = [printable(f"listening on {event['address']}; the invites are in {event['state']}")]
        lines += [f"  dashboard: {event[kind]}" for kind in ("http", "https") if kind in event]
        if self._shows_secrets and "join" in event:
            if "http" in event:
                lines.append(f"  with its token, also the API key: {event['http']}/#token={event['http_token']}")
            lines += [f"  to lend a machine: swarm join {event['join']}", f"  for clients: {event['connect']}"]
        return "\n".join(lines)

    def _api_addresses(self, event: Event) -> str:
        lines = [printable(f"answering for {', '.join(event['models'])}; the key is in api.token in {event['state']}")]
        lines += [f"  API: {event[kind]}/v1" for kind in ("http", "https") if kind in event]
        if self._shows_secrets:
            lines.append(f"  its key: {event['http_token']}")
        return "\n".join(lines)

    def _contribution_line(self) -> str:
        tokens = sum(event["tokens"] for event in self._contributions.values())
        fetched = sum(event["fetched_bytes"] for event in self._contributions.values())
        return f"so far: {tokens:,} tokens computed, {fetched / 2**20:,.0f} MiB of weights fetched"

    def panel(self, now: float | None = None) -> Group:
        if self._is_volunteer:
            title = Text(f"{self._contribution_line()}; Ctrl-C hands over and leaves", "bold")
            pauses = [Text(self.line(event) or "", "yellow") for event in self._pauses.values()]
            return Group(title, *pauses, self._table())
        if self._is_front_end:
            return Group(Text("answering the API; Ctrl-C stops", "bold"))
        if self._is_serving:
            title = Text(f"serving with {len(self.workers)} worker(s); Ctrl-C stops", "bold")
            return Group(title, self._table(), *self._incident_list(now))
        if not self.steps:
            return Group(Text(f"starting; {len(self.workers)} worker(s) so far", "dim"))
        progress = Table.grid(padding=(0, 2))
        bar = ProgressBar(self.steps, self.step, width=30)
        progress.add_row(f"step {self.step}/{self.steps}", bar, self.speed(now))
        loss = Text()
        if losses := list(self.losses):
            low = min(losses)
            spread = (max(losses) - min(losses)) or 1
            loss.append(f"loss {losses[-1]:.4f}  ", "bold")
            loss.append("".join(_SPARKS[round(7 * (value - low) / spread)] for value in losses), "cyan")
        return Group(progress, loss, self._table(), *self._incident_list(now))

    def _incident_list(self, now: float | None) -> list[Text]:
        """The notable incidents stay in the panel, however many lines scroll past it."""
        incidents = self._incidents
        if not incidents.count:
            return []
        if now:
            incidents.count_time(now)
        title = f"{incidents.count:,} incident(s)"
        if self.steps:
            title += f"; {incidents.steps_lost:,} step(s) and {name_duration(incidents.downtime.seconds)} lost"
        notable = incidents.notable(_INCIDENTS_SHOWN)
        return [Text(title, "bold yellow"), *(Text(self._incident_line(incident)) for incident in notable)]

    def _table(self) -> Group:
        table = Table("blocks", "worker", "state", "host", "device", box=None, header_style="dim", pad_edge=False)
        workers = sorted(self.workers.values(), key=lambda worker: (not worker["blocks"], worker["blocks"]))
        for worker in workers[:_WORKERS_SHOWN]:
            name, host, device = (Text(printable(worker[key])) for key in ("worker", "host", "device"))
            state = Text(worker["state"], _STATE_STYLES[worker["state"]])
            table.add_row(name_ranges(worker["blocks"]), name, state, host, device)
        if len(workers) > _WORKERS_SHOWN:
            return Group(table, Text(f"and {len(workers) - _WORKERS_SHOWN} more", "dim"))
        return Group(table)


def _gap_line(lines: int) -> str:
    return f"{lines:,} line(s) are left out here, as nothing was reading them\n"


def _gap_event(lines: int) -> str:
    return json.dumps(make_event("notice", text=_gap_line(lines).strip())) + "\n"


@contextmanager
def _queued_output(as_json: bool) -> Iterator[TextIO]:
    """Yield a stream for standard output. Neither it nor `sys.stderr` can hold up the run meanwhile."""
    descriptor = 1
    if as_json:
        # Whatever a library or a child process prints goes to standard error instead.
        descriptor = os.dup(1)
        os.dup2(2, 1)
    is_shared = os.path.sameopenfile(descriptor, 2)
    output = QueuedStream(descriptor, sys.stdout.encoding, _gap_event if as_json else _gap_line)
    errors = QueuedStream(2, sys.stderr.encoding, _gap_line)
    try:
        with redirect_stderr(cast(TextIO, errors)):
            yield cast(TextIO, output)
    finally:
        is_read = output.drain()
        if not is_read:
            discard_output(descriptor)
            errors.write("swarm: nothing reads standard output, so its last lines are left out\n")
        if (is_shared and not is_read) or not errors.drain():
            discard_output(2)


def _is_routine(event: Event) -> bool:
    """Whether the live panel shows all that there is to say of an event."""
    if event["event"] == "worker":
        return not event["reason"]
    return event["event"] in ("step", "contribution")


class Display(Protocol):
    """Shows a swarm's events. Any thread may call it."""

    def __call__(self, event: Event) -> None: ...

    def recall(self, events: Iterable[Event]) -> None:
        """Take in the events of the run's earlier coordinators, without showing them."""


class _JsonDisplay:
    def __init__(self, output: TextIO) -> None:
        self._output = output

    def __call__(self, event: Event) -> None:
        self._output.write(json.dumps(event) + "\n")

    def recall(self, events: Iterable[Event]) -> None:
        pass


class LineDisplay:
    """Prints a line for each event that has one. Beside a live panel, it leaves out the routine ones."""

    def __init__(self, summary: TerminalSummary, print_line: Callable[[str], object], has_panel: bool = False) -> None:
        self._summary = summary
        self._print_line = print_line
        self._has_panel = has_panel
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._summary.add(event)
            line = self._summary.line(event, with_routine=not self._has_panel)
        if line:  # Printing takes the live panel's own lock, which is held while `panel` is called.
            self._print_line(line)

    def recall(self, events: Iterable[Event]) -> None:
        self._summary.recall(events)

    def panel(self) -> Group:
        with self._lock:
            return self._summary.panel(time.time())


@contextmanager
def display(as_json: bool, is_volunteer: bool = False) -> Iterator[Display]:
    """Yield what shows each event: as JSON, as a plain line, or on a terminal in a live panel."""
    summary = TerminalSummary(sys.stdout.isatty(), is_volunteer)
    with _queued_output(as_json) as output:
        if as_json:
            yield _JsonDisplay(output)
        elif not output.isatty():
            yield LineDisplay(summary, lambda line: output.write(line + "\n"))
        else:
            console = Console(file=output, highlight=False)
            lines = LineDisplay(summary, lambda line: console.print(Text(line), soft_wrap=True), has_panel=True)
            with Live(console=console, get_renderable=lines.panel, refresh_per_second=4):
                yield lines
