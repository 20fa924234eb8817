"""The values that a matrix's weights may be rounded to. Tensors here have a row for each input, or group of them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# A group's range is tried at these shares of its own. A narrower one clips the largest weights, and has finer steps.
_SHARES = tuple(1.075 - 0.025 * step for step in range(10))
_SEARCHED_WEIGHTS = 1 << 16  # A CPU searches this many at a time, which stay in its cache.


@dataclass(frozen=True)
class Scheme:
    """How a model's matrices are quantized."""

    bits: int
    group_size: int | None  # This many inputs share a scale, or else all of them.
    is_symmetric: bool
    scale_dtype: torch.dtype

    @property
    def middle(self) -> int:
        """The zero point of a symmetric scheme."""
        return 1 << self.bits - 1

    @property
    def top(self) -> int:
        """The greatest code."""
        return (1 << self.bits) - 1

    @property
    def bytes_per_weight(self) -> float:
        """A weight's bytes, with its share of a group's scale and zero point."""
        group_bits = 8 * self.scale_dtype.itemsize + (0 if self.is_symmetric else self.bits)
        return (self.bits + (group_bits / self.group_size if self.group_size else 0)) / 8

    def stored(self, scales: Tensor) -> Tensor:
        """Return scales as they will be stored, in fp32. None is zero, so that they can divide."""
        tiny = torch.finfo(torch.float16).tiny * torch.finfo(torch.float16).eps
        return torch.where(scales.abs() < tiny, tiny, scales).to(self.scale_dtype).float()


class Grid(NamedTuple):
    """A weight is (code - zero) * scale, with a code from 0 to the scheme's top."""

    scheme: Scheme
    scales: Tensor  # [groups, outputs]
    zeros: Tensor

    def steps(self, weights: Tensor) -> Tensor:
        """Return code - zero for the value nearest to each weight."""
        grouped = weights.view(len(self.scales), -1, weights.shape[1])
        zeros = self.zeros[:, None]
        return (grouped / self.scales[:, None]).round_().clamp_(-zeros, self.scheme.top - zeros).view_as(weights)

    def values(self, steps: Tensor) -> Tensor:
        grouped = steps.view(len(self.scales), -1, steps.shape[1])
        return (grouped * self.scales[:, None]).view_as(steps)


def fit_grid(weights: Tensor, scheme: Scheme, importance: Tensor) -> Grid:
    """Return the grid with the least squared error, weighted by each input's importance."""
    inputs, outputs = weights.shape
    size = scheme.group_size or inputs
    grouped = weights.view(-1, size, outputs)
    count = max(1, _SEARCHED_WEIGHTS // (size * outputs)) if weights.is_cpu else len(grouped)
    slabs = zip(grouped.split(count), importance.view(-1, 1, size).split(count), strict=True)
    grids = [_search(slab, slab_importance, scheme) for slab, slab_importance in slabs]
    return Grid(scheme, torch.cat([grid.scales for grid in grids]), torch.cat([grid.zeros for grid in grids]))


def _grid_of_range(low: Tensor, high: Tensor, scheme: Scheme, share: float) -> Grid:
    """Zero is always on the grid, so a pruned weight stays pruned."""
    low = low.clamp(max=0)
    high = high.clamp(min=0)
    if not scheme.is_symmetric:
        scales = scheme.stored(share * (high - low) / scheme.top)
        return Grid(scheme, scales, (-share * low / scales).round().clamp(0, scheme.top))
    # There is one more step below zero than above it. With a negative scale, the greatest weight gets it.
    scales = scheme.stored(share * torch.where(high > -low, -high, -low) / scheme.middle)
    return Grid(scheme, scales, torch.full_like(scales, scheme.middle))


def _search(grouped: Tensor, importance: Tensor, scheme: Scheme) -> Grid:
    """Each range gives codes, and those get the scale that fits them best."""
    low = grouped.amin(1)
    high = grouped.amax(1)
    best = _grid_of_range(low, high, scheme, 1.0)
    most_explained = torch.zeros_like(low)
    for share in _SHARES:
        grid = _grid_of_range(low, high, scheme, share)
        steps = grid.steps(grouped.flatten(0, 1)).view_as(grouped)
        overlap = torch.bmm(importance, steps * grouped)[:, 0]
        scales = overlap / torch.bmm(importance, steps.square_())[:, 0]
        explained = scales * overlap
        is_better = explained > most_explained  # It is NaN for a group of zeros, which keeps its first grid.
        most_explained = explained.where(is_better, most_explained)
        best = Grid(scheme, scales.where(is_better, best.scales), grid.zeros.where(is_better, best.zeros))
    return best._replace(scales=scheme.stored(best.scales))
