"""The limits on schemas, regular expressions and choices. They are checked before llguidance sees any of these."""

import json
from typing import Any

from swarm.web.chat.requests import BadField, OutputFormat

# llguidance recurses for each property and each reference, and a stack overflow would end the process. At this many
# values, the worst schemas that we know need less than a quarter of the stack.
MAX_SCHEMA_VALUES = 20_000
COMPILER_STACK_BYTES = 512 << 20
MAX_PROPERTIES = 2_000  # The time to compile an object grows with their square.
MAX_SCHEMA_DEPTH = 64
MAX_CHARACTERS = 250_000
MAX_REGEX_CHARACTERS = 10_000


def check_schema(schema: Any, param: str, times: int = 1) -> None:
    """Raises BadField if a JSON value is larger than a number of `times` the limit for one schema."""
    level = [schema]
    values = characters = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                required = value.get("required")
                if max(len(value), len(required) if isinstance(required, list) else 0) > MAX_PROPERTIES:
                    raise BadField(param, f"it has an object with more than {MAX_PROPERTIES:,} properties")
                characters += sum(map(len, value))
                below += value.values()
            elif isinstance(value, list):
                below += value
            elif isinstance(value, str):
                characters += len(value)
        values += len(below)
        if values > times * MAX_SCHEMA_VALUES:
            raise BadField(param, f"it has more than {times * MAX_SCHEMA_VALUES:,} values")
        if characters > times * MAX_CHARACTERS:
            raise BadField(param, f"it has more than {times * MAX_CHARACTERS:,} characters")
        if not below:
            return _check_is_json(schema, param)
        level = below
    raise BadField(param, f"it is nested more than {MAX_SCHEMA_DEPTH} deep")


def _check_is_json(value: Any, param: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise BadField(param, "it holds NaN, an infinity or half of a surrogate pair") from None


def check_output(output: OutputFormat) -> None:
    if output.kind == "regex" and len(output.value) > MAX_REGEX_CHARACTERS:
        raise BadField(output.param, f"it has more than {MAX_REGEX_CHARACTERS:,} characters")
    check_schema(output.value, output.param)
