"""Slices of a quantized matrix, with the very weights that the whole has."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from swarm.model.quantized.packed_weight import PackedWeight, pack_codes


def packed_slice(weight: PackedWeight, dimension: int, kept: slice) -> PackedWeight:
    """Return a copy of some outputs (dimension 0) or inputs. A cut within a block makes the blocks smaller."""
    if len(weight.codes) != weight.shape[0]:
        weight = _by_row(weight)
    length = kept.stop - kept.start
    shape = list(weight.shape)
    shape[dimension] = length
    block = list(weight.block)
    groups = weight.groups
    if dimension == 1 and groups is not None:
        used, inverse = groups[kept].unique(return_inverse=True)
        groups = inverse.to(groups.dtype)
        block[1] = length // len(used)  # Only the number of blocks matters then, and spare ones repeat the last.
        sources = used[torch.arange(math.ceil(length / block[1])).clamp(max=len(used) - 1)]
    else:
        size = weight.block[dimension]
        is_one_block = kept.start // size == (kept.stop - 1) // size
        block[dimension] = length if is_one_block else math.gcd(size, kept.start)
        sources = torch.arange(kept.start, kept.stop, block[dimension]) // size
    if dimension == 0:
        codes = weight.codes[kept].clone()
    else:
        codes = _packed(_unpacked(weight)[:, kept], weight.bits)
    scales, zeros = _map_blocks(weight, lambda each: each.index_select(dimension, sources))
    changes = {"shape": tuple(shape), "block": tuple(block), "codes": codes, "scales": scales, "zeros": zeros}
    return replace(weight, **changes, groups=groups)  # type: ignore[arg-type]


def _by_row(weight: PackedWeight) -> PackedWeight:
    """Return a matrix whose blocks run on from one row into the next with blocks that do not."""
    outputs, inputs = weight.shape
    size = math.gcd(weight.block[1], inputs)
    sources = torch.arange(0, outputs * inputs, size) // weight.block[1]
    scales, zeros = _map_blocks(weight, lambda each: each.index_select(1, sources).view(outputs, -1))
    codes = _packed(_unpacked(weight).reshape(outputs, inputs), weight.bits)
    return replace(weight, codes=codes, scales=scales, zeros=zeros, block=(1, size))


def _map_blocks(weight: PackedWeight, select: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor | int]:
    """Return the scales and the zeros after a selection. PyTorch selects from few of the 8-bit floats."""

    def selected(tensor: Tensor) -> Tensor:
        return select(tensor.view(torch.uint8)).view(tensor.dtype) if tensor.itemsize == 1 else select(tensor)

    return selected(weight.scales), selected(weight.zeros) if isinstance(weight.zeros, Tensor) else weight.zeros


def _unpacked(weight: PackedWeight) -> Tensor:
    if weight.bits == 8:
        return weight.codes
    fields = [weight.codes >> shift & (1 << weight.bits) - 1 for shift in range(0, 8, weight.bits)]
    return torch.cat(fields, 1)[:, : math.prod(weight.shape) // len(weight.codes)]


def _packed(codes: Tensor, bits: int) -> Tensor:
    return codes.clone(memory_format=torch.contiguous_format) if bits == 8 else pack_codes(codes, bits)
