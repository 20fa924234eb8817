"""DPO, KTO, distillation and a user's loss, against a plain loop and against TRL."""

import random
import shutil
from pathlib import Path

import peft
import psutil
import pytest

from swarm.storage.export import export
from tests.support.byzantine import Cheat
from tests.support.reference_objectives import (
    TOKENIZER,
    labelled_rows,
    objective_settings,
    preference_rows,
    save_rows,
    train_objective_alone,
)
from tests.support.reference_trainer import assert_exact, load
from tests.support.training_swarm import Fault, Swarm, train

pytestmark = pytest.mark.slow
WEIGHTED = "tests.support.user_losses:Weighted"


def teacher_rows(count, seed=0):
    """The number of the teacher's tokens differs from row to row, and from target to target."""
    rng = random.Random(seed)
    rows = []
    for row in preference_rows(count, seed):
        widths = [rng.randint(1, len(row["prompt"])) for _ in range(len(row["chosen"]) + 1)]
        teacher = {
            "teacher_ids": [rng.sample(range(80), width) for width in widths],
            "teacher_log_probs": [[-rng.uniform(2, 6) for _ in range(width)] for width in widths],
        }
        rows.append({"prompt": row["prompt"], "completion": row["chosen"], **teacher})
    return rows


def weighted_rows(count, seed=0):
    rows = enumerate(preference_rows(count, seed))
    return [{"prompt": row["prompt"], "completion": row["chosen"], "weight": n % 3 + 0.5} for n, row in rows]


def assert_scalars(expected, *runs):
    steps = {event["step"]: event["scalars"] for events in runs for event in events.steps()}
    for step, wanted in enumerate(expected, 1):
        for name, value in wanted.items():
            assert steps[step][name] == pytest.approx(value, rel=1e-3, abs=1e-4), (step, name)


@pytest.mark.parametrize(
    ("objective", "make_rows", "changes"),
    [
        ({"name": "dpo", "beta": 0.2}, preference_rows, {"family": "gpt2"}),  # Its dropout must be off.
        ({"name": "kto", "undesirable_weight": 1.5}, labelled_rows, {"packing": True}),
        ({"name": "distill", "temperature": 2, "cross_entropy_weight": 0.25}, teacher_rows, {}),
        ({"loss": WEIGHTED, "options": {"bonus": 0.1}}, weighted_rows, {"packing": True}),
    ],
    ids=["dpo", "kto", "distill", "user"],
)
def test_on_two_by_two_workers_through_a_kill_and_a_resume(tmp_path, objective, make_rows, changes):
    """The resume has more steps, and so rows that the starting model has not scored."""
    settings = objective_settings(tmp_path, objective, make_rows(50), make_rows(9, seed=1), **changes)
    first = train(settings | {"steps": 4}, 4, [Fault("backward", "kill", nth=3)], replace=True)
    second = train(settings, 4, [Fault("last_stage", "kill", nth=2)], replace=True)
    expected, scalars, held_out = train_objective_alone(settings)
    assert_exact(settings, first, second, expected=expected)
    assert_scalars(scalars, first, second)
    evaluation = second.of("eval")[-1]
    assert evaluation["loss"] == pytest.approx(held_out, rel=1e-4) and evaluation["perplexity"] is None
    assert evaluation["scalars"].keys() >= scalars[0].keys()
    assert bool(second.said("load the starting model")) == (objective.get("name") in ("dpo", "kto"))
    if objective.get("name") == "kto":
        assert max(each["kl"] for each in scalars) > 0.1


def test_dpo_on_a_device_group(tmp_path):
    settings = objective_settings(tmp_path, {"name": "dpo"}, preference_rows(20), stages=1, steps=4)
    with Swarm(settings, [{"parallel": {"tensor": 2}}], hold_at=2) as swarm:
        swarm.events.wait("step")
        assert psutil.Process(swarm.events.active()[0]["pid"]).children()
        swarm.release()
        events = swarm.finish()
    expected, scalars, _ = train_objective_alone(settings)
    assert_exact(settings, events, expected=expected)
    assert_scalars(scalars, events)


def test_a_resume_uses_the_stored_reference_and_computes_a_damaged_one_again(tmp_path):
    objective = {"name": "dpo", "loss_type": "ipo"}
    settings = objective_settings(tmp_path, objective, preference_rows(10), stages=1, steps=6, packing=True)
    first = train(settings | {"steps": 2})
    assert first.said("has scored 20 sequences")
    second = train(settings | {"steps": 4})
    assert not second.said("starting model")
    (stored,) = Path(settings["output"], "reference").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1] + b"\1")
    third = train(settings)
    assert third.said("is damaged") and third.said("has scored 20 sequences")
    assert_exact(settings, first, second, third, expected=train_objective_alone(settings)[0])


