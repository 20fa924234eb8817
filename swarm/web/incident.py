"""One failure, what it cost, and the words for it that the dashboard and the terminal share."""

import enum
from dataclasses import dataclass, field
from typing import Any

from swarm.scheduling.ranges import name_blocks

_SUBJECTS = {
    "crash": "The coordinator ended without warning",
    "failed": "The run failed",
    "interrupted": "The run was stopped at once",
    "rollback": "The run had to go back",
}

_PUBLIC_FIELDS = "number", "kind", "time", "step", "worker", "host", "steps_lost", "seconds_lost", "replacement"


class Outcome(enum.StrEnum):
    """What is known so far of an incident's cost."""

    UNDECIDED = "undecided"
    ROLLING_BACK = "rolling_back"
    REPEATING = "repeating"
    SETTLED = "settled"


def name_duration(seconds: float) -> str:
    """The page's `duration` gives the same words."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    if seconds < 172_800:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:.1f} days"


def name_departure(worker: str, host: str, state: str) -> str:
    return f"{worker} on {host} {'was lost' if state == 'lost' else 'left'}"


@dataclass(eq=False)
class Incident:
    """`kind` is `lost` or `left` for a worker, and otherwise one of the keys of `_SUBJECTS`."""

    number: int
    kind: str
    time: float
    step: int | None  # The last step before it. A served model has none.
    reason: str = ""
    worker: str = ""
    host: str = ""
    blocks: list[range] = field(default_factory=list)
    was_last_holder: bool = False  # No other worker held some of the blocks.
    outcome: Outcome = Outcome.UNDECIDED
    fallback: str = ""  # The run went back to the `backup`, the `checkpoint` or the `start`.
    restored_step: int | None = None
    steps_lost: int = 0
    unsaved_steps: int | None = None  # The run failed, and its checkpoint lacks this many. Workers may keep them.
    seconds_lost: float | None = None  # It is None if the run never waited for this one.
    counted_with: int | None = None  # The rollback that it led to is that incident's.
    replacement: str = ""
    awaits_replacement: bool = False

    @property
    def halts_run(self) -> bool:
        """Whether the run could not go on without some recovery."""
        return self.was_last_holder or not self.worker

    @property
    def is_costly(self) -> bool:
        return bool(self.steps_lost or self.halts_run) and not self.counted_with

    def headline(self) -> str:
        subject = _SUBJECTS.get(self.kind) or name_departure(self.worker, self.host, self.kind)
        when = f" after step {self.step:,}" if self.step else ""
        why = f": {self.reason.rstrip('.')}" if self.reason else ""
        return f"{subject}{when}{why}."

    def details(self, is_running: bool) -> list[str]:
        """Return a sentence each on the blocks, the cost in steps, the cost in time and the replacement."""
        cost = self._requests() if self.step is None else self._steps(is_running)
        return list(filter(None, [self._blocks(), cost, self._time(is_running), self._replacement(is_running)]))

    def _blocks(self) -> str:
        if not self.worker:
            return ""
        if not self.blocks:
            return "It held no blocks."
        noun = "block" if sum(map(len, self.blocks)) == 1 else "blocks"
        verb = "was the last to hold" if self.was_last_holder else "held"
        return f"It {verb} {noun} {name_blocks(self.blocks)}."

    def _requests(self) -> str:
        if not self.blocks:
            return ""
        if not self.was_last_holder:
            return "Other workers answer in its place."
        if self.outcome is Outcome.SETTLED:
            return "Requests had to wait until each block had a worker again."
        return "No request can be answered until each block has a worker again."

    def _steps(self, is_running: bool) -> str:
        if self.counted_with:
            return f"The cost is counted with incident {self.counted_with}."
        if self.outcome is Outcome.UNDECIDED or (self.outcome is Outcome.ROLLING_BACK and self.unsaved_steps):
            return self._prospect(is_running)
        if self.steps_lost:
            return self._lost_steps(is_running and self.outcome is Outcome.REPEATING)
        if self.fallback in ("backup", "checkpoint"):
            goes = "goes" if self.outcome is Outcome.ROLLING_BACK else "went"
            return f"No steps were lost: the run {goes} on from the {self.fallback} of step {self.restored_step:,}."
        return "No steps were lost."

    def _prospect(self, is_running: bool) -> str:
        if self.unsaved_steps == 0:
            return "No steps were lost: the newest checkpoint has them all."
        if self.unsaved_steps == 1:
            return "1 step is in no checkpoint, and may be lost."
        if self.unsaved_steps:
            return f"{self.unsaved_steps:,} steps are in no checkpoint, and may be lost."
        if not (is_running and self.worker):
            return "Any steps since the newest checkpoint may be lost."
        if self.was_last_holder:
            return "The run waits, and goes back unless it returns."
        return "No steps have been lost so far."

    def _lost_steps(self, is_repeating: bool) -> str:
        is_one = self.steps_lost == 1
        steps = "1 step" if is_one else f"{self.steps_lost:,} steps"
        were = "was" if is_one else "were"
        are = "is" if is_one else "are"
        if not self.restored_step:
            lost = f"There was no checkpoint; {steps if is_one else f'all {steps}'} {were} lost"
            return f"{lost}, and {are} being repeated." if is_repeating else f"{lost}."
        source = f"the {self.fallback or 'weights'} of step {self.restored_step:,}"
        if is_repeating:
            return f"{steps} {are} being repeated, from {source}."
        if self.outcome is Outcome.SETTLED:
            return f"{steps} {were} lost and repeated, from {source}."
        return f"{steps} {were} lost, back to {source}."

    def _time(self, is_running: bool) -> str:
        if self.seconds_lost is None:
            return ""
        is_rising = is_running and self.outcome is not Outcome.SETTLED
        return f"Time lost{' so far' if is_rising else ''}: {name_duration(self.seconds_lost)}."

    def _replacement(self, is_running: bool) -> str:
        if not self.blocks:
            return ""
        if self.replacement == self.worker:
            return "It has come back."
        if self.replacement:
            return f"Its replacement is {self.replacement}."
        return "No replacement has come yet." if is_running and self.awaits_replacement else "No replacement came."

    def as_json(self, is_running: bool) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PUBLIC_FIELDS} | {
            "blocks": [[span.start, span.stop] for span in self.blocks],
            "is_settled": self.outcome is Outcome.SETTLED,
            "is_costly": self.is_costly,
            "headline": self.headline(),
            "details": self.details(is_running),
        }
