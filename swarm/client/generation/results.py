"""What a round that has come back means for its sequences: progress, a loss, or outputs that become tokens."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from swarm.client.client import Client
from swarm.client.connection import Answer
from swarm.client.generation.head import Head
from swarm.client.generation.jobs import Jobs
from swarm.client.generation.requests import EngineStats, SampledToken
from swarm.client.generation.route import Hop, Route, SentRound
from swarm.client.generation.route_monitor import RouteMonitor
from swarm.client.generation.router import Router
from swarm.client.generation.sequence import Generation, Sequence
from swarm.client.generation.volunteer_checks import due_check, log_states
from swarm.client.retry import NOT_FINITE
from swarm.model.ops import sampling_batch
from swarm.model.ops.sampling_batch import Samples
from swarm.wire import rounds
from swarm.wire import serving_pb2 as sv

_LOST = sv.Refusal(cause=sv.Refusal.UNKNOWN, text="it was preempted by other work")


class _Rows(NamedTuple):
    """The outputs that one entry got: `size` rows from `first` on, for the positions up to `end`."""

    sequence: Sequence
    epoch: int
    first: int
    size: int
    end: int


class _Sampled:
    """A round's samples as lists, which are quicker to index."""

    def __init__(self, samples: Samples) -> None:
        self.tokens: list[int] = samples.tokens.tolist()
        self._rest = [array.tolist() for array in samples[1:] if array is not None]

    def get(self, row: int, alternatives: int | None) -> SampledToken:
        if alternatives is None:
            return SampledToken(self.tokens[row])
        logprobs, top_ids, top_logprobs = self._rest
        return SampledToken(
            self.tokens[row], logprobs[row], top_ids[row][:alternatives], top_logprobs[row][:alternatives]
        )


