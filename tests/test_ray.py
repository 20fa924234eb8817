"""The command, with real Ray actors."""

import os
import re
import shutil
import signal

import psutil
import pytest

from tests.commands import Training, is_running, swarm, write_run_file
from tests.nodes import ray_nodes
from tests.reference import GENTLE, assert_exact, load, make_settings, train_alone
from tests.swarms import eventually

pytest.importorskip("ray")
pytestmark = pytest.mark.slow


def test_a_private_cluster_through_a_kill_ctrl_c_a_resume_and_an_export(tmp_path):
    settings = make_settings(
        tmp_path, model_changes={"tie_word_embeddings": True}, workers=4, steps=10**6, optimizer=GENTLE
    )
    with Training(settings) as first:
        first.events.more_steps()
        victim = first.events.active()[0]
        os.kill(victim["pid"], signal.SIGKILL)
        first.events.wait("worker", state="lost", worker=victim["worker"])
        first.events.wait_for(lambda: len(first.events.active()) == 4)
        first.events.more_steps()
        processes = first.descendants()
        stopped = first.interrupt()
    assert first.events.of("checkpoint")[-1]["step"] == stopped and not first.events.of("restore")
    assert len(processes) > 4 and eventually(lambda: not any(map(is_running, processes)))

    settings["steps"] = stopped + 2
    resumed = swarm("train", write_run_file(settings), "workers=1", "stages=3")
    assert resumed.returncode == 0, resumed.stderr
    assert f"continuing after step {stopped}\n" in resumed.stdout and "tokens/s" in resumed.stdout
    assert swarm("export", settings["output"], tmp_path / "model-out").returncode == 0
    expected = train_alone(settings)
    assert [event["loss"] for event in first.events.steps()] == pytest.approx(expected.losses[:stopped], rel=1e-4)
    for name, weights in load(tmp_path / "model-out").state_dict().items():
        assert (weights - expected.weights[name]).abs().max() < 1e-4


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_run_contacts_only_loopback_and_leaves_the_home_folder_alone(tmp_path):
    settings, log, home = make_settings(tmp_path, stages=1), tmp_path / "calls", tmp_path / "home"
    home.mkdir()
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", log]
    with Training(settings, prefix=tracer, environment={"HOME": str(home)}) as training:
        assert training.finish() == 0
    hosts = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', log.read_text()))
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not list(home.iterdir())
    assert_exact(settings, training.events)


def test_nodes_and_coordinators_come_and_go(tmp_path):
    timeouts = {"grace": 60}
    settings = make_settings(
        tmp_path, workers=3, steps=10**6, optimizer=GENTLE, timeouts=timeouts, checkpoint={"minutes": 60}
    )
    with ray_nodes() as nodes:
        for _ in range(3):
            nodes.order("add", 1)
        with Training(settings, environment=nodes.environment) as first:
            events = first.events
            events.more_steps()
            held = [worker["blocks"] for worker in events.active()]
            replica = next(worker for worker in events.active() if held.count(worker["blocks"]) == 2)
            nodes.order("kill", replica["pid"])
            events.wait("worker", state="lost", worker=replica["worker"])
            events.more_steps()
            sole, other = events.active()
            assert nodes.order("drain", sole["pid"])
            events.wait("worker", state="left", worker=sole["worker"])
            events.more_steps()
            first.process.kill()
            first.finish()
        assert not events.of("restore") and [worker["worker"] for worker in events.active()] == [other["worker"]]

        # The survivor has steps that no checkpoint has. They carry over, first as they are and then to another layout.
        with Training(settings, "workers=1", environment=nodes.environment) as second:
            assert (
                second.events.wait("restore")["step"]
                >= events.steps()[-1]["step"]
                > events.of("checkpoint")[-1]["step"]
            )
            second.events.more_steps()
            second.process.kill()
            second.finish()
        with Training(settings, "workers=1", "stages=3", "timeouts.orphan=3", environment=nodes.environment) as third:
            assert third.events.wait("restore")["step"] >= second.events.steps()[-1]["step"]
            third.events.more_steps()
            (survivor,) = third.events.active()
            assert (survivor["pid"], len(survivor["blocks"])) == (other["pid"], 3)
            third.process.kill()
            third.finish()
        orphan = psutil.Process(other["pid"])
        assert eventually(lambda: not is_running(orphan))

    steps = {event["step"]: event["loss"] for run in (first, second, third) for event in run.events.steps()}
    expected = train_alone(settings | {"steps": max(steps)}).losses
    assert steps == pytest.approx({step: expected[step - 1] for step in steps}, rel=1e-4)
