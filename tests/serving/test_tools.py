"""Tools and structured output on every route, through the stock clients."""

import contextlib
import functools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import Response, ResponseStreamEvent
from typer.testing import CliRunner

from swarm.cli.main import app
from swarm.web.api.errors import ApiError
from swarm.web.responses.store import LIFETIME_SECONDS, ResponseStore, StoredResponse
from tests.support.random_schemas import assert_fits, random_object_schema
from tests.support.serving_swarm import Serving
from tests.support.tool_serving import (
    BIAS,
    CONTEXT,
    TOKENIZER,
    WEATHER,
    anthropic_client,
    openai_client,
    prompt_tokens,
    save_tool_model,
)
from tests.support.training_swarm import Fault, eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
QUESTION = [{"role": "user", "content": "Weather?"}]
FUNCTION = {"name": "weather", "description": "Looks it up", "parameters": WEATHER}
TOOLS = [{"type": "function", "function": FUNCTION}]
STEERED = {"seed": 1, "logit_bias": BIAS}
# The same exchange in the form that templates take, for each API's form to be compared with.
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Two cities.",
        "tool_calls": [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Ulm", "Köln")],
    },
    {"role": "tool", "content": "Rain"},
    {"role": "tool", "content": "Sun"},
]


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    degrees: int = pydantic.Field(ge=-40, le=50)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("tools") / "model")


@pytest.fixture(scope="module")
def serving(name, tmp_path_factory):
    with Serving(name, tmp_path_factory.mktemp("state"), [4], api={"max_requests": 8}) as serving:
        yield serving


@pytest.fixture
def client(serving):
    yield openai_client(serving)
    assert eventually(lambda: serving.api.services.callers.running_prompts == 0)


@pytest.fixture
def claude(serving):
    return anthropic_client(serving)


# Chat completions.


def random_request(seed):
    rng = random.Random(seed)
    schemas = {name: random_object_schema(rng) for name in ("get", "put", "answer")}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schemas[name], "strict": True}}
        for name in ("get", "put")
    ]
    answer = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schemas["answer"]}}}
    fields = [
        answer,
        {"tools": tools, "tool_choice": "required"},
        {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "put"}}},
        {"tools": tools} | answer,
    ][seed % 4]
    return {
        "model": "model",
        "messages": QUESTION,
        "max_tokens": 200,
        "seed": seed,
        "logit_bias": BIAS,
    } | fields, schemas


def reply_to(client, request, stream, speculate):
    reply = client.chat.completions.create(**request, stream=stream, extra_body={"speculate": speculate})
    if stream:
        state = ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    (choice,) = reply.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, choice.finish_reason


def replies_to(client, seeds, stream, speculate):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda seed: reply_to(client, random_request(seed)[0], stream, speculate), seeds))


def test_every_reply_that_finishes_is_valid_and_is_the_same_streamed_speculated_and_after_failovers(
    client, name, tmp_path
):
    seeds = range(32)
    whole = replies_to(client, seeds, stream=False, speculate=0)
    for seed, (_, content, calls, finish_reason) in zip(seeds, whole, strict=True):
        request, schemas = random_request(seed)
        if finish_reason == "stop":
            assert "tool_choice" not in request
            assert_fits(content, schemas["answer"])
        if finish_reason == "tool_calls":
            assert calls and not content
            for called, arguments in calls:
                assert_fits(arguments, schemas[called])
            assert seed % 4 != 2 or [called for called, _ in calls] == ["put"]
    finish_reasons = [reply[3] for reply in whole]
    assert finish_reasons.count("stop") > 3 and finish_reasons.count("tool_calls") > 6
    assert any(reply[0] for reply in whole) and any(len(reply[2]) > 1 for reply in whole)

    faults = [Fault("decode", "kill", nth=30), Fault("decode", "kill", nth=45)]
    with Serving(name, tmp_path, [4, 4, 4], faults, api={}) as failing:
        assert replies_to(openai_client(failing), seeds, stream=True, speculate=4) == whole
        stats = failing.engine.stats
        assert stats.failovers and stats.accepted_draft_tokens and stats.rejected_draft_tokens


