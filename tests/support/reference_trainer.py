"""The same training in one process, with nothing but torch, transformers and the optimizers' own classes."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from lion_pytorch import Lion
from transformers import AutoModelForCausalLM, get_scheduler

from swarm.storage.export import export
from tests.support.tiny_models import VOCABULARY, save_tiny_model

# Slow enough that hundreds of steps stay comparable, and that a run is still going when a test steps in.
GENTLE = {"name": "sgd", "lr": 0.002, "momentum": 0.5, "clip_norm": 1.0, "schedule": "constant"}


def write_rows(path, count=40, seed=0):
    """Ragged rows that count upwards, with masked prompts, and one that has no target at all."""
    rng = random.Random(seed)
    lines = []
    for number in range(count):
        start = rng.randrange(VOCABULARY)
        length = rng.randint(4, 16)
        ids = [(start + offset) % VOCABULARY for offset in range(length)]
        masked = length if number == 5 else rng.randint(0, length - 2)
        lines.append(json.dumps({"input_ids": ids, "labels": [-100] * masked + ids[masked:]}) + "\n")
    Path(path).write_text("".join(lines))
    return str(path)


def make_settings(folder, family="llama", model_changes=None, **changes):
    Path(folder).mkdir(exist_ok=True)
    settings = {
        "model": save_tiny_model(folder / "model", family, **model_changes or {}),
        "data": {"path": write_rows(folder / "rows.jsonl"), "seq_len": 16, "shuffle": False},
        "steps": 10,
        "batch_size": 11,
        "microbatch_size": 2,
        "optimizer": {"lr": 1e-3, "weight_decay": 0.1, "clip_norm": 1.0, "schedule": "cosine", "warmup_steps": 2},
        "stages": 2,
        "backup": "off",  # Tests that need these two turn them on.
        "rebalance": False,
        "output": str(folder / "out"),
    }
    return settings | changes


@dataclass
class Outcome:
    losses: list
    norms: list
    weights: dict
    start: dict | None = None  # if not the model's weights


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def pad(rows):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, value)

    ids = padded("input_ids", -1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": padded("labels", -100)}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "lion": Lion, "adafactor": torch.optim.Adafactor}


def batch_at(settings, step):
    rows = read_rows(settings["data"]["path"])
    size = settings["batch_size"]
    return [rows[n % len(rows)] for n in range((step - 1) * size, step * size)]


def parameter_groups(named, no_decay):
    plain = [parameter for name, parameter in named if any(word in name for word in no_decay)]
    decayed = [parameter for name, parameter in named if not any(word in name for word in no_decay)]
    return [{"params": decayed}, {"params": plain, "weight_decay": 0}]


def muon_and_adamw(named, no_decay, momentum=0.95, adjust_lr=None, adamw_lr=None, **options):
    """For models without experts, whose stacks torch's Muon refuses."""
    matrices = {name: parameter for name, parameter in named if parameter.ndim == 2 and ".layers." in name}
    others = [(name, parameter) for name, parameter in named if name not in matrices]
    muon = torch.optim.Muon(
        parameter_groups(matrices.items(), no_decay), momentum=momentum, adjust_lr_fn=adjust_lr, **options
    )
    return [muon, torch.optim.AdamW(parameter_groups(others, no_decay), **options | {"lr": adamw_lr or options["lr"]})]


class Trainee:
    """A model with its optimizer and schedule."""

    def __init__(self, settings, model):
        options = {"weight_decay": 0} | settings["optimizer"]
        self.model = model.train()
        name = options.pop("name", "adamw")
        self._clip = options.pop("clip_norm")
        schedule = options.pop("schedule").replace("constant", "constant_with_warmup")
        warmup = options.pop("warmup_steps", 0)
        _ = options.pop("shard", None), options.pop("in_backward", None)
        no_decay = options.pop("no_decay", ())
        trained = [(key, parameter) for key, parameter in model.named_parameters() if parameter.requires_grad]
        if name == "muon":
            self._optimizers = muon_and_adamw(trained, no_decay, **options)
        else:
            self._optimizers = [OPTIMIZERS[name.removesuffix("8bit")](parameter_groups(trained, no_decay), **options)]
        self._schedulers = [get_scheduler(schedule, each, warmup, settings["steps"]) for each in self._optimizers]

    def step(self, batch, skip=False):
        """Returns the loss and the gradient's norm."""
        loss = self.model(**{key: value.to(self.model.device) for key, value in pad(batch).items()}).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._clip or torch.inf)
        for optimizer, scheduler in zip(self._optimizers, self._schedulers, strict=True):
            if not skip:
                optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return loss.item(), norm.item()


def train_alone(settings, lose_rows_at=None, skip=(), device="cpu", model=None):
    """`model` may be a PEFT model, whose weights are then merged."""
    trainee = Trainee(settings, (model or load(settings["model"])).to(device))
    results = []
    for step in range(1, settings["steps"] + 1):
        batch = batch_at(settings, step)
        results.append(
            trainee.step(batch[settings["microbatch_size"] :] if step == lose_rows_at else batch, step in skip)
        )
    model = trainee.model.merge_and_unload() if hasattr(trainee.model, "peft_config") else trainee.model
    return Outcome(*map(list, zip(*results, strict=True)), model.cpu().state_dict())


def exported(settings, step=None):
    folder = Path(settings["data"]["path"]).parent / "export"
    export(settings["output"], str(folder), step, "fp32", print, merge=bool(settings.get("lora")))
    return load(folder)


def outcome_of(settings, *runs, since=1):
    steps = {event["step"]: event for events in runs for event in events.steps() if event["step"] >= since}
    assert sorted(steps) == list(range(since, settings["steps"] + 1))
    losses, norms = ([steps[step][key] for step in sorted(steps)] for key in ("loss", "grad_norm"))
    return Outcome(losses, norms, {name: value.clone() for name, value in exported(settings).state_dict().items()})


def distance(a, b):
    return sum((a[name].double() - b[name].double()).square().sum() for name in b).sqrt().item()


def weight_error(settings, actual, expected):
    """As a share of the distance trained."""
    start = expected.start or load(settings["model"]).state_dict()
    return distance(actual.weights, expected.weights) / distance(start, expected.weights)


def assert_exact(settings, *runs, expected=None, tolerance=1e-4, weight_tolerance=0.005, since=1):
    actual = outcome_of(settings, *runs, since=since)
    expected = expected or train_alone(settings)
    assert actual.losses == pytest.approx(expected.losses[since - 1 :], rel=tolerance)
    assert actual.norms == pytest.approx(expected.norms[since - 1 :], rel=tolerance)
    assert weight_error(settings, actual, expected) < weight_tolerance
