"""Scoring passes, visits to the starting model, and named scalars, through the fault schedules."""

from dataclasses import replace

import pytest

from swarm.scheduling import decisions as out
from swarm.scheduling.training.scheduler import TrainingScheduler
from swarm.scheduling.training.worker.interfaces import Measurement
from swarm.simulation import engine, world
from swarm.wire import swarm_pb2 as pb
from tests.support.fault_schedules import run_schedule, run_to_step, small_world

STEPS_SCORED_AT_ONCE = 3


class ScoredInputs(world.SimulatedInputs):
    """Each step needs a score from the starting model, and one from the current weights."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.covered_steps = 0
        self.current = None
        self._asked_at = None

    def after(self, progress):
        self._asked_at = progress.step
        work = super().after(progress)
        scoring = replace(work, is_scoring=True, each_targets=(2,) * work.microbatches)
        if progress.step >= self.covered_steps:
            return replace(scoring, needs_starting_model=True)
        return work if self.current == progress.step else scoring

    def scored(self, work, log_probs):
        weights = 0 if work.needs_starting_model else self._asked_at
        assert list(map(list, log_probs)) == [[index, weights] for index in range(work.microbatches)]
        if work.needs_starting_model:
            self.covered_steps = self._asked_at + STEPS_SCORED_AT_ONCE
        else:
            self.current = weights


@pytest.fixture(autouse=True)
def scoring(monkeypatch):
    """Every stage reports a scalar, and the last says which microbatch met which weights."""
    forward = engine.SymbolicEngine.forward
    last_stage = engine.SymbolicEngine.last_stage

    def with_results(result, route, log_probs=()):
        scalars = [pb.Scalar(name="tags", totals=[1 << route.microbatch, route.stage], is_vector=True)]
        measured = Measurement(*result.measure()[:2], scalars, log_probs)
        return result._replace(measure=lambda: measured)

    def scoring_last_stage(self, route, *arguments):
        weights = self._groups[route.stage].weights
        return with_results(last_stage(self, route, *arguments), route, [route.microbatch, weights] * route.is_scoring)

    def reporting_forward(self, route, *arguments, **options):
        return with_results(forward(self, route, *arguments, **options), route)

    monkeypatch.setattr(engine.SymbolicEngine, "forward", reporting_forward)
    monkeypatch.setattr(engine.SymbolicEngine, "last_stage", scoring_last_stage)
    monkeypatch.setattr(world, "SimulatedInputs", ScoredInputs)


def decisions(simulated, kind):
    return [decision for _, decision in simulated.logged(kind)]


def visits(simulated):
    return [notice for notice in decisions(simulated, out.Notice) if "starting model" in notice.text]


@pytest.mark.parametrize("options", [{}, {"copies": True}, {"is_sharded": True}])
def test_scores_meet_the_right_weights_and_scalars_count_once(options):
    rollbacks = 0
    for seed in range(20):
        simulated, _ = run_schedule(seed, **options)
        assert simulated.outcome == out.Finished(), seed
        count = simulated.job.microbatches
        # Blocks may move, and the number of stages with them.
        expected = [[stages * ((1 << count) - 1), count * sum(range(stages))] for stages in range(1, 17)]
        for decision in decisions(simulated, out.Stepped) + decisions(simulated, out.Scored):
            assert decision.scalars["tags"] in expected, seed
        saved = [publish.progress.step for publish in decisions(simulated, out.Publish)]
        assert saved[-1] == 12 and 0 not in saved and len(visits(simulated)) >= 3, seed
        rollbacks += len(decisions(simulated, out.RollBack))
    assert rollbacks


def stopped_during_a_visit():
    simulated = small_world(2)
    run_to_step(simulated, STEPS_SCORED_AT_ONCE)
    simulated.clock.run(1000, lambda: visits(simulated) and simulated.scheduler.step == 0)
    simulated.stop()
    simulated.run(2000)
    return simulated, [publish.progress.step for publish in decisions(simulated, out.Publish)]


def test_the_starting_model_is_never_saved_over_the_trained_one(monkeypatch):
    simulated, saved = stopped_during_a_visit()
    assert simulated.outcome == out.Finished() and saved == [3] and simulated.scheduler.saved_step == 3

    found = TrainingScheduler.found_checkpoint
    monkeypatch.setattr(TrainingScheduler, "found_checkpoint", lambda self, step: step and found(self, step))
    assert stopped_during_a_visit()[1] == [3, 0], "without its rule, this scenario must go wrong"


def test_a_loss_while_the_workers_have_the_starting_model_goes_back_to_the_checkpoint():
    simulated = small_world(2)
    run_to_step(simulated, STEPS_SCORED_AT_ONCE)
    simulated.clock.run(1000, lambda: visits(simulated) and simulated.scheduler.step == 0)
    simulated.crash("w2")
    simulated.clock.run(2000, lambda: decisions(simulated, out.RollBack))
    (rollback,) = decisions(simulated, out.RollBack)
    assert (rollback.has_backup, rollback.step, simulated.lifecycle.saved_step) == (False, 3, 3)


def test_losses_of_workers_during_a_long_reference_pass_do_not_end_the_run():
    simulated = small_world(3, steps=1)
    scored = simulated.inputs.scored
    passes = []

    def score_for_long(work, log_probs):
        passes.append(work)
        if len(passes) > 12:
            scored(work, log_probs)
        else:
            simulated.clock.after(0.5, simulated.crash, next(iter(simulated.nodes)))
            simulated.add(next(iter(simulated.nodes.values())).hardware)

    simulated.inputs.scored = score_for_long
    simulated.run(5000)
    assert simulated.outcome == out.Finished() and len(passes) > 12
