"""What one call has learnt from its setbacks, and how much longer it may wait."""

import logging
import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from swarm.client.connection import Answer, Connection
from swarm.errors import BadCall, SwarmError
from swarm.wire import serving_pb2 as sv

log = logging.getLogger("swarm")
_MAX_ERRORS = 3
_PAUSE_SECONDS = 0.1  # times the setbacks with that worker


class Attempt:
    def __init__(self) -> None:
        self.waited, self.has_warned = 0.0, False
        self.reasons: dict[str, str] = {}
        self.too_small: set[str] = set()
        self._avoided_until: dict[str, float] = {}
        self._setbacks: dict[str, int] = {}
        self._errors = 0

    def avoids(self, worker: str) -> bool:
        return worker in self.too_small or self._avoided_until.get(worker, 0.0) > time.monotonic()

    def accepts(
        self, connection: Connection, answer: Answer, like: Sequence[Tensor] = (), is_finite: bool = True
    ) -> bool:
        """Whether this is an output with tensors like these. Raises if no other worker would do better."""
        worker, message = connection.peer.id, answer.message
        if message is None:
            return self._setback(worker, connection.failure, is_eager=False)
        if isinstance(message, sv.Refusal):
            return self._refused(worker, message)
        if [(t.shape, t.dtype) for t in answer.tensors] != [(t.shape, t.dtype) for t in like]:
            return self._error(worker, "its answer has the wrong shape", SwarmError)
        if is_finite and not all(torch.isfinite(tensor).all() for tensor in answer.tensors):
            return self._error(
                worker, "its answer is not finite; if every worker's is, use a wider precision", SwarmError
            )
        return True

    def _refused(self, worker: str, refusal: sv.Refusal) -> bool:
        text = "".join(filter(str.isprintable, refusal.text[:600]))
        if refusal.cause in (sv.Refusal.INVALID, sv.Refusal.FAILED):
            return self._error(worker, text, BadCall if refusal.cause == sv.Refusal.INVALID else SwarmError)
        if refusal.cause == sv.Refusal.TOO_LARGE:
            self.too_small.add(worker)
        return self._setback(worker, text, is_eager=refusal.cause == sv.Refusal.UNKNOWN)

    def _error(self, worker: str, text: str, kind: type[SwarmError]) -> bool:
        """One worker's word is not taken for it: it may be the one at fault."""
        self._errors += 1
        if self._errors == _MAX_ERRORS:
            raise kind(f"worker {worker}: {text}")
        return self._setback(worker, text, is_eager=False)

    def _setback(self, worker: str, reason: str, is_eager: bool) -> bool:
        """`is_eager`: the same worker may well succeed at once."""
        log.info("worker %s: %s", worker, reason)
        count = self._setbacks[worker] = self._setbacks.get(worker, 0) + 1
        self.reasons[worker] = reason
        self._avoided_until[worker] = time.monotonic() + _PAUSE_SECONDS * math.sqrt(count - is_eager)
        return False
