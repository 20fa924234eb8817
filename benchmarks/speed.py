"""Tokens a second against torch's 1F1B pipeline and DDP: two workers of one thread, taking turns with the peer.

    python -m benchmarks.speed [small] [smol]

SWARM_ONEDNN=0 makes the workers use the same matrix kernels as the peers.
"""

import os
import queue
import statistics
import sys
import tempfile
import threading

from benchmarks.common import BATCH, SEQ_LEN, SMALL_LLAMA, SMOL, report, run_file
from benchmarks.peers import Peer
from swarm.coordinator.coordinator import Coordinator
from swarm.coordinator.run import prepare
from swarm.fleet.cluster import ray_cluster
from swarm.settings import parse_settings

MODELS = {"small": (SMALL_LLAMA, 7, 3), "smol": (SMOL, 3, 1)}  # with the rounds, and the steps timed in each


class PacedSwarm:
    """A real run whose data arrives only when asked for, so that it sleeps while the peer works."""

    def __init__(self, cluster, settings):
        from swarm.fleet.fleet import training_fleet

        run = prepare(parse_settings(settings), print)
        self._permits, self._events = threading.Semaphore(0), queue.SimpleQueue()
        batches = run.corpus.batches
        run.corpus.batches = lambda *arguments: (batch for batch in batches(*arguments) if self._permits.acquire())
        self.coordinator = Coordinator(run, training_fleet(cluster, run), self._events.put)
        self._thread = threading.Thread(target=self.coordinator.train)
        self._thread.start()
        self.stages = self._next("plan")["stages"]

    def _next(self, kind):
        while (event := self._events.get(timeout=600))["event"] != kind:
            pass
        return event

    def seconds_per_step(self, steps):
        """From one commit to a later one, so that every update and every gap between steps is counted."""
        self._permits.release(steps + 1)
        times = [self._next("step")["time"] for _ in range(steps + 1)]
        threading.Event().wait(0.1 * (times[-1] - times[-2]))  # the last update must not slow the peer down
        return (times[-1] - times[0]) / steps

    def close(self):
        self.coordinator.stop()
        self._thread.join()


def compare(cluster, name, stages):
    model, rounds, steps = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        settings = run_file(folder, model, workers=2, stages=stages)
        swarm = PacedSwarm(cluster, settings)
        peer = Peer(settings, cut=swarm.stages[1][0] if stages == 2 else None)
        try:
            peer.seconds_per_step(1)
            pairs = [(swarm.seconds_per_step(steps), peer.seconds_per_step(steps)) for _ in range(rounds)]
        finally:
            peer.close()
            swarm.close()
    ratios = sorted(theirs / ours for ours, theirs in pairs)
    rate = BATCH * SEQ_LEN / statistics.median(ours for ours, _ in pairs)
    rival, target = ("1F1B", 1.0) if stages == 2 else ("DDP", 0.95)
    detail = f"target {target}x; range {ratios[0]:.2f}-{ratios[-1]:.2f}; {rate:,.0f} tokens/s; blocks {swarm.stages}"
    report(f"{name}: {stages} stage(s), against {rival}", f"{statistics.median(ratios):.2f}x", detail)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.setswitchinterval(0.0005)
    with ray_cluster() as cluster:
        for name in sys.argv[1:] or MODELS:
            for stages in (2, 1):
                compare(cluster, name, stages)
