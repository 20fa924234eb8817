"""The 8-bit KV cache, in the CPU kernels, in PyTorch and on a GPU, against attention over rounded keys and values."""

import numpy as np
import pytest
import torch

from swarm.model.kernels import cpu
from swarm.model.ops import gpu_attention
from swarm.model.ops.gpu_kernels import relative_error
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PagePool, PageTable
from swarm.model.serving.paged_attention import RaggedBatch, stored_output
from tests.support.runner_rounds import span_on
from tests.unit.test_cpu_kernels import plain_attention, run_in_random_chunks

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)


def rounded(qkv, heads, size):
    """Each head of the keys and values is rounded to 127 levels on either side of zero."""
    by_head = qkv.double().unflatten(1, (-1, size)).clone()
    step = by_head[:, heads:].abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    by_head[:, heads:] = (by_head[:, heads:] / step).round() * step
    return by_head.flatten(1)


def check_attention(device, dtype, heads, kv_heads, size, window, lengths, tolerance):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    pool = PagePool(1 << 20, kv_heads, size, 16, device, dtype, is_int8=True)
    pool.tensor.fill_(-1)  # Such a scale is NaN.
    sizes = gpu_attention.tile_sizes(pool.tensor, heads, dtype)
    sequences = [torch.randn(length, (heads + 2 * kv_heads) * size).to(dtype) for length in lengths]
    sequences[1][2] = 0
    masks = [rng.random(length) < 0.8 for length in lengths]

    def attend(inputs):
        batch = RaggedBatch(pool, range(2), inputs, tile_tokens=sizes.prefill if sizes else 0)
        return batch.attend(1, batch.hidden, 0.2, window).cpu()

    outputs = run_in_random_chunks(rng, pool, 2, sequences, attend, masks)
    for output, qkv, mask in zip(outputs, sequences, masks, strict=True):
        expected = plain_attention(rounded(qkv, heads, size), heads, size, mask, window, 0)
        assert relative_error(output, expected) < tolerance
    return sizes


@pytest.mark.parametrize("build", [*cpu.supported_builds(), "none"])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(3, 1, 64, 0), (4, 2, 80, 70), (1, 1, 256, 0)])
def test_attention_is_that_over_rounded_keys_and_values(monkeypatch, build, heads, kv_heads, size, window):
    monkeypatch.setattr(cpu, "kernels", cpu.load(build))
    check_attention(CPU, torch.float32, heads, kv_heads, size, window, [1, 33, 300], 1e-4)


def check_runner(device, family, precision):
    span = span_on(device, family, precision, blocks=4)
    plain, narrow = (ModelRunner(span, 1 << 20, is_int8) for is_int8 in (False, True))
    hidden = torch.randn(24, 64).to(span.dtype)
    outputs = []
    for runner in (plain, narrow):
        table = PageTable(runner.pool, 4, b"")
        parts = []
        for chunk in hidden.split([19, 1, 1, 1, 1, 1]):
            table.extend([b""] * len(chunk))
            parts.append(runner.run(range(4), BatchInputs.of_one(table, chunk)).cpu())
        outputs.append(torch.cat(parts))
    assert 1e-4 < relative_error(*outputs) < 0.03
    # The next worker's prefix cache, and every replay, count on the very bytes.
    assert torch.equal(stored_output(narrow.pool, table, 3, 24, 64).cpu(), outputs[1][3:])
    assert narrow.pool.total > 0.8 * span.dtype.itemsize * plain.pool.total
    return narrow


@pytest.mark.parametrize(("family", "precision"), [("llama", "fp32"), ("llama", "bf16"), ("olmo2", "fp32")])
@torch.inference_mode()
def test_it_holds_more_changes_little_and_keeps_outputs_exactly(family, precision):
    check_runner(CPU, family, precision)


@pytest.mark.gpu
@torch.inference_mode()
def test_cuda_graphs_replay_it():
    assert check_runner(CUDA, "llama", "fp16").graphs.replays
