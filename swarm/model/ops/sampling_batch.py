"""What the sampler takes and returns: arrays with a row for each token, which travel as they are."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MAX_ALTERNATIVES = 20
NOT_FINITE = -1  # This is the token of a row whose logits have a NaN, or no finite maximum.

ROW = np.dtype(
    [
        ("seed", "<i8"),  # It is below 2**63, and fixes the noise of each token in the vocabulary.
        ("temperature", "<f4"),  # 0 takes the likeliest token.
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("repetition_penalty", "<f4"),  # It applies to the row's tokens in `seen`.
        ("top_k", "<i4"),  # 0 sets no limit.
        ("given", "<i4"),  # Unless it is -1, this token is scored and none is sampled.
        ("alternatives", "<i4"),  # Unless it is -1, the row gets log-probabilities, with this many likeliest tokens.
        ("mask", "<i4"),  # Unless it is -1, this row of `masks` has the tokens that are allowed.
    ]
)
BIAS = np.dtype([("row", "<i4"), ("token", "<i4"), ("value", "<f4")])
SEEN = np.dtype([("row", "<i4"), ("token", "<i4")])


@dataclass(frozen=True)
class SamplingBatch:
    """How to sample from each row of logits. No row names a token twice in `biases`, or twice in `seen`.

    The order is: repetition penalty, biases, mask, temperature, top-k, top-p, and min-p.
    """

    rows: np.ndarray
    biases: np.ndarray = field(default_factory=lambda: np.empty(0, BIAS))  # A bias of -inf forbids its token.
    seen: np.ndarray = field(default_factory=lambda: np.empty(0, SEEN))
    # Bit t % 32 of word t // 32 allows token t. The shape is [masks, ceil(vocabulary / 32)].
    masks: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.int32))


class Samples(NamedTuple):
    """The sampled tokens. Log-probabilities are the model's own, before any penalty, bias, mask or temperature."""

    tokens: np.ndarray  # int32, [rows]
    # These are None unless a row asks for them, and mean nothing in the other rows. `k` is the most that any asks for.
    logprobs: np.ndarray | None = None  # float32, [rows]
    top_ids: np.ndarray | None = None  # int32, [rows, k], the likeliest first
    top_logprobs: np.ndarray | None = None  # float32, [rows, k]
