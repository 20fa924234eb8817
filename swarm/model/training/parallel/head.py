"""The LM head on a device group, whose ranks each have some of the targets and some of the vocabulary."""

from collections.abc import Mapping

import torch
from torch import Tensor

from swarm.model.losses.base import Loss
from swarm.model.parallel.collectives import sum_for_loss
from swarm.model.parallel.mesh import Axis, Mesh
from swarm.model.training.head import HeadPass
from swarm.model.training.vocabulary import Quantities, Vocabulary


class _LogNormalizer(torch.autograd.Function):
    """The logsumexp of rows whose columns are divided among ranks. It keeps only their softmax."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, logits: Tensor, axis: Axis) -> Tensor:
        largest = axis.max(logits.amax(-1).float())
        probabilities = (logits - largest[:, None]).exp_()
        total = axis.sum(probabilities.sum(-1))
        ctx.save_for_backward(probabilities, total)
        return largest + total.log()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        probabilities, total = ctx.saved_tensors  # type: ignore[attr-defined]
        return probabilities * (gradient / total)[:, None], None


class ShardedVocabulary(Vocabulary):
    """It takes the logits of this rank's tokens, and gives every rank of the axis the same quantities."""

    def __init__(self, tokens: slice, axis: Axis) -> None:
        self._tokens = tokens
        self._axis = axis

    def _logits_of(self, logits: Tensor, ids: Tensor) -> Tensor:
        is_own = (ids >= self._tokens.start) & (ids < self._tokens.stop)
        picked = logits.gather(1, (ids - self._tokens.start) * is_own).float()
        return sum_for_loss(picked.where(is_own, 0), self._axis)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -self.quantities(logits, targets, None, Loss())["log_probs"].sum()

    def quantities(self, logits: Tensor, targets: Tensor, candidates: Tensor | None, loss: Loss) -> Quantities:
        scaled = logits if loss.temperature == 1 else logits.float() / loss.temperature
        normalizer = _LogNormalizer.apply(scaled, self._axis)
        found = {"log_probs": self._logits_of(scaled, targets[:, None])[:, 0] - normalizer}
        if loss.needs_entropy:
            found["entropy"] = self._entropy(scaled.float(), normalizer)
        if loss.needs_log_normalizer:
            found["log_normalizer"] = normalizer
        if candidates is not None:
            if loss.candidate_temperature != loss.temperature:
                scaled = logits.float() / loss.candidate_temperature
                normalizer = _LogNormalizer.apply(scaled, self._axis)
            found["candidate_log_probs"] = self._logits_of(scaled, candidates) - normalizer[:, None]
        return found

    def _entropy(self, logits: Tensor, normalizer: Tensor) -> Tensor:
        """The normalizer's gradient must be the same on every rank, so it enters only after the sums."""
        fixed = normalizer.detach()
        shifted = logits - fixed[:, None]
        mean_shifted = sum_for_loss((shifted.exp() * shifted).sum(-1), self._axis) * (fixed - normalizer).exp()
        return normalizer - fixed - mean_shifted


class GatheredHead:
    """Stands for a `HeadPass` over all of a microbatch's targets, for a loss that the first rank calls."""

    def __init__(self, own: HeadPass, indexes: Tensor, count: int, mesh: Mesh) -> None:
        """`indexes` are those of this rank's targets among all `count`."""
        self._own = own
        self._indexes = indexes
        self._count = count
        self._mesh = mesh
        self._quantities: Quantities = {}

    def all_quantities(self, loss: Loss) -> Quantities:
        for name, own in self._own.all_quantities(loss).items():
            spread = own.new_zeros(self._count, *own.shape[1:]).index_copy_(0, self._indexes, own)
            self._quantities[name] = self._mesh.replicas("tensor").sum(spread)
        return dict(self._quantities)

    def backward_all(self, gradients: Mapping[str, Tensor], loss: Loss) -> None:
        """Only the first rank's gradients count."""
        own = {}
        for name, quantity in self._quantities.items():
            gradient = gradients[name].contiguous() if name in gradients else torch.zeros_like(quantity)
            own[name] = self._mesh.world.broadcast(gradient)[self._indexes]
        self._own.backward_all(own, loss)
