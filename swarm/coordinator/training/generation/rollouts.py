"""Making a step's rollouts: generate, rate, and store them, unless the output has them already."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from types import SimpleNamespace
from typing import Any

from swarm.coordinator.training.generation.advantages import total_reward
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.completions import Completion
from swarm.data.example import Example
from swarm.errors import SwarmError, describe
from swarm.settings import Grpo
from swarm.storage.deadline import within
from swarm.storage.output import digest
from swarm.storage.rollouts import Group, Rollout, Rollouts, RolloutStore

_STORE_PAUSE_SECONDS = 2.0


def _recipe(run: ResolvedRun) -> str:
    """A resume that changes any of these takes other steps, for which earlier rollouts would be off-policy."""
    settings = run.settings.model_dump(mode="json", include={"objective", "optimizer"})
    del settings["objective"]["reward_timeout"]
    schedule_steps = None if run.settings.optimizer.schedule == "constant" else run.steps
    rewind = run.output.checkpoints.rewind
    return digest([run.record.id, run.inference_digest, settings, schedule_steps, rewind and rewind.generation])


def _reward_arguments(prompts: Sequence[Example], texts: Sequence[str], completions: Sequence[Completion]) -> Any:
    """Return TRL's arguments for completions, each beside its prompt. A chat's completion is a list of one turn."""
    rows = [prompt.prompt_row for prompt in prompts if prompt.prompt_row]
    names = dict.fromkeys(name for row in rows for name in row.columns)
    return {name: [row.columns.get(name) for row in rows] for name in names} | {
        "prompts": [row.prompt for row in rows],
        "completions": [
            text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, texts, strict=True)
        ],
        "completion_ids": [completion.ids for completion in completions],
    }


class RolloutMaker:
    """One thread calls it. Any may read `doing`."""

    def __init__(self, run: ResolvedRun, objective: Grpo, inference: Inference, notify: Callable[[str], None]) -> None:
        self._run = run
        self._objective = objective
        self._inference = inference
        self._notify = notify
        self._store = RolloutStore(run.output)
        self._recipe = _recipe(run)
        self.doing = ""  # It is set while the rollouts wait for something other than workers or rewards.

    def for_step(self, step: int, prompts: Sequence[Example], version: int, cancelled: threading.Event) -> Rollouts:
        """`version` is the commit of the step before. No step is trained on rollouts that are not stored."""
        if stored := self._patiently(lambda: self._stored(step, prompts), cancelled):
            return stored
        count = self._objective.num_generations
        completions = self._inference.complete(version, prompts, count, self._objective, step, cancelled)
        rollouts = self._rate(step, step - 1, prompts, completions, f"in step {step}")
        self._patiently(lambda: self._store.write(rollouts), cancelled)
        return rollouts

    def held_out(self, step: int, prompts: Sequence[Example], version: int, cancelled: threading.Event) -> Rollouts:
        """Every evaluation makes the same random draws, so that only the weights differ between two."""
        count = self._objective.num_generations_eval
        completions = self._inference.complete(version, prompts, count, self._objective, "held out", cancelled)
        return self._rate(step, step, prompts, completions, f"in the evaluation after step {step}")

    def _stored(self, step: int, prompts: Sequence[Example]) -> Rollouts | None:
        try:
            stored = self._store.read(step)
            if stored is None or stored.recipe != self._recipe:
                return None
            if [group.prompt_ids for group in stored.groups] != [prompt.ids.tolist() for prompt in prompts]:
                return None
            if stored.step == step and all(map(self._is_possible, stored.groups)):
                return stored
        except ValueError:
            pass
        self._notify(f"the stored rollouts of step {step} are damaged, so it gets new ones")
        return None

    def _is_possible(self, group: Group) -> bool:
        objective = self._objective
        assert self._inference.rewards
        return len(group.completions) == objective.num_generations and all(
            len(rollout.ids) <= objective.max_completion_length
            and max(rollout.ids) < self._run.meta_model.config.vocab_size
            and rollout.rewards.keys() == self._inference.rewards.weights.keys()
            for rollout in group.completions
        )

    def _patiently(self, use_store: Callable[[], Any], cancelled: threading.Event) -> Any:
        """Outlast an outage of the output's store."""
        deadline = time.monotonic() + self._run.settings.timeouts.wait
        try:
            while True:
                try:
                    return within(self._run.settings.timeouts.hang, use_store)
                except SwarmError:
                    raise
                except Exception as error:
                    self.doing = f"the output's rollouts cannot be read or written: {describe(error)}"
                if time.monotonic() > deadline:
                    raise SwarmError(self.doing)
                if cancelled.wait(_STORE_PAUSE_SECONDS):
                    raise CancelledError
        finally:
            self.doing = ""

    def _rate(
        self, step: int, done: int, prompts: Sequence[Example], groups: Sequence[Sequence[Completion]], occasion: str
    ) -> Rollouts:
        """`done` is the number of steps that the weights have had."""
        functions = self._inference.rewards
        assert functions
        repeated = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
        completions = [completion for group in groups for completion in group]
        texts = [self._inference.text_of(completion) for completion in completions]
        arguments = _reward_arguments(repeated, texts, completions)
        arguments["trainer_state"] = SimpleNamespace(global_step=done, max_steps=self._run.steps)
        graded = functions.grade(arguments, [prompt.where for prompt in repeated], occasion)

        def rollout(number: int) -> Rollout:
            rewards = {name: own[number] for name, own in graded.rewards.items()}
            ids, is_truncated = completions[number]
            total = total_reward(rewards, functions.weights)
            return Rollout(text=texts[number], ids=ids, is_truncated=is_truncated, rewards=rewards, reward=total)

        count = len(groups[0])
        decode = self._run.tokens.tokenizer.decode
        rated = [
            Group(
                prompt=decode(prompt.ids.tolist()),
                prompt_ids=prompt.ids.tolist(),
                completions=[rollout(number) for number in range(index * count, (index + 1) * count)],
            )
            for index, prompt in enumerate(prompts)
        ]
        return Rollouts(step=step, recipe=self._recipe, groups=rated, metrics=graded.metrics)
