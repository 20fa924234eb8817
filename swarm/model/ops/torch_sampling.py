"""The sampler in plain PyTorch, which defines what the tuned ones must return."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from swarm.model.ops.random_bits import random_bits
from swarm.model.ops.sampling_batch import NOT_FINITE, Samples, SamplingBatch
from swarm.model.ops.transfer import upload_arrays

_NUCLEUS_CANDIDATES = 256  # On a CPU, the top-p nucleus is first looked for among this many tokens.
_LOGITS_AT_ONCE = 1 << 23  # Each takes some tens of bytes while its noise is made.


def choose_in_torch(logits: Tensor, highest: Tensor, tokens: Tensor, rows: np.ndarray) -> None:
    """Replace the likeliest tokens by random ones, in the rows that have a temperature."""
    step = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        if _is_random(rows[part]).any():
            _choose_part(logits[part], highest[part], tokens[part], rows[part])


def _choose_part(logits: Tensor, highest: Tensor, tokens: Tensor, rows: np.ndarray) -> None:
    random = np.flatnonzero(_is_random(rows))
    rows = rows[random]
    truncated = np.flatnonzero(_is_truncated(rows))
    arrays = {
        "random": random,
        **{name: rows[name] for name in ("seed", "temperature", "min_p")},
        "truncated": truncated,
        "top_k": rows["top_k"][truncated].astype(np.int64),
        "top_p": rows["top_p"][truncated],
    }
    inputs = upload_arrays(arrays, logits.device)
    scores = (logits[inputs["random"]] - highest[inputs["random"], None]).div_(inputs["temperature"][:, None])
    _drop_unlikely(scores, rows, inputs)
    tokens[inputs["random"]] = scores.sub_(_negative_gumbel_noise(inputs["seed"], logits.shape[1])).argmax(1)


def sample(
    logits: Tensor, batch: SamplingBatch, choose: Callable[[Tensor, Tensor, Tensor, np.ndarray], None] = choose_in_torch
) -> Samples:
    """Sample from fp32 logits. The host's arrays decide which steps run, so only the result needs a sync."""
    rows = batch.rows
    inputs = upload_arrays(_arrays(batch), logits.device)
    alternatives = min(int(rows["alternatives"].max(initial=-1)), logits.shape[1])
    logprobs = logits.log_softmax(1) if alternatives >= 0 else None
    is_finite = logits.amax(1).isfinite()
    _adjust(logits, batch, inputs)
    highest, tokens = logits.max(1)
    if _is_random(rows).any():
        choose(logits, highest, tokens, rows)
    tokens = tokens.where(highest.isfinite(), NOT_FINITE)
    tokens = tokens.where(inputs["given"] < 0, inputs["given"]).where(is_finite, NOT_FINITE)
    if logprobs is None:
        return Samples(tokens.int().cpu().numpy())
    top_logprobs, top_ids = logprobs.topk(alternatives)
    own = logprobs.gather(1, tokens.clamp(min=0)[:, None])
    columns = [tokens.int()[:, None], own.view(torch.int32), top_ids.int(), top_logprobs.view(torch.int32)]
    return unpack_samples(torch.cat(columns, 1).cpu().numpy())


def unpack_samples(packed: np.ndarray) -> Samples:
    """Read rows of int32 that have a token, its log-probability, the likeliest tokens and their log-probabilities."""
    top_ids, top_logprobs = np.split(packed[:, 2:], 2, 1)
    logprobs = packed[:, 1].copy().view(np.float32)
    return Samples(packed[:, 0].copy(), logprobs, top_ids.copy(), top_logprobs.copy().view(np.float32))


def _is_random(rows: np.ndarray) -> np.ndarray:
    return (rows["temperature"] > 0) & (rows["given"] < 0)


def _is_truncated(rows: np.ndarray) -> np.ndarray:
    return (rows["top_k"] > 0) | (rows["top_p"] < 1)


