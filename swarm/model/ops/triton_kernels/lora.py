"""The LoRAs of many adapters at once, in two launches: x @ A.T, and then that @ B.T. This is Punica's SGMV.

A program takes a *tile* of tokens that share an adapter, whose factors it finds by their addresses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_RANKS = 16  # A program takes this many ranks at a time.
_SPLITS = 8  # The first product has few outputs, so its inputs are split among this many programs.
_DEPTH = 64
_COLUMNS = 128


@triton.jit
def _find_lora(tiles, layers, layer):
    """Return the tile's first place in the order, its number of tokens, the LoRA's row of its table, and its rank."""
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 2)
    row = tl.load(tile).to(tl.pointer_type(tl.int64)) + 4 * tl.load(layers + 3 * layer)
    return tl.load(tile + 1), count, row, tl.load(row + 2, count > 0, 0)


@triton.jit(do_not_specialize=["inputs", "tokens", "max_rank", "layer_count"])
def _shrink(x, parts, order, tiles, layers, inputs, tokens, max_rank, layer_count, PRECISION: tl.constexpr,
            ROWS: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr, DEPTH: tl.constexpr):  # fmt: skip
    layer = tl.program_id(1) % layer_count
    first_rank = tl.program_id(1) // layer_count * RANKS
    first, count, row, rank = _find_lora(tiles, layers, layer)
    if first_rank >= rank:
        return
    a = tl.load(row).to(tl.pointer_type(tl.float32))
    rows = tl.arange(0, ROWS)
    ranks = first_rank + tl.arange(0, RANKS)
    x_rows = x + tl.load(order + first + rows, rows < count, 0)[:, None] * inputs
    sums = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(tl.program_id(2) * DEPTH, inputs, SPLITS * DEPTH):
        columns = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x_rows + columns, (rows < count)[:, None] & (columns < inputs), 0.0).to(tl.float32)
        factors = tl.load(a + ranks[:, None] * inputs + columns, (ranks < rank)[:, None] & (columns < inputs), 0.0)
        sums = tl.dot(values, tl.trans(factors), sums, input_precision=PRECISION)
    part_rows = ((layer * tokens + first + rows) * SPLITS + tl.program_id(2)) * max_rank
    tl.store(parts + part_rows[:, None] + ranks[None, :], sums, (rows < count)[:, None])


@triton.jit(do_not_specialize=["y_width", "tokens", "max_rank"])
def _expand(y, parts, order, tiles, layers, y_width, tokens, max_rank, PRECISION: tl.constexpr,
            ROWS: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):  # fmt: skip
    layer = tl.program_id(1)
    first, count, row, rank = _find_lora(tiles, layers, layer)
    width = tl.load(layers + 3 * layer + 2)
    if (rank == 0) | (tl.program_id(2) * COLUMNS >= width):
        return
    b = tl.load(row + 1).to(tl.pointer_type(tl.float32))
    rows = tl.arange(0, ROWS)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    part_rows = parts + ((layer * tokens + first + rows) * SPLITS * max_rank)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_rank in range(0, rank.to(tl.int32), RANKS):
        ranks = first_rank + tl.arange(0, RANKS)[None, :]
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            shrunk += tl.load(part_rows + split * max_rank + ranks, (rows < count)[:, None], 0.0)
        factors = tl.load(b + columns[:, None] * rank + ranks, (columns < width)[:, None] & (ranks < rank), 0.0)
        sums = tl.dot(shrunk, tl.trans(factors), sums, input_precision=PRECISION)
    scaling = tl.load(row + 3).to(tl.int32).to(tl.float32, bitcast=True)
    y_rows = y + tl.load(order + first + rows, rows < count, 0)[:, None] * y_width
    targets = y_rows + tl.load(layers + 3 * layer + 1) + columns[None, :]
    is_target = (rows < count)[:, None] & (columns < width)[None, :]
    result = tl.load(targets, is_target).to(tl.float32) + scaling * sums
    tl.debug_barrier()  # No thread may overwrite a value that another has yet to read.
    tl.store(targets, result, is_target)


def add_loras(y: Tensor, x: Tensor, order: Tensor, tiles: Tensor, tile_tokens: int, layers: Tensor, widest: int,
              max_rank: int, is_exact: bool) -> None:  # fmt: skip
    """The tensors are as `ops/lora.py` describes them. Unless `is_exact`, products have TF32's 11 bits."""
    rank_tiles = triton.cdiv(max_rank, _RANKS)
    max_rank = rank_tiles * _RANKS
    parts = x.new_empty(len(layers), len(x), _SPLITS, max_rank, dtype=torch.float32)
    constants = ("ieee" if is_exact else "tf32", tile_tokens, _RANKS, _SPLITS)
    _shrink[len(tiles), len(layers) * rank_tiles, _SPLITS](
        x, parts, order, tiles, layers, x.shape[1], len(x), max_rank, len(layers), *constants, _DEPTH
    )
    _expand[len(tiles), len(layers), triton.cdiv(widest, _COLUMNS)](
        y, parts, order, tiles, layers, y.shape[1], len(x), max_rank, *constants, _COLUMNS
    )
