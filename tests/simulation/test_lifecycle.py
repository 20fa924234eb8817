"""A run's lifecycle on virtual time: planning, restoring, stopping, and every way of waiting."""

import math
from dataclasses import replace

from swarm.errors import InputError, SwarmError
from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import SchedulerConfig
from swarm.scheduling.training.waiting import Awaited
from swarm.settings.parallel import ONE_DEVICE, Parallel
from swarm.simulation.node import Hardware
from swarm.simulation.world import World
from tests.support.fault_schedules import run_to_step, small_job, small_world


def logged(world, kind):
    return [decision for _, decision in world.logged(kind)]


def said(world):
    return [notice.text for notice in logged(world, out.Notice)]


def saved_steps(world):
    return [publish.progress.step for publish in logged(world, out.Publish)]


def restart_coordinator(world):
    world.crash_coordinator()
    world.start_coordinator()


def test_a_run_plans_once_evaluates_on_time_and_saves_its_last_step():
    world = World(small_job(), SchedulerConfig(), 0, steps=7, eval_every=3)
    world.add(Hardware())
    world.run(1000)
    assert world.outcome == out.Finished()
    assert len(logged(world, out.Planned)) == 1 and not logged(world, out.Restored)
    assert [evaluation.step for evaluation in logged(world, out.Evaluated)] == [3, 6, 7]
    assert saved_steps(world) == [7]


def test_a_stop_checkpoints_the_last_commit():
    world = small_world(2, steps=math.inf)
    run_to_step(world, 3)
    world.stop()
    world.run(1000)
    assert world.outcome == out.Finished() and saved_steps(world) == [3]
    assert not world.lifecycle.workers_have_unsaved_steps


def test_a_rollback_says_restored_only_once_the_weights_are_loaded():
    world = small_world(2, save_every=2)
    run_to_step(world, 3)
    for worker in list(world.nodes):
        world.crash(worker)
    world.run(world.clock.now + 100)
    assert logged(world, out.RollBack) and not logged(world, out.Restored)
    world.add(Hardware())
    world.run(1000)
    assert world.outcome == out.Finished() and logged(world, out.Restored) == [out.Restored(2)]


def test_a_new_coordinator_waits_for_a_slow_survivor_and_adopts_its_weights():
    world = small_world(2)
    run_to_step(world, 3)
    world.nodes["w2"].frozen_until = world.clock.now + 15
    restart_coordinator(world)
    assert world.lifecycle.workers_have_unsaved_steps
    world.run(1000)
    assert world.outcome == out.Finished() and world.sent["Load"] == 2
    assert logged(world, out.Restored) == [out.Restored(3)]


def test_a_survivor_that_never_comes_back_is_not_waited_for_beyond_the_grace():
    world = small_world(2, save_every=2, grace=20)
    run_to_step(world, 3)
    restart_coordinator(world)
    world.crash("w2", is_noticed=False)
    restarted_at = world.clock.now
    world.run(1000)
    ((restored_at, restored),) = world.logged(out.Restored)
    assert world.outcome == out.Finished() and restored.step == 2
    assert 20 <= restored_at - restarted_at < 25


def test_survivors_in_a_layout_that_is_ruled_out_are_checkpointed_and_planned_anew():
    world = small_world(2)
    run_to_step(world, 3)
    world.inputs.allows_existing = False
    restart_coordinator(world)
    world.run(1000)
    assert world.outcome == out.Finished() and saved_steps(world) == [3, 8]
    assert len(logged(world, out.Planned)) == 3 and world.sent["Load"] == 4
    assert [step.step for step in logged(world, out.Stepped)] == list(range(1, 9))


