"""The batched sampler, against `transformers`' processors applied to one row at a time."""

import numpy as np
import pytest
import torch

from swarm.model.ops import sampling, torch_sampling
from swarm.model.ops.sampling_batch import NOT_FINITE, SamplingBatch
from tests.support.sampling_cases import check_samples, plain_rows, random_case

either_sampler = pytest.mark.parametrize("sample", [torch_sampling.sample, sampling.sample], ids=["torch", "tuned"])


@either_sampler
@pytest.mark.parametrize(("seed", "rows", "vocabulary"), [(0, 200, 3001), (1, 60, 50), (2, 1, 999), (3, 2, 999)])
def test_every_mix_of_settings_gives_the_reference_token(sample, seed, rows, vocabulary, monkeypatch):
    monkeypatch.setattr(torch_sampling, "_LOGITS_AT_ONCE", 100_000)
    logits, batch = random_case(seed, rows, vocabulary)
    check_samples(sample(logits.clone(), batch), logits, batch)


@either_sampler
@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9, "alternatives": 2}])
def test_a_row_that_is_not_finite_spoils_no_other(sample, settings):
    logits = torch.randn(5, 400, generator=torch.Generator().manual_seed(0))
    logits[0, 7] = torch.nan
    logits[1, 9] = torch.inf
    logits[2] = -torch.inf
    logits[4, 3] = 100
    rows = plain_rows(5, mask=[-1, -1, -1, 0, -1], **settings)
    samples = sample(logits, SamplingBatch(rows, masks=np.zeros((1, 13), np.int32)))
    assert samples.tokens.tolist() == [NOT_FINITE] * 4 + [3]


@either_sampler
def test_a_seed_gives_the_tokens_that_it_always_gave(sample):
    logits = torch.linspace(0, 3, 1000).repeat(4, 1)
    rows = plain_rows(4, temperature=1, seed=[0, 1, 1 << 40, (1 << 63) - 1], top_p=[1, 0.5, 1, 1], top_k=[0, 0, 40, 0])
    assert sample(logits, SamplingBatch(rows)).tokens.tolist() == [0, 804, 972, 132]
