"""The OpenAI routes through the official client, against a local model."""

import copy
import itertools
import json
import os
import random
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from swarm.client.generation.detokenizer import StopChecker
from swarm.errors import InputError, SwarmError
from tests.support.browser import browser
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.serving_swarm import Serving, adapted, load_local, lora
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import DEADLINE, Fault, eventually

openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

TOKENIZER = byte_tokenizer()
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß Gott"}]
GREEDY = {"model": "model", "temperature": 0, "max_tokens": 16}
ENDLESS = {"ignore_eos": True}


def save_model(folder, family="llama", **changes):
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "eos_token_id": TOKENIZER.eos_token_id}
    TOKENIZER.save_pretrained(folder)
    return save_tiny_model(folder, family, **sizes | changes)


def connect(serving, **options):
    listening = serving.events.wait("listening")
    return openai.OpenAI(
        **{"base_url": listening["http"] + "/v1", "api_key": listening["http_token"]} | options, max_retries=0
    )


def expected(local, prompt, count=16):
    ids = torch.tensor([TOKENIZER.encode(prompt)])
    new = local.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)[0, ids.shape[1] :]
    return TOKENIZER.decode(new, skip_special_tokens=True)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("openai") / "model", hidden_size=64, intermediate_size=96)


@pytest.fixture(scope="module")
def local(name):
    return load_local(name)


@pytest.fixture(scope="module")
def tuned(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    models = {}
    for seed, (adapter, options) in enumerate({"poet": {}, "judge": {"modules_to_save": ["input_layernorm"]}}.items()):
        model = adapted(load_local(name), lora(target_modules=["q_proj", "down_proj"], **options), seed)
        model.save_pretrained(folder / adapter)
        models[adapter] = str(folder / adapter), model
    return models


@pytest.fixture(scope="module")
def serving(name, tuned, tmp_path_factory):
    api = {"adapter": {adapter: path for adapter, (path, _) in tuned.items()}, "max_requests": 8}
    with Serving(name, tmp_path_factory.mktemp("state"), api=api) as serving:
        yield serving


@pytest.fixture
def client(serving):
    yield connect(serving)
    assert eventually(lambda: serving.api.services.callers.running_prompts == 0)


def test_chat_gives_the_local_reply_whole_and_streamed(client, local):
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    whole = client.chat.completions.create(messages=MESSAGES, **GREEDY, logprobs=True, top_logprobs=3)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected(local, prompt),
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(TOKENIZER.encode(prompt)), 16)
    assert all(each.logprob == each.top_logprobs[0].logprob < 0 for each in choice.logprobs.content)
    with client.chat.completions.stream(messages=MESSAGES, **GREEDY, stream_options={"include_usage": True}) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        assert "".join(deltas) == choice.message.content
        assert stream.current_completion_snapshot.usage.total_tokens == whole.usage.total_tokens


def test_echoed_log_probabilities_are_the_local_models(client, local):
    prompts = [TOKENIZER.encode(text) for text in ("one prompt", "x" * 200)]
    for count in (0, 1):
        answer = client.completions.create(prompt=prompts, **GREEDY | {"max_tokens": count}, echo=True, logprobs=2)
        for ids, choice in zip(prompts, answer.choices, strict=True):
            table = local(torch.tensor([ids])).logits[0].log_softmax(1)
            logprobs = choice.logprobs
            wanted = [table[n, token].item() for n, token in enumerate(ids[1:])] + [table[-1].max().item()] * count
            assert logprobs.token_logprobs[0] is None and logprobs.token_logprobs[1:] == pytest.approx(wanted, abs=1e-4)
            assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(
                table.amax(1).tolist()[: len(wanted)], abs=1e-4
            )
            assert (
                choice.text.startswith(text := TOKENIZER.decode(ids)) and "".join(logprobs.tokens[: len(ids)]) == text
            )
            assert logprobs.text_offset[: len(ids)] == list(range(len(ids)))


