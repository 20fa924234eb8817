"""The largest values of a flat tensor, in a few bits each: SparseLoCo's chunked top-k with low-bit values.

Each chunk keeps the same number of values, so the size depends only on the tensor's length. A value is a sign and one
of the chunk's magnitudes, which are fitted by Lloyd's algorithm. Positions are in Elias-Fano code, or in a bit mask
where that is smaller. The bytes are the magnitudes in bf16, and then the bits of each chunk in turn.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from swarm.wire.sizes import TopKLayout

_LLOYD_ROUNDS = 4


class BadEncoding(ValueError):
    """These bytes are not what `encode_topk` makes."""


class SparseTensor(NamedTuple):
    """The values that were kept of a flat tensor, and where they lie in it."""

    positions: Tensor
    values: Tensor


def encode_topk(flat: Tensor, density: float, bits: int) -> bytes:
    if not len(flat):
        return b""
    layout = TopKLayout.of(len(flat), density, bits)
    rows = functional.pad(flat, (0, layout.chunks * layout.width - len(flat))).view(layout.chunks, layout.width)
    positions = rows.abs().topk(layout.kept, sorted=False).indices.sort().values
    values = rows.gather(1, positions)
    magnitudes, choices = _fit_magnitudes(values.abs(), layout.magnitudes)
    codes = 2 * choices + (values < 0)
    fields = [_to_bits(codes.cpu().numpy(), bits), *_position_fields(positions.cpu().numpy(), layout)]
    header = magnitudes.bfloat16().cpu().view(torch.int16).numpy().astype("<i2")
    return header.tobytes() + np.packbits(np.concatenate(fields, axis=1)).tobytes()


def decode_topk(data: bytes, length: int, density: float, bits: int) -> SparseTensor:
    """Decode on the host. Whatever the bytes, the result is finite and in range, or else this raises `BadEncoding`."""
    if not length and not data:
        return SparseTensor(torch.zeros(0, dtype=torch.long), torch.zeros(0))
    layout = TopKLayout.of(length, density, bits) if length else None
    if layout is None or len(data) != layout.nbytes:
        raise BadEncoding("an update of the wrong size")
    header = np.frombuffer(data, "<i2", layout.chunks * layout.magnitudes)
    magnitudes = torch.from_numpy(header.astype(np.int16)).view(torch.bfloat16).float().view(layout.chunks, -1)
    if not magnitudes.isfinite().all():
        raise BadEncoding("an update that is not finite")

    packed = np.frombuffer(data, np.uint8, offset=header.nbytes)
    fields = np.unpackbits(packed, count=layout.chunks * layout.chunk_bits).reshape(layout.chunks, -1)
    codes = torch.from_numpy(_from_bits(fields[:, : layout.kept * bits], layout.kept))
    values = magnitudes.gather(1, codes >> 1) * (1 - 2 * (codes & 1))
    within = _read_positions(fields[:, layout.kept * bits :], layout)
    if (within >= layout.width).any() or (np.diff(within) <= 0).any():
        raise BadEncoding("an update whose positions are out of order")
    positions = torch.from_numpy(within + layout.width * np.arange(layout.chunks)[:, None]).flatten()
    is_inside = positions < length  # The last chunk may be padded.
    return SparseTensor(positions[is_inside], values.flatten()[is_inside])


def _fit_magnitudes(sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's magnitudes, and which of them each of its sizes is rounded to."""
    if count == 1:
        return sizes.mean(1, keepdim=True), torch.zeros_like(sizes, dtype=torch.long)
    # They start halfway between equal counts, which neglect the tail, and equal steps, which waste most on it.
    middles = (torch.arange(count, device=sizes.device) + 0.5) / count
    ordered = sizes.sort().values
    magnitudes = (ordered[:, (middles * sizes.shape[1]).long()] + ordered[:, :1].lerp(ordered[:, -1:], middles)) / 2
    for _ in range(_LLOYD_ROUNDS):
        choices = torch.searchsorted((magnitudes[:, 1:] + magnitudes[:, :-1]) / 2, sizes)
        magnitudes = magnitudes.scatter_reduce(1, choices, sizes, "mean", include_self=False)
    return magnitudes, choices


def _to_bits(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Return the lowest bits of each row's numbers, end to end."""
    return (numbers[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(numbers), numbers.shape[1] * bits)


def _from_bits(fields: np.ndarray, count: int) -> np.ndarray:
    bits = fields.shape[1] // count
    return fields.reshape(len(fields), count, bits).astype(np.int64) @ (1 << np.arange(bits))


def _position_fields(positions: np.ndarray, layout: TopKLayout) -> list[np.ndarray]:
    """Elias-Fano keeps each position's low bits as they are, and sets one bit of a mask for the rest."""
    if not layout.mask_bits:
        return []
    marked = positions
    if layout.low_bits:
        marked = (positions >> layout.low_bits) + np.arange(layout.kept)
    mask = np.zeros((layout.chunks, layout.mask_bits), np.uint8)
    np.put_along_axis(mask, marked, 1, axis=1)
    return [_to_bits(positions, layout.low_bits), mask]


def _read_positions(fields: np.ndarray, layout: TopKLayout) -> np.ndarray:
    if not layout.mask_bits:
        return np.tile(np.arange(layout.width), (layout.chunks, 1))
    low, mask = np.split(fields, [layout.kept * layout.low_bits], axis=1)
    if (mask.sum(axis=1) != layout.kept).any():
        raise BadEncoding("an update with the wrong number of positions")
    marked = mask.nonzero()[1].reshape(layout.chunks, layout.kept)
    if not layout.low_bits:
        return marked
    return (marked - np.arange(layout.kept)) << layout.low_bits | _from_bits(low, layout.kept)
