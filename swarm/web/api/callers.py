"""Who may use the API, and how many prompts may run at a time."""

import hmac
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from swarm.web.api.deployment import Deployment
from swarm.web.api.errors import ApiError


@dataclass(frozen=True)
class Caller:
    id: str  # It owns the caller's requests, cached prefixes and stored responses.
    deployments: Sequence[Deployment]


class Callers:
    """Only the event loop uses this."""

    def __init__(self, deployments: Sequence[Deployment], token: Callable[[], str], max_prompts: int) -> None:
        self._token = token
        self._holder_of_token = Caller("", deployments)
        self.max_prompts = max_prompts
        self.running_prompts = 0

    def find(self, secret: str) -> Caller:
        token = self._token()
        if not (token and hmac.compare_digest(secret.encode(errors="replace"), token.encode())):
            raise ApiError(401, "the API key is the swarm's http_token", code="invalid_api_key")
        return self._holder_of_token

    def check_room(self, caller: Caller, prompts: int) -> None:
        limit = self.max_prompts
        if prompts > limit:
            raise ApiError(400, f"the swarm takes {limit} prompts at a time", "prompt")
        if self.running_prompts + prompts > limit:
            raise ApiError(429, f"the swarm is at its limit of {limit} prompts at a time", code="rate_limit_exceeded")

    @contextmanager
    def hold(self, caller: Caller, prompts: int) -> Iterator[None]:
        self.check_room(caller, prompts)
        self.running_prompts += prompts
        try:
            yield
        finally:
            self.running_prompts -= prompts
