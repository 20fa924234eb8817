"""The LoRAs of a ragged batch, in which each sequence may have another adapter."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from swarm.model.ops import lora
from swarm.model.serving.adapter import Adapter
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.batch_layout import next_power_of_two

_MIN_RANK = 16  # Lower ranks cost the kernels as much, so they share their CUDA graphs.


class _AdapterTable(NamedTuple):
    table: Tensor
    names: frozenset[str]  # It adapts these layers in some block.
    max_rank: int


class LoraTables:
    """Keeps what the GPU's LoRA kernels need to know of each adapter, for as long as the adapter lives."""

    def __init__(self, layers: Sequence[tuple[int, str]], device: torch.device) -> None:
        """`layers` has the block and the name of every linear layer of the model."""
        self._rows = {layer: row for row, layer in enumerate(layers)}
        self._device = device
        self._tables: WeakKeyDictionary[Adapter, _AdapterTable | None] = WeakKeyDictionary()
        self._layers: dict[tuple[int, tuple[str, ...]], Tensor] = {}

    def table(self, adapter: Adapter) -> _AdapterTable | None:
        """Return None for an adapter that the kernels cannot take: one with several LoRAs on a layer."""
        if adapter not in self._tables:
            self._tables[adapter] = self._make_table(adapter)
        return self._tables[adapter]

    def _make_table(self, adapter: Adapter) -> _AdapterTable | None:
        is_readable = adapter.flat.is_cuda and adapter.flat.dtype == torch.float32 and adapter.flat.is_contiguous()
        if not is_readable or any(len(own) > 1 or layer not in self._rows for layer, own in adapter.loras.items()):
            return None
        loras = {self._rows[layer]: (own.a, own.b, own.entry.scaling) for layer, (own,) in adapter.loras.items()}
        names = frozenset(name for _, name in adapter.loras)
        max_rank = max((len(a) for a, _, _ in loras.values()), default=0)
        return _AdapterTable(lora.lora_table(loras, len(self._rows), self._device), names, max_rank)

    def layers(self, block: int, names: Sequence[str], widths: Sequence[int]) -> Tensor:
        key = (block, tuple(names))
        if key not in self._layers:
            self._layers[key] = lora.lora_layers([self._rows[block, name] for name in names], widths, self._device)
        return self._layers[key]


class BatchLoras:
    """Sorts a batch's tokens by adapter. What `arrays` returns must be brought to the device, and given to `bind`."""

    def __init__(self, inputs: BatchInputs, tables: LoraTables | None) -> None:
        """Without `tables`, PyTorch applies one adapter after the other."""
        assert inputs.adapters
        self._adapters = [adapter for adapter in dict.fromkeys(inputs.adapters) if adapter]
        numbers: dict[Adapter | None, int] = {adapter: number for number, adapter in enumerate(self._adapters)}
        numbers[None] = len(self._adapters)
        by_token = np.array([numbers[adapter] for adapter in inputs.adapters]).repeat(inputs.counts)
        self._counts = np.bincount(by_token, minlength=len(numbers))[:-1]
        self._order = by_token.argsort(kind="stable")
        self._own_tables = [own for adapter in self._adapters if tables and (own := tables.table(adapter))]
        self._tables = tables if len(self._own_tables) == len(self._adapters) else None
        self._names = frozenset().union(*(own.names for own in self._own_tables))
        self._max_rank = next_power_of_two(max([_MIN_RANK, *(own.max_rank for own in self._own_tables)]))
        self._tensors: Mapping[str, Tensor] = {}

    @property
    def graph_key(self) -> Hashable | None:
        """What a CUDA graph fixes of the adapters, or None if no graph can hold their work."""
        return (self._names, self._max_rank) if self._tables else None

    def arrays(self, static_tokens: int = 0) -> dict[str, np.ndarray]:
        """With `static_tokens`, the shapes are the same for every batch of up to this many tokens."""
        order = np.zeros(max(static_tokens, len(self._order)), np.int64)
        order[: len(self._order)] = self._order
        if not self._tables:
            return {"lora order": order}
        tiles = lora.lora_tiles([own.table for own in self._own_tables], self._counts, static_tokens)
        return {"lora order": order, "lora tiles": tiles}

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def add_to(self, y: Tensor, x: Tensor, block: int, names: Sequence[str], widths: Sequence[int]) -> None:
        """Add each token's own LoRAs to `y`, in which the named layers' outputs for `x` stand side by side."""
        order = self._tensors["lora order"]
        if self._tables and self._names.isdisjoint(names):
            return
        if x.numel() != len(order) * x.shape[-1]:
            self._add_to_all_rows(y, x, block, names[0])
        elif self._tables:
            layers = self._tables.layers(block, names, widths)
            rows = x.reshape(len(order), -1).contiguous()
            tiles = self._tensors["lora tiles"]
            lora.add_loras(y.view(len(order), -1), rows, order, tiles, layers, max(widths), self._max_rank)
        else:
            self._add_one_by_one(y.view(len(order), -1), x.reshape(len(order), -1), block, names, widths)

    def _add_to_all_rows(self, y: Tensor, x: Tensor, block: int, name: str) -> None:
        """Adapt a layer whose rows are not the batch's tokens, such as one expert's."""
        x[..., :1].cpu()  # This wait keeps the batch out of a CUDA graph, which would fix the adapter.
        for adapter, count in zip(self._adapters, self._counts, strict=True):
            for weights in adapter.loras.get((block, name), ()):
                if count < len(self._order):
                    raise TypeError(f"a LoRA on {name} cannot share a batch with other sequences")
                y.copy_(weights.add_to(y, x, None))

    def _add_one_by_one(self, y: Tensor, x: Tensor, block: int, names: Sequence[str], widths: Sequence[int]) -> None:
        own_tokens = self._tensors["lora order"][: self._counts.sum()].split(self._counts.tolist())
        for name, part in zip(names, y.split(list(widths), 1), strict=True):
            for adapter, tokens in zip(self._adapters, own_tokens, strict=True):
                for weights in adapter.loras.get((block, name), ()):
                    part[tokens] = weights.add_to(part[tokens], x[tokens], None)
