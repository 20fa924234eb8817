"""Events fold into incidents, which the terminal and the dashboard put in the same words."""

import os
import random
import re
import select
import time

import pytest
from rich.console import Console

from swarm.coordinator.events import Reporter
from swarm.scheduling import decisions as out
from swarm.terminal.display import TerminalSummary, display
from swarm.web.curves import Curve, ServingCurves, Timings
from swarm.web.run_summary import RunSummary, View


class Run:
    """A run whose steps take a second. Workers a and b hold blocks 0-1, and c holds blocks 2-3."""

    def __init__(self, is_serving=False):
        self.summary = RunSummary()
        self.terminal = TerminalSummary()
        self.events = []
        self.lines = []
        self.now = 1000.0
        self.step = 0
        self.start(is_serving)

    def emit(self, kind, **fields):
        event = {"event": kind, "time": self.now, **fields}
        self.events.append(event)
        self.summary.add(event)
        self.terminal.add(event)
        self.lines += (self.terminal.line(event) or "").splitlines()

    def start(self, is_serving=False):
        self.emit("listening", address="here", state="folder")
        if not is_serving:
            self.emit("plan", steps=1000, seconds=1.0, stages=[[0, 2], [2, 4]], precision="fp32")
        for name, first in (("a", 0), ("b", 0), ("c", 2)):
            self.hold(name, first)

    def worker(self, name, state, blocks=(), reason=""):
        self.emit("worker", worker=name, state=state, blocks=blocks, reason=reason, host="h", pid=1, device="cpu")

    def hold(self, name, first):
        self.worker(name, "active", [[first, first + 2]])

    def lose(self, name):
        self.worker(name, "lost", reason="its connection closed")

    def train(self, until):
        while self.step < until:
            self.step += 1
            self.now += 1
            self.emit("step", step=self.step, loss=1 / self.step, grad_norm=1.0, tokens=10, seconds=1.0)

    def decide(self, decision):
        Reporter(lambda event: self.emit(event.pop("event"), **event | {"time": self.now})).decision(decision)

    def roll_back(self, step, has_backup=False):
        self.decide(out.RollBack("a cause", has_backup, step))

    def resume(self):
        """The new coordinator has a new terminal."""
        self.terminal = TerminalSummary()
        self.terminal.recall(self.events)
        self.start()

    def panel(self):
        console = Console(width=500, color_system=None)
        with console.capture() as captured:
            console.print(self.terminal.panel(self.now))
        return captured.get()

    def seconds_lost(self):
        return [each["seconds_lost"] for each in reversed(self.page()["incidents"])]

    def restore(self, step, fallback=None):
        if fallback:
            self.roll_back(step, fallback == "backup")
        self.step = step
        self.emit("restore", step=step)

    def page(self):
        return self.summary.page(self.now, View(incidents=1000))

    def texts(self):
        return [" ".join([each["headline"], *each["details"]]) for each in reversed(self.page()["incidents"])]


def test_a_replica_costs_no_steps_and_its_replacement_is_named_in_both_places():
    run = Run()
    run.train(10)
    run.lose("b")
    run.now += 2
    run.train(12)
    assert run.texts()[0].endswith("No replacement has come yet.")
    run.hold("d", 0)
    assert run.texts() == [
        "b on h was lost after step 10: its connection closed. It held blocks 0-1. No steps were lost. "
        "Time lost: 2.0 s. Its replacement is d."
    ]
    assert run.lines[-1] == f"incident 1: {run.texts()[0]}"


@pytest.mark.parametrize("fallback", ["checkpoint", None])  # Release 0.1.0 did not say where it went back to.
def test_the_time_lost_rises_from_the_kill_until_the_steps_are_repeated(fallback):
    run = Run()
    run.train(110)
    run.lose("c")
    run.now += 5
    assert (run.page()["recovery"], run.page()["lost_seconds"]) == ("recovering", 4)
    run.hold("b", 2)
    run.restore(80, fallback)
    assert "30 steps are being repeated" in run.lines[-1] and run.page()["loss"] == 1 / 80
    assert run.terminal.losses[-1] == 1 / 80
    run.train(100)
    assert (run.page()["recovery"], run.page()["lost_seconds"]) == ("repeating", 24)
    run.train(200)
    assert (run.page()["recovery"], run.page()["lost_seconds"]) == (None, 35)
    assert "30 steps were lost and repeated" in run.texts()[0] and "Time lost: 35 s." in run.texts()[0]
    assert "30 step(s) and 35 s lost" in run.panel() and run.texts()[0] in run.panel()


