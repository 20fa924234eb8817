"""CUDA graphs for decoding, where launching a block's kernels takes longer than running them."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarm.model.ops.transfer import packed_bytes, upload_arrays

MAX_GRAPH_TOKENS = 512  # With more, the kernels take longer than launching them.
_CALLS_BEFORE_CAPTURE = 3  # A graph is captured once this many calls have had the same key.
_MAX_GRAPHS = 128
_MIN_ARRAY_BYTES = 4 << 20


class CudaGraphCache:
    """Captures a graph for each computation that recurs, and replays it from then on.

    All graphs read the same two buffers, and write a third. So a replay takes two copies to the device and no kernel.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, width: int) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # PyTorch's own is on whichever device captured first.
        self._graphs: dict[Hashable, Any] = {}
        self._calls: Counter[Hashable] = Counter()
        self._memory_pool = torch.cuda.graph_pool_handle()
        with torch.inference_mode(False):
            self._hidden = torch.zeros(MAX_GRAPH_TOKENS, width, device=device, dtype=dtype)
            self._output = torch.zeros_like(self._hidden)
            self._arrays = torch.empty(_MIN_ARRAY_BYTES, device=device, dtype=torch.uint8)
        self.is_usable = True
        self.replays = 0

    def upload(self, hidden: Tensor, tokens: int, arrays: Mapping[str, np.ndarray]) -> tuple[Tensor, dict[str, Tensor]]:
        """Copy a batch into the buffers. The hidden states are padded to `tokens` rows, with whatever was there."""
        size = packed_bytes(arrays)
        if size > len(self._arrays):
            self._graphs.clear()
            self._calls.clear()
            self._memory_pool = torch.cuda.graph_pool_handle()  # A pool ends with its last graph.
            with torch.inference_mode(False):
                self._arrays = torch.empty(2 * size, device=self._device, dtype=torch.uint8)
        self._hidden[: len(hidden)].copy_(hidden.pin_memory() if hidden.is_cpu else hidden, non_blocking=True)
        return self._hidden[:tokens], upload_arrays(arrays, self._device, self._arrays)

    def run(self, key: Hashable, compute: Callable[[], Tensor], tokens: int) -> Tensor:
        """Return the first `tokens` rows of what `compute` returns.

        It may be repeated, and reads only the buffers and tensors that never move. The key fixes all of its shapes.
        """
        if key in self._graphs:
            self._graphs[key].replay()
            self.replays += 1
            return self._output[:tokens].clone()
        output = compute()[:tokens]
        self._calls[key] += 1
        if self._calls[key] == _CALLS_BEFORE_CAPTURE and len(self._graphs) < _MAX_GRAPHS:
            self._capture(key, compute, output)
        return output

    def _capture(self, key: Hashable, compute: Callable[[], Tensor], expected: Tensor) -> None:
        """Capture a graph, and keep it only if it gives what the eager call just gave."""
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                output = compute()
                self._output[: len(output)].copy_(output)
            graph.replay()
            if (self._output[: len(expected)] - expected).float().norm() > 0.01 * expected.float().norm():
                raise RuntimeError("its result differs")
            self._graphs[key] = graph
        except RuntimeError as error:
            logging.getLogger("swarm").warning("decoding goes on without CUDA graphs: %s", error)
            self.is_usable = False
            compute()  # The failed replay may have written wrong keys and values.
