"""GRPO's loss, for completions that were sampled from the very weights that it is taken at."""

import torch

from swarm.model.labels import REFERENCE
from swarm.model.losses.base import Loss, LossResult, Scalar, Targets
from swarm.settings import Grpo


class GrpoLoss(Loss):
    """Each sequence has its `advantage` and `weight` and, with a `beta`, each target its `reference_log_probs`."""

    is_sum_over_targets = True

    def __init__(self, objective: Grpo) -> None:
        self.temperature = objective.temperature
        self._beta = objective.beta

    def __call__(self, targets: Targets) -> LossResult:
        log_probs = targets.log_probs
        advantage, weight = (targets.per_sequence[name][targets.sequence] for name in ("advantage", "weight"))
        ratio = torch.exp(log_probs - log_probs.detach())  # Its value is 1, so PPO's clipping would never act.
        if not self._beta:
            return -(weight * advantage * ratio).sum()
        difference = targets.per_target[REFERENCE] - log_probs
        divergence = torch.expm1(difference) - difference
        loss = (weight * (self._beta * divergence - advantage) * ratio).sum()
        return loss, {"kl": Scalar(divergence.sum(), len(divergence))}
