"""Batches that need the model before their step: the reference's log-probabilities, and KTO's KL term."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from swarm.coordinator.events import Reporter
from swarm.coordinator.training.microbatching import ScoringPass, microbatch_size, prepare_batch
from swarm.coordinator.training.prefetch import BatchPrefetcher
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.coordinator.training.reference import BaseModelReference, Reference, StoredReference, summed
from swarm.data.batches import Batch
from swarm.data.example import Example
from swarm.data.preferences import mismatched
from swarm.errors import SwarmError
from swarm.model.labels import KL, REFERENCE
from swarm.scheduling.decisions import StepSpec
from swarm.scheduling.training.planning.layout import Layout
from swarm.wire import swarm_pb2 as pb


class _Pending(NamedTuple):
    """The scoring pass that was supplied last, and what takes each sequence's summed log-probability."""

    scoring: ScoringPass
    work: StepSpec
    take: Callable[[list[float]], None]


class ScoredBatches:
    """A `BatchSource` that supplies scoring passes until a batch has all that its loss needs."""

    def __init__(self, run: ResolvedRun, wake: Callable[[], None], reporter: Reporter) -> None:
        self._run = run
        self._prefetcher = BatchPrefetcher(run, wake, reporter.data, splits=False)
        # A LoRA that also trains whole modules or tokens cannot be switched off.
        has_base = run.settings.lora and not run.settings.has_new_tokens
        self._reference: Reference = (
            BaseModelReference(run) if has_base else StoredReference(run, wake, reporter.notice)
        )
        self._needs_kl = run.settings.objective.name == "kto"
        self._size = 0
        self._pending: _Pending | None = None
        # The weights' step, the batch's step or None for the held-out data, and that batch's KL term.
        self._kl: tuple[int, int | None, float] | None = None
        self._error: SwarmError | None = None

    def use(self, layout: Layout) -> None:
        self._size = microbatch_size(self._run, layout)
        self._prefetcher.use(layout)

    def after(self, progress: pb.Progress) -> StepSpec | None:
        batch = self._prefetcher.batch_after(progress)
        return self._work(batch, progress, progress.step + 1) if batch else None

    def held_out(self, progress: pb.Progress) -> StepSpec | None:
        assert self._run.held_out
        return self._work(self._run.held_out, progress, None)

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        assert self._pending and self._pending.work is work
        try:
            self._pending.take(summed(self._pending.scoring.log_probs(log_probs)))
        except SwarmError as error:
            self._error = error
        self._pending = None

    def close(self) -> None:
        self._reference.close()
        self._prefetcher.close()

    def _needed(self, batch: Batch) -> list[Example]:
        """Return the batch's own sequences, and then any for its KL term."""
        if not self._needs_kl:
            return batch.sequences
        return batch.sequences + mismatched(batch.examples, self._run.settings.data.seq_len or 0)

    def _later(self, step: int, cursor: str) -> Iterator[list[Example]]:
        if self._run.held_out:
            yield self._needed(self._run.held_out)
        for batch in self._prefetcher.read_ahead(step, cursor):
            yield self._needed(batch)

    def _work(self, batch: Batch, progress: pb.Progress, step: int | None) -> StepSpec | None:
        if self._error:
            raise self._error
        needed = self._needed(batch)
        references = self._reference.look_up(needed)
        if references is None:
            return self._score_by_reference(needed, progress)
        count = len(batch.sequences)
        if self._needs_kl:
            if self._kl is None or self._kl[:2] != (progress.step, step):
                return self._estimate_kl(needed[count:], references[count:], progress.step, step)
            batch = replace(batch, per_step={KL: self._kl[2]}, scalars={KL: self._kl[2]})
        own = iter(references)
        examples = [example.with_per_sequence(lambda _: {REFERENCE: next(own)}) for example in batch.examples]
        return prepare_batch(self._run, replace(batch, examples=examples), step, self._size)

    def _score_by_reference(self, needed: list[Example], progress: pb.Progress) -> StepSpec | None:
        reference = self._reference
        sequences = reference.to_score(needed, lambda: self._later(progress.step, progress.cursor))
        if sequences is None:
            return None
        scoring = ScoringPass(self._run, sequences, self._size, without_adapter=reference.is_base_model)
        work = replace(scoring.work, needs_starting_model=not reference.is_base_model)
        self._pending = _Pending(scoring, work, lambda sums: reference.add(sequences, sums))
        return work

    def _estimate_kl(self, sequences: list[Example], references: list[float], done: int, step: int | None) -> StepSpec:
        def take(sums: list[float]) -> None:
            log_ratios = [own - reference for own, reference in zip(sums, references, strict=True)]
            self._kl = done, step, max(0.0, statistics.fmean(log_ratios))

        scoring = ScoringPass(self._run, sequences, self._size)
        self._pending = _Pending(scoring, scoring.work, take)
        return scoring.work
