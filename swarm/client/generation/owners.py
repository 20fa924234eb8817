"""Who has how many requests in the engine, and who is so much busier than another that it must give way."""

import math
import time
from collections import Counter

_MIN_BUSY_COMPLETIONS = 8
_BUSY_FACTOR = 4
_REMEMBERED_SECONDS = 60.0  # An owner whose last request has ended is expected back for this long.


class Owners:
    """Only the engine's thread uses it."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()
        self._completions: Counter[str] = Counter()
        self._left_at: dict[str, float] = {}  # These owners have no request now. The latest to leave comes last.

    def start(self, owner: str, completions: int) -> None:
        self._completions[owner] += completions
        self.requests[owner] += 1
        self._left_at.pop(owner, None)

    def end(self, owner: str, completions: int) -> None:
        self._completions[owner] -= completions
        self.requests[owner] -= 1
        if not self.requests[owner]:
            del self.requests[owner], self._completions[owner]
            self._left_at[owner] = time.monotonic()

    def busy(self) -> set[str]:
        """Return the owners with far more completions than the least busy one that is here or was here lately."""
        if max(self._completions.values(), default=0) < _MIN_BUSY_COMPLETIONS:
            return set()
        last_left_at = next(reversed(self._left_at.values()), -math.inf)
        is_expected = time.monotonic() - last_left_at < _REMEMBERED_SECONDS
        fewest = 0 if is_expected else min(self._completions.values())
        threshold = max(_MIN_BUSY_COMPLETIONS, _BUSY_FACTOR * fewest)
        return {owner for owner, count in self._completions.items() if count >= threshold}
