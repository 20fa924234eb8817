"""What a swarm's events add up to: curves, incidents and totals, in bounded memory however long it runs."""

import itertools
import shlex
import threading
from collections import Counter, deque
from pathlib import PurePath
from typing import Any, NamedTuple

from swarm.coordinator.events import Event, plain_scalars, prompt_text
from swarm.web.curves import Curve, ServingCurves
from swarm.web.incident import name_departure
from swarm.web.incidents import Incidents
from swarm.web.position import GoingBack
from swarm.web.throughput import Throughput

_CURVE_STEPS = 1 << 18  # A curve keeps each step's value for this long.
_SCALAR_CURVE_STEPS = 1 << 15
_MAX_SCALAR_CURVES = 64
_MAX_MARKS = 400
_MAX_LOG_LINES = 50
_ENDS = "done", "stopped", "failed"


class View(NamedTuple):
    """The part of a long run that a page shows."""

    window: tuple[int, int] | None = None  # The charts' first and last step.
    incidents: int = 20  # About this many of the most notable are given in full.
    scalar: str | None = None  # Only this scalar's curves are given. By default all are.


_WHOLE_RUN = View()


def _expert_summary(block: str, shares: list[float]) -> dict[str, Any]:
    most = max(shares)
    return {"block": block, "experts": len(shares), "busiest": shares.index(most), "most": most, "least": min(shares)}


def _restore_text(going_back: GoingBack) -> str:
    if going_back.steps_lost:
        return f"went back from step {going_back.origin} to step {going_back.step}"
    return f"resumed after step {going_back.step}, with no steps to repeat"


