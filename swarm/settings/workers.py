"""The settings of workers, which training and serving share."""

from typing import Annotated, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    field_validator,
    model_validator,
)

from swarm.settings.parallel import Parallel, ParallelSetting, WorkerKind
from swarm.settings.section import Count, Positive, Section


class Timeouts(Section):
    """How many seconds the swarm waits in each kind of failure."""

    silence: Annotated[float, Field(ge=1)] = 3.0
    grace: Positive = 30.0
    hang: Positive = 120.0
    start: Positive = 300.0
    wait: Positive = 1800.0
    orphan: Positive = 300.0


class Checks(Section):
    """Spot checks of volunteers' results."""

    rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    tolerance: Annotated[float, Field(gt=0, lt=1)] | None = None


class WorkerSettings(Section):
    """The settings of the fleet's workers that training and serving share."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    on_head: bool | Literal["auto"] = "auto"
    threads: Count | Literal["auto"] = "auto"
    memory: Annotated[ByteSize, Field(gt=0)] | None = None
    gpus_per_worker: float | Literal["auto"] = "auto"
    parallel: ParallelSetting | None = None
    checks: Checks = Checks()
    timeouts: Timeouts = Timeouts()

    @field_validator("gpus_per_worker")
    @classmethod
    def _at_most_one_gpu(cls, value: float | str) -> float | str:
        if isinstance(value, float) and not 0.01 <= value <= 1:
            raise ValueError("a worker uses from 0.01 to 1 GPU; to use more GPUs, raise workers or set parallel")
        return value

    @model_validator(mode="after")
    def _groups_take_whole_gpus(self) -> Self:
        if self.gpus_per_worker not in ("auto", 1) and (self.parallel == "auto" or self.parallel_kinds):
            raise ValueError("with parallel, each of a worker's ranks takes a whole GPU, so leave gpus_per_worker out")
        return self

    @property
    def worker_kinds(self) -> list[WorkerKind]:
        """The kinds of the fleet's workers. `auto` counts as single devices until the fleet has replaced it."""
        if isinstance(self.parallel, list):
            return self.parallel
        if isinstance(self.parallel, Parallel):
            return [WorkerKind(**self.parallel.model_dump())]
        return [WorkerKind()]

    @property
    def parallel_kinds(self) -> list[Parallel]:
        """The distinct device groups that the fleet may start."""
        return list(dict.fromkeys(kind.degrees for kind in self.worker_kinds if kind.devices > 1))
