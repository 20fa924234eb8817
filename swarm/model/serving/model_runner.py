"""Runs a ragged batch through a span: on the fused blocks, or on the family's own blocks with paged attention."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from swarm.model.common import rope_threshold
from swarm.model.layers.grad_accum_linear import is_linear
from swarm.model.ops import gpu_attention, lora
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.batch_layout import next_power_of_two
from swarm.model.serving.batch_loras import BatchLoras, LoraTables
from swarm.model.serving.cpu_span import CpuSpan
from swarm.model.serving.cuda_graphs import MAX_GRAPH_TOKENS, CudaGraphCache, graph_tokens
from swarm.model.serving.fused_llama import run_fused
from swarm.model.serving.grouped_experts import GROUPED, GroupedExperts
from swarm.model.serving.page_pool import PagePool, pages_for
from swarm.model.serving.paged_attention import RaggedBatch, StaticShape
from swarm.model.serving.rope import RopeTables
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.side_inputs import stream_width

_ATTENTION = "swarm_paged"
_MAX_DECODE_TOKENS = 40  # A sequence with more new tokens is a prompt, and not a token with its draft.
# Without the attention kernel, these bound the padded keys and values that a CUDA graph gathers for one block.
_NEGLIGIBLE_GRAPH_BYTES = 16 << 20
_MAX_GRAPH_BYTES = 256 << 20
_current = threading.local()


def _paged_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> Any:
    """The attention function for a family's own blocks. The parity check finds a family that needs further options."""
    batch: RaggedBatch = _current.batch
    if key.shape != value.shape or key.shape[1::2] != (len(batch.pool.own_heads), batch.pool.head_size):
        raise TypeError("its keys and values are not of the size that its config gives")
    qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], 1).flatten(1).to(batch.hidden.dtype)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or 0
    softcap = options.get("softcap") or 0.0
    output = batch.attend(module.layer_idx, qkv.contiguous(), scale, window, softcap)
    return output.view(1, len(output), -1, query.shape[-1]), None


AttentionInterface.register(_ATTENTION, _paged_attention)


def _linear_layers(span: SpanModel) -> list[tuple[int, str]]:
    blocks = enumerate(span.meta_model.blocks)
    return [(index, name) for index, block in blocks for name, module in block.named_modules() if is_linear(module)]


