"""All of training's arithmetic across the vocabulary: from logits to a few numbers for each target."""

from torch import Tensor
from torch.nn import functional

from swarm.model.layers.compiler import compiled
from swarm.model.losses.base import Loss

Quantities = dict[str, Tensor]  # The fields of `Targets` that carry gradients, by name.


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """`targets` is a column, as a compiled function takes any size in all dimensions but the last."""
    return functional.cross_entropy(logits.float(), targets[:, 0], reduction="sum")


def _target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -functional.cross_entropy(logits.float(), targets[:, 0], reduction="none")


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


class Vocabulary:
    """Its methods take logits with a row for each target, and build a graph if gradients are enabled."""

    def __init__(self, is_compiled: bool = False) -> None:
        self._summed_loss = compiled(_summed_loss) if is_compiled else _summed_loss
        self._target_log_probs = compiled(_target_log_probs) if is_compiled else _target_log_probs

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the targets' negative log-probabilities, in fewer kernels than `quantities` takes."""
        return self._summed_loss(logits, targets[:, None])

    def quantities(self, logits: Tensor, targets: Tensor, candidates: Tensor | None, loss: Loss) -> Quantities:
        """Return what the loss asks for. `candidates` has a row of further ids for each target."""
        scaled = _tempered(logits, loss.temperature)
        if candidates is None and not (loss.needs_entropy or loss.needs_log_normalizer):
            return {"log_probs": self._target_log_probs(scaled, targets[:, None])}
        scaled = scaled.float()
        log_probs = scaled.log_softmax(-1)
        found = {"log_probs": log_probs.gather(1, targets[:, None])[:, 0]}
        if loss.needs_entropy:
            found["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
        if loss.needs_log_normalizer:
            found["log_normalizer"] = scaled.logsumexp(-1)
        if candidates is not None:
            if loss.candidate_temperature != loss.temperature:
                log_probs = _tempered(logits, loss.candidate_temperature).float().log_softmax(-1)
            found["candidate_log_probs"] = log_probs.gather(1, candidates)
        return found
