"""What lies between the products of a Llama block. Each takes contiguous rows, and runs a GPU's kernel if it may."""

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.ops import gpu_kernels
from swarm.model.ops.gpu_kernels import random_values, relative_error

QueryKeyNorms = tuple[Tensor, Tensor, float]  # The weights for the queries and for the keys, and the epsilon.
_CHECKED_ROWS = 3


def plain_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalize with the same rounding as `transformers`."""
    return functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype) * weight


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    def error() -> float:
        arguments = (random_values((_CHECKED_ROWS, x.shape[1]), x), random_values(weight.shape, weight), 0.3)
        return relative_error(gpu_kernels.load("elementwise").rms_norm(*arguments), plain_rms_norm(*arguments))

    if gpu_kernels.passes("RMS norm", x.device, x.dtype, x.shape[1], error):
        return gpu_kernels.load("elementwise").rms_norm(x, weight, epsilon)
    return plain_rms_norm(x, weight, epsilon)


def plain_silu_and_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return functional.silu(gate) * up


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    """Each row has the gates, and then the values."""

    def error() -> float:
        x = random_values((_CHECKED_ROWS, gate_up.shape[1]), gate_up)
        return relative_error(gpu_kernels.load("elementwise").silu_and_multiply(x), plain_silu_and_multiply(x))

    if gpu_kernels.passes("gated activation", gate_up.device, gate_up.dtype, gate_up.shape[1], error):
        return gpu_kernels.load("elementwise").silu_and_multiply(gate_up)
    return plain_silu_and_multiply(gate_up)


def plain_rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, norms: QueryKeyNorms | None) -> None:
    by_head = qkv.unflatten(1, (-1, cos.shape[1]))
    rotated = by_head[:, : (by_head.shape[1] + heads) // 2]
    if norms:
        query_weight, key_weight, epsilon = norms
        rotated[:, :heads] = plain_rms_norm(rotated[:, :heads], query_weight, epsilon)
        rotated[:, heads:] = plain_rms_norm(rotated[:, heads:], key_weight, epsilon)
    low, high = rotated.chunk(2, 2)
    rotated.copy_(rotated * cos[:, None] + torch.cat([-high, low], 2) * sin[:, None])


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, norms: QueryKeyNorms | None) -> None:
    """Apply rotary embeddings in place to the `heads` queries and the keys of each row, after any `norms`."""
    size = cos.shape[1]

    def error() -> float:
        actual = random_values((_CHECKED_ROWS, qkv.shape[1]), qkv)
        expected = actual.clone()
        angles = random_values((_CHECKED_ROWS, size // 2), qkv).repeat(1, 2)
        random_norms = norms and (random_values((size,), qkv), random_values((size,), qkv), 0.3)
        gpu_kernels.load("elementwise").rotate(actual, angles.cos(), angles.sin(), heads, random_norms)
        plain_rotate(expected, angles.cos(), angles.sin(), heads, random_norms)
        return relative_error(actual.view(-1, size), expected.view(-1, size))

    if gpu_kernels.passes("rotary embedding", qkv.device, qkv.dtype, (qkv.shape[1], heads, size, not norms), error):
        gpu_kernels.load("elementwise").rotate(qkv, cos, sin, heads, norms)
    else:
        plain_rotate(qkv, cos, sin, heads, norms)
