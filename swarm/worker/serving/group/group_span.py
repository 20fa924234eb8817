"""A device group's span as the leader's serving code sees it, with the methods of a `SpanModel`."""

import os
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from swarm.errors import SwarmError
from swarm.model.quantized.packed_weight import Packed
from swarm.model.serving.adapter import Adapter
from swarm.model.serving.kv_cache import ContiguousKVCache
from swarm.model.serving.span import ForwardArgs
from swarm.model.serving.span_axes import exchange_bytes
from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.serving.group.failure_board import board_bytes
from swarm.worker.serving.group.mirrors import Originals
from swarm.worker.serving.group.span_rank import CacheEdit, SharedFailure, SpanOptions, SpanRank

_SHARED_MEMORY = "/dev/shm"
_POLL_SECONDS = 0.005
_MAX_SENT_BYTES = 256 << 10


@contextmanager
def _shared_file(size: int) -> Iterator[str]:
    """Yield the path of a file of zeros that only this user can open. It lives on where it has been mapped."""
    folder = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="swarm-span-", dir=folder) as file:
        file.write(bytes(size))  # A sparse file would find a full disk only later, as a crash.
        file.flush()
        yield file.name


class GroupKVCache(ContiguousKVCache):
    """The leader's heads of an unpaged KV cache. The other ranks repeat its edits before their next pass."""

    def __init__(self, config: Any, adapter: Adapter | None, dtype: torch.dtype) -> None:
        super().__init__(config, adapter, dtype)
        self.edits: list[CacheEdit] = []

    def cut(self, tokens: int) -> None:
        if self.prefix_length + tokens != self.length:
            super().cut(tokens)
            self.edits.append(("cut", tokens))

    def reorder(self, rows: Tensor) -> None:
        super().reorder(rows)
        self.edits.append(("reorder", rows))


class GroupSpan:
    """It takes and returns whole tensors. `hold` and `drop` are for the loader's thread."""

    is_offloaded = False

    def __init__(self, group: DeviceGroup, options: SpanOptions) -> None:
        """The model must have passed `check_group_parity`."""
        count = group.parallel.devices
        size = exchange_bytes(count, group.mesh.device)
        with _shared_file(size) as exchange_path, _shared_file(board_bytes(count)) as board_path:
            self.ranks = group.create(SpanRank, options, exchange_path if size else None, board_path)
        self.originals = Originals()
        self._own = self.ranks.local.span
        self.plan = self.ranks.local.plan
        self.meta_model = self._own.meta_model
        self.device = self._own.device
        self.dtype = self._own.dtype

    @property
    def on_progress(self) -> Callable[[], None]:
        return self._own.on_progress

    @on_progress.setter
    def on_progress(self, callback: Callable[[], None]) -> None:
        self._own.on_progress = callback

    def close(self) -> None:
        """Free the ranks' caches, graphs and head now. The rest goes when the loaders no longer refer to it."""
        self.ranks.run(SpanRank.forget)

    # Loading and dropping blocks.

    def hold(self, index: int, tensors: Iterable[tuple[str, Tensor | Packed]]) -> None:
        """Load one block. Only the leader reads files, and it sends each rank its slice of one tensor at a time."""
        try:
            self._hold(index, tensors)
        except Exception:
            self.drop(index)  # Some ranks may have their slices, and nobody else would free them.
            raise

    def _hold(self, index: int, tensors: Iterable[tuple[str, Tensor | Packed]]) -> None:
        own = []
        for name, whole in tensors:
            for rank in range(self.ranks.count):
                piece = self.plan.weight_for(name, whole, rank)
                if piece is not None and rank == 0:
                    own.append((name, piece))
                elif piece is not None:
                    self.tell(rank, SpanRank.stage, index, name, piece)
        self.ranks.run_each(SpanRank.start_holding, self._for_followers(index))
        self._own.hold(index, own)
        self.await_followers(index)

    def drop(self, index: int) -> None:
        self.ranks.run_each(SpanRank.start_dropping, self._for_followers(index))
        self._own.drop(index)
        self.await_followers(index)

    def _for_followers(self, *arguments: Any) -> list[tuple | None]:
        return [None, *[arguments] * (self.ranks.count - 1)]

    def tell(self, rank: int, function: Callable[..., None], *arguments: Any) -> None:
        self.ranks.run_each(function, [arguments if each == rank else None for each in range(self.ranks.count)])

    def await_followers(self, key: Hashable) -> None:
        """Wait for what they have started to load or to drop, and raise if that failed."""
        while None in (errors := self.ranks.ask(SpanRank.loading_error, self._for_followers(key))):
            time.sleep(_POLL_SECONDS)
        if any(errors):
            raise SwarmError(next(filter(None, errors)))

    def block_bytes(self, index: int) -> float:
        """Return the memory of one block's weights on the rank that has the most."""
        return self.plan.block_bytes(index, self.dtype)

    # Passes.

    def check_adapter(self, adapter: Adapter, first: int, end: int) -> None:
        self._own.check_adapter(adapter, first, end)
        for block, pair in adapter.prefix.items():
            for tensor in pair:
                self.plan.own_heads(tensor.shape[1], 0, block)

    def new_cache(self, adapter: Adapter | None) -> ContiguousKVCache:
        own = self.plan.adapter_for(adapter, 0) if adapter and adapter.prefix else None
        return GroupKVCache(self.meta_model.config, own, self.dtype)

    def to_send(self, hidden: Tensor) -> Tensor | None:
        """Return hidden states if they go with a call, or None if a broadcast is quicker."""
        return hidden if hidden.is_cpu and hidden.nbytes <= _MAX_SENT_BYTES else None

    def attempt(self, function: Callable[..., Any], *arguments: Any, **only_for_leader: Any) -> Any:
        """Run a method of `SpanRank` on every rank. It raises an error that all of them had."""
        changes = self.originals.take_changes()
        result = self.ranks.run(SpanRank.attempt, changes, function, *arguments, **only_for_leader)
        if isinstance(result, SharedFailure):
            raise result.error
        return result

    def run(self, call: ForwardArgs, cache: ContiguousKVCache | None = None) -> Tensor:
        """Return the last block's output, with its graph if gradients are enabled."""
        adapter_number = self.originals.number_of_adapter(call.adapter)
        trained = call.adapter.flat if call.adapter and call.adapter.flat.requires_grad else None
        call = replace(call, adapter=None)
        if torch.is_grad_enabled() and (trained is not None or call.hidden.requires_grad):
            return _GroupPass.apply(call.hidden, trained, self, call, adapter_number)
        edits = []
        if isinstance(cache, GroupKVCache):
            edits = cache.edits
            cache.edits = []
        return self.attempt(SpanRank.run, call, adapter_number, self.originals.number_of(cache), edits, cache=cache)


class _GraphToken:
    """The ranks keep a graph for as long as this lives."""


class _GroupPass(torch.autograd.Function):
    """A pass on all ranks, as one node of the leader's graph."""

    @staticmethod
    def forward(
        ctx: Any, _hidden: Tensor, flat: Tensor | None, span: GroupSpan, call: ForwardArgs, adapter: int
    ) -> Any:
        ctx.span = span
        ctx.token = _GraphToken()
        return span.attempt(SpanRank.forward, call, adapter, flat is not None, span.originals.number_of(ctx.token))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        number = ctx.span.originals.number_of(ctx.token)
        gradients = ctx.span.attempt(SpanRank.backward, number, gradient=gradient)
        return (*gradients, *[None] * (5 - len(gradients)))
