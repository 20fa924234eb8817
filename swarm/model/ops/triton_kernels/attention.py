"""Paged attention, for decoding and prefill alike. It reads keys and values where they lie in the pool.

A program takes a *tile* of consecutive tokens of one sequence, with all the query heads that share one key head. When
there are too few programs to fill the card, each context is split among several, as in Flash-Decoding.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_SPLITS = 16
_PROGRAMS_PER_PROCESSOR = 8
_SCALE_BYTES = 4  # In an 8-bit pool, a scale in fp32 follows each head's codes.


@triton.jit(do_not_specialize=["layer", "row_width"])
def _store(qkv, pool, places, pages, layer, row_width, QUERY_WIDTH: tl.constexpr, KV_WIDTH: tl.constexpr,
           PAGE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    index = tl.load(places + 2 * token + 1)
    page = tl.load(places + 2 * token) + index // PAGE
    slot = tl.load(pages + page * row_width + layer).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(qkv + token * (QUERY_WIDTH + KV_WIDTH) + QUERY_WIDTH + columns, columns < KV_WIDTH)
    tl.store(pool + (slot * PAGE + index % PAGE) * KV_WIDTH + columns, values, columns < KV_WIDTH)


@triton.jit(do_not_specialize=["layer", "row_width", "window"])
def _attend(qkv, pool, pool_scales, places, pages, tiles, output, partial_outputs, partial_totals,
            layer, row_width, window, scale, softcap,
            HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
            ROWS: tl.constexpr, KEYS: tl.constexpr, PADDED_SIZE: tl.constexpr, STORED_SIZE: tl.constexpr):  # fmt: skip
    count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    if count == 0:
        return
    first_token = tl.load(tiles + 2 * tl.program_id(0))
    first_page = tl.load(places + 2 * first_token)
    first_index = tl.load(places + 2 * first_token + 1)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)

    # Each row is one head of one token.
    rows = tl.arange(0, ROWS)
    in_tile = rows // (HEADS // KV_HEADS)
    tokens = (first_token + in_tile).to(tl.int64)
    heads = kv_head * (HEADS // KV_HEADS) + rows % (HEADS // KV_HEADS)
    columns = tl.arange(0, PADDED_SIZE)
    is_real = (in_tile < count)[:, None] & (columns < SIZE)[None, :]
    query_starts = (tokens * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    queries = tl.load(qkv + query_starts[:, None] + columns[None, :], is_real, 0.0)

    earliest = tl.maximum(first_index - window + 1, 0)
    share = tl.cdiv(first_index + count - earliest, splits * KEYS) * KEYS
    start = earliest + split * share
    end = tl.minimum(start + share, first_index + count)
    highest = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, PADDED_SIZE), tl.float32)
    for first_key in range(start, end, KEYS):
        indices = first_key + tl.arange(0, KEYS)
        exists = indices < end
        page_rows = pages + (first_page + indices // PAGE) * row_width
        slots = tl.load(page_rows + layer, exists, 0).to(tl.int64)
        is_unmasked = (tl.load(page_rows + row_width - 1, exists, 0) >> (indices % PAGE) & 1) != 0
        key_starts = ((slots * PAGE + indices % PAGE) * 2 * KV_HEADS + kv_head) * STORED_SIZE
        key_pointers = pool + key_starts[:, None] + columns[None, :]
        is_stored = exists[:, None] & (columns < SIZE)[None, :]
        keys = tl.load(key_pointers, is_stored, 0)
        values = tl.load(key_pointers + KV_HEADS * STORED_SIZE, is_stored, 0)
        if STORED_SIZE != SIZE:
            key_scales = pool_scales + (key_starts + SIZE) // 4
            keys = (keys * tl.load(key_scales, exists, 0.0)[:, None]).to(queries.dtype)
            values = (values * tl.load(key_scales + KV_HEADS * STORED_SIZE // 4, exists, 0.0)[:, None]).to(
                queries.dtype
            )
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (1 - 2 / (tl.exp(tl.minimum(2 * scores / softcap, 40.0)) + 1))  # This is tanh.
        distance = (first_index + in_tile)[:, None] - indices[None, :]
        sees_earlier = (distance > 0) & (distance < window) & is_unmasked[None, :]
        scores = tl.where(sees_earlier | ((distance == 0) & exists[None, :]), scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - new_highest[:, None])
        shrink = tl.exp(highest - new_highest)
        total = total * shrink + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None], input_precision="ieee")
        highest = new_highest

    total = tl.where(total == 0, 1.0, total)  # A split may have no key that the row sees.
    result = weighted / total[:, None]
    targets = (tokens * HEADS + heads) * splits + split
    if splits == 1:
        tl.store(output + targets[:, None] * SIZE + columns[None, :], result, is_real)
    else:
        tl.store(partial_outputs + targets[:, None] * SIZE + columns[None, :], result, is_real)
        tl.store(partial_totals + targets, highest + tl.log(total), in_tile < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(partial_outputs, partial_totals, output, splits,
           SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MAX_SPLITS: tl.constexpr):  # fmt: skip
    """Average the splits' outputs for one head of one token, each by the sum of its softmax's numerators."""
    target = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, MAX_SPLITS)
    columns = tl.arange(0, PADDED_SIZE)
    log_totals = tl.load(partial_totals + target * splits + numbers, numbers < splits, float("-inf"))
    weights = tl.exp(log_totals - tl.max(log_totals, 0))
    is_real = (numbers < splits)[:, None] & (columns < SIZE)[None, :]
    parts = tl.load(partial_outputs + (target * splits + numbers[:, None]) * SIZE + columns[None, :], is_real, 0.0)
    tl.store(output + target * SIZE + columns, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), columns < SIZE)


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def splits_for(device: torch.device, programs: int) -> int:
    """Return among how many programs to split each context, where there would be `programs` with no split."""
    return max(1, min(_MAX_SPLITS, _PROGRAMS_PER_PROCESSOR * _processors(device) // programs))


def attend(qkv: Tensor, pool: Tensor, places: Tensor, pages: Tensor, tiles: Tensor, tile_tokens: int, splits: int,
           layer: int, scale: float, window: int, softcap: float) -> Tensor:  # fmt: skip
    """Store the tokens' keys and values, and return their outputs. The tensors are those of `PagedTokens`.

    An 8-bit pool must have them already.
    """
    _, page, _, kv_heads, stored_size = pool.shape
    is_int8 = pool.dtype == torch.int8
    size = stored_size - _SCALE_BYTES if is_int8 else stored_size
    tokens = len(qkv)
    kv_width = 2 * kv_heads * size
    heads = (qkv.shape[1] - kv_width) // size
    row_width = pages.shape[1]
    block = min(1024, triton.next_power_of_2(kv_width))
    if not is_int8:
        _store[tokens, triton.cdiv(kv_width, block)](
            qkv, pool, places, pages, layer, row_width, heads * size, kv_width, page, block
        )
    padded_size = max(16, triton.next_power_of_2(size))
    rows = max(16, triton.next_power_of_2(tile_tokens * heads // kv_heads))
    keys = max(16, min(64, (8 << 10) // (padded_size * qkv.itemsize)))  # This bounds the shared memory.
    output = qkv.new_empty(tokens, heads * size)
    parts = tokens * heads * splits if splits > 1 else 1
    partial_outputs = qkv.new_empty(parts, size, dtype=torch.float32)
    partial_totals = qkv.new_empty(parts, dtype=torch.float32)
    _attend[len(tiles), kv_heads, splits](
        *(
            qkv,
            pool,
            pool.view(torch.float32) if is_int8 else pool,
            places,
            pages,
            tiles,
            output,
            partial_outputs,
            partial_totals,
        ),
        *(layer, row_width, min(window or 1 << 30, 1 << 30), float(scale), float(softcap)),
        *(heads, kv_heads, size, page, rows, keys, padded_size, stored_size),
        num_stages=2,
    )
    if splits > 1:
        _merge[(tokens * heads,)](partial_outputs, partial_totals, output, splits, size, padded_size, _MAX_SPLITS)
    return output
