"""Products with quantized weights on a GPU, which make no dequantized copy."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swarm.model.ops import gpu_kernels
from swarm.model.ops.gpu_kernels import random_values, relative_error
from swarm.model.ops.matrix_form import KernelMatrix, quantized_matrix
from swarm.model.quantized.packed_weight import PackedWeight

SHORT_TILE = 16  # A program of the kernel takes this many rows, or else `TALL_TILE`.
TALL_TILE = 64
_SLAB_WEIGHTS = 1 << 24  # PyTorch widens this many weights at a time.
_LARGE_MATRIX = 1 << 27  # A matrix with more weights, such as an LM head, is never widened whole.


@dataclass(frozen=True)
class QuantizedMatrix:
    """A view of a matrix in any quantized form. Its weights are as a `PackedWeight` defines them.

    The codes lie in sections of `section` bytes. The k-th field of a section's bytes holds its k-th run of codes.
    """

    weight: PackedWeight
    section: int

    @classmethod
    def of_packed(cls, weight: PackedWeight) -> "QuantizedMatrix":
        return cls(weight, weight.codes.shape[1])

    @classmethod
    def of_frozen(cls, values: Tensor, scales: Tensor, inputs: int, group: int) -> "QuantizedMatrix":
        """Return a view of the int8 or int4 weights of a `FrozenLinear`."""
        shape = (len(values), inputs)
        if values.dtype == torch.int8:
            return cls(PackedWeight(shape, values, 8, scales[:, None], (1, inputs)), inputs)
        return cls(PackedWeight(shape, values, 4, scales[..., 0], (1, group), scales[..., 1]), group // 2)

    @functools.cached_property
    def for_kernel(self) -> KernelMatrix | None:
        return quantized_matrix(self.weight, self.section)

    def slabs(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield the weights as plain PyTorch widens them, some rows at a time."""
        weight = self.weight
        outputs, inputs = weight.shape
        height = weight.block[0] if len(weight.scales) > 1 else 1
        step = max(1, _SLAB_WEIGHTS // (inputs * height)) * height
        for start in range(0, outputs, step):
            codes = weight.codes[start : start + step]
            blocks = slice(start // height, (start + step) // height) if len(weight.scales) > 1 else slice(None)
            zeros = weight.zeros[blocks] if isinstance(weight.zeros, Tensor) else weight.zeros
            bits = weight.bits
            if self.section != codes.shape[1]:
                sections = codes.unflatten(1, (-1, self.section))
                fields = [sections >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
                codes = torch.cat(fields, 2).flatten(1)[:, :inputs]
                bits = 8
            scales = weight.scales[blocks]
            slab = replace(weight, shape=(len(codes), inputs), codes=codes, bits=bits, scales=scales, zeros=zeros)
            yield slab.dense(dtype)


def tile_heights(x: Tensor) -> tuple[int, ...]:
    """Return the heights of tiles that suit the device and type of `x`."""
    return (SHORT_TILE, TALL_TILE) if gpu_kernels.has_tensor_cores(x.device, x.dtype) else (SHORT_TILE,)


def multiply(pieces: Sequence[QuantizedMatrix], x: Tensor, bias: Tensor | None, add: Tensor | None) -> Tensor | None:
    """Return x @ matrix.T + bias + add for pieces that lie one below the other, or None to leave it to the caller."""
    variant = (*(piece.for_kernel and piece.for_kernel.variant for piece in pieces), bias is None, add is None)
    if not len(x) or None in variant:
        return None
    tile_rows = SHORT_TILE if len(x) <= 2 * SHORT_TILE else TALL_TILE
    # Without tensor cores, many rows are quicker through widened weights and cuBLAS.
    if tile_rows in tile_heights(x) and gpu_kernels.passes(
        "quantized product", x.device, x.dtype, variant, lambda: _error(pieces, x, bias, add)
    ):
        return _launch(pieces, x.contiguous(), bias, None if add is None else add.contiguous(), tile_rows)
    if sum(piece.weight.shape[0] for piece in pieces) * x.shape[1] > _LARGE_MATRIX:
        return _multiply_by_slabs(pieces, x, bias, add)
    return None


def _multiply_by_slabs(pieces: Sequence[QuantizedMatrix], x: Tensor, bias: Tensor | None, add: Tensor | None) -> Tensor:
    y = torch.cat([x @ slab.T for piece in pieces for slab in piece.slabs(x.dtype)], 1)
    for summand in (bias, add):
        if summand is not None:
            y += summand
    return y


def _launch(
    pieces: Sequence[QuantizedMatrix], x: Tensor, bias: Tensor | None, add: Tensor | None, tile_rows: int
) -> Tensor:
    y = x.new_empty(len(x), sum(piece.weight.shape[0] for piece in pieces))
    start = 0
    for piece in pieces:
        assert piece.for_kernel
        columns = [tensor[..., start:] if start and tensor is not None else tensor for tensor in (y, bias, add)]
        gpu_kernels.load("linear").multiply(*piece.for_kernel, x, *columns, tile_rows)
        start += piece.weight.shape[0]
    return y


def _error(pieces: Sequence[QuantizedMatrix], like: Tensor, bias: Tensor | None, add: Tensor | None) -> float:
    """Multiply the real weights by random rows, which fill more than one tile of each height."""
    outputs = sum(piece.weight.shape[0] for piece in pieces)
    # The summands are about as large as the product, so that neither hides an error in the other.
    size = next(pieces[0].slabs(like.dtype))[:16].float().norm(dim=1).mean()
    errors = []
    for tile_rows in tile_heights(like):
        x = random_values((tile_rows + 3, like.shape[1]), like)
        random_bias = None if bias is None else random_values(bias.shape, like) * size
        random_add = None if add is None else random_values((len(x), outputs), like) * size
        actual = _launch(pieces, x, random_bias, random_add, tile_rows)
        errors.append(relative_error(actual, _multiply_by_slabs(pieces, x, random_bias, random_add)))
    return max(errors)