def test_survivors_with_other_degrees_save_their_steps_and_free_their_devices():
    world = World(small_job(), SchedulerConfig(), 0, steps=8)
    old = [world.add(Hardware(parallel=Parallel(tensor=2))).id for _ in range(2)]
    run_to_step(world, 3)
    world.lifecycle_config = replace(world.lifecycle_config, degrees={ONE_DEVICE})
    restart_coordinator(world)
    world.run(world.clock.now + 100)
    left = [change.machine.peer.id for change in logged(world, out.WorkerChanged) if change.state == "left"]
    assert sorted(left) == old and saved_steps(world) == [3] and world.outcome is None
    world.add(Hardware())  # Only now would Ray have room for it.
    world.run(world.clock.now + 1000)
    assert world.outcome == out.Finished()
    assert [step.step for step in logged(world, out.Stepped)] == list(range(1, 9))


def test_a_stage_that_no_single_device_holds_goes_to_the_group():
    job = small_job()
    group = Parallel(fsdp=4)
    memory = job.layout.memory(job.layout.stages, group)
    assert memory < job.layout.memory([0])
    world = World(job, SchedulerConfig(), 0, steps=3)
    single = world.add(Hardware(memory=memory))
    world.add(Hardware(memory=memory, parallel=group))
    world.run(1000)
    holders = {change.machine.peer.id for change in logged(world, out.WorkerChanged) if change.blocks}
    assert world.outcome == out.Finished() and len(holders) == 1 and single.id not in holders


def test_workers_that_are_too_few_are_waited_for_unless_no_more_can_come():
    for most_workers, expected in ((2, out.Finished()), (1, out.Failed("it does not fit"))):
        world = small_world(1, workers_at_most=most_workers)
        plan = world.inputs.plan

        def plan_for_two(machines, links, plan=plan):
            if len(machines) < 2:
                raise InputError("it does not fit")
            return plan(machines, links)

        world.inputs.plan = plan_for_two
        world.clock.at(100, world.add, Hardware())
        world.run(1000)
        assert world.outcome == expected
        assert ("waiting for more workers, as it does not fit" in said(world)) == (most_workers == 2)


def test_data_that_stops_or_breaks_ends_the_run_after_a_checkpoint():
    def broken(progress):
        raise SwarmError("a bad file")

    for after, reason in (
        (lambda _: None, "gave up after waiting 100 s for the data of step 4"),
        (broken, "a bad file"),
    ):
        world = small_world(2, wait=100)
        run_to_step(world, 2)
        world.inputs.after = after
        world.run(1000)
        assert world.outcome == out.Failed(reason) and saved_steps(world) == [3]


def test_a_run_that_gets_no_worker_says_so_once_and_gives_up():
    world = small_world(0, wait=100)
    world.run(1000)
    assert said(world) == ["waiting for a first worker"]
    assert world.outcome == out.Failed("gave up after waiting 100 s for a first worker")


def test_a_source_that_generates_holds_the_weights_still_and_evaluates_them_itself():
    """Each answer takes longer than `wait` on one version of the weights, and a rollback comes in the second step's."""
    world = World(small_job(), SchedulerConfig(wait=200, save_every=1), 0, steps=4, eval_every=2)
    world.add(Hardware())
    batch_after = world.inputs.after
    began = {}
    evaluated = out.Evaluated(2, world._loss, scalars={"reward": 0.5})

    def slowly(what, step, result):
        started_at = began.setdefault((what, step, world.scheduler.version), world.clock.now)
        return result if world.clock.now - started_at > 210 else Awaited(f"{what} {step}", has_deadline=False)

    def held_out(progress):
        result = evaluated if progress.step == 2 else out.NO_EVALUATION
        return slowly("samples", progress.step, result)

    world.inputs.after = lambda progress: slowly("rollouts", progress.step + 1, batch_after(progress))
    world.inputs.held_out = held_out
    world.run(300)
    world.crash(*world.nodes)
    world.add(Hardware())
    world.run(5000)
    assert world.outcome == out.Finished() and saved_steps(world)[-1] == 4
    assert [(what, step) for what, step, _ in began] == [
        *[("rollouts", 1), ("rollouts", 2), ("rollouts", 2), ("samples", 2)],
        *[("rollouts", 3), ("rollouts", 4), ("samples", 4)],
    ]
    assert logged(world, out.Evaluated) == [evaluated]
    assert "waiting for rollouts 3" in said(world)
