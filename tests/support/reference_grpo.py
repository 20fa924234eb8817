"""GRPO in one process with plain transformers, on the rollouts that a run has stored."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch

from swarm.client.generation.completion import Completion, SamplingRows
from swarm.client.generation.requests import GenerationRequest, SamplingParams
from swarm.model.ops.sampling import sample
from swarm.model.weights import derive_seed
from tests.support import byte_tokenizer
from tests.support.reference_trainer import OPTIMIZERS, Outcome, load, outcome_of, weight_error
from tests.support.tiny_models import save_tiny_model

STOPS = [*range(100, 130), 256, 258]


def save_chat_model(folder, family="llama", **changes):
    """It has many stop tokens, so that completions differ in length."""
    sizes = {"vocab_size": byte_tokenizer.VOCABULARY, "max_position_embeddings": 128}
    save_tiny_model(folder, family, **sizes | changes)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    byte_tokenizer.byte_tokenizer().save_pretrained(folder)
    return str(folder)


def write_prompts(path, count=12, seed=0):
    """Chats and plain text, which share more than a page of the KV cache, so that the prefix cache has hits."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        text = f"Say something with the letter {rng.choice('aeiou')}" + "!" * rng.randrange(6)
        rows.append({"prompt": text if number % 2 else [{"role": "user", "content": text}], "Modulus": 2 + number % 3})
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def remainder(completion_ids, Modulus, **_):
    """It has no signal for a third of the prompts."""
    return [0.5 if modulus == 4 else sum(ids) % modulus for ids, modulus in zip(completion_ids, Modulus, strict=True)]


def grpo_settings(folder, family="llama", model_changes=None, objective=None, **changes):
    settings = {
        "model": save_chat_model(folder / "model", family, **model_changes or {}),
        "data": {"path": write_prompts(folder / "prompts.jsonl"), "seq_len": 64, "shuffle": False},
        "objective": {"name": "grpo", "rewards": [remainder], "num_generations": 4, "max_completion_length": 6}
        | (objective or {}),
        "steps": 6,
        "batch_size": 12,
        "microbatch_size": 2,
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.5, "clip_norm": 1.0, "schedule": "constant"},
        "stages": 2,
        "backup": "off",
        "rebalance": False,
        "output": str(folder / "out"),
    }
    return settings | changes


def stored_rollouts(settings, step):
    return json.loads(Path(settings["output"], "rollouts", f"step-{step:08d}.json").read_text())


def logits_of(model, group, completion):
    """Return those that predict the completion's tokens."""
    ids = torch.tensor([group["prompt_ids"] + completion["ids"]])
    return model(input_ids=ids).logits[0, len(group["prompt_ids"]) - 1 : -1]


@torch.no_grad()
def share_drawn_from(model, settings, step):
    """Return the share of a step's tokens that the run's random draws pick from this model's logits."""
    matches = []
    for number, group in enumerate(stored_rollouts(settings, step)["groups"]):
        params = SamplingParams(derive_seed(0, step, number), settings["objective"].get("temperature", 1.0))
        for index, rollout in enumerate(group["completions"]):
            completion = Completion(GenerationRequest(group["prompt_ids"], 1000, params), index, None)
            rows = SamplingRows()
            for token in rollout["ids"]:
                completion.add_row(rows)
                completion.append(token)
            drawn = sample(logits_of(model, group, rollout).contiguous(), rows.batch()).tokens
            matches += (drawn == rollout["ids"]).tolist()
    return sum(matches) / len(matches)


def _loss(model, reference, objective, groups):
    rewards = torch.tensor([[each["reward"] for each in group["completions"]] for group in groups])
    advantages = rewards - rewards.mean(1, keepdim=True)
    if (scale := objective.get("scale_rewards", "group")) != "none":
        advantages /= (rewards.std(1, keepdim=True) if scale == "group" else rewards.std()) + 1e-4
    pairs = [(group, each) for group in groups for each in group["completions"]]

    def log_probs(scorer, group, completion):
        logits = logits_of(scorer, group, completion) / objective.get("temperature", 1.0)
        return logits.log_softmax(1)[torch.arange(len(logits)), completion["ids"]]

    terms = []
    for pair, advantage in zip(pairs, advantages.flatten(), strict=True):
        own = log_probs(model, *pair)
        ratio = (own - own.detach()).exp()
        difference = log_probs(reference, *pair).detach() - own
        terms.append(ratio * (objective.get("beta", 0.0) * (difference.exp() - difference - 1) - advantage))
    match objective.get("loss_type", "dapo"):
        case "grpo":
            return torch.stack([term.mean() for term in terms]).mean()
        case "dr_grpo":
            return torch.cat(terms).sum() / (len(terms) * objective["max_completion_length"])
    return torch.cat(terms).mean()


def replay(settings, model=None, after_step=lambda step, model: None):
    """Train on the stored rollouts, and assert that each step's came from its weights, and not from the last's."""
    reference = load(settings["model"])
    model = (model or load(settings["model"])).eval()
    options = dict(settings["optimizer"])
    assert options.pop("schedule") == "constant"
    clip_norm = options.pop("clip_norm")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = OPTIMIZERS[options.pop("name")](trained, **options)
    outcome = Outcome([], [], {})
    stale = []
    earlier = None
    for step in range(1, settings["steps"] + 1):
        assert share_drawn_from(model, settings, step) == 1, step
        if earlier:
            stale.append(share_drawn_from(earlier, settings, step))
        earlier = copy.deepcopy(model)
        loss = _loss(model, reference, settings["objective"], stored_rollouts(settings, step)["groups"])
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.norms.append(torch.nn.utils.clip_grad_norm_(trained, clip_norm).item())
        optimizer.step()
        optimizer.zero_grad()
        after_step(step, model)
    assert min(stale) < 1, "the weights move too little for stale ones to show"
    outcome.weights = (model.merge_and_unload() if hasattr(model, "peft_config") else model).state_dict()
    return outcome


def assert_replayed(settings, expected, *runs):
    """The advantages of a group cancel, so a loss may be near 0."""
    actual = outcome_of(settings, *runs)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-6)
    assert actual.norms == pytest.approx(expected.norms, rel=1e-4)
    assert weight_error(settings, actual, expected) < 0.005
