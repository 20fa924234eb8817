"""One call's failures so far: which workers it backs off from, and when it gives up."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from swarm.client.connection import Answer, WorkerConnection
from swarm.errors import BadCall, SwarmError
from swarm.wire import serving_pb2 as sv

log = logging.getLogger("swarm")
# These limits are for each worker. An error is a wrong answer or a fault of the worker, and any failure is retried.
_MAX_ERRORS = 3
_MAX_FAILURES = 200
MAX_TIMEOUT_DOUBLINGS = 6
_BACKOFF_SECONDS = 0.1  # The pause grows with the square root of the failures.
_MAX_REFUSAL_CHARACTERS = 1000  # This leaves room for an error and the place of its traceback.
NOT_FINITE = "its answer is not finite; if every worker's is, use a wider precision"


class CallTooLarge(BadCall):
    """No route of workers has the memory, even with nothing else to do."""


class NotFinite(SwarmError):
    """The only worker for some blocks keeps answering with values that are not finite."""


class RetryState:
    """Judges the workers' answers to one call, and remembers their failures for the next choice of a route."""

    def __init__(self, excluded: Collection[str] = (), cancelled: threading.Event | None = None) -> None:
        """Workers are excluded only for a spot check, which is not worth a long wait."""
        self.excluded = excluded
        self._cancelled = cancelled
        self.waited = 0.0  # Seconds without a route.
        self.has_warned = False
        self.reasons: dict[str, str] = {}  # Each worker's latest failure.
        self.max_blocks: dict[str, int] = {}  # Limits for the workers that lacked the memory for more.
        self.errors: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._timeouts: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}

    def is_backing_off(self, worker: str) -> bool:
        return self._retry_at.get(worker, 0.0) > time.monotonic()

    def check(self, *connections: WorkerConnection) -> None:
        """Call this while waiting. A worker that has timed out gets twice as long, in case it is only slow."""
        if self._cancelled and self._cancelled.is_set():
            raise SwarmError("the call has ended")
        for connection in connections:
            doublings = min(MAX_TIMEOUT_DOUBLINGS, self._timeouts[connection.peer.id])
            connection.check(2**doublings)

    def accepts(
        self,
        connection: WorkerConnection,
        answer: Answer,
        blocks: range,
        like: Sequence[Tensor] = (),
        must_be_finite: bool = True,
    ) -> bool:
        """Return whether this is an output with tensors like these. Raises if no other worker would do better."""
        worker = connection.peer.id
        if answer.message is None:
            if connection.timed_out:
                self._timeouts[worker] += 1
            self._record_failure(worker, connection.failure)
        elif isinstance(answer.message, sv.Refusal):
            self._record_refusal(worker, answer.message, blocks)
        elif not isinstance(answer.message, sv.Output):
            self.record_error(worker, f"it answered with a {type(answer.message).__name__}")
        elif [(t.shape, t.dtype) for t in answer.tensors] != [(t.shape, t.dtype) for t in like]:
            self.record_error(worker, "its answer has the wrong shape")
        elif must_be_finite and not all(torch.isfinite(tensor).all() for tensor in answer.tensors):
            self.record_error(worker, NOT_FINITE, NotFinite)
        else:
            return True
        return False

    def _record_refusal(self, worker: str, refusal: sv.Refusal, blocks: range) -> None:
        text = "".join(filter(str.isprintable, refusal.text[:_MAX_REFUSAL_CHARACTERS]))
        match refusal.cause:
            case sv.Refusal.INVALID:
                self.record_error(worker, text, BadCall)
            case sv.Refusal.FAILED:
                self.record_error(worker, text)
            case sv.Refusal.TOO_LARGE:
                self.max_blocks[worker] = min(self.max_blocks.get(worker, len(blocks)), len(blocks) * 3 // 4)
                self._record_failure(worker, text, may_succeed_at_once=True)
            case sv.Refusal.UNKNOWN:
                self._record_failure(worker, text, may_succeed_at_once=True)
            case _:
                self._record_failure(worker, text)

    def record_error(self, worker: str, text: str, error_type: type[SwarmError] = SwarmError) -> None:
        """After an error, a worker is asked again only if there is no other."""
        self.errors[worker] += 1
        if self.errors[worker] == _MAX_ERRORS:
            raise error_type(f"worker {worker}: {text}")
        self._record_failure(worker, text)

    def _record_failure(self, worker: str, reason: str, may_succeed_at_once: bool = False) -> None:
        log.info("worker %s: %s", worker, reason)
        self._failures[worker] += 1
        failures = self._failures[worker]
        if may_succeed_at_once:
            if failures > _MAX_FAILURES:
                raise SwarmError(f"worker {worker} keeps dropping the call: {reason}")
            failures -= 1  # The first retry has no pause.
        self.reasons[worker] = reason
        self._retry_at[worker] = time.monotonic() + _BACKOFF_SECONDS * math.sqrt(failures)
