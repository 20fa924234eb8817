"""Backups, moves of blocks and the timing of checkpoints, as scenarios on virtual time.

The symbolic engine raises `Violation` at any step that is not exact, so a scenario that finishes has stayed exact.
"""

import dataclasses
import itertools
import math

import pytest

from swarm.scheduling import decisions as out
from swarm.scheduling.training.worker.copies import CopyKeeper
from swarm.simulation.node import Hardware
from swarm.simulation.values import Violation
from swarm.wire import swarm_pb2 as pb
from tests.support.fault_schedules import hasten_moves, run_schedule, run_to_step, small_job, small_world, step_seconds

LINK = Hardware(bytes_per_second=1e5)


def sole_holders(steps=12, **config):
    return small_world(3, small_job(3, tied=False), steps, **{"backup": "auto", "save_every": 5} | config)


def run_until(world, condition):
    world.clock.run(world.clock.now + 1000, condition)
    assert condition()


def copying(world):
    """Return the transfers of copies that are in progress."""
    return world.scheduler._copies.in_progress


def finish(world):
    world.run(world.clock.now + 10_000)
    assert world.outcome == out.Finished()


def repeated_steps(world):
    steps = [stepped.step for _, stepped in world.logged(out.Stepped)]
    return len(steps) - len(set(steps))


def rollbacks(world):
    return ["backup" if each.has_backup else "checkpoint" for _, each in world.logged(out.RollBack)]


def moves(world):
    return [planned for _, planned in world.logged(out.Planned) if "moved" in planned.details]


def block_counts(world):
    return [end - first for first, end in world.scheduler.layout.spans]


@pytest.mark.parametrize("worker", ["w1", "w2", "w3"])
@pytest.mark.parametrize("delay", [0.0, 0.02, 0.5, 1.5])
def test_the_loss_of_a_sole_holder_costs_at_most_a_step(worker, delay):
    world = sole_holders()
    run_to_step(world, 9)
    world.run(world.clock.now + delay)
    assert bool(copying(world)) == (delay < 0.1)
    world.crash(worker)
    world.add(LINK)
    finish(world)
    assert rollbacks(world) == ["backup"] and repeated_steps(world) <= 1


@pytest.mark.parametrize(("backup", "repeated"), [("off", 4), (3, 2)])
def test_rarer_backups_cost_more_steps(backup, repeated):
    world = sole_holders(backup=backup)
    run_to_step(world, 9)
    risks = world.scheduler.risks
    world.crash("w2")
    finish(world)
    assert repeated_steps(world) == repeated and {risk.steps for risk in risks} == {repeated}
    assert [rollback.step for _, rollback in world.logged(out.RollBack)] == [9 - repeated]


@pytest.mark.parametrize("delay", [0.0, 1.0], ids=["during a refresh", "between two"])
def test_a_holder_and_its_keeper_die_together(delay):
    world = sole_holders()
    run_to_step(world, 9)
    world.run(world.clock.now + delay)
    for worker in ("w1", "w2"):
        world.crash(worker)
        world.add(LINK)
    finish(world)
    assert rollbacks(world) == ["checkpoint"] and repeated_steps(world) == 4


def test_of_four_sole_holders_only_two_pairs_take_a_backup_with_them():
    outcomes = []
    for pair in itertools.combinations(("w1", "w2", "w3", "w4"), 2):
        world = small_world(4, small_job(4, tied=False), 4, backup="auto")
        run_to_step(world, 3)
        for worker in pair:
            world.crash(worker)
        finish(world)
        outcomes.append(rollbacks(world)[-1])
    assert outcomes.count("checkpoint") == 2


def test_a_keeper_dies_while_the_backup_is_on_its_way_to_a_replacement():
    world = sole_holders()
    run_to_step(world, 9)
    world.run(world.clock.now + 1)
    world.add(Hardware(bytes_per_second=1e3))
    world.crash("w1")
    run_until(world, lambda: rollbacks(world) and copying(world))
    for worker in ("w2", "w3"):
        world.crash(worker)
    finish(world)
    assert rollbacks(world) == ["backup", "checkpoint"]


@pytest.mark.parametrize("also", [None, "w1", "w2", "w3"])
def test_the_coordinator_dies_during_a_refresh(also):
    world = sole_holders()
    run_to_step(world, 9)
    assert copying(world)
    world.crash_coordinator()
    if also:
        world.crash(also)
    world.clock.after(1, world.start_coordinator)
    finish(world)
    assert repeated_steps(world) <= bool(also)


@pytest.mark.parametrize("trouble", ["cannot store copies", "is of an older release"])
def test_a_replacement_that_cannot_take_the_backup_gets_the_checkpoint(monkeypatch, trouble):
    job = small_job(2, tied=False)
    small = dataclasses.replace(LINK, memory=job.layout.memory([0]))
    world = small_world(2, job, 12, small, backup="auto", save_every=5)
    run_to_step(world, 9)
    world.run(world.clock.now + 1)
    world.crash("w2")
    if trouble == "cannot store copies":
        monkeypatch.setattr(world.add(small).engine.copies, "new", lambda *_: 1 / 0)
    else:
        world.add(dataclasses.replace(small, capabilities=()))
    finish(world)
    assert rollbacks(world) == ["backup", "checkpoint"] and repeated_steps(world) == 4