def test_under_a_lora_the_base_is_the_reference(tmp_path):
    changes = {"lora": {"r": 4, "alpha": 32}, "steps": 5, "checkpoint": {"every": 1, "keep": 20}}
    settings = objective_settings(tmp_path, {"name": "dpo"}, preference_rows(20), **changes)
    with_rate_0 = settings | {
        "steps": 1,
        "optimizer": settings["optimizer"] | {"lr": 0},
        "output": str(tmp_path / "start"),
    }
    train(with_rate_0, 2)
    export(with_rate_0["output"], str(tmp_path / "adapter"), None, "fp32", print)
    events = train(settings, 2)
    model = peft.PeftModel.from_pretrained(load(settings["model"]), tmp_path / "adapter", is_trainable=True)
    expected, scalars, _ = train_objective_alone(settings, model)
    assert_exact(settings, events, expected=expected)
    assert scalars[-1]["rewards/margins"] > 0.01
    assert not Path(settings["output"], "reference").exists()


def test_volunteers_opt_in_to_a_loss_and_must_have_the_same_source(tmp_path):
    objective = {"loss": WEIGHTED, "options": {"bonus": 0}}
    settings = objective_settings(tmp_path, objective, weighted_rows(20), stages=1, steps=3)
    with Swarm(settings, 1, hold_at=2) as swarm:
        swarm.events.wait("step")
        swarm.volunteer(errors=tmp_path / "refusal").join(60)
        assert f"--allow-loss {WEIGHTED}" in (tmp_path / "refusal").read_text()
        swarm.volunteer(errors=tmp_path / "other", allowed_losses=(WEIGHTED,), cheat=EditedLoss(tmp_path)).join(60)
        assert "differs from the coordinator's" in (tmp_path / "other").read_text()
        swarm.events.joined(swarm.volunteer(allowed_losses=(WEIGHTED,)))
        swarm.release()
        assert_exact(settings, swarm.finish(), expected=train_objective_alone(settings)[0])


class EditedLoss:
    """Has a worker find another version of the losses' module."""

    def __init__(self, folder):
        self._folder = folder

    def install(self, _worker, _folder):
        import tests.support

        with open(shutil.copy(Path(tests.support.__file__).with_name("user_losses.py"), self._folder), "a") as file:
            file.write("EDITED = True\n")
        tests.support.__path__.insert(0, str(self._folder))


def test_a_volunteer_that_spoils_the_reference_is_caught(tmp_path):
    changes = {"stages": 1, "steps": 2, "checks": {"rate": 1}}
    settings = objective_settings(tmp_path, {"name": "dpo"}, preference_rows(20), **changes)
    cheat = Cheat("scores", "noise")
    with Swarm(settings, 1, hold_at=1) as swarm:
        swarm.events.wait("worker", state="active")
        process = swarm.volunteer(cheat=cheat)
        swarm.events.joined(process)
        swarm.release()
        events = swarm.finish()
    assert cheat.fired(tmp_path) and events.removed() == [process.pid]
    assert_exact(settings, events, expected=train_objective_alone(settings)[0])


def trl_trainer(settings, rows, folder, **options):
    import datasets
    import trl

    name = settings["objective"]["name"].upper()
    config = getattr(trl, f"{name}Config")(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=settings["batch_size"],
        max_steps=settings["steps"],
        learning_rate=settings["optimizer"]["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        bf16=False,
        use_cpu=True,
        activation_checkpointing=False,
        disable_tqdm=True,
        train_sampling_strategy="sequential",
        **options,
    )
    tokenizer = type(TOKENIZER).from_pretrained(settings["model"], pad_token="<eos>")
    models = load(settings["model"]), load(settings["model"])
    data = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(*models, args=config, train_dataset=data, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("objective", "make_rows"),
    [
        ({"name": "dpo", "beta": 0.3}, preference_rows),
        ({"name": "dpo", "loss_type": "ipo"}, preference_rows),
        ({"name": "kto", "desirable_weight": 0.5}, labelled_rows),
    ],
    ids=["dpo", "ipo", "kto"],
)
def test_ten_steps_match_trl(tmp_path, objective, make_rows):
    rows = make_rows(70)
    optimizer = {"lr": 1e-3, "schedule": "constant"}
    settings = objective_settings(tmp_path, objective, rows, optimizer=optimizer)
    trainer = trl_trainer(settings, rows, tmp_path, **{key: objective[key] for key in objective.keys() - {"name"}})
    if objective["name"] == "kto":  # It shuffles the rows once, and has added the end to each completion.
        shuffled = [{key: row[key] for key in rows[0]} for row in trainer.train_dataset]
        save_rows(settings["data"]["path"], shuffled)
    trainer.train()
    theirs = trainer.state.log_history[:10]
    ours = train(settings, 2).steps()
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in theirs], rel=1e-4)
    for name in ours[-1]["scalars"]:
        assert ours[-1]["scalars"][name] == pytest.approx(theirs[-1][name], rel=1e-3, abs=1e-4), name
    assert abs(ours[-1]["loss"] - ours[0]["loss"]) > 0.01
