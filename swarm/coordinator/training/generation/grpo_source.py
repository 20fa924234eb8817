"""GRPO's batches. A step, in order:

1. prefetch.py reads its prompts ahead of time.
2. Once the step before is committed, rollouts.py has the workers complete them (swarm/client/offline/policy.py), has
   rewards.py rate the completions, and stores both.
3. advantages.py turns them into examples. With a KL term, the reference model scores those.
4. The step runs as any other, with swarm/model/losses/grpo.py.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from swarm.coordinator.events import Reporter
from swarm.coordinator.inbox import Inbox
from swarm.coordinator.training.generation.advantages import figures_of, training_examples
from swarm.coordinator.training.generation.background import Background
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.generation.rollouts import RolloutMaker
from swarm.coordinator.training.microbatching import ScoringPass, microbatch_size, prepare_batch
from swarm.coordinator.training.prefetch import BatchPrefetcher
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.batches import Batch
from swarm.model.labels import REFERENCE
from swarm.scheduling.decisions import Evaluated, StepSpec
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.waiting import Awaited
from swarm.settings import Grpo
from swarm.wire import swarm_pb2 as pb

_ROUNDING = 0.05  # One model's log-probabilities may differ this much on average between two precisions.


def _with_reference(batch: Batch, log_probs: Sequence[Any]) -> Batch:
    pairs = zip(batch.examples, log_probs, strict=True)
    return replace(batch, examples=[example._replace(per_target={REFERENCE: own}) for example, own in pairs])


class GrpoSource:
    """The lifecycle's `BatchSource` for GRPO."""

    def __init__(
        self,
        run: ResolvedRun,
        objective: Grpo,
        inference: Inference,
        version: Callable[[], int],
        inbox: Inbox,
        reporter: Reporter,
    ) -> None:
        """`version` gives the commit of the newest weights."""
        self._run = run
        self._objective = objective
        self._teacher = inference.teacher
        self._version = version
        self._prompts = BatchPrefetcher(run, inbox.wake, reporter.data, splits=False)
        self._maker = RolloutMaker(run, objective, inference, lambda text: inbox.post(reporter.notice, text))
        self._background = Background("making rollouts", inbox.wake)
        self._reporter = reporter
        self._has_compared = False
        self._size = 0
        self._newest: tuple[int, Batch] | None = None  # A step that is asked for again gets the same batch.
        self._scoring: ScoringPass | None = None

    def use(self, layout: Layout) -> None:
        self._prompts.use(layout)
        self._size = microbatch_size(self._run, layout)

    def after(self, progress: pb.Progress) -> StepSpec | Awaited | None:
        step = progress.step + 1
        if self._newest is None or self._newest[0] != step:
            prompts = self._prompts.batch_after(progress)
            if prompts is None:
                return None
            version = self._version()
            made = self._background.result((step, version), functools.partial(self._make, step, prompts, version))
            if made is None:
                return self._awaited(f"the rollouts of step {step}")
            self._newest = step, made
        batch = self._newest[1]
        if self._teacher and step == 1 and not self._has_compared:
            self._scoring = ScoringPass(self._run, batch.examples, self._size)
            return self._scoring.work
        if self._objective.beta and REFERENCE not in batch.examples[0].per_target:
            self._scoring = ScoringPass(self._run, batch.examples, self._size, without_adapter=True)
            return self._scoring.work
        return prepare_batch(self._run, batch, step, self._size)

    def _make(self, step: int, prompts: Batch, version: int, cancelled: threading.Event) -> Batch:
        rollouts = self._maker.for_step(step, prompts.examples, version, cancelled)
        examples = training_examples(rollouts, prompts.examples, self._objective)
        batch = Batch(examples, prompts.cursor, scalars=figures_of(rollouts))
        if self._teacher is None:
            return batch
        return _with_reference(batch, [scores.logprobs for scores in self._teacher.score(examples, 0, cancelled)])

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        assert self._newest and self._scoring and work is self._scoring.work
        step, batch = self._newest
        if self._teacher:
            self._compare_with_reference(batch, self._scoring.log_probs(log_probs))
        else:
            self._newest = step, _with_reference(batch, self._scoring.log_probs(log_probs))

    def _compare_with_reference(self, batch: Batch, log_probs: Sequence[np.ndarray]) -> None:
        """Before the first step the workers have the starting model, which a served reference should be."""
        self._has_compared = True
        served = np.concatenate([example.per_target[REFERENCE] for example in batch.examples])
        difference = np.abs(np.concatenate(log_probs) - served).mean()
        if difference > _ROUNDING:
            self._reporter.notice(
                "warning: objective.reference is not the starting model, or is quantized: their log-probabilities "
                f"differ by {difference:.2g} a token"
            )

    def held_out(self, progress: pb.Progress) -> Evaluated | Awaited:
        """The loss is minus the mean reward, so that here too the lower is the better."""
        assert self._run.held_out
        version = self._version()
        make = functools.partial(self._maker.held_out, progress.step, self._run.held_out.examples, version)
        rollouts = self._background.result(("held out", version), make)
        if rollouts is None:
            return self._awaited("the rollouts of the held-out prompts")
        figures = figures_of(rollouts)
        return Evaluated(progress.step, 0.0 - figures["reward"], scalars=figures, is_cross_entropy=False)

    def _awaited(self, what: str) -> Awaited:
        """Rollouts may take any time. Each thing that they wait for has a deadline of its own."""
        if trouble := self._maker.doing:
            return Awaited(f"{what}: {trouble}", has_deadline=False)
        return Awaited(what, quiet_seconds=self._run.settings.timeouts.hang, has_deadline=False)

    def close(self) -> None:
        self._background.close()
        self._prompts.close()
