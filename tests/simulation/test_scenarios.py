"""Single behaviours of the scheduler, as scenarios on virtual time."""

import itertools
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import SchedulerConfig, StepSpec
from swarm.scheduling.training.cluster_state import ClusterState, Member, WorkerHistory
from swarm.scheduling.training.placement import first_placement
from swarm.scheduling.training.planning.cost_model import ModelCosts, ParameterBytes, PartSize
from swarm.scheduling.training.planning.layout import best_layout, what_would_fit
from swarm.scheduling.training.planning.search import WorkerSpec
from swarm.scheduling.training.step.dispatch import MicrobatchTracker
from swarm.scheduling.training.step.optimizer_shards import assign_shards
from swarm.scheduling.training.worker.state_machine import WorkerProtocol
from swarm.simulation.node import Hardware
from swarm.simulation.replay import Scenario
from swarm.simulation.world import World
from swarm.wire import swarm_pb2 as pb
from tests.support.fault_schedules import run_to_step, small_job, small_world, step_seconds


def model_of(seconds, head=0.0):
    blocks = tuple(PartSize(str(n), 1 << 20) for n in range(len(seconds)))
    return ModelCosts((), blocks, (), (), tuple(seconds), head, (0,) * len(seconds), 0, ParameterBytes(1))


@given(st.lists(st.integers(1, 9), min_size=4, max_size=8), st.integers(0, 20), st.integers(1, 4))
@settings(derandomize=True, deadline=None, database=None)
def test_no_cut_has_a_cheaper_slowest_stage(seconds, head, stages):
    model = model_of(seconds, head)
    blocks = len(seconds)
    cuts = ([0, *inner, blocks] for inner in itertools.combinations(range(1, blocks), stages - 1))
    best = min(max(model.seconds(*span) for span in itertools.pairwise(cut)) for cut in cuts)
    assert max(best_layout(model, stages, [WorkerSpec(1 << 40)] * stages, pb.Partition()).seconds) == best


def test_stages_are_sized_to_memory():
    model = model_of([1] * 8)
    assert [end - first for first, end in best_layout(model, 3, [WorkerSpec(3 << 20)] * 5, pb.Partition()).spans] == [
        2,
        3,
        3,
    ]
    assert best_layout(model, 2, [WorkerSpec(2 << 20), WorkerSpec(6 << 20)], pb.Partition()).spans == [(0, 6), (6, 8)]
    assert best_layout(model, 2, [WorkerSpec(3 << 20)] * 2, pb.Partition()) is None
    assert re.search(r"need 4\.0 MiB a worker.*stages: 3 and 3 workers", what_would_fit(model, 2, [3 << 20] * 2))
    assert "one block a stage, a worker needs 1.0 MiB" in what_would_fit(model, 2, [1 << 19] * 2)


def changes(world, text):
    return [changed for _, changed in world.logged(out.WorkerChanged) if text in f"{changed.state} {changed.reason}"]


def notices(world, text):
    return [notice for _, notice in world.logged(out.Notice) if text in notice.text]


def replicas(world):
    latest = {changed.machine.peer.id: changed for _, changed in world.logged(out.WorkerChanged)}
    stages = world.job.layout.spans
    return [[id for id, changed in latest.items() if span in changed.blocks] for span in stages]


def test_work_follows_speed():
    world = small_world(1, small_job(1, 16), hardware=Hardware())
    world.add(Hardware(pace=3))
    world.run(1000)
    assert step_seconds(world)[-1] == pytest.approx(12 * 0.3, rel=0.02)


def test_routes_are_rewired_at_random():
    routes = set()

    class Watching(WorkerProtocol):
        def _accept(self, route, hidden):
            routes.add(tuple(hop.peer.id for hop in route.hops))
            return super()._accept(route, hidden)

    world = small_world(0)
    world._protocol_type = Watching
    for _ in range(4):
        world.add(Hardware())
    world.run(1000)
    assert len(routes) == 4


def test_a_sudden_stragglers_unstarted_work_moves_and_it_is_not_evicted():
    world = small_world(2, small_job(1, 8), hardware=Hardware())
    run_to_step(world, 2)
    world.nodes["w1"].slowdown = 20
    run_to_step(world, 4)
    assert world.sent["Release"] and not changes(world, "lost")
    assert max(step_seconds(world)[2:]) < 0.7 * 4 * 20 * 0.3


def test_a_busy_link_is_not_a_dead_one():
    world = small_world(2, steps=2, hardware=Hardware(bytes_per_second=50))
    world.run(10_000)
    assert min(step_seconds(world)) > 60 and world.sent["Forward"] == 12 and not changes(world, "lost")


def test_workers_move_to_the_bottleneck_once():
    world = small_world(6, small_job(2, 24), steps=80)
    world.network_faults.compute_noise = 0.3
    run_to_step(world, 2)
    for worker in replicas(world)[0][:2]:
        world.crash(worker)
    world.run(10_000)
    assert [len(stage) for stage in replicas(world)] == [2, 2] and len(changes(world, "moves")) == 1


