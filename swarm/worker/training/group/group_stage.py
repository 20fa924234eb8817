"""A stage that runs on all ranks of a device group, behind the interface of `PipelineStage`."""

import itertools
import weakref
from collections import deque
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from swarm.model.losses.base import Scalar
from swarm.model.parallel.mesh import Mesh
from swarm.model.training.parallel.rank_stage import RankStage, SharedInputs
from swarm.model.training.stage import StageInputs, StageOptions
from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.training.group.group_params import GroupParams
from swarm.worker.training.group.rank_params import RankParams


def _build(mesh: Mesh, config: Any, span: tuple[int, int], options: StageOptions, *groups: RankParams) -> RankStage:
    stored = {name: tensor for group in groups for name, tensor in group.tensors.items()}
    return RankStage(mesh, config, *span, stored, options)


class GroupStage:
    """The ranks keep an output's graph for as long as the leader keeps the output. It defers no weight gradient."""

    def __init__(
        self, group: DeviceGroup, config: Any, span: tuple[int, int], held: list[GroupParams], options: StageOptions
    ) -> None:
        self._ranks = group.create(_build, config, span, options, *(params.ranks for params in held))
        self._group = group
        self._next_key = itertools.count()
        self._keys = WeakTensorKeyDictionary()
        self._abandoned: deque[int] = deque()

    def refresh_weights(self) -> None:
        self._group.discard_unused()  # Such as the snapshots of a checkpoint that has been written.
        self._ranks.run(RankStage.refresh_weights)

    def release(self) -> None:
        self._ranks.run(RankStage.release)
        self._ranks.close()

    def take_scalars(self) -> dict[str, Scalar]:
        return self._ranks.local.take_scalars()

    def forward(self, inputs: StageInputs) -> Tensor:
        if abandoned := [self._abandoned.popleft() for _ in range(len(self._abandoned))]:
            self._ranks.run(RankStage.forget, abandoned)
        key = next(self._next_key)
        shared = SharedInputs.of(inputs)
        output = self._ranks.run(RankStage.forward, shared, key, whole=inputs)
        assert output is not None
        if shared.with_gradients:
            self._keys[output] = key, weakref.finalize(output, self._abandoned.append, key)
        return output

    def backward(self, output: Tensor, gradient: Tensor, hidden: Any, add: bool, deferred: Any = None) -> Tensor | None:
        key, abandon = self._keys.pop(output)
        abandon.detach()
        return self._ranks.run(RankStage.backward, key, add, gradient=gradient)

    def loss(self, inputs: StageInputs, weight: float, add: bool, deferred: Any = None) -> tuple[Tensor, Tensor | None]:
        total, gradient = self._ranks.run(RankStage.loss, SharedInputs.of(inputs), weight, add, whole=inputs)
        assert total is not None
        return total, gradient

    def score(self, inputs: StageInputs) -> Tensor:
        return self._ranks.run(RankStage.score, SharedInputs.of(inputs), whole=inputs)
