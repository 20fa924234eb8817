"""Pruning single weights, as in SparseGPT (Frantar and Alistarh, 2023). Weights are [inputs, outputs]."""

import torch
from torch import Tensor

from swarm.compress.gptq import BATCH
from swarm.compress.hessian import inverse_factor
from swarm.compress.options import Sparsity
from swarm.model.layers.grad_accum_linear import product

_REFIT_STEPS = 8


def prune(weights: Tensor, hessian: Tensor, sparsity: Sparsity) -> Tensor:
    pruned = sparsegpt(weights, hessian, sparsity)
    return refit(weights, hessian, pruned)


def sparsegpt(weights: Tensor, hessian: Tensor, sparsity: Sparsity) -> Tensor:
    """In each run of inputs, each output loses the weights that the later inputs can best make up for."""
    factor = inverse_factor(hessian, torch.arange(len(hessian), device=hessian.device))
    spread = factor.diagonal().clone()[:, None]
    factor /= spread
    run = sparsity.run or BATCH
    pruned = weights.clone()
    for start in range(0, len(weights), BATCH):
        end = min(start + BATCH, len(weights))
        errors = torch.zeros_like(pruned[start:end])
        for first in range(start, end, run):
            last = min(first + run, end)
            rows = pruned[first:last]
            rows.addmm_(factor[start:first, first:last].T, errors[: first - start], alpha=-1)
            count = round(sparsity.share * last) - round(sparsity.share * first)
            cheapest = (rows / spread[first:last]).abs().topk(count, dim=0, largest=False, sorted=False).indices
            is_pruned = torch.zeros_like(rows, dtype=torch.bool).scatter_(0, cheapest, True)
            own_errors = errors[first - start : last - start]
            for offset, row in enumerate(rows):
                row.addmv_(own_errors[:offset].T, factor[first : first + offset, first + offset], alpha=-1)
                torch.mul(row, is_pruned[offset], out=own_errors[offset])
            rows.masked_fill_(is_pruned, 0)
        pruned[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return pruned


def refit(weights: Tensor, hessian: Tensor, pruned: Tensor) -> Tensor:
    """Move all the kept weights towards their best values, by conjugate gradients for each output.

    In SparseGPT's one sweep, a weight makes up only for those that are pruned before it.
    """
    tiny = torch.finfo(torch.float32).tiny
    result = pruned.T.contiguous()
    preconditioner = (result != 0) / hessian.diagonal()
    residual = product(weights.T.contiguous() - result, hessian)
    direction = residual * preconditioner
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(_REFIT_STEPS):
        curved = product(direction, hessian)
        step = size / (direction * curved).sum(1, keepdim=True).clamp(min=tiny)
        result.addcmul_(direction, step)
        residual.addcmul_(curved, step, value=-1)
        scaled = residual * preconditioner
        previous_size = size.clamp(min=tiny)
        size = (residual * scaled).sum(1, keepdim=True)
        direction = scaled.addcmul_(direction, size / previous_size)
    return result.T.contiguous()
