"""Serving a model from disk under a cap of a quarter of its size, and what the 8-bit KV cache costs.

python -m benchmarks.serve_offload [disk] [kv-cache TEXT]

The model has TinyLlama's blocks and SmolLM2's tokenizer, with random weights in bf16. A capped worker and an uncapped
one take turns on the same 32 requests, each with two threads.
"""

import json
import math
import mmap
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openai
import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from benchmarks.api_load import PLAIN
from benchmarks.common import MIB, SMOL, Command, interpreter, peak_of, report, spread
from benchmarks.memory_options import BILLION_LLAMA
from swarm.model.meta_model import MetaModel, block_part, parse_config
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.span import SpanModel
from swarm.model.weights import Pretrained
from swarm.storage.model_files import ModelFiles

REQUESTS = 32
PROMPT = 4
NEW = 16
TURNS = 3
CPU = torch.device("cpu")


def write_model(folder):
    """Return the bytes of its weights. Each matrix is another stretch of one run of random numbers."""
    config = BILLION_LLAMA | {"vocab_size": 49152, "dtype": "bfloat16", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    torch.manual_seed(0)
    numbers = (0.02 * torch.randn(1 << 27)).bfloat16()
    tensors = {}
    for part in MetaModel(parse_config(config)).parts.values():
        for name, shape in part.shapes.items():
            start = int(torch.randint(len(numbers) - shape.numel(), ()))
            matrix = numbers[start : start + shape.numel()].view(shape).clone()
            tensors[name] = matrix if len(shape) > 1 else torch.ones_like(matrix)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())


def disk_speed(path):
    """Return the bytes a second of direct reads, in the quickest of three passes through a file's first GiB."""
    buffer = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)
    os.fsync(file)
    speeds = []
    for _ in range(3):
        start = time.perf_counter()
        size = sum(os.preadv(file, [buffer], number * len(buffer)) for number in range(16))
        speeds.append(size / (time.perf_counter() - start))
    os.close(file)
    return max(speeds)


def complete_all(command, name, prompts, new):
    """Return the texts, the seconds, and the bytes that the worker read from the disk itself."""
    client = openai.OpenAI(base_url=command.listening["http"] + "/v1", api_key=command.listening["http_token"])
    (worker,) = (psutil.Process(each["pid"]) for each in command.active())

    def complete(ids):
        return client.completions.create(model=name, prompt=ids, max_tokens=new, extra_body=PLAIN).choices[0].text

    read = worker.io_counters().read_bytes
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(complete, prompts))
    return texts, time.perf_counter() - start, worker.io_counters().read_bytes - read


def disk():
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch, "model")
        folder.mkdir()
        size = write_model(folder)
        capping = "--memory", size // 4, "--offload", "disk", "--offload-folder", scratch
        common = "serve", folder, "--workers", 1, "--threads", 2, "--head", "here"
        commands = [
            stack.enter_context(Command(*common, "--state", Path(scratch, str(number)), *options))
            for number, options in enumerate([(), capping])
        ]
        for command in commands:
            command.listening = command.until("listening")
            command.until("ready")
        listening = commands[0].listening
        name = (
            openai.OpenAI(base_url=listening["http"] + "/v1", api_key=listening["http_token"]).models.list().data[0].id
        )
        rng = np.random.default_rng(0)
        for command in commands:
            complete_all(command, name, [[100]], 1)
        ratios = []
        disk_shares = []
        same = 0
        for _ in range(TURNS):
            prompts = rng.integers(100, 40000, (REQUESTS, PROMPT)).tolist()
            whole, capped = (complete_all(command, name, prompts, NEW) for command in commands)
            speed = disk_speed(folder / "model.safetensors")
            assert len(set(whole[0])) == REQUESTS, "the replies do not depend on the prompts"
            same += sum(ours == theirs for ours, theirs in zip(capped[0], whole[0], strict=True))
            ratios.append(whole[1] / capped[1])
            disk_shares.append(capped[2] / speed / capped[1])
            detail = (
                f"uncapped {REQUESTS * NEW / whole[1]:.1f}; read {capped[2] / 1e9:.1f} GB; disk {speed / 1e9:.2f} GB/s"
            )
            report("  tokens a second, capped", f"{REQUESTS * NEW / capped[1]:.1f}", detail)
        report("replies with the same text as uncapped", f"{same} of {TURNS * REQUESTS}", "target all")
        report(
            "tokens a second against uncapped", f"{statistics.median(ratios):.2f}x", f"target 0.5x; {spread(ratios)}"
        )
        report("  share of the disk's speed that it used", f"{statistics.median(disk_shares):.0%}", spread(disk_shares))
        whole_peak, peak = (peak_of(command.active()[0]["pid"]) for command in commands)
        base = interpreter()
        detail = f"cap {size / 4 / MIB:.0f}; uncapped {(whole_peak - base) / MIB:.0f}; interpreter {base / MIB:.0f}"
        report("the capped worker's peak, beside the interpreter", f"{(peak - base) / MIB:.0f} MiB", detail)


