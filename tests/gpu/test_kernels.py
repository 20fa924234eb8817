"""Each Triton kernel against an independent reference on the CPU. On the stand-in, Triton's interpreter runs them."""

import numpy as np
import pytest
import torch

from swarm.model.ops import elementwise, gpu_attention, linear, sampling
from swarm.model.ops.gpu_kernels import relative_error
from swarm.model.ops.sampling_batch import NOT_FINITE, SamplingBatch
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.page_pool import PagePool, PageTable
from swarm.model.serving.paged_attention import RaggedBatch
from tests.support.kernel_cases import CUDA, FORMS, kernels_must_pass, matrix_on, need_dtype  # noqa: F401
from tests.support.sampling_cases import check_samples, plain_rows, random_case
from tests.unit.test_int8_kv_cache import check_attention

pytestmark = [pytest.mark.gpu, pytest.mark.triton, pytest.mark.usefixtures("kernels_must_pass")]

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def attention_by_definition(qkv, heads, size, mask, window, softcap):
    """Attend over one whole sequence in fp64."""
    by_head = qkv.double().unflatten(1, (-1, size)).transpose(0, 1)
    keys, values = (part.repeat_interleave(heads // len(part), 0) for part in by_head[heads:].chunk(2))
    scores = by_head[:heads] @ keys.mT * 0.2
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    sees = (distance == 0) | ((distance > 0) & (distance < (window or len(qkv))) & torch.from_numpy(mask))
    return (scores.masked_fill(~sees, -torch.inf).softmax(2) @ values).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "window", "softcap"),
    [
        (torch.float32, 2, 2, 8, 0, 0.0),
        (torch.float32, 7, 1, 80, 21, 0.7),
        (torch.float16, 6, 2, 24, 0, 2.0),
        (torch.bfloat16, 4, 1, 128, 40, 0.0),
        (torch.float16, 20, 1, 256, 0, 0.0),
    ],
)
def test_attention_for_prompts_drafts_and_single_tokens(dtype, heads, kv_heads, size, window, softcap):
    need_dtype(dtype)
    torch.manual_seed(0)
    pool = PagePool(4 << 20, kv_heads, size, 1, CUDA, dtype)
    pool.tensor.fill_(torch.nan)
    sizes = gpu_attention.tile_sizes(pool.tensor, heads)
    rounds = [(sizes.prefill, (70, 15, 1)), (sizes.decode, (1, 5, 2)), (sizes.decode, (1, 1, 1))]
    if heads > 16:
        rounds[0] = (sizes.prefill, (18, 1, 1))
    lengths = np.sum([counts for _, counts in rounds], 0)
    whole = [torch.randn(length, (heads + 2 * kv_heads) * size).to(dtype) for length in lengths]
    masks = [np.ones(lengths[0], bool), np.arange(lengths[1]) % 3 == 2, np.ones(lengths[2], bool)]
    with_masks = zip(whole, masks, strict=True)
    expected = [attention_by_definition(qkv, heads, size, mask, window, softcap) for qkv, mask in with_masks]
    tables = [PageTable(pool, 2, b"") for _ in whole]
    for tile_tokens, counts in rounds:
        new = [slice(table.length, table.length + count) for table, count in zip(tables, counts, strict=True)]
        for table, count in zip(tables, counts, strict=True):
            table.extend([b""] * count)
        qkv, wanted = (torch.cat([own[at] for own, at in zip(each, new, strict=True)]) for each in (whole, expected))
        inputs = BatchInputs(qkv, np.zeros(len(qkv), np.int64), np.array(counts), tables, masks=[None, masks[1], None])
        batch = RaggedBatch(pool, range(5, 7), inputs, tile_tokens=tile_tokens)
        actual = batch.attend(6, batch.hidden, 0.2, window, softcap)
        assert relative_error(actual.cpu(), wanted) < TOLERANCES[dtype]


def test_attention_reads_an_eight_bit_kv_cache():
    assert check_attention(CUDA, torch.float16, 4, 2, 24, 9, [1, 20], TOLERANCES[torch.float16])


def check_product(form, dtype, rows, outputs, inputs):
    need_dtype(dtype)
    reference = matrix_on(CPU, torch.float32, form, outputs, inputs, has_bias=True)
    matrix = matrix_on(CUDA, dtype, form, outputs, inputs, has_bias=True)
    x = torch.randn(rows, inputs).to(dtype)
    add = torch.randn(rows, outputs).to(dtype)
    actual = linear.multiply(matrix.gpu_pieces, x.cuda(), matrix.bias, add.cuda())
    if actual is None:
        assert rows > 2 * linear.SHORT_TILE and linear.TALL_TILE not in linear.tile_heights(x.cuda())
        actual = matrix.times(x.cuda(), add.cuda())
    expected = x.float() @ reference.dense().T + reference.bias + add
    assert relative_error(actual.cpu(), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("form", FORMS)
def test_products_in_every_form_are_exact_in_fp32(form, monkeypatch):
    monkeypatch.setattr(linear, "_SLAB_WEIGHTS", 20 * 192)  # The first-use check then widens several slabs.
    check_product(form, torch.float32, 5, 40, 192)


@pytest.mark.parametrize(
    ("form", "dtype", "rows", "outputs", "inputs"),
    [
        ("int8", torch.bfloat16, 70, 130, 75),
        ("int4", torch.float16, 33, 7, 75),
        ("int4", torch.bfloat16, 1, 32, 320),
        ("gptq4", torch.float16, 17, 24, 75),
        ("fp8-blocks", torch.bfloat16, 40, 40, 100),
    ],
)
def test_products_of_odd_sizes_in_16_bits(form, dtype, rows, outputs, inputs):
    check_product(form, dtype, rows, outputs, inputs)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_steps_between_products(dtype):
    need_dtype(dtype)
    torch.manual_seed(0)
    x = torch.randn(3, 2080).to(dtype)
    weight = torch.randn(2080).to(dtype)
    angles = torch.randn(3, 40).repeat(1, 2)

    def steps(to):
        results = [elementwise.rms_norm(to(x), to(weight), 0.1), elementwise.silu_and_multiply(to(30 * x))]
        for norms in (None, (to(weight[:80]), to(weight[80:160]), 0.1)):
            results.append(to(x).clone())
            elementwise.rotate(results[-1], to(angles.cos()), to(angles.sin()), 20, norms)
        return results

    on_gpu = steps(lambda tensor: tensor.to(CUDA, dtype))
    for actual, expected in zip(on_gpu, steps(torch.Tensor.float), strict=True):
        assert relative_error(actual.cpu(), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize(("seed", "rows", "vocabulary"), [(0, 24, 4500), (1, 40, 50)])
def test_sampling_with_every_mix_of_settings(seed, rows, vocabulary):
    logits, batch = random_case(seed, rows, vocabulary)
    check_samples(sampling.sample(logits.cuda(), batch), logits, batch)


def test_sampling_with_tied_and_broken_logits():
    """Logits in bf16 tie often."""
    torch.manual_seed(0)
    logits = torch.randn(40, 50).round()
    logits[0, 7] = torch.nan
    logits[1, 9] = torch.inf
    logits[2] = -torch.inf
    logits[3, 1:] = -1e37
    batch = SamplingBatch(plain_rows(40, temperature=1.5, top_k=6, top_p=0.8, seed=np.arange(40)))
    tokens = sampling.sample(logits.cuda(), batch).tokens.tolist()
    assert tokens[:4] == [NOT_FINITE] * 3 + [0] and tokens == sampling.sample(logits, batch).tokens.tolist()
