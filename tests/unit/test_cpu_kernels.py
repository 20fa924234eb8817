"""Both builds of the CPU kernels, against plain PyTorch and `transformers`."""

import ctypes
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from swarm.model.kernels import cpu
from swarm.model.layers import frozen_linear
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.meta_model import block_part
from swarm.model.ops import cpu_sampling, torch_sampling
from swarm.model.ops.cpu_linear import times_parameter
from swarm.model.ops.sampling_batch import BIAS, SamplingBatch
from swarm.model.serving import cpu_span
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.cpu_batch import CpuBatch
from swarm.model.serving.page_pool import PagePool, PageTable
from swarm.model.serving.span import SpanModel
from tests.support.sampling_cases import check_samples, plain_rows, random_case
from tests.support.serving_swarm import assert_close
from tests.support.tiny_models import tiny_config

CPU = torch.device("cpu")
SIZES = {"hidden_size": 128, "intermediate_size": 224, "head_dim": 16, "max_position_embeddings": 8192}


@pytest.fixture(params=cpu.BUILDS)
def kernels(request, monkeypatch):
    monkeypatch.setattr(cpu, "kernels", cpu.load(request.param))
    if cpu.kernels is None:
        pytest.skip(f"the {request.param} kernels are not built")
    use_threads(monkeypatch, 3)
    return cpu.kernels


