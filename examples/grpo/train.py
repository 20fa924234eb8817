"""GRPO: teach a small chat model to get sums right in a few tokens. It takes some minutes on two CPU cores.

python examples/grpo/train.py
"""

import random
import re

import swarm


def problems():
    """Return 300 prompts to train on, and 100 others to hold out."""
    rows = [
        {
            "prompt": [
                {"role": "system", "content": "Answer briefly."},
                {"role": "user", "content": f"What is {a} + {b}?"},
            ],
            "answer": a + b,
        }
        for a in range(20)
        for b in range(20)
    ]
    random.Random(0).shuffle(rows)
    return rows[100:], rows[:100]


def correct(completions, answer, **kwargs):
    """Give 1 to a reply whose last number is the sum. `answer` is the rows' column of that name."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(expected)]) for found, expected in zip(numbers, answer, strict=True)]


RUN = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "objective": {"name": "grpo", "num_generations": 8, "max_completion_length": 16},
    "data": {"seq_len": 64},
    "eval": {"every": 10, "prompts": ["What is 8 + 13?"], "max_completion_length": 16},
    "steps": 20,
    "batch_size": 32,
    "optimizer": {"lr": 2e-5, "schedule": "constant"},
    "output": "runs/grpo",
}

if __name__ == "__main__":
    training, held_out = problems()
    result = swarm.train(RUN, data=training, eval_data=held_out, rewards=correct)
    print("held-out reward:", [event["scalars"]["reward"] for event in result.evaluations])
