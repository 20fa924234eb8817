"""Two volunteers behind separate routers, with the real commands."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.cli import Command, Training
from tests.support.netns import PUBLIC, internet
from tests.support.reference_trainer import assert_exact, make_settings
from tests.support.serving_swarm import load_local, prompts

pytestmark = pytest.mark.slow
HOMES = "ann", "bob"
CLIENT = """
import json, sys, torch, swarm
model = swarm.DistributedModelForCausalLM.from_pretrained(swarm=sys.argv[1])
def pause(ids, scores):
    if ids.shape[1] == 15:
        print(flush=True)
        input()
    return scores
print(model.generate(torch.tensor(json.loads(sys.argv[2])), max_new_tokens=30, logits_processor=[pause]).tolist())
"""


def test_they_train_exactly_and_serve_the_same_tokens_through_a_partition(tmp_path):
    optimizer = {"name": "sgd", "lr": 0.001, "clip_norm": None, "schedule": "constant"}
    settings = make_settings(tmp_path, "gpt2", workers=0, steps=10**6, optimizer=optimizer, timeouts={"grace": 100})
    where = "--listen", f"{PUBLIC}:7000", "--state", tmp_path / "state"
    with internet(*HOMES) as net, ExitStack() as stack:
        training = stack.enter_context(Training(settings, *where, prefix=net.inside("public")))
        events = training.events
        invite = training.events.wait("listening")["join"]
        ann, bob = (
            stack.enter_context(Command("join", invite, "--max-blocks", 2, "--threads", 1, prefix=net.inside(home)))
            for home in HOMES
        )
        events.wait_for(lambda: [len(worker["blocks"]) for worker in events.active()] == [1, 1])
        events.wait("step", len(events.of("step")) + 3)
        assert all(volunteer.events.said("goes through the coordinator") for volunteer in (ann, bob))
        net.connect("bob", False)
        events.wait("worker", pid=bob.events.wait("worker")["pid"], state="lost")
        net.connect("bob", True)
        events.wait("step", len(events.of("step")) + 3)
        training.process.send_signal(signal.SIGINT)
        training.finish()
        assert not events.of("restore") and len(events.active()) == 2
        assert_exact(settings | {"steps": events.wait("stopped")["step"]}, events, tolerance=1e-3)

        # The same volunteers come back when the same swarm serves what it has trained.
        serve = stack.enter_context(
            Command("serve", settings["output"], "--workers", 0, *where, prefix=net.inside("public"))
        )
        serve.events.wait("ready")
        ids = prompts(1)["input_ids"]
        invite = serve.events.wait("listening")["connect"]
        command = [*net.inside("ann"), sys.executable, "-c", CLIENT, invite, json.dumps(ids.tolist())]
        client = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(client.kill)
        assert client.stdout.readline() == "\n"
        net.connect("bob", False)
        print(file=client.stdin, flush=True)
        serve.events.wait("worker", pid=bob.events.wait("worker")["pid"], state="lost")
        assert client.poll() is None
        net.connect("bob", True)
        assert (
            json.loads(client.stdout.readline())
            == load_local(tmp_path / "export").generate(ids, max_new_tokens=30).tolist()
        )
