"""GRPO's prompts, settings, advantages and stored rollouts, and how samples are shown."""

import json
import random
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from swarm.cli.job_bundle import RUN_FILE, pack
from swarm.coordinator.training.generation.advantages import advantages_of, training_examples
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.generation.rollouts import RolloutMaker
from swarm.coordinator.training.preflight import RunInputs, resolve_run
from swarm.data.completions import Completion
from swarm.data.example import Example
from swarm.errors import InputError
from swarm.settings import Grpo, parse_settings
from swarm.storage.output import Output, Superseded
from swarm.storage.rollouts import Group, Rollout, Rollouts
from swarm.terminal.display import TerminalSummary
from swarm.wire.capabilities import own_capabilities, settings_for
from tests.support.byte_tokenizer import byte_tokenizer
from tests.support.reference_grpo import grpo_settings
from tests.support.reference_objectives import save_rows

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return grpo_settings(tmp_path_factory.mktemp("grpo"))


def read_prompts(settings, path, count=1, **data):
    values = settings | {"data": {"path": str(path), "seq_len": 64, "shuffle": False} | data}
    with closing(RunInputs(parse_settings(values), print).open_data().corpus) as corpus:
        return corpus.sources[0].corpus.stream().take(count)


def test_prompts_are_rendered_as_transformers_does_and_keep_their_other_columns(settings, tmp_path):
    rows = [
        {"prompt": HI, "system": "Be brief.", "Answer": [1, {"a": None}]},
        {"prompt": "x" * 59},
        {"messages": HI},
        {"Prompt": "2+2=", "completion": "4"},
    ]
    batch = read_prompts(settings, save_rows(tmp_path / "rows.jsonl", rows), 3)
    tokenizer = byte_tokenizer()
    chats = [[{"role": "system", "content": "Be brief."}, *HI], HI]
    texts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    assert [tokenizer.decode(example.ids) for example in batch.examples] == [*texts, "2+2="]
    assert [tuple(example.prompt_row) for example in batch.examples] == [
        (HI, {"system": "Be brief.", "Answer": [1, {"a": None}]}),
        (HI, {}),
        ("2+2=", {"completion": "4"}),
    ]
    assert batch.skipped == 1 and "leave no room" in next(iter(batch.warnings))


