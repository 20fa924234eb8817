"""The description of a route, from which it is both served and documented."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from swarm.web.api.call import Call
from swarm.web.api.errors import ApiError, openai_error


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str  # As aiohttp's router takes it.
    handler: Callable[[Call], Awaitable[web.StreamResponse]]  # It runs on the event loop, and may raise ApiError.
    summary: str
    request_type: type[BaseModel] | None = None
    response_type: type[BaseModel] | None = None
    error_body: Callable[[ApiError], dict[str, Any]] = openai_error
