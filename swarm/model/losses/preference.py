"""DPO (Rafailov et al., 2023), IPO (Azar et al., 2023) and KTO (Ethayarajh et al., 2024). Scalars have TRL's names."""

import torch
from torch.nn import functional

from swarm.model.labels import DESIRABLE, KL, REFERENCE
from swarm.model.losses.base import Loss, LossResult, Scalar, Targets
from swarm.settings.objective import Dpo, Kto


class DpoLoss(Loss):
    """Each chosen sequence is followed by its rejected one."""

    mean_over = "examples"
    needs_reference = True

    def __init__(self, settings: Dpo) -> None:
        self._beta = settings.beta
        self._is_ipo = settings.loss_type == "ipo"

    def __call__(self, targets: Targets) -> LossResult:
        log_probs = targets.sum_by_sequence(targets.log_probs)
        log_ratios = log_probs - targets.per_sequence[REFERENCE]
        if self._is_ipo:  # It compares the means over the tokens.
            chosen, rejected = (log_ratios / targets.counts.clamp(min=1)).view(-1, 2).unbind(1)
            losses = (chosen - rejected - 1 / (2 * self._beta)).square()
        else:
            chosen, rejected = log_ratios.view(-1, 2).unbind(1)
            losses = -functional.logsigmoid(self._beta * (chosen - rejected))
        pairs = len(losses)
        rewards = self._beta * log_ratios.detach().view(-1, 2)
        margins = rewards[:, 0] - rewards[:, 1]
        chosen_rewards, rejected_rewards = rewards.sum(0)
        chosen_log_probs, rejected_log_probs = log_probs.detach().view(-1, 2).sum(0)
        return losses.sum(), {
            "rewards/accuracies": Scalar((margins > 0).sum(), pairs),
            "rewards/margins": Scalar(margins.sum(), pairs),
            "rewards/chosen": Scalar(chosen_rewards, pairs),
            "rewards/rejected": Scalar(rejected_rewards, pairs),
            "logps/chosen": Scalar(chosen_log_probs, pairs),
            "logps/rejected": Scalar(rejected_log_probs, pairs),
        }


class KtoLoss(Loss):
    """The coordinator estimates the KL term over the whole batch, before the step."""

    mean_over = "examples"
    needs_reference = True

    def __init__(self, settings: Kto) -> None:
        self._settings = settings

    def __call__(self, targets: Targets) -> LossResult:
        settings = self._settings
        log_probs = targets.sum_by_sequence(targets.log_probs)
        log_ratios = log_probs - targets.per_sequence[REFERENCE]
        good = targets.per_sequence[DESIRABLE]
        bad = 1 - good
        weights = good * settings.desirable_weight + bad * settings.undesirable_weight
        losses = weights * torch.sigmoid(settings.beta * (bad - good) * (log_ratios - targets.per_step[KL]))
        rewards = settings.beta * log_ratios.detach()
        good_count = good.sum()
        bad_count = bad.sum()
        return losses.sum(), {
            "rewards/chosen": Scalar((good * rewards).sum(), good_count),
            "rewards/rejected": Scalar((bad * rewards).sum(), bad_count),
            "logps/chosen": Scalar((good * log_probs.detach()).sum(), good_count),
            "logps/rejected": Scalar((bad * log_probs.detach()).sum(), bad_count),
        }
