"""Sparse local steps in the simulator, whose every merge checks that the replicas have the same anchor."""

from collections import Counter

import pytest

from swarm.scheduling import decisions as out
from swarm.scheduling.training.step.driver import StepDriver
from swarm.scheduling.training.verification.update_checks import MAX_NOT_FINITE, MAX_OPPOSED, NORM_BOUND
from swarm.scheduling.training.worker import state_transfer
from swarm.simulation.node import Hardware
from swarm.simulation.values import Violation
from swarm.wire import swarm_pb2 as pb
from tests.support.fault_schedules import (
    FAULTS,
    hasten_moves,
    run_schedule,
    run_to_step,
    small_job,
    small_world,
    step_seconds,
)

SPARSE = {"local_steps": 4, "fragments": 2}
VOLUNTEER = Hardware(is_volunteer=True)


def one_stage(fleet, volunteers=0, steps=40, hardware=None, **config):
    world = small_world(fleet, small_job(1, 6, tied=False), steps, hardware, **SPARSE | config)
    for _ in range(volunteers):
        world.add(VOLUNTEER)
    return world


def finish(world):
    world.run(5000)
    assert world.outcome == out.Finished() and not world.logged(out.RollBack)


def banned(world):
    return [ban.worker for _, ban in world.logged(out.Ban)]


@pytest.mark.parametrize("copies", [False, True])
def test_every_schedule_keeps_the_anchors_equal_and_finishes(monkeypatch, copies):
    if copies:
        hasten_moves(monkeypatch)
    struck = Counter()
    sent = Counter()
    for seed in range(60):
        world, faults = run_schedule(seed, is_brief=seed >= 30, copies=copies, local_steps=3, fragments=1 + seed % 3)
        assert world.outcome == out.Finished(), f"seed {seed}"
        errors = [notice.text for _, notice in world.logged(out.Notice) if "Error: " in notice.text]
        assert all("MemoryError: out of memory in" in error for error in errors), f"seed {seed}"
        struck += faults
        sent += world.sent
    assert set(struck) == set(FAULTS) and sent["Exchange"] and sent["ReceiveState"]


def test_a_joiner_that_misses_a_merge_fails_the_checks(monkeypatch):
    def join():
        world = one_stage(2, steps=60)
        run_to_step(world, 3)
        joiner = world.add(Hardware(bytes_per_second=2e3))  # Its transfer takes several turns.
        finish(world)
        return joiner

    assert len(join().engine.sparse.merged[-1]) == 3
    monkeypatch.setattr(state_transfer, "merge_bucket", lambda *_: None)
    with pytest.raises(Violation, match="different anchors"):
        join()


def test_nobody_waits_for_the_update_of_a_lost_replica(monkeypatch):
    def lose_one():
        world = one_stage(3, steps=12)
        run_to_step(world, 3)
        world.nodes["w3"].send = lambda *_: None
        run_to_step(world, 5)
        world.crash("w3")
        finish(world)
        return [notice.text for _, notice in world.logged(out.Notice) if "nothing has moved" in notice.text]

    def evict_and_go_on(driver, member):
        exchange = driver._exchanges.exchange
        evict(driver, member)
        driver._exchanges.exchange = exchange

    assert not lose_one()
    evict = StepDriver.evict
    monkeypatch.setattr(StepDriver, "evict", evict_and_go_on)
    assert lose_one()


def test_the_exchange_hides_behind_the_compute_until_the_link_is_too_slow_for_it():
    def seconds(bytes_per_second):
        world = one_stage(2, steps=12, hardware=Hardware(bytes_per_second=bytes_per_second))
        finish(world)
        assert len(world.nodes["w1"].engine.sparse.merged) == 6
        return sum(step_seconds(world))

    assert seconds(30) == pytest.approx(seconds(1e9), rel=0.01)  # An update takes 1.3 s of a turn's 1.8.
    assert seconds(10) > 2 * seconds(1e9)


