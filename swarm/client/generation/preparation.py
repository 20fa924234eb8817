"""What a sequence needs before its next step, beside its newest token: draft tokens, and a grammar's masks."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from swarm.client.client import Client
from swarm.client.generation.jobs import Jobs, Kind
from swarm.client.generation.requests import ModelEnds
from swarm.client.generation.sequence import Generation, Sequence
from swarm.client.generation.speculative import DraftModelProposer, Speculator
from swarm.model.common import rope_threshold
from swarm.model.recurrent import is_recurrent

_HOLD_SECONDS = 0.002  # A round waits this long for masks, rather than leave without their sequences.
_DRAFT_WAIT_SECONDS = 0.05


class Preparation:
    """A job has a sequence's draft, masks and constraint to itself while the sequence `is_preparing`."""

    def __init__(
        self,
        client: Client,
        ends: ModelEnds,
        draft_model: Any,
        jobs: Jobs,
        fail: Callable[[Generation, Exception], None],
    ) -> None:
        self._vocabulary = ends.embed_head.vocabulary
        self._draft_model = draft_model
        self._jobs = jobs
        self._fail = fail
        self._drafting: dict[Sequence, float] = {}  # When each job for a draft began, the oldest first.
        self._threshold = rope_threshold(client.config)
        # Each rejected draft token would cost a replay of the whole sequence.
        self._can_speculate = not is_recurrent(client.config)

    def start(self, sequence: Sequence) -> None:
        """Prepare a new sequence for its first token."""
        generation = sequence.generation
        request = generation.request
        if request.speculate and request.count == 1 and self._can_speculate:
            # A draft model knows only the base's tokens.
            has_model = self._draft_model and generation.ends.embed_head.vocabulary == self._vocabulary
            proposer = DraftModelProposer(self._draft_model, self._vocabulary) if has_model else None
            sequence.speculator = Speculator(request.speculate, proposer)
        if request.make_constraint and request.max_tokens:
            self._start_job("grammar", [sequence], 0)

    def prepare(self, sequences: list[Sequence], requests: int) -> None:
        """Queue sequences that have new tokens for their next round, at once or after a job."""
        constrained = []
        for sequence in sequences:
            route = sequence.route
            speculator = sequence.speculator
            if sequence.generation.is_over:
                continue
            is_slow = speculator is not None and speculator.is_slow(sequence.ids, requests)
            if is_slow and self._may_draft():
                self._start_job("draft", [sequence], requests)
            elif sequence.constraint and (is_slow or sequence.has_slow_masks):
                self._start_job("grammar", [sequence], 0 if is_slow else requests)
            elif sequence.constraint:
                constrained.append(sequence)
                if route:
                    route.held_until = time.monotonic() + _HOLD_SECONDS
            else:
                sequence.is_preparing = False
                if speculator and not is_slow:
                    self._propose(sequence, requests)
                if route:
                    route.offer(sequence)
        if constrained:
            self._start_job("grammar", constrained, requests)

    def _may_draft(self) -> bool:
        """A sequence goes without a draft rather than wait behind another's long one."""
        now = time.monotonic()
        return now - next(iter(self._drafting.values()), now) < _DRAFT_WAIT_SECONDS

    def _start_job(self, kind: Kind, sequences: list[Sequence], requests: int) -> None:
        """`requests` is the engine's number of them, or 0 to propose no draft."""
        for sequence in sequences:
            sequence.is_preparing = True
            if kind == "draft":
                self._drafting[sequence] = time.monotonic()
        self._jobs.run(
            kind,
            lambda: [self._compute(sequence, requests) for sequence in sequences],
            functools.partial(self._on_prepared, sequences),
        )

    def _on_prepared(self, sequences: list[Sequence], done: Future[list[Exception | None]]) -> None:
        for sequence, error in zip(sequences, done.result(), strict=True):
            sequence.is_preparing = False
            self._drafting.pop(sequence, None)
            if error and not sequence.completion.is_described:
                self._fail(sequence.generation, error)
            elif sequence.route:
                sequence.route.held_until = 0.0
                sequence.route.offer(sequence)

    def _compute(self, sequence: Sequence, requests: int) -> Exception | None:
        make_constraint = sequence.generation.request.make_constraint
        try:
            if sequence.speculator and requests:
                self._propose(sequence, requests)
            if make_constraint:
                sequence.constraint = sequence.constraint or make_constraint()
                start = time.thread_time()
                sequence.masks = sequence.constraint.masks(sequence.ids[sequence.constrained :], sequence.draft)
                sequence.has_slow_masks = time.thread_time() - start > _HOLD_SECONDS
                sequence.constrained = len(sequence.ids)
                sequence.draft = sequence.draft[: len(sequence.masks) - 1]
        except Exception as error:
            return error
        return None

    def _propose(self, sequence: Sequence, requests: int) -> None:
        assert sequence.speculator
        room = sequence.completion.remaining - 1
        if self._threshold and len(sequence.ids) <= self._threshold:
            # One step gets one set of rotary frequencies, so it must not cross LongRoPE's threshold.
            room = min(room, self._threshold - len(sequence.ids))
        sequence.draft = sequence.speculator.propose(sequence.completion, room, requests)
