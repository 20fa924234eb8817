"""Sampling: temperature, top-k, top-p, min-p and log-probabilities, wherever the LM head runs.

A sampled token is a function of the logits and a seed. So it is the same on any device, in any batch, after a failure,
and with or without speculative decoding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.ops.random_bits import random_bits
from swarm.wire import serving_pb2 as sv

MAX_SAMPLES = 128  # The most tokens that are sampled in one batch.
MAX_ALTERNATIVES = 20
_NUCLEUS_CANDIDATES = 256  # The top-p nucleus is first looked for among this many tokens.


def _top_k_top_p_cutoff(scores: Tensor, params: sv.SamplingParams) -> Tensor:
    """Return the lowest score that top-k, and then top-p, let through."""
    vocabulary = len(scores)
    best = scores.topk(min(params.top_k or _NUCLEUS_CANDIDATES, vocabulary)).values
    if params.top_p >= 1:
        return best[-1]
    if params.top_k:
        log_total = best.logsumexp(0)
    else:
        log_total = scores.logsumexp(0)
        while len(best) < vocabulary and (best - log_total).exp().sum() < params.top_p:
            best = scores.topk(min(8 * len(best), vocabulary)).values
    cumulative = (best - log_total).exp().cumsum(0)
    last = (cumulative < params.top_p).sum().clamp(max=len(best) - 1)
    return best[last]


def _candidates(scores: Tensor, params: sv.SamplingParams) -> Tensor:
    """Return the ids of the tokens that top-k, top-p and min-p let through."""
    cutoff = None
    if params.top_k or params.top_p < 1:
        cutoff = _top_k_top_p_cutoff(scores, params)
    if params.min_p:
        min_p_cutoff = scores.max() + torch.tensor(params.min_p).log().item()
        cutoff = min_p_cutoff if cutoff is None else min_p_cutoff.clamp(min=cutoff)
    if cutoff is None:
        return torch.arange(len(scores)).to(scores.device)
    return (scores >= cutoff).nonzero()[:, 0]


def _sample_token(logits: Tensor, params: sv.SamplingParams) -> int:
    if params.bias:
        biased_ids, biases = zip(*params.bias.items(), strict=True)
        logits = logits.index_add(0, torch.tensor(biased_ids, device=logits.device), logits.new_tensor(biases))
    if not params.temperature:
        return int(logits.argmax())
    scores = (logits - logits.max()) / params.temperature
    ids = _candidates(scores, params)
    # This is the Gumbel-max trick. A draft model that uses the same noise agrees about as often as it can.
    minus_uniform = (random_bits(ids, params.seed) + 0.5) / -(1 << 31)
    exponential = minus_uniform.clamp_(min=-1 + 1e-7).log1p_().neg_()
    return int(ids[(scores[ids] - exponential.log_()).argmax()])


def sample(logits: Tensor, params: Sequence[sv.SamplingParams]) -> list[sv.SampledToken]:
    """Sample a token from each row. Log-probabilities are the model's own, before any bias or temperature."""
    results = []
    for row, row_params in zip(logits, params, strict=True):
        token = row_params.given if row_params.HasField("given") else _sample_token(row, row_params)
        sampled = sv.SampledToken(token=token)
        if row_params.HasField("alternatives"):
            logprobs = row.log_softmax(0)
            top_logprobs, top_ids = logprobs.topk(min(row_params.alternatives, len(row)))
            sampled.logprob = logprobs[token].item()
            sampled.ids.extend(top_ids.tolist())
            sampled.logprobs.extend(top_logprobs.tolist())
        results.append(sampled)
    return results


def check_sampling_params(params: Sequence[sv.SamplingParams], vocabulary: int) -> None:
    """Raise BadCall unless `sample` can take all of them."""
    for each in params:
        are_tokens_known = max([each.given, *each.bias]) < vocabulary
        are_values_in_range = (
            each.alternatives <= MAX_ALTERNATIVES
            and 0 <= each.temperature < torch.inf
            and 0 <= each.top_p <= 1
            and 0 <= each.min_p <= 1
        )
        if not (are_tokens_known and are_values_in_range):
            raise BadCall("the sampling parameters name a token that the model lacks, or have a value out of range")
