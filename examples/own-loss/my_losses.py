"""Two losses of one's own. `PYTHONPATH=examples/own-loss swarm train examples/own-loss/run.yaml` uses the first."""

from torch.nn import functional

import swarm


class Focal(swarm.Loss):
    """Cross-entropy that counts a token less the likelier it already is (Lin et al., 2017)."""

    is_sum_over_targets = True

    def __init__(self, gamma=2.0):
        self.gamma = gamma

    def __call__(self, targets):
        weights = (1 - targets.log_probs.exp()) ** self.gamma
        loss = -(weights * targets.log_probs).sum()
        return loss, {"cross_entropy": swarm.Scalar(-targets.log_probs.sum(), len(targets.ids))}


class SimPO(swarm.Loss):
    """Preferences without a reference model (Meng et al., 2024). It takes the pairs of the objective dpo."""

    mean_over = "examples"

    def __init__(self, beta=2.0, margin=1.0):
        self.beta = beta
        self.margin = margin

    def __call__(self, targets):
        means = targets.sum_by_sequence(targets.log_probs) / targets.counts
        chosen, rejected = means[0::2], means[1::2]
        loss = -functional.logsigmoid(self.beta * (chosen - rejected) - self.margin).sum()
        return loss, {"accuracy": swarm.Scalar((chosen > rejected).sum(), len(chosen))}
