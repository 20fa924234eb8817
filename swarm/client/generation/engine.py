"""The one loop behind all of the API's requests.

The life of a token, in order. Paths are under `swarm/`, and those with no folder are beside this file.

In the front end, which is a client of the swarm:
 1. web/api/front_end.py has the HTTP request checked and tokenized, and calls `GenerationEngine.submit`.
 2. router.py gives each completion a route, and opens a KV cache on every hop of it.
 3. round_builder.py batches the new tokens of a route's sequences into a *round*, and embeds them.
 4. route.py sends the round to the first hop, in one message.
On each worker of the route:
 5. worker/serving/rounds.py queues it, and worker/serving/round_batch.py brings the KV caches into line with it.
 6. model/serving/model_runner.py runs the blocks, whose attention reads and extends the pages.
 7. worker/serving/rounds.py pushes the outputs to the next hop. The last hop runs the LM head and samples.
Back in the front end:
 8. results.py appends the tokens, after volunteer_checks.py and head.py if the last hop did not sample.
 9. The next round leaves (step 3), with any draft tokens from speculative.py.
10. Only then completion.py turns the tokens into text, and web/api/ formats and sends it.

The SDK does not use this loop: see client/hf/remote_decoder.py.
"""

import functools
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from swarm.client.client import Client
from swarm.client.connection import Answer
from swarm.client.generation.completion import Completion
from swarm.client.generation.head import Head
from swarm.client.generation.jobs import Jobs
from swarm.client.generation.owners import Owners
from swarm.client.generation.pooling import Pooler
from swarm.client.generation.preparation import Preparation
from swarm.client.generation.requests import (
    Deliver,
    Embedding,
    EngineStats,
    Finished,
    GenerationRequest,
    ModelEnds,
    Output,
    PromptLogprobs,
    RequestHandle,
    TokenOutput,
)
from swarm.client.generation.results import Results
from swarm.client.generation.round_builder import RoundBuilder, adapt_to_time
from swarm.client.generation.route import BadOutput, Route
from swarm.client.generation.route_monitor import CHECK_SECONDS, RouteMonitor
from swarm.client.generation.router import Router
from swarm.client.generation.sequence import Generation, Sequence
from swarm.errors import SwarmError
from swarm.logs import log_exception
from swarm.wire import serving_pb2 as sv

_MAX_EVENTS = 512  # The loop takes at most this many events before it sends rounds again.
_CLOSE_SECONDS = 5.0


