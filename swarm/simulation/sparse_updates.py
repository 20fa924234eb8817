"""Sparse updates that name the anchor they were made from, so each merge shows that the replicas' anchors are equal."""

import itertools
import struct
from collections.abc import Callable, Sequence

from swarm.scheduling.training.worker.interfaces import Bucket, Comparison
from swarm.simulation.values import Violation

_UPDATE = struct.Struct("<qqqqd")  # These are the group, the bucket, its anchor, a count of encodings and the value.


class SymbolicUpdates:
    """The simulator's `SparseUpdates`. An update's whole content is one number, `value`."""

    def __init__(
        self,
        anchors: Callable[[int], dict[int, int]],
        size: Callable[[Bucket], float],
        maybe_fail: Callable[[str], None],
    ) -> None:
        """`anchors` gives a group's digests by bucket, and `size` the bytes of a bucket's update."""
        self._anchors = anchors
        self._size = size
        self._maybe_fail = maybe_fail
        self._encodings = itertools.count()
        self.value = 1.0  # A test makes a cheat by changing it.
        self.merged: list[list[float]] = []  # Each merge of a bucket has added these values, times their factors.

    def _place(self, bucket: Bucket) -> tuple[int, int, int]:
        return bucket.group, bucket.number, self._anchors(bucket.group).get(bucket.number, 0)

    def encode(self, bucket: Bucket) -> bytes:
        self._maybe_fail("reduce")
        data = _UPDATE.pack(*self._place(bucket), next(self._encodings), self.value)
        return data.ljust(round(self._size(bucket)), b"\0")

    def check(self, bucket: Bucket, data: bytes) -> None:
        pass

    def compare(self, bucket: Bucket, data: bytes) -> Comparison:
        value = _UPDATE.unpack_from(data)[-1]
        return Comparison(value**2, value * self.value, self.value**2)

    def merge(self, bucket: Bucket, updates: Sequence[tuple[bytes, float]], sent: tuple[bytes, float] | None) -> None:
        place = self._place(bucket)
        terms = [(_UPDATE.unpack_from(data), factor) for data, factor in updates]
        if any(fields[:3] != place for fields, _ in terms):
            raise Violation(f"replicas have different anchors in bucket {bucket.number} of group {bucket.group}")
        if sum(factor for _, factor in terms) > 1 + 1e-9:
            raise Violation("a merge is more than a mean of the replicas' updates")
        self._anchors(bucket.group)[bucket.number] = hash((place, *terms))
        self.merged.append([fields[-1] * factor for fields, factor in terms])
