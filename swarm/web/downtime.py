"""The training time that failures take."""

import statistics
from collections import deque

from swarm.web.throughput import RECENT_STEPS


class Downtime:
    """After a failure, all the time until the run gets further than before is lost, less a step's usual time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.furthest_step = 0
        self.is_disturbed = False
        self._reached_at: float | None = None  # The run got to its furthest step then.
        self._counted = 0.0  # This much of the time since then is in `seconds` already.
        self._usual: deque[float] = deque(maxlen=RECENT_STEPS)

    def disturb(self, now: float) -> None:
        self.is_disturbed = True
        if self._reached_at is None:
            self._reached_at = now

    def count(self, now: float, steps: int = 1) -> float:
        """Bring `seconds` up to a time by which the run should be `steps` further, and return what was added."""
        if not self.is_disturbed or self._reached_at is None or not self._usual:
            return 0.0
        lost = now - self._reached_at - steps * statistics.median(self._usual)
        added = max(0.0, lost - self._counted)
        self._counted += added
        self.seconds += added
        return added

    def advance(self, step: int, now: float, step_seconds: float) -> None:
        """Note that the run is further than ever."""
        if not self._usual:
            self._usual.append(step_seconds)
        elif self._reached_at is not None and not self.is_disturbed:
            self._usual.append(now - self._reached_at)
        self.pause()
        self.furthest_step = step
        self._reached_at = now

    def pause(self) -> None:
        """Note that the user stopped the run, so that the time until it resumes is not lost."""
        self.is_disturbed = False
        self._reached_at = None
        self._counted = 0.0
