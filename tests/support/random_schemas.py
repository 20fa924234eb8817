"""Seeded JSON Schemas of the kinds that programs send."""

import json

import jsonschema

KEYS = "city", "n", "unit", "items", "größe", "a b", "name"
SCALARS = "string", "enum", "pattern", "integer", "number", "boolean"
COMPOUNDS = "optional", "union", "ref", "array", "object"


def random_schema(rng, depth=2):
    kind = rng.choice(SCALARS + COMPOUNDS if depth else SCALARS)
    if kind == "string":
        return rng.choice([{"type": "string"}, {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 6)}])
    if kind == "enum":
        return {"enum": rng.sample(["red", "red wine", "12", "null", 'say "é"', " padded", "</parameter>"], 2)}
    if kind == "pattern":
        return {"type": "string", "pattern": rng.choice([r"^[a-c]{2}-\d$", r"^\d{1,3}$", "^(yes|no)$"])}
    if kind == "integer":
        low = rng.randint(-50, 50)
        return {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 200)}
    if kind == "number":
        return {"type": "number", "minimum": -1, "maximum": 2.5}
    if kind == "boolean":
        return {"type": "boolean"}
    if kind == "optional":
        return {"anyOf": [random_schema(rng, depth - 1), {"type": "null"}]}
    if kind == "union":
        return {"type": rng.sample(["string", "integer", "null", "boolean"], 2)}
    if kind == "ref":
        return {"$ref": "#/$defs/shared"}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "maxItems": rng.randint(1, 3)}
    return _object(rng, depth)


def _object(rng, depth):
    keys = rng.sample(KEYS, rng.randint(0, 3))
    return {
        "type": "object",
        "properties": {key: random_schema(rng, depth - 1) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": False,
    }


def random_object_schema(rng):
    return _object(rng, 3) | {"$defs": {"shared": random_schema(rng, 0)}}


def assert_fits(text, schema):
    jsonschema.validate(json.loads(text), schema)
