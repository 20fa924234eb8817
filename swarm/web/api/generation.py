"""The way from the engines' outputs to the sockets.

The usual token wakes no task: the dispatcher formats it and writes it. A request's own task takes over for whatever
may have to wait or take long, which is the first and the last write, a reader that is behind, and large outputs.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from swarm.client.generation.engine import GenerationEngine
from swarm.client.generation.requests import Finished, GenerationRequest, Output, RequestHandle, TokenOutput
from swarm.web.api.formatter import Formatter
from swarm.web.api.metrics import ModelMetrics
from swarm.web.api.reply_writer import SLICE_BYTES, ReplyWriter

_SLICE_OUTPUTS = 64  # A request formats at most this many outputs before others get their turn.
_BACKLOG_OUTPUTS = 256  # A request is paused when it has this many outputs unsent, and eight more for each choice.
# A write costs a system call, however short it is. So after writing for some time, the dispatcher lets outputs
# gather for this many times as long, up to a limit. A lone stream is not delayed, and many get several tokens a write.
_GATHER_FACTOR = 20
_MAX_GATHER_SECONDS = 0.025
_MIN_TIMER_SECONDS = 0.002


class _Prompt:
    """The tag of one generation request."""

    __slots__ = ("first_choice", "generation", "index", "last_token_at")

    def __init__(self, generation: "Generation", index: int, first_choice: int) -> None:
        self.generation = generation
        self.index = index
        self.first_choice = first_choice
        self.last_token_at = 0.0


class Dispatcher:
    """Carries the engines' rounds to the event loop, and hands their outputs to the generations."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._rounds: deque[tuple[float, list[tuple[Any, Output]]]] = deque()
        self._is_scheduled = False
        self.turn = asyncio.Lock()  # The tasks that have much to format take turns, one in each pass of the loop.

    def deliver(self, outputs: list[tuple[Any, Output]]) -> None:
        """Take one round, on an engine's thread."""
        self._rounds.append((time.monotonic(), outputs))
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # The event loop has been closed.
                self._loop.call_soon_threadsafe(self._dispatch)

    def _dispatch(self) -> None:
        started = time.thread_time()
        self._is_scheduled = False  # A round that comes from here on schedules another call.
        touched: dict[Generation, None] = {}
        for _ in range(len(self._rounds)):
            made_at, outputs = self._rounds.popleft()
            for prompt, output in outputs:
                generation = prompt.generation
                generation.receive(prompt, output, made_at)
                touched[generation] = None
        for generation in touched:
            generation.flush()
        pause = min(_GATHER_FACTOR * (time.thread_time() - started), _MAX_GATHER_SECONDS)
        if len(touched) > 1 and pause > _MIN_TIMER_SECONDS and not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_later(pause, self._dispatch)


