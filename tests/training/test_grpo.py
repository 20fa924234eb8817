"""GRPO and sample generations on worker processes, against plain transformers and PEFT."""

import itertools
import math
import random
import statistics
import threading
from contextlib import closing

import peft
import pytest
import torch

from swarm.client.offline.policy import Policy
from swarm.errors import MissingBlocks, SwarmError
from swarm.model.weights import derive_seed
from swarm.settings import Sampling
from tests.support.byte_tokenizer import byte_tokenizer
from tests.support.reference_grpo import (
    STOPS,
    assert_replayed,
    grpo_settings,
    remainder,
    replay,
    stored_rollouts,
    write_prompts,
)
from tests.support.reference_trainer import load
from tests.support.training_swarm import Fault, Swarm, train

pytestmark = pytest.mark.slow
PROMPTS = ["Once upon a time", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]]


def greedy_reply(model, prompt, length):
    tokenizer = byte_tokenizer()
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    reply = model.generate(**ids, max_new_tokens=length, eos_token_id=STOPS, do_sample=False)[0].tolist()
    reply = [token for token in reply[ids["input_ids"].shape[1] :] if token not in STOPS]
    return tokenizer.decode(reply, skip_special_tokens=True)


def assert_refuses_clients(invite):
    with closing(Policy(invite, None, timeout=1)) as outsider:
        assert "remainder" not in outsider._client.spec.settings
        with pytest.raises(MissingBlocks):
            outsider.complete(1, [([5], 0)], 1, Sampling(), (), threading.Event())
        assert not any(known.connection and known.connection.round_trip for known in outsider._client._known.values())


def test_grpo_on_two_by_two_workers_is_the_plain_loop_through_kills_and_a_resume(tmp_path):
    evaluation = {"path": write_prompts(tmp_path / "held.jsonl", 4, seed=1), "every": 4, "prompts": PROMPTS}
    settings = grpo_settings(
        tmp_path, model_changes={"tie_word_embeddings": True}, eval=evaluation | {"max_completion_length": 12}
    )
    # One worker of each stage dies in the middle of a rollout, and after the resume one as it takes up new weights.
    faults = [Fault("send:Round", "kill", 3, stage=0), Fault("receive:Round", "kill", 9, stage=1)]
    with Swarm(settings, 4, faults, hold_at=5) as swarm:
        swarm.events.wait("eval", step=4)
        assert_refuses_clients(swarm.events.wait("listening")["connect"])
        swarm.coordinator.stop()
        first = swarm.finish()
    assert len(first.of("worker", state="lost")) == 2 and not first.of("restore")
    second = train(settings | {"stages": 1}, 2, [Fault("current_weights", "kill", 2)])

    greedy = {}

    def generate(step, model):
        greedy[step] = [greedy_reply(model, prompt, 12) for prompt in PROMPTS] if step in (4, 6) else None

    assert_replayed(settings, replay(settings, after_step=generate), first, second)
    samples = {event["step"]: event["samples"] for event in first.of("samples") + second.of("samples")}
    assert {step: [each["completion"] for each in own] for step, own in samples.items()} == {4: greedy[4], 6: greedy[6]}
    assert [each["prompt"] for each in samples[4]] == PROMPTS and greedy[4] != greedy[6]

    groups = stored_rollouts(settings, 1)["groups"]
    rollouts = [each for group in groups for each in group["completions"]]
    assert [each["reward"] for each in rollouts] == remainder(
        [each["ids"] for each in rollouts], [2] * 4 + [3] * 4 + [4] * 4
    )
    step = first.of("step")[0]
    signals = [len({each["reward"] for each in group["completions"]}) > 1 for group in groups]
    assert step["scalars"] == pytest.approx(
        {
            "reward": statistics.mean(each["reward"] for each in rollouts),
            "rewards/remainder": statistics.mean(each["reward"] for each in rollouts),
            "reward_std": statistics.stdev(each["reward"] for each in rollouts),
            "completion_length": statistics.mean(len(each["ids"]) for each in rollouts),
            "completion_length/max": 6,
            "no_signal": 1 - statistics.mean(signals),
            "truncated": statistics.mean(each["ids"][-1] not in STOPS for each in rollouts),
            "unrated": 0,
        }
    )
    with_signal = itertools.compress(groups, signals)
    assert step["tokens"] == sum(len(each["ids"]) for group in with_signal for each in group["completions"])
    (held_out,) = second.of("eval")
    assert held_out["step"] == 6 and held_out["loss"] == -held_out["scalars"]["reward"] < 0


@pytest.mark.gpu
def test_grpo_on_a_gpu_is_the_plain_loop(tmp_path):
    settings = grpo_settings(tmp_path, steps=2, precision="fp32", compile=False)
    events = train(settings, [{"kind": "cuda", "memory": 64 << 20}] * 2)
    assert_replayed(settings, replay(settings), events)


def with_first_factors(settings):
    lora = settings["lora"]
    config = peft.LoraConfig(r=lora["r"], lora_alpha=lora["alpha"], target_modules=lora["target_modules"])
    config.fan_in_fan_out = True
    model = peft.get_peft_model(load(settings["model"]), config)
    for name, factor in model.named_parameters():
        if "lora_A" in name:
            seed = derive_seed(0, name.removeprefix("base_model.model.").replace(".default", ""))
            bound = 1 / math.sqrt(factor.shape[1])
            factor.data.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
    return model


def test_a_rollback_and_a_failed_reward_lose_no_rollouts_of_a_lora_with_a_kl_term(tmp_path):
    calls = []

    def dice(completions, trainer_state, log_metric):
        """It never gives the same rewards twice, and fails the first time that it is asked in step 5."""
        calls.append(trainer_state.global_step + 1)
        log_metric("calls", len(calls))
        if calls == [1, 2, 3, 4, 5]:
            return [math.nan] * len(completions)
        return [random.Random(f"{len(calls)} {number}").random() for number in range(len(completions))]

    objective = {"rewards": [dice, remainder], "reward_weights": [2, 0.5], "beta": 0.3, "temperature": 0.7}
    settings = grpo_settings(
        tmp_path,
        "gpt2",
        objective=objective | {"loss_type": "grpo", "scale_rewards": "batch"},
        lora={"r": 4, "alpha": 16, "dropout": 0.5, "target_modules": ["c_attn", "c_fc"]},
        checkpoint={"every": 100},
        packing=True,
    )
    with Swarm(settings, 2, [Fault("current_weights", "kill", 3, stage=1)], replace=True) as swarm:
        with pytest.raises(SwarmError, match=r"in step 5, the reward function dice returned nan .*prompts.jsonl, line"):
            swarm.finish()
        first = swarm.events
    assert [event["step"] for event in first.of("restore")] == [0]
    assert [event["step"] for event in first.of("step")] == [1, 2, 1, 2, 3, 4]
    assert first.of("checkpoint")[-1]["step"] == 4
    second = train(settings, 2)
    assert calls == [1, 2, 3, 4, 5, 5, 6]
    assert_replayed(settings, replay(settings, with_first_factors(settings)), first, second)
    rollout = stored_rollouts(settings, 6)["groups"][0]["completions"][0]
    assert rollout["reward"] == 2 * rollout["rewards"]["dice"] + 0.5 * rollout["rewards"]["remainder"]
    scalars = [event["scalars"] for event in first.steps()]
    assert scalars[0]["kl"] == 0 < scalars[3]["kl"] and scalars[3]["calls"] == 4
