"""The command, with real Ray actors."""

import os
import re
import shutil
import signal

import psutil
import pytest

from swarm.cli.status import read_status
from tests.support.cli import Command, Training, is_running, swarm, write_run_file
from tests.support.ray_cluster import ray_nodes
from tests.support.reference_trainer import GENTLE, exported, make_settings, train_alone
from tests.support.training_swarm import eventually

pytest.importorskip("ray")
pytestmark = pytest.mark.slow


def test_a_private_cluster_with_a_volunteer_through_a_kill_ctrl_c_a_resume_and_an_export(tmp_path):
    tied = {"tie_word_embeddings": True}
    settings = make_settings(tmp_path, model_changes=tied, workers=2, steps=10**6, optimizer=GENTLE)
    with Training(settings) as first, Command("join", first.events.wait("listening")["join"], "--threads", 1) as lent:
        events = first.events
        volunteer = events.wait("worker", worker=lent.events.wait("worker")["worker"], state="active")["worker"]
        events.more_steps(5)
        status = read_status(events.wait("listening")["connect"])
        assert sorted(w["volunteer"] for w in status["workers"]) == [False, False, True] and status["step"] > 0
        lent.events.wait("worker", state="active")
        lent.process.send_signal(signal.SIGINT)
        assert lent.finish() == 0 and events.wait("worker", worker=volunteer, state="left")
        assert lent.events.of("contribution")[-1]["tokens"] > 0 and lent.events.all[-1]["state"] == "left"
        assert not events.of("worker", state="lost")

        victim = events.active()[0]
        os.kill(victim["pid"], signal.SIGKILL)
        events.wait("worker", state="lost", worker=victim["worker"])
        events.wait_for(lambda: len(events.active()) == 2)
        events.more_steps()
        processes = first.descendants()
        stopped = first.interrupt()
    assert events.of("checkpoint")[-1]["step"] == stopped
    assert len(processes) > 2 and eventually(lambda: not any(map(is_running, processes)))

    # The resume also shows that a run contacts only loopback, and leaves the home folder alone.
    settings["steps"] = stopped + 2
    log = tmp_path / "calls"
    home = tmp_path / "home"
    home.mkdir()
    tracer = []
    if shutil.which("strace"):
        tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", log]
    resumed = swarm(
        "train", write_run_file(settings), "workers=1", "stages=3", prefix=tracer, env=os.environ | {"HOME": str(home)}
    )
    assert resumed.returncode == 0 and not list(home.iterdir()), resumed.stderr
    assert f"continuing after step {stopped}\n" in resumed.stdout and "tokens/s" in resumed.stdout
    if tracer:
        hosts = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', log.read_text()))
        assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    expected = train_alone(settings)
    assert [event["loss"] for event in events.steps()] == pytest.approx(expected.losses[:stopped], rel=1e-4)
    for name, weights in exported(settings).state_dict().items():
        assert (weights - expected.weights[name]).abs().max() < 1e-4
    if not tracer:
        pytest.skip("the rest passed, but the check that a run contacts only loopback needs `strace` on PATH")


def test_swarms_share_a_cluster_whose_nodes_and_coordinators_come_and_go(tmp_path):
    options = {"timeouts": {"grace": 60}, "checkpoint": {"minutes": 60}}
    settings = make_settings(tmp_path, workers=2, steps=10**6, optimizer=GENTLE, **options)
    with ray_nodes() as nodes:
        for _ in range(2):
            nodes.order("add", 1)
        with Training(settings, environment=nodes.environment) as first:
            events = first.events
            events.more_steps()
            sole, other = events.active()
            orphan = psutil.Process(other["pid"])
            assert nodes.order("drain", sole["pid"])
            events.wait("worker", state="left", worker=sole["worker"])
            events.more_steps()
            first.process.kill()
            first.finish()
        assert not events.of("restore") and [worker["worker"] for worker in events.active()] == [other["worker"]]

        # Another swarm starts beside the survivor, and leaves it alone.
        nodes.order("add", 2)
        with Command("serve", settings["model"], environment=nodes.environment) as serve:
            serve.events.wait("ready")
            # The survivor has steps that no checkpoint has. They carry over, to another layout.
            changes = "workers=1", "stages=3", "timeouts.orphan=3"
            with Training(settings, *changes, environment=nodes.environment) as second:
                assert second.events.wait("restore")["step"] >= events.steps()[-1]["step"]
                second.events.more_steps()
                # The first run's order for a replacement may have been filled since. That one hands over and leaves.
                active = second.events.active
                second.events.wait_for(lambda: [(w["pid"], len(w["blocks"])) for w in active()] == [(other["pid"], 3)])
                second.process.kill()
                second.finish()
            assert [event["state"] for event in serve.events.of("worker")][-1] == "active"
            assert len({event["pid"] for event in serve.events.of("worker")} - {other["pid"]}) == 1
        assert eventually(lambda: not is_running(orphan))
    steps = {event["step"]: event["loss"] for run in (first, second) for event in run.events.steps()}
    expected = train_alone(settings | {"steps": max(steps)}).losses
    assert steps == pytest.approx({step: expected[step - 1] for step in steps}, rel=1e-4)
