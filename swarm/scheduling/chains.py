"""The quickest way through a range of blocks."""

from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    worker: str
    span: range
    block_seconds: float
    hop_seconds: float  # to get there and back


class Leg(NamedTuple):
    worker: str
    span: range


def cheapest_chain(blocks: range, offers: Sequence[Offer]) -> list[Leg] | None:
    """A chain may enter and leave a worker's span at any block. None if a block has no offer."""
    best: tuple[float, list[Leg]] = 0.0, []
    ending_at: dict[str, tuple[float, list[Leg], int]] = {}  # the cost, the legs before, and where it was entered
    for block in blocks:
        reached = {}
        for offer in (offer for offer in offers if block in offer.span):
            entering = best[0] + offer.hop_seconds, best[1], block
            cost, legs, first = min(ending_at.get(offer.worker, entering), entering, key=lambda way: way[0])
            reached[offer.worker] = cost + offer.block_seconds, legs, first
        if not (ending_at := reached):
            return None
        worker, (cost, legs, first) = min(reached.items(), key=lambda item: item[1][0])
        best = cost, [*legs, Leg(worker, range(first, block + 1))]
    return best[1]
