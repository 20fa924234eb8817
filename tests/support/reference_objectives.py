"""Each objective in one process, from whole logits and a second copy of the model, as its paper writes it."""

import copy
import json
import random
from pathlib import Path

import torch
from torch.nn import functional

from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.reference_trainer import Outcome, load, make_settings, read_rows

TOKENIZER = byte_tokenizer(None)
OPTIMIZER = {"name": "sgd", "lr": 0.05, "momentum": 0.5, "clip_norm": 1.0, "schedule": "constant"}


def preference_rows(count, seed=0):
    rng = random.Random(seed)

    def text(letters):
        return "".join(rng.choices(letters, k=rng.randint(2, 9)))

    return [{"prompt": text("abcdef"), "chosen": text("ghijk"), "rejected": text("jkxyz")} for _ in range(count)]


def labelled_rows(count, seed=0):
    """Most are good, so that training makes mismatched answers likelier too, and the KL term is not 0."""
    rows = enumerate(preference_rows(count, seed))
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if n % 4 else "rejected"], "label": bool(n % 4)}
        for n, row in rows
    ]


def objective_settings(folder, objective, rows, held_out=None, family="llama", **changes):
    settings = make_settings(folder, family, {"vocab_size": VOCABULARY}, objective=objective, optimizer=OPTIMIZER)
    TOKENIZER.save_pretrained(settings["model"])
    save_rows(settings["data"]["path"], rows)
    settings["data"]["seq_len"] = 24
    if held_out:
        settings["eval"] = {"path": save_rows(folder / "held-out.jsonl", held_out), "every": 1000}
    return settings | {"batch_size": 7} | changes


def save_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def answer_logits(model, prompt, answer):
    """Return the logits that predict an answer and its end, and those tokens."""
    prompt_ids = TOKENIZER.encode(prompt)
    ids = torch.tensor([*prompt_ids, *TOKENIZER.encode(answer), TOKENIZER.eos_token_id])
    return model(input_ids=ids[None]).logits[0, len(prompt_ids) - 1 : -1], ids[len(prompt_ids) :]


def _log_ratio(model, reference, prompt, answer):
    own, base = (
        -functional.cross_entropy(*answer_logits(each, prompt, answer), reduction="sum") for each in (model, reference)
    )
    return own - base


def dpo(model, reference, rows, beta=0.1, loss_type="sigmoid"):
    losses = []
    margins = []
    for row in rows:
        chosen, rejected = (_log_ratio(model, reference, row["prompt"], row[key]) for key in ("chosen", "rejected"))
        margins.append(beta * (chosen - rejected).item())
        if loss_type == "ipo":
            difference = chosen / (len(row["chosen"]) + 1) - rejected / (len(row["rejected"]) + 1)
            losses.append((difference - 1 / (2 * beta)) ** 2)
        else:
            losses.append(-torch.log(torch.sigmoid(beta * (chosen - rejected))))
    return torch.stack(losses).mean(), {"rewards/margins": sum(margins) / len(margins)}


def kto(model, reference, rows, beta=0.1, desirable_weight=1.0, undesirable_weight=1.0):
    with torch.no_grad():
        others = [_log_ratio(model, reference, row["prompt"], rows[n - 1]["completion"]) for n, row in enumerate(rows)]
    kl = torch.stack(others).mean().clamp(min=0)
    losses = []
    for row in rows:
        ratio = _log_ratio(model, reference, row["prompt"], row["completion"])
        if row["label"]:
            losses.append(desirable_weight * (1 - torch.sigmoid(beta * (ratio - kl))))
        else:
            losses.append(undesirable_weight * (1 - torch.sigmoid(beta * (kl - ratio))))
    return torch.stack(losses).mean(), {"kl": kl.item()}


def distill(model, _reference, rows, temperature=1.0, cross_entropy_weight=0.0):
    divergences = []
    cross_entropies = []
    for row in rows:
        logits, targets = answer_logits(model, row["prompt"], row["completion"])
        cross_entropies.append(functional.cross_entropy(logits, targets, reduction="none"))
        for own, ids, log_probs in zip(logits, row["teacher_ids"], row["teacher_log_probs"], strict=True):
            teacher = torch.zeros(len(own))
            teacher[ids] = (torch.tensor(log_probs) / temperature).softmax(0)
            divergences.append(functional.kl_div((own / temperature).log_softmax(0), teacher, reduction="sum"))
    kl = torch.stack(divergences).mean()
    loss = (1 - cross_entropy_weight) * temperature**2 * kl + cross_entropy_weight * torch.cat(cross_entropies).mean()
    return loss, {"kl": kl.item()}


def weighted(model, _reference, rows, loss, options):
    """This is `tests.support.user_losses.Weighted`."""
    losses = []
    entropies = []
    odd = 0
    for row in rows:
        logits, targets = answer_logits(model, row["prompt"], row["completion"])
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
        z_loss = 0.01 * logits.logsumexp(-1).square().mean()
        bonus = options["bonus"] * entropies[-1].mean()
        losses.append(row["weight"] * (functional.cross_entropy(logits, targets) + z_loss - bonus))
        odd += (targets % 2).sum().item()
    entropy = torch.cat(entropies)
    return torch.stack(losses).mean(), {"entropy": entropy.mean().item(), "parity": [len(entropy) - odd, odd]}


def train_objective_alone(settings, model=None):
    """Return the outcome, each step's scalars, and the held-out loss at the end."""
    options = dict(settings["objective"])
    loss_of = {"dpo": dpo, "kto": kto, "distill": distill, None: weighted}[options.pop("name", None)]
    model = (model or load(settings["model"])).eval()
    reference = copy.deepcopy(model).requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, settings["optimizer"]["lr"], settings["optimizer"]["momentum"])
    rows = read_rows(settings["data"]["path"])
    size = settings["batch_size"]
    results = []
    for step in range(settings["steps"]):
        batch = [rows[n % len(rows)] for n in range(step * size, (step + 1) * size)]
        loss, scalars = loss_of(model, reference, batch, **options)
        loss.backward()
        results.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item(), scalars))
        optimizer.step()
        optimizer.zero_grad()
    held_out = None
    if "eval" in settings:
        held_out = loss_of(model, reference, read_rows(settings["eval"]["path"]), **options)[0].item()
    losses, norms, scalars = map(list, zip(*results, strict=True))
    model = model.merge_and_unload() if hasattr(model, "peft_config") else model
    return Outcome(losses, norms, model.state_dict()), scalars, held_out
