"""The best checkpoint and early stopping on virtual time: no failure changes either."""

import math
import random

import pytest

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import SchedulerConfig
from swarm.scheduling.training.held_out import HeldOutJudge, HeldOutRules
from swarm.simulation.node import Hardware
from swarm.simulation.world import World
from tests.support.fault_schedules import small_job

# Step 4 is the last to improve by 0.05, step 8 is the best, and step 10 is the third in a row that fails to.
LOSSES = {2: 3.0, 4: 2.0, 6: math.nan, 8: 1.99, 10: 2.5, 12: 1.0, 14: 1.5, 15: 0.5}
RULES = HeldOutRules(keeps_best=True, patience=3, min_delta=0.05)


@pytest.fixture(autouse=True)
def given_losses(monkeypatch):
    evaluated = HeldOutJudge.evaluated
    monkeypatch.setattr(HeldOutJudge, "evaluated", lambda self, at, _: evaluated(self, at, LOSSES[at.step]))


def world_with(rules, seed=0, **config):
    world = World(small_job(), SchedulerConfig(grace=2, **config), seed, steps=15, eval_every=2, held_out=rules)
    for _ in range(2):
        world.add(Hardware(bytes_per_second=1e5))
    return world


def steps_of(world, kind):
    return [getattr(decision, "progress", decision).step for _, decision in world.logged(kind)]


def test_only_a_new_best_is_saved_and_the_last_step_counts_too():
    world = world_with(HeldOutRules(keeps_best=True))
    world.run(1000)
    assert steps_of(world, out.Publish) == steps_of(world, out.MarkBest) == [2, 4, 8, 12, 15]


def test_a_stop_at_an_evaluation_still_keeps_its_step_as_the_best():
    world = world_with(RULES)
    world.clock.run(1000, lambda: 4 in steps_of(world, out.Evaluated))
    world.stop()
    world.run(1000)
    assert world.best == out.MarkBest(4, 2.0) and not world.lifecycle.is_done


def disturbed(seed):
    """Lose a sole holder, the coordinator or both, three times, each soon after some event of the run."""
    rng = random.Random(seed)
    world = world_with(RULES, seed, save_every=rng.choice([None, 1, 3]), backup=rng.choice(["off", 1]))
    for _ in range(3):
        due = len(world.log) + rng.randint(1, 12)
        world.clock.run(10_000, lambda due=due: world.outcome or len(world.log) >= due)
        world.run(world.clock.now + rng.choice([0, 0.05, 0.5]))
        if world.outcome:
            break
        fault = rng.choice(["worker", "coordinator", "both"])
        if fault != "coordinator":
            world.crash(rng.choice(list(world.nodes)))
            world.add(Hardware(bytes_per_second=1e5))
        if fault != "worker":
            world.crash_coordinator()
            world.start_coordinator()
    world.run(10_000)
    return world


def is_as_undisturbed(world):
    ending = world.outcome, max(steps_of(world, out.Stepped)), world.best
    return ending == (out.Finished(), 10, out.MarkBest(8, 1.99)) and world.lifecycle.is_done


def test_no_failure_changes_where_the_run_stops_or_which_step_is_best():
    worlds = [disturbed(seed) for seed in range(40)]
    assert [seed for seed, world in enumerate(worlds) if not is_as_undisturbed(world)] == []
    assert sum(bool(world.logged(out.RollBack)) for world in worlds) > 10
    assert sum(bool(world.logged(out.Restored)) for world in worlds) > 30


@pytest.mark.parametrize("rule", ["the count travels with the weights", "restored weights are evaluated again"])
def test_without_a_rule_some_failure_does(monkeypatch, rule):
    if "count" in rule:
        monkeypatch.setattr("swarm.scheduling.training.lifecycle.replace", lambda batch, plateau: batch)
        judge = HeldOutJudge.evaluated

        def from_memory(self, progress, loss):
            judge(self, type(progress)(step=progress.step, plateau=self.plateau), loss)

        monkeypatch.setattr(HeldOutJudge, "evaluated", from_memory)
    else:
        monkeypatch.setattr(HeldOutRules, "are_any", False)
    undisturbed = world_with(RULES)
    undisturbed.run(1000)
    assert is_as_undisturbed(undisturbed)
    assert not all(is_as_undisturbed(disturbed(seed)) for seed in range(40))
