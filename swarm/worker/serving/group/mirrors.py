"""The leader's objects that every rank has a counterpart of: page tables, KV caches, adapters and saved graphs.

A call names them by number, and carries only what has changed since the last. A counterpart goes with its original.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from swarm.model.serving.adapter import Adapter, TensorSpec
from swarm.model.serving.page_pool import PageTable


class AdapterValues(NamedTuple):
    """A whole adapter, as it travels."""

    entries: Sequence[TensorSpec]
    flat: Tensor
    is_trained: bool


@dataclass(slots=True)
class MirroredTable:
    """What a follower knows of a `PageTable`."""

    slots: np.ndarray
    length: int = 0


class Changes(NamedTuple):
    released: list[int]
    adapters: list[tuple[int, AdapterValues]]
    pages: list[tuple[int, int, int, bytes]]  # Each has a table's number, its rows, the pages that stay, and new ones.


@dataclass(slots=True)
class _Sent:
    number: int
    slots: np.ndarray | None = None


class Originals:
    """The leader's side. Only the compute thread calls it."""

    def __init__(self) -> None:
        self._sent: weakref.WeakKeyDictionary[Any, _Sent] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._released: deque[int] = deque()  # Any thread's garbage collection may add to it.
        self._changes = Changes([], [], [])

    def _add(self, original: Any) -> _Sent:
        sent = self._sent[original] = _Sent(next(self._numbers))
        weakref.finalize(original, self._released.append, sent.number).atexit = False
        return sent

    def number_of(self, original: Any) -> int:
        """Return an object's number, or 0 for None."""
        if original is None:
            return 0
        return (self._sent.get(original) or self._add(original)).number

    def number_of_adapter(self, adapter: Adapter | None) -> int:
        if adapter is not None and adapter not in self._sent:
            values = AdapterValues(adapter.entries, adapter.flat.detach(), adapter.flat.requires_grad)
            self._changes.adapters.append((self._add(adapter).number, values))
        return self.number_of(adapter)

    def number_of_table(self, table: PageTable) -> int:
        sent = self._sent.get(table) or self._add(table)
        slots = table.slots
        if slots is not sent.slots:  # A table never changes that array in place.
            kept = 0 if sent.slots is None else _common_pages(sent.slots, slots)
            self._changes.pages.append((sent.number, len(slots), kept, slots[:, kept:].tobytes()))
            sent.slots = slots
        return sent.number

    def take_changes(self) -> Changes | None:
        changes = self._changes
        while self._released:
            changes.released.append(self._released.popleft())
        if not any(changes):
            return None
        self._changes = Changes([], [], [])
        return changes


def _common_pages(old: np.ndarray, new: np.ndarray) -> int:
    count = min(old.shape[1], new.shape[1])
    differing = np.flatnonzero((old[:, :count] != new[:, :count]).any(0))
    return int(differing[0]) if len(differing) else count


def apply_changes(changes: Changes, mirrors: dict[int, Any], with_tables: bool) -> None:
    """Bring a rank's counterparts up to date."""
    mirrors.update(changes.adapters)
    if with_tables:
        for number, rows, kept, data in changes.pages:
            slots = np.frombuffer(data, np.int64).reshape(rows, len(data) // (8 * rows))
            if kept:
                slots = np.concatenate([mirrors[number].slots[:, :kept], slots], 1)
            mirrors[number] = MirroredTable(slots)
    for number in changes.released:
        mirrors.pop(number, None)
