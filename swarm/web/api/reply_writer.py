"""Writes a reply in pieces, and never holds much more for a reader than it has taken."""

import asyncio
from collections.abc import Iterable

from aiohttp import web

SLICE_BYTES = 64 << 10
_STALLED_READER_SECONDS = 300.0
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}


class ReplyWriter:
    """The body of one response. Its headers are sent with its first piece."""

    def __init__(self, request: web.Request, is_stream: bool) -> None:
        self._request = request
        self._transport = request.transport
        self._is_stream = is_stream
        self._is_chunked = False
        self._response = web.StreamResponse(headers=_STREAM_HEADERS if is_stream else _JSON_HEADERS)

    @property
    def has_begun(self) -> bool:
        return self._response.prepared

    def try_write(self, text: str) -> bool:
        """Write a short piece straight to the socket, with no task, unless the reader is behind."""
        transport = self._transport
        if transport is None or transport.is_closing():
            return False
        if len(text) > SLICE_BYTES or transport.get_write_buffer_size() > SLICE_BYTES:
            return False
        data = text.encode()
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return True

    async def write(self, text: str) -> None:
        """Write a piece of any length, as fast as the reader takes it. Other requests run between its slices."""
        if not self.has_begun:
            await self._response.prepare(self._request)
            self._is_chunked = "Transfer-Encoding" in self._response.headers
        for start in range(0, len(text), SLICE_BYTES):
            if start:
                await asyncio.sleep(0)
            await self._write_slice(text[start : start + SLICE_BYTES].encode())

    async def finish(self, pieces: Iterable[str]) -> web.StreamResponse:
        """Write the rest. A reply that is short and not streamed goes out at once, with its length."""
        held: list[str] = []
        size = 0
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size > SLICE_BYTES:
                await self.write("".join(held))
                await asyncio.sleep(0)
                held.clear()
                size = 0
        if not (self._is_stream or self.has_begun):
            return web.Response(body="".join(held).encode(), headers=_JSON_HEADERS)
        await self.write("".join(held))
        return self._response

    async def _write_slice(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(_STALLED_READER_SECONDS):
                await self._response.write(data)
                await self._request.writer.drain()
        except TimeoutError:
            if self._transport:
                self._transport.abort()
            raise ConnectionResetError("the client has stopped reading") from None
