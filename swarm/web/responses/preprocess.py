"""Turns a request for a response, and the stored ones that it names, into a prompt. This runs off the event loop."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from swarm.web.api.errors import ApiError, too_long
from swarm.web.api.parsing import parse
from swarm.web.api.prompter import Catalog
from swarm.web.openai.preprocess import Prepared, prepare_conversation
from swarm.web.openai.protocol import SamplingRequest
from swarm.web.responses.protocol import Item, ResponseRequest, turn_of
from swarm.web.responses.store import StoredResponse

MAX_CONVERSATION_BYTES = 32 << 20
_HELD_BYTES = 2 << 20
_HELD_BYTES_PER_TOKEN = 32
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")  # An output item's id holds that of its response.


class NeedsStored(NamedTuple):
    """The request must be prepared again, with these responses."""

    params: dict[str, str]  # By each response's id, the field that names it.
    data: bytes


class PreparedResponse(NamedTuple):
    prepared: Prepared[SamplingRequest]
    echoed_fields: str  # Members of a JSON object, without its braces.
    input_turns: str | None  # They are None unless the response is to be stored.


def prepare_response(
    catalog: Catalog, data: bytes, stored: Mapping[str, StoredResponse]
) -> PreparedResponse | NeedsStored:
    body = parse(catalog, ResponseRequest, data)
    body.model = body.model or next(iter(catalog.prompters))
    context = catalog.find(body.model).context
    if len(body.input) > context:
        raise too_long(context, "input", f"at least {len(body.input)}")
    params = {_response_of(item): "input" for item in body.input if _is_reference(item)}
    if body.previous_response_id:
        params[body.previous_response_id] = "previous_response_id"
    if params and not stored:
        return NeedsStored(params, data)

    outputs = {response_id: json.loads(each.response)["output"] for response_id, each in stored.items()}
    turns = []
    if previous := body.previous_response_id:
        turns = [*json.loads(stored[previous].input_turns), *map(turn_of, outputs[previous])]
    turns += map(turn_of, _resolved(body.input, {item["id"]: item for output in outputs.values() for item in output}))
    prepared = prepare_conversation(catalog, body.sampling(), body.chat_request(turns), body.max_output_tokens)
    echoed = json.dumps(body.echoed_fields() | {"temperature": prepared.body.temperature, "top_p": prepared.body.top_p})
    input_turns = json.dumps(turns) if body.store else None
    # The front end holds these while it generates, and a template may have left much of them out of the prompt.
    limit = max(_HELD_BYTES, _HELD_BYTES_PER_TOKEN * context)
    if len(echoed) + len(input_turns or "") > limit:
        raise ApiError(
            413, f"the conversation to be stored and the request's other fields have at most {limit:,} bytes"
        )
    return PreparedResponse(prepared, echoed[1:-1], input_turns)


def check_conversation_size(size: int) -> None:
    if size > MAX_CONVERSATION_BYTES:
        raise ApiError(413, f"a conversation has at most {MAX_CONVERSATION_BYTES >> 20} MiB, with its stored parts")


def _is_reference(item: Item) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _response_of(reference: Item) -> str:
    match = _ITEM_ID.fullmatch(str(reference.get("id")))
    if match is None:
        raise _no_item(reference)
    return f"resp_{match[1]}"


def _resolved(items: list[Item], known: dict[str, Item]) -> list[Item]:
    """Each stored item can be named once, so that references cannot multiply it."""
    resolved = []
    for item in items:
        if _is_reference(item) and item["id"] not in known:
            raise _no_item(item)
        resolved.append(known.pop(item["id"]) if _is_reference(item) else item)
    return resolved


def _no_item(reference: Item) -> ApiError:
    return ApiError(404, f"there is no stored item {str(reference.get('id'))[:100]!r}, or it is named twice", "input")
