"""A GRPO run's completions and their rewards, in a file for each step under the output's `rollouts/`."""

import re

import pydantic

from swarm.storage.output import Output

_FILE = re.compile(r"step-(\d{8,})\.json")


class Rollout(pydantic.BaseModel):
    """One completion of a prompt."""

    text: str
    ids: list[pydantic.NonNegativeInt] = pydantic.Field(min_length=1)
    is_truncated: bool
    rewards: dict[str, pydantic.FiniteFloat | None]  # By the name of each function.
    reward: pydantic.FiniteFloat | None  # Their weighted sum.


class Group(pydantic.BaseModel):
    """A prompt, as the model saw it, and its completions."""

    prompt: str
    prompt_ids: list[int]
    completions: list[Rollout]


class Rollouts(pydantic.BaseModel):
    """All that a step generated."""

    step: int
    recipe: str = ""  # A digest of the settings that led to the weights, and that sampled and rated these.
    groups: list[Group]
    metrics: dict[str, pydantic.FiniteFloat] = {}  # What the reward functions logged.


def _name(step: int) -> str:
    return f"step-{step:08d}.json"


class RolloutStore:
    """One thread uses it."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._folder = output.folder / "rollouts"
        self._newest: int | None = None  # No later step has a file.

    def _steps(self) -> list[int]:
        return [int(match[1]) for name in self._folder.sizes() if (match := _FILE.fullmatch(name))]

    def _newest_step(self) -> int:
        if self._newest is None:
            self._newest = max(self._steps(), default=0)
        return self._newest

    def read(self, step: int) -> Rollouts | None:
        """Return a step's rollouts, if it has any. Raises ValueError if their file is damaged."""
        if step > self._newest_step():
            return None
        try:
            return Rollouts.model_validate_json(self._folder.read(_name(step)))
        except FileNotFoundError:
            return None

    def write(self, rollouts: Rollouts) -> None:
        """Store a step's rollouts. Those of later steps came from weights that these will not lead to, and go first."""
        self._output.check_ownership()
        if self._newest_step() > rollouts.step:
            for step in sorted(self._steps(), reverse=True):
                if step > rollouts.step:
                    self._folder.remove(_name(step))
        self._newest = rollouts.step
        self._folder.write(_name(rollouts.step), rollouts.model_dump_json().encode())
