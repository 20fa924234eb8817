"""A parameter group that is updated inside the backward pass, as in LOMO, and so has no gradient for all its blocks.

The blocks take turns in one block's gradient buffer. The step's pass keeps only each gradient's norm. At the commit,
the stage runs that pass again from its own input and output gradient, and updates each block as the pass leaves it.
So no weight changes before the commit, and clipping and fp16's overflows work as they always do.

The embedding and the head keep their gradients from the first pass, as those add up over chunks and over both ends.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from swarm.errors import SwarmError
from swarm.model.meta_model import EMBEDDING, HEAD, TIED, Part
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.training.state.buffers import Buffer, ShardedBuffer
from swarm.worker.training.state.flat_params import FlatParams, squared_norms
from swarm.worker.training.state.flat_state import StatePlacement


def is_block(part: Part) -> bool:
    return part.name not in (EMBEDDING, HEAD, TIED)


class InBackwardParams(FlatParams):
    """A stage's own parameter group. It takes one microbatch a step, and has no other replica."""

    def __init__(
        self, parts: Sequence[Part], settings: TrainSettings, placement: StatePlacement, on_block: Callable[[], None]
    ) -> None:
        """`on_block` is called after each block's update."""
        self._on_block = on_block
        self._end_parts = [part for part in parts if not is_block(part)]
        self._norms: list[Tensor] = []
        self._repeat: Callable[[], object] | None = None  # It runs the step's pass again.
        self._accumulating: list[Tensor] = []  # These parameters must get no gradient from that.
        # These three are set only during a pass that computes weight gradients.
        self._scratch: Tensor | None = None
        self._use_gradient: Callable[[slice], None] | None = None
        self._open: Part | None = None
        super().__init__(parts, settings, placement)

    def _new_gradients(self) -> Buffer:
        self._segments = ShardedBuffer(self.placement.device, torch.float32)
        self._segments.keep([self.slice_of_part(part) for part in self._end_parts])
        for name, shape in self._shapes.items():
            self.parameters[name] = nn.Parameter(self._compute_weights.read(self.slice_of(name)).view(shape).data)
            self.parameters[name].grad_dtype = torch.float32
        for part in self._end_parts:
            self._attach_gradients(part)
        blocks = [self.slice_of_part(part) for part in self.parts.values() if is_block(part)]
        self._scratch_size = max(where.stop - where.start for where in blocks)
        self.extra_bytes = self._segments.nbytes + 4 * self._scratch_size
        return self._segments

    def _attach_gradients(self, part: Part) -> None:
        for name, shape in part.shapes.items():
            self.parameters[name].grad = self._segments.read(self.slice_of(name)).view(shape).data

    def use_buffer(self) -> Buffer:
        raise SwarmError("with optimizer.in_backward there is no gradient to send to another replica")

    # Following a backward pass from block to block.

    def watch(self, blocks: Mapping[str, nn.Module]) -> None:
        """Have a stage's blocks, given by the names of their parts, tell when a backward pass enters them."""
        enter = weakref.WeakMethod(self._enter)  # A released stage lives on in cycles, and must not keep the weights.

        def on_gradient(part: str, _gradient: Tensor) -> None:
            if method := enter():
                method(part)

        def on_output(part: str, _block: nn.Module, _args: tuple, output: Any) -> None:
            hidden = output if isinstance(output, Tensor) else output[0]
            if hidden.requires_grad:
                hidden.register_hook(functools.partial(on_gradient, part))

        for part, block in blocks.items():
            block.register_forward_hook(functools.partial(on_output, part), prepend=True)

    def _enter(self, name: str) -> None:
        """Autograd finishes the later block first, so its gradient is whole and its weights may change."""
        if self._scratch is None:
            return
        self._close()
        self._open = self.parts[name]
        where = self.slice_of_part(self._open)
        self._segments.segments[where.start] = self._scratch[: where.stop - where.start].zero_()
        self._attach_gradients(self._open)

    def _close(self) -> None:
        if self._open is None:
            return
        where = self.slice_of_part(self._open)
        try:
            if self._use_gradient:
                self._use_gradient(where)
        finally:
            del self._segments.segments[where.start]
            for name in self._open.shapes:
                self.parameters[name].grad = None
            self._open = None

    @contextmanager
    def _block_by_block(self, use_gradient: Callable[[slice], None]) -> Iterator[None]:
        """In the backward pass inside, call `use_gradient` with each block's place, once its gradient is whole."""
        self._scratch = torch.empty(self._scratch_size, device=self.placement.device)
        self._use_gradient = use_gradient
        try:
            yield
            self._close()
        finally:
            self._use_gradient = None
            self._close()
            self._scratch = None
        for part in filter(is_block, self.parts.values()):
            for name in part.shapes:
                if self.parameters[name].grad is not None:
                    raise SwarmError(f"optimizer.in_backward cannot train {name}, which is used outside its block")

    # The first pass.

    @contextmanager
    def measuring(self, repeat: Callable[[], object], groups: Sequence[FlatParams]) -> Iterator[None]:
        """Keep the norms of the step's pass, which runs inside. `repeat` runs it again on the stage of `groups`."""
        if self._repeat is not None:
            raise SwarmError("with optimizer.in_backward a step is one microbatch, and this step has several")
        with self._block_by_block(lambda where: self._norms.append(squared_norms(self._segments.read(where)))):
            yield
        self._repeat = repeat
        self._accumulating = [each for group in groups for each in group.parameters.values() if each.grad is not None]

    def gradient_norms(self) -> Tensor:
        ends = map(squared_norms, self._segments.segments.values())
        return torch.cat([torch.zeros(1, device=self.placement.device), *self._norms, *ends])

    def empty_accumulator(self, where: slice) -> None:
        self._norms = []
        self._repeat = None
        self._accumulating = []
        for segment in self._segments.segments.values():
            segment.zero_()

    # The second pass.

    def update(self, where: slice, update: pb.Update, settings: TrainSettings) -> None:
        """Update the whole group. The tied tensors of another group must not have been updated yet."""
        assert where == self.whole and self._repeat
        update_slice = functools.partial(super().update, update=update, settings=settings)

        def update_block(block: slice) -> None:
            with torch.no_grad():
                update_slice(block)
            self._on_block()

        with self._block_by_block(update_block), _frozen(self._accumulating), torch.enable_grad():
            self._repeat()
        for part in self._end_parts:
            update_slice(self.slice_of_part(part))

    def _has_room_for_snapshot(self, size: int) -> bool:
        """On a CPU, a snapshot in memory would take what the gradients have saved."""
        return self.placement.device.type != "cpu" and super()._has_room_for_snapshot(size)


@contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
