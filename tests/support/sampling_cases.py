"""Random batches for the samplers, and a row-by-row reference that is made of the processors of `transformers`."""

import numpy as np
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from swarm.model.ops.random_bits import random_bits
from swarm.model.ops.sampling_batch import BIAS, ROW, SEEN, SamplingBatch


def plain_rows(count, **settings):
    rows = np.zeros(count, ROW)
    defaults = {"top_p": 1, "repetition_penalty": 1, "given": -1, "alternatives": -1, "mask": -1}
    for name, value in (defaults | settings).items():
        rows[name] = value
    return rows


def random_case(seed, count, vocabulary):
    """Return logits, and a batch whose rows mix every setting."""
    rng = np.random.default_rng(seed)
    choices = {
        "temperature": [0, 0.5, 1, 1, 2],
        "top_p": [1, 1, 0.95, 0.5, 0],
        "min_p": [0, 0, 0.05],
        "top_k": [0, 0, 1, 7, 300, 10 * vocabulary],
        "repetition_penalty": [1, 1.5],
        "given": [-1] * 7 + [5],
        "alternatives": [-1, 0, 3],
        "mask": [-1, -1, 0, 1],
    }
    rows = plain_rows(count, seed=rng.integers(1 << 63, size=count))
    for name, values in choices.items():
        rows[name] = rng.choice(values, count)
    logits = torch.from_numpy(rng.normal(size=(count, vocabulary)) * rng.choice([0.5, 3], (count, 1))).float()
    likeliest = logits.topk(6).indices.tolist()
    seen = np.array([(row, token) for row in range(count) for token in likeliest[row][:3]], SEEN)
    values = [-np.inf, 2.0]
    biases = np.array([(row, likeliest[row][i + 2], values[i]) for row in range(0, count, 2) for i in (0, 1)], BIAS)
    masks = rng.integers(-(1 << 31), 1 << 31, (2, -(-vocabulary // 32))).astype(np.int32)
    return logits, SamplingBatch(rows, rng.permutation(biases), rng.permutation(seen), masks)


def reference_token(logits, batch, number):
    row = batch.rows[number]
    if row["given"] >= 0:
        return row["given"]
    scores = logits[number : number + 1].double()
    seen = torch.tensor(batch.seen["token"][batch.seen["row"] == number].tolist(), dtype=torch.long)
    scores = RepetitionPenaltyLogitsProcessor(float(row["repetition_penalty"]))(seen[None], scores)
    for _, token, value in batch.biases[batch.biases["row"] == number].tolist():
        scores[0, token] += value
    if row["mask"] >= 0:
        allowed = np.unpackbits(batch.masks[row["mask"]].view(np.uint8), bitorder="little")[: scores.shape[1]]
        scores[0, torch.from_numpy(allowed == 0)] = -torch.inf
    if not row["temperature"]:
        return int(scores.argmax())
    scores = scores / float(row["temperature"])
    if row["top_k"]:
        scores = TopKLogitsWarper(int(row["top_k"]))(None, scores)
    if row["top_p"] < 1:
        scores = TopPLogitsWarper(float(row["top_p"]))(None, scores)
    if row["min_p"]:
        scores = MinPLogitsWarper(float(row["min_p"]))(None, scores)
    uniform = (random_bits(torch.arange(scores.shape[1]), int(row["seed"])).double() + 0.5) / (1 << 31)
    return int((scores[0] - (-(-uniform).log1p()).log()).argmax())


def check_samples(samples, logits, batch):
    """Assert that the samples are the reference's. `logits` are on the CPU, and as they were before sampling."""
    rows = batch.rows
    assert samples.tokens.dtype == np.int32
    assert samples.tokens.tolist() == [reference_token(logits, batch, number) for number in range(len(rows))]
    for number in np.flatnonzero(rows["alternatives"] >= 0):
        logprobs = logits[number].log_softmax(0)
        count = rows["alternatives"][number]
        top = logprobs.topk(count)
        np.testing.assert_allclose(samples.logprobs[number], logprobs[samples.tokens[number]], atol=1e-4)
        np.testing.assert_allclose(samples.top_logprobs[number, :count], top.values, atol=1e-4)
        assert samples.top_ids[number, :count].tolist() == top.indices.tolist()
