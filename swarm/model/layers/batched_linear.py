"""A faster linear layer for a few rows at a time, whose weights remain ordinary parameters."""

import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swarm.model.ops.cpu_linear import suits_parameter_kernel, times_parameter

_KERNEL_ROWS = 256  # Beyond this many rows, PyTorch is as fast.
_SHARED_ROWS = 16  # Up to this many rows, reading the weights takes longer than multiplying by them.
_SHARED_WEIGHTS = 1 << 22  # From this many weights on, a pass takes much longer than waking a thread.
_MAX_WAIT_SECONDS = 0.01  # A thread waits at most this long for the rest of a burst.


def use_fast_linear(layer: Any) -> None:
    """Make a layer use the CPU kernels, or else the memory layout in which PyTorch multiplies a row fastest."""
    weight = layer.weight
    is_cpu_fp32 = weight.is_cpu and weight.dtype == torch.float32
    if is_cpu_fp32 and not suits_parameter_kernel(weight):
        weight.data = weight.T.contiguous().T
    elif type(layer) is torch.nn.Linear:
        layer.__class__ = _FastLinear


class _FastLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and self.bias is None
        if not (is_plain and input.is_cpu and weight.is_cpu and input.dtype == weight.dtype == torch.float32):
            return super().forward(input)
        is_few_rows = input.shape[-1] == weight.shape[1] and input.numel() <= _SHARED_ROWS * weight.shape[1]
        if not is_few_rows or weight.numel() < _SHARED_WEIGHTS:
            return _multiply(weight, input)
        rows = input.reshape(-1, weight.shape[1])
        return _passes.multiply(weight, rows).view(*input.shape[:-1], len(weight))


def _multiply(weight: Tensor, x: Tensor) -> Tensor:
    if x.shape[-1] != weight.shape[1] or x.numel() > _KERNEL_ROWS * x.shape[-1] or not suits_parameter_kernel(weight):
        return torch.nn.functional.linear(x, weight)
    return times_parameter(x.reshape(-1, x.shape[-1]).contiguous(), weight).view(*x.shape[:-1], len(weight))


@dataclass(eq=False)
class _Call:
    weight: Tensor
    rows: Tensor
    result: Tensor | None = None


class _SharedPasses:
    """Threads share a pass through the weights. Their rows come in bursts, as workers answer a batch at once."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._calls: set[_Call] = set()
        # The thread that ran the last pass, and how long that took.
        self._leader = 0
        self._seconds = 0.0

    def multiply(self, weight: Tensor, rows: Tensor) -> Tensor:
        own = _Call(weight, rows)
        try:
            self._calls.add(own)
            with self._turn:
                if own.result is None:
                    if self._leader != threading.get_ident():  # A thread that is alone never waits.
                        time.sleep(min(self._seconds, _MAX_WAIT_SECONDS))
                    waiting = [call for call in self._calls.copy() if call.weight is weight and call.result is None]
                    self._answer(waiting)
        finally:
            self._calls.discard(own)
        assert own.result is not None
        return own.result

    def _answer(self, calls: list[_Call]) -> None:
        start = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():  # The others may change their results in place.
            results = _multiply(calls[0].weight, torch.cat([call.rows for call in calls]))
            for call, result in zip(calls, results.split([len(call.rows) for call in calls]), strict=True):
                call.result = result
        self._leader = threading.get_ident()
        self._seconds = time.perf_counter() - start


_passes = _SharedPasses()
