"""Sample generations at each evaluation, whatever the objective."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from swarm.coordinator.events import Reporter
from swarm.coordinator.training.generation.background import Background
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.errors import SwarmError, describe
from swarm.scheduling.decisions import NO_EVALUATION, SYNC, Evaluated, StepSpec
from swarm.scheduling.training.lifecycle import BatchSource
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.waiting import Awaited
from swarm.settings import Sampling
from swarm.wire import swarm_pb2 as pb


class WithSamples:
    """Another `BatchSource`, before each evaluation of which the model completes `eval.prompts`."""

    def __init__(
        self,
        source: BatchSource,
        close_source: Callable[[], None],
        run: ResolvedRun,
        inference: Inference,
        version: Callable[[], int],
        wake: Callable[[], None],
        reporter: Reporter,
    ) -> None:
        evaluation = run.settings.eval
        assert evaluation
        self._source = source
        self._close_source = close_source
        self._run = run
        self._inference = inference
        self._version = version
        self._reporter = reporter
        self._sampling = Sampling(
            max_completion_length=evaluation.max_completion_length, temperature=evaluation.temperature
        )
        self._background = Background("generating samples", wake)
        self._sampled_step: int | None = None

    def use(self, layout: Layout) -> None:
        self._source.use(layout)

    def after(self, progress: pb.Progress) -> StepSpec | Awaited | None:
        self._sampled_step = None
        self._background.cancel()  # A rollback may have come between.
        return self._source.after(progress)

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        self._source.scored(work, log_probs)

    def held_out(self, progress: pb.Progress) -> StepSpec | Evaluated | Awaited | None:
        """Training does not depend on the samples, so it goes on without them if they fail."""
        if progress.has_diverged:
            return SYNC
        if self._sampled_step != progress.step:
            version = self._version()
            try:
                samples = self._background.result(version, functools.partial(self._generate, version))
            except SwarmError as error:
                self._reporter.notice(f"there are no samples after step {progress.step}: {describe(error)}")
            else:
                if samples is None:
                    return Awaited("the samples of eval.prompts", self._run.settings.timeouts.hang, has_deadline=False)
                self._reporter.emit("samples", step=progress.step, samples=samples)
            self._sampled_step = progress.step
        return self._source.held_out(progress) if self._run.held_out else NO_EVALUATION

    def _generate(self, version: int, cancelled: threading.Event) -> list[dict[str, Any]]:
        inference = self._inference
        prompts = inference.sample_prompts
        completions = inference.complete(version, prompts, 1, self._sampling, "samples", cancelled)
        return [
            {"prompt": prompt.prompt_row.prompt, "completion": inference.text_of(own), "is_truncated": own.is_truncated}
            for prompt, (own,) in zip(prompts, completions, strict=True)
            if prompt.prompt_row
        ]

    def close(self) -> None:
        self._background.close()
        self._close_source()
