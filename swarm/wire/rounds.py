"""The arrays in a round's message: its entries, how to sample, and the sampled tokens."""

import math
from typing import NamedTuple

import numpy as np

from swarm.errors import BadCall
from swarm.model.ops.sampling_batch import BIAS, MAX_ALTERNATIVES, ROW, SEEN, Samples, SamplingBatch
from swarm.wire import serving_pb2 as sv

MAX_SAMPLES = 256  # The most outputs that one round may want.
MAX_ROUND_TOKENS = 4096

# Why a hop left an entry out.
BEHIND = 1  # Its KV cache ends before the entry starts, or has seen a later round.
LOST = 2  # It has no KV cache for the sequence, or no room for that to grow.
NOT_FINITE = 3


class Entry(NamedTuple):
    """One sequence's part of a round. Hops change the last four fields."""

    sequence: int
    start: int
    asked: int  # How many tokens the client sent.
    keep: int  # Cached tokens before this position are right. A hop returns their stored outputs, and cuts the rest.
    limit: int  # A hop computes at most this many tokens, and shortens the entry if it has too few of the others.
    wanted: int  # The client wants the outputs of this many of the last tokens that it sent.
    length: int  # How many tokens are left in the round.
    reused: int  # How many of them no hop has had to compute.
    cause: int = 0
    block: int = 0  # With a cause, the first block of the hop that left it out.


ENTRY = np.dtype([("sequence", "<u8"), *((name, "<i4") for name in Entry._fields[1:])])


def encode_entries(entries: list[Entry]) -> bytes:
    return np.array(entries, ENTRY).tobytes()


def _array(data: bytes, dtype: np.dtype | str) -> np.ndarray:
    if len(data) % np.dtype(dtype).itemsize:
        raise BadCall("an array of a round is cut short")
    return np.frombuffer(bytearray(data), dtype)


def decode_entries(data: bytes) -> np.ndarray:
    """Raises BadCall unless the entries are within the limits, and agree with themselves."""
    entries = _array(data, ENTRY)
    if not 0 < len(entries) <= MAX_ROUND_TOKENS or len(set(entries["sequence"].tolist())) < len(entries):
        raise BadCall(f"a round has 1 to {MAX_ROUND_TOKENS} different sequences")
    asked = entries["asked"]
    is_negative = entries.view("<i4").reshape(len(entries), -1)[:, 2:].min() < 0
    if is_negative or (np.maximum(entries["length"], entries["wanted"]) > asked).any():
        raise BadCall("an entry of a round has a number out of range")
    if asked.sum() > MAX_ROUND_TOKENS or entries["wanted"].sum() > MAX_SAMPLES:
        raise BadCall(f"a round has at most {MAX_ROUND_TOKENS} tokens, and wants at most {MAX_SAMPLES} outputs")
    return entries


def wanted_rows(entries: np.ndarray) -> np.ndarray:
    """Return where each wanted output is among a round's tokens. Row 0 stands in for those that were left out."""
    counts = entries["length"]
    wanted = entries["wanted"]
    owners = np.repeat(np.arange(len(entries)), wanted)
    offsets = np.arange(len(owners)) + (entries["asked"] - wanted.cumsum())[owners]
    return np.where(offsets < counts[owners], (counts.cumsum() - counts)[owners] + offsets, 0)


def encode_sampling(batch: SamplingBatch) -> sv.Sampling:
    return sv.Sampling(
        rows=batch.rows.tobytes(), biases=batch.biases.tobytes(), seen=batch.seen.tobytes(), masks=batch.masks.tobytes()
    )


def decode_sampling(message: sv.Sampling, count: int, vocabulary: int) -> SamplingBatch:
    """Raises BadCall unless the sampler can take it for this many rows of logits. Its kernels check no index."""
    rows = _array(message.rows, ROW)
    words = math.ceil(vocabulary / 32)
    masks = _array(message.masks, "<i4")
    if len(rows) != count or not 0 < count <= MAX_SAMPLES or len(masks) % words:
        raise BadCall(f"sampling takes parameters for each of 1 to {MAX_SAMPLES} hidden states, and whole masks")
    batch = SamplingBatch(rows, _array(message.biases, BIAS), _array(message.seen, SEEN), masks.reshape(-1, words))
    for seed, temperature, top_p, min_p, penalty, top_k, given, alternatives, mask in rows.tolist():
        are_values_in_range = 0 <= temperature < math.inf and 0 <= top_p <= 1 and 0 <= min_p <= 1 and penalty > 0
        are_counts_in_range = seed >= 0 and top_k >= 0 and -1 <= alternatives <= MAX_ALTERNATIVES
        if not (are_values_in_range and are_counts_in_range and -1 <= given < vocabulary):
            raise BadCall("the sampling parameters have a value out of range")
        if not -1 <= mask < len(batch.masks):
            raise BadCall("the sampling parameters name a mask that is missing")
    for pairs in (batch.biases, batch.seen):
        if len(pairs) and not (_is_below(pairs["row"], count) and _is_below(pairs["token"], vocabulary)):
            raise BadCall("the sampling parameters name a token that the model lacks, or a missing row")
    return batch


def _is_below(indices: np.ndarray, end: int) -> bool:
    return bool(indices.min() >= 0 and indices.max() < end)


def encode_samples(samples: Samples) -> sv.Samples:
    arrays = samples._asdict()
    return sv.Samples(**{name: array.tobytes() for name, array in arrays.items() if array is not None})


def decode_samples(message: sv.Samples) -> Samples:
    """Only the fleet's workers send these, so they are not checked."""
    tokens = np.frombuffer(message.tokens, "<i4")
    if not message.logprobs:
        return Samples(tokens)
    shape = len(tokens), len(message.top_ids) // len(message.tokens)
    top_ids = np.frombuffer(message.top_ids, "<i4").reshape(shape)
    top_logprobs = np.frombuffer(message.top_logprobs, "<f4").reshape(shape)
    return Samples(tokens, np.frombuffer(message.logprobs, "<f4"), top_ids, top_logprobs)
