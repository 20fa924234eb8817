"""Folds a swarm's events into incidents. The dashboard and the terminal both take theirs from here."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from swarm.coordinator.events import Event
from swarm.web.downtime import Downtime
from swarm.web.incident import Incident, Outcome
from swarm.web.position import GoingBack, Position

MAX_INCIDENTS = 10_000
_MAX_UNREPLACED = 1024
_MAX_UNSETTLED_SHOWN = 16


@dataclass
class _Worker:
    incidents_before: int  # There had been this many when it joined.
    blocks: list[range] = field(default_factory=list)
    has_held_blocks: bool = False


def _overlap(spans: Iterable[range], others: Iterable[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a, b in itertools.product(spans, others))


def _importance(incident: Incident) -> tuple[bool, bool, int]:
    return incident.outcome is not Outcome.SETTLED, incident.is_costly, incident.number


class Incidents:
    """The newest incidents, oldest first, and the totals of all."""

    def __init__(self) -> None:
        self.newest: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self.count = 0
        self.steps_lost = 0
        self.downtime = Downtime()
        self.is_running = True
        self.position = Position()
        self.going_back: GoingBack | None = None  # The last event took the run back in this way.
        self._is_training = False
        self._now = 0.0
        self._workers: dict[str, _Worker] = {}
        self._holders: Counter[int] = Counter()  # By block.
        self._given_up: dict[str, list[range]] = {}  # These workers have given up these blocks since the last step.
        self._open: list[Incident] = []
        self._unreplaced: deque[Incident] = deque(maxlen=_MAX_UNREPLACED)
        self._charged: Incident | None = None  # The time that is being lost goes to this one.
        self._changed: dict[int, Incident] = {}

    @property
    def recovery(self) -> str | None:
        """Return `recovering` while a failure holds up training, and `repeating` while lost steps are taken again."""
        if not (self.is_running and self._is_training):
            return None
        if self._rollback() or any(incident.was_last_holder for incident in self._with(Outcome.UNDECIDED)):
            return "recovering"
        return "repeating" if self._with(Outcome.REPEATING) else None

    def notable(self, count: int) -> list[Incident]:
        """Return the unsettled, then the costly, then any others up to `count`, and the newest. The newest is first."""
        count = max(count, min(len(self._open), _MAX_UNSETTLED_SHOWN))
        chosen = set(heapq.nlargest(count, reversed(self.newest), key=_importance))
        chosen.update(itertools.islice(reversed(self.newest), 1))
        return sorted(chosen, key=lambda incident: -incident.number)

    def add(self, event: Event) -> list[Incident]:
        """Take in an event, and return the incidents of which it brings news."""
        self._changed = {}
        self._now = event.get("time", 0.0)
        self.count_time(self._now)
        was_resuming = self.position.is_resuming
        self.going_back = self.position.add(event)
        if self.going_back:
            self._go_back(self.going_back, event, was_resuming)
        match event["event"]:
            case "listening":
                self._restart()
            case "plan":
                self._is_training = True
                self.downtime.estimated_step_seconds = event.get("seconds") or self.downtime.estimated_step_seconds
            case "step":
                self._stepped(event["step"], event["seconds"])
            case "worker" if event["state"] in ("lost", "left"):
                self._departed(event)
            case "worker":
                self._worker_changed(event)
            case "notice" if "worker" in event:
                self._explain(event["worker"], event["cause"])
            case "failed":
                self._failed(event)
            case "done" | "stopped":
                self._stopped()
        self._choose_charged()
        return list(self._changed.values())

    # Time.

    def count_time(self, now: float) -> None:
        """Bring the time lost up to date. It rises while nothing happens."""
        if not self.is_running:
            return
        if self._is_training:
            self._charge(self.downtime.count(now))
            return
        for incident in self._open:
            incident.seconds_lost = max(incident.seconds_lost or 0.0, now - incident.time)

    def _charge(self, seconds: float) -> None:
        if self._charged:
            self._charged.seconds_lost = (self._charged.seconds_lost or 0.0) + seconds

    def _choose_charged(self) -> None:
        """The time goes to what halts the run, or else to the steps that it repeats, or else to a lost replica."""
        if not self.is_running:
            return
        undecided = self._with(Outcome.UNDECIDED)
        repeating = [] if self.position.is_resuming else self._with(Outcome.REPEATING)
        candidates = itertools.chain(
            self._with(Outcome.ROLLING_BACK),
            (incident for incident in undecided if incident.halts_run),
            reversed(repeating),
            undecided,
        )
        if incident := next(candidates, None):  # Otherwise the last one also has the wait for the next step.
            self._charged = incident
            if self._is_training:
                self.downtime.disturb(self._now)
            self.count_time(self._now)

    # Incidents.

    def _with(self, *outcomes: Outcome) -> list[Incident]:
        return [incident for incident in self._open if incident.outcome in outcomes]

    def _rollback(self) -> Incident | None:
        """Return the incident for which the run is going back now, if it is."""
        return next(iter(self._with(Outcome.ROLLING_BACK)), None)

    def _begin(self, kind: str, **facts: Any) -> Incident:
        self.count += 1
        facts.setdefault("step", self.position.step if self._is_training else None)
        incident = Incident(self.count, kind, self._now, **facts)
        self.newest.append(incident)
        self._open.append(incident)
        self._changed[incident.number] = incident
        if cause := self._rollback():
            incident.step = (cause.restored_step or 0) + cause.steps_lost
            self._count_with(incident, cause)
        return incident

    def _count_with(self, incident: Incident, cause: Incident) -> None:
        incident.counted_with = cause.number
        cause.seconds_lost = (cause.seconds_lost or 0.0) + (incident.seconds_lost or 0.0)
        incident.seconds_lost = None
        self._set_outcome(incident, Outcome.SETTLED)

    def _set_outcome(self, incident: Incident, outcome: Outcome) -> None:
        incident.outcome = outcome
        self._changed[incident.number] = incident
        if outcome is Outcome.SETTLED and incident in self._open:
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
        if not blocks and self._rollback():  # As a rollback begins, every worker gives up its blocks.
            blocks = self._given_up.get(event["worker"], [])
        is_harmless = not blocks if self._is_training else not was_last_holder
        if event["state"] == "left" and is_harmless:
            return
        who = {name: event[name] for name in ("worker", "host", "reason")}
        incident = self._begin(event["state"], **who, blocks=blocks, was_last_holder=was_last_holder)
        if blocks:
            incident.awaits_replacement = True
            self._unreplaced.append(incident)
        if is_harmless:
            self._set_outcome(incident, Outcome.SETTLED)

    def _explain(self, worker: str, cause: str) -> None:
        """A device group says why it failed only after its connection has closed."""
        if incident := next((each for each in reversed(self.newest) if each.worker == worker), None):
            incident.reason = cause
            self._changed[incident.number] = incident

    def _worker_changed(self, event: Event) -> None:
        worker = self._workers.setdefault(event["worker"], _Worker(self.count))
        if self._is_training and worker.blocks and not event["blocks"]:
            self._given_up[event["worker"]] = worker.blocks
        self._set_blocks(worker, [range(*span) for span in event["blocks"]])
        if worker.blocks and not worker.has_held_blocks:
            worker.has_held_blocks = True
            self._replace(event["worker"], worker)
        if not self._is_training:
            self._settle_covered()

    def _settle_covered(self) -> None:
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
        self._is_training = True
        self._given_up.clear()
        self._charge(self.downtime.stepped(step, self._now, seconds))
        if step == self.downtime.furthest_step:
            self._charged = None
        self._settle_covered()  # A step that was committed just before a loss settles nothing.
        for incident in self._with(Outcome.REPEATING):
            if step >= (incident.restored_step or 0) + incident.steps_lost:
                self._set_outcome(incident, Outcome.SETTLED)

    def _cause(self) -> Incident | None:
        """Return the incident that a rollback is most likely due to."""
        suspects = self._with(Outcome.UNDECIDED)
        newest = max(suspects, key=lambda each: (each.was_last_holder, each.halts_run, each.number), default=None)
        return self._rollback() or newest

    def _go_back(self, going_back: GoingBack, event: Event, was_resuming: bool) -> None:
        if event.get("has_unsaved_steps"):
            self._begin("interrupted", step=going_back.origin)
        cause = self._cause()
        if cause is None and going_back.is_final and (was_resuming or not going_back.steps_lost):
            self._resumed(going_back)
            return
        cause = cause or self._begin("rollback", step=going_back.origin, reason=event.get("cause", ""))
        if not going_back.is_final:
            cause.fallback = event.get("fallback", "checkpoint")
        if cause.fallback and not going_back.step:
            cause.fallback = "start"
        elif cause.fallback == "start":
            cause.fallback = "checkpoint"
        elif going_back.is_final and cause.fallback == "backup" and going_back.step != cause.restored_step:
            cause.fallback = ""  # It may have been an older backup, or a checkpoint.
        cause.restored_step = going_back.step
        self.steps_lost += going_back.steps_lost - cause.steps_lost
        cause.steps_lost = going_back.steps_lost
        if not going_back.is_final:
            self._set_outcome(cause, Outcome.ROLLING_BACK)
        else:
            self._set_outcome(cause, Outcome.REPEATING if cause.steps_lost else Outcome.SETTLED)
        self._charged = cause
        for other in self._with(Outcome.UNDECIDED):
            if other.halts_run or _overlap(other.blocks, cause.blocks):
                self._count_with(other, cause)
            else:
                self._set_outcome(other, Outcome.SETTLED)

    def _resumed(self, going_back: GoingBack) -> None:
        if going_back.steps_lost:  # The user chose an earlier checkpoint, and what followed it no longer counts.
            self.downtime.furthest_step = going_back.step
            for incident in self._with(Outcome.REPEATING):
                self._set_outcome(incident, Outcome.SETTLED)

    # Coordinators.

    def _restart(self) -> None:
        if self.is_running and self.downtime.furthest_step:
            self._begin("crash")
        self.is_running = True
        self._workers.clear()
        self._holders.clear()
        while self._unreplaced:
            self._unreplaced.pop().awaits_replacement = False

    def _failed(self, event: Event) -> None:
        self.is_running = False
        if not self.downtime.furthest_step:
            return
        for incident in self._with(Outcome.UNDECIDED):
            if not incident.halts_run:
                self._set_outcome(incident, Outcome.SETTLED)
        self._begin("failed", reason=event["text"])
        # Release 0.1.0 gave no step, and a coordinator that has just started may not know of its checkpoint yet.
        if "step" in event and (event["step"] or not self.position.is_resuming):
            for incident in self._with(Outcome.UNDECIDED):
                incident.unsaved_steps = max(0, self.position.step - event["step"])
            if (cause := self._rollback()) and self.position.step > event["step"]:
                cause.unsaved_steps = self.position.step + cause.steps_lost - event["step"]
                self._changed[cause.number] = cause

    def _stopped(self) -> None:
        self.is_running = False
        if self._is_training and not self.position.is_resuming:
            for incident in self._with(Outcome.UNDECIDED):
                self._set_outcome(incident, Outcome.SETTLED)
        self.downtime.pause()
        self._charged = None
