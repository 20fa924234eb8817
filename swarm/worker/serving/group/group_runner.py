"""A device group's paged KV cache and batches as the leader sees them, with the methods of a `ModelRunner`."""

import numpy as np
import torch
from torch import Tensor

from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import kv_shape
from swarm.model.serving.page_pool import PagePool
from swarm.worker.serving.group.group_span import GroupSpan
from swarm.worker.serving.group.span_rank import BatchCall, SpanRank

_HEADS = -2  # This is the dimension of a slot that the ranks divide.


class GroupPool(PagePool):
    """Allocates the slots of all ranks, and stores none itself. Slots are read and written whole, as on one device."""

    def __init__(self, span: GroupSpan, memory: float) -> None:
        """Each rank has `memory`, and the one with the most heads sets the number of slots."""
        config = span.meta_model.config
        kv_heads, head_size = kv_shape(config)
        self._ranks = span.ranks
        self._heads = [span.plan.own_heads(kv_heads, rank) for rank in range(span.ranks.count)]
        size = memory * kv_heads / max(map(len, self._heads))
        super().__init__(size, kv_heads, head_size, config.hidden_size, span.device, span.dtype, range(0))
        self._ranks.run(SpanRank.open_pool, size)

    def copy(self, targets_and_sources: np.ndarray) -> None:
        self._ranks.run(SpanRank.copy_slots, targets_and_sources)

    def read(self, slots: np.ndarray) -> Tensor:
        self.finish_copies()
        arguments = [(slots,) if self._heads.index(heads) == rank else None for rank, heads in enumerate(self._heads)]
        return torch.cat([part.to(self.device) for part in self._ranks.ask(SpanRank.read_slots, arguments)], _HEADS)

    def write(self, slots: np.ndarray, values: Tensor) -> None:
        self.finish_copies()
        arguments = [(slots, values.narrow(_HEADS, heads.start, len(heads))) for heads in self._heads]
        self._ranks.run_each(SpanRank.write_slots, arguments)


class GroupRunner:
    """A batch costs the leader one message to each rank, and no answer."""

    def __init__(self, span: GroupSpan, memory: float) -> None:
        self._span = span
        self.pool = GroupPool(span, memory)

    def reset_graphs(self) -> None:
        self._span.ranks.run(SpanRank.reset_graphs)

    def close(self) -> None:
        self._span.ranks.run(SpanRank.close_pool)

    def graph_bytes(self, bytes_per_token: float) -> float:
        return self._span.ranks.local.runner.graph_bytes(bytes_per_token)

    def run(self, blocks: range, inputs: BatchInputs) -> Tensor:
        self.pool.finish_copies()
        originals = self._span.originals
        tables = inputs.page_tables
        sequences = np.zeros((4, len(tables)), np.int64)
        sequences[0] = inputs.counts
        sequences[1] = [table.length for table in tables]
        sequences[2] = [originals.number_of_table(table) for table in tables]
        if inputs.adapters and any(inputs.adapters):
            sequences[3] = [originals.number_of_adapter(adapter) for adapter in inputs.adapters]
        call = BatchCall(
            blocks,
            self._span.to_send(inputs.hidden),
            inputs.positions.astype(np.int64, copy=False).tobytes(),
            sequences.tobytes(),
            inputs.masks if any(mask is not None for mask in inputs.masks or ()) else None,
            inputs.max_position,
        )
        return self._span.attempt(SpanRank.run_batch, call, inputs=inputs)
