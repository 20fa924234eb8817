"""The bytes that a parameter takes with an update inside the backward pass.

python -m benchmarks.in_backward [smol] [billion]
"""

import sys
import tempfile
from contextlib import suppress

import psutil

from benchmarks.common import MIB, SMOL, Training, interpreter, peak_of, report, run_file
from benchmarks.memory_options import BILLION_LLAMA
from swarm.model.meta_model import MetaModel, parse_config
from swarm.storage.model_files import ModelFiles

STEPS = 2
OPTIMIZERS = {"sgd": {"name": "sgd", "lr": 0.01}, "adafactor": {"name": "adafactor", "lr": 0.01}}


def run(model, optimizer, in_backward):
    """Return the steps' events, and the worker's peak from its start through a checkpoint."""
    optimizer = OPTIMIZERS[optimizer] | {"schedule": "constant", "in_backward": in_backward}
    changes = {
        "workers": 1,
        "threads": 2,
        "batch_size": 1,
        "microbatch_size": 1,
        "optimizer": optimizer,
        "recompute": False,
    }
    changes |= {"checkpoint": {"every": STEPS, "keep": 1}, "timeouts": {"hang": 600, "silence": 30}}
    changes["memory"] = "16GiB"  # Under a cap, what is freed goes back to the system at once.
    with (
        tempfile.TemporaryDirectory() as folder,
        Training(folder, run_file(folder, model, seq_len=64, **changes)) as training,
    ):
        training.until("checkpoint")
        (worker,) = training.active()
        peak = peak_of(worker["pid"])
        processes = psutil.Process(training.process.pid).children(recursive=True)
        for process in (training.process, *processes):  # A stop would finish a step and write another checkpoint.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        training.process.wait()
    return [event for event in training.events if event["event"] == "step"][:STEPS], peak


def measure(name, model, optimizer, with_peer):
    config = model if isinstance(model, dict) else ModelFiles(model).read_json("config.json")
    size = sum(part.size for part in MetaModel(parse_config(config)).parts.values())
    base = interpreter()
    steps, peak = run(model, optimizer, True)
    detail = f"target 6; peak {peak / MIB:.0f} MiB, interpreter {base / MIB:.0f}"
    report(f"{name}, {optimizer} inside the backward pass: bytes a parameter", f"{(peak - base) / size:.2f}", detail)
    if with_peer:
        usual_steps, usual_peak = run(model, optimizer, False)
        difference = max(abs(own["loss"] / usual["loss"] - 1) for own, usual in zip(steps, usual_steps, strict=True))
        report("  after the pass", f"{(usual_peak - base) / size:.2f}", f"losses within {difference:.0e}")


if __name__ == "__main__":
    names = sys.argv[1:] or ["smol", "billion"]
    if "smol" in names:
        measure("SmolLM2-135M", SMOL, "sgd", with_peer=True)
        measure("SmolLM2-135M", SMOL, "adafactor", with_peer=False)
    if "billion" in names:
        measure("1.1B Llama", BILLION_LLAMA, "adafactor", with_peer=False)
