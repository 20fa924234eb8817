"""The 8-bit KV cache's format: each token's key or value of one head is its codes, and then their scale in fp32."""

import torch
from torch import Tensor

SCALE_BYTES = 4  # kernels/attention.h and triton_kernels/attention.py have the same constant.


def head_size_of(pool: Tensor) -> int:
    """Return the size of a head in a pool of either kind."""
    return pool.shape[-1] - SCALE_BYTES * (pool.dtype == torch.int8)


def quantize(heads: Tensor) -> Tensor:
    """Return [..., size + 4] in int8 for [..., size]."""
    heads = heads.float()
    scales = heads.abs().amax(-1, keepdim=True) / 127
    codes = (heads / scales.clamp(min=torch.finfo(torch.float32).tiny)).round().to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], -1)


def dequantize(stored: Tensor, dtype: torch.dtype) -> Tensor:
    scales = stored[..., -SCALE_BYTES:].contiguous().view(torch.float32)
    return (stored[..., :-SCALE_BYTES] * scales).to(dtype)
