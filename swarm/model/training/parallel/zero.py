"""ZeRO-2 and ZeRO-3: weights are gathered from the ranks' shards for use, and gradients are reduced into them.

The model's parameters are views of buffers whose memory comes and goes, so graphs that saved them stay valid.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swarm.model.parallel.mesh import Axis, Mesh, Wait
from swarm.model.training.parallel.shards import Shard

_ALONE_VALUES = 1 << 22  # For a tensor of this size, copying it into a bucket costs more than a collective of its own.


class Sharded(NamedTuple):
    """A tensor of a stage that several ranks compute with."""

    stored: Tensor  # It is this rank's shard. If it is trained, its `.grad` is the accumulator.
    shard: Shard
    dtype: torch.dtype  # It is gathered in this type.
    block: int | None  # It is needed only while this block runs, or else during a whole pass.


def _has_memory(buffer: Tensor) -> bool:
    return buffer.untyped_storage().nbytes() > 0


def _allocate(buffer: Tensor) -> None:
    buffer.untyped_storage().resize_(buffer.nbytes)


def _free(buffer: Tensor) -> None:
    if _has_memory(buffer):
        buffer.untyped_storage().resize_(0)


class _Bucket:
    """Tensors that travel in one collective. One alone travels straight into its place."""

    def __init__(self, tensors: Mapping[str, Sharded], axis: Axis) -> None:
        self._axis = axis
        self._stored = [tensor.stored for tensor in tensors.values()]
        self._lengths = [len(stored) for stored in self._stored]
        first = next(iter(tensors.values()))
        self._is_trained = first.stored.requires_grad
        size = axis.size * sum(self._lengths)
        self._weights = first.stored.new_empty(size, dtype=first.dtype)
        self._gradients = first.stored.new_empty(size if self._is_trained else 0, dtype=torch.float32)
        self.parameters = {}
        for index, (name, tensor) in enumerate(tensors.items()):
            shape = tensor.shard.compute_shape
            parameter = nn.Parameter(self._view(self._weights, index, shape), self._is_trained)
            if self._is_trained:
                parameter.grad_dtype = torch.float32
                parameter.grad = self._view(self._gradients, index, shape)
            self.parameters[name] = parameter
        self._arrival: Wait | None = None
        _free(self._weights)
        _free(self._gradients)

    def _by_rank(self, buffer: Tensor) -> list[Tensor]:
        """View each tensor with a row for each rank's shard."""
        sections = buffer.split([self._axis.size * length for length in self._lengths])
        return [section.view(self._axis.size, -1) for section in sections]

    def _view(self, buffer: Tensor, index: int, shape: torch.Size) -> Tensor:
        # `.data` has a version counter of its own, so autograd does not mind that the buffer is filled again.
        return self._by_rank(buffer)[index].view(-1)[: shape.numel()].view(shape).data

    @torch.no_grad()
    def start_gather(self) -> None:
        if _has_memory(self._weights):
            return
        _allocate(self._weights)
        if len(self._stored) == 1:
            self._arrival = self._axis.start_all_gather(self._weights, self._stored[0].to(self._weights.dtype))
            return
        stacked = torch.empty_like(self._weights)
        arrival = self._axis.start_all_gather(stacked, torch.cat(self._stored).to(stacked.dtype))

        def copy_out() -> None:
            arrival()
            by_rank = stacked.view(self._axis.size, -1)
            torch.split_with_sizes_copy(by_rank, self._lengths, 1, out=self._by_rank(self._weights))

        self._arrival = copy_out

    def await_gather(self) -> None:
        if self._arrival:
            self._arrival()
            self._arrival = None

    def free_weights(self) -> None:
        self.await_gather()
        _free(self._weights)

    def open_gradients(self) -> None:
        if self._is_trained and not _has_memory(self._gradients):
            _allocate(self._gradients)
            self._gradients.zero_()

    def start_reduce(self, add: bool) -> Wait:
        """Return a call that adds this rank's shard of the gradients' sum to its accumulators, and frees them."""
        if not (add and _has_memory(self._gradients)):
            return functools.partial(_free, self._gradients)
        whole = self._gradients
        if len(self._stored) > 1:
            whole = torch.cat(self._by_rank(whole), 1).view(-1)
            _free(self._gradients)
        summed = self._axis.start_reduce_scatter(whole)

        def finish() -> None:
            accumulators: list[Any] = [stored.grad for stored in self._stored]
            torch._foreach_add_(accumulators, summed().split(self._lengths))
            _free(self._gradients)

        return finish


