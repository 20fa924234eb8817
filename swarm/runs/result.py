"""What `swarm.train` returns."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from swarm.errors import InputError

Event = dict[str, Any]
_PRECISIONS = "fp32", "bf16", "fp16"


@dataclass(frozen=True)
class TrainResult:
    """A run as it stands after `swarm.train`, with the steps of any earlier starts."""

    output: str
    step: int  # The last step, which a checkpoint holds.
    is_done: bool  # It took its last step, or stopped early. Otherwise the same call resumes it.
    best_step: int | None  # With `checkpoint.keep_best`, the step with the lowest held-out loss.
    history: list[Event] = field(repr=False)  # The `step` event of each step.
    evaluations: list[Event] = field(repr=False)  # The `eval` events.

    @classmethod
    def of(cls, output: str, events: Iterable[Event], best_step: int | None = None) -> "TrainResult":
        """Fold a run's events, which end with `done` or `stopped`. A step that was taken again counts once."""
        kept: dict[str, list[Event]] = {"step": [], "eval": []}
        ending: Event = {}
        for event in events:
            kind = event["event"]
            if kind in ("step", "eval", "restore", "done", "stopped"):
                for name, earlier in kept.items():
                    is_repeated = kind in ("step", name)
                    first_void = event["step"] if is_repeated else event["step"] + 1
                    while earlier and earlier[-1]["step"] >= first_void:
                        earlier.pop()
                kept.get(kind, []).append(event)
                ending = event
        return cls(output, ending["step"], ending["event"] == "done", best_step, kept["step"], kept["eval"])

    @property
    def metrics(self) -> dict[str, Any]:
        """The figures of the last step, and those of the last evaluation with `eval_` before their names."""
        metrics: dict[str, Any] = {"step": self.step}
        for prefix, events in (("", self.history), ("eval_", self.evaluations)):
            last = events[-1] if events else {}
            metrics |= {prefix + name: value for name, value in last.items() if name not in ("event", "time")}
        for evaluation in self.evaluations:
            if evaluation["step"] == self.best_step:
                metrics.update(best_step=self.best_step, best_eval_loss=evaluation["loss"])
        return metrics

    def export(
        self,
        destination: str | os.PathLike[str],
        step: int | None = None,
        *,
        best: bool = False,
        precision: str = "fp32",
        merge: bool = False,
        base: str | os.PathLike[str] | None = None,
    ) -> str:
        """Write a checkpoint as `swarm export` does, by default this result's, and return the destination."""
        from swarm.storage.export import export

        if precision not in _PRECISIONS:
            raise InputError(f"precision is one of {', '.join(_PRECISIONS)}, not {precision!r}")
        if best and step is not None:
            raise InputError("give either step or best")
        if best and self.best_step is None:
            raise InputError("the result has no best checkpoint: that needs checkpoint.keep_best, and an evaluation")
        folder = os.fspath(destination)
        chosen = self.step if step is None else step
        export(
            self.output,
            folder,
            "best" if best else chosen,
            precision,
            warnings.warn,
            merge,
            os.fspath(base) if base else None,
        )
        return folder
