"""What one rank of a device group has of a span, and the calls that it carries out. The leader has one too."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.logs import log_exception
from swarm.model.common import upload
from swarm.model.meta_model import parse_config
from swarm.model.parallel.mesh import Mesh
from swarm.model.quantized.packed_weight import Packed
from swarm.model.serving.adapter import Adapter
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.kv_cache import ContiguousKVCache
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.span import ForwardArgs, SpanModel, avoid_cudnn_attention
from swarm.model.serving.span_axes import SpanAxes
from swarm.model.side_inputs import stream_width
from swarm.worker.serving.group.failure_board import FailureBoard
from swarm.worker.serving.group.mirrors import AdapterValues, Changes, apply_changes

CacheEdit = tuple[str, Any]  # It has the name of a KV cache's method, and its argument.


class SpanOptions(NamedTuple):
    """What a `SpanModel` is built from."""

    config: str
    precision: str
    quantize: str | None = None
    integer_products: bool = False


class SharedFailure(NamedTuple):
    """The result of a call that failed alike on every rank."""

    error: Exception


class BatchCall(NamedTuple):
    """A `BatchInputs` as it travels."""

    blocks: range
    hidden: Tensor | None  # Without it, the leader broadcasts the hidden states.
    positions: bytes
    sequences: bytes  # It has four rows: the sequences' new tokens, lengths, page tables and adapters.
    masks: Sequence[np.ndarray | None] | None
    max_position: int


class _SavedGraph(NamedTuple):
    inputs: list[Tensor]  # It has the hidden states, and the whole adapter's values if it is trained.
    output: Tensor


class SpanRank:
    """Building it waits for all ranks."""

    runner: ModelRunner

    def __init__(self, mesh: Mesh, options: SpanOptions, exchange_path: str | None, board_path: str) -> None:
        avoid_cudnn_attention()
        self._rank = mesh.rank
        self._board = FailureBoard(board_path, mesh.rank)
        self._axes = SpanAxes(mesh, exchange_path)
        config = parse_config(options.config)
        self.span = SpanModel(config, mesh.device, *options[1:], axes=self._axes)
        assert self.span.shard
        self.plan = self.span.shard.plan
        self._width = stream_width(config)
        self._mirrors: dict[int, Any] = {}
        self._calls = 0
        self._staged: dict[int, dict[str, Tensor | Packed]] = {}
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loading: Future[None] | None = None

    # A follower loads on a thread of its own, so that the blocks that stay go on serving.

    def stage(self, index: int, name: str, tensor: Tensor | Packed) -> None:
        self._staged.setdefault(index, {})[name] = tensor

    def start_holding(self, index: int) -> None:
        self._loading = self._loader.submit(self.span.hold, index, self._staged.pop(index).items())

    def start_dropping(self, index: int) -> None:
        self._loading = self._loader.submit(self.span.drop, index)

    def loading_error(self) -> str | None:
        """Return None while it is at work, and then why that failed, or an empty text."""
        assert self._loading
        if not self._loading.done():
            return None
        error = self._loading.exception()
        return f"rank {self._rank}: {log_exception(error, 'loading its blocks')}" if error else ""

    # The page pool.

    def open_pool(self, size: float) -> None:
        self.runner = ModelRunner(self.span, size)

    def close_pool(self) -> None:
        self.runner.close()

    def reset_graphs(self) -> None:
        self.runner.reset_graphs()

    def copy_slots(self, targets_and_sources: np.ndarray) -> None:
        self.runner.pool.copy(targets_and_sources)

    def read_slots(self, slots: np.ndarray) -> Tensor:
        return self.runner.pool.read(slots)

    def write_slots(self, slots: np.ndarray, values: Tensor) -> None:
        self.runner.pool.write(slots, values)

    # Computing.

    def attempt(self, changes: Changes | None, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return the result of one of the methods below, or a `SharedFailure`. Any other error ends the group."""
        if changes:
            apply_changes(changes, self._mirrors, with_tables=self._rank > 0)
        self._calls += 1
        axes = self._axes
        axes.count_anew()
        try:
            return function(self, *arguments, **options)
        except Exception as error:
            if not self._board.has_failed_everywhere(self._calls, (axes.tensor.collectives, axes.world.collectives)):
                raise
            return SharedFailure(error)

    def _adapter(self, number: int) -> Adapter | None:
        """Return this rank's slice of an adapter, which from now on is all that it keeps."""
        adapter = self._mirrors.get(number)
        if isinstance(adapter, AdapterValues):
            with torch.inference_mode(False):  # A later pass may need it in a graph.
                whole = Adapter(adapter.entries, adapter.flat.to(self.span.device))
                adapter = self._mirrors[number] = self.plan.adapter_for(whole, self._rank)
        return adapter

    @torch.inference_mode()
    def run_batch(self, call: BatchCall, inputs: BatchInputs | None = None) -> Tensor:
        """The leader has the `inputs` themselves."""
        counts, lengths, tables, adapters = np.frombuffer(call.sequences, np.int64).reshape(4, -1).copy()
        positions = np.frombuffer(call.positions, np.int64).copy()
        hidden = call.hidden
        if hidden is None:
            if inputs:
                hidden = upload(inputs.hidden, self.span.device).contiguous()
            else:
                hidden = torch.empty(len(positions), self._width, device=self.span.device, dtype=self.span.dtype)
            self._axes.world.broadcast(hidden)
        if inputs:
            own_tables = inputs.page_tables
        else:
            own_tables = mirrored = [self._mirrors[number] for number in tables.tolist()]
            for table, length in zip(mirrored, lengths.tolist(), strict=True):
                table.length = length
        own_adapters = [self._adapter(number) for number in adapters.tolist()] if adapters.any() else None
        own = BatchInputs(hidden, positions, counts, own_tables, own_adapters, call.masks, call.max_position)
        return self.runner.run(call.blocks, own)

    @torch.no_grad()
    def run(
        self,
        call: ForwardArgs,
        adapter_number: int,
        cache_number: int,
        edits: Sequence[CacheEdit],
        cache: ContiguousKVCache | None = None,
    ) -> Tensor:
        """Run a pass without a graph. The leader has the `cache` itself, and has made the edits already."""
        adapter = self._adapter(adapter_number)
        if cache_number and cache is None:
            if cache_number not in self._mirrors:
                self._mirrors[cache_number] = self.span.new_cache(adapter)
            cache = self._mirrors[cache_number]
            for method, argument in edits:
                getattr(cache, method)(argument)
        return self.span.run(replace(call.to(self.span.device), adapter=adapter), cache)

    @torch.enable_grad()
    def forward(self, call: ForwardArgs, adapter_number: int, is_trained: bool, graph_number: int) -> Tensor:
        """Run a pass, and keep its graph."""
        call = call.to(self.span.device)
        inputs = [call.hidden.detach().requires_grad_()]
        if is_trained:
            entries, flat = self._mirrors[adapter_number]
            inputs.append(flat.to(self.span.device).detach().requires_grad_())
            adapter: Adapter | None = self.plan.adapter_for(Adapter(entries, inputs[1]), self._rank)
        else:
            adapter = self._adapter(adapter_number)
        output = self.span.run(replace(call, hidden=inputs[0], adapter=adapter))
        self._mirrors[graph_number] = _SavedGraph(inputs, output)
        return output.detach()

    def backward(self, graph_number: int, gradient: Tensor | None = None) -> list[Tensor]:
        """Return the inputs' gradients. Each rank has a term of each gradient, and the leader's starts as the whole."""
        inputs, output = self._mirrors.pop(graph_number)
        if gradient is None:
            gradient = torch.zeros_like(output)
        terms = torch.autograd.grad(output, inputs, gradient, materialize_grads=True)
        return [self._axes.world.sum(term.clone(memory_format=torch.contiguous_format)) for term in terms]
