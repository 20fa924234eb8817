"""Collectives that autograd can pass through.

Where every rank of an axis has the same tensor, each has only its own term of that tensor's gradient. The terms are
added where the tensor was gathered, and for a weight when its gradient is reduced.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swarm.model.parallel.mesh import Axis


def _gathered(tensor: Tensor, axis: Axis, dimension: int) -> Tensor:
    return axis.all_gather(tensor).movedim(0, dimension).flatten(dimension, dimension + 1)


def _scattered(tensor: Tensor, axis: Axis, dimension: int) -> Tensor:
    stacked = tensor.unflatten(dimension, (axis.size, -1)).movedim(dimension, 0)
    return axis.reduce_scatter(stacked)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, dimension: int) -> Tensor:
        ctx.where = axis, dimension
        return _gathered(tensor, axis, dimension)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _scattered(gradient, *ctx.where), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, dimension: int) -> Tensor:
        ctx.where = axis, dimension
        return _scattered(tensor, axis, dimension)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gathered(gradient, *ctx.where), None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, sums_gradient: bool) -> Tensor:
        ctx.axis = axis if sums_gradient else None
        return axis.sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.axis:
            gradient = ctx.axis.sum(gradient.clone(memory_format=torch.contiguous_format))
        return gradient, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        ctx.axis = axis
        ctx.counts = received, sent
        return axis.all_to_all(tensor, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.axis.all_to_all(gradient, *ctx.counts), None, None, None


def all_gather(tensor: Tensor, axis: Axis, dimension: int) -> Tensor:
    """Join the ranks' equal slices along a dimension."""
    return _AllGather.apply(tensor, axis, dimension % tensor.ndim)


def reduce_scatter(tensor: Tensor, axis: Axis, dimension: int) -> Tensor:
    """Return this rank's slice, along a dimension, of the sum over the ranks."""
    return _ReduceScatter.apply(tensor, axis, dimension % tensor.ndim)


def all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    """Return the sum over the ranks, of which each goes on to use another part."""
    return _AllReduce.apply(tensor, axis, True)


def sum_for_loss(tensor: Tensor, axis: Axis) -> Tensor:
    """Return the sum over the ranks, from which all compute the same loss, and so get its whole gradient."""
    return _AllReduce.apply(tensor, axis, False)


def all_to_all(tensor: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send each rank its number of rows, and return the rows that they send."""
    return _AllToAll.apply(tensor, axis, sent, received)
