"""The handlers of /v1/responses."""

import functools
import json

from aiohttp import web

from swarm.web.api.call import Call
from swarm.web.api.endpoint import Endpoint
from swarm.web.api.errors import unsupported
from swarm.web.openai.routes import generate
from swarm.web.responses.formatter import ResponseFormatter
from swarm.web.responses.preprocess import NeedsStored, PreparedResponse, check_conversation_size, prepare_response
from swarm.web.responses.protocol import ResponseRequest
from swarm.web.responses.store import ResponseStore


class ResponseRoutes:
    """One front end's routes, which share its stored responses."""

    def __init__(self) -> None:
        self._store = ResponseStore()

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("POST", "/v1/responses", self._create, "Answer a conversation.", ResponseRequest),
            Endpoint("GET", "/v1/responses/{id}", self._show, "Return a stored response."),
            Endpoint("DELETE", "/v1/responses/{id}", self._delete, "Delete a stored response."),
        ]

    async def _create(self, call: Call) -> web.StreamResponse:
        call.check_room()
        owner = call.caller.id
        request = await call.prepare(prepare_response, {})
        if isinstance(request, NeedsStored):
            stored = {each: self._store.get(owner, each, param) for each, param in request.params.items()}
            # Only a response that is continued brings its own input along.
            stored |= {
                each: stored[each]._replace(input_turns="")
                for each, param in request.params.items()
                if param == "input"
            }
            size = len(request.data) + sum(each.size for each in stored.values())
            check_conversation_size(size)
            request = await call.offload(size, prepare_response, request.data, stored)
        assert isinstance(request, PreparedResponse)
        formatter = ResponseFormatter(request, functools.partial(self._store.put, owner))
        return await generate(call, request.prepared, formatter)

    async def _show(self, call: Call) -> web.StreamResponse:
        if call.request.query.get("stream") == "true":
            raise unsupported("stream")
        return await call.respond(self._store.get(call.caller.id, call.request.match_info["id"]).response)

    async def _delete(self, call: Call) -> web.StreamResponse:
        response_id = call.request.match_info["id"]
        self._store.delete(call.caller.id, response_id)
        return await call.respond(json.dumps({"id": response_id, "object": "response", "deleted": True}))
