"""How soon a run whose sequences grow reaches the held-out loss of one at the full length.

python -m benchmarks.growing_length TEXT [STEPS [SEEDS]]
"""

import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import swarm
from benchmarks.common import report, spread
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer

SEQ_LEN = 1024
FIRST_LENGTH = 64
MODEL = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": SEQ_LEN,
}


def prepare(folder, text, steps):
    """The rate is constant, so that a run can be stopped at any step. The last 3% of the text is held out."""
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "model" / "config.json").write_text(json.dumps(MODEL))
    cut = len(text) * 97 // 100
    (folder / "train.txt").write_text(text[:cut])
    (folder / "held-out.txt").write_text(text[cut:])
    return {
        "model": folder / "model",
        "init": "random",
        "data": {"path": folder / "train.txt", "seq_len": SEQ_LEN},
        "eval": {"path": folder / "held-out.txt", "every": 10, "max_sequences": 12},
        "steps": steps,
        "batch_size": 4,
        "microbatch_size": 2,
        "optimizer": {"lr": 3e-3, "schedule": "constant", "warmup_steps": 20},
        "workers": 1,
        "threads": 1,
    }


def seconds_until(result, step):
    return sum(event["seconds"] for event in result.history[:step])


def compare(folder, settings, seed):
    """The two run side by side, on a core each, so that the machine's drift affects both."""
    steps = settings["steps"]
    growth = {"seq_len": {"start": FIRST_LENGTH, "steps": steps // 2}}
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(swarm.train, settings, output=folder / f"{name}-{seed}", seed=seed, quiet=True, **changes)
            for name, changes in (("fixed", {}), ("growing", {"growth": growth}))
        ]
        fixed, growing = (run.result() for run in runs)
    target = min(event["loss"] for event in fixed.evaluations)
    first = [next((e["step"] for e in run.evaluations if e["loss"] <= target), None) for run in (fixed, growing)]
    fixed_seconds = seconds_until(fixed, first[0])
    best = min(event["loss"] for event in growing.evaluations)
    detail = f"loss {target:.3f}, step {first[0]}, {fixed_seconds:.1f} s; growing ends at {best:.3f}"
    detail += f" after {seconds_until(growing, steps):.1f} s"
    if first[1] is None:
        report(f"seed {seed}: time to the fixed length's loss", "not reached", detail)
        return None
    seconds = seconds_until(growing, first[1])
    report(f"seed {seed}: time to the fixed length's loss", f"{seconds:.1f} s", f"step {first[1]}; fixed: {detail}")
    return seconds / fixed_seconds


def main(path, steps=200, seeds=3):
    with tempfile.TemporaryDirectory() as name:
        settings = prepare(Path(name), Path(path).read_text(), int(steps))
        ratios = [compare(Path(name), settings, seed) for seed in range(int(seeds))]
    if all(ratios):
        report("growing against fixed, time to the same loss", f"{statistics.median(ratios):.2f}x", spread(ratios))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
