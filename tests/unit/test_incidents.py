"""Events fold into incidents, which the terminal and the dashboard put in the same words."""

import random

import pytest
from rich.console import Console

from swarm.terminal.display import TerminalSummary
from swarm.web.curves import Curve, ServingCurves, Timings
from swarm.web.run_summary import RunSummary, View


class Run:
    """A run whose steps take a second. Workers a and b hold blocks 0-1, and c holds blocks 2-3."""

    def __init__(self, is_serving=False):
        self.summary = RunSummary()
        self.terminal = TerminalSummary()
        self.lines = []
        self.now = 1000.0
        self.step = 0
        self.start(is_serving)

    def emit(self, kind, **fields):
        event = {"event": kind, "time": self.now, **fields}
        self.summary.add(event)
        self.terminal.add(event)
        self.lines += (self.terminal.line(event) or "").splitlines()

    def start(self, is_serving=False):
        self.emit("listening", address="here", state="folder")
        if not is_serving:
            self.emit("plan", steps=1000, stages=[[0, 2], [2, 4]], precision="fp32")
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

    def restore(self, step, fallback=None):
        if fallback:
            self.emit("notice", text="going back", cause="a cause", fallback=fallback)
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
    console = Console(width=500, color_system=None)
    with console.capture() as captured:
        console.print(run.terminal.panel())
    assert "30 step(s) and 35 s lost" in captured.get() and run.texts()[0] in captured.get()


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
    run.start()
    run.step = 0
    run.train(1)
    (text,) = run.texts()
    assert text.startswith("The coordinator ended without warning after step 20. There was no checkpoint; all 20")
    assert run.page()["curves"]["loss"] == [(1, 1)]


@pytest.mark.parametrize("end", [{"kind": "failed", "text": "x"}, {"kind": "stopped", "has_unsaved_steps": True}])
def test_an_end_that_saves_nothing_costs_what_the_resume_repeats(end):
    run = Run()
    run.train(10)
    run.emit(**end, step=8)
    run.now += 500
    assert "may be lost" in run.texts()[0] and run.page()["lost_seconds"] == 0
    run.start()
    run.restore(8)
    assert "2 steps are being repeated" in run.texts()[0]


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
    assert [each["outcome"] for each in page["incidents"]] == ["settled"] * 30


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
