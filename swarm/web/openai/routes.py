"""The routes under /v1."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram

from swarm.client.generation.engine import GenerationEngine
from swarm.client.generation.requests import Finished, GenerationRequest, Output, TokenOutput
from swarm.client.retry import CallTooLarge
from swarm.errors import BadCall, MissingBlocks, describe
from swarm.logs import log_exception
from swarm.web.openai.preprocess import RequestProcessor
from swarm.web.openai.protocol import ApiError, ChatCompletionRequest, CompletionRequest, SamplingRequest, parse
from swarm.web.openai.responses import ResponseBuilder
from swarm.web.server import MAX_BODY_BYTES, HttpServer, has_token
from swarm.wire.serving_codec import MEMORY_IS_TAKEN

_LATE_STATUS = "status"  # Under this key, a request holds the status of a stream that failed after it began.
_DISCONNECTED = 499
_LATENCY_BUCKETS = 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}


def _to_api_error(error: Exception, request: web.Request) -> ApiError:
    """Return the response to an exception. An unexpected exception is also logged."""
    match error:
        case ApiError():
            return error
        case web.HTTPRequestEntityTooLarge():
            return ApiError(413, f"a request has at most {MAX_BODY_BYTES >> 20} MiB")
        case web.HTTPException():
            message = f"{error.reason}; there are /v1/models, /v1/completions and /v1/chat/completions"
            return ApiError(error.status, message)
        case CallTooLarge():
            return ApiError(400, str(error), code="context_length_exceeded")
        case BadCall():
            return ApiError(400, str(error))
        case MissingBlocks() if MEMORY_IS_TAKEN in str(error):
            return ApiError(429, str(error), code="rate_limit_exceeded")
        case MissingBlocks():
            return ApiError(503, describe(error))
    return ApiError(500, log_exception(error, f"answering {request.method} {request.rel_url.raw_path}"))


def _server_sent_events(chunks: Sequence[dict[str, Any]]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


class OpenAiRoutes:
    """Serves /v1/models, /v1/completions and /v1/chat/completions."""

    def __init__(self, processor: RequestProcessor) -> None:
        self._processor = processor
        self._started_at = int(time.time())
        self._threads = ThreadPoolExecutor(1, "load-engine")
        self._running_prompts = 0  # Only the event loop changes this.
        self.engine: Future[GenerationEngine]

    def attach(self, server: HttpServer, invite: str, token: Callable[[], str]) -> None:
        """Add the routes and their metrics to a server, and start loading the engine."""
        self._token = token
        self.engine = self._threads.submit(self._processor.make_engine, invite, self._deliver)
        shared: dict[str, Any] = {"namespace": "swarm", "subsystem": "api", "registry": server.registry}
        self._request_counter = Counter("requests", "Requests by status; 499 is a disconnect.", ["status"], **shared)
        self._token_counter = Counter("tokens", "Tokens of prompts and of completions.", ["kind"], **shared)
        self._first_token_seconds = Histogram(
            "first_token_seconds", "The time from a request to its first token.", buckets=_LATENCY_BUCKETS, **shared
        )
        Gauge("prompts", "Prompts that are running.", **shared).set_function(lambda: self._running_prompts)
        app = web.Application(middlewares=[self._middleware], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/models", self._models)
        app.router.add_get("/models/{name:.+}", self._models)
        app.router.add_post("/completions", self._complete)
        app.router.add_post("/chat/completions", self._complete)
        server.app.add_subapp("/v1", app)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self.engine.done() and not self.engine.exception():
            self.engine.result().close()
            self.engine.result().client.close()

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Any) -> web.StreamResponse:
        """Check the API key, turn exceptions into OpenAI's errors, and count the request."""
        status = _DISCONNECTED
        try:
            if not has_token(request, self._token()):
                raise ApiError(401, "the API key is the swarm's http_token", code="invalid_api_key")
            response = await handler(request)
            status = request.get(_LATE_STATUS, response.status)
            return response
        except ConnectionError:
            return web.Response(status=status)
        except Exception as error:
            api_error = _to_api_error(error, request)
            status = api_error.status
            headers = {"Retry-After": "1"} if status in (429, 503) else None
            return web.json_response(api_error.body, status=status, headers=headers)
        finally:
            self._request_counter.labels(status).inc()

    async def _models(self, request: web.Request) -> web.Response:
        if name := request.match_info.get("name"):
            self._processor.model(name)  # This raises for an unknown name.
            return web.json_response(self._model_card(name))
        cards = [self._model_card(name) for name in self._processor.models]
        return web.json_response({"object": "list", "data": cards})

    def _model_card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started_at, "owned_by": "swarm"}

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        """Answer either completion route."""
        received_at = time.monotonic()
        request_type = ChatCompletionRequest if "/chat/" in request.path else CompletionRequest
        body: SamplingRequest = parse(request_type, await request.read())
        self._check_capacity(1)  # An overloaded server does not even tokenize.
        prompts = await asyncio.to_thread(self._processor.generation_requests, body)
        engine = await asyncio.shield(asyncio.wrap_future(self.engine))
        builder = ResponseBuilder(body, prompts, self._processor.model(body.model).tokenizer)
        try:
            async with aclosing(self._generate(engine, prompts, builder)) as progress:
                await anext(progress)  # Until the first output, an error can still have a status of its own.
                self._first_token_seconds.observe(time.monotonic() - received_at)
                if body.stream:
                    stream = web.StreamResponse(headers=_STREAM_HEADERS)
                    ending = await self._stream(request, stream, progress, builder)
                else:
                    async for _ in progress:
                        pass
        finally:
            self._token_counter.labels("prompt").inc(builder.prompt_tokens)
            self._token_counter.labels("completion").inc(builder.completion_tokens)
        if not body.stream:
            return web.json_response(await asyncio.to_thread(builder.whole))
        await stream.write_eof(ending)
        return stream

    async def _stream(
        self,
        request: web.Request,
        stream: web.StreamResponse,
        progress: AsyncGenerator[None, None],
        builder: ResponseBuilder,
    ) -> bytes:
        """Send chunks as they come, and return the events that end the stream."""
        await stream.prepare(request)
        try:
            first_chunks = await asyncio.to_thread(builder.take_chunks)  # An echoed prompt may be long.
            await stream.write(_server_sent_events(first_chunks))
            async for _ in progress:
                if chunks := builder.take_chunks():
                    await stream.write(_server_sent_events(chunks))
        except ConnectionError:
            raise
        except Exception as error:
            api_error = _to_api_error(error, request)
            request[_LATE_STATUS] = api_error.status
            return _server_sent_events([api_error.body])
        return _server_sent_events(builder.last_chunks()) + b"data: [DONE]\n\n"

    def _check_capacity(self, prompts: int) -> None:
        limit = self._processor.settings.max_requests
        if prompts > limit:
            raise ApiError(400, f"the swarm takes {limit} prompts at a time", "prompt")
        if self._running_prompts + prompts > limit:
            raise ApiError(429, f"the swarm is at its limit of {limit} prompts at a time", code="rate_limit_exceeded")

    async def _generate(
        self, engine: GenerationEngine, prompts: Sequence[GenerationRequest], builder: ResponseBuilder
    ) -> AsyncGenerator[None, None]:
        """Submit each prompt, and yield whenever the response has grown. Closing it cancels the work."""
        self._loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._check_capacity(len(prompts))
        self._running_prompts += len(prompts)
        handles = [engine.submit(prompt, (inbox, index)) for index, prompt in enumerate(prompts)]
        try:
            unfinished = len(prompts)
            while unfinished:
                index, item = await inbox.get()
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, Finished):
                    unfinished -= 1
                else:
                    builder.add(index, [item] if isinstance(item, TokenOutput) else item)
                if inbox.empty() or not unfinished:
                    yield
        finally:
            self._running_prompts -= len(prompts)
            for handle in handles:
                handle.cancel()

    def _deliver(self, outputs: list[tuple[Any, Output]]) -> None:
        def dispatch() -> None:
            for (inbox, index), output in outputs:
                inbox.put_nowait((index, output))

        with suppress(RuntimeError):  # The event loop has stopped.
            self._loop.call_soon_threadsafe(dispatch)
