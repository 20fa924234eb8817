"""The training time that failures take."""

import statistics
from collections import deque

from swarm.web.throughput import RECENT_STEPS


class Downtime:
    """After a failure, all the time until the run has made up for it is lost, less the usual time of any new step."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.furthest_step = 0
        self.estimated_step_seconds = 0.0  # It stands in for the usual time until that is measured.
        self._is_disturbed = False
        self._reached_at: float | None = None  # The run got to its furthest step then.
        self._counted = 0.0  # This much of the time since then is in `seconds` already.
        self._usual: deque[float] = deque(maxlen=RECENT_STEPS)

    def disturb(self, now: float) -> None:
        self._is_disturbed = True
        if self._reached_at is None:
            self._reached_at = now

    def count(self, now: float) -> float:
        """Bring `seconds` up to date, and return what was added."""
        if not self._is_disturbed:
            return 0.0
        usual_seconds = statistics.median(self._usual) if self._usual else self.estimated_step_seconds
        return self._count_until(now - usual_seconds)

    def _count_until(self, end: float) -> float:
        if not self._is_disturbed or self._reached_at is None:
            return 0.0
        added = max(0.0, end - self._reached_at - self._counted)
        self._counted += added
        self.seconds += added
        return added

    def stepped(self, step: int, now: float, step_seconds: float) -> float:
        """Note a step, and return what it adds to `seconds`."""
        if step < self.furthest_step:
            return 0.0
        added = 0.0
        if step == self.furthest_step:  # All the time since it was first taken has gained nothing.
            added = self._count_until(now)
        elif not self._is_disturbed:
            self._usual.append(step_seconds if self._reached_at is None else now - self._reached_at)
        self.pause()
        self.furthest_step = step
        self._reached_at = now
        return added

    def pause(self) -> None:
        """Note that the user stopped the run, so that the time until it resumes is not lost."""
        self._is_disturbed = False
        self._reached_at = None
        self._counted = 0.0
