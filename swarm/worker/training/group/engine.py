"""The engine of a worker that leads a device group."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from swarm.model.meta_model import Part
from swarm.model.parallel.plan import ParallelPlan
from swarm.model.training.parallel.token_layout import own_token_count
from swarm.model.training.stage import StageOptions
from swarm.wire import swarm_pb2 as pb
from swarm.worker.device import Device
from swarm.worker.role import WorkerServices
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.engine import TrainingEngine
from swarm.worker.training.group.group_params import GroupParams
from swarm.worker.training.group.group_stage import GroupStage
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.flat_state import StatePlacement
from swarm.worker.training.state.parameter_store import ParameterStore


class GroupParameterStore(ParameterStore):
    def __init__(self, context: TrainingContext, device: torch.device, services: WorkerServices) -> None:
        super().__init__(context, device, services)
        assert services.group
        self._group = services.group
        self._plan = ParallelPlan(context.meta_model, services.group.parallel)

    def _new_group(self, parts: Sequence[Part], placement: StatePlacement) -> FlatParams:
        return GroupParams(self._group, self._plan, parts, self._context.settings, placement)

    def allocate(
        self, partition: pb.Partition, groups: Sequence[int], constants: Mapping[str, Any] | None = None
    ) -> None:
        """The leader has no whole frozen weights to carry over, so they are read again."""
        super().allocate(partition, groups)


class GroupEngine(TrainingEngine):
    store_type = GroupParameterStore

    def __init__(self, context: TrainingContext, device: Device, profile: pb.Profile, services: WorkerServices) -> None:
        super().__init__(context, device, profile, services)
        assert services.group
        self._group = services.group

    def _new_stage(self, span: tuple[int, int], held: list[Any], options: StageOptions) -> Any:
        return GroupStage(self._group, self._context.config, span, held, options)

    def _tokens_on_device(self, route: pb.Forward) -> int:
        """A rank's share includes its padding."""
        rows = route.tokens.rows
        shape = torch.Size([rows, super()._tokens_on_device(route) // rows])
        return own_token_count(self._group.parallel, shape, route.tokens.lengths)

    def retain(self, partition: pb.Partition, stages: Sequence[int], groups: Sequence[int]) -> None:
        super().retain(partition, stages, groups)
        self._group.discard_unused()
