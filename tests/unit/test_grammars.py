"""A random walk through a grammar's masks stands for any model: whatever it writes must parse and fit."""

import asyncio
import json
import random
import re
import threading

import numpy as np
import pytest

from swarm.errors import BadCall
from swarm.web.chat.requests import BadField, ChatRequest, OutputFormat, Tool
from tests.support.random_schemas import assert_fits, random_object_schema
from tests.support.tool_templates import FAMILIES, chat_model, written

QUESTION = {"role": "user", "content": "?"}
# The walk likes to spell out markers, which a grammar must not let pass for text.
SNIPPETS = "</think>", "<tool_call>", "</parameter>", "</arg_value>", '<|"|>', "[TOOL_CALLS]", "</d:parameter>", "null"
SNIPPETS += "<d:calls>", "<|end|>", "<|calls_begin|>", "<|tool_call>", '"', "}", "]", "\n", ", ", '{"name": "'


def compiled(family, **fields):
    model = chat_model(*FAMILIES[family][:2])
    prepared = model.preparer.prepare(ChatRequest([QUESTION], **fields))
    return model, prepared, asyncio.run(model.compiler.constraint(prepared))


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def walk(model, constraint, rng, limit=1500):
    """The text of a reply, or None if it did not end."""
    vocabulary = model.tokenizer.get_vocab()
    tokens, wish = [], []
    for _ in range(limit):
        options = allowed(constraint.masks(tokens[-1:], [])[0])
        if not wish and rng.random() < 0.4:
            wish = [vocabulary[{"\n": "Ċ", " ": "Ġ"}.get(each, each)] for each in rng.choice(SNIPPETS)]
        controls = [token for token in options if token >= 256]
        if wish and wish[0] in options:
            token = wish.pop(0)
        else:
            wish = []
            token = rng.choice(controls if controls and rng.random() < 0.2 else options)
        if token in model.end_tokens:
            return model.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
        tokens.append(token)
    return None


def check_walks(family, seeds):
    """Return how many replies were answers, and how many calls there were."""
    answers = call_count = 0
    for seed in seeds:
        rng = random.Random(f"{family} {seed}")
        schemas = {name: random_object_schema(rng) for name in ("get", "get_all")}
        tools = [Tool(name, None, schema, strict=True) for name, schema in schemas.items()]
        output = OutputFormat("json", random_object_schema(rng))
        fields = rng.choice(
            [
                {"output": output},
                {"tools": tools},
                {"tools": tools, "output": output},
                {"tools": tools, "tool_choice": "required"},
                {"tools": tools, "tool_choice": "required", "allowed_tools": ["get"], "parallel_calls": False},
            ]
        )
        model, prepared, make_constraint = compiled(family, **fields)
        text = walk(model, make_constraint(), rng)
        if text is None:
            continue
        parser = prepared.new_parser()
        parser.feed(text, is_last=True)
        reply = parser.reply
        for name, arguments in reply.calls:
            assert_fits(arguments, schemas[name])
        if "tool_choice" in fields:
            assert reply.calls and not reply.content, (seed, text)
        if "allowed_tools" in fields:
            assert [name for name, _ in reply.calls] == ["get"]
        if "output" in fields and not reply.calls:
            assert_fits(reply.content, output.value)
            answers += 1
        call_count += len(reply.calls)
    return answers, call_count


@pytest.mark.parametrize("family", FAMILIES)
def test_every_reply_that_ends_is_valid(family):
    answers, call_count = check_walks(family, range(50))
    assert answers and call_count > 4


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"harmony", "mistral", "mistral-nemo"}))
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_the_grammar_allows_calls_as_the_template_writes_them(family, tool_choice):
    properties = {"city": {"type": "string"}, "skipped": {}, "unit": {"enum": ["C", "F"]}, "days": {"type": "integer"}}
    tools = [Tool("get", None, {"type": "object", "properties": properties}, strict=True)]
    model, prepared, make_constraint = compiled(family, tools=tools, tool_choice=tool_choice)
    call = {"function": {"name": "get", "arguments": {"city": 'A "b"', "unit": "C", "days": 2}}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    turn["tool_calls"] = [call] * (2 if FAMILIES[family].is_parallel else 1)
    tokens = model.tokenizer.encode(written(model, prepared.prompt, turn))
    masks = make_constraint().masks([], tokens)
    assert model.tokenizer.decode(tokens[: len(masks) - 1]) == model.tokenizer.decode(tokens)
    assert set(model.end_tokens) <= set(allowed(masks[-1]))


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "harmony"])
@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (OutputFormat("regex", r"\s?\d{2}/[é\"]+\n"), r"\s?[0-9]{2}/[é\"]+\n"),
        (OutputFormat("regex", "^(a|b)$"), "a|b"),
        (OutputFormat("choice", ["yes", "yes!", ' a"\\😀\n']), 'yes!?| a"\\\\😀\n'),
    ],
)
def test_patterns_and_choices_hold_after_reasoning(family, output, pattern):
    model, prepared, make_constraint = compiled(family, output=output)
    for seed in range(8):
        parser = prepared.new_parser()
        parser.feed(walk(model, make_constraint(), random.Random(seed)), is_last=True)
        assert re.fullmatch(pattern, parser.reply.content)


