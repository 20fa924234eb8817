"""A linear layer that adds its weight gradient straight into the accumulator.

Autograd would allocate each weight gradient and add it afterwards, which for a large head costs as much memory as
the head, and under autocast it would keep a 16-bit copy of the weights for every microbatch in flight.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from swarm.model.layers.rounded_weight import RoundedWeight

# Weight gradients are computed this many elements at a time, so that the temporary stays small.
_SLAB = {"cpu": 1 << 20}
_DEVICE_SLAB = 1 << 26
# With few tokens, a CPU's BLAS waits on memory. A product that stays in the cache, and an addition, take a third less.
_FEW_TOKENS = 16
_CACHED_SLAB = 1 << 17
_ONEDNN_MULTIPLICATIONS = 1 << 22  # Below this, oneDNN takes longer to prepare than to compute.


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@functools.cache
def _onednn_is_faster() -> bool:
    """PyTorch's default BLAS runs at about half of oneDNN's fp32 speed on some processors, and beats it on others."""
    if os.environ.get("SWARM_ONEDNN") == "0" or not torch.backends.mkldnn.is_available():
        return False
    if os.environ.get("SWARM_ONEDNN") == "1":
        return True
    x = torch.ones(256, 512)
    weight = torch.ones(512, 512)

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
        start = time.perf_counter()
        multiply(x, weight)
        return time.perf_counter() - start

    onednn_seconds = []
    default_seconds = []
    for _ in range(8):
        onednn_seconds.append(seconds(_onednn))
        default_seconds.append(seconds(functional.linear))
    return min(onednn_seconds) < 0.85 * min(default_seconds)


def _use_onednn(x: Tensor, outputs: int) -> bool:
    return (
        x.is_cpu and x.dtype == torch.float32 and x.numel() * outputs > _ONEDNN_MULTIPLICATIONS and _onednn_is_faster()
    )


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T, from the faster library."""
    return _onednn(x, weight) if _use_onednn(x, len(weight)) else functional.linear(x, weight)


def _add_widening(accumulator: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(accumulator, left, right, out_dtype=accumulator.dtype, out=accumulator)


@functools.cache
def _can_add_widening(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether cuBLAS adds a 16-bit product to an fp32 matrix in place. That depends on the card and on PyTorch."""
    if device.type != "cuda":
        return False
    accumulator = torch.ones(16, 16, device=device)
    ones = torch.ones(16, 16, device=device, dtype=dtype)
    try:
        _add_widening(accumulator, ones.T, ones)
    except RuntimeError:
        return False
    return bool((accumulator == 17).all())


def _add_weight_gradient(accumulator: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left.T @ right to the accumulator."""
    has_few_tokens = left.is_cpu and len(left) <= _FEW_TOKENS
    if left.dtype == accumulator.dtype and not has_few_tokens and not _use_onednn(left, right.shape[1]):
        accumulator.addmm_(left.T, right)
        return
    if left.dtype != accumulator.dtype and _can_add_widening(left.device, left.dtype):
        _add_widening(accumulator, left.T, right)
        return
    slab_size = _CACHED_SLAB if has_few_tokens else _SLAB.get(left.device.type, _DEVICE_SLAB)
    rows = max(1, slab_size // accumulator.shape[1])
    for slab, columns in zip(accumulator.split(rows), left.split(rows, dim=1), strict=True):
        slab.add_(product(columns.T, right.T))


class DeferredGradient(NamedTuple):
    """A weight's gradient, left.T @ right, that is not computed yet."""

    weight: Tensor
    left: Tensor
    right: Tensor

    def accumulate(self) -> None:
        assert self.weight.grad is not None
        _add_weight_gradient(self.weight.grad, self.left, self.right)


class WeightGradients:
    """What the linear layers of a stage do with their weight gradients in the current backward pass."""

    enabled = True  # A repeated microbatch must add nothing.
    deferred: list[DeferredGradient] | None = None  # If there is a list, they go there and not to the accumulators.

    def add(self, gradient: DeferredGradient) -> None:
        if self.deferred is None:
            gradient.accumulate()
        else:
            self.deferred.append(gradient)


class Products(Protocol):
    """How a linear layer multiplies by its weight."""

    weight: Tensor

    def refresh(self) -> None:
        """Follow a change of the weight."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's output, without its bias."""

    def backward(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the layer's input."""


class PlainProducts(RoundedWeight):
    """The `Products` of a linear layer in fp32 or in 16 bits."""

    def __init__(self, weight: Tensor, transposed: bool, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        self._transposed = transposed

    def forward(self, x: Tensor) -> Tensor:
        matrix = self.value(x.dtype)
        return product(x, matrix.T if self._transposed else matrix)

    def backward(self, gradient: Tensor) -> Tensor:
        matrix = self.value(gradient.dtype)
        return product(gradient, matrix if self._transposed else matrix.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, products: Products, transposed: bool, weight_gradients: WeightGradients
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.products = products
        ctx.transposed = transposed
        ctx.weight_gradients = weight_gradients
        return products.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        (x,) = ctx.saved_tensors
        gradient = gradient.contiguous()
        if ctx.weight_gradients.enabled and ctx.needs_input_grad[1]:
            rows = gradient.view(-1, gradient.shape[-1])
            inputs = x.reshape(-1, x.shape[-1])
            left, right = (inputs, rows) if ctx.transposed else (rows, inputs)
            ctx.weight_gradients.add(DeferredGradient(ctx.products.weight, left.detach(), right.detach()))
        input_gradient = ctx.products.backward(gradient) if ctx.needs_input_grad[0] else None
        return input_gradient, None, None, None, None


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer stores its weight as [inputs, outputs], as GPT-2's do."""
    return type(module).__name__ == "Conv1D"


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


def linear_sizes(module: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of inputs and outputs."""
    if not is_linear(module):
        raise TypeError(f"{type(module).__name__} is not a linear layer")
    rows, columns = module.weight.shape
    return (rows, columns) if is_transposed(module) else (columns, rows)


def accumulate_in_place(module: Any, products: Products, weight_gradients: WeightGradients) -> None:
    """Reroute a linear layer. If its weight is trained, its `.grad` must exist."""
    weight = module.weight
    bias = module.bias
    transposed = is_transposed(module)

    def forward(x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = _Linear.apply(x, weight, products, transposed, weight_gradients)
        return y if bias is None else y + bias.to(y.dtype)

    module.forward = forward


def skip_padding_on_device(table: nn.Embedding) -> None:
    """Keep the padding token from getting a gradient. PyTorch's sparse gradient counts such tokens on the host."""
    padding = table.padding_idx
    if padding is None or not table.weight.requires_grad:
        return
    table.padding_idx = None

    def detach_padding(_table: nn.Module, args: tuple, rows: Tensor) -> Tensor:
        is_padding = args[0] == padding
        return torch.where(is_padding[..., None], rows.detach(), rows)

    table.register_forward_hook(detach_padding)