def test_steps_are_lost_as_the_rollback_begins_though_no_worker_can_load_the_checkpoint():
    run = Run()
    run.train(110)
    run.lose("c")
    run.roll_back(80)
    run.now += 60
    page = run.page()
    assert (page["step"], page["lost_steps"], page["loss"], page["recovery"]) == (80, 30, 1 / 80, "recovering")
    assert page["curves"]["loss"][-1][0] == 80
    assert "30 steps were lost, back to the checkpoint of step 80. Time lost so far: 59 s" in run.texts()[0]
    assert all(text in run.panel() for text in ("step 80/1000", "recovering", run.texts()[0]))
    assert "left" not in run.panel()


@pytest.mark.parametrize(("expected", "restored"), [(80, 40), (0, 80)])  # The newest is damaged, or was deleted.
def test_the_restore_corrects_the_step_that_the_rollback_expected(expected, restored):
    run = Run()
    run.train(110)
    run.lose("c")
    run.roll_back(expected)
    run.restore(restored)
    page = run.page()
    assert (page["lost_steps"], page["loss"], len(page["curves"]["loss"])) == (110 - restored, 1 / restored, restored)
    assert f"{110 - restored} steps are being repeated, from the checkpoint of step {restored}" in run.texts()[0]
    assert page["log"][-1]["text"] == f"went back from step 110 to step {restored}"


def test_a_stop_has_the_step_of_its_event():
    run = Run()
    run.train(110)
    run.lose("c")
    run.emit("stopped", step=80)  # Release 0.1.0 did not say where a rollback led.
    assert (run.page()["step"], run.page()["lost_steps"]) == (80, 30) and "30 steps were lost" in run.texts()[0]


def test_a_node_that_dies_charges_its_sole_holder_and_not_its_replica():
    run = Run()
    run.train(110)
    run.lose("a")
    run.lose("c")
    run.now += 600
    run.restore(80, "checkpoint")
    run.hold("d", 2)
    run.train(120)
    assert run.seconds_lost() == [0, 630]


def test_a_second_loss_in_a_replay_has_its_own_wait_and_its_own_steps():
    run = Run()
    run.train(110)
    for name, replacement, wait, until in (("c", "d", 10, 95), ("d", "e", 600, 120)):
        run.lose(name)
        run.now += wait
        run.restore(80, "checkpoint")
        run.hold(replacement, 2)
        run.train(until)
    assert run.seconds_lost() == [10 + 30, 600 + 15]


def test_a_worker_that_is_lost_during_a_rollback_keeps_its_blocks_and_shares_the_cost():
    run = Run()
    run.train(110)
    run.lose("c")
    run.worker("a", "joined")
    run.worker("b", "joined")
    run.roll_back(80)
    run.lose("a")
    assert (
        "after step 110: its connection closed. It held blocks 0-1. The cost is counted with incident 1"
        in run.texts()[1]
    )


def test_harmless_incidents_crowd_out_neither_the_unsettled_nor_the_costly():
    run = Run()
    run.train(10)
    run.lose("c")
    run.restore(8, "checkpoint")
    run.hold("d", 2)
    run.train(20)
    run.lose("d")
    for name in "pqrst":
        run.worker(name, "joined")
        run.lose(name)
    assert [each["number"] for each in run.summary.page(view=View(incidents=3))["incidents"]] == [7, 2, 1]
    assert re.findall(r"incident (\d):", run.panel()) == ["7", "2", "1"]
    run.lose("a")
    run.lose("b")
    assert [each["number"] for each in run.summary.page(view=View(incidents=1))["incidents"]] == [9, 8, 2]


def test_the_time_lost_rises_again_when_a_stopped_replay_resumes():
    run = Run()
    run.train(110)
    run.lose("c")
    run.restore(80, "checkpoint")
    run.train(90)
    run.emit("stopped", step=90)
    run.now += 500
    run.resume()
    run.now += 20
    run.restore(90)
    run.train(120)
    assert run.seconds_lost() == [pytest.approx(30, abs=1)] and run.texts()[0] in run.panel()


