"""The HTTP API for one or several swarms, in `swarm serve` and in `swarm api`.

The steps of a request, in order. Paths are under `swarm/web/`.

1. `FrontEnd._answer` establishes the caller, and gives the route's handler (openai/routes.py) a `Call`.
2. `Call.prepare` reads the body. On a thread or in a helper process (api/offload.py), openai/preprocess.py then checks
   it, applies the chat template and tokenizes.
3. `Call.generate` admits the prompts, and a `Generation` (api/generation.py) submits them to the engine.
4. The engine delivers each round to the `Dispatcher`, which passes the tokens through the route's `Formatter` to
   api/reply_writer.py.
"""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from aiohttp import web

from swarm.errors import InputError
from swarm.settings import ApiSettings
from swarm.web.api.bodies import BodyReader
from swarm.web.api.call import Call, Services, to_api_error
from swarm.web.api.callers import Caller, Callers
from swarm.web.api.cors import cors_headers, is_preflight
from swarm.web.api.deployment import Deployment
from swarm.web.api.endpoint import Endpoint
from swarm.web.api.errors import ApiError
from swarm.web.api.generation import Dispatcher
from swarm.web.api.metrics import ApiMetrics
from swarm.web.api.offload import Offloader
from swarm.web.api.openapi import describe_api
from swarm.web.endpoints import all_endpoints
from swarm.web.server import HttpServer, bearer_token

_DISCONNECTED = 499
_DESCRIPTION_PATH = "/openapi.json"


class FrontEnd:
    """Serves the API's routes on an `HttpServer`."""

    def __init__(self, deployments: Sequence[Deployment], settings: ApiSettings) -> None:
        names = [deployment.name for deployment in deployments]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"two of the swarms serve a model named {name}, and a request could name only one")
        self.deployments = deployments
        self._settings = settings
        self._endpoints = all_endpoints()
        self._routes: set[web.AbstractRoute] = set()
        self.services: Services

    def attach(self, server: HttpServer, token: Callable[[], str], own_invite: str | None = None) -> None:
        """Add the routes and their metrics to a server, and start loading the engines.

        A deployment that is beside its coordinator needs `own_invite`.
        """
        callers = Callers(self.deployments, token, self._settings.max_requests)
        metrics = ApiMetrics(server.registry, self.deployments, lambda: callers.running_prompts)
        self.services = Services(callers, BodyReader(), Offloader(), Dispatcher(server.loop), metrics)
        for deployment in self.deployments:
            deployment.start(self.services.dispatcher.deliver, own_invite)
        for endpoint in self._endpoints:
            for method in ("GET", "HEAD") if endpoint.method == "GET" else (endpoint.method,):
                self._add_route(server, method, endpoint.path, functools.partial(self._answer, endpoint))
        self._add_route(server, "GET", _DESCRIPTION_PATH, self._describe)
        for path, endpoint in {endpoint.path: endpoint for endpoint in self._endpoints}.items():
            other_methods = replace(endpoint, method="*", handler=functools.partial(self._refuse_method, path))
            self._add_route(server, "*", path, functools.partial(self._answer, other_methods))
        unknown = Endpoint("*", "/v1/{rest:.*}", self._refuse_route, "")
        self._add_route(server, "*", unknown.path, functools.partial(self._answer, unknown))
        if self._settings.cors_origins:
            server.app.on_response_prepare.append(self._add_cors_headers)

    def close(self) -> None:
        self.services.offloader.close()
        for deployment in self.deployments:
            deployment.close()

    def _add_route(
        self, server: HttpServer, method: str, path: str, answer: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> None:
        self._routes.add(server.add_open_route(method, path, answer))

    def _authenticate(self, request: web.Request) -> Caller:
        return self.services.callers.find(bearer_token(request) or request.headers.get("x-api-key", "").strip())

    async def _answer(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        """Check the API key, run the route's handler, turn its exceptions into errors, and count the request."""
        if self._settings.cors_origins and is_preflight(request):  # A browser sends no key with this.
            return web.Response(status=204)
        status = _DISCONNECTED
        has_adapters = all(deployment.has_adapters for deployment in self.deployments)
        try:
            call = Call(self.services, request, self._authenticate(request))
            is_counted = endpoint.method == "POST"
            with call.caller.request(request, call.abort) if is_counted else nullcontext():
                response = await endpoint.handler(call)
            status = call.late_status or response.status
            return response
        except ConnectionError:
            return web.Response(status=status)
        except Exception as error:
            api_error = to_api_error(error, request)
            if api_error.code == "model_not_found" and not has_adapters:  # Clients do not retry a 404.
                api_error = ApiError(503, "the server is starting, and has not loaded all of its adapters yet")
            status = api_error.status
            headers = {"Retry-After": str(api_error.retry_after)} if status in (429, 503) else None
            return web.json_response(endpoint.error_body(api_error), status=status, headers=headers)
        finally:
            self.services.metrics.requests.labels(status).inc()

    async def _refuse_method(self, path: str, _: Call) -> web.StreamResponse:
        same_path = [endpoint for endpoint in self._endpoints if endpoint.path == path]
        methods = ", ".join(endpoint.method for endpoint in same_path)
        body = same_path[0].error_body(ApiError(405, f"this route takes {methods}"))
        return web.json_response(body, status=405, headers={"Allow": methods})

    async def _refuse_route(self, _: Call) -> web.StreamResponse:
        paths = dict.fromkeys(endpoint.path for endpoint in self._endpoints if "{" not in endpoint.path)
        raise ApiError(404, f"there is no such route; there are {', '.join(paths)}")

    async def _describe(self, _: web.Request) -> web.StreamResponse:
        """This needs no key, as it tells nothing of the swarm."""
        return web.json_response(text=await asyncio.to_thread(lambda: self._description))

    @functools.cached_property
    def _description(self) -> str:
        return json.dumps(describe_api(self._endpoints))

    async def _add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.match_info.route in self._routes:
            response.headers.update(cors_headers(request, self._settings.cors_origins))
