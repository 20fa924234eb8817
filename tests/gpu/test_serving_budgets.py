"""What a round of sampled requests asks of a GPU: the blocks, the final norm, the LM head and sampling."""

import numpy as np
import pytest
import torch

from swarm.model.ops.sampling import sample
from swarm.model.ops.sampling_batch import BIAS, SamplingBatch
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.storage.model_files import ModelFiles
from tests.support.kernel_cases import CUDA, kernels_must_pass  # noqa: F401
from tests.support.runner_rounds import SIZES, Rounds, random_lora
from tests.support.sampling_cases import plain_rows
from tests.support.stand_in_cuda.device import counting, syncs
from tests.support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]

MAX_LAUNCHES = 100
MAX_SYNCS = 2


@torch.inference_mode()
def count_a_round(rounds, counts, batch, folder):
    """Run rounds until one is replayed from a graph, and return its counts. Each round begins some new pages."""
    reader = ModelFiles(save_tiny_model(folder, num_hidden_layers=1, **SIZES))
    head = EmbeddingAndHead(rounds.span.meta_model.config, reader, CUDA, rounds.span.dtype, False)
    sample(torch.zeros(1, head.vocabulary, device=CUDA), SamplingBatch(plain_rows(1)))
    for number, table in enumerate(rounds.tables):
        table.extend([b""] * (32 + number % 16))
    rounds.runner.pool.tensor.zero_()
    for _ in range(3):
        rounds.runner.run(rounds.blocks, rounds.inputs(counts))
    with counting() as counted:
        logits = head.logits(rounds.runner.run(rounds.blocks, rounds.inputs(counts)))
        samples = sample(logits, batch)
    print(f"{counted['launches']} launches and {syncs(counted)} syncs")
    assert rounds.runner.graphs.replays == 1 and len(samples.tokens) == sum(counts) and samples.tokens.min() >= 0
    return counted


@pytest.mark.triton
@pytest.mark.usefixtures("kernels_must_pass")
def test_a_loaded_round_on_the_kernels(tmp_path):
    """It has 64 requests with drafts, adapters, a long context and every setting of the sampler."""
    rounds = Rounds(64, CUDA, precision="bf16")
    rounds.adapters[:4] = [random_lora(rounds.span, ["self_attn.q_proj"], 4, seed) for seed in range(4)]
    rounds.tables[0].extend([b""] * 3000)
    counts = [4, 3] + [1] * 62
    rows = plain_rows(sum(counts), temperature=1, seed=np.arange(sum(counts)), alternatives=2, mask=0)
    rows["top_p"][:4] = 0.9
    rows["top_k"][2:6] = 20
    batch = SamplingBatch(rows, np.array([(1, 2, 3.0)], BIAS), masks=np.full((1, 4), -2, np.int32))
    counted = count_a_round(rounds, counts, batch, tmp_path)
    assert counted["launches"] < MAX_LAUNCHES and syncs(counted) == 1


def test_64_requests_without_triton(tmp_path):
    batch = SamplingBatch(plain_rows(64, temperature=1, seed=np.arange(64)))
    counted = count_a_round(Rounds(64, CUDA, precision="bf16"), [1] * 64, batch, tmp_path)
    assert counted["launches"] < MAX_LAUNCHES and syncs(counted) <= MAX_SYNCS


@torch.inference_mode()
def test_new_and_copied_pages_cost_no_kernel_each():
    rounds = Rounds(40, CUDA)
    rounds.runner.graphs = None
    launches = []
    for sequences, prompt in ((2, 3), (2, 3), (40, 500)):
        rounds.restart([None] * 40)
        with counting() as counted:
            rounds.runner.run(rounds.blocks, rounds.inputs([prompt]))
            rounds.tables[1:sequences] = [rounds.tables[0].fork() for _ in range(1, sequences)]
            rounds.runner.run(rounds.blocks, rounds.inputs([1] * sequences))
        launches.append(counted["launches"])
    assert launches[2] <= launches[1] + 2 and not syncs(counted)


def test_blocks_that_wait_for_the_gpu_are_never_captured(caplog):
    """This kind of rotary embedding reads the highest position."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    rounds = Rounds(2, CUDA, rope_parameters=rope)
    for _ in range(5):
        rounds.run([1, 1])
    assert rounds.runner.graphs.replays == 0 and "the blocks wait for the GPU" in caplog.text


def test_graphs_are_captured_anew_when_the_page_tables_outgrow_their_buffer(monkeypatch):
    monkeypatch.setattr("swarm.model.serving.cuda_graphs._MIN_ARRAY_BYTES", 112)
    rounds = Rounds(2, CUDA)
    for counts in [[1, 1]] * 4 + [[30, 30]] + [[1, 1]] * 4:
        rounds.run(counts)
    assert rounds.runner.graphs.replays == 2
