"""The front end's fields, routes, limits and metrics, on one swarm."""

import http.client
import json
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import jsonschema
import pytest
import torch

from swarm.errors import InputError
from swarm.web.api import bodies, reply_writer
from swarm.web.api.offload import SMALL_BYTES
from swarm.web.endpoints import all_endpoints
from swarm.web.openai import choice_formatter, preprocess
from tests.serving.test_openai import GREEDY, MESSAGES, TOKENIZER, expected, save_model
from tests.support.front_ends import Api, front_end_for
from tests.support.serving_swarm import Serving, load_local
from tests.support.training_swarm import DEADLINE, eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
CONTEXT = 2048
CHAT = GREEDY | {"messages": MESSAGES}
LETTERS = dict.fromkeys(TOKENIZER.encode("abcdefgh"), 50)
POSTS = [endpoint for endpoint in all_endpoints() if endpoint.request_type]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("front") / "model", max_position_embeddings=CONTEXT, num_hidden_layers=2)


@pytest.fixture(scope="module")
def local(name):
    return load_local(name)


@pytest.fixture(scope="module")
def serving(name, tmp_path_factory):
    with Serving(name, tmp_path_factory.mktemp("state"), [2], api={"max_requests": 16}) as serving:
        yield serving


@pytest.fixture
def api(serving):
    api = Api.of(serving.events.wait("listening"))
    yield api
    assert eventually(lambda: api.metric("swarm_api_prompts") == 0)


def complete(api, prompt="a", **fields):
    answer = api.call("/v1/completions", GREEDY | {"prompt": prompt} | fields)
    assert answer.status == 200, answer.text
    return answer.json


def text_of(api, prompt="a", **fields):
    return complete(api, prompt, **fields)["choices"][0]["text"]


def events_of(text):
    *events, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def padded(body):
    """The same request, at a size that a helper process takes."""
    return json.dumps(body).encode() + b" " * SMALL_BYTES


# Fields.


