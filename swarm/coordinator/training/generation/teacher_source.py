"""Distillation's batches when a swarm serves the teacher, which scores each while the steps before it train."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from swarm.coordinator.events import Reporter
from swarm.coordinator.training.generation.background import Background
from swarm.coordinator.training.generation.teacher import CheckedTeacher
from swarm.coordinator.training.microbatching import microbatch_size, prepare_batch
from swarm.coordinator.training.prefetch import BatchPrefetcher
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.batches import Batch
from swarm.model.labels import TEACHER_IDS, TEACHER_LOG_PROBS
from swarm.scheduling.decisions import StepSpec
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.waiting import Awaited
from swarm.wire import swarm_pb2 as pb

_QUIET_SECONDS = 30.0


class TeacherSource:
    """A `BatchSource`. Nothing is stored, as the teacher gives a batch the same scores whenever it is asked."""

    def __init__(
        self, run: ResolvedRun, teacher: CheckedTeacher, top_k: int, wake: Callable[[], None], reporter: Reporter
    ) -> None:
        self._run = run
        self._teacher = teacher
        self._top_k = top_k
        self._closed = threading.Event()
        extend = functools.partial(self._with_scores, cancelled=self._closed)
        self._prefetcher = BatchPrefetcher(run, wake, reporter.data, splits=False, extend=extend)
        self._background = Background("asking the teacher", wake)
        self._size = 0

    def _with_scores(self, batch: Batch, cancelled: threading.Event) -> Batch:
        examples = []
        for example, scores in zip(
            batch.examples, self._teacher.score(batch.examples, self._top_k, cancelled), strict=True
        ):
            named = {TEACHER_IDS: scores.top_ids, TEACHER_LOG_PROBS: scores.top_logprobs}
            examples.append(example._replace(per_target={**example.per_target, **named}))
        return replace(batch, examples=examples)

    def use(self, layout: Layout) -> None:
        self._prefetcher.use(layout)
        self._size = microbatch_size(self._run, layout)

    def after(self, progress: pb.Progress) -> StepSpec | Awaited:
        step = progress.step + 1
        batch = self._prefetcher.batch_after(progress)
        if batch is None:
            return Awaited(f"the teacher to score the data of step {step}", _QUIET_SECONDS)
        return prepare_batch(self._run, batch, step, self._size)

    def held_out(self, progress: pb.Progress) -> StepSpec | Awaited:
        assert self._run.held_out
        batch = self._background.result("held out", functools.partial(self._with_scores, self._run.held_out))
        if batch is None:
            return Awaited("the teacher to score the held-out data", _QUIET_SECONDS, has_deadline=False)
        return prepare_batch(self._run, batch, None, self._size)

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        """It supplies no scoring passes."""

    def close(self) -> None:
        self._closed.set()
        self._background.close()
        self._prefetcher.close()
