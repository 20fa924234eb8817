"""Where a batch's tokens, keys and values are, as arrays on the host. Little here loops over sequences in Python."""

import numpy as np

from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.page_pool import PAGE


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class BatchLayout:
    """The pages of all sequences stand in one row, so a sequence is known by the number of its first page."""

    def __init__(self, inputs: BatchInputs, padding: int = 0, padding_slot: int = 0) -> None:
        """Each token of `padding` becomes a sequence of its own, all of whose keys and values go to `padding_slot`."""
        slots = [table.slots for table in inputs.page_tables]
        lengths = np.array([table.length for table in inputs.page_tables] + [1] * padding)
        counts = inputs.counts
        if padding:
            slots.append(np.full((len(slots[0]), padding), padding_slot))
            counts = np.concatenate([counts, np.ones(padding, np.int64)])
        self.tokens = len(inputs.positions) + padding
        self._sequences = len(inputs.counts)
        self.counts = counts
        self.lengths = lengths
        self.pages = (lengths + (PAGE - 1)) // PAGE
        self._end_pages = self.pages.cumsum()
        self.first_pages = self._end_pages - self.pages
        # This has a row for each block, and then the rows of the outputs' slots.
        self.tables = np.concatenate(slots, 1, out=np.empty((len(slots[0]), self._end_pages[-1]), np.int64))
        # For each token: its sequence's first page, and its index in its sequence.
        self.places = np.empty((self.tokens, 2), np.int64)
        if self.tokens == len(counts):
            self.places[:, 0] = self.first_pages
            self.places[:, 1] = lengths - 1
        else:
            self.places[:, 0] = self.first_pages.repeat(counts)
            self.places[:, 1] = np.arange(self.tokens) + (lengths - counts.cumsum()).repeat(counts)
        self.visible = self._visible(inputs)  # [pages * PAGE], or None if no token is masked.

    def _visible(self, inputs: BatchInputs) -> np.ndarray | None:
        visible = None
        for number, mask in enumerate(inputs.masks or ()):
            if mask is not None:
                if visible is None:
                    visible = np.ones(self.tables.shape[1] * PAGE, np.bool_)
                start = self.first_pages[number] * PAGE
                length = self.lengths[number]
                visible[start : start + length] = mask[:length]
        return visible

    def unfilled_slots(self) -> np.ndarray:
        """Return the slots of the pages that this batch begins and does not fill."""
        is_begun = (self.lengths - 1) % PAGE < np.minimum(self.counts, PAGE - 1)
        is_begun[self._sequences :] = False
        return self.tables[:, self._end_pages[is_begun] - 1].ravel()

    def pool_rows(self, first_table: int) -> np.ndarray:
        """Return each token's row in the pool as [tokens, tables], for the rows of `tables` from `first_table` on."""
        pages, offsets = np.divmod(self.places[:, 1], PAGE)
        return (self.tables[first_table:, self.places[:, 0] + pages] * PAGE + offsets).T

    def page_rows(self) -> np.ndarray:
        """Return a row for each page, with its slots, and last a bit for each of its tokens that is not masked."""
        rows = np.empty((self.tables.shape[1], len(self.tables) + 1), np.int32)
        rows[:, :-1] = self.tables.T
        if self.visible is None:
            rows[:, -1] = (1 << PAGE) - 1
        else:
            rows[:, -1] = np.packbits(self.visible, bitorder="little").view("<u2")
        return rows

    def groups(self, min_tokens: int) -> list[tuple[np.ndarray, int]]:
        """Group the sequences that have equally many new tokens, at least `min_tokens`, and about as many pages.

        Returns each group's tokens as [sequences, tokens], with the most pages that any of its sequences has.
        """
        numbers: dict[tuple[int, int], list[int]] = {}
        for number in np.flatnonzero(self.counts >= min_tokens).tolist():
            shape = (int(self.counts[number]), next_power_of_two(int(self.pages[number])))
            numbers.setdefault(shape, []).append(number)
        starts = self.counts.cumsum() - self.counts
        return [
            (starts[members, None] + np.arange(count), int(self.pages[members].max()))
            for (count, _), members in numbers.items()
        ]
