"""The step that a run stands at, and the events that take it back to an earlier one."""

from typing import NamedTuple

from swarm.coordinator.events import Event


class GoingBack(NamedTuple):
    """The run goes on after `step`. Until that is final, the weights are not loaded, and may be another step's."""

    origin: int  # The run had taken this step last.
    step: int
    is_final: bool

    @property
    def steps_lost(self) -> int:
        return max(0, self.origin - self.step)


class Position:
    """Follows a run's step through its events."""

    def __init__(self) -> None:
        self.step = 0
        self.is_resuming = False  # A coordinator has started, and has neither restored nor stepped.
        self._origin: int | None = None  # It is set while the run goes back to a step that is not final.

    def add(self, event: Event) -> GoingBack | None:
        """Take in an event, and return how it takes the run back, if it does."""
        going_back = None
        match event["event"]:
            case "listening":
                self.is_resuming = True
            case "notice" if "fallback" in event:
                going_back = self._go_back(event["step"], is_final=False)
            case "stopped" if event.get("step", self.step) < self.step and not self.is_resuming:
                going_back = self._go_back(event["step"], is_final=False)
            case "restore":
                going_back = self._go_back(event["step"], is_final=True)
                self.is_resuming = False
            case "step":
                # A coordinator that finds no checkpoint starts over with no `restore`.
                if event["step"] <= self.step or self._origin is not None:
                    going_back = self._go_back(event["step"] - 1, is_final=True)
                self.step = event["step"]
                self.is_resuming = False
        return going_back

    def _go_back(self, step: int, is_final: bool) -> GoingBack:
        origin = self.step if self._origin is None else self._origin
        self._origin = None if is_final else origin
        self.step = step
        return GoingBack(origin, step, is_final)
