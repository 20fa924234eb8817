"""How a worker with several devices divides its work among them."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from swarm.settings.section import Name, Section

MAX_DEVICES = 128
DEGREES = "tensor", "context", "expert", "fsdp"  # Neighbouring ranks differ in the first of these.
Degree = Annotated[int, Field(gt=0, le=MAX_DEVICES)]


class Parallel(Section):
    """The degrees of one kind of worker, which has their product of devices."""

    model_config = ConfigDict(frozen=True)

    tensor: Degree = 1
    context: Degree = 1
    expert: Degree = 1
    fsdp: Degree = 1
    zero: Literal[2, 3] | None = None

    @model_validator(mode="after")
    def _fits_a_node(self) -> Self:
        if self.devices > MAX_DEVICES:
            raise ValueError(f"the degrees multiply to {self.devices} devices, and a worker has at most {MAX_DEVICES}")
        return self

    @property
    def devices(self) -> int:
        return self.tensor * self.context * self.expert * self.fsdp

    @property
    def row_shards(self) -> int:
        """A microbatch's rows are divided among this many sets of ranks."""
        return self.fsdp * self.expert

    @property
    def sequence_shards(self) -> int:
        """Between blocks, a row's positions are divided among this many ranks."""
        return self.tensor * self.context

    @property
    def shards_weights(self) -> bool:
        """Whether a block's weights are gathered only while it runs (ZeRO-3), and not kept (ZeRO-2)."""
        return self.zero == 3 if self.zero else self.fsdp > 1

    def __str__(self) -> str:
        """Return the degrees as `--parallel` takes them."""
        named = [f"{name}={getattr(self, name)}" for name in DEGREES if getattr(self, name) > 1]
        if self.zero and named:
            named.append(f"zero={self.zero}")
        return ",".join(named) or "tensor=1"


ONE_DEVICE = Parallel()


class WorkerKind(Parallel):
    """An entry of a list under `parallel`: degrees, and which of the fleet's workers have them."""

    workers: Annotated[int, Field(gt=0, le=4096)] | None = None
    node_type: Annotated[Name, Field(pattern=r"^[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$")] | None = None

    @property
    def degrees(self) -> Parallel:
        return Parallel(**self.model_dump(include=set(Parallel.model_fields)))


def _form(value: Any) -> str | None:
    """The tags have hyphens, which keeps them out of error messages."""
    if isinstance(value, dict | Parallel):
        return "one-kind"
    if isinstance(value, list):
        return "several-kinds"
    return "the-planner" if value == "auto" else None


ParallelSetting = Annotated[
    Annotated[Parallel, Tag("one-kind")]
    | Annotated[list[WorkerKind], Field(min_length=1, max_length=64), Tag("several-kinds")]
    | Annotated[Literal["auto"], Tag("the-planner")],
    Discriminator(
        _form,
        custom_error_type="parallel",
        custom_error_message="it takes degrees such as {tensor: 2}, a list of them, or auto",
    ),
]
