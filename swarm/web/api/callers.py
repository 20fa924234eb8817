"""Who may use the API, and how many prompts each may run."""

import asyncio
import hmac
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from aiohttp import web

from swarm.web.api.deployment import Deployment
from swarm.web.api.errors import ApiError
from swarm.web.control.admission import Admission
from swarm.web.control.keys import Key
from swarm.wire import api_pb2 as api
from swarm.wire.api_keys import SECRET_PREFIX

_LAST_WORDS_SECONDS = 1.0  # A revoked key's request has this long to take its error, and is then cut off.


@dataclass(frozen=True)
class Caller:
    key: Key
    deployments: Sequence[Deployment]

    @property
    def id(self) -> str:
        """It owns the caller's requests, cached prefixes and stored responses."""
        return self.key.id

    @contextmanager
    def request(self, request: web.Request, abort: Callable[[ApiError], None]) -> Iterator[None]:
        """Hold a request to the key's limits, and end it if the key is revoked meanwhile."""
        loop = asyncio.get_running_loop()
        is_open = True

        def cut_off() -> None:
            if is_open and request.transport:
                request.transport.abort()

        def end() -> None:
            abort(ApiError(401, "the API key was revoked", code="invalid_api_key"))
            loop.call_later(_LAST_WORDS_SECONDS, cut_off)

        try:
            with self.key.request(lambda: loop.call_soon_threadsafe(end)):
                yield
        finally:
            is_open = False


class Callers:
    """Only the event loop uses this."""

    def __init__(self, deployments: Sequence[Deployment], token: Callable[[], str], max_prompts: int) -> None:
        """`token` is the front end's own, which is valid for all of its swarms."""
        self._deployments = deployments
        self._token = token
        self._holder_of_token = Caller(Key("", api.KeyLimits()), deployments)
        self._admission = Admission(max_prompts, self._has_several_keys)
        self.max_prompts = max_prompts

    @property
    def running_prompts(self) -> int:
        return self._admission.running

    def _has_several_keys(self) -> bool:
        return sum(len(deployment.keys) for deployment in self._deployments) > 1  # Each has its http_token.

    def find(self, secret: str) -> Caller:
        for deployment in self._deployments:
            if key := deployment.keys.find(secret):
                return Caller(key, [deployment])
        token = self._token()
        if token and hmac.compare_digest(secret.encode(errors="replace"), token.encode()):
            return self._holder_of_token
        if secret.startswith(SECRET_PREFIX) and not all(each.keys.is_loaded for each in self._deployments):
            raise ApiError(503, "the server is starting, and has no keys yet")  # Clients do not retry a 401.
        raise ApiError(401, "give a key from swarm key create, or the http_token", code="invalid_api_key")

    def check_room(self, caller: Caller, prompts: int) -> None:
        self._admission.check(caller.id, prompts)

    def hold(self, caller: Caller, prompts: int) -> AbstractContextManager[None]:
        if prompts > self._admission.most:
            raise ApiError(400, f"the swarm takes {self._admission.most} prompts at a time", "prompt")
        return self._admission.hold(caller.id, prompts)
