"""Paged attention on a GPU, by a kernel that gathers nothing. attention.py defines what it must return."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.model.ops import attention, gpu_kernels, int8_kv
from swarm.model.ops.attention import PagedTokens
from swarm.model.ops.gpu_kernels import random_values, relative_error
from swarm.model.ops.tiles import cut_into_tiles

_DECODE_ROWS = 16  # A tile has this many rows, each of which is one head of one token.
_PREFILL_ROWS = 64
_MAX_PREFILL_HEAD_SIZE = 128  # With larger heads, a tall tile's sums do not fit into registers.


class TileSizes(NamedTuple):
    """How many tokens of one sequence a program takes."""

    decode: int
    prefill: int


class Tiling(NamedTuple):
    """How a batch is divided among the kernel's programs."""

    tiles: Tensor  # int32, [tiles, 2]: the first token, and the number of tokens.
    tile_tokens: int
    splits: int


def tile_sizes(pool: Tensor, heads: int, dtype: torch.dtype | None = None) -> TileSizes | None:
    """Return the sizes for this pool and this many query heads, or None if the kernel may not run.

    `dtype` is the type of the queries, if that is not the pool's.
    """
    dtype = dtype or pool.dtype
    if gpu_kernels.obstacle(pool.device, dtype):
        return None
    group = heads // pool.shape[3]
    is_tall = gpu_kernels.has_tensor_cores(pool.device, dtype) and int8_kv.head_size_of(pool) <= _MAX_PREFILL_HEAD_SIZE
    sizes = TileSizes(max(1, _DECODE_ROWS // group), max(1, (_PREFILL_ROWS if is_tall else _DECODE_ROWS) // group))
    return sizes if all(_passes(pool, dtype, heads, tile_tokens) for tile_tokens in sizes) else None


def token_tiles(counts: np.ndarray, tile_tokens: int, padded_to: int = 0) -> np.ndarray:
    """Return the `tiles` of a `Tiling`, for sequences with this many new tokens."""
    return cut_into_tiles(counts, tile_tokens, padded_to)[:, 1:].astype(np.int32)


def splits_for(pool: Tensor, tiles: int) -> int:
    """Return the `splits` of a `Tiling` with about this many tiles."""
    return gpu_kernels.load("attention").splits_for(pool.device, tiles * pool.shape[3])


def attend(
    paged: PagedTokens, tiling: Tiling, layer: int, qkv: Tensor, scale: float, window: int, softcap: float
) -> Tensor:
    """Store the tokens' keys and values, and return their outputs."""
    heads = qkv.shape[1] // int8_kv.head_size_of(paged.pool) - 2 * paged.pool.shape[3]
    if not _passes(paged.pool, qkv.dtype, heads, tiling.tile_tokens):
        # `tile_sizes` has checked the config's number of heads, so this block has another.
        raise RuntimeError("the attention kernel failed its check for this block; set SWARM_KERNELS=none")
    return _launch(paged, tiling, layer, qkv, scale, window, softcap)


def _launch(
    paged: PagedTokens, tiling: Tiling, layer: int, qkv: Tensor, scale: float, window: int, softcap: float
) -> Tensor:
    kernels = gpu_kernels.load("attention")
    if paged.pool.dtype == torch.int8:  # The kernel stores only what needs no rounding.
        attention.store(paged, layer, qkv[:, -2 * paged.pool.shape[3] * int8_kv.head_size_of(paged.pool) :])
    return kernels.attend(qkv, paged.pool, paged.places, paged.pages, *tiling, layer, scale, window, softcap)


def _passes(pool: Tensor, dtype: torch.dtype, heads: int, tile_tokens: int) -> bool:
    sizes = (heads, *pool.shape[1:], tile_tokens, *(["int8"] if pool.dtype == torch.int8 else []))
    return gpu_kernels.passes("attention", pool.device, dtype, sizes, lambda: _error(pool, dtype, heads, tile_tokens))


def _error(like_pool: Tensor, dtype: torch.dtype, heads: int, tile_tokens: int) -> float:
    """Attend for one token after a masked context and for a chunk of two tiles, whose pages are shuffled."""
    _, page, _, kv_heads, _ = like_pool.shape
    head_size = int8_kv.head_size_of(like_pool)
    like = like_pool.new_empty(0, dtype=dtype)
    device = like.device
    rng = np.random.default_rng(0)
    counts = np.array([1, tile_tokens + 1])
    lengths = np.array([150, tile_tokens + 20])
    page_counts = -(-lengths // page)
    pages = np.full((page_counts.sum(), 3), (1 << page) - 1, np.int32)
    pages[:, :2] = rng.permutation(2 * len(pages)).reshape(-1, 2)
    pages[: page_counts[0], 2] = rng.integers(1 << page, size=page_counts[0])
    places = [(0, lengths[0] - 1), *((page_counts[0], index) for index in range(lengths[1] - counts[1], lengths[1]))]
    tokens = torch.arange(len(places), device=device)[None]
    groups = [(tokens[:, :1], int(page_counts[0])), (tokens[:, 1:], int(page_counts[1]))]
    indices = (torch.tensor(np.array(places, np.int32), device=device), torch.tensor(pages, device=device))
    tiles = torch.tensor(token_tiles(counts, tile_tokens, padded_to=4), device=device)
    qkv = random_values((len(places), (heads + 2 * kv_heads) * head_size), like)
    queries, keys_and_values = qkv.tensor_split([heads * head_size], 1)
    errors = []
    for splits, window, softcap in ((1, 9, 1.5), (2, 0, 0.0)):
        options = (head_size**-0.5, window, softcap)
        pool = random_values((2 * len(pages), page, 2, kv_heads, head_size), like)
        if like_pool.dtype == torch.int8:
            pool = int8_kv.quantize(pool)
        plain = PagedTokens(pool.clone(), *indices, groups)
        actual = _launch(PagedTokens(pool, *indices), Tiling(tiles, tile_tokens, splits), 1, qkv, *options)
        expected = torch.empty_like(actual)
        attention.store(plain, 1, keys_and_values)
        attention.attend(plain, 1, queries, *options, expected)
        errors.append(relative_error(actual.view(-1, head_size), expected.view(-1, head_size)))
        errors.append(relative_error(pool, plain.pool))
    return max(errors)
