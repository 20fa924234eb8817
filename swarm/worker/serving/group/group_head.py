"""The LM head's matrix, divided by tokens among all ranks of a device group. The leader normalizes and samples."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.ops.cpu_linear import PANEL
from swarm.worker.serving.group.group_span import GroupSpan
from swarm.worker.serving.group.span_rank import SpanRank


class GroupHead(FrozenLinear):
    """The compute thread builds it, and any thread loads it. Until `connect` it is only the leader's rows."""

    def __init__(self, span: GroupSpan) -> None:
        self._span = span
        self._number = span.originals.number_of(self)
        self._is_connected = False

    def load(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str | None,
        integer_products: bool,
    ) -> FrozenLinear:
        """It takes what `FrozenLinear.of` does. Every rank gets as many rows, of which the last may be zeros."""
        span = self._span
        rows = PANEL * math.ceil(len(weight) / (PANEL * span.ranks.count))

        def slices(rank: int) -> tuple[Tensor, Tensor | None]:
            return _rows(weight, rank * rows, rows), None if bias is None else _rows(bias, rank * rows, rows)

        for rank in range(1, span.ranks.count):
            span.tell(rank, SpanRank.start_loading_matrix, self._number, *slices(rank), quantize, integer_products)
        self._own = FrozenLinear.of(*slices(0), device, dtype, quantize, integer_products)
        span.await_followers(("matrix", self._number))
        self._tokens = len(weight)
        self.outputs = rows
        self.inputs = weight.shape[1]
        self.dtype = dtype
        return self

    def connect(self) -> None:
        """Give all tokens' logits from now on, which only the compute thread may ask for."""
        self._is_connected = True
        self.outputs = self._tokens

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        assert add is None
        if not self._is_connected:
            return self._own.times(x)
        sent = self._span.to_send(x)
        by_rank = self._span.attempt(SpanRank.multiply, self._number, sent, len(x), x=x, matrix=self._own)
        return by_rank.transpose(0, 1).flatten(1)[:, : self._tokens].contiguous()


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    """Return a copy of some rows, with zeros for those beyond the end."""
    rows = tensor[start : start + count]
    return functional.pad(rows, (0, 0) * (tensor.ndim - 1) + (0, count - len(rows)))
