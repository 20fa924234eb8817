"""Runs a range of fused blocks on a CPU."""

from collections.abc import Callable, Sequence

from torch import Tensor

from swarm.model.serving.fused_llama import FusedLlamaBlock, run_fused
from swarm.model.serving.paged_attention import RaggedBatch


def run_on_cpu(
    blocks: Sequence[FusedLlamaBlock], batch: RaggedBatch, cos: Tensor, sin: Tensor, on_progress: Callable[[], None]
) -> Tensor:
    """Return the last block's output for every token of the batch."""
    return run_fused(blocks, batch, cos, sin, on_progress)
