"""What each job of a training worker asks of its GPU: three stages of a Llama in bf16, of 1, 2 and 1 blocks."""

import numpy as np
import pytest
import torch

from swarm.scheduling.training.worker.interfaces import Bucket
from swarm.wire import swarm_pb2 as pb
from swarm.wire.named_tensors import encode_named
from tests.support.engines import engine_of
from tests.support.reference_trainer import make_settings
from tests.support.stand_in_cuda.device import counting

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]

KINDS = "launches", "casts", "uploads", "downloads", "blocking_uploads", "blocking_reads", "event_waits"
# The most of each kind that a job may take, once a step's first microbatch has passed. A pass's wait is for the pass
# before the previous one, so the GPU always has work queued.
BUDGETS = {
    "first forward": (60, 8, 1, 0, 0, 0, 1),
    "middle forward": (100, 15, 1, 0, 0, 0, 1),
    "last stage": (200, 25, 2, 1, 0, 0, 1),
    "middle backward": (200, 26, 1, 0, 0, 0, 1),
    "first backward": (104, 13, 1, 0, 0, 0, 1),
    "middle input gradient": (172, 26, 1, 0, 0, 0, 1),
    "middle weight pass": (28, 0, 0, 0, 0, 0, 6),
    "bucket contribution": (0, 0, 0, 0, 0, 0, 0),
    "bucket addition": (0, 0, 1, 0, 1, 0, 0),
    "bucket sum": (3, 0, 0, 0, 0, 0, 0),
    "bucket result": (0, 0, 1, 0, 1, 0, 0),
    "gradient norm": (1, 0, 0, 1, 0, 0, 0),
    "update": (4, 0, 0, 0, 0, 0, 0),
}
ROWS = 2
TOKENS = 16


def route(stage):
    ids = torch.arange(ROWS * TOKENS, dtype=torch.int32).numpy().tobytes()
    tokens = pb.Tokens(rows=ROWS, ids=ids, labels=ids)
    return pb.Forward(stage=stage, hops=[pb.StageOwner()] * 3, tokens=tokens, loss_weight=0.1)


def run_microbatch(engine, job):
    """Tensors come from the host, as they do from another node."""
    received = torch.ones(ROWS, TOKENS, 32)
    first = job("first forward", engine.forward, route(0), None, True)
    middle = job("middle forward", engine.forward, route(1), received, True)
    job("last stage", engine.last_stage, route(2), received, True, True)
    job("middle backward", engine.backward, middle.saved, received, True)
    job("first backward", engine.backward, first.saved, received, True)

    middle = engine.forward(route(1), received, True)
    weight_pass = job("middle input gradient", engine.backward, middle.saved, received, True, True).weight_pass

    def run_weight_pass():
        while weight_pass.unfinished:
            engine.backward_weights(weight_pass)

    job("middle weight pass", run_weight_pass)


def run_step(engine, job):
    run_microbatch(engine, lambda _, method, *arguments: method(*arguments))
    run_microbatch(engine, job)
    parameters = engine.parameters
    parameters.begin_reduce({})
    own = Bucket(1, 0, 2)
    other = Bucket(1, 1, 2)
    sent = job("bucket contribution", parameters.contribution, other).cpu()
    received = torch.ones(parameters.groups[1].range(own).stop)
    job("bucket addition", parameters.add_to_sum, own, received, True)
    _, squared_norms = job("bucket sum", parameters.finish_sum, own, False)
    job("bucket result", parameters.put_sum, other, sent[None])
    job("gradient norm", parameters.total, [squared_norms])
    job("update", parameters.apply, [1], pb.Update(lr=1e-3, gradient_scale=1, progress={"updates": 1}))


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    settings = make_settings(tmp_path_factory.mktemp("budgets"), precision="bf16", stages=3)
    engine = engine_of(settings, stages=(0, 1, 2), kind="cuda", bounds=[0, 1, 3, 4], precision="bf16")
    counts = {}

    def job(name, method, *arguments):
        with counting() as counts[name]:
            return method(*arguments)

    for _ in range(2):  # The first step allocates.
        run_step(engine, job)
    print("", *(f'    "{name}": {tuple(counts[name][kind] for kind in KINDS)},' for name in counts), sep="\n")
    return counts


def test_every_job_has_a_budget_and_none_waits_for_the_whole_device(counts):
    assert counts.keys() == BUDGETS.keys()
    assert [name for name, count in counts.items() if count["device_syncs"] or count["stream_syncs"]] == []


@pytest.mark.parametrize("name", BUDGETS)
def test_a_job_stays_within_its_budget(counts, name):
    """With `-s`, pytest shows the counts in the form of the table."""
    budget = dict(zip(KINDS, BUDGETS[name], strict=True))
    assert {kind: counts[name][kind] for kind in KINDS if counts[name][kind] > budget[kind]} == {}
    assert counts[name]["launches"] >= budget["launches"] / 2, "the budget is too loose to catch anything"


def test_a_loss_on_pairs_and_its_scoring_pass_copy_little_and_never_wait(tmp_path):
    """The scalars come back in the loss's copy. The reference's numbers take one more upload than the ids."""
    engine = engine_of(make_settings(tmp_path, objective="dpo"), stages=(2,), kind="cuda", bounds=[0, 1, 3, 4])
    training = route(2)
    training.tokens.per_sequence.extend(encode_named({"reference_log_probs": np.array([-70.0, -75.0])}))
    scoring = route(2)
    scoring.is_scoring = True
    scoring.first_backward = 3
    measured = []
    for work, uploads in ((training, 3), (scoring, 2)):
        engine.last_stage(work, torch.ones(ROWS, TOKENS, 32), work is training, False)
        with counting() as count:
            result = engine.last_stage(work, torch.ones(ROWS, TOKENS, 32), work is training, False)
        assert (count["uploads"], count["downloads"]) == (uploads, 1)
        assert not any(count[kind] for kind in ("blocking_uploads", "blocking_reads", "device_syncs", "stream_syncs"))
        measured.append(result.measure())
    scalars = {scalar.name: scalar.totals[0] for scalar in measured[0].scalars}
    assert scalars["logps/chosen"] == pytest.approx(sum(measured[1].log_probs[: TOKENS - 1]), rel=1e-4)
