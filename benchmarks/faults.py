"""What a lost replica, a slow replica and a slow store cost, on the small Llama with real Ray actors.

python -m benchmarks.faults [kill] [freeze] [uneven] [store]
"""

import itertools
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import Training, report, run_file
from tests.proxy import Proxy
from tests.seaweed import BUCKET, environment, seaweed

TRIALS = 7


def periods(steps):
    return [b["time"] - a["time"] for a, b in itertools.pairwise(steps)]


def lose_replicas(folder, number):
    """The extra seconds of each step that lost one, with the usual step's just before."""
    rng, results = random.Random(0), []
    with Training(folder, run_file(folder, workers=4, stages=2)) as training:
        for trial in range(TRIALS):
            while len(training.active()) < 4:
                training.next_event()
            steps = training.steps(5)[1:]
            usual = statistics.median(periods(steps))
            victim = sorted(training.active(), key=lambda worker: worker["blocks"])[trial % 4]
            time.sleep(usual * (trial + rng.random()) / TRIALS * 0.9)  # the trials spread over a step
            os.kill(victim["pid"], number)
            while training.workers[victim["worker"]]["state"] != "lost":
                if (event := training.next_event())["event"] == "step":
                    steps.append(event)
            results.append((training.until("step")["time"] - steps[-1]["time"] - usual, usual))
            if number == signal.SIGSTOP:
                os.kill(victim["pid"], signal.SIGCONT)
        assert not any(event["event"] == "restore" for event in training.events)
    return results


def kill(folder):
    extra = [seconds / usual for seconds, usual in lose_replicas(folder, signal.SIGKILL)]
    report(
        "extra steps after SIGKILL, 2x2", f"{statistics.median(extra):.2f}", f"target under 1; worst {max(extra):.2f}"
    )


def freeze(folder):
    extra = [seconds - usual for seconds, usual in lose_replicas(folder, signal.SIGSTOP)]
    detail = f"target under 5 s; worst {max(extra):.1f} s"
    report("extra time after SIGSTOP, beyond one step", f"{statistics.median(extra):.1f} s", detail)


@contextmanager
def at_a_third(pid):
    """Lets a process run 20 ms in every 60."""
    done = threading.Event()

    def throttle():
        while not done.wait(0.02):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.04)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def rate(training, start, end):
    """Steps a second, over those that ran wholly between two times."""
    while training.until("step")["time"] < end:
        pass
    steps = [event for event in training.events if event["event"] == "step" and start < event["time"] < end]
    return 1 / statistics.mean(periods(steps))


def rates(trainings, seconds):
    """The last run's first worker is the slow one."""
    for training in trainings:
        training.steps(1)
    with at_a_third(trainings[-1].active()[0]["pid"]):
        start = time.time() + 5
        return [rate(training, start, start + seconds) for training in trainings]


def uneven(folder):
    """Each speed is measured alone, but at the same time, so that the cores are shared as in the joint run."""
    fast, slow, both = (Path(folder, name) for name in ("fast", "slow", "both"))
    with Training(fast, run_file(fast, workers=1)) as one, Training(slow, run_file(slow, workers=1)) as other:
        alone = rates([one, other], 40)
    with Training(both, run_file(both, workers=2, stages=1)) as training:
        (together,) = rates([training], 40)
    detail = f"target 85%; speeds {alone[0] / alone[1]:.1f}:1"
    report("two unequal replicas, share of their summed speeds", f"{together / sum(alone):.0%}", detail)


def store(folder, every=20, checkpoints=5):
    if not shutil.which("weed"):
        report("time lost to a checkpoint", "skipped", "needs SeaweedFS on PATH")
        return
    with seaweed(folder) as port:
        proxy = Proxy(port, bytes_per_second=100e6 / 8)
        settings = run_file(folder, workers=2, stages=2, output=f"s3://{BUCKET}/run", checkpoint={"every": every})
        with Training(folder, settings, os.environ | environment(proxy.port)) as training:
            saves = [training.until("checkpoint") for _ in range(checkpoints)]
            training.steps(6)
    steps = [event for event in training.events if event["event"] == "step"]
    lost = uploading = 0.0
    for save in saves:
        first = save["step"] - 1
        last = next(index for index, step in enumerate(steps) if step["time"] > save["time"])
        usual = statistics.mean(periods(steps[first - 5 : first + 1]) + periods(steps[last : last + 6]))
        lost += steps[last]["time"] - steps[first]["time"] - usual * (last - first)
        uploading += save["time"] - steps[first]["time"]
    detail = f"target under 10%; an upload takes {uploading / checkpoints:.1f} s"
    report("time lost to a checkpoint at 100 Mb/s, share of its upload", f"{lost / uploading:.1%}", detail)


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (kill, freeze, uneven, store)}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](folder)
