"""A group of parameters in flat buffers, so that updating, reducing and transferring them are all slices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from swarm.errors import InputError
from swarm.model.skeleton import Part
from swarm.model.stage import trainable
from swarm.scheduling.ports import Piece
from swarm.settings import Optimizer
from swarm.wire import swarm_pb2 as pb

# Tensors and pieces start at multiples of this, so an update vectorises, and rounds, alike on a piece and on the whole.
_ALIGNMENT = 64
_UPDATE_CHUNK = 1 << 26


def _aligned(count: float) -> int:
    return math.ceil(count / _ALIGNMENT) * _ALIGNMENT


class Group:
    def __init__(self, parts: Sequence[Part], slots: int, device: torch.device) -> None:
        self.parts = {part.name: part for part in parts}
        self._places: dict[str, tuple[int, torch.Size]] = {}
        self.size = 0
        for name, shape in (item for part in parts for item in part.shapes.items()):
            self._places[name] = self.size, shape
            self.size += _aligned(shape.numel())
        self.state = torch.zeros(1 + slots, self.size, device=device)  # the weights, then each slot of the optimizer
        self.accumulator = torch.zeros(self.size, device=device)
        self._buffer: Tensor | None = None
        self.sum = self.accumulator  # the reduced gradient: the buffer, unless this worker is the only holder
        self.constants: dict[str, Tensor] = {}
        # `.data` has a version counter of its own: autograd must not mind a write to another part of the buffer.
        self.parameters = {
            name: trainable(self.view(name, self.state[0]).data, self.view(name, self.accumulator).data)
            for name in self._places
        }

    def view(self, name: str, flat: Tensor) -> Tensor:
        start, shape = self._places[name]
        return flat[start : start + shape.numel()].view(shape)

    def range(self, piece: Piece) -> slice:
        length = _aligned(self.size / piece.total)
        return slice(piece.number * length, (piece.number + 1) * length)

    def use_buffer(self) -> Tensor:
        if self._buffer is None:
            self._buffer = torch.empty_like(self.accumulator)
        self.sum = self._buffer
        return self.sum

    @contextmanager
    def adding_aside(self) -> Iterator[Tensor]:
        """Gradients go into the emptied reduce buffer instead of the accumulator."""
        try:
            yield self._point_gradients_at(self.use_buffer().zero_())
        finally:
            self._point_gradients_at(self.accumulator)

    def _point_gradients_at(self, flat: Tensor) -> Tensor:
        for name, parameter in self.parameters.items():
            parameter.grad = self.view(name, flat).data
        return flat

    def fill(self, row: int, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Copy tensors into a row of the state, and return the names of those that belong there."""
        filled = set()
        for name, tensor in tensors:
            if name in self._places:
                target = self.view(name, self.state[row])
                if target.shape != tensor.shape:
                    raise InputError(
                        f"{name} is stored as {list(tensor.shape)}, but the config says {list(target.shape)}"
                    )
                target.copy_(tensor)
                filled.add(name)
        return filled

    def step(self, where: slice, gradient: Tensor, update: pb.Update, settings: Optimizer) -> None:
        """Update a range in place, using up its `gradient`."""
        if not gradient.numel():
            return
        for state, chunk in zip(
            self.state[:, where].split(_UPDATE_CHUNK, 1), gradient.split(_UPDATE_CHUNK), strict=True
        ):
            weights, *slots = state
            if update.gradient_scale != 1:
                chunk.mul_(update.gradient_scale)
            options: dict[str, Any] = {"lr": update.lr, "weight_decay": settings.weight_decay, "maximize": False}
            if settings.name == "adamw":
                earlier = torch.tensor(update.progress.updates - 1.0, device=state.device)
                options |= {
                    "beta1": settings.betas[0],
                    "beta2": settings.betas[1],
                    "eps": settings.eps,
                    "amsgrad": False,
                }
                adamw([weights], [chunk], slots[:1], slots[1:], [], [earlier], fused=True, **options)
            else:
                options |= {"momentum": settings.momentum, "dampening": 0, "nesterov": False}
                sgd([weights], [chunk], slots or [None], fused=True, **options)
