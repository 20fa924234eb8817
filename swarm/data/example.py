"""What a batch is made of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from swarm.model.labels import IGNORED


class PromptRow(NamedTuple):
    """A row whose prompt the model is to complete."""

    prompt: str | list[dict[str, Any]]  # Text, or a chat's turns.
    columns: dict[str, Any]  # The row's other cells.


class Example(NamedTuple):
    """One training sequence, and any that must share its microbatch. Its labels are aligned with its ids."""

    ids: np.ndarray
    labels: np.ndarray
    where: str = ""  # The row that it is, if it is one row.
    source: int = 0  # Its source's place in data.mix.
    # The loss gets these named values. All sequences of a batch have the same names.
    per_target: Mapping[str, np.ndarray] = {}  # Each has a row for each of this sequence's targets.
    per_sequence: Mapping[str, Any] = {}  # Each is a number or an array.
    companions: tuple["Example", ...] = ()  # These sequences follow it, as a rejected answer follows the chosen one.
    prompt_row: PromptRow | None = None  # With this it is only a prompt, and has no targets yet.

    @property
    def targets(self) -> int:
        """The number of targets in this sequence, without its companions."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    @property
    def sequences(self) -> tuple["Example", ...]:
        return (self, *self.companions)

    @property
    def tokens(self) -> int:
        """The number of tokens in all its sequences."""
        return sum(len(sequence.ids) for sequence in self.sequences)

    def with_per_sequence(self, values_of: Callable[["Example"], Mapping[str, Any]]) -> "Example":
        """Return the example with further values for each of its sequences, which are asked for in order."""
        first, *rest = (each._replace(per_sequence={**each.per_sequence, **values_of(each)}) for each in self.sequences)
        return first._replace(companions=tuple(rest))

    def truncated(self, length: int) -> "Example":
        """Return the example with at most `length` tokens in each sequence."""
        companions = tuple(companion.truncated(length) for companion in self.companions)
        short = self._replace(ids=self.ids[:length], labels=self.labels[:length], companions=companions)
        return short._replace(per_target={name: array[: short.targets] for name, array in self.per_target.items()})
