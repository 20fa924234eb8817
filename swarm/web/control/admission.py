"""Which prompts may run: at most `--max-requests` at a time, with room left for keys that have fewer."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from swarm.web.control.keys import LimitExceeded

# A key holds at most this many places for each one that stays free. One busy key then gets seven eighths of them, and
# several busy keys come to equal shares as their prompts end.
_HELD_PER_FREE = 7


def is_fair_share(held: int, free: int) -> bool:
    """Return whether a key may hold this much of something, of which this much would stay free."""
    return held <= _HELD_PER_FREE * free


class Admission:
    """Only the event loop calls it."""

    def __init__(self, limit: int, is_shared: Callable[[], bool]) -> None:
        """While `is_shared` is false there is only one key, which may take every place."""
        self._limit = limit
        self._is_shared = is_shared
        self._held: Counter[str] = Counter()
        self.running = 0

    @property
    def most(self) -> int:
        """The most prompts that one request can ever be admitted with."""
        if self._is_shared():
            return max(1, self._limit * _HELD_PER_FREE // (_HELD_PER_FREE + 1))
        return self._limit

    def check(self, owner: str, prompts: int) -> None:
        """Raise `LimitExceeded` unless these prompts could start now."""
        free = self._limit - self.running - prompts
        held = self._held[owner] + prompts
        if free < 0:
            raise LimitExceeded(f"the swarm is at its limit of {self._limit} prompts at a time")
        if held > 1 and not is_fair_share(held, free) and self._is_shared():
            raise LimitExceeded(f"this key has its share of the swarm's {self._limit} prompts at a time")

    @contextmanager
    def hold(self, owner: str, prompts: int) -> Iterator[None]:
        self.check(owner, prompts)
        self._held[owner] += prompts
        self.running += prompts
        try:
            yield
        finally:
            self._held[owner] -= prompts
            self.running -= prompts