@pytest.mark.parametrize("fleet", [0, 1])
def test_a_huge_update_is_scaled_down_and_an_opposed_one_left_out(fleet):
    world = one_stage(fleet, volunteers=3 - fleet, steps=4 * MAX_OPPOSED)
    honest = world.nodes["w1"].engine.sparse
    cheat = world.nodes["w3"].engine.sparse
    run_to_step(world, 4)
    shares = [1 / 7, 2 / 7, 4 / 7]  # The simulator's microbatches have 1, 2, 4... targets.
    assert honest.merged[-1] == pytest.approx(shares)
    cheat.value = 1e6
    run_to_step(world, 8)
    assert honest.merged[-1] == pytest.approx([*shares[:2], NORM_BOUND * shares[2]])
    cheat.value = -1.0
    run_to_step(world, 12)
    assert honest.merged[-1] == pytest.approx([1 / 3, 2 / 3]) and not banned(world)
    finish(world)
    assert banned(world) == ["w3"]


def test_a_fleet_replica_bounds_a_volunteer_that_is_fast_enough_to_take_the_whole_batch():
    world = one_stage(1, volunteers=1, steps=12, hardware=Hardware(pace=50))
    world.nodes["w2"].engine.sparse.value = 1e6
    finish(world)
    assert 1 < sum(world.nodes["w1"].engine.sparse.merged[-1]) < NORM_BOUND


def test_a_volunteer_cannot_silence_another_by_a_false_norm():
    world = one_stage(0, volunteers=2, steps=12)
    liar = world.nodes["w2"].engine.sparse
    liar.value = 3.0
    compare = liar.compare

    def inflate_the_other(bucket, data):
        true = compare(bucket, data)
        return true._replace(squared_norm=1e30) if true.squared_norm == 1 else true

    liar.compare = inflate_the_other
    finish(world)
    assert any("disagree about the update" in notice.text for _, notice in world.logged(out.Notice))
    assert all(value > 0.01 for values in liar.merged for value in values)


def test_two_volunteers_that_are_opposed_are_both_kept():
    world = one_stage(0, volunteers=2, steps=4 * MAX_OPPOSED)
    world.nodes["w2"].engine.sparse.value = -1.0
    finish(world)
    assert not banned(world) and world.nodes["w1"].engine.sparse.merged[-1] == pytest.approx([1 / 3, -2 / 3])


def test_a_volunteer_that_sends_replicas_different_updates_is_removed_before_any_merge():
    world = one_stage(2, volunteers=1, steps=12)
    cheat = world.nodes["w3"]
    send = cheat.send

    def two_faced(peer, message, payload):
        if peer.id == "w2" and isinstance(message, pb.SparseUpdate):
            message = pb.SparseUpdate.FromString(message.SerializeToString())
            message.data = message.data[:24] + b"\x7f" + message.data[25:]
        send(peer, message, payload)

    run_to_step(world, 4)
    cheat.send = two_faced
    finish(world)
    assert banned(world) == ["w3"]


def test_a_volunteers_gradient_that_is_not_finite_stops_nobody_else():
    world = one_stage(1, volunteers=1, steps=12)
    run_to_step(world, 4)
    world.nodes["w2"].engine._squared_norm = lambda: float("nan")
    finish(world)
    notices = [notice.text for _, notice in world.logged(out.Notice)]
    assert banned(world) == ["w2"] and sum("skips a step" in text for text in notices) == MAX_NOT_FINITE
    assert not any(step.skipped for _, step in world.logged(out.Stepped))


def test_a_fleet_worker_writes_the_checkpoint_though_it_joined_last():
    world = one_stage(0, volunteers=1, steps=12)
    run_to_step(world, 4)
    joiner = world.add(Hardware())
    saves = []
    save = joiner.engine.save
    joiner.engine.save = lambda command: saves.append(command.step) or save(command)
    finish(world)
    assert saves == [12] and world._checkpoint.progress.updates == 8  # Its optimizer began at step 5.