def use_threads(monkeypatch, count):
    """This sets the kernels' threads, and leaves PyTorch's alone."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def rounded_by_group(x):
    groups = x.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    return ((groups * (1 / scales)).round() * scales.double()).flatten(1)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_integer_products_multiply_the_rounded_inputs_with_or_without_vnni(kernels, monkeypatch, quantize):
    torch.manual_seed(0)
    weight = torch.randn(101, 160)
    weight[0] = 5  # These two rows have the largest products, which must not saturate.
    weight[1] = -5
    bias = torch.randn(101)
    matrix = FrozenLinear.of(weight, bias, CPU, torch.float32, quantize, integer_products=True)
    with monkeypatch.context() as without:
        without.setattr(cpu, "kernels", None)
        dense = FrozenLinear.of(weight, bias, CPU, torch.float32, quantize).dense()
    assert torch.equal(matrix.dense(), dense)
    x = torch.randn(200, 160) * torch.logspace(-3, 3, 160)
    x[0] = 1
    x[1] = 0
    whole = matrix.times(x)
    assert_close(whole, (rounded_by_group(x) @ dense.double().T + bias).float(), 1e-6)
    assert not torch.allclose(whole, x @ dense.T + bias, rtol=1e-3)
    monkeypatch.setattr(ctypes.c_int64.in_dll(kernels, "uses_vnni"), "value", 0)
    assert torch.equal(matrix.times(x), whole)
    for bad in (torch.nan, torch.inf):
        x[2, 40] = bad
        assert matrix.times(x[:4]).isfinite().sum(1).tolist() == [101, 101, 0, 101]


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", "int8", "int4", "int8 integer", "int4 integer"])
def test_any_rows_and_outputs_of_a_product_are_the_same_to_the_bit(kernels, kind):
    torch.manual_seed(0)
    weight = torch.randn(150, 96).to(getattr(torch, kind) if "float" in kind else torch.float32)
    quantize = None if "float" in kind else kind[:4]
    matrix = FrozenLinear.of(weight, torch.randn(150), CPU, torch.float32, quantize, "integer" in kind)
    x = torch.randn(110, 96)
    whole = matrix.times(x)
    for rows in range(26):
        assert torch.equal(matrix.times(x[5 : 5 + rows]), whole[5 : 5 + rows])
    sizes = [32, 8, 70, 40]
    assert torch.equal(torch.cat([view.times(x) for view in matrix.split(sizes)], 1), whole)
    assert torch.equal(torch.cat([view.dense() for view in matrix.split(sizes)]), matrix.dense())


@pytest.mark.parametrize("kind", ["outliers", "pruned", "any exponent"])
def test_bf16_weights_take_12_bits_and_lose_nothing(kernels, kind):
    torch.manual_seed(0)
    weight = torch.randn(200, 2048)
    if kind == "pruned":
        weight[weight.abs() < 0.7] = 0
    elif kind == "any exponent":
        weight *= torch.logspace(-20, 0, 2048)
    weight[70, 100:300] = torch.logspace(-30, 3, 200)
    weight[199, -2:] = torch.tensor([-700, 1e-40])
    weight = weight.bfloat16()
    matrix = FrozenLinear.of(weight, None, CPU, torch.float32)
    is_compressed = kind != "any exponent" and "avx512" in kernels._name
    assert matrix.values.nbytes == 224 * 2048 * (1.5 if is_compressed else 2)
    for view, rows in zip(matrix.split([64, 5, 131]), weight.split([64, 5, 131]), strict=True):
        assert torch.equal(view.dense(), rows.float())
    assert torch.equal(matrix.times(torch.eye(2048)[95:305]), weight.T[95:305].float())
    x = torch.randn(14, 2048)
    assert_close(matrix.times(x), (x.double() @ weight.double().T).float(), 1e-6)


def test_an_ordinary_parameter_is_multiplied_in_place(kernels):
    torch.manual_seed(0)
    for rows, outputs in ((1, 4), (7, 33), (130, 1001)):
        weight = torch.randn(outputs, 96)
        x = torch.randn(rows, 96)
        assert_close(times_parameter(x, weight), x @ weight.T, 1e-6)


def plain_attention(qkv, heads, size, mask, window, softcap):
    queries, keys_and_values = qkv.double().unflatten(1, (-1, size)).transpose(0, 1).tensor_split([heads])
    keys, values = (part.repeat_interleave(heads // len(part), 0) for part in keys_and_values.chunk(2))
    scores = queries @ keys.mT * 0.2
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    is_seen = (distance == 0) | ((distance > 0) & (distance < (window or len(qkv))) & torch.from_numpy(mask))
    return (scores.masked_fill(~is_seen, -torch.inf).softmax(2) @ values).transpose(0, 1).flatten(1).float()


def poisoned_pool(kv_heads, size, width):
    pool = PagePool(1 << 23, kv_heads, size, width, CPU, torch.float32)
    pool.tensor.fill_(torch.nan)
    return pool


def run_in_random_chunks(rng, pool, blocks, sequences, run, masks=None):
    """Take all sequences through `run` in random batches, and return each one's outputs."""
    tables = [PageTable(pool, blocks, b"") for _ in sequences]
    outputs = [[] for _ in sequences]
    while waiting := [number for number, table in enumerate(tables) if table.length < len(sequences[number])]:
        numbers = rng.permutation(waiting)[: rng.integers(1, 4)]
        chunks = [sequences[number][tables[number].length :][: rng.choice([1, 1, 3, 17, 90])] for number in numbers]
        positions = []
        for number, chunk in zip(numbers, chunks, strict=True):
            positions += range(tables[number].length, tables[number].length + len(chunk))
            tables[number].extend([b""] * len(chunk))
        counts = [len(chunk) for chunk in chunks]
        inputs = BatchInputs(torch.cat(chunks), np.array(positions), np.array(counts), [tables[n] for n in numbers])
        inputs.masks = masks and [masks[number] for number in numbers]
        for number, output in zip(numbers, run(inputs).split(counts), strict=True):
            outputs[number].append(output)
    for table in tables:
        table.cut(0)
    return [torch.cat(parts) for parts in outputs]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "softcap"),
    [(3, 1, 64, 0, 0), (2, 2, 80, 70, 0), (14, 2, 16, 300, 2.0), (1, 1, 256, 0, 0), (50, 1, 16, 1, 0)],
)
def test_attention_over_pages_is_plain_attention(kernels, heads, kv_heads, size, window, softcap):
    torch.manual_seed(0)
    rng = np.random.default_rng(heads)
    pool = poisoned_pool(kv_heads, size, 16)
    lengths = [1, 33, 100] if heads == 50 else [1, 33, 600]
    sequences = [torch.randn(length, (heads + 2 * kv_heads) * size) for length in lengths]
    masks = [rng.random(length) < 0.7 for length in lengths]
    masks[2][:70] = False

    def attend(inputs):
        output = torch.empty(len(inputs.hidden), heads * size)
        CpuBatch(pool, inputs).attend(1, inputs.hidden, 0.2, window, softcap, output)
        return output

    found = run_in_random_chunks(rng, pool, 2, sequences, attend, masks)
    for output, qkv, mask in zip(found, sequences, masks, strict=True):
        assert_close(output, plain_attention(qkv, heads, size, mask, window, softcap), 2e-6)