def test_other_names_a_template_and_other_formats_give_prompts_too(settings, tmp_path):
    pq.write_table(pa.table({"question": ["Why?"], "level": [3]}), tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text('prompt,level\n"[{""role"": ""user"", ""content"": ""Hi""}]",3\n')
    for name, data, row in (
        ("rows.parquet", {"columns": {"prompt": "question"}}, ("Why?", {"level": 3})),
        ("rows.parquet", {"prompt_template": "{level}: {question}"}, ("3: Why?", {"question": "Why?", "level": 3})),
        ("rows.csv", {}, (HI, {"level": "3"})),
    ):
        assert read_prompts(settings, tmp_path / name, **data).examples[0].prompt_row == row


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [*HI, {"role": "assistant", "content": "Yes"}]}, "objective sft trains on"),
        ({"prompt": "a", "history": [["b", "c"]]}, "grpo does not read history"),
        ({"text": "Once"}, "objective sft trains on"),
        ({"chosen": "a", "rejected": "b"}, "objective dpo trains on"),
        ({"question": "Why?"}, "needs prompt, but has 'question'; data.columns"),
        ({"prompt": "a", "completions": ["b"]}, "have an argument completions already"),
        ({"prompt": "x" * 59}, "every prompt has more than the 58 tokens"),
    ],
)
def test_rows_that_are_no_prompts_are_refused(settings, tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read_prompts(settings, save_rows(tmp_path / "rows.jsonl", [row]))


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ({}, {"batch_size": 6}, "multiple of objective.num_generations"),
        ({"beta": 0.1}, {}, "needs the starting model"),
        ({"beta": 0.1}, {"lora": {"modules_to_save": ["lm_head"]}}, "needs the starting model"),
        ({"reward_weights": [1, 2]}, {}, "2 reward_weights for 1 rewards"),
        ({"rewards": [3]}, {}, "a reward is a function"),
        ({"temperature": 0}, {}, "objective.temperature"),
        ({}, {"local_steps": {"every": 2}}, "each replica has its own"),
        ({}, {"workers": 0}, "with grpo their results cannot be checked"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, objective, changes, message):
    with pytest.raises(InputError, match=message):
        parse_settings(settings | {"objective": settings["objective"] | objective} | changes)


def test_workers_get_no_invite_and_a_job_gets_it_and_the_reward_files(settings, tmp_path):
    (tmp_path / "rewards.py").write_text("a = b = len")
    rewards = [f"{tmp_path}/rewards.py:a", f"{tmp_path}/rewards.py:b", "installed.module:c"]
    parsed = parse_settings(
        settings
        | {"objective": {"name": "grpo", "rewards": rewards, "beta": 1, "reference": "swarm1-secret"}, "batch_size": 8}
    )
    assert "secret" not in settings_for(own_capabilities(), parsed)
    (job := tmp_path / "job").mkdir()
    pack(parsed, job, print)
    packed = yaml.safe_load((job / RUN_FILE).read_text())["objective"]
    file = packed["rewards"][0].removesuffix(":a")
    assert packed["rewards"][1:] == [f"{file}:b", "installed.module:c"] and (job / file).read_text() == "a = b = len"
    assert packed["reference"] == "swarm1-secret"


def test_unrated_and_equal_rewards_give_no_advantage():
    groups = [[1.0, None, 3.0], [0.1, 0.1, 0.1], [None, None, 5.0]]
    assert advantages_of(groups, "none") == [[-1, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert advantages_of(groups, "group")[0] == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], rel=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_leaving_out_completions_without_signal_changes_no_weight_of_a_token(seed):
    rng = random.Random(seed)
    loss_type = rng.choice(["dapo", "grpo", "dr_grpo"])
    objective = Grpo(rewards=len, loss_type=loss_type, mask_truncated_completions=seed % 2, max_completion_length=5)

    def rollout():
        ids = [7] * rng.randint(1, 5)
        return Rollout(text="", ids=ids, is_truncated=len(ids) == 5, rewards={}, reward=rng.choice([0, 0, 0, 1]))

    groups = [Group(prompt="", prompt_ids=[1], completions=[rollout() for _ in range(3)]) for _ in range(2)]
    examples = training_examples(Rollouts(step=1, groups=groups), [Example(np.ones(1), np.ones(1))] * 2, objective)
    targets = sum(example.targets for example in examples)
    actual = [
        (each.per_sequence["advantage"] * each.per_sequence["weight"] / targets, each.targets) for each in examples
    ]

    advantages = advantages_of([[each.reward for each in group.completions] for group in groups], "group")
    pairs = zip(np.ravel(advantages), (each for group in groups for each in group.completions), strict=True)
    kept = [(advantage, len(each.ids)) for advantage, each in pairs if not (seed % 2 and each.is_truncated)]
    total = sum(length for _, length in kept)
    expected = [(own / {"dapo": total, "grpo": 6 * length, "dr_grpo": 30}[loss_type], length) for own, length in kept]
    assert targets
    assert np.array(sorted(each for each in actual if each[0])) == pytest.approx(
        np.array(sorted(each for each in expected if each[0]))
    )


class CountingPolicy:
    """It stands in for the workers. Each call's completions are one token, the number of that call."""

    calls = 0

    def open_policy(self, *_):
        return self

    def complete(self, _version, prompts, count, *_):
        self.calls += 1
        return [[Completion([self.calls], True)] * count for _ in prompts]

    def close(self):
        pass


def test_stored_rollouts_are_used_only_while_they_are_on_policy(settings, tmp_path):
    policy = CountingPolicy()
    notices = []
    values = settings | {"output": str(tmp_path)}
    run = resolve_run(parse_settings(values), print)
    inference = Inference(run, policy, print)
    run.output.start(run.record, {})
    prompts = next(run.batches_after(0, "")).examples
    run.corpus.close()

    def calls_behind(steps, own_prompts=prompts):
        maker = RolloutMaker(run, run.settings.objective, inference, notices.append)
        made = [maker.for_step(step, own_prompts, 1, threading.Event()) for step in steps]
        return [rollouts.groups[0].completions[0].ids[0] for rollouts in made]

    assert calls_behind([1, 2, 3]) == calls_behind([1, 2, 3]) == [1, 2, 3]
    second = Path(tmp_path, "rollouts", "step-00000002.json")
    second.write_bytes(second.read_bytes()[:-9])
    assert calls_behind([1, 2, 3]) == [1, 4, 5]
    second.write_text(second.read_text().replace('"ids":[4]', '"ids":[4000]'))
    assert calls_behind([1, 2, 3]) == [1, 6, 7]
    assert notices == ["the stored rollouts of step 2 are damaged, so it gets new ones"] * 2
    assert calls_behind([3], prompts[::-1]) == [8]
    run.settings.optimizer.lr /= 2
    assert calls_behind([2]) == calls_behind([2]) == [9]
    run.record = run.record.model_copy(update={"id": "another run"})
    assert calls_behind([2]) == [10]
    run.inference_digest = "another source"
    assert calls_behind([2]) == [11]

    newer = Output(str(tmp_path))
    newer.start(newer.record(), {})
    with pytest.raises(Superseded):
        calls_behind([1])
    assert json.loads(second.read_text())["step"] == 2


def test_a_sample_cannot_steer_the_terminal_or_pass_for_a_line_of_the_run():
    sample = {"prompt": HI, "completion": "\x1b[2J\ndone after step 9", "is_truncated": True}
    line = TerminalSummary().line({"event": "samples", "step": 2, "samples": [sample]})
    assert line.splitlines() == ["samples after step 2:", "  > Hi", r"    \x1b[2J\ndone after step 9 [...]"]