def test_a_restore_does_not_scatter_stages_over_slow_links():
    job = dataclasses.replace(small_job(6, 24, tied=False), activation_bytes=100_000)
    job.layout.model = dataclasses.replace(job.layout.model, boundary_bytes=100_000)
    world = small_world(3, job, 3, backup=1, rebalance=False)
    run_to_step(world, 2)
    world.crash("w1")
    run_until(world, lambda: world.logged(out.Restored))
    held = sorted(member.stages for member in world.scheduler._cluster.members.values())
    assert rollbacks(world) == ["backup"] and held == [(0, 1, 2), (3, 4, 5)]


def test_a_checkpoint_whose_writer_dies_is_taken_from_the_backup():
    job = dataclasses.replace(small_job(3, tied=False), store_bytes_per_second=5e3)
    world = small_world(3, job, 7, backup="auto", milestone_every=4)
    run_to_step(world, 4)
    world.run(world.clock.now + 1)
    assert world.scheduler._checkpoints.is_writing
    world.crash("w2")
    finish(world)
    assert rollbacks(world) == ["backup"]
    assert [each.progress.step for _, each in world.logged(out.Publish)] == [4, 7]


def test_backups_begin_when_a_stage_is_left_with_one_replica():
    world = small_world(4, small_job(2, 12), 12, backup="auto")
    run_to_step(world, 5)
    assert not world.sent["SendCopies"] and {risk.fallback for risk in world.scheduler.risks} == {"replica"}
    world.crash("w1")
    finish(world)
    assert world.sent["SendCopies"] and not rollbacks(world)


@pytest.mark.parametrize("bytes_per_second", [2e3, 1e4, 1e5])
def test_backups_take_a_small_share_of_any_link(bytes_per_second):
    seconds = {}
    for backup in ("auto", "off"):
        world = small_world(3, small_job(3), 150, Hardware(bytes_per_second=bytes_per_second), backup=backup)
        finish(world)
        assert bool(world.sent["SendCopies"]) == (backup == "auto")
        seconds[backup] = sum(step_seconds(world))
    assert seconds["off"] / seconds["auto"] > 0.93


def test_backups_that_would_be_older_than_checkpoints_are_not_sent():
    sent = {}
    for save_seconds in (30, 3000):
        link = Hardware(bytes_per_second=2e3)
        world = small_world(3, small_job(3), 60, link, backup="auto", save_seconds=save_seconds)
        finish(world)
        sent[save_seconds] = world.sent["SendCopies"]
    assert sent[3000] and not sent[30]


# Moves of blocks.


def uneven_world(paces=(4, 2, 1), steps=40, microbatches=48, **config):
    job = small_job(3, microbatches, tied=False, seconds=4.8 / microbatches, each=7)
    world = small_world(0, job, steps, **{"backup": "auto"} | config)
    for pace in paces:
        world.add(dataclasses.replace(LINK, pace=pace, bytes_per_second=1e6))
    return world


def test_blocks_follow_the_speeds_and_then_stay():
    world = uneven_world(steps=60)
    world.network_faults.compute_noise = 0.2
    finish(world)
    at_the_sum_of_speeds = 48 * 0.3 / (1 / 4 + 1 / 2 + 1)
    assert sorted(block_counts(world)) == [3, 6, 12] and len(moves(world)) == 1
    assert at_the_sum_of_speeds / step_seconds(world)[-1] > 0.85 and not repeated_steps(world)


