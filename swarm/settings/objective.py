"""The run file's `objective`, which has a section for each name. docs/objectives.md describes them."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, SecretStr, SerializeAsAny, field_validator, model_validator

from swarm.settings.generation import Rewards, Sampling
from swarm.settings.section import Count, Positive, Section

IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
MAX_SERVED_TOP_K = 20  # The serving engine gives this many of the likeliest tokens.


def _scaling_as_word(value: Any) -> Any:
    return ("group" if value else "none") if isinstance(value, bool) else value


class Objective(Section):
    """What a run minimises. Its class variables are what the planner and the data's readers need to know of it."""

    name: str = "sft"
    loss: str | None = None  # A user's loss takes the place of the objective's own.
    options: dict[str, JsonValue] = Field(default={})  # These are its arguments.

    row_kind: ClassVar[str] = "supervised"  # This chooses the rows' reader.
    sequences_per_example: ClassVar[int] = 1  # `batch_size` and `microbatch_size` count examples.
    disables_dropout: ClassVar[bool] = False
    loss_keys: ClassVar[tuple[str, ...]] = ()  # Only the objective's own loss reads these.

    @field_validator("loss", mode="before")
    @classmethod
    def _is_an_import_path(cls, value: Any) -> Any:
        if isinstance(value, type):
            value = f"{value.__module__}:{value.__qualname__}"
        if value in ("sigmoid", "ipo"):
            raise ValueError(f"it names a loss of your own; for this one, give name: dpo and loss_type: {value}")
        if value is not None and not (isinstance(value, str) and IMPORT_PATH.fullmatch(value)):
            raise ValueError(f"it must name a class at the top of a module, as in package.module:Name, not {value!r}")
        if value and value.startswith("__main__:"):
            raise ValueError("workers cannot import a script or a notebook, so move the class into a module of its own")
        return value

    @model_validator(mode="after")
    def _keys_suit_the_loss(self) -> Self:
        if self.options and not self.loss:
            raise ValueError("options are the arguments of a loss of your own, so they need loss")
        for key in self.loss_keys if self.loss else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for the built-in loss; yours gets its arguments from options")
        return self

    @property
    def is_cross_entropy(self) -> bool:
        """Whether it is plain supervised training, which every release knows."""
        return self.name == "sft" and not self.loss

    @property
    def adds_tensors_at_run_time(self) -> bool:
        """Whether the loss gets tensors that come neither from the rows nor from the reference."""
        return False

    @property
    def served_model(self) -> tuple[str, str] | None:
        """The key that names another swarm's model for it to consult, if any, and that swarm's invite or its file."""
        return None


class Dpo(Objective):
    """Direct preference optimisation, on pairs of a chosen and a rejected answer."""

    name: str = "dpo"
    beta: Positive = 0.1
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"

    row_kind = "pairs"
    sequences_per_example = 2
    disables_dropout = True  # The reference has none, so it would be noise in every log-ratio.
    loss_keys = "beta", "loss_type"


class Kto(Objective):
    """Kahneman-Tversky optimisation, on single answers that are labelled good or bad."""

    name: str = "kto"
    beta: Positive = 0.1
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0

    row_kind = "verdicts"
    disables_dropout = True
    loss_keys = "beta", "desirable_weight", "undesirable_weight"


class Distill(Objective):
    """Distillation from a teacher's likeliest tokens."""

    name: str = "distill"
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    cross_entropy_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    teacher: SecretStr | None = None  # Without one, the rows have its log-probabilities.
    top_k: Annotated[Count, Field(le=MAX_SERVED_TOP_K)] = MAX_SERVED_TOP_K

    loss_keys = "temperature", "cross_entropy_weight"

    @model_validator(mode="after")
    def _top_k_is_served(self) -> Self:
        if self.top_k != MAX_SERVED_TOP_K and not self.teacher:
            raise ValueError("top_k is for a served teacher; stored log-probabilities are used as they are")
        return self

    @property
    def served_model(self) -> tuple[str, str] | None:
        return ("objective.teacher", self.teacher.get_secret_value()) if self.teacher else None

    @property
    def adds_tensors_at_run_time(self) -> bool:
        return bool(self.teacher)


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

    @property
    def adds_tensors_at_run_time(self) -> bool:
        return True


OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Objective,
    "dpo": Dpo,
    "kto": Kto,
    "distill": Distill,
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
    section = OBJECTIVES[name]
    for key in value.keys() - section.model_fields.keys():
        if owners := [other for other, each in OBJECTIVES.items() if key in each.model_fields]:
            raise ValueError(f"{key} is a key of {' and '.join(owners)}, but its name is {name}")
    return section.model_validate(value)


AnyObjective = Annotated[SerializeAsAny[Objective], BeforeValidator(_section_by_name)]
