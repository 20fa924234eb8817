"""A quantized matrix, in the one form that every stored format is read into."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack rows of unsigned codes into bytes. With n codes to a byte, the k-th field holds the k-th n-th of a row."""
    per_byte = 8 // bits
    codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % per_byte))
    packed = torch.zeros(len(codes), codes.shape[1] // per_byte, dtype=torch.uint8)
    for field, section in enumerate(codes.chunk(per_byte, 1)):
        packed |= section << field * bits
    return packed


def held_bits(bits: int) -> int:
    """Return the bits that a code takes in memory, where none straddles two bytes."""
    return next(size for size in (1, 2, 4, 8) if size >= bits)


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of [outputs, inputs], whose weights are (value - zero) * scale / divisor.

    A value is a code itself, or the code's entry in a table. Each block of weights has one scale and one zero.
    """

    shape: tuple[int, int]
    codes: Tensor  # They are uint8 as `pack_codes` makes them, or else int8 or 8-bit floats.
    bits: int
    scales: Tensor  # [blocks down, blocks across]
    block: tuple[int, int]
    zeros: Tensor | int = 0
    table: Tensor | None = None
    groups: Tensor | None = None  # Each input's block, where the inputs were quantized in another order.
    divisor: float = 1.0

    def __post_init__(self) -> None:
        """The kernels read by these sizes, which come from a file."""
        rows = len(self.codes)
        columns = self.shape[0] * self.shape[1] // rows
        grid = math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])
        if self.scales.shape != grid or (isinstance(self.zeros, Tensor) and self.zeros.shape != grid):
            raise ValueError(f"its scales and zero points are not {list(grid)}")
        if self.table is not None and self.table.shape != (1 << self.bits,):
            raise ValueError(f"its table does not have {1 << self.bits} values")

    def to(self, device: torch.device) -> "PackedWeight":
        return self.with_tensors(lambda tensor: tensor.contiguous().to(device))

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "PackedWeight":
        moved = {name: replace(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weights, computed in fp32 and then rounded to `dtype`."""
        weights = self._values()
        columns = weights.shape[1]
        if self.groups is None and columns % self.block[1] == 0:
            by_block = weights.view(len(weights), -1, self.block[1])
        else:
            by_block = weights[..., None]
        if isinstance(self.zeros, Tensor):
            by_block.sub_(self._spread(self.zeros, by_block))
        elif self.zeros:
            by_block.sub_(self.zeros)
        by_block.mul_(self._spread(self.float_scales(), by_block))
        return weights.view(self.shape).to(dtype)

    def float_scales(self) -> Tensor:
        """A scale that is stored as a byte is a power of two, as in the microscaling formats."""
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:
            scales = torch.exp2(scales - 127)
        return scales if self.divisor == 1 else scales / self.divisor

    def _values(self) -> Tensor:
        """Return a new fp32 tensor with a row for each row of the codes."""
        codes = self.codes
        if self.bits < 8:
            mask = (1 << self.bits) - 1
            columns = self.shape[0] * self.shape[1] // len(codes)
            codes = torch.cat([codes >> shift & mask for shift in range(0, 8, self.bits)], 1)[:, :columns]
        if self.table is None:
            return codes.to(torch.float32, memory_format=torch.contiguous_format)
        return self.table.index_select(0, codes.int().flatten()).view(codes.shape)

    def _spread(self, per_block: Tensor, by_block: Tensor) -> Tensor:
        """Return the blocks' scales or zeros in a shape that broadcasts to `by_block`."""
        rows, across, _ = by_block.shape
        if 1 < len(per_block) < rows:
            per_block = per_block.repeat_interleave(self.block[0], 0)[:rows]
        if self.groups is not None:
            per_block = per_block.index_select(1, self.groups)
        elif per_block.shape[1] != across:
            per_block = per_block.repeat_interleave(self.block[1], 1)[:, :across]
        return per_block[..., None]


@dataclass(frozen=True)
class PackedStack:
    """A stack of experts' matrices. Each expert has one or more pieces, which lie one below the other."""

    experts: Sequence[Sequence[PackedWeight]]
    is_transposed: bool = False  # The model has each expert as [inputs, outputs].

    @property
    def shape(self) -> tuple[int, int, int]:
        pieces = self.experts[0]
        outputs = sum(piece.shape[0] for piece in pieces)
        inputs = pieces[0].shape[1]
        return (len(self.experts), inputs, outputs) if self.is_transposed else (len(self.experts), outputs, inputs)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        stack = torch.stack([torch.cat([piece.dense(dtype) for piece in pieces]) for pieces in self.experts])
        return stack.mT.contiguous() if self.is_transposed else stack


Packed = PackedWeight | PackedStack
