"""Placement, routes and budgets, without tensors."""

import itertools
import random

import pytest

from swarm.scheduling import decisions as out
from swarm.scheduling.ranges import gaps
from swarm.scheduling.serving.placement import SpanAssignment, next_move, place, throughputs
from swarm.scheduling.serving.routing import SpanCost, cheapest_route
from swarm.scheduling.serving.scheduler import ServingScheduler
from swarm.wire import access_pb2 as access
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.worker.serving.memory_budget import IDLE_SECONDS, Allocation, MemoryBudget
from swarm.worker.serving.refusals import RequestRefused


def settle(blocks, workers):
    """Makes every move, and checks that none leaves a served block without a replica."""
    for count in range(200):
        if (move := next_move(blocks, workers)) is None:
            return count
        served = set().union(*(h.held for h in workers))
        worker = move.holder
        assert len(move.span) == len(worker.span) and move.span.start >= 0 and move.span.stop <= blocks
        assert served <= set(worker.held).intersection(move.span).union(*(h.held for h in workers if h is not worker))
        worker.span = worker.held = move.span
    pytest.fail("the workers never come to rest")


def test_any_workers_with_enough_memory_come_to_cover_the_model():
    repaired = 0
    for seed in range(1500):
        rng = random.Random(seed)
        workers = []
        blocks = rng.randint(1, 24)
        for _ in range(rng.randint(1, 7)):
            length = rng.randint(1, max(1, blocks // rng.randint(1, 4)))
            span = range(first := rng.randint(0, blocks - length), first + length)
            workers.append(SpanAssignment(length, rng.choice([1, 1, 3, 10]), span, span))
        had_gaps = gaps(blocks, (h.span for h in workers))
        before = min(throughputs(blocks, workers))
        settle(blocks, workers)
        assert min(throughputs(blocks, workers)) >= before
        if sum(worker.capacity for worker in workers) >= blocks:
            assert not gaps(blocks, (worker.span for worker in workers)), seed
            repaired += bool(had_gaps)
    assert repaired > 300


def test_spans_follow_memory_and_speed():
    fast = SpanAssignment(4, 10, range(4), range(4))
    slow = SpanAssignment(4, 1, range(4, 8), range(4, 8))
    assert place(8, 4, [fast, slow]) == range(4, 8) and place(8, 100, []) == range(8)
    spare = SpanAssignment(4, 5, range(4), range(4))
    assert settle(8, [fast, slow, spare]) == 1 and min(throughputs(8, [fast, slow, spare])) >= 5 / 4


def test_routes_are_the_cheapest():
    for seed in range(300):
        rng = random.Random(seed)
        spans = [range(*sorted(rng.sample(range(6), 2))) for _ in range(4)]
        costs = {str(n): SpanCost(str(n), span, rng.random(), rng.random()) for n, span in enumerate(spans)}

        def cost(workers, costs=costs):
            return sum(
                costs[w].hop_seconds + costs[w].block_seconds * len(list(run)) for w, run in itertools.groupby(workers)
            )

        ways = list(
            itertools.product(*([w for w, span_cost in costs.items() if block in span_cost.span] for block in range(5)))
        )
        route = cheapest_route(range(5), list(costs.values()))
        assert (route is None) == (not ways)
        if route:
            workers = tuple(hop.worker for hop in route for _ in hop.span)
            assert workers in ways and cost(workers) == pytest.approx(min(map(cost, ways)))


class SimulatedSwarm:
    def __init__(self, blocks, prefill_workers=0):
        self.scheduler = ServingScheduler(blocks, out.SchedulerConfig(prefill_workers=prefill_workers))
        self.now = 0.0
        self.log = []
        self.alive = {}

    def join(self, id, capacity, span=None, is_volunteer=False, offload=""):
        self.alive[id] = 0
        machine = pb.Machine(peer=access.Peer(id=id), capacity=capacity, is_volunteer=is_volunteer, offload=offload)
        self.scheduler.at(self.now).report(id, pb.Hello(machine=machine, span=span))

    def run(self, seconds):
        for _ in range(int(seconds * 10)):
            self.now += 0.1
            for id, sessions in self.alive.items():
                self.scheduler.at(self.now).report(id, pb.Heartbeat(load=sv.Occupancy(sessions=sessions)))
            self.scheduler.at(self.now).tick()
            for decision in self.scheduler.take():
                self.log.append(decision)
                if isinstance(decision, out.Send) and isinstance(decision.command, sv.Span):
                    self.scheduler.report(
                        decision.worker, sv.SpanLoaded(span=decision.command, load={"block_seconds": 1})
                    )

    def states(self):
        return {d.machine.peer.id: (d.state, d.blocks) for d in self.log if isinstance(d, out.WorkerChanged)}

    def kill(self, id):
        del self.alive[id]
        self.scheduler.disconnected(id)

    def pool(self, is_prefill):
        """The blocks of its active workers, as the cluster map has them."""
        latest = {d.machine.peer.id: d for d in self.log if isinstance(d, out.WorkerChanged)}
        active = {id: d for id, d in latest.items() if d.state == "active"}
        return {id: range(*d.blocks[0]) for id, d in active.items() if d.is_prefill == is_prefill}

    def loads(self):
        return sum(isinstance(d, out.Send) and isinstance(d.command, sv.Span) for d in self.log)

    def notices(self):
        return [d.text for d in self.log if isinstance(d, out.Notice)]


def swarm_of(ids, blocks=4, capacity=2, **options):
    swarm = SimulatedSwarm(blocks, **options)
    for id in ids:
        swarm.join(id, capacity)
    swarm.run(5)
    return swarm


def test_quick_workers_cover_what_they_can_and_those_that_offload_cover_the_rest():
    covered_by_quick = 0
    for seed in range(30):
        rng = random.Random(seed)
        blocks = rng.randint(4, 16)
        swarm = SimulatedSwarm(blocks)
        capacities = {f"quick{n}": rng.randint(1, blocks // 2) for n in range(rng.randint(1, 4))}
        capacities |= {f"slow{n}": rng.randint(blocks // 2, blocks) for n in range(rng.randint(1, 2))}
        for id in rng.sample(sorted(capacities), len(capacities)):
            first = rng.randint(0, blocks - capacities[id])
            span = rng.choice([None, sv.Span(first=first, end=first + capacities[id])])
            swarm.join(id, capacities[id], span, offload="disk" if id.startswith("slow") else "")
        swarm.run(100)
        loads = swarm.loads()
        swarm.run(40)
        assert swarm.loads() == loads, seed
        spans = swarm.pool(False)
        quick = [span for id, span in spans.items() if id.startswith("quick")]
        if sum(map(len, quick)) >= blocks:
            assert not gaps(blocks, quick), seed
            covered_by_quick += 1
        if sum(capacities.values()) >= blocks:
            assert not gaps(blocks, spans.values()), seed
    assert covered_by_quick > 5


def test_a_newcomer_takes_the_blocks_that_only_an_offloading_worker_holds():
    swarm = SimulatedSwarm(4)
    swarm.join("quick", 2, sv.Span(first=0, end=2))
    for id in ("slow", "also slow"):
        swarm.join(id, 2, sv.Span(first=2, end=4), offload="host")
    swarm.run(1)
    swarm.join("new", 2)
    swarm.run(1)
    assert swarm.pool(False)["new"] == range(2, 4)


def test_the_only_quick_worker_does_not_leave_decoding_to_one_that_offloads():
    swarm = SimulatedSwarm(4, prefill_workers=1)
    swarm.join("slow", 4, is_volunteer=True, offload="disk")
    swarm.run(5)
    swarm.join("quick", 4)
    swarm.run(60)
    assert not swarm.pool(True)


def test_prefill_workers_copy_the_decoding_spans_and_load_once():
    swarm = swarm_of("abcdef", blocks=30, capacity=16, prefill_workers=2)
    swarm.run(60)
    assert sorted(swarm.pool(True).values(), key=min) == [range(16), range(14, 30)]
    assert set(swarm.pool(False).values()) == {range(16), range(14, 30)}
    assert swarm.loads() == 6 and not swarm.notices()


@pytest.mark.parametrize("loss", ["kill", "drain"])
def test_a_prefill_worker_stands_in_for_a_lost_decoder_and_the_replacement_prefills(loss):
    swarm = swarm_of("abcd", prefill_workers=2)
    span = swarm.pool(False)["b"]
    (twin,) = (id for id, held in swarm.pool(True).items() if held == span)
    swarm.kill("b") if loss == "kill" else swarm.scheduler.drain("b")
    swarm.run(0.1)
    assert swarm.pool(False)[twin] == span and len(swarm.pool(True)) == 1
    swarm.join("e", 2)
    swarm.run(60)
    assert swarm.pool(True)["e"] == span and len(swarm.pool(True)) == 2 and swarm.loads() == 5


def test_volunteers_never_prefill_but_free_the_fleet_to():
    swarm = swarm_of("ab", prefill_workers=2)
    swarm.run(20)
    assert not swarm.pool(True) and [text[:34] for text in swarm.notices()] == ["no prefill worker holds blocks 0-3"]
    for id in "vwx":
        swarm.join(id, 2, is_volunteer=True)
    swarm.run(1)
    assert set(swarm.pool(True)) == {"a", "b"}


def test_a_restarted_coordinator_gives_the_idle_twins_their_role_back_without_a_move():
    swarm = SimulatedSwarm(4, prefill_workers=2)
    for id, first in zip("abcdef", (0, 0, 0, 2, 2, 2), strict=True):
        swarm.join(id, 2, sv.Span(first=first, end=first + 2))
    swarm.alive |= dict.fromkeys("acde", 5)
    swarm.run(60)
    assert swarm.pool(True) == {"b": range(2), "f": range(2, 4)} and swarm.loads() == 6


def test_decoding_is_covered_first_whoever_comes_and_goes():
    aligned = 0
    for seed in range(60):
        rng = random.Random(seed)
        blocks = rng.randint(2, 12)
        swarm = SimulatedSwarm(blocks, prefill_workers=rng.randint(1, 3))
        sizes = [rng.randint(1 + blocks // 4, blocks) for _ in range(rng.randint(1, 2))]
        capacities = {}
        for number in range(12):
            if len(swarm.alive) > 1 and rng.random() < 0.3:
                swarm.kill(rng.choice(list(swarm.alive)))
            else:
                id = f"{rng.choice('wwwv')}{number}"
                capacities[id] = rng.choice(sizes)
                swarm.join(id, capacities[id], is_volunteer=id[0] == "v")
            swarm.run(rng.choice([0.2, 2]))
            assert set().union(*swarm.pool(True).values()) <= set().union(*swarm.pool(False).values()), seed
        swarm.run(75)
        loads = swarm.loads()
        swarm.run(36)
        assert swarm.loads() == loads, seed
        decoding = swarm.pool(False).values()
        assert not gaps(blocks, decoding) or sum(map(capacities.get, swarm.alive)) < blocks, seed
        assert not any(id[0] == "v" for id in swarm.pool(True))
        if len(set(sizes)) == 1:
            assert all(span in decoding for span in swarm.pool(True).values()), seed
            aligned += len(swarm.pool(True))
    assert aligned > 30


def test_a_sole_replica_drains_for_the_grace_and_a_replaced_one_until_its_sessions_move():
    swarm = SimulatedSwarm(4)
    for id in "ab":
        swarm.join(id, 2)
    swarm.run(1)
    swarm.alive["a"] = 1
    for id in "ab":
        swarm.scheduler.drain(id)
    swarm.run(10)
    swarm.join("c", 2)
    swarm.run(2)
    assert [state for state, _ in swarm.states().values()] == ["draining", "draining", "active"]
    swarm.alive["a"] = 0
    swarm.run(0.2)
    assert [state for state, _ in swarm.states().values()] == ["left", "draining", "active"]
    swarm.run(25)
    assert swarm.states()["b"][0] == "left" and out.Notice("waiting for workers to hold blocks 2-3") in swarm.log


def test_a_restarted_coordinator_moves_nobody_while_its_workers_return():
    swarm = SimulatedSwarm(4)
    for id in "ab":
        swarm.join(id, 2, sv.Span(first=2, end=4))
    swarm.run(2)
    swarm.join("c", 2, sv.Span(first=0, end=2))
    swarm.run(60)
    assert [blocks for _, blocks in swarm.states().values()] == [[(2, 4)], [(2, 4)], [(0, 2)]]
    del swarm.alive["c"]
    swarm.run(4)
    assert swarm.states()["c"][0] == "lost" and not swarm.scheduler.missing


def test_a_load_that_never_ends_is_worked_around():
    swarm = SimulatedSwarm(4)
    swarm.join("a", 2)
    swarm.run(0.2)
    swarm.join("stuck", 2)
    swarm.scheduler.take()
    swarm.join("b", 2)
    swarm.run(100)
    assert swarm.scheduler.missing == [range(2, 4)]
    swarm.run(30)
    assert not swarm.scheduler.missing


def test_optional_and_idle_allocations_are_evicted_but_only_if_that_is_enough():
    now = [0.0]
    dropped = []
    budget = MemoryBudget(100, lambda: now[0])
    for name, is_optional in (("cache", False), ("graph", True)):
        budget.hold(Allocation(40, lambda name=name: dropped.append(name), is_optional))
    for size, cause in ((101, sv.Refusal.TOO_LARGE), (61, sv.Refusal.FULL)):
        with pytest.raises(RequestRefused) as refusal:
            budget.make_room(size)
        assert refusal.value.cause == cause and not dropped
    budget.make_room(60)
    now[0] += IDLE_SECONDS + 1
    budget.make_room(61)
    assert dropped == ["graph", "cache"] and budget.used == 0
