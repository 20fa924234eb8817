"""Forward and backward passes without a KV cache. A saved graph only saves time, as any worker can repeat the pass."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.serving.adapter import Dropout
from swarm.model.serving.span import ForwardArgs
from swarm.wire import serving_pb2 as sv
from swarm.worker.serving.client_stream import ClientStream
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.memory_budget import Allocation
from swarm.worker.serving.refusals import RequestRefused

_TURN_SECONDS = 0.03  # A segment has as many blocks as go forward in this time, and at least one.
_MIN_QUEUE_BYTES = 64 << 20
_JOB_OVERHEAD_BYTES = 16 << 10
_NO_SUCH_PASS = "it does not have that pass"
_LORA_ACTIVATION_FACTOR = 2.5  # LoRA's layers keep their inputs, which frozen layers need not.


class _Segment(NamedTuple):
    """Some of a pass's blocks, with their output if its graph is kept."""

    call: ForwardArgs
    output: Tensor | None


@dataclass
class _SavedGraph:
    call: ForwardArgs
    segments: list[_Segment]
    allocation: Allocation


@dataclass(eq=False)
class _Job:
    """A pass that waits or runs. Its steps yield after each segment, so that decoding goes on in between."""

    stream: ClientStream
    id: bytes
    blocks: range
    size: int
    steps: Iterator[None]


class _PassBytes(NamedTuple):
    """The memory that a pass needs."""

    one_block: float  # One block's activations.
    forward: float  # A forward pass with no graph.
    checkpointed: float  # A backward pass that recomputes one block at a time.
    graph: float  # The graph of all its blocks.


