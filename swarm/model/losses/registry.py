"""From the run file's `objective` to its loss."""

from collections.abc import Callable
from typing import Any

from swarm.model.losses.base import CrossEntropy, Loss
from swarm.model.losses.distillation import DistillationLoss
from swarm.model.losses.grpo import GrpoLoss
from swarm.model.losses.preference import DpoLoss, KtoLoss
from swarm.model.losses.user_loss import make_user_loss
from swarm.settings import Objective

# Each is made from its objective's section of the settings.
LOSSES: dict[str, Callable[[Any], Loss]] = {
    "sft": lambda _: CrossEntropy(),
    "dpo": DpoLoss,
    "kto": KtoLoss,
    "distill": DistillationLoss,
    "grpo": GrpoLoss,
}


def make_loss(objective: Objective) -> Loss:
    if objective.loss:
        return make_user_loss(objective.loss, objective.options)
    return LOSSES[objective.name](objective)


def disables_dropout(objective: Objective, loss: Loss) -> bool:
    """The reference is scored without dropout, which would therefore be noise in every log-ratio."""
    return objective.disables_dropout or loss.needs_reference
