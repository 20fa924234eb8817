"""DPO on SmolLM2-135M against TRL's trainer, in turns on the same two cores, with the reference pass in both times.

python -m benchmarks.dpo [full] [lora] [--rounds N] [--steps N] [--model NAME]

swarm has two workers of one thread, and TRL one process of two threads, in fp32 without activation checkpointing. Each
round trains on the same pairs for one epoch. Starting and saving are not timed. Both sides use PyTorch's default matrix
library unless SWARM_ONEDNN=1 is set.
"""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
os.environ.setdefault("SWARM_ONEDNN", "0")

import argparse
import gc
import random
import statistics
import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl

import swarm
from benchmarks.common import SMOL, report, spread

BATCH = 8
MICROBATCH = 2
LR = 1e-6
RANK = 16


def pairs(count):
    """Sums that are worked out rightly and wrongly, of about 40 to 100 tokens with their prompts."""
    rng = random.Random(0)

    def worked(numbers, slip):
        lines = []
        total = numbers[0]
        for number in numbers[1:]:
            lines.append(f" Adding {number} to {total} gives {total + number + slip}.")
            total += number + slip
        return "".join(lines) + f" The sum is {total}."

    rows = []
    for _ in range(count):
        numbers = [rng.randint(10, 99) for _ in range(rng.randint(2, 5))]
        prompt = f"Question: What is the sum of {', '.join(map(str, numbers))}?\nAnswer:"
        rows.append({"prompt": prompt, "chosen": worked(numbers, 0), "rejected": worked(numbers, rng.randint(1, 9))})
    return rows


def time_swarm(model, rows, is_lora, folder):
    """Return the seconds from when the workers have their weights to the last step, and each step's loss."""
    events = []
    settings = {
        "model": model,
        "objective": "dpo",
        "data": {"seq_len": 128, "shuffle": False},
        "epochs": 1,
        "batch_size": BATCH,
        "microbatch_size": MICROBATCH,
        "optimizer": {"lr": LR, "schedule": "constant"},
        "lora": {"r": RANK, "alpha": RANK} if is_lora else None,
        "precision": "fp32",
        "workers": 2,
        "threads": 1,
        "backup": "off",  # benchmarks/backups.py measures what backups add.
        "rebalance": False,
        "output": f"{folder}/out",
    }
    swarm.train(settings, data=rows, callbacks=[events.append], quiet=True)
    steps = [event for event in events if event["event"] == "step"]
    loaded = [event for event in events if event["event"] == "worker" and event["state"] == "active"]
    return steps[-1]["time"] - loaded[1]["time"], [step["loss"] for step in steps]


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.began = time.time()

    def on_step_end(self, *_, **__):
        self.seconds = time.time() - self.began


def time_trl(model, rows, is_lora, folder):
    torch.set_num_threads(2)
    config = trl.DPOConfig(
        output_dir=f"{folder}/trl",
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=MICROBATCH,
        gradient_accumulation_steps=BATCH // MICROBATCH,
        num_train_epochs=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        bf16=False,
        use_cpu=True,
        activation_checkpointing=False,
        disable_tqdm=True,
    )
    stopwatch = Stopwatch()
    adapter = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear") if is_lora else None
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=data, peft_config=adapter, callbacks=[stopwatch])
    trainer.remove_callback(transformers.PrinterCallback)
    assert not trainer.model.is_activation_checkpointing
    trainer.train()
    return stopwatch.seconds, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def compare(model, is_lora, rounds, steps):
    rows = pairs(steps * BATCH)
    ours = []
    theirs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            own_seconds, own_losses = time_swarm(model, rows, is_lora, folder)
            their_seconds, their_losses = time_trl(model, rows, is_lora, folder)
        gc.collect()
        print(f"  {len(rows)} pairs: swarm {own_seconds:.1f} s, TRL {their_seconds:.1f} s", flush=True)
        ours.append(len(rows) / own_seconds)
        theirs.append(len(rows) / their_seconds)
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    speeds = f"{statistics.median(ours):.2f} pairs a second against {statistics.median(theirs):.2f}"
    title = f"DPO {'with a LoRA' if is_lora else 'of all weights'}, against TRL"
    report(title, f"{statistics.median(ratios):.2f}x", f"target 1.0x; {spread(ratios)}; {speeds}")
    if not is_lora:  # The two draw different factors.
        difference = max(abs(own - other) for own, other in zip(own_losses, their_losses, strict=True))
        report("  the largest difference of a step's loss", f"{difference:.1e}", f"it falls to {own_losses[-1]:.3f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=["full", "lora"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--model", default=SMOL)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    for kind in arguments.kinds:
        compare(arguments.model, kind == "lora", arguments.rounds, arguments.steps)


if __name__ == "__main__":
    main()
