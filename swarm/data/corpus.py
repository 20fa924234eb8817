"""Batches as a function of the data, the seed and the step. A cursor only saves replaying the steps before."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tenacity

from swarm.data.batches import Batch
from swarm.data.example import Example
from swarm.data.rows import Row
from swarm.data.shuffling import RowSource, seed_words
from swarm.data.tokenization import Encoded, Encoder
from swarm.data.totals import MAX_KINDS_OF_WARNING, Totals, all_warnings, why_no_targets
from swarm.errors import InputError

SAMPLE_WEIGHT = 4 << 20  # About this many bytes are tokenized before the run.
MIN_WINDOW = 1 << 20
# A window holds some 250 sequences, so dropping the text that does not fill a last one costs little.
_WINDOW_PER_TOKEN = 1024
_LEAST_WINDOW_SHARE = 0.25


@dataclass(frozen=True)
class Cursor:
    """Where the next batch starts. Checkpoints store it under these field names."""

    epoch: int = 0
    position: Any = None  # The source's position of the current window of rows.
    taken: int = 0  # How many of the window's sequences are in earlier batches.
    # These count the rows of the first epoch that came before the window.
    truncated: int = 0
    without_targets: int = 0
    bad: int = 0
    warnings: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> str:
        """Without warnings, it has only the fields that every release knows."""
        return json.dumps({name: value for name, value in vars(self).items() if name != "warnings" or value})


class Corpus:
    """Training data from one source. Opening it checks it, or a sample of it."""

    def __init__(
        self,
        source: RowSource,
        encoder: Encoder,
        seed: int | None,
        max_bad_rows: int,
        key: str = "data.path",
        share: float = 1,
    ) -> None:
        """`key` is the setting that messages name. One of several corpora has a `share` of the time and memory."""
        self._source = source
        self._encoder = encoder
        self._seed = seed
        self._max_bad_rows = max_bad_rows
        window = max(MIN_WINDOW, _WINDOW_PER_TOKEN * encoder.seq_len)
        self._window_weight = math.ceil(window * max(share, _LEAST_WINDOW_SHARE))
        self.fingerprint = source.fingerprint
        try:
            # With many sources, a whole window of each would be far more than the sample.
            sample_window = min(self._window_weight, math.ceil(window * share * SAMPLE_WEIGHT / MIN_WINDOW))
            self.sample, last_window = self._count_rows(share * SAMPLE_WEIGHT, sample_window, stops_at_bad_row=True)
            if self.sample.bad:
                raise InputError(self.sample.bad[0])
            if not (self.sample.targets or self.sample.prompts):
                raise InputError(f"{key}: {why_no_targets(last_window, encoder.seq_len)}")
        except BaseException:
            self.close()
            raise

    def totals(self, weight: float) -> Totals:
        """Tokenize the start of the corpus, up to about this many bytes, and return what it comes to."""
        if self.sample.is_whole:
            return self.sample
        return self._count_rows(weight, self._window_weight, stops_at_bad_row=False)[0]

    def _count_rows(self, weight: float, window: int, stops_at_bad_row: bool) -> tuple[Totals, Encoded]:
        totals = Totals()
        position = None
        while True:
            rows, position = self._source.window(0, position, window)
            encoded = self._encoder.encode(rows)
            totals.add(rows, encoded)
            totals.is_whole = position is None
            if totals.is_whole or totals.weight >= weight or (stops_at_bad_row and totals.bad):
                return totals, encoded

    def scale(self, totals: Totals) -> float:
        """Return the estimated size of the corpus, in units of a sample."""
        return 1 if totals.is_whole else self._source.total_weight() / totals.weight

    @property
    def sequences(self) -> float:
        """The sequences of one epoch: exactly if the sample is whole, or else scaled up from it."""
        return self.sample.sequences * self.scale(self.sample)

    def stream(self, cursor: str = "") -> "SequenceStream":
        return SequenceStream(self._windows(Cursor(**json.loads(cursor or "{}"))))

    def first_epoch(self) -> Iterator[Example]:
        """Yield each sequence once, in the order of `stream`."""
        for window in self._windows(Cursor()):
            if window.start.epoch:
                return
            yield from window.examples

    def _windows(self, at: Cursor) -> Iterator["_Window"]:
        """Yield windows without end, from a cursor's on."""
        while True:
            rows, position = self._read(at)
            encoded = self._encoder.encode(rows)
            order = list(range(len(encoded.examples)))
            if self._seed is not None:
                np.random.RandomState(seed_words(self._seed, at.epoch, json.dumps(at.position))).shuffle(order)
            counted = self._count(at, encoded) if at.epoch == 0 else at
            is_new = at.epoch == 0 and at.taken == 0  # Otherwise its bad rows have been reported.
            yield _Window(at, counted, [encoded.examples[index] for index in order], encoded.bad if is_new else [])
            epoch = at.epoch + 1 if position is None else at.epoch
            at = replace(counted, epoch=epoch, position=position, taken=0)

    # An error with a cause comes from the store, and may pass. One without is about the data.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: error.__cause__ is not None),
        wait=tenacity.wait_exponential(max=10),
        stop=tenacity.stop_after_delay(60),
        reraise=True,
    )
    def _read(self, at: Cursor) -> tuple[list[Row], Any]:
        return self._source.window(at.epoch, at.position, self._window_weight)

    def _count(self, at: Cursor, encoded: Encoded) -> Cursor:
        if at.bad + len(encoded.bad) > self._max_bad_rows:
            raise InputError(
                f"more than {self._max_bad_rows} bad rows (data.max_bad_rows); the last is {encoded.bad[-1]}"
            )
        warnings = Counter(at.warnings) + all_warnings(encoded)
        return replace(
            at,
            truncated=at.truncated + encoded.truncated,
            without_targets=at.without_targets + encoded.without_targets,
            bad=at.bad + len(encoded.bad),
            warnings=dict(itertools.islice(warnings.items(), MAX_KINDS_OF_WARNING)),
        )

    def close(self) -> None:
        self._source.close()


@dataclass(frozen=True)
class _Window:
    start: Cursor
    counted: Cursor  # Its counts include this window's rows.
    examples: list[Example]
    problems: list[str]


class SequenceStream:
    """A corpus's sequences, epoch after epoch."""

    def __init__(self, windows: Iterator[_Window]) -> None:
        self._windows = windows
        self._window: _Window | None = None
        self._taken = 0

    def take(self, count: int) -> Batch:
        """Return the next sequences, which may span two epochs."""
        examples: list[Example] = []
        problems: list[str] = []
        window = self._window
        while window is None or len(examples) < count:
            if window is None or self._taken >= len(window.examples):
                window = self._window = next(self._windows)
                self._taken = window.start.taken
                problems += window.problems
            taken = window.examples[self._taken : self._taken + count - len(examples)]
            examples += taken
            self._taken += len(taken)
        cursor = replace(window.start, taken=self._taken).to_json()
        counted = window.counted
        skipped = counted.without_targets + counted.bad
        return Batch(examples, cursor, counted.truncated, skipped, tuple(problems), counted.warnings)