def test_speeds_that_keep_changing_move_blocks_ever_more_rarely():
    world = uneven_world((1, 1, 1), steps=200, microbatches=12)
    for turn in range(100):
        world.clock.at(60 * turn, setattr, world.nodes["w1"], "slowdown", 1 + 2 * (turn % 2))
    finish(world)
    times = [time for time, planned in world.logged(out.Planned) if planned in moves(world)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert 2 <= len(gaps) <= 5 and all(gap >= 60 * 2**number for number, gap in enumerate(gaps))


def test_the_copies_of_a_move_are_freed():
    world = uneven_world(backup="off")
    run_until(world, lambda: moves(world))
    keepers = [node._protocol._copies._keeper for node in world.nodes.values()]
    assert any(keeper.inventory() for keeper in keepers)
    run_to_step(world, world.scheduler.step + 2)
    assert not any(keeper.inventory() for keeper in keepers)


@pytest.mark.parametrize("are_volunteers", [False, True])
def test_no_move_leaves_the_fleets_blocks_to_volunteers(are_volunteers):
    job = small_job(2, 48, tied=False, seconds=0.1, each=4)
    fleet = Hardware(bytes_per_second=1e6, memory=job.layout.memory([0]))
    world = small_world(2, job, 30, fleet, is_stage_count_fixed=False, check_rate=0)
    run_to_step(world, 2)
    for _ in range(2):  # They have room for a quarter of the model, but not for a stage.
        world.add(dataclasses.replace(fleet, memory=fleet.memory // 2, is_volunteer=are_volunteers))
    finish(world)
    assert bool(moves(world)) != are_volunteers


def test_a_newcomer_does_not_wait_for_a_move_that_was_chosen_without_it():
    world = uneven_world()
    run_until(world, lambda: world.scheduler._repartitioner.move)
    step = world.scheduler.step
    newcomer = world.add(LINK)
    run_to_step(world, step + 1)
    assert not moves(world) and world.scheduler._cluster.members[newcomer.id].stages


def test_a_move_that_cannot_repay_itself_is_not_made():
    world = uneven_world(last_step=5, steps=5)
    finish(world)
    assert not moves(world)


@pytest.mark.parametrize(("is_fixed", "stages"), [(False, 5), (True, 4)])
def test_a_fifth_worker_speeds_up_four_stages(is_fixed, stages):
    job = small_job(4, 48, tied=False, seconds=0.1, each=5)
    hardware = Hardware(bytes_per_second=1e6, memory=job.layout.memory([0]) * (2 if is_fixed else 1))
    world = small_world(4, job, 40, hardware, backup="auto", is_stage_count_fixed=is_fixed)
    run_to_step(world, 5)
    world.add(hardware)
    finish(world)
    assert len(block_counts(world)) == stages and step_seconds(world)[-1] < 0.87 * step_seconds(world)[3]


def test_stages_merge_when_a_worker_is_gone_for_good():
    job = small_job(4, 48, tied=False, seconds=0.1, each=3)
    world = small_world(4, job, 40, Hardware(bytes_per_second=1e6), backup="auto", is_stage_count_fixed=False)
    run_to_step(world, 2)
    world.crash("w4")
    finish(world)
    assert len(block_counts(world)) < 4 and step_seconds(world)[-1] < 1.1 * 48 * 0.4 / 3


PHASES = {
    "copying": lambda world: world.scheduler._repartitioner.move and copying(world),
    "pausing": lambda world: world.scheduler._is_pausing,
    "rebuilding": moves,
}


@pytest.mark.parametrize("victims", ["w1", "w2", "w3", "coordinator", "w1 coordinator", "w1 w3"])
@pytest.mark.parametrize("phase", PHASES)
def test_a_death_during_a_move(phase, victims):
    world = uneven_world(steps=12, save_every=2)
    run_until(world, lambda: PHASES[phase](world))
    for victim in victims.split():
        if victim == "coordinator":
            world.crash_coordinator()
            world.clock.after(1, world.start_coordinator)
        else:
            world.crash(victim)
            world.add(LINK)
    finish(world)
    assert repeated_steps(world) <= {"coordinator": 0, "w1 w3": 2}.get(victims, 1)  # Two may take a whole backup.


# Checkpoints.


def test_checkpoints_come_more_often_when_runs_roll_back():
    def count(crashes):
        job = dataclasses.replace(small_job(2, 2, seconds=3), store_bytes_per_second=2e3)
        world = small_world(2, job, math.inf, is_saving_auto=True, max_rollbacks=math.inf)

        def replace_a_worker():
            world.crash(next(iter(world.nodes)))
            world.add(LINK)

        for number in range(crashes):
            world.clock.at(100 + 100 * number, replace_a_worker)
        world.run(3000)
        assert len(rollbacks(world)) == crashes
        return sum(time > 1000 for time, _ in world.logged(out.Publish))

    assert 0 < 2 * count(0) < count(8)


def test_a_write_that_never_returns_is_taken_again():
    world = small_world(1, small_job(1), 12, save_every=2, hang=5)
    engine = world.nodes["w1"].engine
    write = engine._write
    stuck = []
    engine._write = lambda saved, seconds: write(saved, seconds) if stuck else stuck.append(saved)
    finish(world)
    assert stuck and any("has not returned" in notice.text for _, notice in world.logged(out.Notice))
    assert world.logged(out.Publish)[-1][1].progress.step == 12


# Seeded schedules.


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 100), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("options", [{}, {"is_sharded": True}, {"local_steps": 3}], ids=["plain", "sharded", "local"])
def test_every_schedule_with_copies_stays_exact(monkeypatch, seeds, options):
    hasten_moves(monkeypatch)
    worlds = [run_schedule(seed, is_brief=seed >= 15, copies=True, **options)[0] for seed in seeds]
    assert [seed for seed, world in zip(seeds, worlds, strict=True) if world.outcome != out.Finished()] == []
    assert any("backup" in rollbacks(world) for world in worlds) and any(map(moves, worlds))


def test_a_backup_that_skips_a_replay_fails_the_checks(monkeypatch):
    expect = CopyKeeper.expect

    def expect_a_skip(keeper, command):
        changed = pb.ReceiveCopies.FromString(command.SerializeToString())
        changed.state.skip = True
        expect(keeper, changed)

    monkeypatch.setattr(CopyKeeper, "expect", expect_a_skip)
    world = sole_holders()
    run_to_step(world, 9)
    world.crash("w2")
    with pytest.raises(Violation):
        finish(world)
