"""`swarm key` and `swarm adapter` on a running swarm, at its own front end and at one that has only an invite."""

import json
import socket
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from swarm.cli.main import app
from swarm.coordinator.interfaces import NoFleet
from swarm.errors import InputError, SwarmError
from swarm.settings import ApiSettings
from swarm.web.api.deployment import Deployment
from swarm.web.api.front_end import FrontEnd
from swarm.web.endpoints import all_endpoints
from swarm.web.server import HttpServer, bind
from swarm.wire import api_pb2 as api
from swarm.wire.adapter_files import read_chunks
from swarm.wire.auth.pki import parse_invite
from swarm.wire.coordinator_channel import Refused
from swarm.wire.coordinator_channel import connect as open_channel
from tests.serving.test_openai import ENDLESS, GREEDY, expected, save_model
from tests.support.serving_swarm import Serving, adapted, load_local, lora
from tests.support.training_swarm import DEADLINE, eventually

openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

PROMPT = "Once upon a time"
LONG = 8000  # A stream of this many tokens outlasts what a test does beside it.


def swarm(serving, *arguments):
    """The events of an operator's command."""
    arguments = [*map(str, arguments), "--state", str(serving.folder / "state"), "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and not result.stderr, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def new_key(serving, name, *limits):
    return swarm(serving, "key", "create", name, *limits)[0]["key"]


def listed(serving, name):
    return next(key for key in swarm(serving, "key", "list") if key["name"] == name)


@contextmanager
def front_end_of(*invites, waits=True):
    """What `swarm api` runs, in this process."""
    settings = ApiSettings(max_requests=8, speculate=0)
    deployments = [Deployment.from_invite(invite, settings, torch.device("cpu"), print) for invite in invites]
    listener = bind("127.0.0.1", 0)
    with closing(FrontEnd(deployments, settings)) as front_end, closing(HttpServer(None, lambda: "own")) as server:
        front_end.attach(server, lambda: "own")
        if waits:
            for deployment in deployments:
                deployment.wait_until_loaded()
        server.start([(listener, None)])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        services = front_end.services
        metrics = services.metrics.of[deployments[0]]
        yield SimpleNamespace(url=url, callers=services.callers, metrics=metrics, deployments=deployments)


def client(front_end, key):
    return openai.OpenAI(base_url=f"{front_end.url}/v1", api_key=key, max_retries=0)


def complete(front_end, key, model="model", prompt=PROMPT):
    return client(front_end, key).completions.create(**GREEDY | {"model": model}, prompt=prompt)


def stream(front_end, key, model="model", tokens=LONG):
    request = GREEDY | {"model": model, "max_tokens": tokens}
    return client(front_end, key).completions.create(**request, prompt=PROMPT, stream=True, extra_body=ENDLESS)


def models(front_end, key):
    return {model.id for model in client(front_end, key).models.list()}


def fetch(url, key="", body=None):
    request = urllib.request.Request(url, body, {"x-api-key": key, "Content-Type": "application/json"})
    try:
        return urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        return error


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("keys") / "model", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def tuned(name, tmp_path_factory):
    """Two adapters' folders, each with its text from PEFT."""
    folder = tmp_path_factory.mktemp("adapters")
    found = []
    for seed in range(2):
        model = adapted(load_local(name), lora(target_modules=["q_proj", "down_proj"]), seed)
        model.save_pretrained(folder / str(seed))
        found.append((folder / str(seed), expected(model, PROMPT)))
    assert len({expected(load_local(name), PROMPT), *(text for _, text in found)}) == 3
    return found


@pytest.fixture(scope="module")
def serving(name, tuned, tmp_path_factory):
    options = {"adapter": {"first": str(tuned[0][0])}, "max_requests": 8, "speculate": 0}
    with Serving(name, tmp_path_factory.mktemp("state"), [{"delay": 0.001}], api=options) as serving:
        serving.token = serving.events.wait("listening")["http_token"]
        yield serving


@pytest.fixture(scope="module")
def both(serving):
    with front_end_of(serving.invite) as apart:
        yield SimpleNamespace(url=serving.events.wait("listening")["http"], callers=serving.api.services.callers), apart


def test_a_key_works_at_once_everywhere_and_its_usage_is_added_up(serving, both):
    key = new_key(serving, "ada")
    usages = [complete(front_end, key).usage for front_end in both]
    row = listed(serving, "ada")
    assert (row["requests"], row["refused"], row["completion_tokens"]) == (2, 0, 32)
    assert row["prompt_tokens"] == sum(usage.prompt_tokens for usage in usages)
    assert sorted(row["invites"]) == ["connect-1", "coordinator"]
    eventually(lambda: b'swarm_key_completion_tokens_total{key="ada"} 32.0' in fetch(f"{both[0].url}/metrics").read())
    stored = b"".join(path.read_bytes() for path in (serving.folder / "state").glob("*.*"))
    assert key.encode() not in stored and key not in str(serving.events.all)

    complete(both[1], serving.token)
    assert listed(serving, "http_token")["invites"] == ["connect-1"]
    from_afar = {"X-Forwarded-For": "192.0.2.1", "Authorization": f"Bearer {key}"}
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(urllib.request.Request(f"{both[0].url}/metrics", headers=from_afar))


def test_revocation_ends_a_keys_streams_and_uploads_and_nobody_elses(serving, both):
    key = new_key(serving, "leaver")
    doomed = [stream(front_end, key) for front_end in both]
    with stream(both[1], serving.token) as other, socket.create_connection(both[1].url[7:].split(":")) as upload:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: h\r\nx-api-key: {key}\r\nContent-Length: 9\r\n\r\n"
        upload.sendall(head.encode())
        eventually(lambda: listed(serving, "leaver")["requests"] == 3)
        assert swarm(serving, "key", "revoke", "leaver")[0]["unconfirmed"] == 0
        for front_end, chunks in zip(both, doomed, strict=True):
            with pytest.raises(openai.AuthenticationError):
                models(front_end, key)
            with pytest.raises(openai.APIError, match="revoked"):
                list(chunks)
        assert upload.recv(1) == b""
        assert next(other) and both[1].callers.running_prompts == 1
    row = listed(serving, "leaver")
    assert row["revoked"] and 0 < row["completion_tokens"] < LONG


def test_limits_hold_on_every_route(serving, both):
    front_end = both[1]
    key = new_key(serving, "once", "--rate", 1)
    complete(front_end, key)
    paths = [endpoint.path for endpoint in all_endpoints() if endpoint.method == "POST"]
    for path in paths:
        answer = fetch(front_end.url + path, key, b"{}")
        assert answer.status == 429 and 1 < int(answer.headers["Retry-After"]) <= 60, path
    assert models(front_end, key) and listed(serving, "once")["refused"] == len(paths)

    key = new_key(serving, "frugal", "--token-rate", 10)
    complete(front_end, key)
    with pytest.raises(openai.RateLimitError, match="10 tokens a minute"):
        complete(front_end, key)

    key = new_key(serving, "single", "--concurrency", 1)
    with stream(front_end, key), pytest.raises(openai.RateLimitError, match="at a time"):
        complete(front_end, key)
    eventually(lambda: not front_end.callers.running_prompts)
    complete(front_end, key)


def test_a_key_that_floods_the_server_leaves_room_for_another(serving, both):
    flooding, modest = (new_key(serving, name) for name in ("flooding", "modest"))
    with ExitStack() as streams:
        for _ in range(7):
            streams.enter_context(stream(both[0], flooding))
        with pytest.raises(openai.RateLimitError, match="its share"):
            stream(both[0], flooding)
        assert complete(both[0], modest).usage.completion_tokens == 16
        reports = serving.coordinator._api.front_ends.reports
        eventually(lambda: sum(report.running + report.waiting for report in reports()) == 7)


def test_adapters_come_change_and_go_under_a_running_stream(serving, both, tuned):
    (first, first_text), (second, second_text) = tuned
    token = serving.token
    assert complete(both[1], token, "first").choices[0].text == first_text
    swarm(serving, "adapter", "add", "lab/poet", first)
    assert [complete(each, token, "lab/poet").choices[0].text for each in both] == [first_text] * 2

    generated_before = both[1].metrics.generated_tokens
    with stream(both[1], token, "lab/poet") as chunks:
        swarm(serving, "adapter", "add", "lab/poet", second)
        assert [complete(each, token, "lab/poet").choices[0].text for each in both] == [second_text] * 2
        kept = {each["name"]: each["kept"] for each in swarm(serving, "adapter", "list")}
        assert kept == {"first": False, "lab/poet": True}
        swarm(serving, "adapter", "remove", "lab/poet")
        assert [models(each, token) for each in both] == [{"model", "first"}] * 2
        # Its tokens from after the removal must still be the first adapter's.
        assert both[1].callers.running_prompts
        count = both[1].metrics.generated_tokens - generated_before + 20
        with stream(both[1], token, "first", count) as twin:
            text = "".join(chunk.choices[0].text for chunk in twin).rstrip("\ufffd")
        got = ""
        while len(got) < len(text):
            got += next(chunks).choices[0].text
        assert got.startswith(text)
    assert len(list((serving.folder / "state/adapters").iterdir())) == 1


def test_a_bad_adapter_is_refused_and_leaves_nothing(serving, both, tuned, tmp_path):
    good = tuned[0][0]
    wider = load_local(save_model(tmp_path / "wider", hidden_size=96))
    adapted(wider, lora(target_modules=["q_proj"])).save_pretrained(tmp_path / "other")
    for folder, weights in (("pickled", "adapter_model.bin"), ("garbled", "adapter_model.safetensors")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "adapter_config.json").write_bytes((good / "adapter_config.json").read_bytes())
        (tmp_path / folder / weights).write_bytes(b"not tensors")
    cases = [
        ("x", tmp_path / "absent", "no such folder"),
        ("x", tmp_path / "pickled", "pickled weights are never read"),
        ("x", tmp_path / "garbled", "header"),
        ("first", tmp_path / "other", "size mismatch"),
        ("model", good, "the model itself"),
        ("../x", good, "an adapter's name"),
    ]
    for name, folder, message in cases:
        with pytest.raises(InputError, match=message):
            swarm(serving, "adapter", "add", name, folder)
    with pytest.raises(InputError, match="no adapter 'x'"):
        swarm(serving, "adapter", "remove", "x")

    chunks = list(read_chunks(good))
    uploads = {"no file": [api.AdapterChunk(file="../x.py", data=b"x"), *chunks], "arrive whole": chunks[:-1]}
    with closing(open_channel(parse_invite(serving.coordinator.access_manager.invites["operator"]))) as channel:
        for message, upload in uploads.items():
            with pytest.raises(Refused, match=message):
                channel.add_adapter("x", upload)
    assert complete(both[0], serving.token, "first").choices[0].text == tuned[0][1]
    assert len(list((serving.folder / "state/adapters").iterdir())) == 1


def test_the_operator_hears_of_a_front_end_that_cannot_load_an_adapter(serving, both, tuned, monkeypatch):
    attempts = []

    def refuse(name, _):
        attempts.append(name)
        raise InputError("no memory here")

    monkeypatch.setattr(both[1].deployments[0], "load_adapter", refuse)
    with pytest.raises(SwarmError, match="not in force everywhere: heavy: no memory here"):
        swarm(serving, "adapter", "add", "heavy", tuned[1][0])
    assert ["heavy" in models(each, serving.token) for each in both] == [True, False]
    swarm(serving, "key", "list")
    assert both[1].deployments[0]._sync.wait(DEADLINE) and attempts == ["heavy"]
    monkeypatch.undo()
    swarm(serving, "adapter", "add", "heavy", tuned[1][0])
    assert "heavy" in models(both[1], serving.token)
    swarm(serving, "adapter", "remove", "heavy")


def test_a_starting_front_end_has_clients_retry_an_adapter_that_is_on_its_way(serving, tuned, monkeypatch):
    may_load = threading.Event()
    load = Deployment.load_adapter
    monkeypatch.setattr(Deployment, "load_adapter", lambda *arguments: may_load.wait(DEADLINE) and load(*arguments))
    with front_end_of(serving.invite, waits=False) as starting:
        with pytest.raises(openai.InternalServerError, match="503"):
            complete(starting, "own", "first")
        may_load.set()
        starting.deployments[0].wait_until_loaded()
        assert complete(starting, "own", "first").choices[0].text == tuned[0][1]
        with pytest.raises(openai.NotFoundError):
            complete(starting, "own", "absent")


def test_keys_are_for_their_own_swarm_and_outlast_its_coordinator(serving, tuned, tmp_path):
    name = save_model(tmp_path / "second", max_position_embeddings=8192)
    with Serving(name, tmp_path, [4], api={}) as second, front_end_of(serving.invite, second.invite) as shared:
        ours, theirs, unused = new_key(serving, "ours"), new_key(second, "theirs"), new_key(second, "unused")
        swarm(second, "adapter", "add", "kept", tuned[1][0])
        assert [models(shared, key) for key in (ours, theirs)] == [{"model", "first"}, {"second", "kept"}]
        assert models(shared, "own") == {"model", "first", "second", "kept"}
        with pytest.raises(openai.NotFoundError):
            complete(shared, ours, "second")

        complete(shared, theirs, "second")
        assert listed(second, "theirs")["requests"] == 1
        second.coordinator._api.keys.save = lambda: None  # A crash saves nothing.
        second.crash_coordinator()
        second._site.close()
        second._site = None
        for key in (theirs, unused):
            assert complete(shared, key, "kept").choices[0].text == tuned[1][1]
        second.start_coordinator(NoFleet())
        eventually(lambda: listed(second, "unused")["requests"])
        assert [listed(second, name)["completion_tokens"] for name in ("theirs", "unused")] == [32, 16]
        with front_end_of(second.invite) as later:
            assert complete(later, theirs, "kept").choices[0].text == tuned[1][1]

        second.coordinator.access_manager.revoke("connect-1")
        eventually(lambda: fetch(f"{shared.url}/v1/models", theirs).status == 401)
        assert models(shared, ours)
