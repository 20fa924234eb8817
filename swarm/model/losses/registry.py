"""From the run file's `objective` to its loss."""

from collections.abc import Callable
from typing import Any

from swarm.model.losses.base import CrossEntropy, Loss
from swarm.model.losses.grpo import GrpoLoss
from swarm.settings import Objective

# Each is made from its objective's section of the settings.
LOSSES: dict[str, Callable[[Any], Loss]] = {
    "sft": lambda _: CrossEntropy(),
    "grpo": GrpoLoss,
}


def make_loss(objective: Objective) -> Loss:
    return LOSSES[objective.name](objective)
