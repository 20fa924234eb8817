"""What the GPU's product kernel is compiled for: a matrix's sizes and format, without its values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from swarm.model.quantized.packed_weight import PackedWeight

_FLOAT8_KINDS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_CODE_KINDS = {torch.uint8: "unsigned", torch.int8: "signed", **_FLOAT8_KINDS}
_SCALE_KINDS = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), "float"),
    **dict.fromkeys((torch.uint8, torch.float8_e8m0fnu), "e8m0"),
    **_FLOAT8_KINDS,
}
_NO_STRIDES = (-1, -1)


class MatrixForm(NamedTuple):
    """The fields are the kernel's arguments, in their order."""

    outputs: int
    inputs: int
    kind: str  # What a code is: "dense" for a weight itself, "table", or one of `_CODE_KINDS`.
    fields: int  # The codes in a byte.
    row_codes: int  # The elements of a row of the codes' tensor.
    section: int
    code_strides: tuple[int, ...]
    scale_kind: str = "float"
    block_outputs: int = 1
    block_inputs: int = 1
    scale_strides: tuple[int, ...] = _NO_STRIDES
    zero: int = 0
    zero_strides: tuple[int, ...] = _NO_STRIDES
    has_groups: bool = False

    def run_length(self, depth: int) -> int:
        """Return how many bytes in a row share their scales for certain, as a divisor of `depth`."""
        if self.has_groups:
            return 1
        if self.block_inputs >= self.inputs and self.section == self.row_codes:
            return depth
        return math.gcd(depth, self.block_inputs, self.section if self.fields > 1 else depth)


class KernelMatrix(NamedTuple):
    """A matrix as the kernel takes it."""

    form: MatrixForm
    tensors: tuple[Tensor, ...]  # The codes, scales, zeros, table and groups. The codes stand for any that it lacks.
    divisor: float = 1.0

    @property
    def variant(self) -> tuple[object, ...]:
        return (self.form, *(tensor.dtype for tensor in self.tensors))


def dense_matrix(weight: Tensor) -> KernelMatrix:
    outputs, inputs = weight.shape
    return KernelMatrix(MatrixForm(outputs, inputs, "dense", 1, inputs, inputs, weight.stride()), (weight,) * 5)


def quantized_matrix(weight: PackedWeight, section: int) -> KernelMatrix | None:
    """Return None for a form that the kernel lacks, such as one whose blocks run on from one row into the next."""
    codes = weight.codes
    zeros = weight.zeros if isinstance(weight.zeros, Tensor) else None
    if len(codes) != weight.shape[0] or codes.dtype not in _CODE_KINDS or weight.scales.dtype not in _SCALE_KINDS:
        return None
    if zeros is not None and zeros.is_floating_point() and zeros.itemsize == 1:
        return None
    scale_kind = _SCALE_KINDS[weight.scales.dtype]
    form = MatrixForm(
        *weight.shape,
        kind=_CODE_KINDS[codes.dtype] if weight.table is None else "table",
        fields=8 // weight.bits,
        row_codes=codes.shape[1],
        section=section,
        code_strides=codes.stride(),
        scale_kind=scale_kind,
        block_outputs=weight.block[0],
        block_inputs=weight.block[1],
        scale_strides=weight.scales.stride(),
        zero=0 if isinstance(weight.zeros, Tensor) else weight.zeros,
        zero_strides=_NO_STRIDES if zeros is None else zeros.stride(),
        has_groups=weight.groups is not None,
    )
    codes = codes.view(torch.uint8)
    scales = weight.scales if scale_kind == "float" else weight.scales.view(torch.uint8)
    optional = (codes if tensor is None else tensor for tensor in (zeros, weight.table, weight.groups))
    return KernelMatrix(form, (codes, scales, *optional), weight.divisor)
