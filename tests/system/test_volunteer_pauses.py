"""A volunteer's owner gets the machine back, and the swarm's work goes on unbroken."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import psutil
import pytest
import torch

from swarm.cli.volunteer.hours import Hours
from swarm.cli.volunteer.supervisor import Availability, Supervisor
from swarm.cli.volunteer.worker_process import WorkerProcess, WorkerProcessOptions
from tests.support.cli import Command, forked, is_running
from tests.support.reference_trainer import assert_exact, make_settings
from tests.support.serving_swarm import Serving, load_local, prompts
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import DEADLINE, Events, Swarm, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    """`swarm pause` must find no other test's volunteer."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def states_after(*arguments):
    result = forked(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["state"] for line in result.stdout.splitlines()]


def assert_memory_is_free(volunteer, worker):
    assert not psutil.pid_exists(worker["pid"]) and not volunteer.descendants()
    assert "libtorch" not in Path(f"/proc/{volunteer.process.pid}/maps").read_text()
    assert psutil.Process(volunteer.process.pid).memory_info().rss < 120 << 20


def test_a_stream_outlasts_a_pause_and_nothing_is_fetched_again(tmp_path):
    name = save_tiny_model(tmp_path / "model")
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    with (
        Serving(name, tmp_path, [], wait=False) as serving,
        Command("join", serving.join, "--threads", 1, "--cache", tmp_path / "cache") as volunteer,
    ):
        first = volunteer.events.wait("worker", state="active")
        serving.events.wait("ready")
        model = serving.model()
        routes = []

        def between_tokens(ids, scores):
            routes.append(session.route[0][0])
            if len(routes) == 3:
                successors.append(serving.volunteer())
                assert states_after("pause") == ["paused"]
                assert_memory_is_free(volunteer, first)
            elif len(routes) == 6:
                assert states_after("resume") == ["working"]
                volunteer.events.wait("worker", 2, state="active")
                successors[0][0].kill()
            return scores

        successors = []
        with model.inference_session() as session:
            tokens = model.generate(**prompts(), **options, logits_processor=[between_tokens])
        assert torch.equal(tokens, load_local(name).generate(**prompts(), **options))
        second = volunteer.events.wait("worker", 2, state="active")
        assert list(dict.fromkeys(routes)) == [first["worker"], successors[0][1], second["worker"]]
        serving.events.wait("worker", worker=first["worker"], state="left", reason="drained")
        assert [event["event"] for event in volunteer.events.all if "cause" in event] == ["pausing", "paused"]

        assert states_after("pause", "--now") == ["paused"]
        serving.events.wait("worker", worker=second["worker"], state="lost")
        assert_memory_is_free(volunteer, second)
        fetched = [
            sum(event["fetched_bytes"] for event in volunteer.events.of("contribution", worker=each["worker"]))
            for each in (first, second)
        ]
        assert fetched[0] > 0 and fetched[1] == 0
        volunteer.process.terminate()
        assert volunteer.finish() == 0
    result = forked("resume")
    assert result.returncode == 2 and "no `swarm join` of this user is running" in result.stderr


def test_a_run_stays_exact_while_its_only_worker_steps_aside(tmp_path):
    source = Path(__file__).parents[1] / "support" / "fake_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source], check=True)
    card = tmp_path / "card"
    desktop = "1 G 400 3\n2 C -1 0\n"
    card.write_text(desktop)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_NVML": str(card)}
    settings = make_settings(tmp_path, workers=0, timeouts={"grace": 1})
    with Swarm(settings, 0, hold_at=4) as run:
        arguments = run.events.wait("listening")["join"], "--threads", 1, "--step-aside", "--idle-time", "1s"
        with Command("join", *arguments, environment=environment) as volunteer:
            run.events.wait("step", step=3)
            first = volunteer.events.wait("worker", state="active")
            assert not volunteer.events.of("pausing")
            card.write_text(f"{desktop}{os.getpid()} G 200 80\n")
            paused = volunteer.events.wait("paused", cause="gpu")
            assert f"(pid {os.getpid()}) uses the GPU" in paused["text"]
            assert_memory_is_free(volunteer, first)
            run.events.wait("checkpoint", step=3)
            assert states_after("resume") == ["paused"]
            card.unlink()
            volunteer.events.wait_for(lambda: volunteer.events.said("GPU is lost"))
            assert not volunteer.events.of("resumed")
            card.write_text(desktop)
            run.release()
            run.finish()
            assert volunteer.finish() == 0
    steps = [event["step"] for event in run.events.of("step")]
    assert steps == sorted(set(steps)) and not run.events.of("worker", state="lost")
    assert_exact(settings, run.events)


class OnTwoCpus(WorkerProcess):
    """Shows the supervisor two devices, in place of two GPUs."""

    def poll(self):
        events = super().poll()
        if self.machine:
            self.machine["devices"] = [{"name": f"cpu:{index}", "uuid": None} for index in range(2)]
        return events

    def start_on(self, device_index):
        super().start_on(0)


def test_each_device_has_a_process_that_keeps_the_hours(tmp_path):
    events = Events()
    clock = [datetime(2024, 1, 1, 6, 59)]
    options = WorkerProcessOptions("cpu", None, 2, 1, 0, str(tmp_path), 1 << 30)
    with (
        Serving(save_tiny_model(tmp_path / "model"), tmp_path, [], wait=False, timeouts={"grace": 0.1}) as serving,
        ThreadPoolExecutor() as pool,
    ):
        availability = Availability(Hours(["22:00-07:00"]))
        supervisor = Supervisor(lambda: OnTwoCpus(serving.join, options), availability, events.add, lambda: clock[0])
        running = pool.submit(supervisor.run)
        try:
            serving.events.wait("ready")
            events.wait("worker", 2, state="active")
            clock[0] = datetime(2024, 1, 1, 7, 0)
            paused = events.wait("paused", 2, cause="hours")
            assert paused["until"] == datetime(2024, 1, 1, 22, 0).timestamp() and "22:00" in paused["text"]
            pids = {event["pid"] for event in events.of("worker", state="left", reason="drained")}
            assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
            assert states_after("pause", "--for", "1h") == ["paused"] * 2
            clock[0] = datetime.now().replace(year=datetime.now().year + 4, hour=22)
            events.wait("resumed", 2)
        finally:
            supervisor.leave()
        running.result(DEADLINE)


def test_a_worker_does_not_outlive_a_killed_volunteer(tmp_path):
    with (
        Serving(save_tiny_model(tmp_path / "model"), tmp_path, [], wait=False) as serving,
        Command("join", serving.join) as volunteer,
    ):
        (worker,) = eventually(volunteer.descendants)
        volunteer.process.kill()
        eventually(lambda: not is_running(worker))
    assert forked("pause").returncode == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["join", "invite", "--hours", "night"], "--hours takes"),
        (["join", "invite", "--idle-time", "1m"], "needs --step-aside"),
        (["join", "invite", "--step-aside", "--idle-time", "soon"], "--idle-time takes a time"),
        (["pause", "--for", "ever"], "--for takes a time"),
    ],
)
def test_bad_input(arguments, message):
    result = forked(*arguments)
    assert result.returncode == 2 and message in result.stderr