def test_a_loss_before_the_first_step_costs_time():
    run = Run()
    run.lose("c")
    run.now += 60
    assert run.page()["lost_seconds"] == 59
    run.restore(0, "start")
    run.train(5)
    assert run.seconds_lost() == [60]


def test_an_idle_spare_costs_no_time():
    run = Run()
    run.train(10)
    run.worker("spare", "joined")
    run.lose("spare")
    run.now += 600  # An evaluation.
    run.train(11)
    assert run.page()["lost_seconds"] == 0 and run.texts()[0].endswith("It held no blocks. No steps were lost.")


def test_a_rollback_from_the_last_step_is_settled_by_that_step():
    run = Run()
    run.train(1000)
    run.lose("c")
    run.restore(990, "checkpoint")
    run.train(1000)
    run.now += 600
    assert run.page()["recovery"] is None and "lost and repeated" in run.texts()[0] and run.seconds_lost() == [10]


def test_a_device_groups_later_word_is_the_reason():
    run = Run()
    run.train(10)
    run.lose("a")
    run.decide(out.Notice("worker a ended", {"worker": "a", "cause": "rank 1 ended"}))
    assert run.lines[-1].startswith("incident 1: a on h was lost after step 10: rank 1 ended.")
    assert not run.page()["incidents"][0].keys() & {"outcome", "awaits_replacement", "counted_with"}


def test_an_incident_cannot_steer_the_terminal():
    run = Run()
    run.train(10)
    run.worker("a", "lost", reason="[red]\x1b[2J\nstep 11")
    for text in (run.lines[-1], run.panel()):
        assert r"a on h was lost after step 10: [red]\x1b[2J\nstep 11." in text and "\x1b" not in text


def test_the_time_left_rises_in_the_panel_while_a_step_is_overdue():
    run = Run()
    run.train(10)
    assert "0:16:30 left" in run.panel()
    run.now += 11
    assert "0:33:00 left" in run.panel()


def test_a_live_panel_counts_the_time_lost_while_no_event_comes(monkeypatch, capfd):
    monkeypatch.setenv("TERM", "xterm")
    run = Run()
    run.train(10)
    run.lose("c")
    screen, terminal = os.openpty()
    os.dup2(terminal, 1)  # `capfd` puts it back.
    shown = b""
    with display(as_json=False) as show:
        shift = time.time() - run.now - 1
        for event in run.events:
            show(event | {"time": event["time"] + shift})
        while len(set(re.findall(rb"and ([\d.]+ s) lost", shown))) < 3:
            assert select.select([screen], [], [], 10)[0] and len(shown) < 100_000
            shown += os.read(screen, 1 << 16)
    os.close(terminal)
    os.close(screen)


def test_the_clock_adds_no_lost_time_while_earlier_events_are_being_read():
    run = Run()
    run.summary.is_caught_up = False
    run.train(10)
    run.lose("c")
    assert run.summary.figures(run.now + 1000)["lost_seconds"] == 0


def test_a_step_that_was_committed_before_the_loss_does_not_end_the_incident():
    run = Run()
    run.train(20)
    run.lose("c")
    run.train(21)
    run.restore(0, "start")
    (text,) = run.texts()
    assert "There was no checkpoint; all 21 steps were lost" in text and run.page()["loss"] is None


def test_workers_that_are_lost_together_share_one_cost():
    run = Run()
    run.train(50)
    run.lose("a")
    run.now += 3
    run.lose("b")
    run.restore(48, "backup")
    run.hold("b", 0)
    run.train(60)
    first, second = run.texts()
    assert "counted with incident 2" in first and "Time lost" not in first
    assert "2 steps were lost and repeated, from the backup of step 48. Time lost: 5.0 s. It has come back." in second


def test_a_stop_is_no_incident_but_a_crash_is():
    run = Run()
    run.train(10)
    run.emit("stopped", step=10)
    run.now += 500
    run.start()
    run.restore(5)  # As the user asked.
    run.train(20)
    assert (run.texts(), run.page()["lost_seconds"]) == ([], 0)
    run.now += 60
    run.resume()
    run.step = 0
    run.train(1)
    (text,) = run.texts()
    assert text.startswith("The coordinator ended without warning after step 20. There was no checkpoint; all 20")
    assert run.lines[-1] == f"incident 1: {text}"
    assert run.page()["curves"]["loss"] == [(1, 1)]


