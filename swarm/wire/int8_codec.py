"""Tensors in about a byte a value: int8 with a scale for each 64, and the few largest of each row as they are.

Transformers keep values hundreds of times the rest in a few channels, and one of those would flatten its whole block.
The int4 form has the same layout, with two values in each byte.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from swarm.wire.sizes import INT8_BLOCK, int8_layout

_INT4_MIDDLE = 7.5  # The 16 levels lie evenly about zero.


@dataclass(frozen=True)
class Int8Tensor:
    """An encoded tensor, with the shape and type that it decodes to."""

    data: Tensor  # Four sections of bytes: the outliers, their indices, the scales and the int8 values.
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_int4: bool = False

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


def encode_int8(tensor: Tensor, is_int4: bool = False) -> Int8Tensor:
    """A row with a value that is not finite comes out not finite."""
    shape = tuple(tensor.shape)
    rows, width, blocks, outliers = int8_layout(shape)
    flat = tensor.detach().reshape(-1, width).float()
    indices = flat.abs().topk(outliers, sorted=False).indices
    rest = functional.pad(flat.scatter(1, indices, 0), (0, -width % INT8_BLOCK)).view(rows, blocks, INT8_BLOCK)
    largest = rest.abs().amax(2, keepdim=True)
    if is_int4:
        scales = (largest / (_INT4_MIDDLE + 0.5)).clamp_(min=1e-37).bfloat16()
        levels = rest.div_(scales).add_(_INT4_MIDDLE).round_().clamp_(0, 15).to(torch.uint8).view(rows, -1, 2)
        values = (levels[..., 0] | levels[..., 1] << 4)[:, : (width + 1) // 2]
    else:
        scales = (largest / 126.5).clamp_(min=1e-37).bfloat16()
        values = rest.div_(scales).round_().to(torch.int8).view(rows, -1)[:, :width]
    sections = flat.gather(1, indices), indices.int(), scales, values
    data = torch.cat([section.reshape(-1).view(torch.uint8) for section in sections])
    return Int8Tensor(data.cpu(), shape, tensor.dtype, is_int4)


def decode_int8(encoded: Int8Tensor) -> Tensor:
    layout = int8_layout(encoded.shape)
    rows = layout.rows
    width = layout.width
    sections = encoded.data.split(layout.section_bytes(encoded.is_int4))
    outliers = sections[0].view(torch.float32).view(rows, -1)
    indices = sections[1].view(torch.int32).view(rows, -1)
    scales = sections[2].view(torch.bfloat16).view(rows, -1)
    if encoded.is_int4:
        levels = torch.stack([sections[3] & 15, sections[3] >> 4], 1).view(rows, -1)[:, :width]
        values = levels.float() - _INT4_MIDDLE
    else:
        values = sections[3].view(torch.int8).view(rows, -1)
    flat = values * scales.float().repeat_interleave(INT8_BLOCK, 1)[:, :width]
    flat.scatter_(1, indices.long().clamp_(0, width - 1), outliers)  # A peer may send any index.
    return flat.view(encoded.shape).to(encoded.dtype)
