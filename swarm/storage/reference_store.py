"""The starting model's log-probabilities, which a run keeps in its output so that it never needs that model again."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np

from swarm.storage.folder import Folder

FOLDER = "reference"
KEY_BYTES = 16
# A file is an array of these entries, and is named by the run and by its own digest.
_ENTRY = np.dtype([("key", f"V{KEY_BYTES}"), ("log_prob", "<f8")])


class ReferenceStore:
    """Maps the key of a sequence to the sum of its targets' log-probabilities. Files are only ever added."""

    def __init__(self, output: Folder, run: str) -> None:
        self._folder = output / FOLDER
        self._prefix = f"{run[:12]}-"

    def _name(self, data: bytes) -> str:
        return f"{self._prefix}{hashlib.sha256(data).hexdigest()[:32]}.bin"

    def read(self, notify: Callable[[str], None]) -> dict[bytes, float]:
        """Return every entry of this run. A damaged file is removed, so that its entries are computed again."""
        entries: dict[bytes, float] = {}
        for name in self._folder.sizes():
            if not name.startswith(self._prefix):
                continue
            data = self._folder.read(name)
            if name == self._name(data):
                entries.update(np.frombuffer(data, _ENTRY).tolist())
            else:
                notify(f"{self._folder.url}/{name} is damaged, so what it held is computed again")
                self._folder.remove(name)
        return entries

    def write(self, entries: Mapping[bytes, float]) -> None:
        data = np.array(list(entries.items()), _ENTRY).tobytes()
        self._folder.write(self._name(data), data)
