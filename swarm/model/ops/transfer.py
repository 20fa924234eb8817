"""Brings many small arrays to a device in one copy, for which the host does not wait."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is less aligned.


def packed_bytes(arrays: Mapping[str, np.ndarray]) -> int:
    """Return the size of the buffer that `upload_arrays` needs."""
    return sum(_aligned(array.nbytes) for array in arrays.values())


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def upload_arrays(
    arrays: Mapping[str, np.ndarray], device: torch.device, buffer: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the arrays as tensors on the device.

    With a `buffer` of bytes, they are views of it, and the last has as many further rows as fit there. So a CUDA graph
    that reads them serves every length of the last.
    """
    if device.type == "cpu" and buffer is None:
        return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    staged = torch.empty(packed_bytes(arrays), dtype=torch.uint8, pin_memory=device.type == "cuda")
    staged_bytes = staged.numpy()
    starts = {}
    start = 0
    for name, array in arrays.items():
        starts[name] = start
        staged_bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        start += _aligned(array.nbytes)
    target = torch.empty_like(staged, device=device) if buffer is None else buffer
    target[: len(staged)].copy_(staged, non_blocking=device.type == "cuda")
    tensors = {}
    for number, (name, array) in enumerate(arrays.items(), 1):
        size = array.nbytes
        rows = len(array)
        if buffer is not None and number == len(arrays):
            rows = (len(buffer) - starts[name]) // array[0].nbytes
            size = rows * array[0].nbytes
        section = target[starts[name] : starts[name] + size]
        tensors[name] = section.view(getattr(torch, array.dtype.name)).view(rows, *array.shape[1:])
    return tensors
