"""Lets the ranks find out that a call failed alike on all of them, without a collective that some might never reach.

Such a failure is the request's own, and the group outlives it. After any other, some ranks wait for ever.
"""

import time

import numpy as np

PATIENCE = 10.0
_POLL_SECONDS = 0.001
_FIELDS = 3  # An entry has the collectives that the rank began on each axis, and last the call's number.


def board_bytes(ranks: int) -> int:
    return 2 * ranks * _FIELDS * 8


class FailureBoard:
    """A file that all ranks map. Failures use its two pages in turn, as a slow rank may still read the last."""

    def __init__(self, path: str, rank: int) -> None:
        self._pages = np.memmap(path, np.int64).reshape(2, -1, _FIELDS)
        self._rank = rank
        self._failures = 0

    def has_failed_everywhere(self, call: int, collectives: tuple[int, int]) -> bool:
        """Post this rank's failure, and wait a while for every other rank to post the same. Calls count from 1."""
        self._failures += 1
        page = self._pages[self._failures % 2]
        entry = (*collectives, call)
        page[self._rank] = entry
        deadline = time.monotonic() + PATIENCE
        while not (page == entry).all():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
