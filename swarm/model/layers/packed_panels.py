"""Stored integers that the fastest CPU kernels can take as they are, like those that `swarm compress` writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swarm.model.layers.frozen_linear import GROUP, PanelLinear
from swarm.model.ops.cpu_linear import PANEL, PanelMatrix, suits_kernels
from swarm.model.quantized.packed_weight import PackedWeight


def suit_panels(weights: Sequence[Any], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether these are packed matrices that one `PanelLinear` can hold with no change to any weight."""
    if not all(isinstance(weight, PackedWeight) for weight in weights):
        return False
    has_kernels = suits_kernels(device, dtype, weights[0].shape[1]) and sum(each.shape[0] for each in weights) >= PANEL
    return has_kernels and (all(map(_is_int4, weights)) or all(map(_is_int8, weights)))


def _has_plain_codes(weight: PackedWeight) -> bool:
    is_plain = weight.table is None and weight.groups is None and weight.divisor == 1
    return is_plain and weight.codes.dtype == torch.uint8 and len(weight.codes) == weight.shape[0]


def _is_int4(weight: PackedWeight) -> bool:
    has_groups = weight.block == (1, GROUP) and weight.scales.dtype == torch.bfloat16
    return _has_plain_codes(weight) and weight.bits == 4 and has_groups


def _is_int8(weight: PackedWeight) -> bool:
    is_symmetric = not isinstance(weight.zeros, Tensor) and weight.zeros == 128
    is_by_row = weight.block[0] == 1 and weight.scales.shape[1] == 1
    return _has_plain_codes(weight) and weight.bits == 8 and is_symmetric and is_by_row


def _values_and_scales(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Return them as `FrozenLinear` has them."""
    if weight.bits == 8:
        return (weight.codes ^ 128).view(torch.int8), weight.float_scales().flatten()
    halves = torch.cat([weight.codes & 15, weight.codes >> 4], 1).unflatten(1, (-1, 2, GROUP // 2))
    zeros = torch.as_tensor(weight.zeros).to(weight.scales).expand_as(weight.scales)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1), torch.stack([weight.scales, zeros], -1)


def panel_linear(weights: Sequence[PackedWeight], bias: Tensor | None, integer_products: bool) -> PanelLinear:
    """Return a layer of matrices that lie one below the other."""
    values, scales = (torch.cat(parts) for parts in zip(*map(_values_and_scales, weights), strict=True))
    return PanelLinear(PanelMatrix.of(values, scales, None if bias is None else bias.float(), integer_products))
