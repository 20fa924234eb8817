"""From the bytes of a request to a checked body. A field that cannot be honoured is refused by name."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from swarm.web.api.errors import ApiError, too_long, unsupported
from swarm.web.api.prompter import Catalog


def _check_unicode(text: str) -> str:
    text.encode()  # This raises for half of a surrogate pair, which JSON can hold.
    return text


Text = Annotated[str, AfterValidator(_check_unicode)]


class RequestBody(BaseModel):
    """The body of a request for a model. A null is the same as a field that is left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()  # These fields change no result here.
    # These fields are not supported, except with the values that ask for nothing.
    inert_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}


BodyT = TypeVar("BodyT", bound=RequestBody)


def parse(catalog: Catalog, request_type: type[BodyT], data: bytes) -> BodyT:
    """Return a checked body, or raise ApiError."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    _check_turn_count(catalog, fields)
    return validate(request_type, fields)


def validate(request_type: type[BodyT], fields: Mapping[str, Any]) -> BodyT:
    known = request_type.model_fields
    given = {}
    for name, value in fields.items():
        if value is None or name in request_type.ignored:
            continue
        if name in known:
            given[name] = value
        elif request_type.model_config["extra"] == "forbid" and value not in request_type.inert_values.get(name, ()):
            raise unsupported(name[:200])
    try:
        return request_type.model_validate(given)
    except ValidationError as error:
        raise _first_problem(error) from None


def _check_turn_count(catalog: Catalog, fields: dict[str, Any]) -> None:
    """Refuse more turns than the context has tokens, before any of them is validated or rendered."""
    messages = fields.get("messages")
    name = fields.get("model")
    if isinstance(messages, list) and isinstance(name, str):
        context = catalog.find(name).context
        if len(messages) > context:
            raise too_long(context, "messages", f"at least {len(messages)}")


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    # Pydantic's path also names the members of unions, which mean nothing to a user.
    path = [str(part) for part in problem["loc"] if str(part).replace("_", "").isalnum()]
    param = ".".join(path)[:200]
    if problem["type"] == "extra_forbidden":
        return unsupported(param)
    reason = problem["msg"].removeprefix("Value error, ")[:500]
    reason = reason[:1].lower() + reason[1:]
    return ApiError(400, f"{param}: {reason}" if param else reason, param or None)
