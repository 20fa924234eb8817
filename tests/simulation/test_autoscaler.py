"""The autoscaler, with the real scheduler and cluster view, on virtual time."""

import itertools
import random

import pytest

from swarm.cli.serve import worker_range
from swarm.coordinator.cluster_view import ClusterView
from swarm.errors import InputError
from swarm.scheduling import decisions as out
from swarm.scheduling.serving.autoscaler import Autoscaler, ScalingConfig
from swarm.settings import ServeSettings, parse_section
from swarm.wire import serving_pb2 as sv
from tests.simulation.test_span_placement import SimulatedSwarm


class ScaledSwarm(SimulatedSwarm):
    """A worker is full with 10 requests, and comes 8 s after it is asked for, if one of the `nodes` is free."""

    def __init__(self, bounds, blocks=4, capacity=2, nodes=99, **options):
        super().__init__(blocks, **options)
        self.autoscaler = Autoscaler(blocks, ScalingConfig(*bounds, requests_per_worker=10, shrink_after=30), 0)
        self.view = ClusterView(blocks)
        self.capacity = capacity
        self.nodes = nodes
        self.pending = [0.0] * bounds[0]
        self.ids = (f"w{number}" for number in itertools.count())
        self.resizes = []
        self.uncovered = 0

    def load(self, seconds, running=0, waiting=0, sdk=0, cache=0.0):
        """`cache` is in whole KV caches of one worker. The replicas of a span share the load evenly."""
        for _ in range(seconds):
            while self.pending and self.pending[0] <= self.now and len(self.alive) < self.nodes:
                self.pending.pop(0)
                self.join(next(self.ids), self.capacity)
            seen = len(self.log)
            self.run(1)
            for decision in self.log[seen:]:
                self.view.note(decision)
                if isinstance(decision, out.WorkerChanged) and decision.state == "left":
                    del self.alive[decision.machine.peer.id]
            self.uncovered += bool(self.scheduler.missing)
            decoders = self.pool(False)
            for id, span in decoders.items():
                twins = list(decoders.values()).count(span)
                share = sv.Occupancy(
                    users=(running + sdk) // twins, cache_used=int(100 * cache / twins), cache_size=100
                )
                self.view.note_load(id, share)
            if resize := self.autoscaler.observe(self.now, self.view.members.values(), waiting, running):
                self.carry_out(resize)
        return [resize.size for resize in self.resizes]

    def carry_out(self, resize):
        self.resizes.append(resize)
        fleet = [id for id in self.alive if id[0] == "w"]
        self.pending = (self.pending + [self.now + 8] * resize.size)[: max(0, resize.size - len(fleet))]
        for id in [id for id in fleet if id not in resize.keep][: max(0, len(fleet) - resize.size)]:
            self.scheduler.drain(id)

    def replicas(self):
        return [sum(block in span for span in self.pool(False).values()) for block in range(self.view.blocks)]


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        ({"running": 2, "waiting": 3}, "3 request(s) are waiting"),
        ({"running": 15}, "the workers of blocks 0-3 are full"),
        ({"sdk": 15}, "the workers of blocks 0-3 are full"),
        ({"running": 1, "cache": 0.95}, "the workers of blocks 0-3 are full"),
    ],
)
def test_each_kind_of_load_adds_a_replica_of_every_block_and_calm_takes_it_away(load, reason):
    swarm = ScaledSwarm((2, 8))
    assert swarm.load(17, **load) == [4] and swarm.replicas() == [2] * 4
    assert swarm.resizes[0].reason == f"growing from 2 to 4 worker(s): {reason}"
    assert swarm.load(20) == [4]
    assert swarm.load(100) == [4, 2] and swarm.replicas() == [1] * 4 and not swarm.uncovered


def test_short_bursts_add_no_worker_and_short_lulls_take_none():
    swarm = ScaledSwarm((2, 8))
    for _ in range(10):
        swarm.load(4, running=50, waiting=50)
        assert swarm.load(2) == []
    swarm.load(20, running=15)
    for _ in range(4):
        swarm.load(25)
        assert swarm.load(2, running=15) == [4]


def test_a_flood_doubles_the_fleet_up_to_its_maximum():
    assert ScaledSwarm((2, 13)).load(90, running=500) == [4, 8, 13]


def test_workers_that_get_no_node_stop_the_growth_and_are_withdrawn():
    swarm = ScaledSwarm((2, 8), nodes=2)
    assert swarm.load(60, running=500) == [4]
    assert swarm.load(60, running=9) == [4]
    assert swarm.load(40) == [4, 2] and not swarm.pending and swarm.replicas() == [1] * 4


def test_a_minimum_that_cannot_hold_the_model_is_exceeded_for_good():
    swarm = ScaledSwarm((1, 8), blocks=6)
    assert swarm.load(120) == [3] and swarm.replicas() == [1] * 6


def test_volunteers_and_prefill_workers_are_never_drained():
    swarm = ScaledSwarm((4, 8), prefill_workers=2)
    assert swarm.load(20, running=15) == [6]
    prefill = swarm.pool(True)
    for id in ("v0", "v1"):
        swarm.join(id, 2, is_volunteer=True)
    assert swarm.load(100) == [6, 4]
    assert len(prefill) == 2 and swarm.pool(True) == prefill and {"v0", "v1"} <= swarm.pool(False).keys()


def test_any_steady_load_is_met_and_then_nothing_changes():
    shrinks = 0
    for seed in range(10):
        rng = random.Random(seed)
        capacity = rng.randint(1, 3)
        route = rng.randint(1, 3)
        swarm = ScaledSwarm((route, 6 * route), blocks=capacity * route, capacity=capacity)
        for _ in range(2):
            running = rng.choice([0, rng.randint(1, 60)])
            counts = swarm.load(80, running=running)
            assert swarm.load(35, running=running) == counts, seed
            assert all(running / 10 <= count < max(2, running / 6 + 1) for count in swarm.replicas()), seed
        assert not swarm.uncovered
        shrinks += sum("shrinking" in resize.reason for resize in swarm.resizes)
    assert shrinks


@pytest.mark.parametrize(
    ("workers", "options", "message"),
    [
        *((text, {}, "a number, or MIN:MAX") for text in ("-1", "2:", ":2", "1:2:3", "many", "1.5")),
        *((text, {}, "MIN from 1 to MAX") for text in ("0:2", "3:2")),
        ("1:5000", {}, "4096"),
        ("2", {"shrink_after": 5}, "need --workers MIN:MAX"),
        ("2:8", {"prefill_workers": 2}, "leave some to decode"),
        ("2", {"prefill_workers": 3}, "at most 2"),
    ],
)
def test_bad_bounds_are_refused(workers, options, message):
    with pytest.raises(InputError, match=message):
        parse_section(ServeSettings, {"model": "m", **worker_range(workers), **options})


def test_a_volunteer_that_offloads_replaces_none_of_the_fleet():
    swarm = ScaledSwarm((1, 4))
    swarm.join("v", 4, is_volunteer=True, offload="disk")
    assert swarm.load(120) == [2]