class ForwardBackward:
    """Runs clients' fine-tuning passes one after another, and keeps their autograd graphs while there is room."""

    def __init__(self, context: ServingContext) -> None:
        self._context = context
        self._graphs: dict[tuple[ClientStream, bytes], _SavedGraph] = {}
        self._jobs: deque[_Job] = deque()
        self._running = Allocation(0, lambda: None, is_optional=False)  # The memory of the pass that has begun.

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def work(self) -> None:
        """Run the next segment of the oldest pass."""
        job = self._jobs[0]
        try:
            next(job.steps)
            self._context.budget.hold(self._running)
            return
        except StopIteration:
            pass
        except Exception as error:
            job.stream.refuse(self._context.refusal_for(error, "running a fine-tuning pass"), job.id)
        self._jobs.popleft()
        self._context.budget.release(self._running)

    def run(self, stream: ClientStream, request: sv.UncachedPass, tensors: Sequence[Tensor]) -> None:
        """Queue a forward pass, or a backward pass that first repeats its forward pass."""
        inputs = 2 if request.mode == sv.UncachedPass.BACKWARD else 1
        if len(tensors) < inputs:
            raise BadCall("the request has the wrong number of tensors")
        call = self._read_call(stream, request, tensors[0], tensors[inputs:])
        gradient = self._read_gradient(call, tensors[1]) if inputs == 2 else None
        self._queue(stream, request.id, call, tensors, self._run_pass(stream, request, call, gradient))

    def backward(self, stream: ClientStream, request: sv.Gradient, tensors: Sequence[Tensor]) -> None:
        """Queue the backward pass of a saved graph."""
        graph = self._graphs.get((stream, request.id))
        if graph is None:
            raise RequestRefused(sv.Refusal.UNKNOWN, _NO_SUCH_PASS)
        if len(tensors) != 1:
            raise BadCall("the request has the wrong number of tensors")
        gradient = self._read_gradient(graph.call, tensors[0])
        self._queue(stream, request.id, graph.call, tensors, self._run_saved(stream, request.id, gradient))

    def close(self, stream: ClientStream, id: bytes) -> None:
        """Drop a pass and its saved graph, if they are there."""
        self._drop_graph(stream, id)
        if self._jobs:
            if (self._jobs[0].stream, self._jobs[0].id) == (stream, id):
                self._context.budget.release(self._running)
            self._jobs = deque(job for job in self._jobs if (job.stream, job.id) != (stream, id))

    def close_if(self, condition: Callable[[ClientStream, range], bool]) -> None:
        for job in [job for job in self._jobs if condition(job.stream, job.blocks)]:
            job.stream.refuse(sv.Refusal(cause=sv.Refusal.NOT_HELD, text="it no longer holds these blocks"), job.id)
            self.close(job.stream, job.id)
        for (stream, id), graph in list(self._graphs.items()):
            if condition(stream, range(graph.call.first, graph.call.end)):
                self._drop_graph(stream, id)

    def _drop_graph(self, stream: ClientStream, id: bytes) -> None:
        if graph := self._graphs.pop((stream, id), None):
            self._context.budget.release(graph.allocation)

    def _queue(
        self, stream: ClientStream, id: bytes, call: ForwardArgs, tensors: Sequence[Tensor], steps: Iterator[None]
    ) -> None:
        if sum(job.size for job in self._jobs) > max(_MIN_QUEUE_BYTES, self._context.budget.total / 2):
            raise RequestRefused(sv.Refusal.FULL, "too much work is waiting")
        size = _JOB_OVERHEAD_BYTES + sum(tensor.nbytes for tensor in tensors)
        self._jobs.append(_Job(stream, id, range(call.first, call.end), size, steps))

    # The steps of a pass.

    def _run_pass(
        self, stream: ClientStream, request: sv.UncachedPass, call: ForwardArgs, gradient: Tensor | None
    ) -> Iterator[None]:
        context = self._context
        needs = self._estimate_memory(call)
        least_bytes = needs.forward if request.mode == sv.UncachedPass.FORWARD else needs.checkpointed
        context.budget.make_room(least_bytes)
        has_room_for_graph = context.budget.has_room(needs.graph + needs.one_block)
        keeps_graph = has_room_for_graph and request.mode != sv.UncachedPass.FORWARD
        self._running.size = needs.graph + needs.one_block if keeps_graph else least_bytes
        # Without room for the whole graph, a backward pass recomputes one block at a time.
        size = 1 if gradient is not None and not keeps_graph else self._blocks_per_turn(call)
        segments = []
        on_device = call.to(context.span.device)
        hidden = on_device.hidden
        for first in range(call.first, call.end, size):
            if first > call.first:
                yield
            part = dataclasses.replace(on_device, first=first, end=min(first + size, call.end), hidden=hidden)
            output = None
            if gradient is None or part.end < call.end:  # The backward pass begins by repeating the last segment.
                hidden.requires_grad_(keeps_graph)
                with torch.set_grad_enabled(keeps_graph):
                    output = context.span.run(part)
                hidden = output.detach()
            if keeps_graph or gradient is not None:
                segments.append(_Segment(part, output if keeps_graph else None))
        if gradient is not None:
            yield from self._run_backward(stream, request.id, call, segments, gradient)
            return
        if keeps_graph:
            self._drop_graph(stream, request.id)
            drop = functools.partial(self._drop_graph, stream, request.id)
            graph = self._graphs[stream, request.id] = _SavedGraph(call, segments, Allocation(needs.graph, drop, True))
            context.budget.hold(graph.allocation)
        others = context.users.touch(stream, request.id)
        stream.answer(sv.Output(id=request.id, others=others, is_kept=keeps_graph), hidden.cpu())

    def _run_saved(self, stream: ClientStream, id: bytes, gradient: Tensor) -> Iterator[None]:
        graph = self._graphs.get((stream, id))
        if graph is None:  # It was evicted while this waited.
            raise RequestRefused(sv.Refusal.UNKNOWN, _NO_SUCH_PASS)
        self._drop_graph(stream, id)
        self._running.size = graph.allocation.size
        yield from self._run_backward(stream, id, graph.call, graph.segments, gradient)

    def _run_backward(
        self, stream: ClientStream, id: bytes, call: ForwardArgs, segments: list[_Segment], gradient: Tensor
    ) -> Iterator[None]:
        span = self._context.span
        gradient = gradient.to(span.device)
        while segments:
            part, output = segments.pop()
            if output is None:
                part.hidden.requires_grad_()
                with torch.enable_grad():
                    output = span.run(part)
            output.backward(gradient)
            assert part.hidden.grad is not None
            gradient = part.hidden.grad
            if segments:
                yield
        stream.answer(sv.Output(id=id, others=self._context.users.touch(stream, id)), _gradients(call, gradient))

    def _blocks_per_turn(self, call: ForwardArgs) -> int:
        profile = self._context.profile
        block_seconds = profile.block_seconds + call.positions.numel() * profile.token_seconds
        return max(1, int(_TURN_SECONDS / block_seconds))

    def _read_call(
        self, stream: ClientStream, request: sv.UncachedPass, hidden: Tensor, adapter_tensors: Sequence[Tensor]
    ) -> ForwardArgs:
        context = self._context
        adapter = context.adapters.resolve(stream, request.adapter, adapter_tensors)
        blocks = context.check_span(request.span)
        context.check_hidden(hidden)
        context.check_adapter(adapter, blocks, len(hidden))
        if request.with_base_dropout:
            context.check_base_dropout()
        prefix_length = adapter.prefix_length if adapter else 0
        positions, mask = context.read_positions(request.positions_and_mask, hidden, prefix_length)
        dropout = Dropout(request.dropout_seed, request.first_row) if request.HasField("dropout_seed") else None
        if adapter and request.trains_adapter:
            adapter = adapter.trainable()
        return ForwardArgs(
            blocks.start,
            blocks.stop,
            hidden,
            positions,
            mask,
            request.positions_and_mask.max_position,
            adapter,
            dropout,
            request.with_base_dropout,
        )

    def _read_gradient(self, call: ForwardArgs, gradient: Tensor) -> Tensor:
        if gradient.shape != call.hidden.shape:
            raise BadCall("a gradient must have the shape of its pass's output")
        self._context.check_hidden(gradient)
        return gradient

    def _estimate_memory(self, call: ForwardArgs) -> _PassBytes:
        profile = self._context.profile
        rows, tokens, _ = call.hidden.shape
        blocks = call.end - call.first
        adapter = call.adapter
        prefix_length = adapter.prefix_length if adapter else 0
        one_block = profile.working_bytes(rows, tokens, prefix_length, call.with_base_dropout)
        adapter_bytes = 0
        if adapter:
            adapter_bytes = adapter.flat.nbytes
            if adapter.loras:
                one_block *= _LORA_ACTIVATION_FACTOR
            one_block += 2 * adapter.merged_bytes
        return _PassBytes(
            one_block=one_block,
            forward=one_block + adapter_bytes,
            checkpointed=2 * (one_block + adapter_bytes) + blocks * profile.hidden_bytes(rows, tokens),
            graph=blocks * one_block + 2 * adapter_bytes,
        )


def _gradients(call: ForwardArgs, input_gradient: Tensor) -> tuple[Tensor, ...]:
    """Return the input's gradient and, if the adapter is trained, the adapter's."""
    if call.adapter is None or not call.adapter.flat.requires_grad:
        return (input_gradient.cpu(),)
    flat = call.adapter.flat
    adapter_gradient = torch.zeros_like(flat) if flat.grad is None else flat.grad
    return input_gradient.cpu(), adapter_gradient.cpu()
