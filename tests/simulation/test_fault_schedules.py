"""The protocol under seeded faults, and the checks' own ability to fail."""

from collections import Counter

import pytest

from swarm.errors import InputError
from swarm.scheduling import decisions as out
from swarm.scheduling.training.worker.passes import PassQueue
from swarm.scheduling.training.worker.state_machine import WorkerProtocol
from swarm.simulation.replay import Scenario, replay
from swarm.simulation.trace import Change, read_trace
from swarm.simulation.values import Violation
from swarm.wire import swarm_pb2 as pb
from tests.support.fault_schedules import FAULTS, run_schedule


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 700), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("options", [{}, {"is_sharded": True}, {"local_steps": 3}], ids=["plain", "sharded", "local"])
def test_every_schedule_stays_exact_and_finishes_after_healing(seeds, options):
    struck = Counter()
    sent = Counter()
    logged = Counter()
    for seed in seeds:
        try:
            world, faults = run_schedule(seed, is_brief=seed >= 50, **options)
        except Violation as violation:
            pytest.fail(f"seed {seed}: {violation}")
        assert world.outcome == out.Finished(), f"seed {seed}"
        errors = [notice.text for _, notice in world.logged(out.Notice) if "Error: " in notice.text]
        assert all("MemoryError: out of memory in" in error for error in errors), f"seed {seed}"
        struck = struck + faults
        sent = sent + world.sent
        logged.update(type(decision) for _, decision in world.log)
    assert set(struck) == set(FAULTS)
    assert sent["ReceiveState"] and sent["Leave"] and logged[out.RollBack]
    assert bool(sent["PrepareUpdate"]) == ("is_sharded" in options) and sent["Release"]


@pytest.mark.parametrize("copies", [False, True])
def test_an_update_in_the_backward_pass_never_needs_a_gradient_to_be_sent(copies):
    """The simulated engine objects to any all-reduce, transfer or backup that would read a stage's gradient."""
    sent = Counter()
    rollbacks = 0
    for seed in range(40):
        world, _ = run_schedule(seed, in_backward=True, copies=copies)
        assert world.outcome == out.Finished(), f"seed {seed}"
        sent = sent + world.sent
        rollbacks += len(world.logged(out.RollBack))
    assert rollbacks and bool(sent["SendCopies"]) == copies and not sent["ReceiveState"]


def test_a_seed_replays_identically():
    first, again, other = (repr(run_schedule(seed)[0].log) for seed in (5, 5, 6))
    assert first == again != other


class CountsRepeats(WorkerProtocol):
    class pass_queue_type(PassQueue):
        def _is_uncounted(self, pair):
            return True


class ReducesUnfinishedBuckets(WorkerProtocol):
    class pass_queue_type(PassQueue):
        def unfinished(self, group):
            return super().unfinished(group) / 2


class ReleasesDeferredPasses(WorkerProtocol):
    """It takes a microbatch whose weight gradients are still to come for unstarted."""

    class pass_queue_type(PassQueue):
        def release(self, release):
            counted = self._counted
            self._counted = counted - {(each.route.microbatch, each.route.stage) for each in self._deferred}
            super().release(release)
            self._counted = counted


def with_route(route, change):
    changed = pb.Forward()
    changed.CopyFrom(route)
    change(changed)
    return changed


class IgnoresCommits(WorkerProtocol):
    def _accept(self, route, hidden):
        return super()._accept(with_route(route, lambda r: setattr(r, "commit", self._state.commit)), hidden)


class IgnoresAccumulators(WorkerProtocol):
    def _accept(self, route, hidden):
        own = with_route(route, lambda r: setattr(r.hops[r.stage], "accumulator", self._accumulator))
        return super()._accept(own, hidden)


class ReleasesWithoutRefusing(WorkerProtocol):
    class pass_queue_type(PassQueue):
        def release(self, release):
            super().release(release)
            self._seen.pop((release.microbatch, release.stage), None)


class IgnoresAttempts(WorkerProtocol):
    def _receive(self, message, payload):
        if (
            isinstance(message, pb.Contribution | pb.Sum)
            and self._all_reduce
            and message.attempt < self._all_reduce.attempt
        ):
            message = type(message).FromString(message.SerializeToString())
            message.attempt = self._all_reduce.attempt
        super()._receive(message, payload)


@pytest.mark.parametrize(
    "protocol",
    [
        CountsRepeats,
        IgnoresCommits,
        IgnoresAccumulators,
        ReleasesWithoutRefusing,
        IgnoresAttempts,
        ReducesUnfinishedBuckets,
        ReleasesDeferredPasses,
    ],
)
def test_without_a_rule_the_checks_fail(protocol):
    with pytest.raises(Violation):
        for seed in range(600):
            run_schedule(seed, protocol=protocol)


def test_on_a_trace_repair_beats_restarting():
    trace = [Change(0, True, f"n{n}") for n in range(8)]
    trace += [
        change
        for n in range(4)
        for change in (Change(100 + 100 * n, False, f"n{n}"), Change(130 + 100 * n, True, f"m{n}"))
    ]
    scenario = {"stages": 2, "tokens_per_step": 1 << 20}
    plain, warned, restarting = (
        replay(Scenario(**scenario | how), trace) for how in ({}, {"notice": 30}, {"restart": True})
    )
    assert (plain.rollbacks, warned.rollbacks, restarting.rollbacks) == (0, 0, 4)
    assert restarting.tokens_per_second < 0.5 * plain.tokens_per_second < 0.5 * plain.ideal_tokens_per_second


def test_traces_as_people_save_them(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"\xef\xbb\xbfTime;Action;Node\r\n3000;Remove; a\r\n\r\n1000;add;a\r\n")
    assert read_trace(tmp_path / "t.csv") == [Change(0, True, "a"), Change(2, False, "a")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,add,a\n5,drop,a", "line 2: expected"),
        ("0,add,a\n5,remove,b", "line 2: b is removed"),
        ("0,add,a\n1,add,a", "twice"),
    ],
)
def test_bad_traces(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path / "t.csv")
