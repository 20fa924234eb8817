"""Device groups through the real commands: as Ray actors, and lent by a volunteer."""

import signal

import psutil
import pytest

from swarm.cli.status import read_status
from swarm.web.run_summary import RunSummary
from tests.support.cli import Command, Training, is_running, swarm
from tests.support.reference_trainer import GENTLE, make_settings, train_alone
from tests.support.training_swarm import Swarm, eventually

pytestmark = pytest.mark.slow


def followers_of(worker):
    return [child for child in psutil.Process(worker["pid"]).children() if "follower" in " ".join(child.cmdline())]


def assert_losses_are_exact(settings, events):
    losses = [event["loss"] for event in events.steps()][:40]
    expected = train_alone(settings | {"steps": len(losses)}).losses
    assert losses == pytest.approx(expected, rel=1e-4)


def test_a_group_on_ray_is_replaced_as_one_when_a_follower_is_killed(tmp_path):
    pytest.importorskip("ray")
    settings = make_settings(tmp_path, steps=10**6, stages=1, optimizer=GENTLE, parallel=[{"tensor": 2}, {}])
    with Training(settings) as training:
        events = training.events
        group = events.wait("worker", state="active", devices=2)
        events.wait("worker", state="active", devices=1)
        assert [kind["parallel"] for kind in events.wait("plan")["kinds"]] == [{"tensor": 2}, {}]
        events.more_steps()
        leader = psutil.Process(group["pid"])
        (follower,) = followers_of(group)
        follower.kill()
        events.wait("worker", state="lost", worker=group["worker"])
        eventually(lambda: not is_running(leader))
        replacement = events.wait_for(lambda: [e for e in events.of("worker", devices=2) if e["pid"] != leader.pid])[0]
        assert replacement["parallel"] == {"tensor": 2}
        events.wait("worker", state="active", worker=replacement["worker"])
        summary = RunSummary()
        for event in list(events.all):
            summary.add(event)
        assert "its device group failed: the process of its rank 1 ended" in summary.page()["incidents"][-1]["headline"]
        events.more_steps()
        workers = read_status(events.wait("listening")["connect"])["workers"]
        assert sorted(worker["devices"] for worker in workers) == [1, 2]
        processes = training.descendants()
        training.interrupt()
    assert eventually(lambda: not any(map(is_running, processes))) and not events.of("restore")
    assert_losses_are_exact(settings, events)


def test_a_volunteer_lends_a_group_and_a_pause_frees_every_rank(tmp_path):
    settings = make_settings(tmp_path, steps=10**6, stages=1, optimizer=GENTLE, checks={"rate": 1})
    with Swarm(settings, 1, hold_at=3) as run:
        events = run.events
        invite = events.wait("listening")["join"]
        refused = swarm("join", invite, "--parallel", "fsdp=two")
        assert refused.returncode == 2 and "--parallel looks like" in refused.stderr
        with Command("join", invite, "--parallel", "fsdp=2", "--device", "cpu", "--memory", "2GiB") as lent:
            group = events.wait("worker", state="joined", parallel={"fsdp": 2, "zero": 3})
            run.release(until=30)
            events.wait("worker", worker=group["worker"], state="active")
            events.wait("step", step=29)
            assert lent.events.wait("worker", state="active")["devices"] == 2
            ranks = [psutil.Process(group["pid"]), *followers_of(group)]
            assert swarm("pause").returncode == 0 and len(ranks) == 2
            assert eventually(lambda: not any(map(is_running, ranks)))
            assert events.wait("worker", worker=group["worker"], state="left")
            lent.process.send_signal(signal.SIGINT)
            assert lent.finish() == 0 and lent.events.of("contribution")[-1]["tokens"] > 0
    assert not events.of("worker", state="lost")
    assert_losses_are_exact(settings, events)
