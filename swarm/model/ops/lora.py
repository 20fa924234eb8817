"""Adds the LoRAs of many adapters to a batch on a GPU. The kernels read each adapter's factors where they lie.

An adapter has a *table*, with a row for each linear layer: the addresses of A and B, the rank and the scaling.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.model.common import upload
from swarm.model.ops import gpu_kernels
from swarm.model.ops.gpu_kernels import random_values, relative_error
from swarm.model.ops.tiles import cut_into_tiles

_TILE_TOKENS = 16


def lora_table(loras: Mapping[int, tuple[Tensor, Tensor, float]], rows: int, device: torch.device) -> Tensor:
    """Return the table for these factors and scalings, given by row. The factors are contiguous and in fp32."""
    table = np.zeros((rows, 4), np.int64)
    for row, (a, b, scaling) in loras.items():
        table[row] = (a.data_ptr(), b.data_ptr(), len(a), np.float32(scaling).view(np.int32))
    return upload(torch.from_numpy(table), device)


def lora_tiles(tables: Sequence[Tensor], counts: np.ndarray, padded_to: int = 0) -> np.ndarray:
    """Return each tile's table, first place and size, where the tokens are sorted by adapter and each has `counts`."""
    tiles = cut_into_tiles(counts, _TILE_TOKENS, padded_to)
    tiles[:, 0] = np.array([table.data_ptr() for table in tables])[tiles[:, 0]]
    return tiles


def lora_layers(rows: Sequence[int], widths: Sequence[int], device: torch.device) -> Tensor:
    """Describe layers whose outputs stand side by side, each by its row in the tables, first column and width."""
    starts = np.cumsum(widths) - widths
    return upload(torch.from_numpy(np.stack([np.array(rows), starts, np.array(widths)], 1).astype(np.int64)), device)


def add_loras(y: Tensor, x: Tensor, order: Tensor, tiles: Tensor, layers: Tensor, widest: int, max_rank: int) -> None:
    """Add each token's LoRAs to `y` in place. Both are contiguous, and `order` has the tokens sorted by adapter."""
    is_exact = not gpu_kernels.has_tensor_cores(x.device, x.dtype)
    gpu_kernels.load("lora").add_loras(y, x, order, tiles, _TILE_TOKENS, layers, widest, max_rank, is_exact)


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return gpu_kernels.passes("LoRA", device, dtype, (), lambda: _error(torch.empty(0, device=device, dtype=dtype)))


def _error(like: Tensor) -> float:
    """Two adapters of unlike ranks, of which one lacks a layer, take turns with tokens that have none."""
    inputs = 600
    widths = (130, 24)
    adapter_of = np.array([0, 0, 1, 2] * 9)
    loras = []
    for ranks in ({0: 20, 1: 3}, {1: 8}):
        shapes = {row: ((rank, inputs), (widths[row], rank)) for row, rank in ranks.items()}
        factors = {row: [random_values(each, like.float()) for each in pair] for row, pair in shapes.items()}
        loras.append({row: (a, b, 0.01 + 0.01 * row) for row, (a, b) in factors.items()})
    x = random_values((len(adapter_of), inputs), like)
    actual = random_values((len(x), sum(widths)), like)
    expected = actual.to(torch.float32, copy=True)
    for token, adapter in enumerate(adapter_of):
        for row, (a, b, scaling) in loras[adapter].items() if adapter < len(loras) else ():
            expected[token].split(widths)[row].add_(b @ (a @ x[token].float()), alpha=scaling)
    tables = [lora_table(own, len(widths), like.device) for own in loras]
    tiles = torch.from_numpy(lora_tiles(tables, np.bincount(adapter_of)[:-1], padded_to=4)).to(like.device)
    order = torch.from_numpy(adapter_of.argsort()).to(like.device)
    add_loras(actual, x, order, tiles, lora_layers((0, 1), widths, like.device), max(widths), 20)
    return relative_error(actual, expected)