def test_masks_follow_a_draft_without_taking_it_in():
    model, _, make_constraint = compiled("hermes", output=OutputFormat("regex", "ab[cd]"))
    a, b, c, d = model.tokenizer.encode("abcd")
    end = sorted(model.end_tokens)
    constraint = make_constraint()
    assert [allowed(mask) for mask in constraint.masks([], [a, b, a, c])] == [[a], [b], [c, d]]
    assert [allowed(mask) for mask in constraint.masks([a], [b, c, end[0], a])] == [[b], [c, d], end]
    assert [allowed(mask) for mask in make_constraint().masks([], [])] == [[a]]
    with pytest.raises(BadCall, match="cannot follow its grammar"):
        constraint.masks([d], [])


A = {"type": "object", "properties": {"a": {"const": 1}}}


@pytest.mark.parametrize(
    ("schema", "allows_more"),
    [
        (A, False),
        ({"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": A}}, False),
        (A | {"additionalProperties": True}, True),
        (A | {"required": ["b"]}, True),
        ({"allOf": [A, {"properties": {"b": {}}}]}, True),
        ({"type": "object"}, True),
    ],
)
def test_unlisted_properties_come_only_where_a_schema_invites_them(schema, allows_more):
    model, _, make_constraint = compiled("hermes", output=OutputFormat("json", schema))
    tokens = model.tokenizer.encode('{"a": 1, "b": 2}')
    assert (len(make_constraint().masks([], tokens)) > len(tokens)) == allows_more


def chain(length):
    definitions = {f"d{index}": {"properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}} for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json", {"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        ("json", {"type": "string", "format": "colour"}, "format: colour"),
        ("json", {"oneOf": [{"type": "string"}, {"maxLength": 2}]}, "use anyOf"),
        ("json", {"type": "string", "minLength": 3, "maxLength": 1}, "minLength"),
        ("json", {"$ref": "#/$defs/missing"}, "missing"),
        ("json", {"$ref": "#"}, "no text"),
        ("json", {"enum": list(range(20_000))}, "20,000 values"),
        ("json", {"required": list(map(str, range(2001)))}, "2,000 properties"),
        ("json", {"const": "x" * 250_000}, "250,000 characters"),
        ("json", json.loads('{"items":' * 70 + "{}" + "}" * 70), "64 deep"),
        ("regex", "(a", "unclosed"),
        ("regex", "(?=a)", "look-around"),
        ("regex", "a" * 10_001, "10,000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(kind, value, cause):
    with pytest.raises(BadField, match=f"^response_format: .*{cause}") as refusal:
        compiled("hermes", output=OutputFormat(kind, value))
    assert "%json" not in str(refusal.value)


def test_a_long_chain_of_references_compiles():
    """On a usual stack, this ends the process."""
    model, _, make_constraint = compiled("hermes", output=OutputFormat("json", chain(1990)))
    assert model.tokenizer.encode("{")[0] in allowed(make_constraint().masks([], [])[0])


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "gemma4"])
def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(family):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(BadField, match=r"tools: the parameters of tag: .*uniqueItems"):
        compiled(family, tools=[Tool("other"), Tool("tag", None, schema, strict=True)])
    model, prepared, make_constraint = compiled(family, tools=[Tool("tag", None, schema)], tool_choice="required")
    texts = [walk(model, make_constraint(), random.Random(seed)) for seed in range(6)]
    assert any(texts)
    for text in filter(None, texts):
        parser = prepared.new_parser()
        parser.feed(text, is_last=True)
        assert {type(json.loads(arguments)) for _, arguments in parser.reply.calls} == {dict}


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_a_tool_that_lists_no_parameters_can_get_any(family):
    model, prepared, make_constraint = compiled(family, tools=[Tool("get", None, {"type": "object"}, strict=True)])
    call = {"function": {"name": "get", "arguments": {"any": '["x'}}}
    text = written(model, prepared.prompt, {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]})
    tokens = model.tokenizer.encode(text)
    assert len(make_constraint().masks([], tokens)) > len(tokens)
    parser = prepared.new_parser()
    parser.feed(text, is_last=True)
    assert json.loads(parser.reply.calls[0].arguments) == call["function"]["arguments"]


def test_tools_that_promise_nothing_need_no_grammar():
    preparer = chat_model(*FAMILIES["hermes"][:2]).preparer
    assert not preparer.prepare(ChatRequest([QUESTION], [Tool("get")])).is_constrained


def test_an_owner_that_gives_up_and_retries_never_takes_every_thread(monkeypatch):
    compiler = chat_model(*FAMILIES["hermes"][:2]).compiler
    may_end = threading.Event()
    monkeypatch.setattr(compiler, "_compile", lambda chat: chat.output.value == "quick" or may_end.wait())

    async def scenario():
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(compiler.constraint(OutputFormat("regex", "slow"), "busy"), 0.05)
        return await asyncio.wait_for(compiler.constraint(OutputFormat("regex", "quick"), "other"), 60)

    try:
        assert asyncio.run(scenario())
    finally:
        may_end.set()
