"""Pretrain a tiny model on Python's language reference, with Muon, a growing length and batch, and early stopping.

It runs on a CPU. Ctrl-C checkpoints, and running it again resumes. An argument is the number of steps.
"""

import sys
from pydoc_data.topics import topics

import swarm

RUN = {
    # Only this model's tokenizer and config are used, and the config is made tiny.
    "model": "HuggingFaceTB/SmolLM2-135M",
    "init": "random",
    "config": {
        "hidden_size": 48,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
    },
    "data": {"seq_len": 128},
    "steps": 100,
    "batch_size": 4,
    "growth": {"seq_len": {"start": 32, "steps": 40}, "batch_size": {"start": 2, "steps": 20}},
    "optimizer": {
        "name": "muon",
        "lr": 1e-2,
        "adjust_lr": "match_rms_adamw",
        "weight_decay": 0.1,
        "no_decay": ["norm", "bias"],
        "schedule": "wsd",
        "warmup_ratio": 0.05,
        "min_lr": 1e-4,
    },
    "eval": {"every": 20, "max_sequences": 8},
    "early_stopping": {"patience": 2},
    "output": "runs/recipes",
}


def report(event):
    if event["event"] == "eval":
        print(f"step {event['step']}: held-out loss {event['loss']:.3f}")


if __name__ == "__main__":
    rows = [{"text": text} for text in sorted(set(topics.values()))]
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else RUN["steps"]
    result = swarm.train(RUN, data=rows[4:], eval_data=rows[:4], steps=steps, callbacks=[report], quiet=True)
    print(f"step {result.best_step} was the best, and is in {result.export('runs/recipes-model', best=True)}")
