"""`swarm serve --workers MIN:MAX` with real Ray actors, on the stand-in for a GPU."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serving.test_openai import ENDLESS, GREEDY, connect, save_model
from tests.support import stand_in_cuda
from tests.support.cli import Command, is_running
from tests.support.no_skips import skip_for_hardware
from tests.support.training_swarm import eventually

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


def test_the_fleet_follows_the_load_and_replaces_a_worker_whose_gpu_has_died(tmp_path):
    if not stand_in_cuda.is_possible():
        skip_for_hardware("a machine with no GPU, and the CPU build of PyTorch for Linux")
    environment = stand_in_cuda.environment() | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    scaling = "--workers", "1:2", "--requests-per-worker", 2, "--shrink-after", 2
    options = "--precision", "fp32", "--speculate", 0, "--state", tmp_path / "state"
    with Command("serve", save_model(tmp_path / "model"), *scaling, *options, environment=environment) as serve:
        events = serve.events
        events.wait("ready")
        client = connect(serve)

        def stream():
            request = GREEDY | {"max_tokens": 200, "prompt": "Once", "stream": True, "extra_body": ENDLESS}
            return (chunk.choices[0].text for chunk in client.completions.create(**request))

        def ask_until(done):
            while not done.is_set():
                assert "".join(stream()) == undisturbed

        undisturbed = "".join(stream())
        assert len(events.active()) == 1 and undisturbed
        calm = threading.Event()
        over = threading.Event()
        with ThreadPoolExecutor(5) as pool:
            asking = [pool.submit(ask_until, done) for done in (over, calm, calm, calm, calm)]
            try:
                events.wait_for(lambda: len(events.active()) == 2)
                processes = {worker["worker"]: psutil.Process(worker["pid"]) for worker in events.active()}
                calm.set()
                left = events.wait("worker", state="left", reason="drained")
            finally:
                calm.set()
                over.set()
        assert [each.result() for each in asking] == [None] * 5
        assert len(events.said("growing from 1 to 2 worker(s)")) == len(events.said("shrinking from 2 to 1")) == 1
        assert eventually(lambda: not is_running(processes[left["worker"]])) and not events.of("worker", state="lost")

        (victim,) = events.active()
        pieces = stream()
        first = next(pieces)
        os.kill(victim["pid"], signal.SIGUSR1)
        assert first + "".join(pieces) == undisturbed
        assert "its GPU no longer works" in events.wait("worker", worker=victim["worker"], state="lost")["reason"]
        (replacement,) = events.wait_for(events.active)
        assert replacement["worker"] not in processes
        assert eventually(lambda: not is_running(processes[victim["worker"]]))
