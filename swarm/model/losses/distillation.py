"""Distillation (Hinton et al., 2015) from a teacher's likeliest tokens."""

import torch

from swarm.model.labels import TEACHER_IDS, TEACHER_LOG_PROBS
from swarm.model.losses.base import Loss, LossResult, Scalar, Targets
from swarm.settings.objective import Distill


class DistillationLoss(Loss):
    """The KL divergence from the teacher's top k, normalised among themselves, to the student's whole distribution."""

    is_sum_over_targets = True
    candidates = TEACHER_IDS

    def __init__(self, settings: Distill) -> None:
        self.target_columns = () if settings.teacher else (TEACHER_IDS, TEACHER_LOG_PROBS)
        self.candidate_temperature = settings.temperature
        self._cross_entropy_weight = settings.cross_entropy_weight

    def __call__(self, targets: Targets) -> LossResult:
        assert targets.candidate_log_probs is not None
        temperature = self.candidate_temperature
        teacher = (targets.per_target[TEACHER_LOG_PROBS] / temperature).softmax(-1)
        divergence = (torch.xlogy(teacher, teacher) - teacher * targets.candidate_log_probs).sum()
        cross_entropy = -targets.log_probs.sum()
        # The square keeps the gradient's size as the temperature changes.
        loss = (1 - self._cross_entropy_weight) * temperature**2 * divergence
        if self._cross_entropy_weight:
            loss = loss + self._cross_entropy_weight * cross_entropy
        count = len(targets.ids)
        return loss, {"kl": Scalar(divergence, count), "cross_entropy": Scalar(cross_entropy, count)}