def test_the_clients_parse_gives_an_object_for_each_choice(client):
    reply = client.chat.completions.parse(model="model", messages=QUESTION, response_format=Forecast, n=4, **STEERED)
    assert all(isinstance(choice.message.parsed, Forecast) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-f]"}}, r"\d{3}-[a-f]"),
        ({"guided_choice": ["Grüß Gott", "Moin"]}, "Grüß Gott|Moin"),
        ({"guided_json": json.dumps({"enum": [1, None]})}, "1|null"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*\}"),
    ],
)
def test_vllms_fields_constrain_chats_and_completions(client, fields, pattern):
    options = {"model": "model", "max_tokens": 300, "extra_body": fields} | STEERED
    assert re.fullmatch(
        pattern, client.chat.completions.create(messages=QUESTION, **options).choices[0].message.content
    )
    assert re.fullmatch(pattern, client.completions.create(prompt="Say:", **options).choices[0].text)


def test_the_template_gets_names_null_content_options_and_a_message_to_continue(client):
    def count(messages, **fields):
        reply = client.chat.completions.create(model="model", messages=messages, max_tokens=1, extra_body=fields)
        return reply.usage.prompt_tokens

    calls = [
        {"id": id, "type": "function", "function": {"name": "weather", "arguments": '{"city":"Ulm"}'}} for id in "ab"
    ]
    called = {"role": "assistant", "content": None, "tool_calls": calls, "refusal": None}
    results = [
        {"role": "tool", "tool_call_id": id, "content": [{"type": "text", "text": "Rain", "id": "x"}]} for id in "ab"
    ]
    as_template = {"role": "assistant", "content": "", "tool_calls": HISTORY[2]["tool_calls"][:1] * 2}
    assert count([*QUESTION, called, *results], tools=TOOLS) == prompt_tokens(
        [*QUESTION, as_template, HISTORY[3], HISTORY[3]], TOOLS
    )
    plain = prompt_tokens(QUESTION)
    assert count([QUESTION[0] | {"name": "Ada"}]) == plain + len(" Ada")
    assert count(QUESTION, reasoning_effort="high", chat_template_kwargs={"mood": "calm"}) == plain + len("highcalm")
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert count(begun, continue_final_message=True) == prompt_tokens(begun, continue_final_message=True)


@pytest.mark.parametrize("padding", [0, 40_000], ids=["small", "read by a helper process"])
@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "grammar"),
        ({"guided_regex": "\ud800"}, "guided_regex", "surrogate"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not supported"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", '"x"'),
        ({"tools": [{"type": "custom"}]}, "tools.0.type", "function"),
    ],
)
def test_a_chat_that_cannot_be_honoured_is_refused_by_name(client, fields, param, cause, padding):
    body = json.dumps({"model": "model", "messages": QUESTION, "user": "x" * padding} | fields)
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        client.post("/chat/completions", cast_to=object, content=body.encode())
    assert refusal.value.param == param


# Responses.

CALLING = {"model": "model", "input": "Weather?", "tools": [{"type": "function"} | FUNCTION], "extra_body": STEERED}


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id", "parsed_arguments"}) for item in items]


def test_a_response_has_reasoning_and_calls_whole_and_streamed(client):
    whole = client.responses.create(**CALLING, tool_choice="required")
    Response.model_validate(whole.to_dict())
    reasoning, *calls = whole.output
    assert (whole.status, reasoning.type, calls[0].name) == ("completed", "reasoning", "weather")
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    for call in calls:
        assert_fits(call.arguments, WEATHER)

    events = list(client.responses.create(**CALLING, tool_choice="required", stream=True))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1].response.output) == without_ids(whole.output)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(deltas) > len(calls) and "".join(deltas) == "".join(call.arguments for call in calls)


