"""Reward functions: TRL's arguments, and every way in which one can fail."""

import functools
import threading
from contextlib import closing

import numpy as np
import psutil
import pytest

from swarm.coordinator.training.generation.rewards import RewardFunctions
from swarm.errors import InputError, SwarmError
from swarm.settings import Grpo

ARGUMENTS = {"prompts": ["p", "p"], "completions": ["7", "no"], "answer": [7, 7]}
PLACES = ["rows.jsonl, line 1"] * 2
SOURCE = """
import os, re, signal

calls = []

def exact(completions, answer, **kwargs):
    print("this is no answer")
    signal.signal(signal.SIGALRM, print)  # Only a main thread may.
    calls.append(1)
    return [float(text == str(each)) for text, each in zip(completions, answer)]

async def counted(completions):
    return [len(calls), None]

def backtracks(completions):
    return [re.match("(a*)*b", "a" * 99)]

def crashes(completions):
    os._exit(3)

def divides(completions):
    return [1 / 0]
"""


def grade(*rewards, **keys):
    with closing(RewardFunctions(Grpo(rewards=list(rewards), **keys))) as functions:
        return functions.grade(ARGUMENTS, PLACES, "in step 3")


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    return "my_rewards.py"


def test_paths_and_objects_mix_and_each_gets_the_arguments_that_it_names(file):
    def scaled(completions, log_metric, factor):
        log_metric("odd name!", 1)
        log_metric("odd name!", 2)
        completions.clear()
        return factor * np.arange(2)

    graded = grade(
        functools.partial(scaled, factor=2),
        f"{file}:exact",
        f"{file}:counted",
        "my_rewards:exact",
        lambda completions: map(len, completions),
    )
    assert graded.rewards == {
        "scaled": [0, 2],
        "exact": [1, 0],
        "counted": [1, None],
        "exact-2": [1, 0],
        "lambda": [1, 2],
    }
    assert graded.metrics == {"odd_name_": 1.5}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda: [1, float("nan")], "returned nan for the completion 'no' of rows.jsonl, line 1"),
        (lambda: [1], "returned 1 rewards for 2 completions"),
        (lambda: 1.0, "returned 1.0, and not a list"),
        (lambda: ["1", "0"], "and not a list with a number"),
        (lambda solution: [], "missing 1 required positional argument: 'solution'"),
        (lambda: exit(2), "raised SystemExit: 2"),
        ("my_rewards.py:divides", r"raised ZeroDivisionError: .*, in line 22 of my_rewards.py \(traceback in"),
        ("my_rewards.py:crashes", "ended its process, with status 3"),
    ],
)
def test_a_failure_names_the_step_the_function_and_the_cause(file, reward, message):
    with pytest.raises(SwarmError, match=f"^in step 3, the reward function .*{message}"):
        grade(reward)


def test_a_function_that_hangs_is_given_up_for_good_even_if_it_holds_the_interpreter(file):
    released = threading.Event()
    before = set(psutil.Process().children())
    for reward in (lambda: released.wait(), f"{file}:backtracks"):
        with closing(RewardFunctions(Grpo(rewards=reward, reward_timeout=0.2))) as functions:
            for step in ("in step 3", "in step 4"):
                with pytest.raises(SwarmError, match=r"in step 3, .* within 0.2 s \(objective.reward_timeout\)"):
                    functions.grade(ARGUMENTS, PLACES, step)
    released.set()
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("exact", "must be package.module:function"),
        ("my_rewards.py:exakt", "my_rewards.py has no exakt"),
        ("no_such_module:exact", "No module named 'no_such_module'"),
    ],
)
def test_a_wrong_path_is_refused_before_the_run(file, path, message):
    with pytest.raises(InputError, match=f"objective.rewards: .*{message}"):
        grade(path)
