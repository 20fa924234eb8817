"""What serving gives to training: completions of prompts, and scores of given tokens."""

from typing import NamedTuple

import numpy as np


class Completion(NamedTuple):
    """The tokens that a model has generated, with the one that stopped it."""

    ids: list[int]
    is_truncated: bool  # It reached the limit of length instead of a stop.


class Scores(NamedTuple):
    """A model's view of some tokens, each after those before it."""

    logprobs: np.ndarray  # [tokens]
    top_ids: np.ndarray  # [tokens, k] of the likeliest tokens in each place, the likeliest first
    top_logprobs: np.ndarray
