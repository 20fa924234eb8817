"""The LM head over one microbatch's targets, a chunk at a time, so that all their logits never exist together."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from swarm.model.losses.base import Loss
from swarm.model.training.vocabulary import Quantities, Vocabulary

# The head sees as many tokens at a time as keep the logits below this many elements.
MAX_LOGITS = {"cpu": 1 << 23}
MAX_DEVICE_LOGITS = 1 << 26

# It takes the outputs, their gradients and the head's input, and returns the gradient of that input.
Backward = Callable[[list[Tensor], list[Tensor] | None, Tensor], Tensor]


def head_chunk_tokens(vocabulary: int, device: torch.device) -> float:
    """Return how many tokens the head sees at a time."""
    return MAX_LOGITS.get(device.type, MAX_DEVICE_LOGITS) / vocabulary


class WholeHead(Protocol):
    """What a loss over all of a microbatch's targets needs of the head."""

    def all_quantities(self, loss: Loss) -> Quantities: ...

    def backward_all(self, gradients: Mapping[str, Tensor], loss: Loss) -> None: ...


class HeadPass:
    """Turns the targets' hidden states into their quantities, and the quantities' gradients into the states'.

    Either go through `chunks`, with a `backward` after each, or call `all_quantities` and then `backward_all`.
    """

    def __init__(
        self,
        states: Tensor,
        targets: Tensor,
        candidates: Tensor | None,
        chunk_tokens: float,
        vocabulary: Vocabulary,
        logits_of: Callable[[Tensor], Tensor],
        backward: Backward,
    ) -> None:
        self._targets = targets
        self._candidates = candidates
        self._vocabulary = vocabulary
        self._logits_of = logits_of
        self._backward = backward
        count = max(1, math.ceil(len(targets) / chunk_tokens))
        self._states = [chunk.requires_grad_(torch.is_grad_enabled()) for chunk in states.detach().tensor_split(count)]
        bounds = itertools.accumulate(map(len, self._states), initial=0)
        self.chunks = [slice(start, end) for start, end in itertools.pairwise(bounds)]
        self._graphs: dict[int, Quantities] = {}
        self._gradients: dict[int, Tensor] = {}

    def cross_entropy(self, chunk: int) -> Tensor:
        return self._vocabulary.cross_entropy(self._logits_of(self._states[chunk]), self._targets[self.chunks[chunk]])

    def quantities(self, chunk: int, loss: Loss) -> Quantities:
        rows = self.chunks[chunk]
        candidates = None if self._candidates is None else self._candidates[rows]
        return self._vocabulary.quantities(self._logits_of(self._states[chunk]), self._targets[rows], candidates, loss)

    def backward(self, chunk: int, outputs: list[Tensor], gradients: list[Tensor] | None = None) -> None:
        """Run a chunk's backward pass from what was computed of it."""
        self._gradients[chunk] = self._backward(outputs, gradients, self._states[chunk])

    def all_quantities(self, loss: Loss) -> Quantities:
        """Return the quantities of all targets, without a graph. The last chunk's is kept for `backward_all`."""
        last = len(self.chunks) - 1
        with torch.no_grad():
            each = [self.quantities(chunk, loss) for chunk in range(last)]
        self._graphs[last] = self.quantities(last, loss)
        each.append(self._graphs[last])
        return {name: torch.cat([found[name].detach() for found in each]) for name in each[0]}

    def backward_all(self, gradients: Mapping[str, Tensor], loss: Loss) -> None:
        """Run the backward pass from the gradients of `all_quantities`. Chunks without a graph are computed again."""
        for chunk in reversed(range(len(self.chunks))):
            found = self._graphs.pop(chunk, None) or self.quantities(chunk, loss)
            own = [gradient[self.chunks[chunk]] for gradient in gradients.values()]
            self.backward(chunk, [found[name] for name in gradients], own)

    def states_gradient(self) -> Tensor:
        return torch.cat([self._gradients[chunk] for chunk in range(len(self.chunks))])
