"""Rewrites JSON Schemas before they become grammars."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

_HOLDS_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_HOLDS_SCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_COMBINES = {"$ref", "anyOf", "oneOf", "allOf"}
_CONCERNS_KEYS = {"properties", "required", "minProperties"}


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        named = [list(schema[key].values()) for key in _HOLDS_NAMED_SCHEMAS if isinstance(schema.get(key), dict)]
        yield from _subschemas([*named, *map(schema.get, _HOLDS_SCHEMAS)])


def _merges_objects(schema: dict[str, Any]) -> bool:
    parts = schema.get("allOf")
    if "oneOf" in schema or (isinstance(parts, list) and len(parts) > 1):
        return True
    return len(schema.keys() & _COMBINES) + bool(schema.keys() & _CONCERNS_KEYS) > 1


def without_unlisted_properties(schema: dict[str, Any]) -> dict[str, Any]:
    """Close each object that lists its properties and says nothing of others, as a small model would invent keys.

    A schema that merges objects stays as it is, since one part may list what another would then forbid. So does
    one with `oneOf`, where a value could then fit a single branch and yet two of the original's.
    """
    if any(map(_merges_objects, _subschemas(schema))):
        return schema
    schema = deepcopy(schema)
    for each in list(_subschemas(schema)):
        listed = each.get("properties")
        required = each.get("required", [])
        if not listed or not isinstance(listed, dict) or "minProperties" in each or not isinstance(required, list):
            continue
        if all(isinstance(key, str) and key in listed for key in required):
            each.setdefault("additionalProperties", False)
    return schema


def rebased(schema: Any) -> Any:
    """Return a schema whose references hold once it is the definition `root` of another."""
    if isinstance(schema, list):
        return [rebased(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: rebased(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
