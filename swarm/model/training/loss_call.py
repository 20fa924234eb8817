"""Calling a loss: which targets a microbatch has, what the loss is given of them, and what it returns."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.labels import IGNORED
from swarm.model.losses.base import CrossEntropy, Loss, Scalar, Targets
from swarm.model.training.head import HeadPass, WholeHead
from swarm.model.training.vocabulary import Quantities


class NamedTensors(NamedTuple):
    """What comes with a microbatch for its loss. The first have a row for each target, the second for each sequence."""

    per_target: Mapping[str, Tensor] = {}
    per_sequence: Mapping[str, Tensor] = {}
    per_step: Mapping[str, Tensor] = {}


def find_targets(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the flat positions that predict a token, and those tokens."""
    following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    positions = (following != IGNORED).nonzero().flatten()
    return positions, following[positions]


@dataclass
class LossCall:
    """One microbatch's loss. `host_tensors` must be uploaded, and the result passed to `run`."""

    loss: Loss
    labels: Tensor
    packed_lengths: Sequence[int]
    named: NamedTensors
    scalars: dict[str, Scalar] = field(default_factory=dict)
    _most_targets: int = 0

    @property
    def _is_cross_entropy(self) -> bool:
        return type(self.loss) is CrossEntropy

    def host_tensors(self) -> dict[str, Tensor]:
        """Return `predicting`, `targets` and whatever else the loss needs on the device."""
        predicting, targets = find_targets(self.labels)
        tensors = {"predicting": predicting, "targets": targets}
        if self._is_cross_entropy:
            return tensors
        lengths = self.packed_lengths or [self.labels.shape[1]] * len(self.labels)
        ends = torch.tensor(list(itertools.accumulate(lengths)))
        sequence = torch.bucketize(predicting, ends, right=True)
        counts = torch.bincount(sequence, minlength=len(lengths))
        self._most_targets = int(counts.max())
        position = torch.arange(len(sequence)) - (counts.cumsum(0) - counts)[sequence]
        tensors |= {"sequence": sequence, "position": position, "counts": counts}
        for scope, named in self.named._asdict().items():
            tensors |= {f"{scope}.{name}": tensor for name, tensor in named.items()}
        return tensors

    def candidates(self, uploaded: Mapping[str, Tensor]) -> Tensor | None:
        return uploaded[f"per_target.{self.loss.candidates}"] if self.loss.candidates else None

    def run(self, head: HeadPass, uploaded: Mapping[str, Tensor], weight: float) -> Tensor:
        """Return the summed loss. With gradients enabled, run the head backward from `weight` times it."""
        if not self.loss.is_sum_over_targets:
            return self.run_whole(head, uploaded, weight)
        total = torch.zeros((), device=uploaded["targets"].device)
        for chunk, rows in enumerate(head.chunks):
            if self._is_cross_entropy:
                loss = head.cross_entropy(chunk)
            else:
                loss = self._call(head.quantities(chunk, self.loss), uploaded, rows)
            total += loss.detach()
            if torch.is_grad_enabled():
                head.backward(chunk, [loss * weight])
        return total

    def run_whole(self, head: WholeHead, uploaded: Mapping[str, Tensor], weight: float) -> Tensor:
        """Do as `run` does, with one call of the loss for all targets."""
        quantities = head.all_quantities(self.loss)
        for quantity in quantities.values():
            quantity.requires_grad_(torch.is_grad_enabled())
        loss = self._call(quantities, uploaded, slice(None))
        if torch.is_grad_enabled():
            (loss * weight).backward()
            gradients = {name: each.grad for name, each in quantities.items() if each.grad is not None}
            head.backward_all(gradients, self.loss)
        return loss.detach()

    def _call(self, quantities: Quantities, uploaded: Mapping[str, Tensor], rows: slice) -> Tensor:
        targets = Targets(
            log_probs=quantities["log_probs"],
            candidate_log_probs=quantities.get("candidate_log_probs"),
            entropy=quantities.get("entropy"),
            log_normalizer=quantities.get("log_normalizer"),
            ids=uploaded["targets"][rows],
            sequence=uploaded["sequence"][rows],
            position=uploaded["position"][rows],
            counts=uploaded["counts"],
            most_targets=self._most_targets,
            per_target={name: uploaded[f"per_target.{name}"][rows] for name in self.named.per_target},
            per_sequence={name: uploaded[f"per_sequence.{name}"] for name in self.named.per_sequence},
            per_step={name: uploaded[f"per_step.{name}"] for name in self.named.per_step},
        )
        result = self.loss(targets)
        loss, scalars = result if isinstance(result, tuple) else (result, {})
        if not isinstance(loss, Tensor) or loss.ndim:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"a loss must return its sum as a tensor of one number, not {found}")
        for name, scalar in scalars.items():
            if not isinstance(scalar, Scalar):
                raise TypeError(f"the scalar {name!r} must be a Scalar(total, divisor), not {type(scalar).__name__}")
            add_scalar(self.scalars, name, scalar)
        if torch.is_grad_enabled() and not loss.requires_grad:  # As when a mask leaves nothing of this microbatch.
            return loss + 0 * targets.log_probs.sum()
        return loss


def add_scalar(scalars: dict[str, Scalar], name: str, scalar: Scalar) -> None:
    """Add a part of a figure to those of the same name."""
    total, divisor = map(_detached, scalar)
    if getattr(total, "ndim", 0) > 1 or getattr(divisor, "ndim", 0):
        raise TypeError(f"the scalar {name!r} must have a number or a vector as its total, and a number as its divisor")
    if earlier := scalars.get(name):
        total = total + earlier.total
        divisor = None if divisor is None else divisor + earlier.divisor
    scalars[name] = Scalar(total, divisor)


def _detached(value: Any) -> Any:
    return value.detach().float() if isinstance(value, Tensor) else value and float(value)
