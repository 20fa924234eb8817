"""The values behind the dashboard's charts, in bounded memory however long a swarm runs."""

import itertools
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

Point = tuple[float, float]
_MAX_POINTS_SHOWN = 1000
_SERVING_SECONDS = 900
_MEAN_SECONDS = 60


class Curve:
    """A value at each step. Whenever there are `capacity` entries, each two become one that has their mean."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._stride = 1
        self._last_steps = array("q")
        self._totals = array("d")
        self._counts = array("I")
        self._shown_until = math.inf

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        if self._counts and self._counts[-1] < self._stride:
            self._last_steps[-1] = step
            self._totals[-1] += value
            self._counts[-1] += 1
            return
        if len(self._counts) == self._capacity:
            self._halve()
        self._last_steps.append(step)
        self._totals.append(value)
        self._counts.append(1)

    def _halve(self) -> None:
        pairs = range(0, self._capacity, 2)
        self._last_steps = self._last_steps[1::2]
        self._totals = array("d", (sum(self._totals[at : at + 2]) for at in pairs))
        self._counts = array("I", (sum(self._counts[at : at + 2]) for at in pairs))
        self._stride *= 2

    def hide_after(self, step: int) -> None:
        """Leave out the later values until `truncate` says which of them stay."""
        self._shown_until = step

    def truncate(self, step: int) -> None:
        self._shown_until = math.inf
        end = bisect_right(self._last_steps, step)
        del self._last_steps[end:], self._totals[end:], self._counts[end:]

    @property
    def newest(self) -> float | None:
        """The last value, unless it is known only as part of a mean."""
        end = bisect_right(self._last_steps, self._shown_until)
        return self._totals[end - 1] if end and self._counts[end - 1] == 1 else None

    def _bounds(self, window: tuple[int, int] | None) -> list[int]:
        """Divide the entries within a window. The size of a part is a power of two, so that parts stay as they are."""
        first = bisect_left(self._last_steps, window[0]) if window else 0
        end = bisect_right(self._last_steps, min(window[1], self._shown_until) if window else self._shown_until)
        size = 1
        while end - first > size * _MAX_POINTS_SHOWN:
            size *= 2
        return [*range(first, end, size), end]

    def points(self, window: tuple[int, int] | None = None) -> list[Point]:
        """Return the values from a window's first step to its last. A mean of several stands at the last of them."""
        return [
            (self._last_steps[end - 1], sum(self._totals[first:end]) / sum(self._counts[first:end]))
            for first, end in itertools.pairwise(self._bounds(window))
        ]

    def values_per_point(self, window: tuple[int, int] | None = None) -> int:
        bounds = self._bounds(window)
        return sum(self._counts[bounds[0] : bounds[1]]) if len(bounds) > 1 else 1


class Timings(NamedTuple):
    """Some waits, and their sum."""

    waits: int
    seconds: float


class ServingCurves:
    """A served model's last quarter of an hour, from the `vitals` of each second."""

    def __init__(self) -> None:
        self._sessions: deque[Point] = deque(maxlen=_SERVING_SECONDS)
        self._latency: deque[Point] = deque(maxlen=_SERVING_SECONDS)
        self._totals: dict[str, Timings] = {}
        self._timings: dict[str, deque[tuple[float, Timings]]] = {}

    def add(self, now: float, sessions: int, latency: float | None, totals: Mapping[str, Timings]) -> None:
        """`totals` has the API's waits of each kind since it started."""
        self._sessions.append((now, sessions))
        if latency:
            self._latency.append((now, 1000 * latency))
        for name, total in totals.items():
            before = self._totals.get(name, Timings(0, 0.0))
            recent = self._timings.setdefault(name, deque(maxlen=_SERVING_SECONDS))
            if total.waits > before.waits:
                recent.append((now, Timings(total.waits - before.waits, total.seconds - before.seconds)))
                self._totals[name] = total

    def means(self) -> dict[str, float]:
        """Return each kind of wait's mean in seconds, over the last minute in which there were any."""
        means = {}
        for name, recent in self._timings.items():
            if last := [timings for at, timings in recent if at > recent[-1][0] - _MEAN_SECONDS]:
                means[name] = sum(timings.seconds for timings in last) / sum(timings.waits for timings in last)
        return means

    def points(self) -> dict[str, list[Point]]:
        """Times are in milliseconds."""
        curves = {"sessions": list(self._sessions), "latency": list(self._latency)}
        for name, recent in self._timings.items():
            since = self._sessions[0][0]
            curves[name] = [(at, 1000 * timings.seconds / timings.waits) for at, timings in recent if at >= since]
        return curves
