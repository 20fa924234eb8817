"""Rounds through two blocks of an 8B Llama's sizes, and sampling: on the Triton kernels, against plain PyTorch.

Both sides replay CUDA graphs where they can. `benchmarks.gpu` runs it. python -m benchmarks.gpu_kernels
"""

import os
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.gpu_speed import IS_TINY, median_seconds, precision
from swarm.model.meta_model import block_part
from swarm.model.ops import gpu_kernels
from swarm.model.ops.sampling import sample
from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.model.serving.adapter import LORA_A, LORA_B, Adapter, TensorSpec
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.span import SpanModel, avoid_cudnn_attention
from tests.support.sampling_cases import plain_rows

CUDA = torch.device("cuda", 0)
BLOCKS = range(1 if IS_TINY else 2)
MANY = 2 if IS_TINY else 64
CONTEXT = 20 if IS_TINY else 1000
VOCABULARY = 128 if IS_TINY else 128_256
POOL_BYTES = 1 << (20 if IS_TINY else 30)
RUNS = {"warm": 0, "timed": 1} if IS_TINY else {"warm": 5, "timed": 15}


class Case(NamedTuple):
    rows: int
    tokens: int = 1  # Each row has this many new tokens.
    adapters: int = 0


DECODING = {"1 row": Case(1), f"{MANY} rows": Case(MANY)}
LOADED = {
    f"{MANY} rows with 3 draft tokens": Case(MANY, 4),
    f"{MANY} rows with 8 LoRAs": Case(MANY, adapters=8),
    f"a prompt of {CONTEXT}": Case(1, CONTEXT),
}
MODELS = {
    ("llama", None): DECODING | LOADED,
    ("llama", "int8"): DECODING,
    ("llama", "int4"): DECODING,
    ("mixtral", None): DECODING,
    ("mixtral", "int8"): DECODING,
}


def random_span(family, quantize):
    """The mixture has 8 experts, each a quarter of the dense MLP's size."""
    width, heads, kv_heads, mlp_width = (32, 2, 1, 128) if IS_TINY else (4096, 32, 8, 14_336)
    config = AutoConfig.for_model(
        family,
        hidden_size=width,
        intermediate_size=mlp_width // 4 if family == "mixtral" else mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=len(BLOCKS),
    )
    span = SpanModel(config, CUDA, precision()[0], quantize)
    for index in BLOCKS:
        shapes = span.meta_model.parts[block_part(index)].shapes
        span.hold(
            index, ((name, torch.randn(shape, device=CUDA) * shape[-1] ** -0.5) for name, shape in shapes.items())
        )
    return span


def random_lora(span):
    entries = []
    for block in BLOCKS:
        for name in ("self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj"):
            outputs, inputs = span.meta_model.blocks[block].get_submodule(name).weight.shape
            entries += [TensorSpec(LORA_A, block, name, (16, inputs)), TensorSpec(LORA_B, block, name, (outputs, 16))]
    return Adapter(entries, 0.01 * torch.randn(sum(np.prod(entry.shape) for entry in entries), device=CUDA))


def round_seconds(span, case):
    """The same round is computed again and again, at the end of each row's context."""
    runner = ModelRunner(span, POOL_BYTES)
    runner.pool.tensor.normal_()
    tables = [PageTable(runner.pool, len(BLOCKS), b"") for _ in range(case.rows)]
    for table in tables:
        table.extend([b""] * CONTEXT)
    adapters = [random_lora(span) for _ in range(case.adapters)] or [None]
    inputs = BatchInputs(
        hidden=torch.randn(case.rows * case.tokens, span.meta_model.config.hidden_size).to(span.dtype),
        positions=np.tile(np.arange(CONTEXT - case.tokens, CONTEXT), case.rows),
        counts=np.full(case.rows, case.tokens),
        page_tables=tables,
        adapters=[adapters[row % len(adapters)] for row in range(case.rows)],
    )
    return median_seconds(lambda: runner.run(BLOCKS, inputs), **RUNS)


def sampling_seconds(rows, settings):
    logits = 3 * torch.randn(rows, VOCABULARY, device=CUDA)
    batch = SamplingBatch(plain_rows(rows, temperature=1, seed=np.arange(rows), **settings))
    return median_seconds(lambda: sample(logits, batch), **RUNS)


def compare(what, measure, *arguments):
    times = []
    for setting in ("none", ""):
        os.environ["SWARM_KERNELS"] = setting
        gpu_kernels.obstacle.cache_clear()
        times.append(1000 * measure(*arguments))
    plain, tuned = times
    figures = f"{tuned:.3f} ms, and {plain:.3f} ms in plain PyTorch ({plain / tuned:.2f}x)"
    print(f"{what}: {'ran (the stand-in has no speed)' if IS_TINY else figures}", flush=True)


@torch.inference_mode()
def main():
    avoid_cudnn_attention()
    name, dtype = precision()
    if obstacle := gpu_kernels.obstacle(CUDA, dtype):
        print(f"Both sides are plain PyTorch: {obstacle}.")
    for (family, quantize), cases in MODELS.items():
        span = random_span(family, quantize)
        for what, case in cases.items():
            compare(f"{family} in {quantize or name}, {what}", round_seconds, span, case)
    for rows in (1, MANY):
        compare(f"sampling {rows} row(s)", sampling_seconds, rows, {})
        compare(f"sampling {rows} row(s) with top-p", sampling_seconds, rows, {"top_p": 0.9})
    failed = {name for (name, _), failure in gpu_kernels.failures.items() if failure}
    if failed:
        raise SystemExit(f"These kernels failed their checks, so PyTorch ran in their place: {', '.join(failed)}")


if __name__ == "__main__":
    main()
