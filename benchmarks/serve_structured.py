"""Tokens a second for 8 streams under a JSON Schema, against the same streams with no constraint.

python -m benchmarks.serve_structured [--rounds N] [--speculate N]

The two take turns, on new prompts every time, and the ratio is the median over the rounds. Each stream has a schema of
its own, so compiling is part of the time. A schema asks for more records than fit, so every stream has the same length.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic_core

from benchmarks.common import report, spread
from benchmarks.serve_faults import MODEL, serving

STREAMS = 8
TOKENS = 96
_numbers = itertools.count(1000)


def schema_for(number):
    fields = {
        "id": {"type": "integer", "minimum": 0, "maximum": number},
        "name": {"type": "string", "maxLength": 30},
        "role": {"enum": ["student", "teacher", "visitor"]},
        "born": {"type": "string", "format": "date"},
        "motto": {"type": "string"},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": TOKENS}


def stream(client, options, is_constrained):
    number = next(_numbers)
    schema = schema_for(number)
    extra = {"structured_outputs": {"json": schema}} if is_constrained else {"ignore_eos": True}
    chunks = client.completions.create(
        model=MODEL,
        prompt=f"{number}. The people of a school, as JSON:\n",
        max_tokens=TOKENS,
        seed=number,
        temperature=0.7,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=extra | {"speculate": options.speculate},
    )
    *pieces, last = chunks
    assert last.usage.completion_tokens == TOKENS
    return "".join(piece.choices[0].text for piece in pieces), schema


def tokens_per_second(client, options, is_constrained):
    with ThreadPoolExecutor(STREAMS) as pool:
        started = time.perf_counter()
        replies = list(pool.map(lambda _: stream(client, options, is_constrained), range(STREAMS)))
        seconds = time.perf_counter() - started
    if is_constrained:
        for text, schema in replies:
            for record in pydantic_core.from_json(text, allow_partial=True)[:-1]:
                jsonschema.validate(record, schema["items"])
    return STREAMS * TOKENS / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--speculate", type=int, default=0)
    options = parser.parse_args()
    with serving(2) as command:
        client = openai.OpenAI(base_url=command.listening["http"] + "/v1", api_key=command.listening["http_token"])
        tokens_per_second(client, options, True)
        rounds = [[tokens_per_second(client, options, each) for each in (False, True)] for _ in range(options.rounds)]
    ratios = [constrained / free for free, constrained in rounds]
    report(f"{STREAMS} streams with no constraint, tokens/s", f"{statistics.median(each[0] for each in rounds):.0f}")
    report(f"{STREAMS} streams under a schema, tokens/s", f"{statistics.median(each[1] for each in rounds):.0f}")
    report("under a schema / with no constraint", f"{statistics.median(ratios):.2f}x", f"target 0.9x; {spread(ratios)}")


if __name__ == "__main__":
    main()