def local_and_span(family, *lossy, seed=0, **changes):
    torch.manual_seed(seed)
    config = tiny_config(family, **SIZES, **changes)
    local = AutoModelForCausalLM.from_config(config).eval()
    local.model.norm = torch.nn.Identity()
    for parameter in local.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    span = SpanModel(config, CPU, "fp32", *lossy)
    hold_blocks(span, local)
    return local, span


def hold_blocks(span, local):
    state = local.state_dict()
    for index in range(4):
        span.hold(index, ((name, state[name]) for name in span.meta_model.parts[block_part(index)].shapes))


def run_span(span, sequences, seed):
    pool = poisoned_pool(span.meta_model.config.num_key_value_heads, 16, 128)
    runner = cpu_span.CpuSpan(span, pool)
    return run_in_random_chunks(np.random.default_rng(seed), pool, 4, sequences, lambda x: runner.run(range(4), x))


@torch.inference_mode()
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_span_in_one_call_gives_the_local_models_outputs(kernels, monkeypatch, family):
    monkeypatch.setattr(cpu_span, "_KEPT_POSITIONS", 64)
    local, span = local_and_span(family)
    sequences = [torch.randn(length, 128) for length in (1, 20, 130)]
    for output, hidden in zip(run_span(span, sequences, 0), sequences, strict=True):
        assert_close(output, local.model(inputs_embeds=hidden[None]).last_hidden_state[0], 2e-5)


@torch.inference_mode()
@pytest.mark.parametrize("lossy", [(), ("int8", True)], ids=["exact", "integer products"])
def test_a_token_is_the_same_to_the_bit_in_any_batch_and_with_any_threads(kernels, monkeypatch, lossy):
    _, span = local_and_span("qwen3", *lossy)
    sequences = [torch.randn(length, 128) for length in (5, 40, 300)]
    use_threads(monkeypatch, 1)
    expected = torch.cat(run_span(span, sequences, 0))
    use_threads(monkeypatch, 5)
    with ThreadPoolExecutor(3) as callers:  # They compete for the kernels' threads.
        for outputs in callers.map(lambda seed: run_span(span, sequences, seed), range(1, 7)):
            assert torch.equal(torch.cat(outputs), expected)


@torch.inference_mode()
def test_a_long_call_reports_progress_and_new_blocks_replace_dropped_ones(kernels, monkeypatch):
    _, span = local_and_span("llama")
    other, _ = local_and_span("llama", seed=1)
    pool = poisoned_pool(span.meta_model.config.num_key_value_heads, 16, 128)
    runner = cpu_span.CpuSpan(span, pool)
    table = PageTable(pool, 4, b"")
    table.extend([b""] * 9)
    inputs = BatchInputs.of_one(table, torch.randn(9, 128))
    reports = []
    span.on_progress = lambda: reports.append(None)
    at_once = runner.run(range(4), inputs)
    monkeypatch.setattr(cpu_span, "_CALL_PRODUCTS", 1)
    assert torch.equal(runner.run(range(4), inputs), at_once) and len(reports) == 1 + 4
    for index in range(4):
        span.drop(index)
    hold_blocks(span, other)
    assert_close(runner.run(range(4), inputs), other.model(inputs_embeds=inputs.hidden[None]).last_hidden_state[0])
    with pytest.raises(TypeError, match="9 tokens of 128"):
        runner.run(range(4), dataclasses.replace(inputs, hidden=inputs.hidden[:8]))


