"""Products with quantized weights on a GPU, which make no dequantized copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swarm.model.quantized.packed_weight import PackedWeight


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


def multiply(pieces: Sequence[QuantizedMatrix], x: Tensor, bias: Tensor | None, add: Tensor | None) -> Tensor | None:
    """Return x @ matrix.T + bias + add for pieces that lie one below the other, or None if no kernel takes them."""
    return None