def test_fields_that_change_no_result_are_accepted(api):
    plain = api.client.chat.completions.create(**CHAT).choices[0].message.content
    fields = {"metadata": {"a": "b"}, "service_tier": "auto", "store": True, "user": "u", "prompt_cache_key": "k"}
    fields |= {"prediction": {"type": "content", "content": "x"}, "modalities": ["text"], "verbosity": "medium"}
    fields |= dict.fromkeys(["stop", "seed", "n", "logit_bias", "audio", "top_logprobs", "tools", "response_format"])
    parts = [{"type": "text", "text": "Grüß"}, {"type": "text", "text": " Gott"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    chunks = api.client.chat.completions.create(
        **GREEDY, **fields, messages=messages, stream=True, stream_options={"include_usage": None}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt": [1 << 70]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt.0"),
        ({"prompt": ["a"] * 17}, "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, fields, param):
    body = GREEDY | {"prompt": "a"} | fields
    for answer in (api.call("/v1/completions", body), api.call("/v1/completions", padded(body))):
        assert (answer.status, answer.json["error"]["param"]) == (400, param)


def test_the_repetition_penalty_is_that_of_transformers(api, local):
    ids = torch.tensor([TOKENIZER.encode("abab")])
    new = local.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, repetition_penalty=3.0)[0, 4:]
    penalized = text_of(api, "abab", max_tokens=40, repetition_penalty=3)
    assert penalized == TOKENIZER.decode(new, skip_special_tokens=True) != expected(local, "abab", 40)


def test_min_tokens_stop_ids_and_kept_stops(api):
    ended = complete(api, logit_bias={TOKENIZER.eos_token_id: 100}, min_tokens=5)
    assert (ended["usage"]["completion_tokens"], ended["choices"][0]["finish_reason"]) == (6, "stop")
    sampled = {"logit_bias": LETTERS, "temperature": 1, "seed": 3, "max_tokens": 30}
    text = text_of(api, **sampled)
    before = text.partition(text[9])[0]
    assert text_of(api, **sampled, stop_token_ids=TOKENIZER.encode(text[9]), ignore_eos=True) == before
    assert text_of(api, **sampled, stop=text[9], include_stop_str_in_output=True) == before + text[9]
    special = {"logit_bias": dict.fromkeys(TOKENIZER.encode("<|start|>"), 100), "max_tokens": 2}
    assert (text_of(api, **special), text_of(api, **special, skip_special_tokens=False)) == ("", "<|start|>" * 2)


def test_a_reply_stops_at_an_end_of_turn_that_is_no_eos_token(api):
    (end_of_turn,) = TOKENIZER.encode("<|end|>")
    assert end_of_turn != TOKENIZER.eos_token_id
    reply = api.client.chat.completions.create(**CHAT, logit_bias={end_of_turn: 100})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_prompt_logprobs_are_the_local_models(api, local):
    ids = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    table = local(torch.tensor([ids])).logits[0].log_softmax(1)
    of_completion = complete(api, ids, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    of_chat = api.call("/v1/chat/completions", CHAT | {"prompt_logprobs": 2}).json["prompt_logprobs"]
    for first, *places in (of_completion, of_chat):
        assert first is None
        for row, token, place in zip(table[:-1], ids[1:], places, strict=True):
            best = row.topk(2).indices.tolist()
            wanted = {str(id): row[id].item() for id in (token, *best)}
            assert {id: entry["logprob"] for id, entry in place.items()} == pytest.approx(wanted, abs=1e-4)
            assert [place[str(id)]["rank"] for id in best] == [1, 2]


def test_a_part_of_a_character_has_its_own_bytes(api):
    echoed = complete(api, "a😀b", echo=True, logprobs=20, max_tokens=0)["choices"][0]
    assert echoed["text"] == "".join(echoed["logprobs"]["tokens"]) == "a😀b"
    assert echoed["logprobs"]["text_offset"] == [0, 1, 1, 1, 1, 2]
    assert all(len(top) >= 20 for top in echoed["logprobs"]["top_logprobs"][1:])
    sampled = {"logit_bias": dict.fromkeys(TOKENIZER.encode("é"), 50), "temperature": 1, "seed": 0, "top_logprobs": 20}
    (choice,) = api.client.chat.completions.create(**CHAT | sampled).choices
    data = [bytes(entry.bytes) for entry in choice.logprobs.content]
    assert set(data) == {b"\xc3", b"\xa9"} and b"".join(data).decode(errors="replace") == choice.message.content
    assert all(len({tuple(top.bytes) for top in entry.top_logprobs}) == 20 for entry in choice.logprobs.content)


def test_generation_config_sets_defaults_unless_it_is_turned_off(api, serving, name, tmp_path):
    folder = shutil.copytree(name, tmp_path / "model")
    own = {"top_k": 3, "temperature": 1.7, "repetition_penalty": 1.3}
    stored = folder / "generation_config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | own | {"max_new_tokens": 7}))
    unset = {"temperature": None, "seed": 1, "max_tokens": 40, "ignore_eos": True}
    plain = text_of(api, **unset)
    with front_end_for(serving, folder) as configured:
        assert text_of(configured, **unset) == text_of(api, **unset | own) != plain
        assert text_of(configured, **unset | {"top_k": 0, "temperature": 1, "repetition_penalty": 1}) == plain
        reply = configured.client.chat.completions.create(model="model", messages=MESSAGES, logit_bias=LETTERS)
        assert reply.usage.completion_tokens == 7
    stored.write_text(json.dumps({"top_k": -1, "min_p": "high"}))
    with front_end_for(serving, folder, generation_config=False) as ignoring:
        assert text_of(ignoring, **unset) == plain
    with pytest.raises(InputError, match="sets min_p to 'high'"), front_end_for(serving, folder):
        pass


def test_usage_reports_cached_tokens_and_metrics_count(api):
    names = ["prefix_cache_hits_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "e2e_request_latency_seconds_count", "prompt_tokens_total"]
    before = [api.metric(f"swarm_{name}", model_name="model") for name in names]
    fields = {"max_tokens": 5, "ignore_eos": True, "speculate": 0}
    usages = [complete(api, "a prefix of its own " * 5, **fields)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 96]
    after = [api.metric(f"swarm_{name}", model_name="model") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [96, 10, 2, 8, 2, 200]
    assert eventually(lambda: api.metric("swarm_num_requests_running") == api.metric("swarm_kv_cache_usage_perc") == 0)
    options = {"include_usage": True, "continuous_usage_stats": True}
    answer = api.call("/v1/completions", GREEDY | fields | {"prompt": "a", "stream": True, "stream_options": options})
    assert [event["usage"]["completion_tokens"] for event in events_of(answer.text)] == [1, 2, 3, 4, 5, 5, 5]


# Routes.


def test_tokenize_and_detokenize_are_the_tokenizers(api):
    ids = TOKENIZER.encode("Grüß <|end|>")
    answer = api.call("/tokenize", {"model": "model", "prompt": "Grüß <|end|>", "return_token_strs": True}).json
    strings = TOKENIZER.convert_ids_to_tokens(ids)
    assert answer == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": strings}
    assert api.call("/detokenize", {"tokens": ids}).json["prompt"] == "Grüß <|end|>"
    chat_ids = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert api.call("/tokenize", {"messages": MESSAGES}).json["tokens"] == chat_ids
    assert api.call("/tokenize", {"content": "x" * 100_000}).json["count"] == 100_000
    for path, body in [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}),
        ("/tokenize", {"prompt": "x" * (8 << 20)}),
        ("/detokenize", {"tokens": [len(TOKENIZER)]}),
        ("/detokenize", {"tokens": [1] * (1 + (1 << 20))}),
    ]:
        assert api.call(path, body).status == 400


def test_replies_fit_the_openapi_description(api):
    description = api.call("/openapi.json", headers={}).json
    assert len(description["paths"]) == len({endpoint.path for endpoint in all_endpoints()})

    def check(content, value):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": description["components"]})

    for path, body in [
        ("/v1/models", None),
        ("/v1/completions", GREEDY | {"prompt": "ab", "stop": "x", "echo": True, "logprobs": 1, "prompt_logprobs": 1}),
        ("/v1/chat/completions", CHAT | {"top_logprobs": 1, "metadata": {}}),
        ("/v1/embeddings", {"model": "model", "input": [1, 2]}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [1]}),
    ]:
        (operation,) = description["paths"][path].values()
        if body:
            check(operation["requestBody"]["content"], body)
        check(operation["responses"]["200"]["content"], api.call(path, body).json)
    assert api.call("/v1/models/model").json["max_model_len"] == CONTEXT


@pytest.mark.parametrize("endpoint", all_endpoints(), ids=lambda endpoint: f"{endpoint.method} {endpoint.path}")
def test_every_route_needs_a_key_even_on_loopback(api, serving, endpoint):
    path = re.sub(r"\{.*?\}", "model", endpoint.path)
    body = {} if endpoint.request_type else None
    for headers in ({}, {"Authorization": f"Bearer {serving.invite}"}, {"x-api-key": api.token + "x"}):
        assert api.call(path, body, endpoint.method, headers).status == 401
    assert api.call(path, body, endpoint.method, {"x-api-key": api.token}).status in (200, 400, 404)


@pytest.mark.parametrize("endpoint", POSTS, ids=lambda endpoint: endpoint.path)
def test_every_route_limits_its_body(api, endpoint):
    assert api.call(endpoint.path, b" " * (bodies.MAX_BODY_BYTES + 1)).status == 413
    for body in (b"[]", b"{", b"[" * 100_000):
        assert api.call(endpoint.path, body).status == 400


def test_unknown_routes_and_methods_get_errors_in_json(api):
    assert api.call("/v1/models", method="HEAD").status == 200
    assert api.call("/v1/responses/some-id", {}, "PUT").headers["Allow"] == "GET, DELETE"
    assert api.call("/v1/messages").json["type"] == "error"
    assert "/v1/embeddings" in api.call("/v1/images").json["error"]["message"]
    assert [api.call(path).status for path in ("/v1/images", "/tokenize", "/v1/completions")] == [404, 405, 405]


def test_only_the_chosen_origins_get_cors_headers(api, serving):
    allowed = "Access-Control-Allow-Origin"
    origin = {"Origin": "https://chat.example.org"}
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert allowed not in api.call("/v1/completions", None, "OPTIONS", origin | preflight).headers
    with front_end_for(serving, cors_origins=[origin["Origin"]]) as open_api:
        answer = open_api.call("/v1/completions", None, "OPTIONS", origin | preflight)
        assert (answer.status, answer.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
        body = GREEDY | {"prompt": "a", "stream": True}
        for key, status in ((open_api.token, 200), ("wrong", 401)):
            answer = open_api.call("/v1/completions", body, headers=origin | {"x-api-key": key})
            assert (answer.status, answer.headers[allowed]) == (status, origin["Origin"])
        assert allowed not in open_api.call("/v1/models", headers={"Origin": "https://other.example.org"}).headers
        assert allowed not in open_api.call("/metrics", headers=origin).headers


# Large requests and replies.


def helpers_of(serving):
    return [helper.process for helper in serving.api.services.offloader._helpers]


def test_a_helper_process_gives_the_same_reply_and_is_replaced_if_it_dies(api, serving):
    small = api.call("/v1/chat/completions", CHAT).json["choices"]
    for _ in range(2):
        assert api.call("/v1/chat/completions", padded(CHAT)).json["choices"] == small
        assert helpers_of(serving)
        for process in helpers_of(serving):
            with open(f"/proc/{process.pid}/maps") as maps:
                assert "libtorch" not in maps.read()
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", lambda: {"prompt": "word " * 1_600_000}),
        ("/v1/completions", lambda: {"prompt": [1] * 1_000_000}),
        ("/v1/embeddings", lambda: {"input": "word " * 100_000}),
        ("/v1/chat/completions", lambda: {"messages": [{"role": "user", "content": ""}] * 100_000}),
    ],
)
def test_prompts_far_beyond_the_context_are_refused(api, path, fields):
    answer = api.call(path, {"model": "model"} | fields())
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")


def test_a_request_has_limits_on_what_the_front_end_holds_for_it(api, monkeypatch):
    monkeypatch.setattr(preprocess, "MAX_SCORES", 100)
    monkeypatch.setattr(choice_formatter, "MAX_SCORES", 100)
    monkeypatch.setattr(preprocess, "_MAX_EMBEDDED_TOKENS", 0)
    scored = GREEDY | {"prompt": "a" * 10, "logprobs": 20, "ignore_eos": True}
    for path, body, param in [
        ("/v1/completions", scored | {"echo": True, "max_tokens": 0}, "prompt"),
        ("/v1/completions", scored, "stream"),
        ("/v1/chat/completions", CHAT | {"top_logprobs": 20, "ignore_eos": True}, "stream"),
        ("/v1/embeddings", {"model": "model", "input": ["a" * CONTEXT, "a"]}, "input"),
    ]:
        answer = api.call(path, body)
        assert (answer.status, answer.json["error"]["param"]) == (400, param)
    assert len(events_of(api.call("/v1/completions", scored | {"stream": True}).text)) == 17


def test_large_bodies_have_a_common_limit_which_small_ones_pass(api, monkeypatch):
    monkeypatch.setattr(bodies, "_MAX_HELD_BYTES", 1)
    assert api.call("/tokenize", padded({"prompt": "a"})).status == 429
    assert api.call("/tokenize", {"prompt": "a"}).status == 200


def test_a_large_reply_is_the_same_whole_and_streamed(api):
    body = GREEDY | {"prompt": "héllo " * 40, "n": 6, "echo": True, "logprobs": 20, "temperature": 1, "seed": 0}
    whole = api.call("/v1/completions", body)
    assert len(whole.text) > 4 * reply_writer.SLICE_BYTES
    pieces = [event["choices"][0] for event in events_of(api.call("/v1/completions", body | {"stream": True}).text)]
    for choice in whole.json["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        for column in ("tokens", "text_offset", "token_logprobs"):
            streamed = [value for piece in own for value in piece["logprobs"][column]]
            assert streamed == pytest.approx(choice["logprobs"][column], abs=1e-4)


def test_many_streams_at_once_each_get_their_own_tokens(api, local):
    def stream(prompt):
        return "".join(
            each.choices[0].text for each in api.client.completions.create(prompt=prompt, **GREEDY, stream=True)
        )

    prompts = [f"stream {number}" for number in range(12)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(stream, prompts)) == [expected(local, prompt) for prompt in prompts]


@pytest.fixture
def unread_stream(api, serving, monkeypatch):
    """A long stream that nobody reads, once the front end has paused it."""
    is_paused = threading.Event()
    submit = serving.engine.submit

    def submit_watched(request, tag):
        handle = submit(request, tag)
        return SimpleNamespace(
            pause=lambda: (handle.pause(), is_paused.set()), resume=handle.resume, cancel=handle.cancel
        )

    def open_stream(tokens):
        monkeypatch.setattr(serving.engine, "submit", submit_watched)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        body = CHAT | {"n": 16, "top_logprobs": 20, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": api.token})
        assert is_paused.wait(DEADLINE)
        return connection

    connection = http.client.HTTPConnection(urlsplit(api.url).netloc, timeout=DEADLINE)
    yield open_stream
    connection.close()


def test_a_slow_reader_holds_back_only_itself(api, local, unread_stream):
    before = api.metric("swarm_generation_tokens_total")
    connection = unread_stream(400)
    for _ in range(5):
        assert text_of(api, max_tokens=100, speculate=0) == expected(local, "a", 100)
    assert api.metric("swarm_generation_tokens_total") - before < 16 * 400
    events = events_of(connection.getresponse().read().decode())
    assert sum(len(event["choices"][0]["logprobs"]["content"]) for event in events) == 16 * 400


def test_a_reader_that_never_returns_loses_its_place(api, serving, unread_stream, monkeypatch):
    monkeypatch.setattr(reply_writer, "_STALLED_READER_SECONDS", 3)
    before = api.metric("swarm_generation_tokens_total")
    unread_stream(1900)
    assert eventually(lambda: api.metric("swarm_api_prompts") == 0 and not serving.cache_used())
    assert api.metric("swarm_generation_tokens_total") - before < 16 * 1900
