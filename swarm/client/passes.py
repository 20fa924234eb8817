"""A batch through remote blocks and back, as one node of the autograd graph.

Its rows are split into microbatches, each on a thread and a chain of its own, so that spans and replicas work at once.
The client keeps every hop's input, and any worker with those blocks can take over the backward pass.
"""

import queue
import secrets
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from swarm.client.attempt import Attempt
from swarm.client.client import Client
from swarm.client.connection import TICK_SECONDS, Answer, Connection, Inbox
from swarm.client.inputs import Inputs
from swarm.client.snapshot import Packed
from swarm.errors import BadCall
from swarm.wire import serving_pb2 as sv
from swarm.wire.requests import MAX_REQUEST_BYTES, to_placing

_LEAST_TOKENS, _MOST_TOKENS = 64, 2048  # in a microbatch, unless one row has more
_PER_WORKER = 2  # microbatches in flight
_MAX_THREADS = 64
Result = TypeVar("Result")


@dataclass(frozen=True)
class Noise:
    seed: int
    in_base_model: bool  # whose masks, unlike an adapter's, depend on the kind of device


@dataclass
class _Leg:
    """A hop of a forward pass."""

    blocks: range
    hidden: Tensor
    connection: Connection
    device: str
    id: bytes
    is_kept: bool


def _forget(legs: list[_Leg]) -> None:
    for leg in legs:
        leg.connection.close_id(leg.id, leg.id, leg.is_kept)
        leg.is_kept = False


class _Microbatch:
    def __init__(self, batch: "Batch", rows: slice) -> None:
        self._client, self._inputs, self._noise, self._rows = batch.client, batch.inputs, batch.noise, rows
        self._trains_adapter, inputs = batch.trains_adapter, batch.inputs
        self._placing = to_placing(
            inputs.positions[rows], None if inputs.mask is None else inputs.mask[rows], inputs.reach
        )
        self._tokens = inputs.positions[rows].numel()
        self._trail: list[_Leg] = []
        self.adapter_gradients: list[tuple[Packed, Tensor]] = []
        weakref.finalize(self, _forget, self._trail)

    def forward(self, blocks: range, keep: bool) -> Tensor:
        mode = sv.Pass.KEEP if keep else sv.Pass.FORWARD
        return self._forward(blocks, self._inputs.hidden[self._rows], mode, self._trail, Attempt())

    def _forward(
        self, blocks: range, hidden: Tensor, mode: Any, trail: list[_Leg], attempt: Attempt, device: str = ""
    ) -> Tensor:
        while blocks:
            id = secrets.token_bytes(16)
            (connection, part), *later = self._client.route(blocks, attempt, id, self._tokens, device)
            try:
                answer = self._ask(connection, self._request(id, mode, part), [hidden], self._pack(part))
                if attempt.accepts(connection, answer, [hidden]):
                    kind = self._client.device_of(connection.peer.id)
                    trail.append(_Leg(part, hidden, connection, kind, id, answer.message.is_kept))
                    hidden, blocks = answer.tensors[0], blocks[len(part) :]
            finally:
                for stop in later:
                    stop.connection.close_id(id, id, is_held=False)
        return hidden

    def backward(self, gradient: Tensor) -> Tensor:
        self.adapter_gradients, attempt = [], Attempt()
        gradient = gradient[self._rows]
        for leg in reversed(self._trail):
            gradient = self._backward(leg, gradient, attempt)
        return gradient

    def _backward(self, leg: _Leg, gradient: Tensor, attempt: Attempt) -> Tensor:
        if leg.is_kept and self._client.may_use(leg.connection.peer.id):
            leg.is_kept = False
            leg.connection.note_use(leg.id)
            answer = self._ask(leg.connection, sv.Gradient(id=leg.id), [gradient])
            if self._accept(leg.connection, answer, leg.blocks, gradient, attempt):
                return answer.tensors[0]
        device = leg.device if self._noise and self._noise.in_base_model else ""
        while True:
            id = secrets.token_bytes(16)
            *earlier, (connection, last) = self._client.route(leg.blocks, attempt, id, self._tokens, device)
            if earlier:  # several take its place, and the later ones need inputs that nobody has seen
                for stop in (*earlier, (connection,)):
                    stop[0].close_id(id, id, is_held=False)
                trail: list[_Leg] = []
                hidden = self._forward(leg.blocks[: -len(last)], leg.hidden, sv.Pass.FORWARD, trail, attempt, device)
                for part in reversed([*trail, _Leg(last, hidden, connection, leg.device, id, False)]):
                    gradient = self._backward(part, gradient, attempt)
                return gradient
            request = self._request(id, sv.Pass.BACKWARD, last)
            answer = self._ask(connection, request, [leg.hidden, gradient], self._pack(last))
            if self._accept(connection, answer, last, gradient, attempt):
                return answer.tensors[0]

    def _accept(
        self, connection: Connection, answer: Answer, blocks: range, gradient: Tensor, attempt: Attempt
    ) -> bool:
        """A loss scaler counts on overflows in fp16 coming back to it."""
        packed = self._pack(blocks) if self._trains_adapter else None
        is_finite = gradient.dtype != torch.float16 and bool(torch.isfinite(gradient).all())
        if not attempt.accepts(connection, answer, [gradient, packed.flat] if packed else [gradient], is_finite):
            return False
        self.adapter_gradients += [(packed, answer.tensors[1])] if packed else []
        return True

    def _pack(self, blocks: range) -> Packed | None:
        return self._inputs.adapter.pack(blocks, self._rows)

    def _request(self, id: bytes, mode: Any, blocks: range) -> sv.Pass:
        span, noise = sv.Span(first=blocks.start, end=blocks.stop), self._noise
        request = sv.Pass(id=id, mode=mode, span=span, placing=self._placing, first_row=self._rows.start)
        request.trains_adapter = self._trains_adapter
        if noise:
            request.dropout_seed, request.with_base_dropout = noise.seed, noise.in_base_model
        return request

    @staticmethod
    def _ask(connection: Connection, request: Any, tensors: Sequence[Tensor], adapter: Packed | None = None) -> Answer:
        if sum(tensor.nbytes for tensor in tensors) + (adapter.flat.nbytes if adapter else 0) > MAX_REQUEST_BYTES:
            raise BadCall(f"one row and its adapter are above a request's limit of {MAX_REQUEST_BYTES >> 30} GiB")
        inbox: Inbox = queue.SimpleQueue()
        connection.expect(request.id, inbox)
        connection.send(request, *tensors, adapter=adapter)
        answer = None
        try:
            while answer is None:
                try:
                    answer = inbox.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    connection.check()
            return answer
        finally:
            connection.close_id(request.id, request.id, is_held=answer is None)