@torch.inference_mode()
def kv_cache(text, windows=8, length=512, streams=8):
    """Measure in this process, on windows spread evenly over the text."""
    files = ModelFiles(SMOL)
    config = parse_config(files.read_json("config.json"))
    span = SpanModel(config, CPU, "fp32")
    blocks = range(len(span.meta_model.blocks))
    weights = Pretrained(span.meta_model, files)
    for index in blocks:
        span.hold(index, weights.narrow_tensors(span.meta_model.parts[block_part(index)]))
    ends = EmbeddingAndHead(config, files, CPU, torch.float32, False)
    ids = AutoTokenizer.from_pretrained(SMOL)(Path(text).read_text(), return_tensors="pt")["input_ids"][0]
    rows = [ids[start : start + length] for start in range(0, len(ids) - length, len(ids) // windows)][:windows]
    runners = [ModelRunner(span, 512 * MIB, is_int8) for is_int8 in (False, True)]
    tables = [[PageTable(runner.pool, len(blocks), b"") for _ in rows] for runner in runners]
    perplexities = []
    for runner, own in zip(runners, tables, strict=True):
        losses = []
        for row, table in zip(rows, own, strict=True):
            table.extend([b""] * length)
            output = runner.run(blocks, BatchInputs.of_one(table, ends.embed(row[None], torch.arange(length)[None])[0]))
            losses.append(torch.nn.functional.cross_entropy(ends.logits(output[:-1]), row[1:]).item())
        perplexities.append(math.exp(statistics.mean(losses)))
    plain, narrow = perplexities
    report("perplexity with --kv-cache int8", f"{narrow / plain - 1:+.2%}", f"{narrow:.2f} against {plain:.2f}")
    tokens = [runner.pool.total / runner.pool.slots_for(len(blocks), 1) for runner in runners]
    report("  tokens in the same memory, against fp32", f"{tokens[1] / tokens[0]:.2f}x")

    def decode_seconds(runner, own):
        for table in own:
            table.extend([b""])
        positions = np.array([table.length - 1 for table in own])
        inputs = BatchInputs(torch.randn(len(own), config.hidden_size), positions, np.ones(len(own), np.int64), own)
        start = time.perf_counter()
        runner.run(blocks, inputs)
        return time.perf_counter() - start

    turns = [
        [decode_seconds(each, own[:streams]) for each, own in zip(runners, tables, strict=True)] for _ in range(21)
    ]
    ratios = [plain / narrow for plain, narrow in turns]
    report(f"  speed of {streams} streams after {length} tokens", f"{statistics.median(ratios):.2f}x", spread(ratios))


if __name__ == "__main__":
    names = iter(sys.argv[1:] or ["disk"])
    for name in names:
        kv_cache(next(names)) if name == "kv-cache" else {"disk": disk}[name]()