def test_a_worker_does_not_move_to_a_stage_that_it_has_no_room_for():
    job = small_job(3, 24)
    world = small_world(2, job, steps=20, hardware=Hardware())
    for _ in range(4):
        world.add(Hardware(memory=job.layout.memory([1])))
    world.run(10_000)
    assert world.outcome == out.Finished() and [len(stage) for stage in replicas(world)] == [1, 4, 1]


def test_a_lone_worker_shares_out_its_stages_as_others_arrive():
    world = small_world(1, small_job(4), steps=math.inf)
    for expected in ([2, 2], [1, 1, 2], [1, 1, 1, 1]):
        world.add(Hardware()) and run_to_step(world, len(step_seconds(world)) + 6)
        held = [worker for stage in replicas(world) for worker in stage]
        assert len(expected) > 2 or len(held) == 4
        assert sorted(map(held.count, set(held))) == expected


def test_a_joiner_on_a_hopeless_link_is_turned_away():
    world = small_world(2, small_job(2, 2, seconds=0.01), steps=400, pause=2)
    run_to_step(world, 1)
    world.add(Hardware(bytes_per_second=100))
    world.run(10_000)
    assert world.outcome == out.Finished() and notices(world, "too slow to catch up") and max(step_seconds(world)) < 4


def test_a_new_coordinator_finishes_a_commit_that_only_some_applied():
    world = small_world(2)
    run_to_step(world, 2)
    world.clock.run(math.inf, lambda: world.sent["Reduce"] == 6)
    late = world.nodes["w2"]
    late.command = lambda command, send=late.command: isinstance(command, pb.Update) or send(command)
    run_to_step(world, 3)
    world.crash_coordinator()
    del late.command
    world.start_coordinator()
    world.run(1000)
    assert [step.step for _, step in world.logged(out.Stepped)] == list(range(1, 9)) and world.sent["Load"] == 2


def test_a_worker_obeys_no_older_coordinator():
    node = small_world(1).nodes["w1"]
    for generation, is_obeyed in ((3, True), (2, False)):
        node._protocol.hello()
        node._protocol.command(pb.Welcome(generation=generation))
        node._protocol.command(pb.Release(route=generation << 32, microbatch=generation))
        assert isinstance(node._outbox[-1][1], pb.Released) == is_obeyed


def test_a_preemption_too_sudden_for_a_checkpoint_rolls_back():
    for notice, steps_done in ((30, 8), (0.01, 10)):
        world = small_world(2, save_every=3)
        run_to_step(world, 5)
        for worker in list(world.nodes):
            world.drain(worker, notice)
        world.clock.after(40, world.add, Hardware())
        world.run(1000)
        assert world.outcome == out.Finished() and len(world.logged(out.RollBack)) == 1
        assert len(step_seconds(world)) == steps_done


def test_a_slow_store_does_not_stall_training_and_checkpoints_follow_the_clock():
    job = small_job(2, 2)
    slow = small_world(2, type(job)(**vars(job) | {"store_bytes_per_second": 500}), steps=100, save_every=5)
    slow.run(10_000)
    assert notices(slow, "is put off") and max(step_seconds(slow)) < 1.1 * min(step_seconds(slow))
    timed = small_world(2, job, steps=100, save_seconds=20)
    timed.run(10_000)
    gaps = [b - a for (a, _), (b, _) in itertools.pairwise(timed.logged(out.Publish)[:-1])]
    assert gaps and all(20 <= gap < 22 for gap in gaps)


def test_a_stage_left_with_one_holder_is_checkpointed_before_the_next_loss():
    world = small_world(4, steps=200)
    run_to_step(world, 150)
    first, second = replicas(world)[0]
    world.crash(first)
    world.clock.after(3, world.crash, second)
    world.run(10_000)
    assert world.outcome == out.Finished() and world.logged(out.RollBack) and len(step_seconds(world)) < 205


def test_every_wait_ends():
    deserted = small_world(2, wait=100)
    run_to_step(deserted, 1)
    for worker in list(deserted.nodes):
        deserted.crash(worker, is_noticed=False)
    deserted.run(1000)
    assert notices(deserted, "to come back") and "gave up after waiting 100 s for workers" in deserted.outcome.reason

    storeless = small_world(2)
    storeless.store_down_until = math.inf
    storeless.run(1000)
    assert "the last checkpoint cannot be written" in storeless.outcome.reason


@pytest.mark.parametrize(("stages", "workers"), [(1, 3), (2, 2)])
def test_a_worker_that_keeps_failing_hands_over_and_is_replaced(stages, workers):
    world = small_world(workers, small_job(stages), steps=12)
    run_to_step(world, 1)
    world.nodes["w1"].engine.forward = lambda *_, **__: 1 / 0
    world.run(1000)
    assert world.outcome == out.Finished() and not world.logged(out.RollBack)
    assert [discard.worker for _, discard in world.logged(out.Replace)] == ["w1"]


