"""Folds a swarm's events into incidents. The dashboard and the terminal both take theirs from here."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from swarm.coordinator.events import Event
from swarm.web.downtime import Downtime
from swarm.web.incident import Incident, Outcome

MAX_INCIDENTS = 10_000
_MAX_UNREPLACED = 1024


@dataclass
class _Worker:
    incidents_before: int  # There had been this many when it joined.
    blocks: list[range] = field(default_factory=list)
    has_held_blocks: bool = False


def _overlap(spans: Iterable[range], others: Iterable[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a, b in itertools.product(spans, others))


class Incidents:
    """The newest incidents, oldest first, and the totals of all."""

    def __init__(self) -> None:
        self.newest: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self.count = 0
        self.steps_lost = 0
        self.downtime = Downtime()
        self.is_running = True
        self._step: int | None = None  # It stays None for a served model.
        self._now = 0.0
        self._is_resuming = False  # A coordinator has started, and has neither restored nor stepped.
        self._workers: dict[str, _Worker] = {}
        self._holders: Counter[int] = Counter()  # By block.
        self._open: list[Incident] = []
        self._unreplaced: deque[Incident] = deque(maxlen=_MAX_UNREPLACED)
        self._charged: Incident | None = None  # The time that is being lost goes to this one.
        self._changed: dict[int, Incident] = {}

    @property
    def recovery(self) -> str | None:
        """Return `recovering` while a failure holds up training, and `repeating` while lost steps are taken again."""
        if not self.is_running or self._step is None:
            return None
        for incident in self._open:
            is_waiting = incident.outcome is Outcome.UNDECIDED and incident.was_last_holder
            if is_waiting or incident.outcome is Outcome.ROLLING_BACK:
                return "recovering"
        return "repeating" if self._with(Outcome.REPEATING) else None

    def add(self, event: Event) -> list[Incident]:
        """Take in an event, and return the incidents of which it brings news."""
        self._changed = {}
        self._now = event.get("time", 0.0)
        match event["event"]:
            case "listening":
                self._restart()
            case "plan":
                self._step = self._step or 0
            case "step":
                self._stepped(event["step"], event["seconds"])
            case "worker" if event["state"] in ("lost", "left"):
                self._departed(event)
            case "worker":
                self._worker_changed(event)
            case "notice" if "fallback" in event:
                self._rolling_back(event["fallback"], event["cause"])
            case "restore":
                self._restored(event["step"])
            case "done" | "stopped" | "failed":
                self._ended(event)
        self.count_time(self._now)
        return list(self._changed.values())

    def count_time(self, now: float) -> None:
        """Bring the time lost up to date. It rises while nothing happens."""
        if not self.is_running:
            return
        self._charge(self.downtime.count(now))
        if self._step is None:
            for incident in self._open:
                incident.seconds_lost = max(incident.seconds_lost or 0.0, now - incident.time)

    def _charge(self, seconds: float) -> None:
        if self._charged:
            self._charged.seconds_lost = (self._charged.seconds_lost or 0.0) + seconds

    def _with(self, *outcomes: Outcome) -> list[Incident]:
        return [incident for incident in self._open if incident.outcome in outcomes]

    def _begin(self, kind: str, **facts: Any) -> Incident:
        self.count += 1
        incident = Incident(self.count, kind, self._now, self._step, **facts)
        self.newest.append(incident)
        self._open.append(incident)
        self._changed[incident.number] = incident
        if self._step is not None:
            self.downtime.disturb(self._now)
            self._charged = self._charged or incident
        return incident

    def _set_outcome(self, incident: Incident, outcome: Outcome) -> None:
        incident.outcome = outcome
        self._changed[incident.number] = incident
        if outcome is Outcome.SETTLED:
            self._open.remove(incident)

    # Workers.

    def _set_blocks(self, worker: _Worker, blocks: list[range]) -> None:
        self._holders.subtract(itertools.chain(*worker.blocks))
        self._holders.update(itertools.chain(*blocks))
        worker.blocks = blocks

    def _are_held(self, spans: list[range]) -> bool:
        return all(self._holders[block] for block in itertools.chain(*spans))

    def _departed(self, event: Event) -> None:
        worker = self._workers.pop(event["worker"], _Worker(0))
        blocks = worker.blocks
        self._set_blocks(worker, [])
        was_last_holder = not self._are_held(blocks)
        is_serving = self._step is None
        is_harmless = not was_last_holder if is_serving else not blocks
        if event["state"] == "left" and is_harmless:
            return
        who = {name: event[name] for name in ("worker", "host", "reason")}
        incident = self._begin(event["state"], **who, blocks=blocks, was_last_holder=was_last_holder)
        if blocks:
            incident.awaits_replacement = True
            self._unreplaced.append(incident)
        if is_serving and not was_last_holder:
            self._set_outcome(incident, Outcome.SETTLED)

    def _worker_changed(self, event: Event) -> None:
        worker = self._workers.setdefault(event["worker"], _Worker(self.count))
        self._set_blocks(worker, [range(*span) for span in event["blocks"]])
        if worker.blocks and not worker.has_held_blocks:
            worker.has_held_blocks = True
            self._replace(event["worker"], worker)
        if self._step is None:
            self.count_time(self._now)
            for incident in self._with(Outcome.UNDECIDED):
                if self._are_held(incident.blocks):
                    self._set_outcome(incident, Outcome.SETTLED)

    def _replace(self, name: str, worker: _Worker) -> None:
        """A worker stands in for itself, or else for one whose blocks it takes, or else for one lost before it came."""
        candidates = itertools.chain(
            (incident for incident in self._unreplaced if incident.worker == name),
            (incident for incident in reversed(self._unreplaced) if _overlap(incident.blocks, worker.blocks)),
            (incident for incident in reversed(self._unreplaced) if incident.number <= worker.incidents_before),
        )
        if incident := next(candidates, None):
            self._unreplaced.remove(incident)
            incident.replacement = name
            incident.awaits_replacement = False
            self._changed[incident.number] = incident

    # Steps, and going back.

    def _stepped(self, step: int, seconds: float) -> None:
        if step <= (self._step or 0):  # A coordinator that finds no checkpoint starts over with no `restore`.
            self._restored(step - 1)
        self._step = step
        self._is_resuming = False
        for incident in self._with(Outcome.UNDECIDED):
            if self._are_held(incident.blocks):  # Otherwise this step was committed just before the loss.
                self._set_outcome(incident, Outcome.SETTLED)
        is_further = step > self.downtime.furthest_step
        for incident in self._with(Outcome.REPEATING):
            if is_further or step > (incident.restored_step or 0) + incident.steps_lost:
                self._set_outcome(incident, Outcome.SETTLED)
        if is_further:
            self._charge(self.downtime.count(self._now, step - self.downtime.furthest_step))
            self.downtime.advance(step, self._now, seconds)
            self._charged = next(iter(self._open), None)
            if self._charged:
                self.downtime.disturb(self._now)

    def _cause(self) -> Incident | None:
        """Return the incident that a rollback is most likely due to."""
        suspects = self._with(Outcome.UNDECIDED, Outcome.ROLLING_BACK)
        suspects = [incident for incident in suspects if incident.blocks or not incident.worker]
        return max(
            suspects,
            key=lambda incident: (incident.outcome is Outcome.ROLLING_BACK, incident.was_last_holder, incident.number),
            default=None,
        )

    def _rolling_back(self, fallback: str, reason: str) -> None:
        cause = self._cause() or self._begin("rollback", reason=reason)
        cause.fallback = fallback
        self._set_outcome(cause, Outcome.ROLLING_BACK)

    def _restored(self, step: int) -> None:
        steps_lost = max(0, (self._step or 0) - step)
        cause = self._cause()
        if cause is None and steps_lost and not self._is_resuming:
            cause = self._begin("rollback")
        if cause:
            self._went_back(cause, step, steps_lost)
        elif steps_lost:  # The user chose an earlier checkpoint, and what followed it no longer counts.
            self.downtime.furthest_step = step
            for incident in self._with(Outcome.REPEATING):
                self._set_outcome(incident, Outcome.SETTLED)
        self._step = step
        self._is_resuming = False

    def _went_back(self, cause: Incident, step: int, steps_lost: int) -> None:
        cause.restored_step = step
        cause.steps_lost = steps_lost
        self.steps_lost += steps_lost
        if cause.fallback == "checkpoint" and not step:
            cause.fallback = "start"
        self._set_outcome(cause, Outcome.REPEATING if steps_lost else Outcome.SETTLED)
        self._charged = cause
        for other in self._with(Outcome.UNDECIDED, Outcome.ROLLING_BACK):
            if other.was_last_holder or not other.worker or _overlap(other.blocks, cause.blocks):
                other.counted_with = cause.number
                self._charge(other.seconds_lost or 0.0)
                other.seconds_lost = None
                self._set_outcome(other, Outcome.SETTLED)

    # Coordinators.

    def _restart(self) -> None:
        if self.is_running and self._step:
            self._begin("crash")
        self.is_running = True
        self._is_resuming = True
        self._workers.clear()
        self._holders.clear()
        while self._unreplaced:
            self._unreplaced.pop().awaits_replacement = False

    def _ended(self, event: Event) -> None:
        self.count_time(self._now)
        self.is_running = False
        if event["event"] == "failed":
            if self._step:
                self._begin("failed", reason=event["text"])
            return
        if event.get("has_unsaved_steps"):
            self._begin("interrupted")
        elif self._step is not None and event.get("step", 0) >= self._step:
            for incident in self._with(Outcome.UNDECIDED):
                self._set_outcome(incident, Outcome.SETTLED)
        self.downtime.pause()
        self._charged = None