def test_a_response_is_parsed_into_an_object_or_says_that_it_was_cut_off(client):
    with client.responses.stream(model="model", input="?", text_format=Forecast, extra_body=STEERED) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Forecast)
    cut = client.responses.create(**CALLING, tool_choice="required", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_input_items_become_the_templates_turns(client):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Two cities."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Ulm"}'},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": '{"city": "Köln"}'},
        {"type": "function_call_output", "call_id": "b", "output": "Sun"},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    ]
    fields = {"input": items, "instructions": "Be brief.", "include": ["reasoning.encrypted_content"]}
    reply = client.responses.create(**CALLING | fields, max_output_tokens=1)
    assert reply.usage.input_tokens == prompt_tokens(HISTORY, TOOLS)


def test_a_stored_response_is_continued_retrieved_and_deleted(client):
    first = client.responses.create(**CALLING, tool_choice={"type": "function", "name": "weather"})
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}

    def follow(items, **fields):
        return client.responses.create(**CALLING | {"input": items}, max_output_tokens=9, **fields)

    resent = follow([*QUESTION, *first.output, result], store=False)
    continued = follow([result], previous_response_id=first.id)
    referring = follow([*QUESTION, *({"type": "item_reference", "id": item.id} for item in first.output), result])
    assert resent.usage.input_tokens == continued.usage.input_tokens == referring.usage.input_tokens
    assert without_ids(resent.output) == without_ids(continued.output) == without_ids(referring.output)

    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    third = follow(QUESTION, previous_response_id=continued.id)
    resent_again = follow([*QUESTION, *first.output, result, *continued.output, *QUESTION])
    assert third.usage.input_tokens == resent_again.usage.input_tokens > continued.usage.input_tokens
    for missing in (first.id, resent.id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(missing)
        with pytest.raises(openai.NotFoundError, match=missing):
            follow([result], previous_response_id=missing)


def test_the_store_expires_and_takes_room_from_whoever_holds_the_most():
    now = 0
    entry = StoredResponse("[]", "{}")
    store = ResponseStore(4 * entry.size, lambda: now)

    def has(owner, response_id):
        try:
            return store.get(owner, response_id) == entry
        except ApiError:
            return False

    store.put("quiet", "first", entry)
    now = 10
    for index in range(9):
        store.put("busy", str(index), entry)
    assert [has("busy", str(index)) for index in range(5, 9)] == [False, True, True, True]
    assert has("quiet", "first") and not has("busy", "first")
    now = LIFETIME_SECONDS
    assert not has("quiet", "first") and has("busy", "8")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, 400, "'web_search' is not supported"),
        ({"background": True}, 400, "background is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "input_image"),
        ({"input": [{"role": "user"}]}, 400, "needs content"),
        ({"tool_choice": {"type": "allowed_tools", "tools": []}}, 400, "allows no tool"),
        ({"text": {"format": {"type": "text", "name": "x" * (3 << 20)}}}, 413, "2,097,152 bytes"),
        ({"input": [{"type": "computer_call"}]}, 400, "computer_call"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, 404, "msg_1"),
        ({"input": "x" * CONTEXT}, 400, "maximum context length"),
        ({"input": "x" * (17 << 20)}, 413, "16 MiB"),
        ({"temperature": 3}, 400, "temperature"),
        ({"model": "gpt-4"}, 404, "no model 'gpt-4'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_response_that_cannot_be_made_is_refused_by_name(client, fields, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        client.responses.create(**CALLING | fields)
    assert refusal.value.status_code == status


# Anthropic's messages.

ASKING = {"model": "model", "messages": QUESTION}
CLAUDE_TOOLS = [{"name": "weather", "description": "Looks it up", "input_schema": WEATHER}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def test_a_message_has_thinking_and_tool_use_whole_and_streamed(claude):
    request = ASKING | {"tools": CLAUDE_TOOLS, "tool_choice": {"type": "any"}, "max_tokens": 32_000}
    whole = claude.messages.create(**request, thinking=THINKING, extra_body=STEERED)
    anthropic.types.Message.model_validate(whole.to_dict())
    assert (whole.stop_reason, whole.content[0].type, whole.content[1].type) == ("tool_use", "thinking", "tool_use")
    assert_fits(json.dumps(whole.content[1].input), WEATHER)
    assert whole.usage.input_tokens + whole.usage.cache_read_input_tokens == prompt_tokens(QUESTION, TOOLS)
    with claude.messages.stream(**request, thinking=THINKING, extra_body=STEERED) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed.content) == without_ids(whole.content)
    assert (streamed.stop_reason, streamed.usage.output_tokens) == ("tool_use", whole.usage.output_tokens)
    assert {block.type for block in claude.messages.create(**request, extra_body=STEERED).content} == {"tool_use"}


def test_a_message_says_why_it_stopped(claude):
    only_a = {"logit_bias": {TOKENIZER.convert_tokens_to_ids("a"): 100}}
    cut = claude.messages.create(**ASKING, max_tokens=3, extra_body=only_a)
    assert (cut.stop_reason, cut.content[0].text) == ("max_tokens", "aaa")
    stopped = claude.messages.create(**ASKING, max_tokens=9, stop_sequences=["aa"], extra_body=only_a)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "aa")
    answer = {"format": {"type": "json_schema", "schema": WEATHER}}
    ended = claude.messages.create(**ASKING, max_tokens=99, output_config=answer, extra_body=STEERED)
    assert ended.stop_reason == "end_turn"
    assert_fits(ended.content[0].text, WEATHER)


def test_what_a_coding_agent_sends_becomes_the_templates_turns(claude):
    cached = {"cache_control": {"type": "ephemeral"}}
    uses = [{"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}} for city in ("Ulm", "Köln")]
    results = [
        {"type": "tool_result", "tool_use_id": "Ulm", "content": "Rain", "is_error": False},
        {"type": "tool_result", "tool_use_id": "Köln", "content": [{"type": "text", "text": "Sun"}]} | cached,
    ]
    thought = {"type": "thinking", "thinking": "Two cities.", "signature": ""}
    request = {
        "model": "model",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=123"},
            {"type": "text", "text": "Be brief."} | cached,
        ],
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": [thought, {"type": "text", "text": "Wait."}, *uses]},
            {"role": "user", "content": results},
        ],
        "tools": [CLAUDE_TOOLS[0] | cached],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["interleaved-thinking-2025-05-14"],
    }
    expected = prompt_tokens(HISTORY, TOOLS)
    assert claude.beta.messages.count_tokens(**request).input_tokens == expected
    usage = claude.beta.messages.create(**request, max_tokens=1, metadata={"user_id": "u"}).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == expected

    begun = [{"role": "user", "content": "x" * 40_000}, {"role": "assistant", "content": "It is"}]
    counted = claude.messages.count_tokens(model="model", messages=begun)
    assert counted.input_tokens == prompt_tokens(begun, continue_final_message=True)


@pytest.mark.parametrize(
    ("fields", "status", "error_type", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "invalid_request_error", "image"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "bash_20250124"),
        ({"system": "x" * CONTEXT}, 400, "invalid_request_error", "prompt is too long"),
        ({"system": "x" * (17 << 20)}, 413, "request_too_large", "16 MiB"),
        ({"model": "claude"}, 404, "not_found_error", "there is model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_have_anthropics_shape(claude, fields, status, error_type, cause):
    with pytest.raises(anthropic.APIStatusError, match=cause) as refusal:
        claude.messages.create(**ASKING | fields, max_tokens=1)
    assert refusal.value.status_code == status
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", error_type)


# Every route.


def damaged(value, rng):
    """A copy in which one value, at any depth, has been replaced or left out."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice([None, True, -1, 1e999, "", "\ud800", "\0", "{", [], [[]], [{}], {}, {"type": []}, {"": 0}])
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged(value[key], rng)
    return copy


def damaged_bodies(seeds):
    answer = {"type": "json_schema", "schema": WEATHER}
    call = {"name": "weather", "arguments": '{"city": "Ulm"}'}
    parts = [{"type": "text", "text": "Rain"}]
    bodies = {
        "/chat/completions": {
            "messages": [
                {"role": "assistant", "content": parts, "tool_calls": [{"id": "a", "function": call}] * 2},
                {"role": "tool", "tool_call_id": "a", "content": parts},
            ],
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
            "response_format": answer,
            "chat_template_kwargs": {"mood": "calm"},
        },
        "/responses": {
            "input": [
                {"type": "reasoning", "summary": parts},
                {"type": "function_call", "call_id": "a"} | call,
                {"type": "function_call_output", "call_id": "a", "output": parts},
            ],
            "tools": CALLING["tools"],
            "tool_choice": {"type": "function", "name": "weather"},
            "text": {"format": answer},
        },
        "/messages": {
            "system": parts,
            "messages": [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {"a": 1}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]},
            ],
            "tools": CLAUDE_TOOLS,
            "tool_choice": {"type": "any"},
            "output_config": {"format": answer},
        },
    }
    for seed in seeds:
        for path, body in bodies.items():
            if isinstance(fields := damaged(body, random.Random(seed)), dict):
                yield path, fields | {"model": "model", "max_output_tokens" if "input" in body else "max_tokens": 1}


def test_a_damaged_body_is_answered_or_refused_and_is_never_a_server_error(client):
    refusals = 0
    for path, body in damaged_bodies(range(80)):
        try:
            client.post(path, cast_to=object, content=json.dumps(body).encode())
        except openai.BadRequestError:
            refusals += 1
    assert 50 < refusals < 220


def test_every_route_needs_a_key(serving, client):
    stored = client.responses.create(input="?", max_output_tokens=1)
    responses = openai_client(serving, api_key="wrong").responses
    messages = anthropic_client(serving, api_key="wrong").messages
    for attempt in (
        lambda: responses.create(model="model", input="?"),
        lambda: responses.retrieve(stored.id),
        lambda: responses.delete(stored.id),
        lambda: messages.create(**ASKING, max_tokens=1),
        lambda: messages.count_tokens(**ASKING),
    ):
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            attempt()
    assert client.responses.retrieve(stored.id) == stored


def new_key(serving, name, *limits):
    result = CliRunner().invoke(
        app, ["key", "create", name, *limits, "--state", str(serving.folder / "state"), "--json"]
    )
    key = json.loads(result.stdout)["key"]
    eventually(lambda: is_accepted(openai_client(serving, api_key=key)))
    return key


def is_accepted(client):
    with contextlib.suppress(openai.AuthenticationError):
        return bool(client.models.list().data)


def test_a_stored_response_is_invisible_to_other_keys(serving, client):
    ada, bob = (openai_client(serving, api_key=new_key(serving, name)) for name in ("ada", "bob"))
    short = {"model": "model", "max_output_tokens": 1}
    stored = ada.responses.create(input="A secret", **short)
    for other in (bob.responses, client.responses):
        for attempt in (
            functools.partial(other.retrieve, stored.id),
            functools.partial(other.delete, stored.id),
            functools.partial(other.create, input="?", previous_response_id=stored.id, **short),
            functools.partial(other.create, input=[{"type": "item_reference", "id": stored.output[0].id}], **short),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
    assert ada.responses.retrieve(stored.id) == stored


def test_a_keys_limits_hold_on_every_route_that_generates(serving):
    def assert_refused(key):
        with pytest.raises(openai.RateLimitError):
            openai_client(serving, api_key=key).responses.create(model="model", input="?")
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            anthropic_client(serving, api_key=key).messages.create(**ASKING, max_tokens=1)

    key = new_key(serving, "single", "--concurrency", "1")
    endless = {"model": "model", "max_tokens": CONTEXT - 9, "extra_body": {"ignore_eos": True, "speculate": 0}}
    with openai_client(serving, api_key=key).completions.create(prompt="a", stream=True, **endless):
        assert_refused(key)

    key = new_key(serving, "frugal", "--token-rate", "10")
    openai_client(serving, api_key=key).responses.create(**CALLING, tool_choice="required", max_output_tokens=9)
    assert_refused(key)
