"""What a route's handler gets: one authenticated request, and the means to answer it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from swarm.client.generation.requests import Constraint, GenerationRequest
from swarm.client.retry import CallTooLarge
from swarm.errors import BadCall, MissingBlocks, describe
from swarm.logs import log_exception
from swarm.web.api.bodies import BodyReader
from swarm.web.api.callers import Caller, Callers
from swarm.web.api.deployment import NamedModel
from swarm.web.api.errors import ApiError
from swarm.web.api.formatter import Formatter
from swarm.web.api.generation import Dispatcher, Generation
from swarm.web.api.metrics import ApiMetrics
from swarm.web.api.offload import Offloader
from swarm.web.api.prompter import Catalog
from swarm.web.api.reply_writer import ReplyWriter
from swarm.web.chat.prepare import PreparedChat
from swarm.web.chat.requests import OutputFormat
from swarm.web.control.keys import LimitExceeded
from swarm.wire.serving_codec import MEMORY_IS_TAKEN

Result = TypeVar("Result")


@dataclass(frozen=True)
class Services:
    """What all of a front end's requests share."""

    callers: Callers
    bodies: BodyReader
    offloader: Offloader
    dispatcher: Dispatcher
    metrics: ApiMetrics


def to_api_error(error: Exception, request: web.Request) -> ApiError:
    """Return the answer to an exception. An unexpected exception is also logged."""
    match error:
        case ApiError():
            return error
        case LimitExceeded():
            return ApiError(429, str(error), code="rate_limit_exceeded", retry_after=math.ceil(error.retry_after))
        case CallTooLarge():
            return ApiError(400, str(error), code="context_length_exceeded")
        case BadCall():
            return ApiError(400, str(error), getattr(error, "param", None))
        case MissingBlocks() if MEMORY_IS_TAKEN in str(error):
            return ApiError(429, str(error), code="rate_limit_exceeded")
        case MissingBlocks():
            return ApiError(503, describe(error))
    return ApiError(500, log_exception(error, f"answering {request.method} {request.rel_url.raw_path}"))


class Call:
    """It sees the models as they were when it began, whatever adapters come and go."""

    def __init__(self, services: Services, request: web.Request, caller: Caller) -> None:
        self.request = request
        self.caller = caller
        self.late_status: int | None = None  # That of an error which came after the reply had begun.
        self._services = services
        self._received_at = time.monotonic()
        self._generation: Generation | None = None
        self._abortion: ApiError | None = None
        self.models: dict[str, NamedModel] = {}
        for deployment in caller.deployments:
            self.models |= {name: model for name, model in deployment.models.items() if name not in self.models}
        self.models |= {each.name: each.models[each.name] for each in caller.deployments}  # No adapter hides a base.
        prompters = {name: model.prompter for name, model in self.models.items()}
        self.catalog = Catalog(prompters, {each.source: each.name for each in caller.deployments})

    def model(self, name: str) -> NamedModel:
        return self.models[self.catalog.listed_name(name)]

    def check_room(self) -> None:
        """Refuse now if not even one prompt could start, so that an overloaded server does not tokenize."""
        self._services.callers.check_room(self.caller, 1)

    async def prepare(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Read the body, and return `function(catalog, body, *arguments)`, computed as `offload` does."""
        async with self._services.bodies.read(self.request, self.caller.id) as data:
            return await self.offload(len(data), function, data, *arguments)

    async def offload(self, size: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(catalog, *arguments)`, computed off the event loop: see `Offloader.run`."""
        return await self._services.offloader.run(self.caller.id, size, function, self.catalog, *arguments)

    async def respond(self, text: str) -> web.StreamResponse:
        """Answer with JSON of any length."""
        return await ReplyWriter(self.request, is_stream=False).finish([text])

    async def compile(
        self, model: NamedModel, asked: PreparedChat | OutputFormat, prompts: int
    ) -> Callable[[], Constraint]:
        """Compile a grammar. Its prompts count as running meanwhile, which bounds the grammars that wait."""
        assert model.grammars
        with self._services.callers.hold(self.caller, prompts):
            return await model.grammars.constraint(asked, self.caller.id)

    async def generate(
        self, model: NamedModel, requests: Sequence[GenerationRequest], formatter: Formatter, may_queue: bool = False
    ) -> web.StreamResponse:
        """Run prompts, and send their reply. With `may_queue`, a few of many run at a time."""
        services = self._services
        at_a_time = len(requests)
        if may_queue:
            at_a_time = min(at_a_time, max(1, services.callers.max_prompts // 8))
        writer = ReplyWriter(self.request, formatter.is_stream)
        with services.callers.hold(self.caller, at_a_time):
            try:
                await self._run(model, requests, formatter, writer, at_a_time)
            except ConnectionError:
                raise
            except Exception as error:
                if not writer.has_begun:  # Until then, an error can still have a status of its own.
                    raise
                api_error = to_api_error(error, self.request)
                self.late_status = api_error.status
                return await writer.finish([formatter.error(api_error)])
            return await writer.finish(formatter.end())

    def abort(self, error: ApiError) -> None:
        """End the call's generation with an error, now or when it starts. Only the event loop may call this."""
        self._abortion = error
        if self._generation:
            self._generation.fail(error)

    async def _run(
        self,
        model: NamedModel,
        requests: Sequence[GenerationRequest],
        formatter: Formatter,
        writer: ReplyWriter,
        at_a_time: int,
    ) -> None:
        deployment = model.deployment
        engine = deployment.running_engine or await asyncio.shield(asyncio.wrap_future(deployment.engine))
        if self._abortion:
            raise self._abortion
        if model.ends is None:  # The call began before the engine had loaded.
            model = await asyncio.to_thread(deployment.with_ends, model)
        requests = [model.bind(request, self.caller.id) for request in requests]
        metrics = self._services.metrics
        generation = Generation(engine, requests, formatter, writer, metrics.of[deployment], self._received_at)
        self._generation = generation
        try:
            await generation.run(at_a_time, self._services.dispatcher.turn)
            metrics.of[deployment].whole_request.observe(time.monotonic() - self._received_at)
        finally:
            self._generation = None
            self._count_tokens(formatter.usage.prompt_tokens, formatter.usage.completion_tokens)
            metrics.of[deployment].prompt_tokens += formatter.usage.prompt_tokens

    def _count_tokens(self, prompt: int, completion: int) -> None:
        self.caller.key.count_tokens(prompt, completion)
        self._services.metrics.tokens.labels("prompt").inc(prompt)
        self._services.metrics.tokens.labels("completion").inc(completion)