class ShardedWeights:
    """A stage's gathered tensors. A block's are fetched while its neighbour runs, and reduced while the next does."""

    def __init__(self, tensors: Mapping[str, Sharded], mesh: Mesh) -> None:
        self._keeps_weights = not mesh.parallel.shards_weights
        alike: dict[tuple, dict[str, Sharded]] = defaultdict(dict)
        for name, tensor in tensors.items():
            kind = tensor.shard.degree, tensor.dtype, tensor.stored.requires_grad
            is_alone = tensor.shard.compute_shape.numel() >= _ALONE_VALUES
            alike[(tensor.block, name if is_alone else kind)][name] = tensor
        self._buckets: dict[int | None, list[_Bucket]] = defaultdict(list)
        self.parameters: dict[str, nn.Parameter] = {}
        for (block, *_), members in alike.items():
            bucket = _Bucket(members, mesh.replicas(next(iter(members.values())).shard.degree))
            self._buckets[block].append(bucket)
            self.parameters |= bucket.parameters
        self._adds = False
        self._in_backward: int | None = None  # This block's backward pass is running.
        self._reducing: list[Wait] = []

    def attach(self, blocks: Mapping[int, nn.Module]) -> None:
        """Have these blocks fetch and free their tensors."""
        for index, block in blocks.items():
            block.register_forward_pre_hook(functools.partial(self._before_forward, index))
            block.register_forward_hook(functools.partial(self._after_forward, index), prepend=True)

    def forget_weights(self) -> None:
        """Call it when the shards have changed."""
        for buckets in self._buckets.values():
            for bucket in buckets:
                bucket.free_weights()

    def close(self) -> None:
        """Let go of the shards, as the model's hooks keep this object until a full collection."""
        self.forget_weights()
        self._buckets.clear()

    @contextmanager
    def running(self, has_backward: bool, add: bool) -> Iterator[None]:
        """Surround a pass. Only with `add` do its gradients reach the accumulators."""
        self._adds = add
        self._gather(None, then=None)
        if has_backward:
            self._each(None, _Bucket.open_gradients)
        yield
        if self._in_backward is not None:
            self._finish_backward(self._in_backward)
            self._in_backward = None
        self._finish_backward(None)
        self._await_reduces()
        if not self._keeps_weights:
            self.forget_weights()

    def _each(self, block: int | None, action: Callable[[_Bucket], Any]) -> Sequence[Any]:
        return [action(bucket) for bucket in self._buckets.get(block, ())]

    def _gather(self, block: int | None, then: int | None) -> None:
        self._each(block, _Bucket.start_gather)
        self._each(block, _Bucket.await_gather)
        self._each(then, _Bucket.start_gather)

    def _release(self, block: int | None) -> None:
        if not self._keeps_weights:
            self._each(block, _Bucket.free_weights)

    def _before_forward(self, index: int, *_: Any) -> None:
        self._gather(index, then=index + 1)

    def _after_forward(self, index: int, _block: nn.Module, _args: tuple, output: Any) -> None:
        self._release(index)
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(functools.partial(self._before_backward, index))

    def _before_backward(self, index: int, _gradient: Tensor) -> None:
        """Autograd runs the latest node first, so the next block has all its gradients by now."""
        if self._in_backward is not None:
            self._finish_backward(self._in_backward)
        self._in_backward = index
        self._gather(index, then=index - 1)
        self._each(index, _Bucket.open_gradients)

    def _finish_backward(self, block: int | None) -> None:
        self._release(block)
        self._await_reduces()
        self._reducing = [*self._each(block, lambda bucket: bucket.start_reduce(self._adds))]

    def _await_reduces(self) -> None:
        for finish in self._reducing:
            finish()
        self._reducing = []