class Batch:
    def __init__(
        self, client: Client, blocks: range, inputs: Inputs, noise: Noise | None, trains_adapter: bool
    ) -> None:
        self.client, self.inputs, self.noise, self.trains_adapter = client, inputs, noise, trains_adapter
        self._blocks, (rows, tokens) = blocks, inputs.positions.shape
        self._threads = min(_MAX_THREADS, _PER_WORKER * max(1, len(client.workers)))
        size = -(-rows // self._threads) if len(client.workers) > 1 else rows
        if noise and noise.in_base_model:  # the split seeds these masks, so it must not depend on who is there
            size = -(-rows // 4)
        size = max(1, min(max(size, _LEAST_TOKENS // tokens), _MOST_TOKENS // tokens))
        self._parts = [_Microbatch(self, slice(first, first + size)) for first in range(0, rows, size)]

    def _each(self, action: Callable[[_Microbatch], Result]) -> list[Result]:
        if len(self._parts) == 1:
            return [action(self._parts[0])]
        pool = ThreadPoolExecutor(self._threads, "microbatch")
        try:
            return list(pool.map(action, self._parts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def forward(self, keep: bool) -> Tensor:
        return torch.cat(self._each(lambda part: part.forward(self._blocks, keep)))

    def backward(self, gradient: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """The gradients of the input and of the adapter's tensors, summed in a fixed order."""
        result, values = torch.cat(self._each(lambda part: part.backward(gradient))), self.inputs.adapter.values
        totals: list[Any] = [None] * len(values)
        for packed, flat in (item for part in self._parts for item in part.adapter_gradients):
            pieces = flat.split([values[index][rows].numel() for index, rows in packed.places])
            for (index, rows), piece in zip(packed.places, pieces, strict=True):
                totals[index] = torch.zeros_like(values[index]) if totals[index] is None else totals[index]
                totals[index][rows] += piece.view(-1, *values[index].shape[1:])
        return result, totals


class RemoteBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: Batch, keep: bool, hidden: Tensor, *adapter: Tensor) -> Tensor:
        ctx.batch, ctx.kinds = batch, [(tensor.device, tensor.dtype) for tensor in (hidden, *adapter)]
        return batch.forward(keep).to(hidden)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first, rest = ctx.batch.backward(gradient.to("cpu", ctx.batch.client.dtype))
        moved = (None if g is None else g.to(*kind) for g, kind in zip((first, *rest), ctx.kinds, strict=True))
        return None, None, *moved
