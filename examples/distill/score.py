"""Add a teacher's likeliest tokens to the rows that `swarm data --json` prints, for the objective distill.

swarm data RUN.yaml --rows N --json | python examples/distill/score.py TEACHER STUDENT OUTPUT.jsonl
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("teacher")
parser.add_argument("student")
parser.add_argument("output", type=Path)
parser.add_argument("--top-k", type=int, default=20)
arguments = parser.parse_args()

vocabulary = AutoTokenizer.from_pretrained(arguments.student).get_vocab()
if not vocabulary.items() <= AutoTokenizer.from_pretrained(arguments.teacher).get_vocab().items():
    sys.exit("the teacher's tokenizer gives some of the student's tokens other ids")
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = "auto" if device == "cuda" else torch.float32
teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=dtype).to(device)

arguments.output.parent.mkdir(parents=True, exist_ok=True)
with arguments.output.open("w") as output, torch.inference_mode():
    for event in map(json.loads, sys.stdin):
        if event["event"] != "row":
            continue
        ids = torch.tensor(event["input_ids"], device=device)
        # The logits at one place predict the label at the next.
        predicts_a_target = torch.tensor(event["labels"][1:], device=device) != -100
        logits = teacher(ids[None]).logits[0, :-1][predicts_a_target]
        # A teacher may have tokens that the student lacks.
        top = logits.float().log_softmax(-1)[:, : len(vocabulary)].topk(arguments.top_k)
        row = {
            "input_ids": event["input_ids"],
            "labels": event["labels"],
            "teacher_ids": top.indices.tolist(),
            "teacher_log_probs": [[round(value, 4) for value in each] for each in top.values.tolist()],
        }
        print(json.dumps(row), file=output)
