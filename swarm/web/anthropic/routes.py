"""The handlers of Anthropic's routes."""

from aiohttp import web

from swarm.web.anthropic.formatter import MessageFormatter, anthropic_error
from swarm.web.anthropic.protocol import CountTokensRequest, MessagesRequest, count_tokens, prepare_message
from swarm.web.api.call import Call
from swarm.web.api.endpoint import Endpoint
from swarm.web.openai.routes import generate


async def _create(call: Call) -> web.StreamResponse:
    call.check_room()
    prepared = await call.prepare(prepare_message)
    return await generate(call, prepared, MessageFormatter(prepared))


async def _count(call: Call) -> web.StreamResponse:
    return await call.respond(await call.prepare(count_tokens))


ANTHROPIC_ENDPOINTS = [
    Endpoint("POST", "/v1/messages", _create, "Answer a conversation.", MessagesRequest, None, anthropic_error),
    Endpoint(
        "POST",
        "/v1/messages/count_tokens",
        _count,
        "Count the tokens of a conversation's prompt.",
        CountTokensRequest,
        None,
        anthropic_error,
    ),
]
