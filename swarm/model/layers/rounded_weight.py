"""16-bit copies of fp32 weights, made once a step and shared by all of its microbatches."""

from typing import Any

import torch
from torch import Tensor, nn


class RoundedWeight:
    """A weight, and its copy in the type that products use. A weight that has that type needs no copy."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight
        self._copy: Tensor | None = None
        if weight.dtype != dtype:
            # As a parameter, it is not taken for an activation when a graph saves it.
            self._copy = nn.Parameter(weight.detach().to(dtype), requires_grad=False)

    def refresh(self) -> None:
        """Follow a change of the weight."""
        if self._copy is not None:
            self._copy.data.copy_(self.weight.detach())

    def value(self, dtype: torch.dtype) -> Tensor:
        """Return the weight in a type, with no graph."""
        if self._copy is not None and self._copy.dtype == dtype:
            return self._copy
        return self.weight.detach().to(dtype)


class _UseCopy(torch.autograd.Function):
    """Stands for a cast. The copy's gradient goes straight into the weight's accumulator, with no fp32 temporary."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rounded: RoundedWeight, dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        return rounded.value(dtype).view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.weight.grad.add_(gradient)
        return None, None, None


def is_experts(module: nn.Module) -> bool:
    return "Experts" in type(module).__name__


def round_experts(experts: nn.Module, dtype: torch.dtype) -> list[RoundedWeight]:
    """Have stacked experts compute with copies, as they multiply in their weights' type whatever autocast says."""
    copies = {
        name: RoundedWeight(weight, dtype)
        for name, weight in experts.named_parameters(recurse=False)
        if weight.dtype != dtype and not weight.is_meta
    }
    compute = experts.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        masters = dict(experts._parameters)
        for name, rounded in copies.items():
            experts._parameters[name] = _UseCopy.apply(rounded.weight, rounded, dtype)
        try:
            return compute(*args, **kwargs)
        finally:
            experts._parameters.update(masters)

    experts.forward = forward
    return list(copies.values())
