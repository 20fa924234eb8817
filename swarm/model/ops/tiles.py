"""Cuts runs of rows into tiles, each of which one program of a kernel takes."""

import numpy as np


def cut_into_tiles(counts: np.ndarray, height: int, padded_to: int = 0) -> np.ndarray:
    """Return each tile's run, first row and number of rows, for runs of `counts` rows that follow each other.

    Tiles with no rows are added until there are `padded_to`.
    """
    per_run = (counts + (height - 1)) // height
    runs = np.arange(len(counts)).repeat(per_run)
    offsets = (np.arange(len(runs)) - (per_run.cumsum() - per_run)[runs]) * height
    tiles = np.zeros((max(len(runs), padded_to), 3), np.int64)
    tiles[: len(runs), 0] = runs
    tiles[: len(runs), 1] = (counts.cumsum() - counts)[runs] + offsets
    tiles[: len(runs), 2] = np.minimum(counts[runs] - offsets, height)
    return tiles
