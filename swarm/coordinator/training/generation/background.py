"""Slow work of a batch source, which the coordinator's thread asks about and never waits for."""

import queue
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from swarm.errors import SwarmError
from swarm.logs import log_exception

T = TypeVar("T")


@dataclass
class _Job:
    key: Hashable
    run: Callable[[threading.Event], Any]
    cancelled: threading.Event = field(default_factory=threading.Event)
    result: Any = None
    error: SwarmError | None = None


class Background:
    """Runs one job at a time, on a thread of its own, and calls `wake` after each."""

    def __init__(self, doing: str, wake: Callable[[], None]) -> None:
        self._doing = doing
        self._wake = wake
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._newest: _Job | None = None
        threading.Thread(target=self._run, name="batches", daemon=True).start()

    def result(self, key: Hashable, run: Callable[[threading.Event], T]) -> T | None:
        """Return the result of the job with this key, or None until it has one. A new key cancels the earlier job."""
        job = self._newest
        if job is None or job.key != key:
            self.cancel()
            job = self._newest = _Job(key, run)
            self._jobs.put(job)
        if job.error:
            raise job.error
        result: T | None = job.result
        return result

    def cancel(self) -> None:
        if self._newest:
            self._newest.cancelled.set()
        self._newest = None

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                if not job.cancelled.is_set():
                    job.result = job.run(job.cancelled)
            except SwarmError as error:
                job.error = error
            except Exception as error:
                if not job.cancelled.is_set():
                    job.error = SwarmError(f"{self._doing} failed: {log_exception(error, self._doing)}")
            self._wake()

    def close(self) -> None:
        self.cancel()
        self._jobs.put(None)
