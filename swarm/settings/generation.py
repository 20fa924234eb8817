"""What the parts of a run file that generate text have in common."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from swarm.settings.section import Count, Section

Temperature = Annotated[float, Field(ge=0, le=100)]


class Sampling(Section):
    """How completions are drawn. The names are TRL's."""

    max_completion_length: Count = 256
    temperature: Temperature = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, le=1 << 30)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0


class Reward(str):
    """The path of a reward function, or the name of one that was given as an object. Only the text ever travels."""

    function: Callable[..., Any] | None = None

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Reward, (str(self),)


def _as_reward(value: Any) -> Reward:
    if isinstance(value, str) and value:
        return value if isinstance(value, Reward) else Reward(value)
    if not callable(value):
        raise ValueError("a reward is a function, or its path as package.module:function or file.py:function")
    named = getattr(value, "func", value)  # A partial function has no name of its own.
    reward = Reward(getattr(named, "__name__", type(named).__name__))
    reward.function = value
    return reward


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


Rewards = Annotated[
    list[Annotated[Reward, PlainValidator(_as_reward), PlainSerializer(str, str)]],
    BeforeValidator(_listed),
    Field(min_length=1, max_length=64),
]
