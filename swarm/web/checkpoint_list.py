"""The checkpoints that a run's output holds now. Its events also tell of those that were removed since."""

import itertools
import threading
import time
from typing import Any

from swarm.errors import describe, without_secrets
from swarm.storage.output import Output

_MAX_LISTED = 50
_FRESH_SECONDS = 10.0


class CheckpointList:
    """It reads the store only while somebody asks, and on a thread of its own, as a store may be slow or down."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._listing: dict[str, Any] = {"checkpoints": None}
        self._thread = threading.Thread()
        self._listed_at = 0.0
        self._version: object = None

    def listing(self, version: object) -> dict[str, Any]:
        """Return the last listing at once. Another begins if that is old, or if `version` has changed."""
        is_stale = version != self._version or time.monotonic() - self._listed_at > _FRESH_SECONDS
        if is_stale and not self._thread.is_alive():
            self._version = version
            self._listed_at = time.monotonic()
            self._thread = threading.Thread(target=self.refresh, name="checkpoint-list", daemon=True)
            self._thread.start()
        return self._listing

    def refresh_within(self, seconds: float) -> None:
        """List the checkpoints as they are now, unless that takes too long."""
        deadline = time.monotonic() + seconds
        if self._thread.is_alive():
            self._thread.join(seconds)
        self.listing(object())
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def refresh(self) -> None:
        try:
            self._listing = self._read()
        except Exception as error:
            self._listing = self._listing | {"checkpoints_error": without_secrets(describe(error))}

    def _read(self) -> dict[str, Any]:
        output = Output(self._url)
        output.record()
        store = output.checkpoints
        names = [name for name, _ in itertools.islice(store.newest_first(lambda _: None), _MAX_LISTED + 1)]
        has_more = len(names) > _MAX_LISTED
        del names[_MAX_LISTED:]
        best, _ = store.best() or (None, None)
        if best and best not in names:
            names.append(best)
        rows = [
            {"step": name.step, "path": without_secrets(store.folder(name).url), "is_best": name == best}
            for name in names
        ]
        return {"checkpoints": rows, "has_more_checkpoints": has_more}
