"""Memory in huge pages, for weights. Decoding reads all of them for each token, and would miss the TLB every 4 KiB."""

import contextlib
import mmap
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_REGION_BYTES = 256 << 20  # Only the part that is in use takes memory.
_MIN_BYTES = 256 << 10  # A smaller tensor stays in ordinary memory.


class _Regions:
    """Hands out consecutive ranges, as most matrices are too small for huge pages of their own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._region: mmap.mmap | None = None
        self._used = 0

    def allocate(self, size: int) -> np.ndarray:
        """Return bytes that go back to the system with their last view."""
        size += -size % mmap.PAGESIZE
        with self._lock:
            if self._region is None or self._used + size > len(self._region):
                self._region = mmap.mmap(-1, max(size + _HUGE_PAGE, _REGION_BYTES), mmap.MAP_PRIVATE)
                self._used = 0
                with contextlib.suppress(OSError):  # The kernel may lack transparent huge pages.
                    self._region.madvise(mmap.MADV_HUGEPAGE)
            region = self._region
            start = self._used
            self._used += size
        array = np.frombuffer(region, np.uint8, size, start)
        weakref.finalize(array, region.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return array


_regions = _Regions()


def in_huge_pages(tensor: Tensor) -> Tensor:
    """Return a contiguous copy."""
    if tensor.nbytes < _MIN_BYTES:
        return tensor.clone(memory_format=torch.contiguous_format)
    memory = torch.from_numpy(_regions.allocate(tensor.nbytes))[: tensor.nbytes]
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
