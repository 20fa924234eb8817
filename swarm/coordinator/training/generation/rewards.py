"""A run's reward functions, each call of which has a deadline.

Functions that are named by a path run in a child process. There one can be killed, can use signals for timeouts of its
own, and cannot stall the coordinator by holding the interpreter's lock. Those given as objects run on a thread.
"""

import copy
import functools
import math
import os
import pickle
import queue
import re
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from swarm.coordinator.training.generation import reward_calls
from swarm.coordinator.training.generation.reward_calls import Caller, Outcome, source_digest
from swarm.errors import InputError, SwarmError
from swarm.logs import log_traceback
from swarm.settings import Grpo
from swarm.settings.generation import Reward

_IMPORT_SECONDS = 600.0  # A module may load a model.
_MAX_METRICS = 64


class Graded(NamedTuple):
    """What the functions made of some completions."""

    rewards: dict[str, list[float | None]]  # By the function's name.
    metrics: dict[str, float]


class _Child:
    """The process that runs `reward_calls`."""

    def __init__(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", reward_calls.__name__]
        # In a session of its own it gets no Ctrl-C, which is for the coordinator to act on.
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def call(self, path: str, arguments: Mapping[str, Any] | None) -> Outcome:
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((path, arguments), process.stdin)
            process.stdin.flush()
            return Outcome(*pickle.load(process.stdout))
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return Outcome([], [], f"ended its process, with status {process.wait()}")

    def close(self) -> None:
        process = self._process
        if process.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    descendant.kill()
            process.kill()
            process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()


def _within(seconds: float, call: Callable[[], Outcome], setting: str = "") -> Outcome:
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
    threading.Thread(target=lambda: outcomes.put(call()), name="reward", daemon=True).start()
    try:
        return outcomes.get(timeout=seconds)
    except queue.Empty:
        return Outcome([], [], f"did not return within {seconds:g} s{setting}")


def _explained(outcome: Outcome) -> str:
    return f"{outcome.error} {log_traceback(outcome.trace)}" if outcome.trace else outcome.error


def scalar_name(name: str) -> str:
    return re.sub(r"[^\w./-]", "_", name, flags=re.ASCII)[:80]


def _unique_names(rewards: Sequence[Reward]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for reward in rewards:
        name = scalar_name(reward.rpartition(":")[2].strip("<>"))
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return names


class RewardFunctions:
    """It takes one call at a time. An error is final, as the function may still be running."""

    def __init__(self, objective: Grpo) -> None:
        """Raises InputError for a function that cannot be imported."""
        self._timeout = objective.reward_timeout
        self._functions = dict(zip(_unique_names(objective.rewards), objective.rewards, strict=True))
        self.weights = dict(zip(self._functions, objective.reward_weights or [1.0] * len(self._functions), strict=True))
        self._caller = Caller()
        self._child: _Child | None = None
        self._error = ""
        try:
            self.digest = " ".join(  # It changes with the functions' sources.
                source_digest(reward.function, whole_file=False) if reward.function else self._import(reward)
                for reward in objective.rewards
            )
        except BaseException:
            self.close()
            raise

    def _import(self, path: str) -> str:
        """Return the digest of the file that has the function."""
        if not re.fullmatch(r".+:[\w.]+", path):
            raise InputError(f"objective.rewards: {path!r} must be package.module:function, or file.py:function")
        self._child = self._child or _Child()
        outcome = _within(_IMPORT_SECONDS, functools.partial(self._child.call, str(path), None))
        if outcome.error:
            raise InputError(f"objective.rewards: importing {path} {_explained(outcome)}")
        return outcome.source

    def grade(self, arguments: Mapping[str, Any], places: Sequence[str], occasion: str) -> Graded:
        """Call every function. `places` has each completion's row, and `occasion` says in an error when it came."""
        if self._error:
            raise SwarmError(self._error)
        rewards = {}
        logged = defaultdict(list)
        for name, reward in self._functions.items():
            outcome = _within(self._timeout, self._call_of(reward, arguments), " (objective.reward_timeout)")
            if problem := _explained(outcome) or _problem_with(outcome.rewards, arguments["completions"], places):
                self._error = f"{occasion}, the reward function {name} {problem}"
                raise SwarmError(self._error)
            rewards[name] = outcome.rewards
            for metric, value in outcome.metrics:
                logged[scalar_name(metric)].append(value)
        means = {name: fmean(values) for name, values in list(logged.items())[:_MAX_METRICS]}
        return Graded(rewards, {name: mean for name, mean in means.items() if name and math.isfinite(mean)})

    def _call_of(self, reward: Reward, arguments: Mapping[str, Any]) -> Callable[[], Outcome]:
        if reward.function:  # It gets a copy, as it may change the lists.
            return functools.partial(self._caller.call, reward.function, copy.deepcopy(arguments))
        assert self._child
        return functools.partial(self._child.call, str(reward), arguments)

    def close(self) -> None:
        self._caller.close()
        if self._child:
            self._child.close()


def _problem_with(rewards: Sequence[float | None], completions: Sequence[Any], places: Sequence[str]) -> str:
    if len(rewards) != len(completions):
        return f"returned {len(rewards)} rewards for {len(completions)} completions"
    for reward, completion, place in zip(rewards, completions, places, strict=True):
        if reward is not None and not math.isfinite(reward):
            text = completion if isinstance(completion, str) else completion[0]["content"]
            return f"returned {reward} for the completion {text[:200]!r} of {place}; None leaves a completion unrated"
    return ""