class Generation:
    """The prompts of one HTTP request, from their submission to the last output. Only the event loop uses it."""

    def __init__(
        self,
        engine: GenerationEngine,
        requests: Sequence[GenerationRequest],
        formatter: Formatter,
        writer: ReplyWriter,
        metrics: ModelMetrics,
        received_at: float,
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._formatter = formatter
        self._usage = formatter.usage
        self._writer = writer
        self._metrics = metrics
        self._received_at = received_at
        self._submitted = 0
        self._finished = 0
        self._handles: dict[int, RequestHandle] = {}
        self._backlog: deque[tuple[_Prompt | None, Output]] = deque()
        self._max_backlog = _BACKLOG_OUTPUTS
        self._unsent = ""
        self._is_paused = False
        self._is_closed = False
        self._idle: asyncio.Future[None] | None = None  # The task waits for this while the dispatcher does the work.

    async def run(self, at_a_time: int, turn: asyncio.Lock) -> None:
        """Return once every output has been formatted. Whatever else ends this also cancels the prompts."""
        self._max_backlog += 8 * at_a_time * self._requests[0].count
        try:
            for _ in range(at_a_time):
                self._submit_next()
            while self._finished < len(self._requests):
                if self._unsent:
                    text, self._unsent = self._unsent, ""
                    await self._writer.write(text)
                elif self._backlog:
                    await self._take_from_backlog(turn)
                else:
                    self._set_paused(False)
                    self._idle = asyncio.get_running_loop().create_future()
                    await self._idle
        finally:
            self._close()

    def fail(self, error: Exception) -> None:
        """End the request with this error, ahead of any output that it has not taken."""
        for handle in self._handles.values():
            handle.cancel()
        self._backlog.appendleft((None, error))
        self._wake()

    # The dispatcher's side.

    def receive(self, prompt: _Prompt, output: Output, made_at: float) -> None:
        if self._is_closed:
            return
        self._backlog.append((prompt, output))
        if type(output) is TokenOutput and output.sampled:
            metrics = self._metrics
            metrics.generated_tokens += 1
            if not prompt.last_token_at:
                metrics.observe_first_token(made_at - self._received_at, prompt.index)
            elif prompt.last_token_at != made_at:
                metrics.between_tokens.observe(made_at - prompt.last_token_at)
            prompt.last_token_at = made_at

    def flush(self) -> None:
        """Format and write the new outputs if that is quick, and otherwise leave them to the task."""
        if self._idle and len(self._backlog) <= _SLICE_OUTPUTS:
            try:
                text = self._format_tokens()
                if text and not (self._writer.has_begun and self._writer.try_write(text)):
                    self._unsent = text
            except Exception as error:
                self.fail(error)
            if not (self._backlog or self._unsent):
                return
        self._wake()
        if len(self._backlog) > self._max_backlog:
            self._set_paused(True)

    def _wake(self) -> None:
        if self._idle and not self._idle.done():
            self._idle.set_result(None)
        self._idle = None

    def _format_tokens(self) -> str:
        """Return the events for a slice of the tokens at the front of the backlog."""
        backlog = self._backlog
        text = ""
        for _ in range(min(len(backlog), _SLICE_OUTPUTS)):
            prompt, output = backlog[0]
            if type(output) is not TokenOutput or prompt is None or len(text) > SLICE_BYTES:
                break
            backlog.popleft()
            if output.sampled:
                self._usage.completion_tokens += 1
            if output.finish_reason:
                self._metrics.finished[output.finish_reason] += 1
            text += self._formatter.token(prompt.first_choice + output.completion, output)
        return text

    # The task's side.

    async def _take_from_backlog(self, turn: asyncio.Lock) -> None:
        prompt, output = self._backlog[0]
        if isinstance(output, TokenOutput):
            async with turn:
                self._unsent = self._format_tokens()
                await asyncio.sleep(0)
            return
        self._backlog.popleft()
        if isinstance(output, Exception):
            raise output
        assert prompt
        if isinstance(output, Finished):
            self._usage.cached_tokens += output.cached_tokens
            self._finished += 1
            del self._handles[prompt.index]
            self._submit_next()
        else:
            await self._formatter.prompt_output(prompt.index, output)
            await asyncio.sleep(0)

    def _submit_next(self) -> None:
        index = self._submitted
        if index < len(self._requests):
            request = self._requests[index]
            self._submitted += 1
            self._usage.prompt_tokens += len(request.prompt)
            self._handles[index] = self._engine.submit(request, _Prompt(self, index, index * request.count))
            if self._is_paused:
                self._handles[index].pause()

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused == self._is_paused:
            return
        self._is_paused = is_paused
        for handle in self._handles.values():
            if is_paused:
                handle.pause()
            else:
                handle.resume()

    def _close(self) -> None:
        self._is_closed = True
        self._idle = None
        for handle in self._handles.values():
            handle.cancel()
        unformatted = (output for _, output in self._backlog if isinstance(output, TokenOutput))
        self._usage.completion_tokens += sum(output.sampled is not None for output in unformatted)
        self._backlog.clear()
