"""CUDA graphs for decoding, where launching a block's kernels takes longer than running them."""

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarm.model.ops.transfer import packed_bytes, upload_arrays

# A batch is padded to one of these numbers of tokens. With more, the kernels take longer than launching them.
_GRAPH_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MAX_GRAPH_TOKENS = _GRAPH_TOKENS[-1]
_CALLS_BEFORE_CAPTURE = 3  # A graph is captured once this many calls have had the same key.
_MAX_GRAPHS = 128
_MAX_KEYS = 4096
_MIN_ARRAY_BYTES = 4 << 20


def graph_tokens(tokens: int) -> int:
    """Return the number of tokens of the graph for a batch with this many, or 0 if that is too large for a graph."""
    return next((size for size in _GRAPH_TOKENS if size >= tokens), 0)


@contextmanager
def _noting_syncs() -> Iterator[list[str]]:
    """Yield a list of the places at which this thread waits for the GPU meanwhile."""
    places: list[str] = []
    thread = threading.get_ident()

    def note(message: Warning | str, _category: Any, filename: str, line: int, *_: Any) -> None:
        if threading.get_ident() == thread and "called a synchronizing" in str(message):
            places.append(f"{filename}:{line}")

    usual_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(usual_mode)


class CudaGraphCache:
    """Captures a graph for each computation that recurs, and replays it from then on.

    All graphs read the same two buffers, and write a third. So a replay takes two copies to the device and no kernel.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, width: int, on_all_ranks: Callable[[bool], bool] = bool
    ) -> None:
        """On a device group a graph holds collectives, so each step is taken only if `on_all_ranks` says all can."""
        self._on_all_ranks = on_all_ranks
        self._device = device
        self._stream = torch.cuda.Stream(device)  # PyTorch's own is on whichever device captured first.
        self._graphs: dict[Hashable, Any] = {}
        self._calls: Counter[Hashable] = Counter()
        self._refused: set[Hashable] = set()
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
            self._forget()
            with torch.inference_mode(False):
                self._arrays = torch.empty(2 * size, device=self._device, dtype=torch.uint8)
        self._hidden[: len(hidden)].copy_(hidden.pin_memory() if hidden.is_cpu else hidden, non_blocking=True)
        return self._hidden[:tokens], upload_arrays(arrays, self._device, self._arrays)

    def run(self, key: Hashable, compute: Callable[[], Tensor], tokens: int, has_adapters: bool) -> Tensor:
        """Return the first `tokens` rows of what `compute` returns.

        It may be repeated, and reads only the buffers and tensors that never move. The key fixes all of its shapes.
        """
        if graph := self._graphs.get(key):
            graph.replay()
            self.replays += 1
            return self._output[:tokens].clone()
        if len(self._graphs) >= _MAX_GRAPHS or len(self._calls) >= _MAX_KEYS:
            self._forget()  # The keys that still recur are soon captured again.
        self._calls[key] += 1
        if self._calls[key] < _CALLS_BEFORE_CAPTURE or key in self._refused:
            return compute()[:tokens]
        # A sync during a capture leaves PyTorch in a poor state, and some families' own code has them.
        with _noting_syncs() as syncs:
            output = compute()[:tokens]
        if not self._on_all_ranks(not syncs):
            place = f"at {syncs[0]}" if syncs else "on another rank"
            self._refuse(key, f"the blocks wait for the GPU {place}", is_general=not has_adapters)
        elif self._on_all_ranks(bool(output.isfinite().all())):  # Otherwise the graph could not be checked.
            try:
                self._graphs[key] = self._capture(compute, output)
            except RuntimeError as error:
                is_general = self._on_all_ranks(not has_adapters and not isinstance(error, torch.OutOfMemoryError))
                self._refuse(key, str(error), is_general)
                compute()  # The failed replay may have written wrong keys and values.
        return output

    def _capture(self, compute: Callable[[], Tensor], expected: Tensor) -> Any:
        """Return a graph that gives what the eager call just gave, or raise RuntimeError."""
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(torch.cuda.current_stream()), capturing:  # A failed capture stays on its stream.
                output = compute()
                self._output[: len(output)].copy_(output)
        except RuntimeError:
            self._on_all_ranks(False)
            raise
        if not self._on_all_ranks(True):
            raise RuntimeError("another rank could not capture it")
        self._output.fill_(torch.nan)
        graph.replay()
        difference = (self._output[: len(expected)] - expected).float().norm()
        if not self._on_all_ranks(bool(difference <= 0.01 * expected.float().norm())):
            raise RuntimeError("its result differs")
        return graph

    def _refuse(self, key: Hashable, reason: str, is_general: bool) -> None:
        """Stop trying this key, or all keys if the cause lies in the model. One client's adapter must not do that."""
        what = "decoding goes" if is_general else "batches of one shape go"
        logging.getLogger("swarm").warning("%s on without CUDA graphs: %s", what, reason)
        self._refused.add(key)
        if is_general:
            self.is_usable = False
        if not self._graphs:
            self._memory_pool = torch.cuda.graph_pool_handle()

    def _forget(self) -> None:
        self._graphs.clear()
        self._calls.clear()
        self._refused.clear()
        self._memory_pool = torch.cuda.graph_pool_handle()  # A pool ends with its last graph.
