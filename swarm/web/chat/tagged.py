"""Turns arguments that are written as keys and values between markers into the text of a JSON object."""

import ast
import json
import re
import warnings
from typing import Any, NamedTuple

from swarm.web.chat.formats import TaggedArguments, after_trigger, trigger
from swarm.web.chat.reader import WHITESPACE, Emit, Reading, TextReader

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
_STRING_OR_BARE_KEY = re.compile(r'"(?:\\.|[^"\\])*+"|([^\s"{}\[\],:]++)(\s*+:)?')
# The parser looks at schemas on the event loop. A parameter beyond these limits is just written as JSON.
_MAX_SCHEMA_DEPTH = 4
_MAX_BRANCHES = 5
_MAX_KEYWORDS = 20
_MAX_CHOICES = 1000


class RawString(NamedTuple):
    """A parameter whose values are strings that can be written without quotes."""

    choices: tuple[str, ...] | None  # None stands for any string.
    is_nullable: bool = False


def _alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """Return a schema's branches without annotations, through `anyOf`, lists of types and plain references."""
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH or len(schema) > _MAX_KEYWORDS:
        return [{}]
    schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    reference = schema["$ref"] if isinstance(schema.get("$ref"), str) else ""
    if schema.keys() == {"$ref"} and (match := re.fullmatch(r"#/(\$defs|definitions)/(\w{1,200})", reference)):
        definitions = root.get(match[1])
        return _alternatives(definitions.get(match[2]) if isinstance(definitions, dict) else None, root, depth + 2)
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) and len(schema["anyOf"]) <= _MAX_BRANCHES:
        return [branch for each in schema["anyOf"] for branch in _alternatives(each, root, depth + 1)]
    if isinstance(schema.get("type"), list) and len(schema["type"]) <= _MAX_BRANCHES and "enum" not in schema:
        return [schema | {"type": name} for name in schema["type"]]
    return [schema]


def raw_string(schema: Any, root: dict[str, Any], tags: TaggedArguments) -> RawString | None:
    """Say whether a parameter's schema asks for nothing that unquoted text could break."""
    branches = _alternatives(schema, root)
    others = [branch for branch in branches if branch != {"type": "null"}]
    is_nullable = len(others) < len(branches)
    if others == [{"type": "string"}]:
        return RawString(None, is_nullable)
    if len(others) != 1 or others[0].get("type", "string") != "string" or others[0].keys() - {"type"} != {"enum"}:
        return None
    choices = others[0]["enum"]
    if not isinstance(choices, list) or not 0 < len(choices) <= _MAX_CHOICES:
        return None
    closer = trigger(tags.string.close)
    if all(isinstance(each, str) and each and each == each.strip() and closer not in each for each in choices):
        return RawString(tuple(choices), is_nullable)
    return None


def read_tagged_arguments(
    reader: TextReader, tags: TaggedArguments, schema: dict[str, Any], is_constrained: bool, emit: Emit
) -> Reading[None]:
    """Emit one call's arguments. A call that is cut off within a value leaves the object open."""
    properties = schema.get("properties")
    key_characters = re.compile(f"[^\n{re.escape(trigger(tags.string.open)[0])}]*")
    opener = tags.first_key
    separator = ""
    emit("{")
    while (start := (yield from reader.marker_end([opener]))) is not None:
        if not trigger(opener) and (yield from reader.peek(start)) in "})<":
            break
        end = yield from reader.run_end(key_characters, start)
        key = reader.ahead(start, end).strip()
        reader.take(end)
        emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        parameter = properties.get(key) if isinstance(properties, dict) else None
        is_whole = yield from _read_value(reader, tags, parameter, schema, is_constrained, emit)
        if not is_whole:
            return
        opener = tags.next_key
        separator = ", "
    emit("}")


def _read_value(
    reader: TextReader, tags: TaggedArguments, parameter: Any, root: dict[str, Any], is_constrained: bool, emit: Emit
) -> Reading[bool]:
    """Emit one value, and return whether it reached its end."""
    is_string = yield from reader.accept_marker(tags.string.open)
    if not is_string:
        yield from reader.skip_closer(tags.other.open)
    elif not tags.marks_strings:
        raw = raw_string(parameter, root, tags)
        is_string = raw is not None
        if raw and raw.is_nullable:
            nulls = [f"{null} {tags.other.close}" for null in ("null", "None")]
            is_string = (yield from reader.marker_end(nulls)) is None
    if is_string:
        emit('"')
        is_whole = yield from _read_to(reader, tags.string.close, lambda text: emit(_quoted(text)[1:-1]))
        if is_whole:
            emit('"')
        return is_whole

    parts: list[str] = []
    if not trigger(tags.other.close):  # The value is JSON, but for its quotes and its bare keys.
        yield from reader.json_value(parts.append, quote=trigger(tags.string.close))
        emit(_as_json(_STRING_OR_BARE_KEY.sub(_quote_key, "".join(parts)), None))
        return bool((yield from reader.peek()))
    is_json = is_constrained and parameter is not None
    if is_json and (yield from reader.peek((yield from reader.run_end(WHITESPACE)))) in ('"', "[", "{"):
        yield from reader.json_value(parts.append)  # A string within it may hold the closing marker.
    is_whole = yield from _read_to(reader, tags.other.close, parts.append)
    emit(_as_json("".join(parts), None if is_constrained else _alternatives(parameter, root)))
    return is_whole


def _read_to(reader: TextReader, marker: str, emit: Emit) -> Reading[bool]:
    closer = trigger(marker)
    with_space = marker[: marker.index(closer)] + closer
    found = yield from reader.until([with_space, closer], emit)
    reader.take(len(found))
    yield from reader.skip_closer(after_trigger(marker))
    return bool(found)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _quote_key(match: re.Match[str]) -> str:
    return _quoted(match[1]) + ":" if match[2] else match[0]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def _as_json(text: str, branches: list[dict[str, Any]] | None) -> str:
    """Return a value as JSON. Templates write values as JSON, as Python does, or as unquoted strings."""
    types = {branch["type"] if isinstance(branch.get("type"), str) else "" for branch in branches or ()}
    if types and types <= {"string", "null"} and ("null" not in types or text not in ("null", "None")):
        return _quoted(text)
    try:
        json.loads(text, parse_constant=_refuse_constant)
        return text.strip()
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(text.strip()), allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _quoted(text)
