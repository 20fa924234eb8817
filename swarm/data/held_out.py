"""The data for evaluation: files of its own, or a fraction of the training rows."""

import bisect
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from swarm.data import corpus
from swarm.data.batches import Batch
from swarm.data.example import Example
from swarm.data.rows import SKIPPED, Row
from swarm.data.shuffling import RowSource, SmallCorpusSource
from swarm.data.tokenization import Encoded, Encoder
from swarm.data.totals import Totals, all_warnings, why_no_targets
from swarm.errors import BadRow, InputError

SEARCHED_WEIGHT = 128 << 20  # Held-out rows are looked for in this much of a large corpus.
_NEVER = 2.0


def _draw(row: Row) -> float:
    """Return a number in [0, 1) that depends only on what a row says, so that its copies all go the same way."""
    record = row.record
    if isinstance(record, BadRow) or record == SKIPPED or record.get("targets") == []:
        return _NEVER
    content: Any = record.get("input_ids", record)
    if "messages" in record:
        content = [
            (turn["content"], [call["function"] for call in turn.get("tool_calls", ())]) for turn in record["messages"]
        ]
    return int.from_bytes(hashlib.blake2b(ascii(content).encode(), digest_size=6).digest()) / (1 << 48)


def _rows(source: RowSource, weight: float) -> Iterator[Row]:
    position = None
    while weight > 0:
        rows, position = source.window(0, position, corpus.MIN_WINDOW)
        yield from rows
        if position is None:
            return
        weight -= corpus.MIN_WINDOW


def split_sources(sources: Sequence[RowSource], fraction: float) -> list["SplitSource"]:
    """Hold out a fraction of all the sources' rows. One threshold serves them all, as they may have rows in common."""
    threshold = fraction
    if all(isinstance(source, SmallCorpusSource) for source in sources):  # By chance, few rows might give none.
        drawn = (_draw(row) for source in sources for row in _rows(source, math.inf))
        draws = sorted(draw for draw in drawn if draw < _NEVER)
        held = max(1, round(fraction * len(draws)))
        if held >= len(draws) or draws[0] == draws[-1]:
            raise InputError(f"eval.fraction leaves nothing to train on: the data has {len(set(draws))} usable row(s)")
        threshold = draws[bisect.bisect_right(draws, draws[held - 1], hi=len(draws) - 1)]
    return [SplitSource(source, threshold, SEARCHED_WEIGHT / len(sources)) for source in sources]


class SplitSource:
    """A source without the rows that `eval.fraction` holds out."""

    def __init__(self, source: RowSource, threshold: float, searched_weight: float) -> None:
        self._source = source
        self._threshold = threshold
        self._searched_weight = searched_weight
        self.fingerprint = source.fingerprint

    def held_out_rows(self) -> Iterator[Row]:
        return (row for row in _rows(self._source, self._searched_weight) if _draw(row) < self._threshold)

    def window(self, epoch: int, position: Any, weight: int) -> tuple[list[Row], Any]:
        rows, position = self._source.window(epoch, position, weight)
        return [row for row in rows if _draw(row) >= self._threshold], position

    def total_weight(self) -> float:
        return self._source.total_weight() * (1 - self._threshold)

    def close(self) -> None:
        self._source.close()


def held_out(rows: Iterable[Row], encoder: Encoder, limit: int, key: str | None) -> tuple[Batch, bool]:
    """Return the first `limit` sequences of held-out rows, and whether they are all.

    With the `key` of a setting to name, it is an error if they have no targets.
    """
    remaining = iter(rows)
    examples: list[Example] = []
    totals = Totals()
    encoded = Encoded()
    while len(examples) <= limit and (window := _next_window(remaining)):
        encoded = encoder.encode(window)
        if encoded.bad:
            raise InputError(encoded.bad[0])
        totals.add(window, encoded)
        examples += encoded.examples
        if encoded.leftover:
            examples.append(encoded.leftover)
    batch = Batch(examples[:limit], truncated=totals.truncated, skipped=totals.skipped, warnings=all_warnings(totals))
    if key and batch.has_nothing_to_learn:
        raise InputError(f"{key}: {why_no_targets(encoded, encoder.seq_len)}")
    return batch, len(examples) <= limit


def _next_window(stream: Iterator[Row]) -> list[Row]:
    rows = []
    weight = 0
    for row in stream:
        rows.append(row)
        weight += row.weight
        if weight >= corpus.MIN_WINDOW:
            break
    return rows