class RunSummary:
    """The state of a swarm, folded from its events. One thread adds events, and any may read."""

    def __init__(self, is_caught_up: bool = True) -> None:
        self.is_caught_up = is_caught_up  # Until it is, the time since its last event may be full of unread steps.
        self._lock = threading.Lock()
        self._curves = {name: Curve(_CURVE_STEPS) for name in ("loss", "eval", "throughput")}
        self._scalar_curves: dict[str, Curve] = {}  # Their names begin with train/ or eval/.
        self._serving = ServingCurves()
        self._marks: deque[Event] = deque(maxlen=_MAX_MARKS)
        self._log: deque[Event] = deque(maxlen=_MAX_LOG_LINES)
        self._throughput = Throughput()
        self._totals: Counter[str] = Counter()
        self._incidents = Incidents()
        self._active: set[str] = set()
        self._vitals: Event = {}
        self._samples: Event | None = None
        self.expert_load: dict[str, list[float]] = {}  # Each block has its experts' shares of the last step.
        self._facts: dict[str, Any] = {"state": "starting", "step": 0, "steps": 0, "loss": None, "grad_norm": None}

    def add(self, event: Event) -> None:
        with self._lock:
            self._incidents.add(event)
            if going_back := self._incidents.going_back:
                self._go_back(going_back)
            self._add(event)
            self._facts["time"] = max(event["time"], self._facts.get("time", 0))

    def _add(self, event: Event) -> None:
        facts = self._facts
        match event["event"]:
            case "listening":
                self._throughput.restart()
                self._active.clear()
                facts.update(state="starting", failure=None)
                if "state" in event:
                    facts["token_command"] = f"cat {shlex.quote(str(PurePath(event['state'], 'http.token')))}"
            case "plan":
                facts["steps"] = event["steps"]
            case "step":
                self._step(event)
            case "eval":
                self._curves["eval"].add(event["step"], event["loss"])
                facts["eval_loss"] = event["loss"]
                self._scalars(event, "eval")
            case "samples":
                samples = [sample | {"prompt": prompt_text(sample)} for sample in event["samples"]]
                self._samples = {"step": event["step"], "samples": samples}
            case "checkpoint":
                facts["checkpoint"] = event["step"]
                self._mark(event, "checkpoint", f"checkpoint of step {event['step']}")
            case "best":
                facts["best"] = {"step": event["step"], "loss": event["loss"]}
                self._note(event, "notice", f"step {event['step']} has the lowest held-out loss so far")
            case "restore" if going_back := self._incidents.going_back:
                self._mark(event, "restore", _restore_text(going_back))
            case "worker":
                self._worker(event)
            case "notice":
                self._note(event, "notice", event["text"])
            case "ready":
                facts["state"] = "serving"
            case end if end in _ENDS:
                facts.update(state=end, failure=event.get("text"))
                self._note(event, end, event.get("text", f"the run is {end}"))
            case "vitals":
                self._vitals = event
                if event["kind"] == "serving":
                    self._serving.add(event["time"], event["sessions"], event["latency"], event.get("waits", {}))

    def _step(self, event: Event) -> None:
        step = event["step"]
        tokens_per_second = self._throughput.add(event)
        self._curves["loss"].add(step, event["loss"])
        self._curves["throughput"].add(step, tokens_per_second)
        self._totals["tokens"] += event["tokens"]
        self._facts.update(state="training", step=step, loss=event["loss"], grad_norm=event["grad_norm"])
        self._scalars(event, "train")
        self.expert_load = event.get("expert_load", self.expert_load)

    def _go_back(self, going_back: GoingBack) -> None:
        """Forget all that was measured after a step."""
        facts = self._facts
        was_earlier = facts["step"] < going_back.origin
        step = facts["step"] = going_back.step
        for curve in (*self._curves.values(), *self._scalar_curves.values()):
            if going_back.is_final:
                curve.truncate(step)
            else:
                curve.hide_after(step)
        if not (going_back.steps_lost or was_earlier):
            return
        facts.update(loss=self._curves["loss"].newest, eval_loss=self._curves["eval"].newest, grad_norm=None)
        facts.pop("scalars", None)
        self.expert_load = {}
        if facts.get("checkpoint", 0) > step:
            del facts["checkpoint"]
        if "best" in facts and facts["best"]["step"] > step:
            del facts["best"]
        if self._samples and self._samples["step"] > step:
            self._samples = None

    def _scalars(self, event: Event, kind: str) -> None:
        scalars = plain_scalars(event)
        if scalars:
            self._facts["scalars"] = self._facts.get("scalars", {}) | {kind: scalars}
        for name, value in scalars.items():
            key = f"{kind}/{name}"
            if key not in self._scalar_curves and len(self._scalar_curves) < _MAX_SCALAR_CURVES:
                self._scalar_curves[key] = Curve(_SCALAR_CURVE_STEPS)
            if key in self._scalar_curves:
                self._scalar_curves[key].add(event["step"], value)

    def _worker(self, event: Event) -> None:
        worker = event["worker"]
        state = event["state"]
        why = f": {event['reason']}" if event["reason"] else ""
        if state in ("lost", "left"):
            self._active.discard(worker)
            self._mark(event, state, name_departure(worker, event["host"], state) + why)
        elif state == "active" and worker not in self._active:
            self._active.add(worker)
            self._mark(event, "join", f"{worker} on {event['host']} joined")

    def _note(self, event: Event, kind: str, text: str) -> None:
        self._log.append({"time": event["time"], "kind": kind, "text": text})

    def _mark(self, event: Event, kind: str, text: str) -> None:
        mark = {"time": event["time"], "step": event.get("step", self._facts["step"]), "kind": kind, "text": text}
        self._totals[kind] += 1
        self._marks.append(mark)
        self._log.append(mark)

    def figures(self, now: float | None = None) -> dict[str, Any]:
        """Return the current figures. With `now`, the rates fall and the time lost rises while a step is overdue."""
        with self._lock:
            return self._figures(now)

    def _figures(self, now: float | None) -> dict[str, Any]:
        if now and self.is_caught_up:
            self._incidents.count_time(now)
        figures = {
            **self._vitals,
            **self._facts,
            "totals": dict(self._totals),
            **self._speed(now),
            "lost_seconds": self._incidents.downtime.seconds,
            "lost_steps": self._incidents.steps_lost,
            "incident_count": self._incidents.count,
            "recovery": self._incidents.recovery,
        }
        if self._facts["state"] in _ENDS and "workers" in figures:
            ended = {"state": "ended", "tokens_per_second": 0.0, "busy": 0.0, "memory_used": 0, "sessions": 0}
            figures["workers"] = [worker | ended for worker in figures["workers"]]
        return figures

    def _speed(self, now: float | None) -> dict[str, float | None]:
        speed: dict[str, float | None] = {"tokens_per_second": None, "mfu": None, "seconds_left": None}
        is_running = self._facts["state"] == "training"
        rates = self._throughput.rates(now if is_running else None)
        if rates is None:
            return speed
        speed["tokens_per_second"] = rates.tokens_per_second
        peak_flops = sum(worker["peak_flops"] for worker in self._vitals.get("workers", ()))
        if peak_flops:
            speed["mfu"] = rates.input_tokens_per_second * self._vitals["flops_per_token"] / peak_flops
        if is_running:
            speed["seconds_left"] = rates.seconds_left(self._facts["step"], self._facts["steps"])
        return speed

    def page(self, now: float | None = None, view: View = _WHOLE_RUN) -> dict[str, Any]:
        """Return all that the dashboard shows."""
        with self._lock:
            return {
                **self._figures(now),
                **self._charts(view),
                **self._incident_fields(view),
                "marks": list(self._marks),
                "log": list(self._log),
                "samples": self._samples,
                "mean_waits": self._serving.means(),
                "experts": list(itertools.starmap(_expert_summary, self.expert_load.items())),
            }

    def _charts(self, view: View) -> dict[str, Any]:
        names = {key: key.partition("/")[2] for key in self._scalar_curves}
        scalars = {key: self._scalar_curves[key] for key, name in names.items() if view.scalar in (None, name)}
        curves = {name: curve.points(view.window) for name, curve in self._curves.items()}
        return {
            "curves": curves | self._serving.points(),
            "scalar_names": list(dict.fromkeys(names.values())),
            "scalar_curves": {key: curve.points(view.window) for key, curve in scalars.items()},
            "values_per_point": {
                key: curve.values_per_point(view.window) for key, curve in (self._curves | scalars).items()
            },
            "furthest_step": max(self._facts["step"], self._incidents.downtime.furthest_step),
        }

    def _incident_fields(self, view: View) -> dict[str, Any]:
        """The newest incidents come first. Each mark has its incident's number, step or else time, and lost steps."""
        incidents = self._incidents
        return {
            "incidents": [incident.as_json(incidents.is_running) for incident in incidents.notable(view.incidents)],
            "incident_marks": [
                (incident.number, incident.time if incident.step is None else incident.step, incident.steps_lost)
                for incident in incidents.newest
            ],
        }