def _arrays(batch: SamplingBatch) -> dict[str, np.ndarray]:
    rows = batch.rows
    masked = np.flatnonzero(rows["mask"] >= 0)
    return {
        "given": rows["given"].astype(np.int64),
        "seen": np.stack([batch.seen["row"], batch.seen["token"]]).astype(np.int64),
        "penalties": rows["repetition_penalty"][batch.seen["row"]],
        "biased": np.stack([batch.biases["row"], batch.biases["token"]]).astype(np.int64),
        "biases": batch.biases["value"],
        "masked": masked,
        "masks": batch.masks[rows["mask"][masked]],
    }


def _adjust(logits: Tensor, batch: SamplingBatch, inputs: dict[str, Tensor]) -> None:
    """Apply the repetition penalty, the biases and the masks in place."""
    if len(batch.seen):
        seen = tuple(inputs["seen"])
        values = logits[seen]
        logits[seen] = torch.where(values < 0, values * inputs["penalties"], values / inputs["penalties"])
    if len(batch.biases):
        logits[tuple(inputs["biased"])] += inputs["biases"]
    if len(inputs["masked"]):
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        allowed = (inputs["masks"][..., None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
        logits[inputs["masked"]] = logits[inputs["masked"]].masked_fill_(allowed == 0, -torch.inf)


def _drop_unlikely(scores: Tensor, rows: np.ndarray, inputs: dict[str, Tensor]) -> None:
    """Set the scores that top-k, top-p or min-p rule out to -inf. Each row's highest score is 0."""
    truncated = rows[_is_truncated(rows)]
    if not len(truncated) and not rows["min_p"].any():
        return
    cutoffs = inputs["min_p"].log()
    if len(truncated):
        lowest = _top_k_top_p_cutoffs(scores[inputs["truncated"]], truncated["top_k"], inputs)
        cutoffs[inputs["truncated"]] = lowest.maximum(cutoffs[inputs["truncated"]])
    scores.masked_fill_(scores < cutoffs[:, None], -torch.inf)


def _top_k_top_p_cutoffs(scores: Tensor, host_top_k: np.ndarray, inputs: dict[str, Tensor]) -> Tensor:
    """Return each row's lowest score that top-k, and then top-p, let through."""
    vocabulary = scores.shape[1]
    top_k = inputs["top_k"][:, None]
    top_p = inputs["top_p"][:, None]
    candidates = int(host_top_k.max())
    if not host_top_k.all():  # A GPU sorts whole rows, as asking whether fewer tokens were enough is a sync.
        candidates = max(candidates, _NUCLEUS_CANDIDATES if scores.is_cpu else vocabulary)
    whole_total = scores.logsumexp(1, keepdim=True)
    while True:
        candidates = min(candidates, vocabulary)
        best = scores.topk(candidates).values
        limit = top_k.where(top_k > 0, candidates).clamp_(max=candidates)
        best.masked_fill_(torch.arange(candidates, device=scores.device) >= limit, -torch.inf)
        total = best.logsumexp(1, keepdim=True).where(top_k > 0, whole_total)
        is_short = (best - total).exp_().cumsum_(1) < top_p
        if candidates == vocabulary or not scores.is_cpu or not (is_short[:, -1:] & (top_k == 0)).any():
            break
        candidates *= 8
    last = is_short.sum(1, keepdim=True).where(top_p < 1, limit).minimum(limit - 1)
    return best.gather(1, last)[:, 0]


def _negative_gumbel_noise(seeds: Tensor, vocabulary: int) -> Tensor:
    """This is for the Gumbel-max trick. A draft model that uses the same noise agrees about as often as it can."""
    bits = random_bits(torch.arange(vocabulary, device=seeds.device), seeds[:, None])
    minus_uniform = (bits + 0.5).div_(-(1 << 31))
    return minus_uniform.clamp_(min=-1 + 1e-7).log1p_().neg_().log_()
