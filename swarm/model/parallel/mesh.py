"""The ranks of a device group, arranged by their degrees, and the collectives along each axis.

The process groups are built directly and never registered, so a process may hold several ranks on threads. Every rank
of an axis must make the same calls in the same order.
"""

import datetime
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from swarm.settings.parallel import DEGREES, Parallel

# The worker ends a group that is stuck. A rank may rightly wait long, as for a neighbour's compiler.
_TIMEOUT = datetime.timedelta(days=1)
Wait = Callable[[], Any]  # On a GPU it makes only the stream wait.


class Axis:
    """Some ranks that work together. The first dimension of a tensor is the one that is divided among them."""

    def __init__(self, group: Any, rank: int, size: int) -> None:
        self._group = group
        self.rank = rank
        self.size = size

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            self._group.allreduce([tensor]).wait()
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            options: Any = dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp.MAX
            self._group.allreduce([tensor], options).wait()
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Give every rank the first one's values, in place."""
        if self.size > 1:
            self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor

    def start_all_gather(self, whole: Tensor, own: Tensor) -> Wait:
        wait: Wait = self._group._allgather_base(whole.view(-1), own.view(-1)).wait
        return wait

    def start_reduce_scatter(self, whole: Tensor) -> Callable[[], Tensor]:
        """Return a call that waits for this rank's part of the sum. `whole` is used up."""
        if whole.is_cpu:  # Gloo's reduce-scatter is an all-reduce of a copy.
            own = whole.chunk(self.size)[self.rank]
            work = self._group.allreduce([whole])
        else:
            own = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
            work = self._group._reduce_scatter_base(own, whole, dist.ReduceScatterOptions())

        def result() -> Tensor:
            work.wait()
            return own

        return result

    def reduce_scatter(self, stacked: Tensor) -> Tensor:
        """Return the sum over the ranks of their entries for this rank."""
        if stacked.is_cpu:  # This moves half the bytes that gloo's own would.
            one_each = [1] * self.size
            return self.all_to_all(stacked, one_each, one_each).sum(0)
        return self.start_reduce_scatter(stacked.contiguous())()[0]

    def all_gather(self, own: Tensor) -> Tensor:
        """Return the ranks' tensors, stacked."""
        if self.size == 1:
            return own[None]
        whole = own.new_empty(self.size, *own.shape)
        self.start_all_gather(whole, own.contiguous())()
        return whole

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its number of rows, and return the rows that they send."""
        if self.size == 1:
            return tensor
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        self._group.alltoall_base(result, tensor.contiguous(), list(received), list(sent)).wait()
        return result

    def scatter(self, stacked: Tensor | None, like: Tensor) -> Tensor:
        """Return this rank's entry of the first rank's `stacked`, which has the shape and the type of `like`."""
        only_first = [1] + [0] * (self.size - 1)
        if stacked is None:
            return self.all_to_all(like[None][:0], [0] * self.size, only_first)[0]
        return self.all_to_all(stacked, [1] * self.size, only_first)[0]

    def gather(self, own: Tensor) -> Tensor:
        """Return the ranks' tensors, stacked, on the first rank. The others get an empty stack."""
        only_first = [1] + [0] * (self.size - 1)
        return self.all_to_all(own[None], only_first, [int(self.rank == 0)] * self.size)


def coordinates(parallel: Parallel, rank: int) -> dict[str, int]:
    """Return a rank's index along each degree."""
    indexes = {}
    for name in DEGREES:
        rank, indexes[name] = divmod(rank, getattr(parallel, name))
    return indexes


def ranks_along(parallel: Parallel, rank: int, degrees: Collection[str]) -> tuple[int, ...]:
    """Return the ranks that differ from this one only along these degrees, itself included."""
    own = coordinates(parallel, rank)
    fixed = [name for name in DEGREES if name not in degrees]
    everyone = (coordinates(parallel, other) for other in range(parallel.devices))
    return tuple(other for other, indexes in enumerate(everyone) if all(indexes[name] == own[name] for name in fixed))


def all_but(degree: str | None) -> tuple[str, ...]:
    return tuple(name for name in DEGREES if name != degree)


def even_bounds(units: int, count: int, unit_size: int = 1) -> tuple[int, ...]:
    """Return where `count` ranges of whole units start and the last ends. The earlier ranges are the shorter."""
    return tuple(units * index // count * unit_size for index in range(count + 1))


def lengths_of(bounds: Sequence[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(bounds)]


class Mesh:
    """One rank's view of its device group. Building it waits for all the others."""

    def __init__(self, parallel: Parallel, rank: int, device: torch.device, store: Any) -> None:
        self.parallel = parallel
        self.rank = rank
        self.device = device
        self._store = store
        self._axes: dict[tuple[int, ...], Axis] = {}
        self.world = self._connect(DEGREES)
        self.tensor = self._connect(["tensor"])
        self.context = self._connect(["context"])
        self.expert = self._connect(["expert"])
        self._replicas = {degree: self._connect(all_but(degree)) for degree in (None, "tensor", "expert")}

    def replicas(self, degree: str | None) -> Axis:
        """Return the ranks that compute with the same slice of a tensor that is split along this degree, or none."""
        return self._replicas[degree]

    def _connect(self, degrees: Collection[str]) -> Axis:
        ranks = ranks_along(self.parallel, self.rank, degrees)
        if ranks not in self._axes:
            index = ranks.index(self.rank)
            group = self._process_group(ranks, index) if len(ranks) > 1 else None
            self._axes[ranks] = Axis(group, index, len(ranks))
            # NCCL connects at its first collective, and needs the store until then.
            if self._axes[ranks].sum(torch.ones(1, device=self.device)).item() != len(ranks):
                raise RuntimeError(f"a sum over ranks {ranks} is wrong")
        return self._axes[ranks]

    def _process_group(self, ranks: tuple[int, ...], index: int) -> Any:
        store = dist.PrefixStore(str(ranks), self._store)
        if self.device.type == "cuda":
            nccl_options = dist.ProcessGroupNCCL.Options()
            nccl_options._timeout = _TIMEOUT
            return dist.ProcessGroupNCCL(store, index, len(ranks), nccl_options)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._threads = 1
        options._timeout = _TIMEOUT
        return gloo(store, index, len(ranks), options)
