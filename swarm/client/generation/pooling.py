"""One embedding from a prompt's final hidden states, which come in chunks."""

import numpy as np


class Pooler:
    """Pools as `sentence-transformers` does, and keeps one vector however long the prompt is."""

    def __init__(self, kind: str, length: int) -> None:
        self._kind = kind
        # The start and the end of the positions that count. No later token changes the first one's state.
        self.positions = {"first": (0, 1), "last": (length - 1, length)}.get(kind, (0, length))
        self._parts: list[np.ndarray] = []
        self._total_weight = 0.0

    def add(self, start: int, states: np.ndarray) -> None:
        """Take in the states of the positions from `start` on."""
        if self._kind == "max":
            self._parts = [np.vstack([*self._parts, states]).max(0)]
            return
        weights = np.ones(len(states))
        if self._kind == "weighted_mean":
            weights = weights.cumsum() + start
        self._parts = [sum(self._parts, weights @ states)]
        self._total_weight += weights.sum()

    def result(self) -> np.ndarray:
        return (self._parts[0] / (self._total_weight or 1)).astype(np.float32)
