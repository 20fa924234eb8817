"""Training that consults a model which another swarm serves, against a plain loop with that model beside it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from swarm.errors import InputError
from tests.support.reference_grpo import assert_replayed, grpo_settings, replay, save_chat_model
from tests.support.reference_objectives import (
    TOKENIZER,
    answer_logits,
    objective_settings,
    preference_rows,
    save_rows,
    train_objective_alone,
)
from tests.support.reference_trainer import assert_exact, load
from tests.support.serving_swarm import Serving
from tests.support.training_swarm import Fault, Swarm, train

pytestmark = pytest.mark.slow
TOP_K = 5


def answers(count, seed):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in preference_rows(count, seed)]


@torch.no_grad()
def with_teacher(teacher, rows):
    """The student lacks the teacher's last tokens."""
    scored = []
    for row in rows:
        log_probs, ids = answer_logits(teacher, row["prompt"], row["completion"])[0].log_softmax(1).topk(TOP_K)
        known = ids < len(TOKENIZER)
        columns = {"teacher_ids": ids, "teacher_log_probs": log_probs}
        scored.append(
            row
            | {
                name: [each[keep].tolist() for each, keep in zip(own, known, strict=True)]
                for name, own in columns.items()
            }
        )
    return scored


def test_a_served_teacher_is_the_plain_loop_through_kills_on_both_sides_and_a_resume(tmp_path):
    teacher = save_chat_model(tmp_path / "teacher", "qwen2", vocab_size=264)
    rows, held_out = answers(20, 0), answers(4, 1)
    objective = {"name": "distill", "temperature": 2.0, "cross_entropy_weight": 0.2}
    settings = objective_settings(tmp_path, objective, rows, held_out, steps=7)
    stored = with_teacher(load(teacher), rows)
    assert any(len(ids) < TOP_K for row in stored for ids in row["teacher_ids"])
    plain = {
        "data": {"path": save_rows(tmp_path / "stored.jsonl", stored)},
        "eval": {"path": save_rows(tmp_path / "stored-held-out.jsonl", with_teacher(load(teacher), held_out))},
    }
    expected, _, held_out_loss = train_objective_alone(settings | plain)

    with Serving(teacher, tmp_path / "teacher", (2, 2, 2, 2), [Fault("prefill", "kill", 12)]) as serving:
        settings["objective"] = objective | {"teacher": serving.invite, "top_k": TOP_K}
        with Swarm(settings, 4, [Fault("backward", "kill", 5)], hold_at=5) as swarm:
            swarm.events.wait("step", step=4)
            swarm.coordinator.stop()
            first = swarm.finish()
        (tmp_path / "connect.invite").write_text(f"\ufeff{serving.invite}\r\n")
        settings["objective"]["teacher"] = str(tmp_path / "connect.invite")
        second = train(settings, 2)

        other = shutil.copytree(settings["model"], tmp_path / "other")
        stored_tokenizer = json.loads((other / "tokenizer.json").read_text())
        vocabulary = stored_tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        (other / "tokenizer.json").write_text(json.dumps(stored_tokenizer))
        with pytest.raises(InputError, match=r"objective.teacher: .* another tokenizer: the run's token 64 is 'b'"):
            train(settings | {"model": str(other), "output": str(tmp_path / "other-out")})
    assert_exact(settings, first, second, expected=expected)
    assert second.of("eval")[-1]["loss"] == pytest.approx(held_out_loss, rel=1e-4)
    written = [path.read_bytes() for path in Path(settings["output"]).rglob("*.json*")]
    assert written and not any(serving.invite.encode() in content for content in written)


def test_grpo_of_all_weights_takes_its_kl_term_from_a_served_reference(tmp_path):
    settings = grpo_settings(tmp_path, steps=3, stages=1, objective={"loss_type": "dr_grpo", "scale_rewards": "none"})
    with Serving(settings["model"], tmp_path, (4,)) as serving:
        settings["objective"] |= {"beta": 0.5, "reference": serving.invite}
        events = train(settings)
        other = {"model": save_chat_model(tmp_path / "other", initializer_range=0.2), "output": str(tmp_path / "next")}
        assert train(settings | other | {"steps": 1}).said("is not the starting model")
    assert not events.said("is not the starting model")
    assert_replayed(settings, replay(settings), events)
    assert events.steps()[-1]["scalars"]["kl"] > 1e-4
