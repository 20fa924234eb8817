"""Products with a quantized matrix, or with each token's own experts. Weights are widened in registers.

8-bit floats are widened by shifting their bits into fp16, so they need no card that computes in FP8.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from swarm.model.ops.matrix_form import MatrixForm


@triton.jit
def _widen_float8(codes, KIND: tl.constexpr):
    codes = codes.to(tl.int32)
    if KIND == "e5m2":
        values = (codes << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e4m3":
        halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 256  # This is the difference between the two exponents' biases.
    else:
        values = (codes << 23).to(tl.float32, bitcast=True)  # In e8m0, a code is only an exponent.
    return values


@triton.jit
def _values(codes, table, KIND: tl.constexpr):
    """Return what the codes stand for, before any zero point and scale."""
    if KIND == "table":
        values = tl.load(table + codes).to(tl.float32)
    elif KIND == "unsigned":
        # An integer in the low bits of 2**23 is converted by one subtraction, which is quicker than a conversion.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    elif KIND == "signed":
        values = (codes ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    else:
        values = _widen_float8(codes, KIND)
    return values


@triton.jit
def _input_of(byte, field: tl.constexpr, SECTION: tl.constexpr, FIELDS: tl.constexpr):
    return (byte // SECTION * FIELDS + field) * SECTION + byte % SECTION


@triton.jit
def _spread(per_run, RUN: tl.constexpr):
    """Repeat each column for the bytes of its run."""
    repeated = tl.broadcast_to(per_run[:, :, None], (per_run.shape[0], per_run.shape[1], RUN))
    return tl.reshape(repeated, (per_run.shape[0], per_run.shape[1] * RUN))


@triton.jit
def _expert_tile(starts, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Return this program's expert, and where its rows start and end among those that are sorted by expert."""
    experts = tl.arange(0, PADDED_EXPERTS)
    firsts = tl.load(starts + experts, experts < EXPERTS, 0)
    ends = tl.load(starts + experts + 1, experts < EXPERTS, 0)
    tiles = (ends - firsts + ROWS - 1) // ROWS
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    is_own = (tile >= 0) & (tile < tiles)
    first = tl.sum(tl.where(is_own, firsts + tile * ROWS, 0), 0)
    return tl.sum(tl.where(is_own, experts, 0), 0), first, tl.sum(tl.where(is_own, ends, 0), 0)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(x, y, bias, add, codes, scales, zeros, table, groups, divisor,
              order, starts, offsets, divisors, row_count, y_width,
              OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, FIELDS: tl.constexpr,
              ROW_CODES: tl.constexpr, SECTION: tl.constexpr, CODE_STRIDES: tl.constexpr, SCALE_KIND: tl.constexpr,
              BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, SCALE_STRIDES: tl.constexpr,
              ZERO: tl.constexpr, ZERO_STRIDES: tl.constexpr, HAS_GROUPS: tl.constexpr,
              HAS_BIAS: tl.constexpr, HAS_ADD: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
              USES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
              RUN: tl.constexpr):  # fmt: skip
    """A program computes ROWS x COLUMNS of `y`, from DEPTH codes of each weight row at a time."""
    if EXPERTS > 0:
        expert, first, end = _expert_tile(starts, EXPERTS, PADDED_EXPERTS, ROWS)
        if first >= end:
            return
        is_row = first + tl.arange(0, ROWS) < end
        y_rows = tl.load(order + first + tl.arange(0, ROWS), is_row, 0)
        codes += tl.multiple_of(tl.load(offsets + 5 * expert), 16)
        scales += tl.load(offsets + 5 * expert + 1)
        zeros += tl.load(offsets + 5 * expert + 2)
        table += tl.load(offsets + 5 * expert + 3)
        groups += tl.load(offsets + 5 * expert + 4)
        bias += expert * y_width
        divisor = tl.load(divisors + expert)
    else:
        y_rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        is_row = y_rows < row_count
    x_rows = x + (y_rows // USES * INPUTS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < OUTPUTS
    code_rows = codes + (columns.to(tl.int64) * CODE_STRIDES[0])[:, None]
    block_rows = (columns // BLOCK_OUTPUTS)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, ROW_CODES, DEPTH):
        places = start + tl.arange(0, DEPTH)
        is_code = is_column[:, None] & (places < ROW_CODES)[None, :]
        loaded = tl.load(code_rows + places[None, :] * CODE_STRIDES[1], is_code, 0.0)
        for field in tl.static_range(FIELDS):
            inputs = _input_of(places, field, SECTION, FIELDS)
            is_input = (places < ROW_CODES) & (inputs < INPUTS)
            activations = tl.load(x_rows + inputs[None, :], is_row[:, None] & is_input[None, :], 0.0)
            if KIND == "dense":
                weights = loaded
            else:
                # The codes of RUN bytes share a scale and a zero point, which are loaded once.
                run_inputs = _input_of(start + tl.arange(0, DEPTH // RUN) * RUN, field, SECTION, FIELDS)
                if HAS_GROUPS:
                    blocks = tl.load(groups + run_inputs, run_inputs < INPUTS, 0)[None, :]
                else:
                    blocks = (run_inputs // BLOCK_INPUTS)[None, :]
                is_block = is_column[:, None] & (run_inputs < INPUTS)[None, :]
                scale = tl.load(scales + block_rows * SCALE_STRIDES[0] + blocks * SCALE_STRIDES[1], is_block, 0.0)
                if SCALE_KIND != "float":
                    scale = _widen_float8(scale, SCALE_KIND)
                shift = field * (8 // FIELDS)
                values = _values(loaded.to(tl.int32) >> shift & (1 << 8 // FIELDS) - 1, table, KIND)
                if ZERO_STRIDES[0] >= 0:
                    zero = tl.load(zeros + block_rows * ZERO_STRIDES[0] + blocks * ZERO_STRIDES[1], is_block, 0.0)
                    values -= _spread(zero.to(tl.float32), RUN)
                elif ZERO != 0:
                    values -= ZERO
                weights = (values * _spread(scale.to(tl.float32) / divisor, RUN)).to(activations.dtype)
            sums = tl.dot(activations, tl.trans(weights), sums, input_precision="ieee")
    targets = y_rows[:, None] * y_width + columns[None, :]
    is_target = is_row[:, None] & is_column[None, :]
    if HAS_BIAS:
        sums += tl.load(bias + columns, is_column).to(tl.float32)[None, :]
    if HAS_ADD:
        sums += tl.load(add + targets, is_target).to(tl.float32)
    tl.store(y + targets, sums, is_target)


def _tile(form: MatrixForm, x: Tensor, tile_rows: int) -> dict[str, Any]:
    """Few rows are bound by reading the weights, so they get narrow tiles, of which there are enough for the card."""
    is_tall = tile_rows > 16
    inputs_at_once = (128 if is_tall else 256) // x.itemsize
    depth = max(16, inputs_at_once // form.fields)
    return {"ROWS": tile_rows, "COLUMNS": 128 if is_tall else 32, "DEPTH": depth, "RUN": form.run_length(depth)}


def multiply(form: MatrixForm, tensors: tuple[Tensor, ...], divisor: float, x: Tensor, y: Tensor,
             bias: Tensor | None, add: Tensor | None, tile_rows: int) -> None:  # fmt: skip
    """Write x @ matrix.T + bias + add to `y`. That and `add` may be some columns of equally wide tensors."""
    tile = _tile(form, x, tile_rows)
    grid = triton.cdiv(len(x), tile_rows), triton.cdiv(form.outputs, tile["COLUMNS"])
    _multiply[grid](
        *(x, y, y if bias is None else bias, y if add is None else add, *tensors, float(divisor)),
        *(y, y, y, y, len(x), y.stride(0), *form, bias is not None, add is not None, 0, 0, 1),
        **tile,
    )


def multiply_by_experts(form: MatrixForm, tensors: tuple[Tensor, ...], offsets: Tensor, divisors: Tensor, x: Tensor,
                        y: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor,
                        tile_rows: int) -> None:  # fmt: skip
    """Write a row of `y` for each pair of a token and an expert. `x` has a row for each token, or for each pair.

    `tensors` are the first expert's, and `offsets` say how many elements from them each expert's lie.
    """
    tile = _tile(form, x, tile_rows)
    experts = len(offsets)
    most_tiles = min(len(y), len(y) // tile_rows + experts)
    _multiply[most_tiles, triton.cdiv(form.outputs, tile["COLUMNS"])](
        *(x, y, y if bias is None else bias, y, *tensors, 1.0, order, starts, offsets, divisors, len(y), y.stride(0)),
        *(*form, bias is not None, False, experts, triton.next_power_of_2(experts), len(y) // len(x)),
        **tile,
    )