@pytest.mark.parametrize(
    ("end", "cost"),
    [
        ({"kind": "failed", "text": "x", "step": 8}, "2 steps are in no checkpoint, and may be lost."),
        ({"kind": "failed", "text": "x"}, "Any steps since the newest checkpoint may be lost."),  # Release 0.1.0.
        ({"kind": "stopped", "step": 8, "has_unsaved_steps": True}, "2 steps were lost, back to the checkpoint"),
    ],
)
def test_an_end_that_saves_nothing_costs_what_the_resume_repeats(end, cost):
    run = Run()
    run.train(10)
    run.emit(**end)
    run.now += 500
    assert cost in run.texts()[0] and cost in run.lines[-1] and run.page()["lost_seconds"] == 0
    run.resume()
    run.restore(8)
    (text,) = run.texts()
    assert "2 steps are being repeated" in text and run.lines[-1] == f"incident 1: {text}"


def test_a_run_that_fails_on_its_way_to_a_backup_has_only_its_checkpoint():
    run = Run()
    run.train(110)
    run.lose("c")
    run.roll_back(110, has_backup=True)
    run.emit("failed", text="no worker came", step=80)
    assert "30 steps are in no checkpoint" in run.texts()[0]
    assert any("30 steps are in no checkpoint" in line for line in run.lines)
    run.resume()
    run.restore(80)
    assert "30 steps are being repeated, from the weights of step 80" in run.texts()[0]


def test_a_run_that_fails_after_a_checkpoint_of_its_last_step_loses_none():
    run = Run()
    run.train(10)
    run.emit("failed", text="a bad file", step=10)
    assert run.texts() == [
        "The run failed after step 10: a bad file. No steps were lost: the newest checkpoint has them all."
    ]


def test_a_served_model_loses_time_only_while_a_block_has_no_worker():
    run = Run(is_serving=True)
    run.worker("b", "left", reason="drained")
    run.lose("c")
    run.now += 7
    assert "No request can be answered" in run.texts()[0]
    run.hold("d", 2)
    run.now += 100
    (text,) = run.texts()
    assert text.endswith("had to wait until each block had a worker again. Time lost: 7.0 s. Its replacement is d.")


@pytest.mark.parametrize("seed", range(20))
def test_the_incidents_add_up_to_what_was_lost(seed):
    chance = random.Random(seed)
    run = Run()
    run.train(5)
    repeated = 0
    lost_so_far = 0
    for _ in range(30):
        name = chance.choice("abc")
        run.lose(name)
        run.now += chance.randrange(10)
        if name == "c":
            back = chance.randint(0, run.step)
            repeated += run.step - back
            run.restore(back, "checkpoint")
        run.hold(name, 2 if name == "c" else 0)
        run.train(run.step + chance.randrange(20))
        assert run.page()["lost_seconds"] >= lost_so_far
        lost_so_far = run.page()["lost_seconds"]
    run.train(run.page()["furthest_step"] + 1)
    page = run.page()
    assert page["lost_steps"] == sum(each["steps_lost"] for each in page["incidents"]) == repeated
    assert page["lost_seconds"] == sum(each["seconds_lost"] or 0 for each in page["incidents"])
    assert page["lost_seconds"] == run.now - 1000 - run.step
    assert [each["is_settled"] for each in page["incidents"]] == [True] * 30


def test_a_full_curve_keeps_its_means_and_a_window_has_its_detail():
    curve = Curve(capacity=4096)
    for step in range(1, 10_001):
        curve.add(step, step)
    assert curve.points((100, 108)) == [(100, 98.5), (104, 102.5), (108, 106.5)]
    assert (curve.points()[0], curve.values_per_point(), curve.newest) == ((16, 8.5), 16, None)


def test_a_mean_wait_is_of_the_last_minute_that_had_any():
    curves = ServingCurves()
    for now, total in ((0, (1, 9.0)), (100, (2, 10.0)), (101, (5, 11.0)), (500, (5, 11.0))):
        curves.add(now, 0, None, {"first_token": Timings(*total)})
    assert curves.means() == {"first_token": 0.5} and len(curves.points()["first_token"]) == 3
