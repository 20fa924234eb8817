"""The tensors' side of sparse local steps: encoding a replica's drift, and merging the replicas' updates.

A replica's *drift* is the anchor less its weights. A merge takes out of it only what the replica sent, so the drift is
also the error feedback: what top-k and rounding drop stays in the weights, and competes again in the next exchange.
Only `Buffer.read` and `Buffer.write` touch the state, so it may be offloaded or spread over a device group.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from swarm.scheduling.training.worker.interfaces import Bucket, Comparison, MalformedMessage
from swarm.settings import TrainSettings
from swarm.wire.topk_codec import BadEncoding, SparseTensor, decode_topk, encode_topk
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.state.buffers import Buffer
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.flat_state import ANCHOR, OUTER_MOMENTUM, WEIGHTS
from swarm.worker.training.state.optimizers import outer_step


def shared_rows(group: FlatParams, settings: TrainSettings) -> list[Buffer]:
    """Return the rows that all replicas have alike, which are all that a joiner gets."""
    assert settings.local_steps
    return [group.rows[ANCHOR], group.rows[OUTER_MOMENTUM]] if settings.local_steps.momentum else [group.rows[ANCHOR]]


class TopKUpdates:
    """The real `SparseUpdates` of `swarm.scheduling.training.worker.interfaces`."""

    def __init__(self, context: TrainingContext, locate: Callable[[Bucket], tuple[FlatParams, slice]]) -> None:
        self._context = context
        self._locate = locate

    def encode(self, bucket: Bucket) -> bytes:
        group, where = self._locate(bucket)
        compression = self._context.settings.compression
        return encode_topk(group.drift(where), compression.density, compression.bits)

    def check(self, bucket: Bucket, data: bytes) -> None:
        self._decode(bucket, data)

    def compare(self, bucket: Bucket, data: bytes) -> Comparison:
        group, where = self._locate(bucket)
        positions, values = self._decode(bucket, data)
        drift = group.drift(where)
        values = values.double()
        product = values @ drift[positions].double()
        return Comparison((values @ values).item(), product.item(), (drift @ drift).item())

    def merge(self, bucket: Bucket, updates: Sequence[tuple[bytes, float]], sent: tuple[bytes, float] | None) -> None:
        group, where = self._locate(bucket)
        settings = self._context.settings.local_steps
        assert settings
        drift = group.drift(where)
        mean = torch.zeros_like(drift)
        for data, factor in updates:
            self._add(mean, bucket, data, factor)
        if sent:
            self._add(drift, bucket, sent[0], -sent[1])

        anchor = group.rows[ANCHOR].read(where)
        momentum = group.rows[OUTER_MOMENTUM].read(where)
        outer_step(anchor, momentum, mean, settings)
        group.rows[ANCHOR].write(where, anchor)
        group.rows[WEIGHTS].write(where, anchor - drift)
        # Joiners get no momentum that is not in use, so none may linger for a resume that turns it on.
        group.rows[OUTER_MOMENTUM].write(where, momentum if settings.momentum else momentum.zero_())

    def _add(self, total: Tensor, bucket: Bucket, data: bytes, factor: float) -> None:
        positions, values = self._decode(bucket, data)
        total.index_add_(0, positions, values * factor)

    def _decode(self, bucket: Bucket, data: bytes) -> SparseTensor:
        group, where = self._locate(bucket)
        compression = self._context.settings.compression
        try:
            positions, values = decode_topk(data, where.stop - where.start, compression.density, compression.bits)
        except BadEncoding as problem:
            raise MalformedMessage(str(problem)) from None
        return SparseTensor(positions.to(group.placement.home), values.to(group.placement.home))
