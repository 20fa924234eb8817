"""The OpenAPI description of a front end's routes."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from swarm.web.api.endpoint import Endpoint
from swarm.web.api.parsing import RequestBody

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")


def describe_api(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    types = dict.fromkeys(each for route in endpoints for each in (route.request_type, route.response_type) if each)
    found, definitions = models_json_schema(
        [(each, "validation") for each in types], ref_template="#/components/schemas/{model}"
    )
    references = {each: found[each, "validation"] for each in types}
    schemas = definitions["$defs"]
    for each, reference in references.items():
        if issubclass(each, RequestBody):
            _add_other_fields(each, schemas[reference["$ref"].rpartition("/")[2]])
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        operations = paths.setdefault(_PARAMETER.sub(r"{\1}", endpoint.path), {})
        operations[endpoint.method.lower()] = _operation(endpoint, references)
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "swarm", "version": version("swarm")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
        "security": [{name: []} for name in keys],
    }


def _add_other_fields(body: type[RequestBody], schema: dict[str, Any]) -> None:
    """Add what `parse` takes out before it validates."""
    ignored = {name: {"description": "It is accepted, and changes no result."} for name in sorted(body.ignored)}
    inert = {name: {"enum": list(values)} for name, values in body.inert_values.items()}
    schema["properties"] |= {name: value for name, value in (ignored | inert).items() if name not in body.model_fields}


def _operation(endpoint: Endpoint, references: dict[type[BaseModel], Any]) -> dict[str, Any]:
    reply = references[endpoint.response_type] if endpoint.response_type else {"type": "object"}
    content: dict[str, Any] = {"application/json": {"schema": reply}}
    error = {"application/json": {"schema": {"type": "object", "required": ["error"]}}}
    operation: dict[str, Any] = {
        "summary": endpoint.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(endpoint.path)
        ],
        "responses": {
            "200": {"description": "The reply.", "content": content},
            "default": {"description": "An error.", "content": error},
        },
    }
    if endpoint.request_type:
        body = {"application/json": {"schema": references[endpoint.request_type]}}
        operation["requestBody"] = {"required": True, "content": body}
        if "stream" in endpoint.request_type.model_fields:
            content["text/event-stream"] = {"schema": {"type": "string"}}
    return operation
