"""Training and decoding on one GPU, against plain PyTorch on the same card. `benchmarks.gpu` runs each measurement.

python -m benchmarks.gpu_speed pytorch|one-worker|two-workers|decoding
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Workers are forked from a process that must not call the driver.
os.environ["USE_HUB_KERNELS"] = "0"

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import run_file
from swarm.client.generation.requests import SamplingParams
from tests.support import stand_in_cuda
from tests.support.generation import FrontEnd
from tests.support.serving_swarm import Serving
from tests.support.training_swarm import Swarm

IS_TINY = stand_in_cuda.is_active()
SEQ_LEN = 16 if IS_TINY else 1024
BATCH = 4 if IS_TINY else 16
MICROBATCH = 2
WARM_STEPS = 1 if IS_TINY else 3
TIMED_STEPS = 1 if IS_TINY else 5
PROMPT_TOKENS = 32
NEW_TOKENS = 4 if IS_TINY else 64
BATCHES = (1, 3 if IS_TINY else 64)


def model_config():
    """A Llama of 1.1B parameters. A card below 38 GiB gets fewer blocks, so that every side fits."""
    if IS_TINY:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 128, "num_hidden_layers": 2}
        return {"model_type": "llama", "num_attention_heads": 2, **sizes}
    card_gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    blocks = max(2, min(16, 2 * int((card_gib - 6) / 4)))
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32_000, "num_hidden_layers": blocks}
    return {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, **sizes}


def precision():
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16", torch.bfloat16
    return "fp16", torch.float16


def random_model(dtype):
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**model_config()), dtype=dtype)


def median_seconds(action, warm, timed):
    times = []
    for _ in range(warm + timed):
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm:])


def train_with_pytorch(_folder):
    """The usual eager loop: fp32 weights, autocast, gradient accumulation, clipping and fused AdamW."""
    name, dtype = precision()
    model = random_model(torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch = torch.randint(model.config.vocab_size, (BATCH, SEQ_LEN), device="cuda")

    def step():
        for ids in batch.split(MICROBATCH):
            with torch.autocast("cuda", dtype):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    speed = BATCH * SEQ_LEN / median_seconds(step, WARM_STEPS, TIMED_STEPS)
    work = f"{model.num_parameters() / 1e9:.2f}B parameters in {name}, {BATCH} x {SEQ_LEN} tokens a step"
    return {f"training, plain PyTorch ({work})": speed}


def train_with_swarm(workers, folder):
    changes = {"batch_size": BATCH, "microbatch_size": MICROBATCH, "stages": workers, "precision": precision()[0]}
    settings = run_file(folder, model_config(), seq_len=SEQ_LEN, **changes)
    with Swarm(settings, [{"kind": "cuda", "gpu_share": 1 / workers}] * workers) as swarm:
        for count in range(1, WARM_STEPS + TIMED_STEPS + 1):
            swarm.events.wait("step", count=count)
        timed = swarm.events.of("step")[WARM_STEPS:]
        swarm.fleet.close()  # With workers, stopping would write a checkpoint of many gigabytes.
    speed = BATCH * SEQ_LEN / statistics.median(step["seconds"] for step in timed)
    return {f"training, swarm with {workers} worker(s) on the card": speed}


def decoding_speed(model, rows):
    """Every call has a new prompt, so that none is in a prefix cache. The prompt's time counts."""

    def generate():
        ids = torch.randint(3, model.config.vocab_size, (rows, PROMPT_TOKENS), device="cuda")
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **lengths)

    return rows * NEW_TOKENS / median_seconds(generate, warm=1, timed=3)


def engine_speed(front_end, rows):
    """The same work, as separate requests to the engine behind the API."""

    def generate():
        prompts = torch.randint(3, model_config()["vocab_size"], (rows, PROMPT_TOKENS)).tolist()
        params = [SamplingParams(seed=row, temperature=1) for row in range(rows)]
        replies = [
            front_end.submit(prompt, NEW_TOKENS, params=own) for prompt, own in zip(prompts, params, strict=True)
        ]
        assert all(len(reply.wait().tokens()) == NEW_TOKENS for reply in replies)

    generate()  # The worker loads the LM head meanwhile.
    sampled_here = front_end.stats.sampled_here
    speed = rows * NEW_TOKENS / median_seconds(generate, warm=1, timed=3)
    assert front_end.stats.sampled_here == sampled_here, "the LM head ran on the CPU"
    return speed


def decode(folder):
    name, dtype = precision()
    local = random_model(dtype).eval()
    local.save_pretrained(folder / "model")
    speeds = {}
    with (
        Serving(folder / "model", folder, [{"kind": "cuda", "gpu_share": 0.5}], precision=name) as serving,
        FrontEnd(serving, head="workers") as front_end,
    ):
        remote = serving.model(device="cuda")
        for rows in BATCHES:
            speeds[f"decoding {rows} row(s), transformers"] = decoding_speed(local, rows)
            speeds[f"decoding {rows} row(s), swarm's engine with 1 worker"] = engine_speed(front_end, rows)
            speeds[f"decoding {rows} row(s), swarm's SDK with 1 worker"] = decoding_speed(remote, rows)
    return speeds


MEASUREMENTS = {
    "pytorch": train_with_pytorch,
    "one-worker": functools.partial(train_with_swarm, 1),
    "two-workers": functools.partial(train_with_swarm, 2),
    "decoding": decode,
}


def main():
    with tempfile.TemporaryDirectory(prefix="swarm-gpu") as folder:
        os.environ["XDG_STATE_HOME"] = folder
        os.environ["SWARM_CACHE"] = folder
        for name in sys.argv[1:]:
            for what, speed in MEASUREMENTS[name](Path(folder)).items():
                figure = "ran (the stand-in has no speed)" if IS_TINY else f"{speed:,.0f} tokens/s"
                print(f"{what}: {figure}", flush=True)


if __name__ == "__main__":
    main()
