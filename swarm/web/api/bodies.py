"""Reads the bodies of requests, within a limit for each and one for all together."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from swarm.web.api.errors import ApiError
from swarm.web.api.offload import SMALL_BYTES
from swarm.web.control.admission import is_fair_share
from swarm.web.server import MAX_BODY_BYTES

_MAX_HELD_BYTES = 16 * MAX_BODY_BYTES
_SILENCE_SECONDS = 60.0


class BodyReader:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._held_by_owner: Counter[str] = Counter()

    @asynccontextmanager
    async def read(self, request: web.Request, owner: str) -> AsyncIterator[bytes]:
        """Yield a request's body, which counts against the limit for all until the block ends."""
        self._check_size(request.content_length or 0)
        pieces = []
        size = 0
        try:
            while piece := await _next_piece(request):
                pieces.append(piece)
                size += len(piece)
                self._held_bytes += len(piece)
                self._held_by_owner[owner] += len(piece)
                self._check_size(size)
                free = _MAX_HELD_BYTES - self._held_bytes
                if size > SMALL_BYTES and not is_fair_share(self._held_by_owner[owner], free):
                    message = f"this key has its share of the server's {_MAX_HELD_BYTES >> 20} MiB of large requests"
                    raise ApiError(429, message, code="rate_limit_exceeded")
            data = b"".join(pieces)
            pieces.clear()
            yield data
        finally:
            self._held_bytes -= size
            self._held_by_owner[owner] -= size

    def _check_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(413, f"a request has at most {MAX_BODY_BYTES >> 20} MiB")


async def _next_piece(request: web.Request) -> bytes:
    if request.content.at_eof():
        return b""
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        raise ApiError(408, f"no more of the body came for {_SILENCE_SECONDS:g} s") from None
    except web.RequestPayloadError:
        raise ApiError(400, "the body's Content-Encoding or Transfer-Encoding is damaged") from None
