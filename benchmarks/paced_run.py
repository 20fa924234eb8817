"""A real run whose data arrives only when asked for, so that it sleeps while its peer works."""

import queue
import threading

from swarm.fleet.source import RayFleets
from swarm.runs.assembly import TrainingRun
from swarm.runs.listen_options import ListenOptions
from swarm.settings import parse_settings


class PacedSwarm:
    def __init__(self, cluster, settings, address=None):
        self._permits = threading.Semaphore(0)
        self._events = queue.SimpleQueue()
        self.workers = {}
        self.evaluations = []
        run = TrainingRun(parse_settings(settings), RayFleets(cluster), self._events.put, ListenOptions(address), None)
        corpus = run.resolved.corpus
        batches = corpus.batches
        corpus.batches = lambda *arguments: (batch for batch in batches(*arguments) if self._permits.acquire())
        self.coordinator = run.coordinator
        self._thread = threading.Thread(target=run.train)
        self._thread.start()
        self.invite = self.next("listening")["join"]
        self.stages = self.next("plan")["stages"]

    def next(self, kind):
        while True:
            event = self._events.get(timeout=600)
            if event["event"] == "worker":
                self.workers[event["worker"]] = event
            elif event["event"] == "eval":
                self.evaluations.append(event)
            if event["event"] == kind:
                return event

    def wait_for_workers(self, count):
        """Wait until this many hold a stage. A joiner catches up without any step."""
        self.steps(1)
        while sum(worker["state"] == "active" for worker in self.workers.values()) < count:
            self.next("worker")

    def allow(self, steps):
        self._permits.release(steps)

    def steps(self, count):
        self.allow(count)
        steps = [self.next("step") for _ in range(count)]
        threading.Event().wait(0.1 * steps[-1]["seconds"])  # the last update must not slow the peer down
        return steps

    def seconds_per_step(self, steps):
        """From one commit to a later one, so that every update and every gap between steps is counted."""
        first, *_, last = self.steps(steps + 1)
        return (last["time"] - first["time"]) / steps

    def close(self):
        self.coordinator.stop()
        self._thread.join()
