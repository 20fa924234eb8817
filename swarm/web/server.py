"""The HTTP server, on a thread of its own: plain on loopback, and over TLS with a token anywhere else."""

import asyncio
import hmac
import ipaddress
import socket
import ssl
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import resources
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from swarm.errors import InputError
from swarm.web.page_feed import PageFeed
from swarm.web.prometheus import PrometheusCollector

MAX_BODY_BYTES = 16 << 20
_FILES = {
    "/": "index.html",
    "/dashboard.css": "dashboard.css",
    "/dashboard.js": "dashboard.js",
    "/chart.js": "chart.js",
    "/charts.js": "charts.js",
    "/chat.js": "chat.js",
    "/page.js": "page.js",
    "/sections.js": "sections.js",
    "/token.js": "token.js",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_OPEN = {*_FILES, "/healthz"}  # These need no token, as they tell nothing of the swarm.
_PROXIED = "Forwarded", "X-Forwarded-For", "X-Real-IP"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address((host or "").strip("[]")).is_loopback
    return False


def bind(host: str, asked: int | None, remembered: int = 0) -> socket.socket:
    """Listen on the port that was asked for, or else the remembered one if it is free, or else any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = [remembered, 0] if asked is None else [asked]
    for port in ports:
        with suppress(OSError):
            return socket.create_server(
                (host.strip("[]"), port), family=family, backlog=1024, dualstack_ipv6=host == "[::]"
            )
    raise InputError(f"cannot listen for HTTP on {host}:{asked or 0}: the port is taken, or is not allowed")


def _is_local(request: web.Request) -> bool:
    """Whether a request comes straight from this machine.

    A page from elsewhere can have its own name lead to loopback, but cannot hide that name.
    """
    with suppress(ValueError):
        is_direct = not any(header in request.headers for header in _PROXIED)
        return is_direct and is_loopback(request.remote) and is_loopback(request.url.host)
    return False


def bearer_token(request: web.Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


def _has_token(request: web.Request, token: str) -> bool:
    return bool(token) and hmac.compare_digest(bearer_token(request).encode(errors="replace"), token.encode())


class HttpServer:
    """Serves the metrics and, if it has a feed, the dashboard. A front end adds the API's routes."""

    def __init__(self, feed: PageFeed | None, token: Callable[[], str]) -> None:
        self._feed = feed
        self._token = token
        self._open_routes: set[web.AbstractRoute] = set()
        self.registry = CollectorRegistry()
        self.app = web.Application(middlewares=[self._authenticate], client_max_size=MAX_BODY_BYTES)
        self.app.on_response_prepare.append(self._add_security_headers)
        if feed:
            self.registry.register(PrometheusCollector(feed.summary))
            for path in _FILES:
                self.app.router.add_get(path, self._file)
            self.app.router.add_get("/api/state", self._state)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.router.add_get("/healthz", self._health)
        self.loop = asyncio.new_event_loop()
        self._runner: web.AppRunner | None = None

    def add_open_route(self, method: str, path: str, handler: Handler) -> web.AbstractRoute:
        """Add a route that checks its callers itself."""
        route = self.app.router.add_route(method, path, handler)
        self._open_routes.add(route)
        return route

    def start(self, sockets: Iterable[tuple[socket.socket, ssl.SSLContext | None]]) -> None:
        async def begin() -> None:
            self._runner = web.AppRunner(self.app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
            await self._runner.setup()
            for listener, tls in sockets:
                await web.SockSite(self._runner, listener, ssl_context=tls, backlog=1024).start()

        threading.Thread(target=self.loop.run_forever, name="http", daemon=True).start()
        asyncio.run_coroutine_threadsafe(begin(), self.loop).result()

    def close(self) -> None:
        if self._runner:
            if self._feed:
                asyncio.run_coroutine_threadsafe(self._feed.close(), self.loop).result()
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self.loop).result()
            self.loop.call_soon_threadsafe(self.loop.stop)

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Any) -> web.StreamResponse:
        is_open = request.match_info.route in self._open_routes or request.path in _OPEN
        if is_open or _is_local(request) or _has_token(request, self._token()):
            return await handler(request)
        raise web.HTTPUnauthorized(text="this needs the swarm's http_token\n", headers={"WWW-Authenticate": "Bearer"})

    async def _add_security_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def _file(self, request: web.Request) -> web.Response:
        name = _FILES[request.path]
        body = resources.files("swarm.web").joinpath("static", name).read_bytes()
        return web.Response(body=body, content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8")

    async def _state(self, request: web.Request) -> web.Response:
        assert self._feed
        state = await self._feed.state(request)
        return web.json_response(state | {"has_token": _has_token(request, self._token())})

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")
