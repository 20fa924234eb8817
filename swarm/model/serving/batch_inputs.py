"""What one pass through a span takes: the newest tokens of many sequences, side by side with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from swarm.model.serving.adapter import Adapter
from swarm.model.serving.page_pool import PageTable


@dataclass
class BatchInputs:
    """The tokens stand in the order of their sequences, and each sequence has at least one."""

    hidden: Tensor  # [tokens, width], on the host or already on the span's device.
    positions: np.ndarray  # int64, [tokens]
    counts: np.ndarray  # int64, [sequences]: how many of the tokens each sequence has.
    page_tables: Sequence[PageTable]  # They have been extended by the new tokens.
    adapters: Sequence[Adapter | None] | None = None  # One for each sequence, in any order.
    masks: Sequence[np.ndarray | None] | None = None  # Each is an attention mask over a whole sequence.
    max_position: int = 0  # The highest position of the call that the tokens first came in, for LongRoPE.

    @classmethod
    def of_one(cls, page_table: PageTable, hidden: Tensor) -> "BatchInputs":
        """Return the last tokens of one sequence, whose positions count from 0."""
        positions = np.arange(page_table.length - len(hidden), page_table.length)
        return cls(hidden, positions, np.array([len(hidden)]), [page_table])
