"""A ragged batch as the CPU kernels' attention takes it."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from swarm.model.kernels import cpu
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.batch_layout import BatchLayout
from swarm.model.serving.page_pool import PagePool

_HEAD_SIZES = range(16, 257, 16)


def suits_cpu_attention(pool: PagePool) -> bool:
    return cpu.serves(pool.device, pool.output_dtype) and pool.head_size in _HEAD_SIZES


class CpuBatch:
    """The kernels use nothing of a page that lies beyond its sequence's end, so new pages need not be cleared."""

    def __init__(self, pool: PagePool, inputs: BatchInputs, heads: int = 0) -> None:
        storage = pool.tensor
        page_tables = inputs.page_tables
        slots = np.concatenate([table.slots for table in page_tables], 1)
        is_masked = any(mask is not None for mask in inputs.masks or ())
        visible = BatchLayout(inputs).visible if is_masked else None
        self._kv_width = pool.kv_width
        # ctypes keeps these bytes alive, and their addresses are quicker to get than arrays'.
        self._struct = cpu.KernelBatch(
            storage.data_ptr(),
            slots.tobytes(),
            inputs.counts.astype(np.int64, copy=False).tobytes(),
            np.array([table.length for table in page_tables], np.int64).tobytes(),
            None if visible is None else visible.tobytes(),
            *(len(page_tables), len(inputs.positions), slots.shape[1], heads, storage.shape[3], pool.head_size),
            *(pool.own_heads.start, pool.kv_heads, pool.dtype == torch.int8),
        )
        self.address = ctypes.addressof(self._struct)

    def attend(self, layer: int, qkv: Tensor, scale: float, window: int, softcap: float, output: Tensor) -> None:
        """Store the new keys and values, and write the attention's output."""
        self._struct.heads = (qkv.shape[1] - self._kv_width) // self._struct.size
        threads = torch.get_num_threads()
        cpu.kernels.attend(self.address, layer, qkv.data_ptr(), scale, window, softcap, output.data_ptr(), threads)