class GenerationEngine:
    """Any thread may call its methods. Its own thread owns the requests, and never waits for anything but events."""

    def __init__(
        self, client: Client, ends: ModelEnds, deliver: Deliver, head: str = "auto", draft_model: Any = None
    ) -> None:
        """`head` is here, workers or auto: see docs/api.md."""
        client.uses_links = True
        self.client = client
        self.ends = ends
        self.stats = EngineStats()
        self._deliver = deliver
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Workers' answers, and calls to make.
        self._jobs = Jobs(self._events.put)
        self._owners = Owners()
        self._router = Router(client, self._events, head != "here", self.stats, self._owners, self._end)
        self._monitor = RouteMonitor(client, self._router, self.stats)
        self._preparation = Preparation(client, ends, draft_model, self._jobs, self._end)
        own_head = Head(client, ends.embed_head, head)
        self._results = Results(client, self._router, self._monitor, own_head, self._jobs, self.stats, self._end)
        self._generations: set[Generation] = set()
        self._outputs: list[tuple[Any, Output]] = []
        self._numbers = itertools.count(1)  # For sequences and for rounds.
        self._check_at = 0.0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: GenerationRequest, tag: Any) -> RequestHandle:
        """Start a request, whose outputs are delivered with this tag."""
        generation = Generation(request, tag, request.ends or self.ends)
        self._events.put(functools.partial(self._start, generation))
        return _Handle(self._events.put, generation, self._end, self._set_paused)

    def close(self) -> None:
        self._is_closed = True
        self._events.put(lambda: None)
        self._thread.join(_CLOSE_SECONDS)

    # The loop.

    def _run(self) -> None:
        with torch.inference_mode():
            while not self._is_closed:
                try:
                    self._take_events()
                    self._advance()
                except Exception as error:  # It is not known whose fault this is.
                    failure = SwarmError(log_exception(error, "generating"))
                    for generation in list(self._generations):
                        self._end(generation, failure)
                self._report()
        for generation in list(self._generations):
            self._end(generation, SwarmError("the API has stopped"))
        for route in list(self._router.routes.values()):
            self._router.close_route(route)
        self._report()
        self._jobs.close()

    def _take_events(self) -> None:
        with suppress(queue.Empty):
            event = self._events.get(timeout=self._seconds_to_wait())
            for _ in range(_MAX_EVENTS):
                self._handle(event)
                event = self._events.get_nowait()
            self._handle(event)

    def _seconds_to_wait(self) -> float | None:
        if not self._generations:
            return None
        now = time.monotonic()
        held = (route.held_until for route in self._router.routes.values() if route.held_until > now)
        return max(0.0, min(self._check_at, self._router.retry_at, min(held, default=math.inf)) - now)

    def _advance(self) -> None:
        now = time.monotonic()
        if now >= self._check_at:
            self._check_at = now + CHECK_SECONDS
            self._monitor.check(now)
        if now >= self._router.retry_at:
            self._router.admit(now)
        self._preparation.prepare(self._results.take_advanced(), len(self._generations))
        for route in self._router.routes.values():
            self._send_rounds(route, now)
        self._describe_tokens()

    def _report(self) -> None:
        self.stats.waiting = len({sequence.generation for sequence in self._router.waiting})
        self.stats.running = len(self._generations) - self.stats.waiting
        if self._outputs:
            outputs = self._outputs
            self._outputs = []
            with suppress(RuntimeError):  # The receiver's event loop has stopped.
                self._deliver(outputs)

    # Rounds.

    def _send_rounds(self, route: Route, now: float) -> None:
        """Keep enough rounds in flight for the hops to work at once."""
        if route.opening or route.held_until > now:
            return
        while (route.decoding or route.prefilling) and route.has_room:
            sent, hidden = RoundBuilder(self.client, route, self._owners).build()
            is_sampled_there = route.samples and sent.embed_head is self.ends.embed_head
            route.send(next(self._numbers), sent, hidden, is_sampled_there)

    def _handle(self, event: Answer | Callable[[], None]) -> None:
        if not isinstance(event, Answer):
            event()
        elif event.id in self._router.route_hops:
            self._on_route_answer(*self._router.route_hops[event.id], event)
        else:
            self._router.on_session_answer(event)

    def _on_route_answer(self, route: Route, index: int, answer: Answer) -> None:
        message = answer.message
        if isinstance(message, sv.Round):
            try:
                sent = route.receive(index, answer)
            except BadOutput as problem:
                self._router.on_route_failure(route, index, answer, str(problem))
                return
            if sent and sent.result:
                # A volunteer may report any time, even NaN.
                seconds = max(0.0, min(time.monotonic() - sent.sent_at, sent.result.seconds))
                adapt_to_time(route, sent, seconds, len(self._generations) > 1)
                self._results.take(route, sent)
        elif isinstance(message, sv.Output):
            route.opening.discard(index)
        elif not isinstance(message, sv.FindRound):
            self._router.on_route_failure(route, index, answer)
        elif message.number in route.in_flight:
            route.in_flight[message.number].found[index] = message

    # Requests.

    def _start(self, generation: Generation) -> None:
        request = generation.request
        self._generations.add(generation)
        self._owners.start(request.owner, request.count)
        self.stats.prompt_tokens += len(request.prompt)
        if request.pooling:
            generation.pooler = Pooler(request.pooling, len(request.prompt))
        needs_workers = request.max_tokens or request.pooling or (request.scores_prompt and len(request.prompt) > 1)
        if needs_workers:
            self._add_sequences(generation, range(1))
        else:
            self._on_prefilled(generation)

    def _add_sequences(self, generation: Generation, numbers: range) -> None:
        try:
            for number in numbers:
                completion = Completion(generation.request, number, generation.ends.tokenizer)
                generation.sequences.append(Sequence(next(self._numbers), generation, completion))
                self._router.add(generation.sequences[-1])
                self._preparation.start(generation.sequences[-1])
        except Exception as error:
            self._end(generation, error)

    def _on_prefilled(self, generation: Generation) -> None:
        """The prompt has been through every block, and its pages are there for the further completions."""
        request = generation.request
        self.stats.cached_prompt_tokens += generation.cached_tokens
        if request.scores_prompt:
            self._outputs.append((generation.tag, PromptLogprobs(generation.scores)))
        if request.max_tokens:
            self._add_sequences(generation, range(1, request.count))
            return
        if generation.pooler:
            self._outputs.append((generation.tag, Embedding(generation.pooler.result())))
        else:
            for number in range(request.count):
                self._outputs.append((generation.tag, TokenOutput(number, "", None, finish_reason="length")))
        self._end(generation, Finished(generation.cached_tokens))

    def _describe_tokens(self) -> None:
        """Turn the new tokens into text. A stop string is found only now, so a token after it may be discarded."""
        prefilled, tokens = self._results.take_outputs()
        for generation in prefilled:
            if not generation.is_over:
                self._on_prefilled(generation)
        for sequence, sampled in tokens:
            generation = sequence.generation
            completion = sequence.completion
            if generation.is_over or completion.is_described:
                continue
            try:
                self._outputs.append((generation.tag, completion.describe(sampled)))
            except Exception as error:
                self._end(generation, error)
                continue
            if completion.is_described:
                self._router.release(sequence)
                generation.sequences.remove(sequence)
                if not generation.sequences:
                    self._end(generation, Finished(generation.cached_tokens))

    def _set_paused(self, generation: Generation, is_paused: bool) -> None:
        generation.is_paused = is_paused
        for sequence in generation.sequences:
            if sequence.route:
                sequence.route.offer(sequence)

    def _end(self, generation: Generation, last_output: Output | None = None) -> None:
        """End a request with `Finished` or an exception, or with nothing if it was cancelled."""
        if generation.is_over:
            return
        generation.is_over = True
        self._generations.remove(generation)
        self._owners.end(generation.request.owner, generation.request.count)
        if last_output is not None:
            self._outputs.append((generation.tag, last_output))
        while generation.sequences:
            self._router.release(generation.sequences.pop())


class _Handle:
    """Passes a caller's wishes to the engine's thread."""

    def __init__(
        self,
        post: Callable[[Callable[[], None]], None],
        generation: Generation,
        end: Callable[[Generation], None],
        set_paused: Callable[[Generation, bool], None],
    ) -> None:
        self._post = post
        self._generation = generation
        self._end = end
        self._set_paused = set_paused

    def cancel(self) -> None:
        if not self._generation.is_over:
            self._post(functools.partial(self._end, self._generation))

    def pause(self) -> None:
        self._post(functools.partial(self._set_paused, self._generation, True))

    def resume(self) -> None:
        self._post(functools.partial(self._set_paused, self._generation, False))
