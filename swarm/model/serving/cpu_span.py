"""Runs a whole range of fused blocks in the CPU kernels, with no Python between the blocks."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from swarm.model.kernels import cpu
from swarm.model.layers.frozen_linear import PanelLinear
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.cpu_batch import CpuBatch, suits_cpu_attention
from swarm.model.serving.fused_llama import FusedLlamaBlock
from swarm.model.serving.page_pool import PagePool
from swarm.model.serving.rope import RopeTables
from swarm.model.serving.span import SpanModel

_CALL_PRODUCTS = 1 << 32  # After about this many multiplications, the kernels return so that progress is reported.
_MIN_TOKENS = 8  # Reading the weights takes as long as multiplying them by this many tokens.
_KEPT_POSITIONS = 4096  # The RoPE tables of this many positions are computed only once.


def _describe(block: FusedLlamaBlock) -> cpu.KernelBlock | None:
    """Return the block as span.c takes it, or None if one of its matrices is not in the kernels' layout."""
    matrices = (block.qkv, block.out, block.gate_up, block.down)
    addresses = [matrix.panels.address for matrix in matrices if isinstance(matrix, PanelLinear)]
    if len(addresses) < len(matrices):
        return None
    norms = [norm and norm.weight.data_ptr() for norm in (*block.norms, *(block.qk_norms or (None, None)))]
    return cpu.KernelBlock(*addresses, *norms, block.norms[0].variance_epsilon, block.scale, block.window)


class CpuSpan:
    """The path of most batches on a CPU. It is used by one thread at a time."""

    def __init__(self, span: SpanModel, pool: PagePool) -> None:
        self._span = span
        self._pool = pool
        self._exchange = span.shard.axes.tensor.exchange if span.shard else None
        self._is_usable = suits_cpu_attention(pool) and bool(self._exchange or not span.shard)
        self._ranges: dict[range, ctypes.Array[cpu.KernelBlock] | None] = {}
        self._revision = span.revision  # `_ranges` points into the blocks that the span held then.
        self._rope: RopeTables | None = None
        self._kept_rope: tuple[Tensor, Tensor] | None = None

    def run(self, blocks: range, inputs: BatchInputs) -> Tensor | None:
        """Return the last block's output and store it in the pages, or return None if the batch needs another path."""
        described = self._described(blocks)
        if described is None or any(inputs.adapters or ()):
            return None
        first = self._span.fused_blocks[blocks.start]
        x = inputs.hidden.contiguous()
        tokens = len(inputs.positions)
        if x.shape != (tokens, first.qkv.inputs) or x.dtype != torch.float32:
            raise TypeError(f"blocks for {tokens} tokens of {first.qkv.inputs} in fp32 got {x.shape} in {x.dtype}")
        batch = CpuBatch(self._pool, inputs, first.query_heads)
        cos, sin, rows = self._rope_tables(x, inputs.positions)
        rope = (cos.data_ptr(), sin.data_ptr(), rows.astype(np.int64, copy=False).tobytes())
        weights = first.qkv.inputs * (first.qkv.outputs + first.out.inputs + 3 * first.down.inputs)
        step = max(1, _CALL_PRODUCTS // (weights * max(tokens, _MIN_TOKENS)))
        if self._span.is_offloaded:
            step = 1
        output = torch.empty_like(x)
        threads = torch.get_num_threads()
        for start in range(0, len(blocks), step):
            end = min(start + step, len(blocks))
            source = output if start else x
            addresses = (source.data_ptr(), output.data_ptr(), self._exchange)
            self._span.fetch(blocks[start], blocks)
            cpu.kernels.run_blocks(described, start, end, len(blocks), batch.address, *rope, *addresses, threads)
            self._span.on_progress()
        self._span.fetch(blocks.stop, blocks)
        return output

    def _described(self, blocks: range) -> ctypes.Array[cpu.KernelBlock] | None:
        span = self._span
        if self._revision != span.revision:
            self._revision = span.revision
            self._ranges.clear()
        if blocks not in self._ranges:
            is_fused = self._is_usable and blocks.start in span.fused_blocks
            each = [block for index in blocks if is_fused and (block := _describe(span.fused_blocks[index]))]
            self._ranges[blocks] = (cpu.KernelBlock * len(each))(*each) if len(each) == len(blocks) else None
        return self._ranges[blocks]

    def _rope_tables(self, hidden: Tensor, positions: np.ndarray) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return the cosines, the sines, and each token's row in them."""
        if self._rope is None:
            self._rope = RopeTables(self._span.meta_model.decoder.rotary_emb)
            if self._rope.is_fixed:
                self._kept_rope = self._rope(hidden, torch.arange(_KEPT_POSITIONS)[None])
        listed = positions.tolist()
        if self._kept_rope and min(listed) >= 0 and max(listed) < _KEPT_POSITIONS:
            return *self._kept_rope, positions
        return *self._rope(hidden, torch.from_numpy(positions[None])), np.arange(len(positions))
