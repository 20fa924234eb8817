"""One session's part of the paged KV cache, and the hashes by which the prefix cache knows its tokens."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.model.serving.page_pool import PAGE, PagePool, PageTable
from swarm.model.serving.paged_attention import stored_output


def token_digests(hidden: Tensor, positions: Tensor, mask: Tensor | None, max_position: int) -> list[list[bytes]]:
    """Return a hash for each new token of each row. It covers the token's hidden state, position and mask."""
    tokens = positions.shape[1]
    metadata = np.empty((*positions.shape, 3), np.int64)
    metadata[..., 0] = positions.numpy()
    if mask is None:
        metadata[..., 1] = 1
    else:
        # A mask may also hide tokens that are already cached, so each token gets a checksum of the masked indices.
        visible = mask.numpy()
        squared_indices = np.arange(1, mask.shape[1] + 1) ** 2
        checksums = np.where(visible, 0, squared_indices).cumsum(1)
        metadata[..., 1] = visible[:, -tokens:] + 2 * checksums[:, -tokens:]
    metadata[..., 2] = max_position
    data = np.concatenate([hidden.view(torch.uint8).numpy(), metadata.view(np.uint8)], 2)
    return [[hashlib.sha256(token).digest() for token in row] for row in data]


class PagedKVCache:
    """A page table for each row of a session. All rows are equally long between calls."""

    prefix_length = 0  # Prefix tuning needs a contiguous KV cache.

    def __init__(self, pool: PagePool, blocks: int, rows: int, scope: bytes) -> None:
        self._pool = pool
        self._blocks = blocks
        self.scope = scope
        self.page_tables = [PageTable(pool, blocks, scope) for _ in range(rows)]

    @property
    def length(self) -> int:
        return self.page_tables[0].length

    @property
    def slots(self) -> int:
        """The slots that it references, with a shared page counted once."""
        pages = {page for page_table in self.page_tables for page in page_table.pages}
        return self._pool.slots_for(self._blocks, len(pages))

    def slots_for(self, pages: int) -> int:
        """Return the slots of this many pages in every row."""
        return self._pool.slots_for(self._blocks, len(self.page_tables) * pages)

    def slots_to_add(self, tokens: int) -> int:
        return sum(page_table.slots_to_add(tokens) for page_table in self.page_tables)

    def cut(self, tokens: int) -> None:
        """Truncate every row to this many tokens."""
        for page_table in self.page_tables:
            page_table.cut(tokens)

    def reorder(self, rows: Tensor) -> None:
        """Make row i the old row `rows[i]`. Rows with the same origin share its pages."""
        page_tables = [self.page_tables[row].fork() for row in rows.tolist()]
        self.cut(0)
        self.page_tables = page_tables

    def merge_equal_rows(self, digests: Sequence[Sequence[bytes]], start: int) -> int:
        """Return how many tokens from `start` on are equal in all rows, as in a replay of beam search.

        If there are any, one row stands for all until `unmerge_rows`, so that they are computed and stored once.
        """
        first, *others = self.page_tables
        if not others:
            return 0
        end = start
        while end < len(digests[0]) and all(row[end] == digests[0][end] for row in digests):
            end += 1
        if end == start or any(other.pages != first.pages for other in others):
            return 0
        self.reorder(torch.tensor([0]))
        return end - start

    def unmerge_rows(self, rows: int) -> None:
        while len(self.page_tables) < rows:
            self.page_tables.append(self.page_tables[0].fork())

    def reuse_prefix(self, digests: Sequence[Sequence[bytes]], hidden_size: int) -> Tensor | None:
        """Append the leading tokens that the prefix cache has for every row, and return their outputs, if any."""
        start = self.length
        if start % PAGE + len(digests[0]) < PAGE:
            return None
        reused = min(table.reuse_prefix(row) for table, row in zip(self.page_tables, digests, strict=True))
        self.cut(start + reused)
        if not reused:
            return None
        return torch.stack([self.stored_outputs(start, self.length, hidden_size, row) for row in range(len(digests))])

    def append_in_place(self, digest: bytes, start: int, keep: int) -> bool:
        """Add a token to the only row if it comes next and needs no new page, as most do. Returns whether it did."""
        table = self.page_tables[0]
        filled = start % PAGE
        if not (filled and table.length == start <= keep):
            return False
        page = table.pages[-1]
        if page.ref_count > 1 or len(page.digests) != filled:
            return False
        page.digests.append(digest)
        table.length += 1
        return True

    def stored_outputs(self, start: int, end: int, hidden_size: int, row: int = 0) -> Tensor:
        """Return the outputs that the pages keep of a row's tokens."""
        return stored_output(self._pool, self.page_tables[row], start, end, hidden_size)

    def publish(self, new_tokens: int) -> None:
        """Enter into the prefix cache the pages that the latest tokens have filled."""
        for page_table in self.page_tables:
            page_table.publish(page_table.length - new_tokens)
