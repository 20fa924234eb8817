"""A run's batches, drawn from one corpus or from several in fixed proportions."""

import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from swarm.data.batches import Batch
from swarm.data.corpus import Corpus
from swarm.data.totals import MAX_KINDS_OF_WARNING


class Source(NamedTuple):
    name: str
    corpus: Corpus
    weight: float = 1


class Mixture:
    """Each source gives its weight's share of the sequences, and starts again when it runs out."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        weights = [Fraction(str(source.weight)) for source in sources]
        self.shares = [weight / sum(weights) for weight in weights]
        self._period = math.lcm(*(share.denominator for share in self.shares))
        self._quotas = [int(share * self._period) for share in self.shares]  # Whole numbers keep the draws exact.
        fingerprints = [source.corpus.fingerprint for source in sources]
        self.fingerprint = fingerprints[0]
        if len(sources) > 1:
            self.fingerprint = hashlib.sha256(repr((fingerprints, self._quotas)).encode()).hexdigest()

    @property
    def is_counted(self) -> bool:
        """Whether every row was tokenized before the run, so that an epoch's length is exact."""
        return all(source.corpus.sample.is_whole for source in self.sources)

    @property
    def sequences(self) -> float:
        """The sequences of one epoch, which has as many as the sources have together."""
        return sum(source.corpus.sequences for source in self.sources)

    def batches(self, size: int | Iterable[int], cursor: str = "") -> Iterator[Batch]:
        """Yield batches of one size without end, or one of each size."""
        sizes = itertools.repeat(size) if isinstance(size, int) else size
        if len(self.sources) == 1:
            yield from map(self.sources[0].corpus.stream(cursor).take, sizes)
            return
        count = len(self.sources)
        state: dict[str, Any] = json.loads(cursor) if cursor else {"drawn": [0] * count, "cursors": [""] * count}
        streams = [source.corpus.stream(at) for source, at in zip(self.sources, state["cursors"], strict=True)]
        for own_size in sizes:
            counts = self._draw(state["drawn"], own_size)
            parts = [stream.take(count) for stream, count in zip(streams, counts, strict=True)]
            state["cursors"] = [part.cursor for part in parts]
            yield combined(parts, json.dumps(state))

    def _draw(self, drawn: list[int], size: int) -> list[int]:
        """Give each place in a batch to the source that is furthest behind its share, and add it to `drawn`."""
        counts = [0] * len(drawn)
        first = sum(drawn) + 1
        for total in range(first, first + size):
            deficits = [quota * total - count * self._period for quota, count in zip(self._quotas, drawn, strict=True)]
            source = deficits.index(max(deficits))
            counts[source] += 1
            drawn[source] += 1
        return counts

    def close(self) -> None:
        for source in self.sources:
            source.corpus.close()


def combined(parts: Sequence[Batch], cursor: str = "") -> Batch:
    """Return one batch of the sources' own, which are in the sources' order."""
    warnings = sum((Counter(part.warnings) for part in parts), Counter[str]())
    return Batch(
        examples=[example._replace(source=index) for index, part in enumerate(parts) for example in part.examples],
        cursor=cursor,
        truncated=sum(part.truncated for part in parts),
        skipped=sum(part.skipped for part in parts),
        problems=tuple(problem for part in parts for problem in part.problems),
        warnings=dict(warnings.most_common(MAX_KINDS_OF_WARNING)),
    )
