"""What a swarm's events add up to: curves, marks and totals, in bounded memory however long it runs."""

import statistics
import threading
from collections import Counter, deque
from typing import Any, NamedTuple

from swarm.coordinator.events import Event, plain_scalars
from swarm.web.throughput import RECENT_STEPS, Throughput

_MAX_POINTS = 1000
_MAX_MARKS = 400
_MAX_SCALAR_CURVES = 64
_SERVING_SECONDS = 900


class _Point(NamedTuple):
    """The values of a run of steps."""

    last_step: int
    total: float
    steps: int

    def merged(self, later: "_Point") -> "_Point":
        return _Point(later.last_step, self.total + later.total, self.steps + later.steps)


class _Curve:
    """Means over runs of steps, which double in length whenever there are too many."""

    def __init__(self) -> None:
        self._points: list[_Point] = []
        self._stride = 1

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        point = _Point(step, value, 1)
        if self._points and self._points[-1].steps < self._stride:
            self._points[-1] = self._points[-1].merged(point)
        else:
            self._points.append(point)
        if len(self._points) == _MAX_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [earlier.merged(later) for earlier, later in pairs]
            self._stride *= 2

    def truncate(self, step: int) -> None:
        self._points = [point for point in self._points if point.last_step <= step]

    def points(self) -> list[tuple[float, float]]:
        return [(point.last_step, point.total / point.steps) for point in self._points]


class _Downtime:
    """The time lost to failures: after each, the time until the run gets further than before, less the usual."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.is_disturbed = False
        self._furthest = 0
        self._reached_at = 0.0
        self._usual: deque[float] = deque(maxlen=RECENT_STEPS)

    def stepped(self, step: int, now: float) -> None:
        if step <= self._furthest:
            return
        if self._reached_at:
            elapsed = now - self._reached_at
            if not self.is_disturbed:
                self._usual.append(elapsed)
            elif self._usual:
                expected = (step - self._furthest) * statistics.median(self._usual)
                self.seconds += max(0.0, elapsed - expected)
        self._furthest = step
        self._reached_at = now
        self.is_disturbed = False

    def pause(self) -> None:
        """Note that the user stopped the run, so that the time until it resumes is not lost."""
        self._reached_at = 0.0


class RunSummary:
    """The state of a swarm, folded from its events. One thread adds events, and any may read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._curves = {name: _Curve() for name in ("loss", "eval", "throughput")}
        self._scalar_curves: dict[str, _Curve] = {}  # Their names begin with train/ or eval/.
        self._serving: deque[tuple[float, int, float | None]] = deque(maxlen=_SERVING_SECONDS)
        self._marks: deque[Event] = deque(maxlen=_MAX_MARKS)
        self._log: deque[Event] = deque(maxlen=50)
        self._throughput = Throughput()
        self._totals: Counter[str] = Counter()
        self._downtime = _Downtime()
        self._active: set[str] = set()
        self._vitals: Event = {}
        self.expert_load: dict[str, list[float]] = {}  # Each block has its experts' shares of the last step.
        self._facts: dict[str, Any] = {"state": "starting", "step": 0, "steps": 0, "loss": None, "grad_norm": None}

    def add(self, event: Event) -> None:
        with self._lock:
            self._add(event)
            self._facts["time"] = event["time"]

    def _add(self, event: Event) -> None:
        facts = self._facts
        match event["event"]:
            case "listening":
                self._downtime.is_disturbed = True
                self._throughput.restart()
                facts["state"] = "starting"
                self._active.clear()
            case "plan":
                facts["steps"] = event["steps"]
            case "step":
                self._step(event)
            case "eval":
                self._curves["eval"].add(event["step"], event["loss"])
                facts["eval_loss"] = event["loss"]
                self._scalars(event, "eval")
            case "checkpoint":
                facts["checkpoint"] = event["step"]
                self._mark(event, "checkpoint", f"checkpoint of step {event['step']}")
            case "best":
                self._log.append({"time": event["time"], "kind": "notice", "text": f"step {event['step']} is the best"})
            case "restore":
                for curve in (*self._curves.values(), *self._scalar_curves.values()):
                    curve.truncate(event["step"])
                self._downtime.is_disturbed = True
                facts["step"] = event["step"]
                self._mark(event, "restore", f"continuing after step {event['step']}")
            case "worker":
                self._worker(event)
            case "notice":
                self._log.append({"time": event["time"], "kind": "notice", "text": event["text"]})
            case "ready":
                facts["state"] = "serving"
            case "done" | "stopped" | "failed" as end:
                facts["state"] = end
                self._log.append({"time": event["time"], "kind": end, "text": event.get("text", f"the run is {end}")})
                if end != "failed":
                    self._downtime.pause()
            case "vitals":
                self._vitals = event
                if event["kind"] == "serving":
                    self._serving.append((event["time"], event["sessions"], event["latency"]))

    def _step(self, event: Event) -> None:
        step = event["step"]
        tokens_per_second = self._throughput.add(event)
        self._curves["loss"].add(step, event["loss"])
        self._curves["throughput"].add(step, tokens_per_second)
        self._totals["tokens"] += event["tokens"]
        self._downtime.stepped(step, event["time"])
        self._facts.update(state="training", step=step, loss=event["loss"], grad_norm=event["grad_norm"])
        self._scalars(event, "train")
        self.expert_load = event.get("expert_load", self.expert_load)

    def _scalars(self, event: Event, kind: str) -> None:
        scalars = plain_scalars(event)
        if scalars:
            self._facts["scalars"] = self._facts.get("scalars", {}) | {kind: scalars}
        for name, value in scalars.items():
            key = f"{kind}/{name}"
            if key in self._scalar_curves or len(self._scalar_curves) < _MAX_SCALAR_CURVES:
                self._scalar_curves.setdefault(key, _Curve()).add(event["step"], value)

    def _worker(self, event: Event) -> None:
        worker = event["worker"]
        state = event["state"]
        why = f": {event['reason']}" if event["reason"] else ""
        if state in ("lost", "left"):
            self._active.discard(worker)
            self._downtime.is_disturbed = True
            what = "was lost" if state == "lost" else "left"
            self._mark(event, state, f"{worker} on {event['host']} {what}{why}")
        elif state == "active" and worker not in self._active:
            self._active.add(worker)
            self._mark(event, "join", f"{worker} on {event['host']} joined")

    def _mark(self, event: Event, kind: str, text: str) -> None:
        mark = {"time": event["time"], "step": event.get("step", self._facts["step"]), "kind": kind, "text": text}
        self._totals[kind] += 1
        self._marks.append(mark)
        self._log.append(mark)

    def figures(self, now: float | None = None) -> dict[str, Any]:
        """Return the current figures. With `now`, the rates fall while a step is overdue."""
        with self._lock:
            return {
                **self._vitals,
                **self._facts,
                "totals": dict(self._totals),
                **self._speed(now),
                "lost_seconds": self._downtime.seconds,
            }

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

    def page(self, now: float | None = None) -> dict[str, Any]:
        """Return all that the dashboard shows: the figures, with the curves, the marks and the log."""
        figures = self.figures(now)
        with self._lock:
            curves: dict[str, Any] = {name: curve.points() for name, curve in self._curves.items()}
            curves["sessions"] = [(at, sessions) for at, sessions, _ in self._serving]
            curves["latency"] = [(at, 1000 * latency) for at, _, latency in self._serving if latency]
            figures["scalar_curves"] = {name: curve.points() for name, curve in self._scalar_curves.items()}
            return figures | {"curves": curves, "marks": list(self._marks), "log": list(self._log)}
