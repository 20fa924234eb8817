"""From a step's rated completions to the examples that it trains on, and its figures. The formulas are TRL's."""

from collections.abc import Mapping, Sequence

import numpy as np

from swarm.data.example import Example
from swarm.model.labels import IGNORED
from swarm.settings import Grpo
from swarm.storage.rollouts import Rollouts

_EPSILON = 1e-4  # It is added to a standard deviation that divides.


def total_reward(rewards: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """Return the weighted sum of the functions that rated a completion, or None if none did."""
    terms = [weights[name] * reward for name, reward in rewards.items() if reward is not None]
    return sum(terms) if terms else None


def _rated(rewards: Sequence[float | None]) -> np.ndarray:
    return np.array([reward for reward in rewards if reward is not None], np.float64)


def _deviation(rewards: np.ndarray) -> float:
    return float(rewards.std(ddof=1)) if len(rewards) > 1 else 0.0


def _has_signal(rewards: Sequence[float | None]) -> bool:
    return len(set(_rated(rewards))) > 1


def advantages_of(groups: Sequence[Sequence[float | None]], scale_rewards: str) -> list[list[float]]:
    """Return how much better each completion is than its group's mean. An unrated one is neither better nor worse."""
    whole = _deviation(_rated([reward for group in groups for reward in group]))
    found = []
    for group in groups:
        if not _has_signal(group):  # The mean of equal rewards may differ from them in the last bit.
            found.append([0.0] * len(group))
            continue
        rated = _rated(group)
        scale = {"group": _deviation(rated) + _EPSILON, "batch": whole + _EPSILON, "none": 1.0}[scale_rewards]
        found.append([0.0 if reward is None else float(reward - rated.mean()) / scale for reward in group])
    return found


def training_examples(rollouts: Rollouts, prompts: Sequence[Example], objective: Grpo) -> list[Example]:
    """Return a sequence for each completion that adds to the gradient, and at least one, the longest first.

    The step's loss is divided by the targets that it trains on, which each sequence's `weight` undoes.
    """
    rewards = [[rollout.reward for rollout in group.completions] for group in rollouts.groups]
    every = [
        (prompt, rollout, advantage)
        for prompt, group, own in zip(
            prompts, rollouts.groups, advantages_of(rewards, objective.scale_rewards), strict=True
        )
        for rollout, advantage in zip(group.completions, own, strict=True)
    ]
    counted = [each for each in every if not (objective.mask_truncated_completions and each[1].is_truncated)]
    trained = [each for each in counted if objective.beta or objective.loss or each[2]]
    counted_targets = sum(len(rollout.ids) for _, rollout, _ in counted)
    trained_targets = sum(len(rollout.ids) for _, rollout, _ in trained)
    examples = []
    # A step without any signal still moves the weights by the optimizer's momentum, so it needs a gradient of zero.
    for prompt, rollout, advantage in trained or every[:1]:
        divisors = {
            "dapo": counted_targets,
            "grpo": len(every) * len(rollout.ids),
            "dr_grpo": len(every) * objective.max_completion_length,
        }
        weight = trained_targets / divisors[objective.loss_type] if trained else 0.0
        ids = np.concatenate([prompt.ids, rollout.ids]).astype(np.int32)
        labels = np.where(np.arange(len(ids)) < len(prompt.ids), IGNORED, ids).astype(np.int32)
        named = {"advantage": advantage, "weight": weight}
        examples.append(Example(ids, labels, prompt.where, prompt.source, per_sequence=named))
    return sorted(examples, key=lambda example: -len(example.ids))


def figures_of(rollouts: Rollouts) -> dict[str, float]:
    """Return the scalars of a step or an evaluation. The terminal shows the first four."""
    groups = [[rollout.reward for rollout in group.completions] for group in rollouts.groups]
    every = [rollout for group in rollouts.groups for rollout in group.completions]
    rated = _rated([rollout.reward for rollout in every])
    lengths = [len(rollout.ids) for rollout in every]
    figures = {
        "reward": rated.mean() if len(rated) else np.nan,
        "reward_std": _deviation(rated),
        "completion_length": np.mean(lengths),
    }
    if len(groups[0]) > 1:
        figures["no_signal"] = np.mean([not _has_signal(group) for group in groups])
    figures["completion_length/max"] = max(lengths)
    figures["truncated"] = np.mean([rollout.is_truncated for rollout in every])
    figures["unrated"] = 1 - len(rated) / len(every)
    for name in every[0].rewards:
        if len(own := _rated([rollout.rewards[name] for rollout in every])):
            figures[f"rewards/{name}"] = own.mean()
    logged = {name: value for name, value in rollouts.metrics.items() if name not in figures}
    return {name: float(value) for name, value in (figures | logged).items()}
