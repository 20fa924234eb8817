"""`swarm compress` on SmolLM2-135M, calibrated on one text and scored on another.

python -m benchmarks.compression [int4] [llama.cpp] [sparsity] [2:4] [width] [blocks] --calibration TEXT --text TEXT
python -m benchmarks.compression [speed] [memory]

With --folder the compressed models are kept, and a later run uses them again.
"""

import argparse
import functools
import json
import math
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import openai
import torch
import transformers

import swarm
from benchmarks.common import MIB, SMALL_LLAMA, SMOL, Command, interpreter, peak_of, report, spread
from benchmarks.serve_llama_cpp import DEFAULT_FOLDER, LlamaCppBuild, llama_cpp_perplexity
from swarm.model.layers.grad_accum_linear import product

WINDOWS = 24
LENGTH = 512
DROPPED = 8  # This is a quarter of the 30 blocks, rounded up.
NEW_TOKENS = 32


@functools.cache
def windows(text):
    """Return windows that are spread evenly over the text, as benchmarks.serve_throughput takes them."""
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(text.read_text(), return_tensors="pt")["input_ids"][0]
    starts = range(0, len(ids) - LENGTH, len(ids) // WINDOWS)
    return torch.stack([ids[start : start + LENGTH] for start in starts][:WINDOWS])


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    return path


def run_compress(model, destination, *flags):
    """Return the command's report, with its peak memory."""
    command = Command("compress", model, destination, *flags)
    peak = 0
    while (event := command.next_event(timeout=3600))["event"] != "done":
        with suppress(OSError, IndexError):  # It may have ended already.
            peak = peak_of(command.process.pid)
    command.process.wait()
    return event | {"peak": peak}


def compress(options, name, *flags):
    held_out = write_rows(options.folder / "windows.jsonl", windows(options.text))
    data = "--data", options.calibration, "--samples", options.samples, "--seq-len", LENGTH
    scored = "--eval-data", held_out, "--eval-samples", WINDOWS
    result = run_compress(SMOL, options.folder / name, *data, *scored, *flags)
    size = f"{result['bytes_after'] / MIB:.1f} of {result['bytes_before'] / MIB:.1f} MiB"
    report_perplexity(" ".join(map(str, flags)), result["perplexity_after"], result["perplexity_before"], size)
    return result


def report_perplexity(name, found, original, remark=""):
    report(f"perplexity, {name}", f"{found / original - 1:+.1%}", f"{found:.2f} against {original:.2f}; {remark}")


@torch.no_grad()
def plain_perplexity(name, text, change=None):
    """Score a model with `transformers`, after a change to each of its blocks' matrices."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer_name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            if change and layer_name != "lm_head":
                layer.weight.copy_(change(layer.weight))
            layer.forward = functools.partial(product, weight=layer.weight)  # It takes the faster matrix library.
    return math.exp(statistics.mean(model(row[None], labels=row[None]).loss.item() for row in windows(text)))


def to_nearest(weight):
    """Round each 32 weights to 16 values over their range, with a scale in bf16 and a zero point."""
    groups = weight.reshape(-1, 32)
    low = groups.amin(1, keepdim=True).clamp(max=0)
    high = groups.amax(1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).bfloat16().float()
    zeros = (-low / scales).round().clamp(0, 15)
    return ((groups / scales).round().clamp(-zeros, 15 - zeros) * scales).view_as(weight)


def int4(options):
    result = compress(options, "int4", "--quantize", "int4")
    report("bits for each quantized weight", f"{result['bits_per_weight']:.3f}", "target: 5 at most, and +10% at most")
    found = plain_perplexity(SMOL, options.text, to_nearest)
    report_perplexity("rounded to nearest, in the same groups", found, result["perplexity_before"])


def llama_cpp(options):
    build = LlamaCppBuild(options.llama_dir)
    rows = windows(options.text).tolist()
    original = llama_cpp_perplexity(build, build.gguf(SMOL, "bf16"), rows)
    path = build.gguf(SMOL, "q4_k_m")
    size = f"a file of {path.stat().st_size / MIB:.1f} MiB"
    report_perplexity("llama.cpp's Q4_K_M", llama_cpp_perplexity(build, path, rows), original, size)


def by_magnitude(weight, run):
    """Keep the larger half of each run of weights."""
    runs = weight.reshape(-1, run or weight.shape[1])
    smaller = runs.abs().topk(runs.shape[1] // 2, largest=False).indices
    return runs.scatter(1, smaller, 0).view_as(weight)


def sparsity(pattern, run, options):
    result = compress(options, f"sparse-{run}", "--sparsity", pattern)
    found = plain_perplexity(SMOL, options.text, functools.partial(by_magnitude, run=run))
    report_perplexity("the same by magnitude", found, result["perplexity_before"], "target: clearly worse")


def heal(options, name, *flags):
    """Prune, and then train on the calibration text."""
    result = compress(options, name, *flags)
    run = {
        "model": str(options.folder / name),
        "data": {"path": str(options.calibration), "seq_len": LENGTH},
        "steps": options.steps,
        "batch_size": 2,
        "microbatch_size": 1,
        "workers": 1,
        "backup": "off",
        "optimizer": {"lr": 3e-4, "warmup_ratio": 0.1, "schedule": "linear"},
        "output": str(options.folder / f"{name}-run"),
    }
    healed = swarm.train(run, quiet=True).export(options.folder / f"{name}-healed", precision="bf16")
    tokens = options.steps * run["batch_size"] * LENGTH
    found = plain_perplexity(healed, options.text)
    report_perplexity(f"healed on {tokens:,} tokens", found, result["perplexity_before"])


def speed(options):
    """One stream through the API of `swarm serve`, from one worker with one thread. The models take turns."""
    rows = write_rows(options.folder / "few.jsonl", torch.arange(128).view(4, 32))  # Speed needs no good weights.
    models = {"original": SMOL}
    for flag, value in (("--drop-blocks", DROPPED), ("--quantize", "int4")):
        folder = models[f"{flag} {value}"] = options.folder / f"speed{flag}"
        run_compress(SMOL, folder, "--data", rows, "--seq-len", 32, flag, value)
    with ExitStack() as stack:
        clients = {}
        for name, model in models.items():
            state = stack.enter_context(tempfile.TemporaryDirectory())
            command = stack.enter_context(Command("serve", model, "--workers", 1, "--threads", 1, "--state", state))
            listening = command.until("listening")
            command.until("ready")
            clients[name] = openai.OpenAI(base_url=listening["http"] + "/v1", api_key=listening["http_token"])
        rates = {name: [] for name in models}
        for _ in range(6):
            for name, client in clients.items():
                served = client.models.list().data[0].id
                extra = {"ignore_eos": True, "speculate": 0}
                start = time.perf_counter()
                client.completions.create(
                    model=served, prompt="To", max_tokens=NEW_TOKENS, temperature=0, extra_body=extra
                )
                rates[name].append(NEW_TOKENS / (time.perf_counter() - start))
    original = rates.pop("original")[1:]  # The first turn warms up.
    report("tokens a second, original", f"{statistics.median(original):.1f}")
    for name, own in rates.items():
        ratios = [rate / peer for rate, peer in zip(own[1:], original, strict=True)]
        report(f"speed, {name}", f"{statistics.median(ratios):.2f}x", spread(ratios))


def memory(options):
    """Random models that differ only in depth."""
    rows = write_rows(options.folder / "random.jsonl", torch.randint(4096, (6, 128)))
    baseline = interpreter()
    for blocks in (3, 24):
        sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": blocks}
        config = transformers.AutoConfig.for_model(**SMALL_LLAMA | sizes)
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/model")
            flags = "--data", rows, "--samples", 4, "--eval-samples", 2, "--seq-len", 128, "--quantize", "int4"
            result = run_compress(f"{folder}/model", f"{folder}/out", *flags)
        name = f"peak above the interpreter, {blocks} blocks in {result['bytes_before'] / MIB:.0f} MiB"
        report(name, f"{(result['peak'] - baseline) / MIB:.0f} MiB", "target: nearly the same for both")


BENCHMARKS = {
    "int4": int4,
    "llama.cpp": llama_cpp,
    "sparsity": functools.partial(sparsity, "0.5", None),
    "2:4": functools.partial(sparsity, "2:4", 4),
    "width": lambda options: heal(options, "width", "--width", 0.75),
    "blocks": lambda options: heal(options, "blocks", "--drop-blocks", DROPPED),
    "speed": speed,
    "memory": memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--llama-dir", type=Path, default=DEFAULT_FOLDER)
    options = parser.parse_args()
    if set(options.names) - {"speed", "memory"} and not (options.calibration and options.text):
        parser.error("these need --calibration and --text")
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        options.folder.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
