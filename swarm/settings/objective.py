"""The run file's `objective`, which has a section for each name. docs/objectives.md describes them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, SerializeAsAny, model_validator

from swarm.settings.generation import Rewards, Sampling
from swarm.settings.section import Count, Positive, Section


def _scaling_as_word(value: Any) -> Any:
    return ("group" if value else "none") if isinstance(value, bool) else value


class Objective(Section):
    """What a run minimises. Its class variables are what the planner and the data's readers need to know of it."""

    name: str = "sft"

    sequences_per_example: ClassVar[int] = 1  # `batch_size` and `microbatch_size` count examples.
    disables_dropout: ClassVar[bool] = False

    @property
    def is_cross_entropy(self) -> bool:
        """Whether it is plain supervised training, which every release knows."""
        return self.name == "sft"

    @property
    def served_model(self) -> tuple[str, str] | None:
        """The key that names another swarm's model for it to consult, if any, and that swarm's invite or its file."""
        return None


class Grpo(Objective, Sampling):
    """Group relative policy optimization, with TRL's names. `batch_size` counts completions."""

    name: str = "grpo"
    rewards: Rewards
    reward_weights: list[float] | None = None
    reward_timeout: Annotated[Positive, Field(le=1e6)] = 600.0
    num_generations: Annotated[int, Field(ge=2, le=1024)] = 8
    num_generations_eval: Annotated[Count, Field(le=1024)] = 1
    temperature: Annotated[Positive, Field(le=100)] = 1.0
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling_as_word)] = "group"
    mask_truncated_completions: bool = False
    beta: Annotated[float, Field(ge=0)] = 0.0
    reference: SecretStr | None = None

    disables_dropout: ClassVar[bool] = True  # The completions were sampled without it.

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"it has {len(self.reward_weights)} reward_weights for {len(self.rewards)} rewards")
        if self.reference and not self.beta:
            raise ValueError("reference is for the KL term, so it needs a beta above 0")
        if self.reference and self.temperature != 1:
            raise ValueError("a served reference gives its log-probabilities at temperature 1, so that must be 1")
        return self

    @property
    def served_model(self) -> tuple[str, str] | None:
        return ("objective.reference", self.reference.get_secret_value()) if self.reference else None


OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Objective,
    "grpo": Grpo,
}


def _section_by_name(value: Any) -> Any:
    if isinstance(value, Objective):
        return value
    if value is None or isinstance(value, str):
        value = {"name": value or "sft"}
    if not isinstance(value, dict):
        raise ValueError("it takes a name, or keys and values such as {name: dpo, beta: 0.1}")
    name = value.get("name", "sft")
    if not isinstance(name, str) or name not in OBJECTIVES:
        raise ValueError(f"its name must be one of {', '.join(OBJECTIVES)}, not {name!r}")
    return OBJECTIVES[name].model_validate(value)


AnyObjective = Annotated[SerializeAsAny[Objective], BeforeValidator(_section_by_name)]
