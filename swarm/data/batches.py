"""The sequences of one step, and their microbatches."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from swarm.data.example import Example
from swarm.model.labels import IGNORED


@dataclass(frozen=True)
class Microbatch:
    """Some examples, with a padded row for each of their sequences, or packed into one row."""

    examples: list[Example]
    ids: np.ndarray
    labels: np.ndarray
    lengths: list[int]  # Those of the sequences, without padding.
    is_packed: bool

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.labels[:, 1:] != IGNORED))

    @property
    def per_target(self) -> dict[str, np.ndarray]:
        """Where some have fewer values for each target, ids are padded with 0 and other numbers with -inf."""
        rows = _sequences_of(self.examples)
        return {name: _joined([row.per_target[name] for row in rows]) for name in rows[0].per_target}

    @property
    def per_sequence(self) -> dict[str, np.ndarray]:
        rows = _sequences_of(self.examples)
        return {name: np.array([row.per_sequence[name] for row in rows]) for name in rows[0].per_sequence}


@dataclass(frozen=True)
class Batch:
    """The examples of one optimizer step, or of one evaluation."""

    examples: list[Example]
    cursor: str = ""  # Where the next batch starts, as JSON.
    # These two count rows, among all that were read so far.
    truncated: int = 0
    skipped: int = 0
    problems: tuple[str, ...] = ()  # What is wrong with the bad rows that were just skipped.
    warnings: Mapping[str, int] = field(default_factory=dict)  # How many of the rows so far each warning is about.
    per_step: Mapping[str, Any] = field(default_factory=dict)  # The loss of every microbatch gets these named values.
    scalars: Mapping[str, float] = field(default_factory=dict)  # These figures go straight into the step's event.

    @property
    def sequences(self) -> list[Example]:
        return _sequences_of(self.examples)

    @property
    def targets(self) -> int:
        return sum(sequence.targets for sequence in self.sequences)

    @property
    def has_nothing_to_learn(self) -> bool:
        return not self.targets and not any(example.prompt_row for example in self.examples)

    def by_source(self) -> dict[int, "Batch"]:
        """Return the examples of each source of data.mix."""
        groups: dict[int, list[Example]] = {}
        for example in self.examples:
            groups.setdefault(example.source, []).append(example)
        return {source: Batch(groups[source]) for source in sorted(groups)}

    def split(self, size: int, length: int | None = None) -> list[Microbatch]:
        """Return microbatches of `size` examples, each padded to its own longest row, or to `length`."""
        return [_padded(self.examples[start : start + size], length) for start in range(0, len(self.examples), size)]

    def pack(self, budget: int, least: int = 1) -> list[Microbatch]:
        """Return packed microbatches of about equal size.

        Each has up to `budget` tokens. There are `least` of them or more, unless the examples are too few.
        """
        longest_first = sorted(((example.tokens, example) for example in self.examples), key=lambda each: -each[0])
        count = max(least, math.ceil(sum(tokens for tokens, _ in longest_first) / budget))
        # A heap of (tokens, number, examples), with the emptiest microbatch first.
        bins: list[tuple[int, int, list[Example]]] = [(0, number, []) for number in range(count)]
        for tokens, example in longest_first:
            fewest_tokens = bins[0][0]
            if fewest_tokens + tokens <= budget:
                size, number, examples = heapq.heappop(bins)
                examples.append(example)
                heapq.heappush(bins, (size + tokens, number, examples))
            else:
                heapq.heappush(bins, (tokens, len(bins), [example]))
        return [_packed(examples) for _, _, examples in bins if examples]


def _sequences_of(examples: list[Example]) -> list[Example]:
    return [sequence for example in examples for sequence in example.sequences]


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    if arrays[0].ndim == 2:
        width = max(array.shape[1] for array in arrays)
        padding = -np.inf if arrays[0].dtype.kind == "f" else 0
        arrays = [np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=padding) for each in arrays]
    return np.concatenate(arrays)


def _padded(examples: list[Example], length: int | None) -> Microbatch:
    rows = _sequences_of(examples)
    lengths = [len(row.ids) for row in rows]
    shape = len(rows), length or max(lengths)
    ids = np.zeros(shape, "<i4")
    labels = np.full(shape, IGNORED, "<i4")
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)] = row.ids
        labels[index, : len(row.ids)] = row.labels
    return Microbatch(examples, ids, labels, lengths, is_packed=False)


def _packed(examples: list[Example]) -> Microbatch:
    rows = _sequences_of(examples)
    ids = np.concatenate([row.ids for row in rows]).astype("<i4")
    labels = np.concatenate([row.labels for row in rows]).astype("<i4")
    lengths = [len(row.ids) for row in rows]
    starts = np.cumsum([0, *lengths[:-1]])
    labels[starts] = IGNORED  # Nothing is predicted from the sequence before.
    return Microbatch(examples, ids[None], labels[None], lengths, is_packed=True)