def test_stops_and_the_end_token_finish_a_completion(client, local):
    letters = {
        "logit_bias": dict.fromkeys(TOKENIZER.encode("abcdefgh"), 50),
        "model": "model",
        "seed": 1,
        "max_tokens": 30,
    }
    text = client.completions.create(prompt="a", **letters).choices[0].text
    chunks = list(client.completions.create(prompt="a", **letters, stop=["never", text[10:14]], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[10:14])]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    ended = client.completions.create(prompt="a", **GREEDY, logit_bias={TOKENIZER.eos_token_id: 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


@pytest.mark.parametrize("seed", range(3))
def test_stop_strings_are_found_however_the_text_is_split(seed):
    rng = random.Random(seed)
    for _ in range(300):
        stop = "".join(rng.choices("ab", k=3))
        pieces = ["".join(rng.choices("abc", k=rng.randrange(4))) for _ in range(6)]
        stops = StopChecker([stop])
        shown = [stops.add(piece, n == 5) for n, piece in enumerate(pieces) if not stops.hit]
        assert "".join(shown) == "".join(pieces).partition(stop)[0]


def test_a_seed_fixes_each_of_n_samples_whatever_else_runs(client):
    def sample(seed, n=3):
        options = {"model": "model", "prompt": "p" * 20, "top_p": 0.9, "stop": list("etaoinshr"), "max_tokens": 30}
        return [choice.text for choice in client.completions.create(**options, n=n, seed=seed).choices]

    with ThreadPoolExecutor(4) as pool:
        first, second, other, single = pool.map(sample, [5, 5, 6, 5], [3, 3, 3, 1])
    assert first == second != other and single == first[:1] and len(set(map(len, first))) > 1


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.7, "frequency_penalty": 0.05}])
def test_speculation_changes_no_token(client, serving, options):
    before = copy.copy(serving.engine.stats)
    bias = dict.fromkeys(TOKENIZER.encode("abc"), 30)
    options = options | {"model": "model", "prompt": "abcabcaabb", "max_tokens": 80, "seed": 2, "logit_bias": bias}
    plain, drafted = (client.completions.create(**options, extra_body={"speculate": n}).choices[0].text for n in (0, 8))
    assert plain == drafted
    assert serving.engine.stats.accepted_draft_tokens > before.accepted_draft_tokens
    assert serving.engine.stats.rejected_draft_tokens > before.rejected_draft_tokens


def test_named_adapters_run_side_by_side(client, local, tuned):
    assert [model.id for model in client.models.list()] == ["model", "poet", "judge"]
    assert client.models.retrieve("poet").id == "poet"
    models = {"model": local} | {adapter: model for adapter, (_, model) in tuned.items()}
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(
            lambda model: client.completions.create(prompt="q" * 40, **GREEDY | {"model": model}), models
        )
        texts = [answer.choices[0].text for answer in answers]
    assert texts == [expected(model, "q" * 40) for model in models.values()] and len(set(texts)) == 3


def test_an_adapter_of_another_model_is_refused_at_the_start(tuned, tmp_path):
    with pytest.raises(InputError, match="--adapter poet="):
        Serving(save_model(tmp_path / "model"), tmp_path, api={"adapter": {"poet": tuned["poet"][0]}})


@pytest.mark.parametrize(
    ("changes", "status", "param", "code"),
    [
        ({"model": "gpt-4"}, 404, "model", "model_not_found"),
        ({"temperature": 3}, 400, "temperature", None),
        ({"max_tokens": 600}, 400, "messages", "context_length_exceeded"),
        ({"messages": []}, 400, "messages", None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content", None),
        ({"tools": [{"type": "function"}]}, 400, "tools.0.function", None),
        ({"extra_body": {"temprature": 1}}, 400, "temprature", "unsupported_parameter"),
        ({"logit_bias": {"9999": 1}}, 400, "logit_bias", None),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, None, "invalid_api_key"),
    ],
)
def test_errors_have_openais_shape(client, changes, status, param, code):
    with pytest.raises(openai.APIStatusError) as failure:
        client.chat.completions.create(**GREEDY | {"messages": MESSAGES} | changes)
    assert (failure.value.status_code, failure.value.param, failure.value.code) == (status, param, code)


