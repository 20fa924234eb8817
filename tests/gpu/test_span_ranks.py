"""One rank of a serving device group at a time. With its sums left out, it must give what it gives on a CPU."""

from types import SimpleNamespace

import pytest
import torch

from swarm.model.parallel.mesh import Axis
from swarm.model.serving.cuda_graphs import CudaGraphCache
from swarm.settings import Parallel
from tests.support.kernel_cases import CUDA
from tests.support.runner_rounds import Rounds

pytestmark = pytest.mark.gpu


def lone_axes(parallel, rank):
    axis = Axis(None, rank, 1)
    return SimpleNamespace(parallel=parallel, tensor=axis, world=axis, on_all_ranks=bool)


def rounds_of(rank, family, **changes):
    axes = lone_axes(Parallel(tensor=2), rank)
    axes.tensor.exchange = None
    return Rounds(2, CUDA, family, axes=axes, head_dim=16, num_attention_heads=4, num_key_value_heads=2, **changes)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_ranks_slices_are_replayed_from_graphs(quantize):
    rounds = rounds_of(1, "llama", quantize=quantize)
    for counts in [[20, 3]] + [[1, 1]] * 4:
        rounds.run(counts)
    assert rounds.runner.graphs.replays and rounds.runner.pool.tensor.shape[3] == 1


@pytest.mark.triton
@pytest.mark.parametrize("rank", [0, 1])
def test_the_experts_kernel_leaves_out_the_other_ranks_experts(rank):
    rounds = rounds_of(rank, "mixtral", num_local_experts=5)
    for counts in [[1, 1]] * 4:
        rounds.run(counts)
    assert rounds.runner._experts.serves(rounds.blocks) and rounds.runner.graphs.replays


@pytest.mark.stand_in
@pytest.mark.parametrize("trouble", ["a sync", "out of memory", "a wrong result"])
def test_ranks_keep_in_step_when_one_cannot_capture(trouble):
    """Whatever holds a collective must happen on both ranks, and in the same order."""
    ones = torch.ones(1, 4, device=CUDA)
    answers = []

    def run(is_troubled):
        events = []
        theirs = iter(answers)

        def on_all_ranks(is_true):
            events.append("agree")
            if is_troubled:
                answers.append(is_true)
                return is_true
            return next(theirs) and is_true

        def compute():
            is_capturing = torch.cuda.is_current_stream_capturing()
            events.append("capture" if is_capturing else "compute")
            if is_troubled and trouble == "a sync":
                ones.cpu()
            if is_troubled and is_capturing and trouble == "out of memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            return ones * (3 if is_troubled and is_capturing else 2)

        graphs = CudaGraphCache(CUDA, torch.float32, 4, on_all_ranks)
        assert all(graphs.run("key", compute, 1, False).eq(2).all() for _ in range(5))
        return events, graphs.replays, graphs.is_usable

    assert run(is_troubled=True) == run(is_troubled=False) and False in answers
