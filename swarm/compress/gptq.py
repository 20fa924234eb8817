"""Calibrated rounding: GPTQ (Frantar et al., 2022), and then coordinate descent as in QuantEase (Behdin et al., 2023).

Weights are [inputs, outputs] here, so that one input's are contiguous. A Hessian is damped already.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from swarm.compress.grid import Grid, Scheme, fit_grid
from swarm.compress.hessian import inverse_factor

BATCH = 128  # Errors reach the inputs beyond a batch of this many in one product.


class Quantized(NamedTuple):
    grid: Grid
    steps: Tensor  # Each weight's code less its zero point.

    def values(self) -> Tensor:
        return self.grid.values(self.steps)


def quantize(weights: Tensor, hessian: Tensor, scheme: Scheme, keeps_zeros: bool) -> Quantized:
    """With `keeps_zeros`, a weight that is zero stays so."""
    grid = fit_grid(weights, scheme, hessian.diagonal().contiguous())
    order = hessian.diagonal().argsort(descending=True, stable=True)
    is_free = weights != 0 if keeps_zeros else None
    return descend(weights, hessian, gptq(weights, hessian, grid, order, is_free), is_free)


class _Rounder:
    """Rounds one input's weights to steps of their grid."""

    def __init__(self, grid: Grid, inputs: int, is_free: Tensor | None) -> None:
        self._size = inputs // len(grid.scales)
        self._scales = grid.scales.unbind()
        self._lowest = (-grid.zeros).unbind()
        self._highest = (grid.scheme.top - grid.zeros).unbind()
        self._is_free = is_free

    def scales(self, index: int) -> Tensor:
        return self._scales[index // self._size]

    def round_(self, steps: Tensor, index: int) -> Tensor:
        group = index // self._size
        steps.round_().clamp_(self._lowest[group], self._highest[group])
        return steps if self._is_free is None else steps.mul_(self._is_free[index])


def gptq(weights: Tensor, hessian: Tensor, grid: Grid, order: Tensor, is_free: Tensor | None = None) -> Quantized:
    """Round the inputs in this order, with those not yet rounded making up for each one's error."""
    factor = inverse_factor(hessian, order)
    factor /= factor.diagonal().clone()[:, None]
    rounder = _Rounder(grid, len(weights), is_free)
    indices = order.tolist()
    remaining = weights[order]
    steps = torch.empty_like(weights)
    for start in range(0, len(weights), BATCH):
        end = min(start + BATCH, len(weights))
        shares = factor[start:end, start:end].T.contiguous()
        errors = remaining[start:end]  # Each row turns from weights into their errors.
        for offset, index in enumerate(indices[start:end]):
            row = errors[offset].addmv_(errors[:offset].T, shares[offset, :offset], alpha=-1)
            scales = rounder.scales(index)
            rounded = rounder.round_(torch.div(row, scales, out=steps[index]), index)
            row.addcmul_(rounded, scales, value=-1)
        remaining[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return Quantized(grid, steps)


def descend(weights: Tensor, hessian: Tensor, first: Quantized, is_free: Tensor | None = None) -> Quantized:
    """Give each input in turn, and then each group's scales, the values that are best beside all the others."""
    steps = first.steps.clone()
    errors = first.values() - weights
    rounder = _Rounder(first.grid, len(weights), is_free)
    for start in range(0, len(weights), BATCH):
        end = min(start + BATCH, len(weights))
        shares = hessian[start:end] / hessian.diagonal()[start:end, None]
        excess = shares @ errors  # By this much each weight is above its best value.
        changes = torch.zeros_like(excess)
        for offset, index in enumerate(range(start, end)):
            row = excess[offset].addmv_(changes[:offset].T, shares[offset, start:index])
            scales = rounder.scales(index)
            rounded = rounder.round_(torch.addcdiv(steps[index], row, scales, value=-1), index)
            torch.sub(rounded, steps[index], out=changes[offset]).mul_(scales)
            steps[index] = rounded
        errors[start:end] += changes
    return Quantized(_refit_scales(first.grid, steps, errors, hessian), steps)


def _refit_scales(grid: Grid, steps: Tensor, errors: Tensor, hessian: Tensor) -> Grid:
    """A scale changes by at most a factor of two, so it keeps its sign."""
    scales = grid.scales.clone()
    size = len(steps) // len(scales)
    for group, old in enumerate(grid.scales):
        inputs = slice(group * size, (group + 1) * size)
        own = steps[inputs]
        slope = (own * (hessian[inputs] @ errors)).sum(0)
        curvature = (own * (hessian[inputs, inputs] @ own)).sum(0)
        best = old - slope / curvature.clamp(min=torch.finfo(torch.float32).tiny)
        scales[group] = grid.scheme.stored(old * (best / old).clamp(0.5, 2))
        errors[inputs] += own * (scales[group] - old)
    return grid._replace(scales=scales)
