"""A front end's copy of one swarm's API keys, with their limits and what they have used here."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from swarm.wire import api_pb2 as api
from swarm.wire.api_keys import USAGE_FIELDS, proof_of, verifier_of

Clock = Callable[[], float]


class LimitExceeded(Exception):
    """A request is refused for now. The answer is a 429."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class _TokenBucket:
    """It holds a minute's allowance, refills evenly, and may be overdrawn."""

    def __init__(self, per_minute: int, clock: Clock) -> None:
        self._per_minute = per_minute
        self._clock = clock
        self._level = float(per_minute)
        self._updated_at = clock()

    def take(self, amount: int) -> None:
        now = self._clock()
        refilled = self._level + (now - self._updated_at) * self._per_minute / 60
        self._level = min(refilled, self._per_minute) - amount
        self._updated_at = now

    def wait(self) -> float:
        """Return the seconds until it holds at least 1."""
        if not self._per_minute:
            return 0.0
        self.take(0)
        return max(0.0, 1 - self._level) * 60 / self._per_minute


class Key:
    """One key at this front end. Only the event loop counts its requests and tokens."""

    def __init__(self, id: str, limits: api.KeyLimits, clock: Clock = time.monotonic) -> None:
        self.id = id
        self.limits = limits
        self.proof = b""  # It is known once the secret has been shown here.
        self.usage = dict.fromkeys(USAGE_FIELDS, 0)
        self.is_revoked = False
        self._requests = _TokenBucket(limits.requests_per_minute, clock)
        self._tokens = _TokenBucket(limits.tokens_per_minute, clock)
        self._open_requests = 0
        self._on_revoked: set[Callable[[], object]] = set()
        self._lock = threading.Lock()

    @contextmanager
    def request(self, on_revoked: Callable[[], object]) -> Iterator[None]:
        """Count a request while it lasts, or raise `LimitExceeded`. Any thread may call `on_revoked` meanwhile."""
        self.usage["requests"] += 1
        try:
            self._check_limits()
            self._requests.take(1)
            with self._running(on_revoked):
                yield
        except LimitExceeded:
            self.usage["refused"] += 1
            raise

    def _check_limits(self) -> None:
        limits = self.limits
        if limits.concurrency and self._open_requests >= limits.concurrency:
            raise LimitExceeded(f"this key is at its limit of {limits.concurrency} request(s) at a time")
        if seconds := self._requests.wait():
            raise LimitExceeded(
                f"this key is at its limit of {limits.requests_per_minute} request(s) a minute", seconds
            )
        if seconds := self._tokens.wait():
            raise LimitExceeded(f"this key is at its limit of {limits.tokens_per_minute} tokens a minute", seconds)

    @contextmanager
    def _running(self, on_revoked: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._on_revoked.add(on_revoked)
            if self.is_revoked:
                on_revoked()
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1
            with self._lock:
                self._on_revoked.discard(on_revoked)

    def count_tokens(self, prompt: int, completion: int) -> None:
        self.usage["prompt_tokens"] += prompt
        self.usage["completion_tokens"] += completion
        self._tokens.take(prompt + completion)

    def revoke(self) -> None:
        with self._lock:
            self.is_revoked = True
            for callback in self._on_revoked:
                callback()


class KeyCache:
    """The keys as the coordinator last gave them. They stay in force while it is away."""

    def __init__(self) -> None:
        self._keys: dict[bytes, Key] = {}  # By verifier. `update` replaces the whole dict, so readers need no lock.
        self._used: dict[bytes, Key] = {}  # Revoked keys stay here, as their last usage is still to be reported.
        self.is_loaded = False

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, secret: str) -> Key | None:
        """The time that a look-up takes can tell only of hashes, which do not lead to a secret."""
        proof = proof_of(secret)
        verifier = verifier_of(proof)
        key = self._keys.get(verifier)
        if key and not key.proof:
            key.proof = proof
            self._used[verifier] = key
        return key

    def update(self, active: Iterable[api.ActiveKey]) -> None:
        earlier = self._keys
        self._keys = {each.verifier: earlier.get(each.verifier) or self._new_key(each) for each in active}
        self.is_loaded = True
        for verifier in earlier.keys() - self._keys.keys():
            earlier[verifier].revoke()

    def _new_key(self, active: api.ActiveKey) -> Key:
        key = Key(active.verifier[:12].hex(), active.limits)
        if earlier := self._used.get(active.verifier):  # It is back, and its totals must not start again.
            key.usage = earlier.usage
        return key

    def usage(self) -> dict[bytes, dict[str, int]]:
        """Return each key's totals since this front end started, by its proof."""
        return {key.proof: key.usage.copy() for key in list(self._used.values())}
