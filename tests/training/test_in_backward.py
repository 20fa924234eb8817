"""Updates inside the backward pass in real workers, against a plain transformers loop."""

import pytest

from swarm.errors import InputError
from swarm.scheduling.training.step import commit
from swarm.settings import parse_settings
from tests.support.reference_trainer import assert_exact, make_settings, outcome_of, train_alone
from tests.support.training_swarm import Fault, train

CLIPPED = {"clip_norm": 1.0, "schedule": "constant", "warmup_steps": 2, "weight_decay": 0.1}
LOMO = CLIPPED | {"name": "sgd", "lr": 0.1, "in_backward": True}
ADALOMO = CLIPPED | {"name": "adafactor", "lr": 0.01, "in_backward": True, "no_decay": ["norm"]}
TIED = {"tie_word_embeddings": True}


def settings_with(folder, optimizer, family="llama", model_changes=None, **changes):
    return make_settings(folder, family, model_changes, optimizer=optimizer, microbatch_size=11, **changes)


def without(settings):
    optimizer = settings["optimizer"] | {"in_backward": False}
    return settings | {"optimizer": optimizer}


@pytest.mark.slow
def test_exact_on_three_stages_through_a_lost_message_an_error_a_kill_and_a_resume(tmp_path):
    """The kill strikes once a worker has changed its weights, and the others may have too."""
    settings = settings_with(tmp_path, ADALOMO, model_changes=TIED, stages=3, backup=1, checkpoint={"every": 4})
    faults = [Fault("send:Backward", "drop", 2), Fault("last_stage", "bug", 4), Fault("apply", "kill", 6)]
    first = train(settings | {"steps": 8}, 4, faults)
    assert first.of("restore")[-1]["step"] >= 4
    assert first.of("plan")[0]["replicas"] == [1, 1, 1]
    second = train(settings | {"steps": 9, "stages": 2, "recompute": True, "offload": {"optimizer": "disk"}}, 1)
    third = train(without(settings), 2)
    expected = train_alone(settings)
    assert min(expected.norms) > 1, "nothing was clipped"
    assert_exact(settings, first, second, third, expected=expected)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), [("gpt2", {"stages": 1}), ("qwen3_moe", {"packing": True})])
def test_exact_with_biases_tied_ends_and_experts(tmp_path, family, changes):
    settings = settings_with(tmp_path, LOMO, family, steps=4, **changes)
    assert_exact(settings, train(settings, 2))


@pytest.mark.slow
def test_dropout_and_fp16_overflows_give_what_an_update_after_the_pass_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "FIRST_LOSS_SCALE", 2.0**22)
    model = {"pad_token_id": None, "attention_dropout": 0.2}
    settings, usual = (settings_with(tmp_path / name, LOMO, "llama", model, precision="fp16", steps=3) for name in "ab")
    events = train(settings, 2)
    assert events.said("step 1 is redone")
    assert_exact(settings, events, expected=outcome_of(usual, train(without(usual), 2)))


@pytest.mark.gpu
def test_on_a_gpu_with_offloaded_masters(tmp_path):
    changes = {"precision": "bf16", "offload": {"optimizer": "host"}, "steps": 3}
    settings = settings_with(tmp_path, LOMO, "llama", TIED | {"pad_token_id": None}, **changes)
    events = train(settings, [{"kind": "cuda"}] * 2)
    assert_exact(settings, events, expected=train_alone(settings, device="cuda"), tolerance=0.03, weight_tolerance=0.06)


BASE = {"model": "m", "data": {"path": "d"}, "steps": 1, "output": "o", "batch_size": 8, "optimizer": LOMO}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"microbatch_size": 4}, "leave microbatch_size out, or lower batch_size to 4"),
        ({"packing": {"tokens": 64}}, "packing.tokens"),
        ({"data": {"mix": [{"path": "a"}, {"path": "b"}]}}, "data.mix"),
        ({"optimizer": {"in_backward": True, "shard": True}}, "optimizer.shard"),
        ({"local_steps": {"every": 4}}, "local_steps"),
        ({"compression": {"gradients": "int8"}}, "compression.gradients"),
        ({"growth": {"seq_len": {"start": 4, "steps": 4}}}, "growth.seq_len"),
        ({"lora": True}, "lora"),
        ({"precision": "fp8"}, "fp8"),
        ({"parallel": {"fsdp": 2}}, "parallel"),
        ({"parallel": "auto"}, "parallel"),
        ({"workers": 0}, "results cannot be checked"),
    ],
)
def test_what_needs_a_whole_gradient_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=rf"optimizer\.in_backward.*{named}"):
        parse_settings(BASE | changes)


def test_a_step_is_one_microbatch():
    assert parse_settings(dict(BASE)).microbatch_sizes == [8]
