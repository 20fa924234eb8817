"""Finds the calibration rows that have a passage of the held-out tokens, at any offset."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from swarm.data.example import Example
from swarm.model.labels import IGNORED

PASSAGE_TOKENS = 32
_FACTORS = np.random.RandomState(0).randint(1 << 64, size=PASSAGE_TOKENS, dtype=np.uint64)


def _windows(values: np.ndarray) -> np.ndarray:
    if len(values) < PASSAGE_TOKENS:
        return np.empty((0, PASSAGE_TOKENS), values.dtype)
    return sliding_window_view(values, PASSAGE_TOKENS)


def _hashes(ids: np.ndarray) -> np.ndarray:
    """Return a hash of the passage that starts at each token."""
    return np.einsum("pt,t->p", _windows(ids.astype(np.uint64)), _FACTORS)


class HeldOutPassages:
    """Every row may have the same system prompt or template, so prompts and text that recurs are in no passage."""

    def __init__(self, ids: np.ndarray, labels: np.ndarray) -> None:
        hashes = _hashes(ids)
        _, kinds, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        recurring = np.flatnonzero(counts[kinds] > 1)
        is_common = labels == IGNORED
        for offset in range(PASSAGE_TOKENS):
            is_common[recurring + offset] = True
        self._hashes = np.sort(hashes[~_windows(is_common).any(1)])
        self.left_out = 0

    def rows_without(self, rows: Iterable[Example]) -> Iterator[Example]:
        """Yield the rows that have none of the passages, and count the others."""
        for row in rows:
            hashes = _hashes(row.ids)
            if (self._hashes.searchsorted(hashes, "left") < self._hashes.searchsorted(hashes, "right")).any():
                self.left_out += 1
            else:
                yield row