class Results:
    """Only the engine's thread uses it."""

    def __init__(
        self,
        client: Client,
        router: Router,
        monitor: RouteMonitor,
        head: Head,
        jobs: Jobs,
        stats: EngineStats,
        fail: Callable[[Generation, Exception], None],
    ) -> None:
        self._client = client
        self._router = router
        self._monitor = monitor
        self._head = head
        self._jobs = jobs
        self._stats = stats
        self._fail = fail
        self._advanced: list[Sequence] = []
        self._prefilled: list[Generation] = []
        self._tokens: list[tuple[Sequence, SampledToken]] = []

    def take_advanced(self) -> list[Sequence]:
        """Return the sequences that have new tokens, and go on."""
        advanced = self._advanced
        self._advanced = []
        return advanced

    def take_outputs(self) -> tuple[list[Generation], list[tuple[Sequence, SampledToken]]]:
        """Return the requests whose prompts are done, and the new tokens."""
        outputs = self._prefilled, self._tokens
        self._prefilled = []
        self._tokens = []
        return outputs

    # A round's entries.

    def take(self, route: Route, sent: SentRound) -> None:
        assert sent.result
        found = self._follow_entries(route, sent)
        if not found:
            return
        if route.samples and sent.result.HasField("samples"):
            samples = rounds.decode_samples(sent.result.samples)
            self._stats.sampled_on_workers += len(samples.tokens)
            self._accept_all(route, found, _Sampled(samples))
        else:
            job = functools.partial(self._run_head, route, sent)
            route.rounds_at_head += 1
            self._jobs.run("head", job, functools.partial(self._on_head_done, route, found))

    def _follow_entries(self, route: Route, sent: SentRound) -> list[_Rows]:
        """Note how far each sequence has come, and return where the outputs are of those that have any."""
        entries = sent.outputs[len(route.hops) - 1].entries
        found = []
        end_row = 0
        for index, (sequence, epoch, entry) in enumerate(
            zip(sent.sequences, sent.epochs, entries.tolist(), strict=True)
        ):
            _, start, asked, _, _, wanted, length, reused, cause, _ = entry
            end_row += wanted
            if sequence.epoch != epoch:
                continue
            if start != sequence.cached:  # It has overtaken the chunk before it.
                self._resend(sequence, sequence.cached)
            elif not length or (route.has_volunteers and not log_states(route, sent, index, length)):
                self._lose(sequence, route.blamed_hop(sent, index), cause)
            else:
                if not sequence.first_token_at:
                    self._count_cached(sequence, start, reused)
                outputs = length - (asked - wanted)
                if outputs > 0:
                    found.append(_Rows(sequence, epoch, end_row - wanted, outputs, start + length))
                else:
                    self._note_progress(sequence, start + length, length < asked)
        return found

    def _count_cached(self, sequence: Sequence, start: int, reused: int) -> None:
        generation = sequence.generation
        is_first_pass = sequence.may_hand_over and not sequence.completion.number
        if is_first_pass and start == generation.cached_tokens:
            generation.cached_tokens += reused

    def _note_progress(self, sequence: Sequence, cached: int, is_short: bool) -> None:
        sequence.cached = cached
        if is_short:
            sequence.reusable = 0
            self._resend(sequence, cached)
        elif sequence.decode_hops and cached == sequence.goal:
            self._router.move_pages(sequence)

    def _resend(self, sequence: Sequence, position: int) -> None:
        assert sequence.route
        sequence.rewind(position)
        sequence.route.offer(sequence)

    def _lose(self, sequence: Sequence, hop: Hop, cause: int) -> None:
        if cause == rounds.NOT_FINITE:
            self._stats.failovers += 1
            self._router.lose(sequence, hop, Answer(b"", None), NOT_FINITE)
        else:
            self._stats.preemptions += 1
            self._router.lose(sequence, hop, Answer(b"", _LOST))

    # Outputs that the last hop did not sample.

    def _run_head(self, route: Route, sent: SentRound) -> tuple[Samples | np.ndarray, bool]:
        hidden = route.wanted_hidden(sent)
        if sent.sampling is None:
            return sent.embed_head.normalize(hidden).float().cpu().numpy(), False
        return self._head.sample(sent.embed_head, hidden, sent.sampling, may_ask=route.has_volunteers)

    def _on_head_done(self, route: Route, found: list[_Rows], done: Future[tuple[Samples | np.ndarray, bool]]) -> None:
        route.rounds_at_head -= 1
        try:
            outputs, was_on_worker = done.result()
        except Exception as error:
            for rows in found:
                self._fail(rows.sequence.generation, error)
            return
        if isinstance(outputs, np.ndarray):
            self._accept_all(route, found, outputs)
            return
        if was_on_worker:
            self._stats.sampled_on_workers += len(outputs.tokens)
        else:
            self._stats.sampled_here += len(outputs.tokens)
        self._accept_all(route, found, _Sampled(outputs))

    def _accept_all(self, route: Route, found: list[_Rows], outputs: _Sampled | np.ndarray) -> None:
        for rows in found:
            sequence = rows.sequence
            if sequence.epoch != rows.epoch:
                continue
            if route.has_volunteers and (check := due_check(self._client, sequence, rows.end)):
                self._jobs.run("check", check, functools.partial(self._on_checked, route, rows, outputs))
            else:
                self._accept(route, rows, outputs)

    def _on_checked(self, route: Route, rows: _Rows, outputs: _Sampled | np.ndarray, done: Future[bool]) -> None:
        if rows.sequence.epoch != rows.epoch:
            return
        try:
            has_passed = done.result()
        except Exception as error:
            self._fail(rows.sequence.generation, error)
            return
        if has_passed:
            self._accept(route, rows, outputs)
        else:
            self._monitor.leave_unusable_workers(route)

    # Tokens.

    def _accept(self, route: Route, rows: _Rows, outputs: _Sampled | np.ndarray) -> None:
        sequence, _, first, count, end = rows
        generation = sequence.generation
        if isinstance(outputs, np.ndarray):
            assert generation.pooler
            generation.pooler.add(end - count, outputs[first : first + count])
            scored = count
        elif sampling_batch.NOT_FINITE in outputs.tokens[first : first + count]:
            self._lose(sequence, route.hops[-1], rounds.NOT_FINITE)
            return
        else:
            scored = min(count, len(sequence.ids) - 1 - (end - count))
            for row in range(first, first + scored):
                generation.scores.append(outputs.get(row, generation.request.prompt_alternatives))
            if scored < count:
                self._append_tokens(sequence, outputs, first + scored, count - scored)
        sequence.retry = None
        if scored == count:
            sequence.next_output = end
            self._resend(sequence, end)
            if end == sequence.goal:
                self._prefilled.append(generation)

    def _append_tokens(self, sequence: Sequence, sampled: _Sampled, first: int, count: int) -> None:
        """Take the next token, and a further one for each draft token that the one before it confirms."""
        completion = sequence.completion
        alternatives = sequence.generation.request.params.alternatives
        draft = sequence.draft
        accepted = 0
        while True:
            token = sampled.get(first + accepted, alternatives)
            completion.append(token.token)
            self._tokens.append((sequence, token))
            if accepted + 1 == count or not completion.remaining or draft[accepted] != token.token:
                break
            accepted += 1
        if count > 1:
            assert sequence.speculator
            sequence.speculator.record(count - 1, accepted)
            self._stats.accepted_draft_tokens += accepted
            self._stats.rejected_draft_tokens += count - 1 - accepted
        sequence.draft = []
        sequence.goal = len(sequence.ids)
        sequence.next_output = sequence.cached = sequence.sent = sequence.goal - 1
        if not sequence.first_token_at:
            sequence.first_token_at = time.monotonic()
            self._router.record_prefix(sequence)
            if not completion.number:
                self._prefilled.append(sequence.generation)
        sequence.is_preparing = True  # It is offered for no round until it is prepared, or after its last token.
        if completion.remaining:
            sequence.awaits_output = False
            self._advanced.append(sequence)
