"""What a loss is: a function of a few numbers for each target token, never of the whole logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


class Scalar(NamedTuple):
    """One microbatch's part of a named figure. The step's figure is the sum of the totals over that of the divisors."""

    total: Tensor | float  # A vector is summed element by element.
    divisor: Tensor | float | None = None  # Without one, the figure is the sum itself.


@dataclass(frozen=True)
class Targets:
    """The target tokens of one microbatch, sequence after sequence. Tensors of numbers are fp32, and of ids int64.

    The first four have a row for each target and carry gradients. The loss asks for those that may be None.
    """

    log_probs: Tensor
    candidate_log_probs: Tensor | None
    entropy: Tensor | None
    log_normalizer: Tensor | None  # This is the logsumexp of the logits.

    ids: Tensor
    sequence: Tensor  # The number of each target's sequence in the microbatch.
    position: Tensor  # Its place among the targets of that sequence.
    counts: Tensor  # The number of targets in each sequence.
    most_targets: int  # The largest of `counts`.

    # The named tensors that came with the batch.
    per_target: Mapping[str, Tensor]
    per_sequence: Mapping[str, Tensor]
    per_step: Mapping[str, Tensor]

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Sum a value of each target over each sequence. Unlike `index_add`, this rounds the same way every time."""
        padded = values.new_zeros(len(self.counts) * self.most_targets)
        padded = padded.index_copy(0, self.sequence * self.most_targets + self.position, values)
        return padded.view(len(self.counts), self.most_targets).sum(1)


LossResult = Tensor | tuple[Tensor, Mapping[str, Scalar]]


class Loss:
    """The loss of a microbatch. It must keep no state, as a microbatch may run on any worker, and more than once."""

    # The step's loss is the sum of its microbatches' losses, divided by its count of these.
    mean_over: Literal["targets", "sequences", "examples"] = "targets"
    # If each target adds a term of its own, the loss may be given some of a microbatch's targets at a time.
    # The LM head then never runs twice.
    is_sum_over_targets: bool = False

    needs_entropy: bool = False
    needs_log_normalizer: bool = False
    candidates: str | None = None  # This names a per-target tensor of ids, for `Targets.candidate_log_probs`.
    # The logits are divided by the first for all but the candidates, and by the second for those.
    temperature: float = 1.0
    candidate_temperature: float = 1.0

    needs_reference: bool = False  # `per_sequence` then has the starting model's `reference_log_probs`.
    # These columns of the rows go into `per_sequence` and `per_target`.
    sequence_columns: Sequence[str] = ()
    target_columns: Sequence[str] = ()

    def __call__(self, targets: Targets) -> LossResult:
        """Return the sum of the loss over the microbatch, alone or with named scalars."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, targets)")


class CrossEntropy(Loss):
    """Supervised training."""

    is_sum_over_targets = True

    def __call__(self, targets: Targets) -> LossResult:
        return -targets.log_probs.sum()
