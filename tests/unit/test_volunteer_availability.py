"""When a volunteer's machine is lent: its hours, its owner's use of the GPU, and the life of a worker's process."""

import random
from datetime import datetime, timedelta

import pytest

from swarm.cli.volunteer.device_loan import HAND_OVER_SECONDS, DeviceLoan, Pause
from swarm.cli.volunteer.gpu_use import GpuProcess, OwnerUse
from swarm.cli.volunteer.hours import Hours
from swarm.cli.volunteer.worker_process import Unreachable
from swarm.errors import GROUP_FAILED, InputError, SwarmError
from swarm.terminal.display import TerminalSummary

DAYS = "mon", "tue", "wed", "thu", "fri", "sat", "sun"
MONDAY = datetime(2024, 1, 1)
WORKER = 4_000_001


def at(text):
    day, time = text.split()
    return MONDAY + timedelta(days=DAYS.index(day), hours=int(time[:2]), minutes=int(time[3:]))


@pytest.mark.parametrize(
    ("windows", "now", "start"),
    [
        ([], "wed 12:00", None),
        (["22:00-07:00"], "wed 21:59", "wed 22:00"),
        (["22:00-07:00"], "mon 06:59", None),
        (["22:00-07:00"], "mon 07:00", "mon 22:00"),
        (["Mon-Fri 19:00-8:00"], "sat 07:59", None),
        (["mon-fri 19:00-08:00"], "mon 07:00", "mon 19:00"),
        (["mon-fri 19:00-08:00", "sat, sunday"], "sun 23:59", None),
        (["fri-mon 12:00-24:00"], "tue 00:00", "fri 12:00"),
    ],
)
def test_hours(windows, now, start):
    assert Hours(windows).next_start(at(now) + timedelta(seconds=30)) == (start and at(start))


@pytest.mark.parametrize("seed", range(20))
def test_random_hours_agree_with_intervals_of_dates(seed):
    choose = random.Random(seed)
    windows = []
    intervals = []
    for _ in range(choose.randint(1, 3)):
        days = choose.sample(range(7), choose.randint(1, 3))
        start, end = choose.sample(range(24), 2)
        windows.append(f"{','.join(DAYS[day] for day in days)} {start}:15-{end}:15")
        for day in days:
            for week in (-1, 0, 1):
                first = MONDAY + timedelta(weeks=week, days=day, hours=start, minutes=15)
                intervals.append((first, first + timedelta(hours=(end - start) % 24)))
    hours = Hours(windows)
    for _ in range(20):
        now = MONDAY + timedelta(seconds=choose.randrange(7 * 86400))
        is_inside = any(first <= now < end for first, end in intervals)
        assert hours.next_start(now) == (None if is_inside else min(first for first, _ in intervals if first > now))


@pytest.mark.parametrize("window", ["", "22-07", "24:00-07:00", "9:00-9:00", "9:60-10:00", "mo", "mon-", "122:00-7:00"])
def test_bad_hours(window):
    with pytest.raises(InputError, match="--hours takes"):
        Hours([window])


def answers(readings, idle_seconds=5, worker_from=0):
    """Whether the card counts as in use after each second's reading."""
    use = OwnerUse(iter(readings).__next__, idle_seconds)
    found = ""
    for second in range(len(readings)):
        has_worker = second >= worker_from
        use.update(second, has_worker, WORKER if has_worker else None)
        use.update(second + 0.5, has_worker, WORKER if has_worker else None)
        found += "X" if use.user else "."
    return found


def with_loads(*percents):
    ours = GpuProcess(WORKER, 20 << 30, 100)
    return [[ours, GpuProcess(4_000_002, 300 << 20, percent, has_graphics=True)] for percent in percents]


def test_use_must_last_and_so_must_the_idle_time():
    assert answers(with_loads(0, 90, 90, 90, 0, 90, 0)) == "......."
    assert answers(with_loads(0, 90, 90, 90, 90, 0, 0, 90, 0, 0, 0, 0, 0, 0)) == "....XXXXXXXXX."
    assert answers(with_loads(90, 0)) == "XX"


def test_a_middling_load_changes_nothing():
    assert answers(with_loads(*[15] * 8)) == "." * 8
    assert answers(with_loads(90, *[15] * 8)) == "X" * 9


