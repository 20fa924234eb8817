"""`data.skip_batches`. A batch's number is the step that would train on it if none were skipped."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from swarm.data.batches import Batch
from swarm.data.mixture import Mixture
from swarm.errors import InputError

_SKIPPED = "skipped_batches"


def merged(ranges: Iterable[range]) -> list[range]:
    """Return the same numbers as rising ranges that do not touch."""
    result: list[range] = []
    for numbers in sorted(filter(None, ranges), key=lambda numbers: numbers.start):
        if result and numbers.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, numbers.stop))
        else:
            result.append(numbers)
    return result


@dataclass(frozen=True)
class Place:
    """Where a run stands in its data. It remembers what was skipped, so the setting may change at a resume."""

    step: int
    cursor: str  # The mixture's own.
    skipped: list[range]

    @classmethod
    def parse(cls, step: int, stored_cursor: str) -> "Place":
        fields = json.loads(stored_cursor or "{}")
        if _SKIPPED not in fields:
            return cls(step, stored_cursor, [])
        return cls(step, json.dumps(fields["cursor"]), [range(*bounds) for bounds in fields[_SKIPPED]])

    @property
    def stored_cursor(self) -> str:
        """Until a batch is skipped, it is the cursor that every release knows."""
        if not self.skipped:
            return self.cursor
        bounds = [[numbers.start, numbers.stop] for numbers in self.skipped]
        return json.dumps({_SKIPPED: bounds, "cursor": json.loads(self.cursor)})

    @property
    def last_batch(self) -> int:
        """The number of the batch that this step trained on."""
        return self.step + sum(map(len, self.skipped))

    def first_trained_on(self, unwanted: Sequence[range]) -> int | None:
        """Return the first of these batches that the run has already trained on."""
        for numbers in merged(unwanted):
            first = next((skipped.stop for skipped in self.skipped if numbers.start in skipped), numbers.start)
            if first in numbers and first <= self.last_batch:
                return first
        return None

    def check(self, unwanted: Sequence[range]) -> None:
        """Refuse batches that it is too late to skip."""
        if batch := self.first_trained_on(unwanted):
            step = batch - sum(len(skipped) for skipped in self.skipped if skipped.start < batch)
            raise InputError(
                f"data.skip_batches names batch {batch}, which step {step} has trained on; "
                f"set checkpoint.resume_from to an earlier step"
            )


def batches_after(
    mixture: Mixture, size_of: Callable[[int], int], place: Place, unwanted: Sequence[range]
) -> Iterator[Batch]:
    """Yield the batches of the steps after a place, without end. `size_of` takes a batch's number."""
    place.check(unwanted)
    step = place.step
    skipped = place.skipped
    problems: tuple[str, ...] = ()  # The bad rows near a skipped batch are still reported.
    sizes = map(size_of, itertools.count(place.last_batch + 1))
    for number, batch in enumerate(mixture.batches(sizes, place.cursor), place.last_batch + 1):
        problems += batch.problems
        if any(number in numbers for numbers in unwanted):
            skipped = merged([*skipped, range(number, number + 1)])
            continue
        step += 1
        yield replace(batch, cursor=Place(step, batch.cursor, skipped).stored_cursor, problems=problems)
        problems = ()


def describe_skips(place: Place, unwanted: Sequence[range]) -> Iterator[str]:
    """Yield a line for each run of skipped batches, which tells how steps and batches are numbered after it."""
    count = 0
    ahead = (range(max(numbers.start, place.last_batch + 1), numbers.stop) for numbers in unwanted)
    for numbers in merged([*place.skipped, *ahead]):
        count += len(numbers)
        name = f"batches {numbers.start}-{numbers[-1]}" if len(numbers) > 1 else f"batch {numbers.start}"
        yield f"skipping {name}: step {numbers.stop - count} trains on batch {numbers.stop}"