def logged_at(message):
    """The text of the log file that an error message names."""
    path = Path(re.search(r"\(traceback in (.+) on \S+\)", message)[1]).expanduser()
    assert path.is_relative_to(os.environ["XDG_STATE_HOME"])
    return path.read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_bug_in_a_request_leaves_a_traceback_where_the_error_says(client, monkeypatch, stream):
    add = StopChecker.add
    has_streamed = threading.Event()
    calls = itertools.count()

    def add_with_a_bug(checker, *arguments):
        if next(calls) == 0:
            return add(checker, *arguments)
        if stream:
            assert has_streamed.wait(DEADLINE)
        raise KeyError(f"injected with {stream=}")

    monkeypatch.setattr(StopChecker, "add", add_with_a_bug)
    with pytest.raises(openai.APIError, match="KeyError") as failure:
        for _ in client.completions.create(prompt="a", **GREEDY, stream=stream):
            has_streamed.set()
    assert has_streamed.is_set() == stream and failure.value.body["type"] == "server_error"
    entry = logged_at(failure.value.body["message"]).rpartition("failed while ")[2]
    assert entry.startswith("answering POST /v1/completions\nTraceback")
    assert "in add_with_a_bug" in entry and f"injected with {stream=}" in entry


@pytest.mark.parametrize(("where", "doing"), [("prefill", "running a batch"), ("pass", "running a fine-tuning pass")])
def test_a_bug_in_a_worker_leaves_a_traceback_where_the_error_says(name, tmp_path, where, doing):
    with Serving(name, tmp_path, [4], [Fault(where, "bug", always=True)], api={}) as serving:
        with pytest.raises((openai.InternalServerError, SwarmError), match="injected: a bug") as failure:
            if where == "prefill":
                connect(serving).completions.create(prompt="a prompt", **GREEDY)
            else:
                serving.model()(torch.tensor([[1, 2]]), use_cache=False)
        log = logged_at(str(failure.value))
    assert f"failed while {doing}\nTraceback" in log
    assert "in strikes" in log and "RuntimeError: injected: a bug" in log


def test_overload_gets_429_and_a_disconnect_frees_the_cache(name, tmp_path):
    with Serving(name, tmp_path, [{"delay": 0.05}], api={"max_requests": 2}) as serving:
        client = connect(serving)
        long = GREEDY | {"prompt": "a", "max_tokens": 500}
        stream = client.completions.create(**long, stream=True, extra_body=ENDLESS | {"speculate": 0})
        body = json.dumps(long | ENDLESS | {"speculate": 0})
        with socket.create_connection((client.base_url.host, client.base_url.port)) as silent:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {client.api_key}\r\n"
            silent.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            eventually(lambda: serving.sessions() == 2 and serving.cache_used())
            with pytest.raises(openai.RateLimitError):
                client.completions.create(**long)
        stream.close()
        eventually(lambda: serving.sessions() == 0 and not serving.cache_used())
        assert serving.engine.stats.sampled_here + serving.engine.stats.sampled_on_workers < 500
        assert client.completions.create(**long | {"max_tokens": 1}).choices


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_streams_outlive_a_killed_worker_with_a_draft_a_remote_head_and_too_few_pages(tmp_path, family):
    name = save_model(tmp_path / "model", family)
    draft = save_model(tmp_path / "draft", family, num_hidden_layers=3)
    local = load_local(name)
    workers = [{"max_blocks": 2, "memory": 1_500_000}] * 4
    options = {"api": {"draft": draft, "head": "workers"}, "cache_share": 0.05 if family == "llama" else 0.1}
    with Serving(name, tmp_path, workers, [Fault("prefill", "kill", nth=12)], **options) as serving:
        client = connect(serving)
        prompts = [f"a prefix that they all share, {n}" for n in range(8)]

        def stream(prompt):
            chunks = client.completions.create(prompt=prompt, **GREEDY | {"max_tokens": 40}, stream=True)
            return "".join(chunk.choices[0].text for chunk in chunks)

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(stream, prompts)) == [expected(local, prompt, 40) for prompt in prompts]
        engine = serving.engine
        assert eventually(
            lambda: stream(prompts[0]) == expected(local, prompts[0], 40) and engine.stats.sampled_on_workers
        )
        assert engine.stats.accepted_draft_tokens and eventually(lambda: not serving.cache_used())


def test_the_dashboard_chats(serving, client):
    listening = serving.events.wait("listening")
    with browser() as page:
        page.goto(f"{listening['http']}/#token={listening['http_token']}")
        page.fill("#message", "<b>hello</b>")
        with page.expect_response("**/chat/completions") as response:
            page.click("#send")
        page.locator("#stop").wait_for(state="hidden")
        assert page.inner_text("#turns .user") == "<b>hello</b>" and not page.locator("#turns .error").count()
        assert response.value.ok and page.locator("#chat-model option").count() == 3
