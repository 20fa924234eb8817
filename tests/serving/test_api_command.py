"""`swarm api`, as a user runs it."""

import json
import signal
import ssl
import urllib.request
from pathlib import Path

import pytest

from swarm.cli.api import http_token_of
from swarm.coordinator.interfaces import NoFleet
from swarm.coordinator.state_dir import running_swarms
from swarm.wire.auth.pki import parse_invite
from tests.serving.test_openai import GREEDY, expected, save_model
from tests.support import cli
from tests.support.front_ends import Api, front_end_for
from tests.support.serving_swarm import Serving, load_local
from tests.support.training_swarm import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def swarms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swarms")
    first = save_model(folder / "first" / "model")
    second = save_model(folder / "second" / "other", "gpt2")
    with (
        Serving(first, folder / "first", [{"delay": 0.02}]) as one,
        Serving(second, folder / "second", [4]) as other,
    ):
        yield one, other


@pytest.fixture(scope="module")
def command(swarms):
    with cli.Command("api", *(swarm.invite for swarm in swarms), "--http-port", 0, "--https-port", 0) as command:
        yield command
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 0


def test_one_command_serves_the_models_of_several_swarms(swarms, command):
    listening = command.events.wait("listening")
    api = Api.of(listening)
    assert [model.id for model in api.client.models.list()] == listening["models"] == ["model", "other"]
    for name, swarm in zip(listening["models"], swarms, strict=True):
        answer = api.client.completions.create(prompt="a prompt", **GREEDY | {"model": name})
        assert answer.choices[0].text == expected(load_local(swarm.name), "a prompt")
        assert api.metric("swarm_prompt_tokens_total", model_name=name) == 8
    assert api.call("/healthz", headers={}).status == 200
    assert api.call("/metrics", headers={"X-Forwarded-For": "192.0.2.1"}).status == 401
    assert api.call("/v1/models", headers={}).status == 401


def test_its_token_and_certificate_are_in_a_state_folder_that_is_no_swarms(swarms, command):
    listening = command.events.wait("listening")
    state = Path(listening["state"])
    token = (state / "api.token").read_text().strip()
    assert token == http_token_of([parse_invite(swarm.invite) for swarm in reversed(swarms)])
    assert state not in running_swarms()
    request = urllib.request.Request(listening["https"] + "/v1/models", headers={"x-api-key": token})
    with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=state / "authority.crt")) as answer:
        assert len(json.load(answer)["data"]) == 2


def test_streams_of_two_front_ends_go_on_while_the_coordinator_restarts(swarms, command):
    swarm = swarms[0]
    local = load_local(swarm.name)
    local.generation_config.eos_token_id = None
    long = GREEDY | {"max_tokens": 150, "stream": True, "extra_body": {"speculate": 0, "ignore_eos": True}}
    with front_end_for(swarm) as second:
        apis = Api.of(command.events.wait("listening")), second
        streams = [iter(api.client.completions.create(prompt="go on", **long)) for api in apis]
        texts = [next(stream).choices[0].text for stream in streams]
        swarm.crash_coordinator()
        for api in apis:
            assert api.metric("swarm_num_requests_running", model_name="model") == 1
            assert api.client.completions.create(prompt="new", **GREEDY).choices[0].text == expected(local, "new")
        swarm.start_coordinator(NoFleet())
        for text, stream in zip(texts, streams, strict=True):
            assert text + "".join(chunk.choices[0].text for chunk in stream) == expected(local, "go on", 150)
        assert eventually(swarm.events.active)
        assert apis[0].client.completions.create(prompt="new", **GREEDY).choices[0].text == expected(local, "new")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "not a whole invite"),
        (["JOIN"], "that invite is for workers"),
        (["CONNECT", "CONNECT"], "serve a model named other"),
        (["CONNECT", "CONNECT", "--draft", "x"], "go with one invite"),
        (["CONNECT", "--cors-origin", "example.org/"], "--cors-origin takes"),
        (["CONNECT", "--listen", "127.0.0.1:80"], "the port is --https-port"),
    ],
)
def test_bad_input_is_refused_with_its_cause(swarms, arguments, message):
    invites = {"JOIN": swarms[1].join, "CONNECT": swarms[1].invite}
    result = cli.forked("api", *(invites.get(argument, argument) for argument in arguments))
    assert result.returncode == 2 and message in result.stderr