def test_memory_alone_counts_for_a_job_and_for_a_large_graphics_program():
    assert answers([[GpuProcess(4_000_002, 300 << 20)]], worker_from=1) == "X"
    assert answers([[GpuProcess(4_000_002, 2 << 30, has_graphics=True)]]) == "X"


def test_in_a_container_the_worker_does_not_step_aside_for_itself():
    ours = GpuProcess(77, 20 << 30, 100)
    theirs = GpuProcess(78, 1 << 30)
    assert answers([[], [], *[[ours]] * 6, *[[theirs, ours]] * 4], worker_from=1) == "." * 11 + "X"
    # Outside one, a job that starts just before the worker's context is taken for it only until that appears.
    assert answers([[], [theirs], *[[theirs, GpuProcess(WORKER)]] * 4], worker_from=1) == ".....X"


class ScriptedProcess:
    def __init__(self):
        self.orders = []
        self.has_ended = False
        self.failure = None
        self.last_state = {"worker": "v-1", "state": "active", "host": "h", "pid": 1, "device": "cpu", "reason": ""}

    def start_on(self, index):
        self.orders.append(index)

    def drain(self):
        self.orders.append("drain")

    def kill(self):
        self.orders.append("kill")
        self.has_ended = True

    def poll(self):
        return []

    def error(self):
        return self.failure

    def leave(self, reason):
        self.last_state |= {"state": "left", "reason": reason}
        self.has_ended = True


@pytest.fixture
def events():
    return []


@pytest.fixture
def loan(events):
    loan = DeviceLoan("cuda:1", 1, ScriptedProcess, events.append)
    loan.update(0, None, False)
    return loan


PAUSE = Pause("gpu", "a game uses the GPU")


def test_a_hand_over_that_never_ends_is_cut_short(loan, events):
    process = loan.process
    for now in (1, HAND_OVER_SECONDS):
        loan.update(now, PAUSE, False)
    assert process.orders == [1, "drain"] and loan.status.state == "pausing"
    for now in (2, 3, 4):
        loan.update(HAND_OVER_SECONDS + now, PAUSE, False)
    assert process.orders[2:] == ["kill"] and loan.status.state == "paused"
    summary = TerminalSummary(is_volunteer=True)
    assert [summary.line(event) for event in events] == [
        "cuda:1 is handing over, to pause: a game uses the GPU",
        "worker v-1 (h, pid 1) left: it ended with no hand-over",
        "cuda:1 is paused, and its memory is free: a game uses the GPU",
    ]


def test_a_resume_during_the_hand_over_lets_it_finish(loan, events):
    first = loan.process
    loan.update(1, PAUSE, False)
    loan.update(2, None, False)
    assert loan.process is first and "starts again" in loan.status.text
    first.leave("drained")
    loan.update(3, None, False)
    assert loan.process.orders == [1] and [event["event"] for event in events] == ["pausing", "resumed"]


def test_a_run_that_ends_during_the_hand_over_is_not_waited_for(loan):
    loan.update(1, PAUSE, False)
    loan.process.leave("the run is finished")
    loan.update(2, PAUSE, False)
    assert loan.is_over and not loan.error


def test_a_group_that_loses_a_rank_is_started_again_three_times(loan):
    error = SwarmError(GROUP_FAILED + "the process of rank 1 ended")
    for now in range(1000, 5000, 1000):
        assert not loan.is_over
        vars(loan.process).update(last_state={"state": "left", "reason": ""}, failure=error, has_ended=True)
        loan.update(now, None, False)
        loan.update(now + 500, None, False)
    assert (loan.process, loan.error) == (None, error)


@pytest.mark.parametrize(
    ("was_paused", "error", "is_retried"),
    [(True, Unreachable("away"), True), (False, Unreachable("away"), False), (True, SwarmError("revoked"), False)],
)
def test_only_a_swarm_that_is_away_after_a_pause_is_tried_again(loan, was_paused, error, is_retried):
    if was_paused:
        loan.update(1, PAUSE, False)
        loan.process.leave("drained")
        loan.update(2, None, False)
    vars(loan.process).update(last_state=None, failure=error, has_ended=True)
    loan.update(3, None, False)
    assert loan.process is None
    loan.update(60, None, False)
    assert (loan.process is not None, loan.error) == (is_retried, None if is_retried else error)
