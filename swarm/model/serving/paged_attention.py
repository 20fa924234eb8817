"""Paged attention over a ragged batch, in which the tokens of many sequences stand side by side with no padding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.common import upload
from swarm.model.ops import attention, gpu_attention
from swarm.model.ops.attention import PagedTokens
from swarm.model.ops.transfer import upload_arrays
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.batch_layout import BatchLayout
from swarm.model.serving.batch_loras import BatchLoras
from swarm.model.serving.cpu_batch import CpuBatch, suits_cpu_attention
from swarm.model.serving.cuda_graphs import CudaGraphCache
from swarm.model.serving.page_pool import PAGE, PagePool, PageTable, pages_for


class StaticShape(NamedTuple):
    """The sizes that a batch is padded to, so that they recur, and the graphs in whose buffers it is to lie."""

    graphs: CudaGraphCache
    tokens: int
    pages: int  # PyTorch's attention reads this many for every token. It is 0 for the GPU's kernel.


class RaggedBatch:
    """The inputs of one iteration on the device, and where each token's keys and values are in the pool."""

    def __init__(
        self,
        pool: PagePool,
        blocks: range,
        inputs: BatchInputs,
        loras: BatchLoras | None = None,
        tile_tokens: int = 0,
        static: StaticShape | None = None,
    ) -> None:
        """With `tile_tokens`, the GPU's attention kernel runs, on tiles of this many tokens."""
        self.pool = pool
        self.blocks = blocks
        self.max_position = inputs.max_position
        padding = static.tokens - len(inputs.positions) if static else 0
        self.layout = layout = BatchLayout(inputs, padding, pool.padding_slot)
        self.loras = loras
        self._tiling: gpu_attention.Tiling | None = None
        self.cpu_batch = CpuBatch(pool, inputs) if not static and suits_cpu_attention(pool) else None
        self.paged: PagedTokens | None = None  # This is None if the CPU kernels need nothing else.
        if self.cpu_batch and not self.loras:
            self.hidden = inputs.hidden.contiguous()
            self.positions = torch.from_numpy(inputs.positions[None])
            return
        if not tile_tokens:  # The kernel reads nothing beyond the end of a sequence.
            pool.clear(layout.unfilled_slots())
        if self.cpu_batch or tile_tokens:
            groups = []
        elif static:
            groups = [(np.arange(static.tokens)[:, None], static.pages)]
        else:
            groups = layout.groups(1)
        self._upload(inputs, groups, tile_tokens, static)

    def _upload(
        self, inputs: BatchInputs, groups: list[tuple[np.ndarray, int]], tile_tokens: int, static: StaticShape | None
    ) -> None:
        static_tokens = static.tokens if static else 0
        layout = self.layout
        positions = np.zeros((1, layout.tokens), np.int64)
        positions[0, : len(inputs.positions)] = inputs.positions
        arrays: dict[str, np.ndarray] = {
            "positions": positions,
            "places": layout.places.astype(np.int32),
            **{f"group {number}": tokens for number, (tokens, _) in enumerate(groups)},
        }
        if self.loras:
            arrays |= self.loras.arrays(static_tokens)
        if tile_tokens:
            arrays["tiles"] = gpu_attention.token_tiles(layout.counts, tile_tokens, static_tokens)
        arrays["pages"] = layout.page_rows()  # It comes last, as only its length differs between a graph's replays.
        if static:
            self.hidden, tensors = static.graphs.upload(inputs.hidden, static.tokens, arrays)
        else:
            self.hidden = upload(inputs.hidden, self.pool.device).contiguous()
            tensors = upload_arrays(arrays, self.pool.device)
        self.positions = tensors["positions"]
        device_groups = [(tensors[f"group {number}"], pages) for number, (_, pages) in enumerate(groups)]
        self.paged = PagedTokens(self.pool.tensor, tensors["places"], tensors["pages"], device_groups)
        if self.loras:
            self.loras.bind(tensors)
        if tile_tokens:
            # A graph cannot know how many of its tiles are empty, so it reckons with half of them.
            tiles = (static_tokens + 1) // 2 or len(arrays["tiles"])
            splits = gpu_attention.splits_for(self.pool.tensor, tiles)
            self._tiling = gpu_attention.Tiling(tensors["tiles"], tile_tokens, splits)

    def attend(self, block: int, qkv: Tensor, scale: float, window: int = 0, softcap: float = 0.0) -> Tensor:
        """Write the new keys and values into the pool, and return the attention's output.

        `qkv` is contiguous, and each of its rows has one token's queries, keys and values.
        """
        layer = block - self.blocks.start
        if self.paged and self._tiling:
            return gpu_attention.attend(self.paged, self._tiling, layer, qkv, scale, window, softcap)
        query_width = qkv.shape[1] - self.pool.kv_width
        output = qkv.new_empty(qkv.shape[0], query_width)
        if self.cpu_batch:
            self.cpu_batch.attend(layer, qkv, scale, window, softcap, output)
        elif self.paged:
            attention.store(self.paged, layer, qkv[:, query_width:])
            attention.attend(self.paged, layer, qkv[:, :query_width], scale, window, softcap, output)
        return output

    def store_output(self, output: Tensor) -> None:
        """Store the last block's output in the pages, for the prefix cache."""
        pool = self.pool
        storage = pool.tensor
        if output.dtype != pool.dtype:  # An 8-bit pool takes its bytes.
            output = output.contiguous().view(pool.dtype)
        spare_width = -output.shape[1] % pool.slot_shape[1:].numel()
        padded = functional.pad(output, (0, spare_width)) if spare_width else output
        own = padded.unflatten(1, (-1, *pool.slot_shape[1:]))
        if len(pool.own_heads) < pool.kv_heads:
            own = own.narrow(3, pool.own_heads.start, len(pool.own_heads))
        if self.paged:
            pages, offsets = self.paged.own_slots()
            storage[pages[:, len(self.blocks) : -1], offsets[:, None]] = own
        else:
            rows = self.layout.pool_rows(len(self.blocks))
            storage.flatten(2).flatten(0, 1).numpy()[rows] = own.numpy(force=True).reshape(*rows.shape, -1)


def stored_output(pool: PagePool, page_table: PageTable, start: int, end: int, hidden_size: int) -> Tensor:
    """Return what `store_output` stored for a sequence's tokens from `start` to `end`."""
    slots = page_table.slots[-pool.output_slots :, start // PAGE : pages_for(end)].T.copy()
    by_token = pool.read(slots).transpose(1, 2).flatten(0, 1).flatten(1).view(pool.output_dtype)
    return by_token[start % PAGE :][: end - start, :hidden_size]
