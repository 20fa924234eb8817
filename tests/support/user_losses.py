"""Losses as a user would write them, and some with the usual mistakes."""

import torch
from torch.nn import functional

import swarm


class Weighted(swarm.Loss):
    """Each row's mean cross-entropy times its `weight`, with a z-loss and an entropy bonus."""

    mean_over = "sequences"
    needs_entropy = True
    needs_log_normalizer = True
    sequence_columns = ("weight",)

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def __call__(self, targets):
        each = -targets.log_probs + 0.01 * targets.log_normalizer.square() - self.bonus * targets.entropy
        means = targets.sum_by_sequence(each) / targets.counts.clamp(min=1)
        scalars = {
            "entropy": swarm.Scalar(targets.entropy.sum(), len(targets.ids)),
            "parity": swarm.Scalar(functional.one_hot(targets.ids % 2, 2).sum(0)),
        }
        return (targets.per_sequence["weight"] * means).sum(), scalars


class Mean(swarm.Loss):
    def __call__(self, targets):
        return -targets.log_probs.mean()


class NotASum(swarm.Loss):
    is_sum_over_targets = True

    def __call__(self, targets):
        return targets.sum_by_sequence(targets.log_probs).square().sum()


class Unreduced(swarm.Loss):
    def __call__(self, targets):
        return -targets.log_probs


class Detached(swarm.Loss):
    def __call__(self, targets):
        return -targets.log_probs.detach().sum()


class NotFinite(swarm.Loss):
    def __call__(self, targets):
        return torch.log(targets.log_probs).sum()


class MissingTensor(swarm.Loss):
    def __call__(self, targets):
        return (targets.per_sequence["reward"] * targets.sum_by_sequence(targets.log_probs)).sum()


class BadName(swarm.Loss):
    def __call__(self, targets):
        return -targets.log_probs.sum(), {"two words": swarm.Scalar(1)}


def function(targets):
    return -targets.log_probs.sum()


class Anchored(swarm.Loss):
    needs_reference = True

    def __call__(self, targets):
        return (targets.sum_by_sequence(targets.log_probs) - targets.per_sequence["reference_log_probs"]).square().sum()


class Reinforce(swarm.Loss):
    def __call__(self, targets):
        advantage = targets.per_sequence["advantage"][targets.sequence]
        return (advantage * (targets.per_target["reference_log_probs"] - targets.log_probs)).sum()


class Taught(swarm.Loss):
    candidates = "teacher_ids"

    def __call__(self, targets):
        return -(targets.per_target["teacher_log_probs"].exp() * targets.candidate_log_probs).sum()
