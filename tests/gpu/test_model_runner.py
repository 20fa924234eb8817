"""The model runner's pages and CUDA graphs."""

import pytest
import torch

from swarm.model.ops import linear
from swarm.model.serving import cuda_graphs
from tests.support.kernel_cases import CUDA, matrix_on
from tests.support.runner_rounds import CPU, Rounds
from tests.support.stand_in_cuda.device import counting, syncs

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]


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


@pytest.mark.parametrize("family", ["gemma3_text", "granite", "olmo2", "phi3"])
def test_a_familys_own_blocks_are_replayed_without_triton(family):
    rounds = Rounds(3, CUDA, family, blocks=4)
    for counts in ([9, 3, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1], [2, 1, 1], [1, 2]):
        rounds.run(counts)
    assert rounds.runner.graphs.replays == 2


@pytest.mark.parametrize("family", ["phi3", "llama"])
@torch.inference_mode()
def test_a_graph_for_short_positions_does_not_serve_long_ropes_frequencies(family):
    factors = {"short_factor": [1.0] * 16, "long_factor": [9.0] * 16, "original_max_position_embeddings": 4096}
    rounds = Rounds(1, CUDA, family, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors})
    for _ in range(4):
        rounds.run([1])
    inputs = rounds.inputs([1])
    short = rounds.runner.run(rounds.blocks, inputs)
    inputs.max_position = 4096
    long = rounds.runner.run(rounds.blocks, inputs)
    rounds.runner.graphs = None
    assert torch.allclose(long, rounds.runner.run(rounds.blocks, inputs), atol=1e-5) and not torch.allclose(long, short)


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


@pytest.mark.parametrize("has_adapters", [True, False], ids=["a sync for an adapter", "out of memory"])
def test_a_shape_that_cannot_be_captured_leaves_the_others_their_graphs(has_adapters, caplog):
    graphs = cuda_graphs.CudaGraphCache(CUDA, torch.float32, 4)
    ones = torch.ones(1, 4, device=CUDA)

    def troublesome():
        if has_adapters:
            ones.cpu()
        elif torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return ones * 2

    for _ in range(5):
        assert graphs.run("troublesome", troublesome, 1, has_adapters).eq(2).all()
        assert graphs.run("plain", lambda: ones * 3, 1, False).eq(3).all()
    assert graphs.is_usable and graphs.replays == 2 and caplog.text.count("batches of one shape") == 1


def test_a_full_cache_of_graphs_starts_afresh(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 1)
    rounds = Rounds(2, CUDA)
    for counts in [[1]] * 4 + [[1, 1]] * 4:
        rounds.run(counts)
    assert rounds.runner.graphs.replays == 2


@pytest.mark.parametrize("form", ["int4", "fp8-blocks"])
def test_without_its_kernel_a_large_matrix_is_widened_in_slabs(form, monkeypatch):
    monkeypatch.setattr(linear, "_LARGE_MATRIX", 1000)
    monkeypatch.setattr(linear, "_SLAB_WEIGHTS", 1024)
    reference = matrix_on(CPU, torch.float32, form, 40, 64, has_bias=True)
    matrix = matrix_on(CUDA, torch.float32, form, 40, 64, has_bias=True)
    x = torch.randn(50, 64)
    with counting() as counted:
        actual = matrix.times(x.cuda())
    assert counted["launch:mm"] == 3 and torch.allclose(actual.cpu(), reference.times(x), atol=1e-4)