@pytest.mark.parametrize(("seed", "rows", "vocabulary"), [(4, 100, 1003), (5, 12, 49152), (6, 50, 9)])
def test_the_sampler_picks_the_reference_tokens(kernels, seed, rows, vocabulary):
    logits, batch = random_case(seed, rows, vocabulary)
    check_samples(cpu_sampling.sample(logits.clone(), batch), logits, batch)


def test_the_sampler_treats_ties_as_the_plain_one_does(kernels):
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.integers(0, 12, (300, 70))).float() / 4
    rows = plain_rows(300, seed=rng.integers(1 << 63, size=300), temperature=rng.choice([0, 1, 1e-30], 300))
    rows["top_k"] = rng.choice([0, 1, 9, 30], 300)
    rows["top_p"] = rng.choice([1, 0.31, 0.87], 300)
    rows["min_p"] = rng.choice([0, 0, 1], 300)
    tokens = [each.sample(logits.clone(), SamplingBatch(rows)).tokens for each in (cpu_sampling, torch_sampling)]
    assert tokens[0].tolist() == tokens[1].tolist()


@pytest.mark.parametrize(
    "batch",
    [
        SamplingBatch(plain_rows(1, given=40)),
        SamplingBatch(plain_rows(1, mask=0)),
        SamplingBatch(plain_rows(1, mask=0), masks=np.zeros((1, 1), np.int32)),
        SamplingBatch(plain_rows(1, temperature=1, top_p=np.nan)),
        SamplingBatch(plain_rows(1), np.array([(0, -1, 1.0)], BIAS)),
        SamplingBatch(plain_rows(2)),
    ],
)
def test_the_sampler_refuses_what_is_out_of_range(kernels, batch):
    with pytest.raises(ValueError, match="settings"):
        cpu_sampling.sample(torch.zeros(1, 40), batch)


def test_a_build_from_other_sources_is_ignored_with_a_warning(kernels, monkeypatch, caplog):
    monkeypatch.setattr(cpu, "_INTERFACE_VERSION", cpu._INTERFACE_VERSION + 1)
    assert cpu._load_or_warn("none") is None and not caplog.text
    assert cpu._load_or_warn(None) is None and "install swarm again" in caplog.text
    assert cpu._load_or_warn("avx3") is None and "SWARM_KERNELS is 'avx3'" in caplog.text


@torch.inference_mode()
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_starts_helper_threads_of_its_own(kernels):
    _, span = local_and_span("llama")
    sequences = [torch.randn(100, 128)]
    (expected,) = run_span(span, sequences, 0)
    if not (child := os.fork()):
        is_right = False
        try:
            is_right = torch.equal(run_span(span, sequences, 0)[0], expected) and len(os.listdir("/proc/self/task")) > 1
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0


@torch.inference_mode()
def test_stored_outputs_are_padded_with_zeros(kernels):
    _, span = local_and_span("llama", num_attention_heads=8, num_key_value_heads=8)
    pool = poisoned_pool(8, 16, 128)
    table = PageTable(pool, 4, b"")
    table.extend([b""] * 16)
    output = cpu_span.CpuSpan(span, pool).run(range(4), BatchInputs.of_one(table, torch.randn(16, 128)))
    assert torch.equal(pool.tensor[table.slots[-1, 0]].flatten(1), torch.cat([output, torch.zeros(16, 128)], 1))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_without_kernels_a_large_quantized_matrix_is_widened_in_slabs(monkeypatch, quantize):
    monkeypatch.setattr(cpu, "kernels", None)
    matrix = FrozenLinear.of(torch.randn(100, 64), torch.randn(100), CPU, torch.float32, quantize)
    x = torch.randn(9, 64)
    add = torch.randn(9, 100)
    expected = x @ matrix.dense().T + matrix.bias + add
    widened = []
    dense = FrozenLinear.dense
    monkeypatch.setattr(frozen_linear, "_MAX_WIDENED", 40 * 64)
    monkeypatch.setattr(FrozenLinear, "dense", lambda self: widened.append(self.outputs) or dense(self))
    assert_close(matrix.times(x, add), expected, 1e-6)
    assert widened == [40, 40, 20]
