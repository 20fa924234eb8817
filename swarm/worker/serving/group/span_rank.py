"""What one rank of a device group has of a span, and the calls that it carries out. The leader has one too."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.logs import log_exception
from swarm.model.common import upload
from swarm.model.layers.frozen_linear import FrozenLinear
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
        self._loading: dict[Hashable, Future[None]] = {}  # These are by the block's index, or by the matrix.

    # A follower loads on a thread of its own, so that the blocks that stay go on serving.

    def stage(self, index: int, name: str, tensor: Tensor | Packed) -> None:
        self._staged.setdefault(index, {})[name] = tensor

    def start_holding(self, index: int) -> None:
        self._loading[index] = self._loader.submit(self.span.hold, index, self._staged.pop(index).items())

    def start_dropping(self, index: int) -> None:
        self._staged.pop(index, None)
        self._loading[index] = self._loader.submit(self.span.drop, index)

    def start_loading_matrix(
        self, number: int, weight: Tensor, bias: Tensor | None, quantize: str | None, integer_products: bool
    ) -> None:
        def load() -> None:
            span = self.span
            self._mirrors[number] = FrozenLinear.of(weight, bias, span.device, span.dtype, quantize, integer_products)

        self._loading["matrix", number] = self._loader.submit(load)

    def loading_error(self, key: Hashable) -> str | None:
        """Return None while it is at work, and then why that failed, or an empty text."""
        if not self._loading[key].done():
            return None
        error = self._loading[key].exception()
        return f"rank {self._rank}: {log_exception(error, 'loading its slices')}" if error else ""

    def forget(self) -> None:
        self._mirrors.clear()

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
        """Return this rank's slice of an adapter. It keeps only that from now on, unless a gradient needs the whole."""
        mirror = self._mirrors.get(number)
        if not isinstance(mirror, AdapterValues):
            return mirror
        with torch.inference_mode(False):  # A later pass may need it in a graph.
            own = self.plan.adapter_for(Adapter(mirror.entries, mirror.flat.to(self.span.device)), self._rank)
        if not mirror.is_trained:
            self._mirrors[number] = own
        return own

    def _broadcast(self, own: Tensor | None, rows: int, width: int) -> Tensor:
        """Return the leader's `own` on this rank's device."""
        span = self.span
        if own is None:
            own = torch.empty(rows, width, device=span.device, dtype=span.dtype)
        return self._axes.world.broadcast(upload(own, span.device).contiguous())

    @torch.inference_mode()
    def multiply(
        self, number: int, sent: Tensor | None, rows: int, x: Tensor | None = None, matrix: FrozenLinear | None = None
    ) -> Tensor:
        """Return every rank's product with its matrix, stacked. The leader has `x` and its `matrix` themselves."""
        matrix = matrix or self._mirrors[number]
        x = self._broadcast(x, rows, matrix.inputs) if sent is None else sent
        return self._axes.world.all_gather(matrix.times(x))

    @torch.inference_mode()
    def run_batch(self, call: BatchCall, inputs: BatchInputs | None = None) -> Tensor:
        """The leader has the `inputs` themselves."""
        counts, lengths, tables, adapters = np.frombuffer(call.sequences, np.int64).reshape(4, -1).copy()
        positions = np.frombuffer(call.positions, np.int64).copy()
        hidden = call.hidden
        if hidden is None:
            hidden = self._broadcast(inputs.hidden if inputs else None, len(positions), self._width)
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
            entries, flat, _ = self._mirrors[adapter_number]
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
