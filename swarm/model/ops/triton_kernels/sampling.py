"""Chooses a token from each row of logits, with a program for each row. It finds its cutoffs with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCK = 4096


@triton.jit
def _scores(row, start, highest, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    ids = start + tl.arange(0, BLOCK)
    return (tl.load(row + ids, ids < VOCABULARY, float("-inf")) - highest) / temperature


@triton.jit
def _survey(row, pivot, highest, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Of the scores from `pivot` up, return the number, the sum of exponentials and the lowest. Last comes the next."""
    count = tl.zeros((BLOCK,), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    lowest = tl.zeros((BLOCK,), tl.float32)
    below = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        scores = _scores(row, start, highest, temperature, VOCABULARY, BLOCK)
        is_kept = scores >= pivot
        count += tl.where(is_kept, 1.0, 0.0)
        mass += tl.where(is_kept, tl.exp(scores), 0.0)
        lowest = tl.minimum(lowest, tl.where(is_kept, scores, 0.0))
        below = tl.maximum(below, tl.where(is_kept, float("-inf"), scores))
    return tl.sum(count, 0), tl.sum(mass, 0), tl.min(lowest, 0), tl.max(below, 0)


@triton.jit
def _cutoff(row, low, min_count, min_mass, highest, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Return the highest score from `low` up that keeps this many scores and this much mass, or else `low`.

    It bisects, and moves each bound to a score that the row has, so that every step rules out at least one.
    """
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        count, mass, lowest, below = _survey(row, pivot, highest, temperature, VOCABULARY, BLOCK)
        is_enough = (count >= min_count) & (mass >= min_mass)
        low = tl.where(is_enough, lowest, low)
        high = tl.where(is_enough, high, below)
    return low


@triton.jit
def _negative_gumbel_noise(ids, seed):
    """This is `random_bits`, and the noise that torch_sampling.py makes of it."""
    mixed = (ids.to(tl.uint32) + (seed & 0x7FFFFFFF).to(tl.uint32)) & 0x7FFFFFFF
    mixed = (mixed ^ mixed >> 15 ^ (seed >> 31 & 0x7FFFFFFF).to(tl.uint32)) * 0x2C1B3C6D & 0x7FFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & 0x7FFFFFFF
    mixed = (mixed ^ mixed >> 13) * 0x297A2D39 & 0x7FFFFFFF
    uniform = tl.minimum((mixed.to(tl.float32) + 0.5) * (1 / 2147483648), 1 - 1e-7)
    # The smallest values win, and for them 1 - uniform would lose every digit.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return tl.log(tl.where(uniform < 0.04, series, -tl.log(1 - uniform)))


@triton.jit
def _choose(logits, maxima, tokens, seeds, temperatures, top_ks, top_ps, min_ps,
            VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    number = tl.program_id(0)
    temperature = tl.load(temperatures + number)
    highest = tl.load(maxima + number)
    if (temperature == 0) | (highest != highest) | (tl.abs(highest) == float("inf")):
        return
    row = logits + number.to(tl.int64) * VOCABULARY
    top_k = tl.load(top_ks + number).to(tl.float32)
    top_p = tl.load(top_ps + number)
    min_p = tl.load(min_ps + number)
    nothing = tl.zeros((), tl.float32)
    cutoff = nothing - 3e38
    if (top_k > 0) | (top_p < 1):
        count, mass, cutoff, _ = _survey(row, cutoff, highest, temperature, VOCABULARY, BLOCK)
        if (top_k > 0) & (top_k < count):
            cutoff = _cutoff(row, cutoff, top_k, nothing, highest, temperature, VOCABULARY, BLOCK)
            count, mass, _, _ = _survey(row, cutoff, highest, temperature, VOCABULARY, BLOCK)
            mass -= (count - top_k) * tl.exp(cutoff)  # Top-p counts only k tokens, even if more tie with the last.
        if top_p < 1:
            cutoff = _cutoff(row, cutoff, nothing, top_p * mass, highest, temperature, VOCABULARY, BLOCK)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, tl.log(min_p))

    seed = tl.load(seeds + number)
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    best_ids = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = _scores(row, start, highest, temperature, VOCABULARY, BLOCK)
        noisy = tl.where(scores >= cutoff, scores - _negative_gumbel_noise(ids, seed), float("-inf"))
        best_ids = tl.where(noisy > best, ids, best_ids)
        best = tl.maximum(best, noisy)
    tl.store(tokens + number, tl.min(tl.where(best == tl.max(best, 0), best_ids, VOCABULARY - 1), 0).to(tl.int64))


def choose(logits: Tensor, maxima: Tensor, tokens: Tensor, settings: dict[str, Tensor]) -> None:
    """Overwrite `tokens` in the rows that have a temperature and a finite maximum."""
    assert logits.dtype == torch.float32
    block = min(_MAX_BLOCK, triton.next_power_of_2(logits.shape[1]))
    columns = (settings[name] for name in ("seed", "temperature", "top_k", "top_p", "min_p"))
    _choose[(len(logits),)](logits, maxima, tokens, *columns, logits.shape[1], block, num_warps=max(1, block // 256))
