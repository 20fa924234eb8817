"""`/api/state`: what the dashboard shows. A page that follows it also learns how the swarm ended."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from swarm.web.checkpoint_list import CheckpointList
from swarm.web.incidents import MAX_INCIDENTS
from swarm.web.run_summary import RunSummary, View

_MAX_WAIT_SECONDS = 10
_MAX_STEP = 1 << 62
_FORGET_SECONDS = 2 * _MAX_WAIT_SECONDS
_PARTING_SECONDS = 3.0


def _whole_number(request: web.Request, name: str, default: int, most: int) -> int:
    with suppress(ValueError):
        number = int(request.query.get(name, default))
        if 0 <= number <= most:
            return number
    raise web.HTTPBadRequest(text=f"{name} must be a whole number from 0 to {most}\n")


def _view(request: web.Request) -> View:
    window = _whole_number(request, "first", 0, _MAX_STEP), _whole_number(request, "last", _MAX_STEP, _MAX_STEP)
    incidents = _whole_number(request, "incidents", View().incidents, MAX_INCIDENTS)
    return View(window, incidents, request.query.get("scalar"))


class PageFeed:
    """Only the server's event loop uses this.

    A page names itself and has each answer held back for `wait` seconds, in place of a timer of its own. So it has a
    request open when the swarm ends, even in a background tab, and that request is answered before the server closes.
    """

    def __init__(self, summary: RunSummary, checkpoints: CheckpointList | None = None, is_live: bool = True) -> None:
        self.summary = summary
        self._checkpoints = checkpoints
        self._is_live = is_live
        self._closing = asyncio.Event()
        self._followers: dict[str, float] = {}  # Each page has the time of its last request.

    async def state(self, request: web.Request) -> dict[str, Any]:
        view = _view(request)
        wait = _whole_number(request, "wait", 0, _MAX_WAIT_SECONDS)
        if follower := request.query.get("follower"):
            await self._hold(follower, wait)
        now = time.time()
        page = self.summary.page(now if self._is_live else None, view)
        if self._checkpoints:
            page |= self._checkpoints.listing((page["totals"].get("checkpoint"), page.get("best"), page["state"]))
        return page | {"now": now, "live": self._is_live, "is_last": self._closing.is_set()}

    async def _hold(self, follower: str, seconds: int) -> None:
        self._forget_absent()
        self._followers[follower] = time.monotonic()
        try:
            await asyncio.wait_for(self._closing.wait(), seconds)
        except TimeoutError:
            if not self._closing.is_set():
                return
        except asyncio.CancelledError:
            self._followers.pop(follower, None)
            raise
        self._followers.pop(follower, None)

    def _forget_absent(self) -> None:
        since = time.monotonic() - _FORGET_SECONDS
        self._followers = {follower: at for follower, at in self._followers.items() if at > since}

    async def close(self) -> None:
        """Give each page that follows the swarm its last state."""
        self._forget_absent()
        if self._followers and self._checkpoints:
            await asyncio.to_thread(self._checkpoints.refresh_within, _PARTING_SECONDS)
        self._closing.set()
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._followers and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
