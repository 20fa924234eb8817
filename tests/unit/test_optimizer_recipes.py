"""Schedules against transformers', and Muon and `no_decay` on given gradients against torch.optim."""

import random

import pytest
import torch
from transformers import AutoConfig, TrainingArguments, get_scheduler

from swarm.model.meta_model import MetaModel
from swarm.model.training.lora import trained_parts
from swarm.settings import Optimizer, parse_settings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.flat_state import WEIGHTS, StatePlacement
from tests.support.reference_trainer import OPTIMIZERS
from tests.support.tiny_models import COMMON, FAMILIES, HYBRIDS


def rates_of(name, lr, steps, warmup, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    scheduler = get_scheduler(name, optimizer, warmup, steps, options)
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("seed", range(8))
def test_schedules_are_those_of_transformers(seed):
    rng = random.Random(seed)
    steps = rng.randint(10, 90)
    ratio = rng.choice([0.0, 0.03, 0.1, 0.25])
    warmup = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), steps)
    decay = rng.randint(1, steps - warmup)
    shape = rng.choice(["cosine", "linear", "1-sqrt"])
    cases = [
        ({"schedule": "cosine"}, "cosine_with_min_lr", {"min_lr": 0.001}),
        ({"schedule": "linear"}, "polynomial", {"lr_end": 0.001}),
        (
            {"schedule": "wsd", "decay_steps": decay, "decay_type": shape},
            "warmup_stable_decay",
            {"num_decay_steps": decay, "decay_type": shape, "min_lr_ratio": 0.1},
        ),
    ]
    for keys, name, options in cases:
        optimizer = Optimizer(lr=0.01, min_lr=0.001, warmup_ratio=ratio, **keys)
        actual = [optimizer.lr_at(step, steps) for step in range(1, steps + 1)]
        assert actual == pytest.approx(rates_of(name, 0.01, steps, warmup, **options), rel=1e-9), name


def test_wsd_decays_over_a_share_of_the_run_and_never_into_the_warmup():
    assert [Optimizer(schedule="wsd", **keys).decay_length(30) for keys in ({}, {"decay_ratio": 0.5})] == [3, 15]
    assert Optimizer(schedule="wsd", warmup_steps=20, decay_steps=25).decay_length(30) == 10


def group_of(family, optimizer, offload, folder, **changes):
    settings = {"model": "m", "data": {"path": "d"}, "steps": 1, "output": "o", "optimizer": optimizer}
    settings = parse_settings(settings | changes)
    meta_model = MetaModel(AutoConfig.for_model(family, **COMMON | (FAMILIES | HYBRIDS)[family]))
    parts = list(trained_parts(meta_model, settings.lora).values())
    placement = StatePlacement(torch.device("cpu"), offload, folder, 0, lambda _: torch.float32)
    group = FlatParams(parts, settings, placement)
    torch.manual_seed(0)
    weights = {name: torch.randn(parameter.shape) for name, parameter in group.parameters.items()}
    for name, values in weights.items():
        group.put(name, WEIGHTS, values)
    return settings, meta_model, group, weights


def give_gradients(group, weights):
    for name, values in weights.items():
        values.grad = torch.randn(values.shape)
        group.parameters[name].grad.copy_(2 * values.grad)


def update_number(number, lr):
    return pb.Update(progress={"updates": number}, lr=lr, gradient_scale=0.5)


@pytest.mark.parametrize(
    ("family", "offload", "options", "changes"),
    [
        ("qwen2", "", {}, {}),
        ("gpt2", "host", {"adjust_lr": "match_rms_adamw", "momentum": 0.8}, {}),
        ("granitemoehybrid", "disk", {"adamw_lr": 0.003}, {}),
        ("qwen3_moe", "", {}, {}),
        ("llama", "", {}, {"lora": {"modules_to_save": "lm_head"}}),
    ],
)
def test_muon_is_torchs_on_hidden_matrices_and_adamw_elsewhere(tmp_path, family, offload, options, changes):
    optimizer = {"name": "muon", "lr": 0.02, "weight_decay": 0.1} | options
    settings, meta_model, group, weights = group_of(family, optimizer, offload, tmp_path, **changes)
    hidden = [name for name, values in weights.items() if name.startswith(meta_model.blocks_name) and values.ndim > 1]
    hidden = [name for name in hidden if "conv1d" not in name]
    matrices = {
        (name, n): m for name in hidden for n, m in enumerate(weights[name].view(-1, *weights[name].shape[-2:]))
    }
    muon = torch.optim.Muon(
        matrices.values(), 0.02, 0.1, options.get("momentum", 0.95), adjust_lr_fn=options.get("adjust_lr")
    )
    others = [values for name, values in weights.items() if name not in hidden]
    adamw = torch.optim.AdamW(others, options.get("adamw_lr", 0.02), weight_decay=0.1)
    assert others and (len(matrices) > len(hidden)) == ("moe" in family)
    for number in (1, 2, 3):
        give_gradients(group, weights)
        for (name, index), matrix in matrices.items():
            matrix.grad = weights[name].grad.view(-1, *matrix.shape)[index]
        group.update(group.whole, update_number(number, 0.02), settings)
        muon.step()
        adamw.step()
    for name, values in weights.items():
        torch.testing.assert_close(group.parameters[name].data, values, rtol=0, atol=0 if name in hidden else 2e-6)
    if not offload:
        assert group.rows[2].nbytes < group.rows[1].nbytes * (0.8 if changes else 0.4)


@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "adafactor"])
def test_no_decay_spares_norms_and_biases_in_any_slice(tmp_path, name):
    optimizer = {"name": name, "weight_decay": 0.5, "no_decay": ["norm", "Bias"]}
    settings, meta_model, group, weights = group_of("gpt2", optimizer, "", tmp_path)
    norms = {key for key in weights if isinstance(meta_model.module_of(key), torch.nn.LayerNorm)}
    spared = norms | {key for key in weights if key.endswith(".bias")}
    groups = [
        {"params": [weights[key] for key in weights if key not in spared], "weight_decay": 0.5},
        {"params": [weights[key] for key in spared], "weight_decay": 0.0},
    ]
    give_gradients(group, weights)
    OPTIMIZERS[name](groups, lr=0.1).step()
    cut = 256 * 37
    for where in [slice(0, cut), slice(cut, group.size)] if settings.optimizer.is_elementwise else [group.whole]:
        prepared = group.prepare_update(where, update_number(1, 0.1), settings) if name != "adafactor" else None
        group.update(where, update_number(1, 0.1), settings)
        assert prepared is None or torch.equal(prepared, group.rows[WEIGHTS].read(where))
    for key, values in weights.items():
        torch.testing.assert_close(group.parameters[key].data, values)