def kv_shape(config: Any) -> tuple[int, int]:
    """Return the number and the size of a block's key-value heads."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


class ModelRunner:
    """Owns the paged KV cache, and executes the batches that the batch scheduler chooses."""

    def __init__(self, span: SpanModel, memory: float, is_int8: bool = False) -> None:
        """`memory` is the size of the page pool in bytes. With `is_int8`, it has keys and values in 8 bits."""
        config = span.meta_model.config
        self._span = span
        kv_heads, head_size = kv_shape(config)
        own_heads = span.shard.own_heads(kv_heads) if span.shard else range(kv_heads)
        heads = config.num_attention_heads * len(own_heads) // kv_heads
        self.pool = PagePool(
            memory, kv_heads, head_size, config.hidden_size, span.device, span.dtype, own_heads, is_int8
        )
        # All ranks of a device group must pad a batch alike, and run it as often.
        self._on_all_ranks: Callable[[bool], bool] = span.shard.axes.on_all_ranks if span.shard else bool
        self._cpu_span = CpuSpan(span, self.pool)
        self._rope: RopeTables | None = None
        self._long_rope_start = rope_threshold(config) or math.inf
        self._tile_sizes = gpu_attention.tile_sizes(self.pool.tensor, heads, span.dtype)
        if not self._on_all_ranks(bool(self._tile_sizes)):
            self._tile_sizes = None
        self._lora_tables: LoraTables | None = None
        if self._on_all_ranks(lora.has_kernel(span.device, span.dtype)):
            self._lora_tables = LoraTables(_linear_layers(span), span.device)
        self._experts = GroupedExperts(span)
        self.graphs: CudaGraphCache | None = None
        self.reset_graphs()

    def reset_graphs(self) -> None:
        """Drop the CUDA graphs. They point into the blocks' weights, so call this before any block is dropped."""
        span = self._span
        self._experts.forget()
        if span.device.type == "cuda" and not span.is_offloaded:  # A graph could not wait for a block to arrive.
            width = stream_width(span.meta_model.config)
            self.graphs = CudaGraphCache(span.device, span.dtype, width, self._on_all_ranks)

    def close(self) -> None:
        """Free the pool now, and not after a garbage collection."""
        self.pool.tensor = torch.empty(0)

    def graph_bytes(self, bytes_per_token: float) -> float:
        """Return the memory that the CUDA graphs may keep, given one token's activations in one block."""
        if not self.graphs:
            return 0.0
        return MAX_GRAPH_TOKENS * bytes_per_token + (0 if self._tile_sizes else _MAX_GRAPH_BYTES)

    def run(self, blocks: range, inputs: BatchInputs) -> Tensor:
        """Return the last block's output for every token. It is on the device, and the host has not waited for it."""
        if not self.graphs and (output := self._cpu_span.run(blocks, inputs)) is not None:
            return output
        loras = BatchLoras(inputs, self._lora_tables) if inputs.adapters and any(inputs.adapters) else None
        tile_tokens = 0
        if self._tile_sizes:
            is_prefill = inputs.counts.max() > _MAX_DECODE_TOKENS
            tile_tokens = self._tile_sizes.prefill if is_prefill else self._tile_sizes.decode
        static = self._static_shape(inputs) if loras is None or loras.graph_key else None
        batch = RaggedBatch(self.pool, blocks, inputs, loras, tile_tokens, static)
        if static is None:
            return self._compute(batch)
        is_long = inputs.max_position >= self._long_rope_start
        key = (blocks, static.tokens, static.pages, tile_tokens, loras and loras.graph_key, is_long)
        return static.graphs.run(key, lambda: self._compute(batch), len(inputs.positions), loras is not None)

    def _static_shape(self, inputs: BatchInputs) -> StaticShape | None:
        """Return the shape of the CUDA graph that is to run the batch, if one is."""
        if not (self.graphs and self.graphs.is_usable):
            return None
        tokens = graph_tokens(len(inputs.positions))
        if not tokens:
            return None
        if self._tile_sizes:
            return StaticShape(self.graphs, tokens, 0)
        # PyTorch's attention gathers as many pages for every token as for the longest sequence.
        pages = [pages_for(table.length) for table in inputs.page_tables]
        shape = StaticShape(self.graphs, tokens, next_power_of_two(max(pages)))
        needed_bytes = sum(pages) * self.pool.gathered_slot_bytes
        padded_bytes = shape.tokens * shape.pages * self.pool.gathered_slot_bytes
        is_small = padded_bytes <= min(_MAX_GRAPH_BYTES, max(_NEGLIGIBLE_GRAPH_BYTES, 4 * needed_bytes))
        return shape if is_small and inputs.counts.max() <= _MAX_DECODE_TOKENS else None

    def _rope_tables(self) -> RopeTables:
        if self._rope is None:
            self._rope = RopeTables(self._span.meta_model.decoder.rotary_emb)
        return self._rope

    def _compute(self, batch: RaggedBatch) -> Tensor:
        if batch.paged:
            batch.paged.derived.clear()  # A graph must include the kernels that derive them.
        is_fused = batch.blocks.start in self._span.fused_blocks
        output = self._run_fused(batch) if is_fused else self._run_family(batch)
        batch.store_output(output)
        return output

    def _run_fused(self, batch: RaggedBatch) -> Tensor:
        cos, sin = self._rope_tables()(batch.hidden, batch.positions)
        return run_fused(self._span, batch, cos, sin)

    def _run_family(self, batch: RaggedBatch) -> Tensor:
        call = ForwardArgs(
            batch.blocks.start,
            batch.blocks.stop,
            batch.hidden[None],
            batch.positions,
            max_position=batch.max_position,
            batch_loras=batch.loras,
        )
        config = self._span.meta_model.config
        usual_attention = config._attn_implementation
        usual_experts = config._experts_implementation
        if self._experts.serves(batch.blocks):
            config._experts_implementation = GROUPED
        _current.batch = batch
        config._attn_implementation = _ATTENTION
        try:
            return self._span.run(call)[0]
        finally:
            config._attn_implementation = usual_attention
            config._experts_implementation = usual_experts
            _current.batch = None
