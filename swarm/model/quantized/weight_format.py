"""What every quantized format provides, and the helpers that several share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from swarm.errors import InputError
from swarm.model.quantized.packed_weight import Packed, PackedWeight, pack_codes

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1. The highest of the four bits is the sign.


class WeightFormat(ABC):
    """One way to store quantized weights. The stored tensors of a weight have a common stem, and these endings."""

    markers: tuple[str, ...]  # A weight is quantized if it has a tensor with one of these.
    endings: tuple[str, ...]  # These are all that a weight may have, with the ones that hold its codes first.
    weight_bytes: float  # The memory of one weight, with its share of 16-bit scales.

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        """`settings` is the config's `quantization_config`. Raises InputError for a variant that cannot be read."""
        self.name = name
        self._configure(settings)

    @abstractmethod
    def _configure(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        """Return a weight, given its stored tensors by their endings."""

    def check_names(self, unclaimed: Collection[str]) -> None:  # noqa: B027
        """Refuse stored tensors that belong to no weight, but would change the result."""

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(f"the model is quantized as {self.name} with {what}, which is not supported")


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` codes of each row of int32 words, which are one string of bits, the lowest first."""
    stream = words.clone(memory_format=torch.contiguous_format).view(
        torch.uint8
    )  # A single column may have any stride.
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([stream >> shift & mask for shift in range(0, 8, bits)], -1).flatten(1)[:, :count]
    starts = torch.arange(count) * bits
    padded = functional.pad(stream, (0, 1)).int()
    pairs = padded[:, starts // 8] | padded[:, starts // 8 + 1] << 8
    return (pairs >> starts % 8 & mask).to(torch.uint8)


def block_size(size: int, blocks: int, configured: Collection[int]) -> int:
    """Return how many of `size` weights share a scale. The last block may be short, so the config has to say."""
    if blocks == 1:
        return size
    fitting = [block for block in configured if block > 0 and math.ceil(size / block) == blocks]
    if size % blocks == 0 and (not fitting or size // blocks in fitting):
        return size // blocks
    if len(set(fitting)) != 1:
        raise ValueError(f"{blocks} scales do not go with {size} weights")
    return fitting[0]


def scale_grid(scales: Tensor) -> Tensor:
    """Return a matrix's scales in two dimensions, whether there is one in all, one for each row, or a grid."""
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def fp4_weight(pairs: Tensor, scales: Tensor, divisor: float = 1.0) -> PackedWeight:
    """Return a matrix of 4-bit floats, of which each byte has two, the earlier one in its low half."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
    outputs, inputs = codes.shape
    table = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
    scales = scale_grid(scales)
    block = block_size(outputs, len(scales), ()), block_size(inputs, scales.shape[1], ())
    return PackedWeight((outputs, inputs), pack_codes(codes, 4), 4, scales, block, table=table, divisor=divisor)
