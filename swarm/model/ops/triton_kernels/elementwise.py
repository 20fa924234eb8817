"""What lies between the products of a Llama block: RMS norm, rotary embeddings and the gated activation."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _rms_norm(x, weight, y, epsilon, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    columns = tl.arange(0, PADDED_WIDTH)
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + places, columns < WIDTH, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    rounded = normed.to(y.dtype.element_ty).to(tl.float32)  # `transformers` rounds here too.
    tl.store(y + places, rounded * tl.load(weight + columns, columns < WIDTH).to(tl.float32), columns < WIDTH)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    y = x.new_empty(x.shape)
    padded_width = triton.next_power_of_2(x.shape[1])
    warps = max(1, min(16, padded_width // 512))
    _rms_norm[(len(x),)](x, weight, y, float(epsilon), x.shape[1], padded_width, num_warps=warps)
    return y


@triton.jit
def _silu_and_multiply(gate_up, y, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(y + row * WIDTH + columns, gate / (1 + tl.exp(tl.minimum(-gate, 80.0))) * up, columns < WIDTH)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[1] // 2
    y = gate_up.new_empty(len(gate_up), width)
    _silu_and_multiply[len(y), triton.cdiv(width, _BLOCK)](gate_up, y, width, _BLOCK)
    return y


@triton.jit
def _rotate(qkv, cos, sin, query_weight, key_weight, epsilon, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
            HALF: tl.constexpr, HAS_NORMS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
            PADDED_HALF: tl.constexpr):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, PADDED_HALF)[None, :]
    in_half = columns < HALF
    is_real = (heads < HEADS + KV_HEADS) & in_half
    pointers = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + columns
    low = tl.load(pointers, is_real, 0.0).to(tl.float32)
    high = tl.load(pointers + HALF, is_real, 0.0).to(tl.float32)
    if HAS_NORMS:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= factor * _own_weight(query_weight + columns, key_weight + columns, heads < HEADS, in_half)
        high *= factor * _own_weight(query_weight + HALF + columns, key_weight + HALF + columns, heads < HEADS, in_half)
    # Both halves of a row of the tables are equal.
    cosines = tl.load(cos + token * 2 * HALF + columns, in_half).to(tl.float32)
    sines = tl.load(sin + token * 2 * HALF + columns, in_half).to(tl.float32)
    tl.debug_barrier()  # In a small tile several threads read the same value, which one of them then overwrites.
    tl.store(pointers, low * cosines - high * sines, is_real)
    tl.store(pointers + HALF, high * cosines + low * sines, is_real)


@triton.jit
def _own_weight(query_weights, key_weights, is_query, mask):
    return tl.where(is_query, tl.load(query_weights, mask).to(tl.float32), tl.load(key_weights, mask).to(tl.float32))


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, norms: tuple[Tensor, Tensor, float] | None) -> None:
    half = cos.shape[1] // 2
    kv_heads = (qkv.shape[1] // cos.shape[1] - heads) // 2
    query_weight, key_weight, epsilon = norms or (cos, cos, 0.0)
    block_heads = 16
    _rotate[len(qkv), triton.cdiv(heads + kv_heads, block_heads)](
        *(qkv, cos, sin, query_weight, key_weight, float(epsilon)),
        *(heads, kv_heads, half, norms is not None, block_heads, triton.next_power_of_2(half)),
    )
