"""Where each objective's batches come from."""

from collections.abc import Callable
from typing import Protocol

from swarm.coordinator.events import Reporter
from swarm.coordinator.inbox import Inbox
from swarm.coordinator.training.generation.grpo_source import GrpoSource
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.generation.samples import WithSamples
from swarm.coordinator.training.generation.teacher_source import TeacherSource
from swarm.coordinator.training.prefetch import BatchPrefetcher
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.coordinator.training.scored_batches import ScoredBatches
from swarm.scheduling.training.lifecycle import BatchSource
from swarm.settings.objective import Distill, Grpo


class OpenBatchSource(BatchSource, Protocol):
    def close(self) -> None:
        """End its threads, and close the data."""


def open_batch_source(
    run: ResolvedRun, inbox: Inbox, reporter: Reporter, inference: Inference, version: Callable[[], int]
) -> OpenBatchSource:
    """Only the coordinator's thread may use the `reporter`, and `version`, which gives the newest weights' commit."""
    objective = run.settings.objective
    source: OpenBatchSource
    if isinstance(objective, Grpo):
        source = GrpoSource(run, objective, inference, version, inbox, reporter)
    elif isinstance(objective, Distill) and inference.teacher:
        source = TeacherSource(run, inference.teacher, objective.top_k, inbox.wake, reporter)
    elif run.loss.needs_reference or objective.name == "kto":
        source = ScoredBatches(run, inbox.wake, reporter)
    else:
        source = BatchPrefetcher(run, inbox.wake, on_batch=reporter.data)
    if inference.sample_prompts:
        return WithSamples(source, source.close, run, inference, version, inbox.wake, reporter)
    return source
