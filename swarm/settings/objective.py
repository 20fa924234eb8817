"""The run file's `objective`, which has a section for each name. docs/objectives.md describes them."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, SerializeAsAny

from swarm.settings.section import Section


class Objective(Section):
    """What a run minimises. Its class variables are what the planner and the data's readers need to know of it."""

    name: str = "sft"

    sequences_per_example: ClassVar[int] = 1  # `batch_size` and `microbatch_size` count examples.
    disables_dropout: ClassVar[bool] = False

    @property
    def is_cross_entropy(self) -> bool:
        """Whether it is plain supervised training, which every release knows."""
        return self.name == "sft"


OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Objective,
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
