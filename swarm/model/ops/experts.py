"""Grouped products for a mixture of experts on a GPU. The host never learns which token goes where, so it never waits.

A *pair* is a token and one of its experts. Pairs are numbered token by token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swarm.model.ops import gpu_kernels
from swarm.model.ops.matrix_form import KernelMatrix

_CODE_ALIGNMENT = 16  # The kernel takes it that all experts' codes are a multiple of this many elements apart.


class Routing(NamedTuple):
    order: Tensor  # The pairs, sorted by expert.
    starts: Tensor  # Where each expert's pairs start in `order`, and last their number.


def route(expert_ids: Tensor, experts: int) -> Routing:
    sorted_ids, order = expert_ids.flatten().long().sort(stable=True)
    return Routing(order, torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=order.device)))


class _Piece(NamedTuple):
    """The same rows of every expert's matrix."""

    matrices: Sequence[KernelMatrix]
    offsets: Tensor  # [experts, 5]: how many elements each tensor lies from the first expert's.
    divisors: Tensor


class ExpertMatrices:
    """One matrix for each expert, wherever it lies and however it is quantized."""

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self._pieces = pieces
        self.experts = len(pieces[0].matrices)
        self.variant = (self.experts, *(piece.matrices[0].variant for piece in pieces))
        self.inputs = pieces[0].matrices[0].form.inputs

    @classmethod
    def of(cls, experts: Sequence[Sequence[KernelMatrix | None]]) -> "ExpertMatrices | None":
        """Each expert has pieces that lie one below the other. Return None unless all experts have the same forms."""
        if len({tuple(piece and piece.variant for piece in pieces) for pieces in experts}) > 1:
            return None
        if not experts[0] or not all(experts[0]):
            return None
        pieces = []
        for same_rows in zip(*experts, strict=True):
            matrices = [matrix for matrix in same_rows if matrix]
            first = matrices[0].tensors
            addresses = torch.tensor([[tensor.data_ptr() for tensor in matrix.tensors] for matrix in matrices])
            offsets = (addresses - addresses[0]) // torch.tensor([tensor.itemsize for tensor in first])
            if (offsets[:, 0] % _CODE_ALIGNMENT).any():
                return None
            divisors = torch.tensor([float(matrix.divisor) for matrix in matrices])
            pieces.append(_Piece(matrices, offsets.to(first[0].device), divisors.to(first[0].device)))
        return cls(pieces)

    def multiply(self, x: Tensor, routing: Routing, bias: Tensor | None, tile_rows: int) -> Tensor:
        """Return a row for each pair. `x` has a row for each token or for each pair, and `bias` for each expert."""
        y = x.new_empty(len(routing.order), sum(piece.matrices[0].form.outputs for piece in self._pieces))
        start = 0
        for matrices, offsets, divisors in self._pieces:
            form, tensors, _ = matrices[0]
            own_bias = None if bias is None else bias.contiguous()[:, start:]
            gpu_kernels.load("linear").multiply_by_experts(
                form, tensors, offsets, divisors, x.contiguous(), y[:, start:], own_bias, *routing, tile_rows
            )
            start += form.outputs
        return y
