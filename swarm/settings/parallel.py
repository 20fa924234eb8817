"""How a worker with several devices divides its work among them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from swarm.settings.section import Section

MAX_DEVICES = 128
DEGREES = "tensor", "context", "expert", "fsdp"  # Neighbouring ranks differ in the first of these.
Degree = Annotated[int, Field(gt=0, le=MAX_DEVICES)]


class Parallel(Section):
    """The degrees of one kind of worker, which has their product of devices."""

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
