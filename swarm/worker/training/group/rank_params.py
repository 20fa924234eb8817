"""One rank's shards of a parameter group."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from swarm.model.meta_model import Part
from swarm.model.parallel.mesh import Mesh
from swarm.model.training.parallel.shards import Shard
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.training.state.buffers import Buffer, Snapshot
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.flat_state import StatePlacement

# A buffer is named by its index in `FlatParams.rows`, or by one of these.
GRADIENTS = "gradients"
REDUCED = "reduced"
ASIDE = "aside"
BufferName = int | str


def stored_parts(parts: Sequence[Part], shards: Mapping[str, Shard]) -> list[Part]:
    """Return the parts with the shapes that a rank stores."""
    return [replace(part, shapes={name: shards[name].stored_shape for name in part.shapes}) for part in parts]


class RankParams:
    """Its optimizer updates the shards where they are. Every slice here is of this rank's own flat buffers."""

    def __init__(
        self,
        mesh: Mesh,
        parts_by_rank: Sequence[Sequence[Part]],
        settings: TrainSettings,
        placement: StatePlacement,
    ) -> None:
        self._mesh = mesh
        self.flat = FlatParams(parts_by_rank[mesh.rank], settings, replace(placement, device=mesh.device))
        self._aside: Buffer | None = None
        self._restoring = ExitStack()

    def buffer(self, name: BufferName) -> Buffer:
        if isinstance(name, int):
            return self.flat.rows[name]
        if name == ASIDE:
            assert self._aside
            return self._aside
        return self.flat.gradients if name == GRADIENTS else self.flat.use_buffer()

    def read(self, name: BufferName, where: slice) -> Tensor:
        return self.buffer(name).read(where).cpu()

    def write(self, name: BufferName, where: slice, values: Tensor) -> None:
        self.buffer(name).write(where, values)

    def put_constant(self, name: str, value: Tensor, is_parameter: bool) -> None:
        value = value.to(self._mesh.device)
        self.flat.put_constant(name, nn.Parameter(value, requires_grad=False) if is_parameter else value)

    def empty_accumulator(self, where: slice) -> None:
        self.flat.empty_accumulator(where)

    def gradient_norms(self) -> Tensor:
        """Return every rank's squared norm."""
        return self._mesh.world.all_gather(self.flat.gradient_norms().double().sum())

    def update(self, where: slice, sum_name: BufferName, update: pb.Update, settings: TrainSettings) -> None:
        self.flat.sum = self.buffer(sum_name)
        self.flat.update(where, update, settings)

    def begin_aside(self, keep: bool) -> None:
        self._aside = self._restoring.enter_context(self.flat.accumulating_aside(keep))

    def end_aside(self) -> None:
        self._aside = None
        self._restoring.close()

    @property
    def tensors(self) -> dict[str, Any]:
        return self.flat.constants | self.flat.parameters


def take_snapshot(mesh: Mesh, params: RankParams, name: BufferName, ranges: Sequence[slice]) -> Snapshot:
    return params.flat.snapshot(params.buffer(name), ranges[mesh.rank])


def read_snapshot(snapshot: Snapshot) -> Tensor:
    return snapshot()