def test_losing_nearly_everyone_at_once_is_no_crash_loop():
    world = small_world(16)
    run_to_step(world, 2)
    for worker in [worker for stage in replicas(world) for worker in stage[1:]]:
        world.crash(worker)
    world.run(1000)
    assert world.outcome == out.Finished() and len(changes(world, "lost")) == 14 and not world.logged(out.RollBack)


def test_a_step_that_kills_every_time_ends_the_run():
    world = small_world(1, small_job(1))
    while not world.outcome:
        run_to_step(world, len(step_seconds(world)) + 2)
        world.crash(*world.nodes)
        world.add(Hardware())
    assert "10 rollbacks without getting past step 2" in world.outcome.reason


@pytest.mark.parametrize("address", ["", "yonder:1"], ids=["relayed", "slow link"])
def test_a_replica_that_is_hard_to_reach_gets_less_work(address):
    scenario = Scenario(stages=2, tokens_per_step=32 * Scenario.tokens_per_microbatch)
    world = World(scenario.job(), SchedulerConfig(), 0)
    for _ in range(4):
        world.add(scenario.hardware)
    world.run(60)
    cluster = world.scheduler._cluster
    direct, slow = cluster.replicas[0].values()
    seconds = cluster.seconds(direct)
    direct.machine.byte_seconds = 0
    direct.peer.address = "there:1"
    slow.peer.address = address
    slow.machine.byte_seconds = (3 if address else 1) * seconds / cluster.layout.model.boundary_bytes
    step = MicrobatchTracker(cluster, StepSpec(16, 1))
    step.dispatch()
    assert [len(step._owned[member]) for member in (direct, slow)] == [12, 4]


@pytest.mark.parametrize("nodes", ["aabb", "abab", "aabc", "bcaa", "baca", "aaabbb", "aabbcc", "abcabc"])
def test_a_stages_holders_are_on_different_nodes(nodes):
    cluster = ClusterState(1, SchedulerConfig(), 0)
    cluster.layout = best_layout(model_of([1] * 6), len(nodes) // 2, [WorkerSpec(1 << 40)] * len(nodes), pb.Partition())
    machines = [pb.Machine(peer={"id": f"w{n}"}, node=node, memory=1 << 40) for n, node in enumerate(nodes)]
    placed = first_placement(cluster, [Member(pb.Hello(machine=machine), WorkerHistory()) for machine in machines])
    for stage in cluster.layout.stages:
        assert len({member.node for member, stages in placed.items() if stages == (stage,)}) == 2


@pytest.mark.parametrize("nodes", ["aaaa", "aabb", "aaab", "aabbcc", "aaaabbbb", "abcde"])
def test_a_shards_keepers_are_on_different_nodes_and_stay(nodes):
    cluster = ClusterState(1, SchedulerConfig(), 0)
    cluster.layout = best_layout(model_of([1]), 1, [WorkerSpec(1 << 40)], pb.Partition(shards=[1]))
    machines = [pb.Machine(peer={"id": f"w{n}"}, node=node, memory=1 << 40) for n, node in enumerate(nodes)]
    replicas = {Member(pb.Hello(machine=machine), WorkerHistory()): [0] for machine in machines}
    deals = []
    for _ in range(3):
        deals.append((dealt := assign_shards(cluster, 0, replicas)).masks())
        for member, mask in deals[-1].items():
            member.shard_masks = {0: mask}
    assert (
        deals[1] == deals[2] and max(mask.bit_count() for mask in deals[2].values()) <= math.ceil(48 / len(nodes)) + 1
    )
    assert sum(a.node != b.node for a, b in zip(*dealt, strict=True)) == {"aaaa": 0, "aaab": 13}.get(nodes, 24)


def test_a_shard_whose_keepers_both_leave_is_checkpointed_at_once():
    world = small_world(4, small_job(1, 80, seconds=2, is_sharded=True), steps=4)
    run_to_step(world, 2)
    for worker in replicas(world)[0][:3]:
        world.drain(worker, 10)
    world.run(10_000)
    assert world.outcome == out.Finished() and world.logged(out.RollBack) and len(step_seconds(world)) == 4


@pytest.mark.parametrize(
    ("devices", "magnifies_rounding", "is_resynced"), [("ab", True, True), ("aa", True, False), ("ab", False, False)]
)
def test_unlike_replicas_resynchronise_at_every_step_under_muon(monkeypatch, devices, magnifies_rounding, is_resynced):
    reduces = []
    send = ClusterState.send

    def noting(cluster, member, command):
        if isinstance(command, pb.Reduce) and cluster.state.progress.step < 3:
            reduces.append(command.resync)
        send(cluster, member, command)

    monkeypatch.setattr(ClusterState, "send", noting)
    world = small_world(0, small_job(stages=1), magnifies_rounding=magnifies_rounding, workers_at_most=2)
    for device in devices:
        world.add(Hardware(device=device))
    run_to_step(world, 4)
    assert len(reduces) >= 6 and set(reduces) == {is_resynced}
