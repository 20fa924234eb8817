"""The run file's `growth` and `early_stopping`."""

from typing import Annotated, Literal

from pydantic import Field

from swarm.settings.section import Count, Section


class Ramp(Section):
    """A value that rises from `start` over the run's first `steps`, and then is the run's own."""

    start: Count
    steps: Annotated[int, Field(gt=0, le=10_000_000)]
    shape: Literal["linear", "doubling"] = "linear"

    def at(self, step: int, final: int) -> int:
        """Return the value at a step counted from 1."""
        done = step - 1
        if done >= self.steps:
            return final
        if self.shape == "linear":
            return self.start + (final - self.start) * done // self.steps
        phases = ((final - 1) // self.start).bit_length()  # This many values are below the final one.
        return self.start << (phases * done // self.steps)


class LengthRamp(Ramp):
    """A ramp of the sequence length."""

    start: Annotated[int, Field(ge=2)]
    shape: Literal["linear", "doubling"] = "doubling"


class Growth(Section):
    """Shorter sequences, as in GrowLength, or smaller batches, as in Cramming, at the start of a run."""

    seq_len: LengthRamp | None = None
    batch_size: Ramp | None = None


class EarlyStopping(Section):
    """The run ends after `patience` evaluations in a row that do not lower the held-out loss by `min_delta`."""

    patience: Count = 3
    min_delta: Annotated[float, Field(ge=0)] = 0.0
