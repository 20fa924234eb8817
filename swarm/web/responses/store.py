"""The responses that a front end keeps in memory, so that later requests can continue them."""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from swarm.web.api.errors import ApiError

LIFETIME_SECONDS = 24 * 3600
MAX_BYTES = 256 << 20
_OVERHEAD_BYTES = 512


class StoredResponse(NamedTuple):
    """Both parts are JSON in ASCII."""

    input_turns: str  # They include those of the responses that it continued.
    response: str

    @property
    def size(self) -> int:
        return len(self.input_turns) + len(self.response) + _OVERHEAD_BYTES


class ResponseStore:
    """Each caller sees only its own. Only the event loop uses this."""

    def __init__(self, max_bytes: int = MAX_BYTES, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_bytes = max_bytes
        self._clock = clock
        self._entries: dict[str, dict[str, tuple[float, StoredResponse]]] = {}  # By owner, and then oldest first.
        self._sizes: Counter[str] = Counter()

    def put(self, owner: str, response_id: str, stored: StoredResponse) -> None:
        """When the store is full, whoever holds the most loses their oldest response."""
        self._drop_expired()
        self._entries.setdefault(owner, {})[response_id] = self._clock() + LIFETIME_SECONDS, stored
        self._sizes[owner] += stored.size
        while self._sizes.total() > self._max_bytes:
            [(largest, _)] = self._sizes.most_common(1)
            self._remove(largest, next(iter(self._entries[largest])))

    def get(self, owner: str, response_id: str, param: str | None = None) -> StoredResponse:
        self._drop_expired()
        if response_id not in self._entries.get(owner, ()):
            message = f"there is no response {response_id[:100]!r}: it has expired, or was not stored with this key"
            raise ApiError(404, message, param, "previous_response_not_found" if param else None)
        return self._entries[owner][response_id][1]

    def delete(self, owner: str, response_id: str) -> None:
        self.get(owner, response_id)
        self._remove(owner, response_id)

    def _drop_expired(self) -> None:
        now = self._clock()
        for owner, entries in list(self._entries.items()):
            while entries and entries[oldest := next(iter(entries))][0] <= now:
                self._remove(owner, oldest)

    def _remove(self, owner: str, response_id: str) -> None:
        _, stored = self._entries[owner].pop(response_id)
        self._sizes[owner] -= stored.size
        if not self._entries[owner]:
            del self._entries[owner], self._sizes[owner]
