"""Sparse local steps on real workers: against the algorithm in one process, and with volunteers."""

import os
import signal

import pytest

from swarm.scheduling.training.step.diloco import LocalPipelines
from tests.support.byzantine import Cheat
from tests.support.reference_trainer import Outcome, assert_exact, make_settings, outcome_of, train_alone, weight_error
from tests.support.sparse_reference import SparseReplicas
from tests.support.training_swarm import Fault, Swarm, train

pytestmark = pytest.mark.slow

SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.5, "clip_norm": 1.0, "schedule": "constant"}


@pytest.fixture
def order(monkeypatch):
    """Pipelines take turns at the microbatches, whatever their speeds. Returns the workers in that order."""
    seen = []

    def share_out(self, microbatches):
        seen.extend(route[0].id for route in self.routes if route[0].id not in seen)
        ranked = sorted(range(len(self.routes)), key=lambda number: seen.index(self.routes[number][0].id))
        return [ranked[n % len(ranked)] for n in range(microbatches)]

    monkeypatch.setattr(LocalPipelines, "share_out", share_out)
    return seen


def test_they_equal_the_algorithm_through_a_kill_a_join_and_a_resume(tmp_path, order):
    """The joiner is a device group, and the resumed run keeps its state on disk."""
    settings = make_settings(
        tmp_path,
        optimizer=SGD,
        stages=1,
        steps=20,
        local_steps={"every": 4, "fragments": 2, "lr": 0.9, "momentum": 0.3},
        compression={"gradients": "topk", "density": 0.1, "bits": 1},
    )
    with Swarm(settings, 2, hold_at=1) as swarm:
        swarm.events.wait_for(lambda: len(swarm.events.active()) == 2)
        swarm.release(until=6)
        swarm.events.wait("step", step=5)
        os.kill(swarm.fleet.processes[order[1]].pid, signal.SIGKILL)
        swarm.events.wait("worker", state="lost")
        swarm.release(until=9)
        swarm.events.wait("step", step=8)
        swarm.events.wait("worker", state="active", worker=swarm.fleet.add(parallel={"tensor": 2}))
        swarm.release(until=14)
        swarm.events.wait("step", step=13)
        swarm.coordinator.stop()
        first = swarm.finish()
    with Swarm(settings | {"offload": {"optimizer": "disk"}}, 2, hold_at=14) as swarm:
        swarm.events.wait_for(lambda: len(swarm.events.active()) == 2)
        swarm.release(until=19)
        swarm.events.wait("step", step=18)
        os.kill(swarm.fleet.processes[order[-1]].pid, signal.SIGKILL)  # The last checkpoint is then of one replica.
        swarm.events.wait("worker", state="lost")
        swarm.release()
        second = swarm.finish()
    assert not first.of("restore") and [event["step"] for event in second.of("restore")] == [13]

    reference = SparseReplicas(settings, 2)
    reference.train_to(5)
    reference.lose(1)
    reference.train_to(8)
    reference.join()
    reference.train_to(13)
    reference.resume()
    reference.train_to(18)
    reference.lose(1)
    reference.train_to(20)
    expected = Outcome(reference.losses, reference.norms, reference.replicas[0].model.state_dict())
    assert_exact(settings, first, second, expected=expected)
    assert weight_error(settings, expected, train_alone(settings)) > 0.05


def test_pipelines_with_tied_weights_and_4_bit_activations_go_on_through_a_lost_update_and_a_kill(tmp_path):
    settings = make_settings(
        tmp_path,
        model_changes={"tie_word_embeddings": True},
        optimizer=SGD | {"lr": 0.01},
        steps=16,
        local_steps={"every": 2},
        compression={"gradients": "topk", "density": 0.5, "bits": 4, "activations": "int4"},
        timeouts={"silence": 2},
    )
    events = train(settings, 4, [Fault("send:SparseUpdate", "drop", nth=3), Fault("apply", "kill", nth=9)])
    assert events.said("nothing has moved") and not events.of("restore")
    assert 0.01 < weight_error(settings, outcome_of(settings, events), train_alone(settings)) < 0.5


def test_a_volunteer_that_flips_its_updates_is_removed_and_an_honest_one_stays(tmp_path, order):
    settings = make_settings(
        tmp_path,
        optimizer=SGD | {"lr": 0.01},
        stages=1,
        steps=30,
        local_steps={"every": 2},
        compression={"gradients": "topk"},
    )
    cheat = Cheat("drift", "flip")
    with Swarm(settings, 1, hold_at=3) as swarm:
        swarm.events.wait("step", step=2)
        honest, cheating = swarm.volunteer(), swarm.volunteer(cheat=cheat)
        swarm.events.joined(honest)
        swarm.events.joined(cheating)
        swarm.release()
        events = swarm.finish()
    assert cheat.fired(tmp_path) and events.removed() == [cheating.pid]
    assert "its updates keep pointing against" in events.of("worker", state="lost")[0]["reason"]
