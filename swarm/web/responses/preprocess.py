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
from swarm.web.responses.protocol import Item, ResponseRequest
from swarm.web.responses.store import StoredResponse

MAX_CONVERSATION_BYTES = 32 << 20
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")  # An output item's id holds that of its response.


class NeedsStored(NamedTuple):
    """The request must be prepared again, with these responses."""

    params: dict[str, str]  # By each response's id, the field that names it.
    data: bytes


class PreparedResponse(NamedTuple):
    prepared: Prepared[SamplingRequest]
    echoed_fields: str  # Members of a JSON object, without its braces.
    input_items: str | None  # They are None unless the response is to be stored.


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
    items: list[Item] = []
    if body.previous_response_id:
        items = json.loads(stored[body.previous_response_id].input_items) + outputs[body.previous_response_id]
    items += _resolved(body.input, {item["id"]: item for output in outputs.values() for item in output})
    try:
        input_items = json.dumps(items)
    except RecursionError:
        raise ApiError(400, "input: it is nested too deeply", "input") from None
    check_conversation_size(len(input_items))
    prepared = prepare_conversation(catalog, body.sampling(), body.chat_request(items), body.max_output_tokens)
    echoed = body.echoed_fields() | {"temperature": prepared.body.temperature, "top_p": prepared.body.top_p}
    return PreparedResponse(prepared, json.dumps(echoed)[1:-1], input_items if body.store else None)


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
