"""Images: the tensors of a block or an expert as one run of bytes, in the very layout that the device computes with."""

import bisect
import functools
import logging
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from swarm.errors import SwarmError, describe

DISK_PAGE = 4096  # Direct reads and writes need their addresses, offsets and sizes to be multiples of this.
_TENSOR_ALIGNMENT = 256
_SPARE_DISK_BYTES = 1 << 30  # This much of the disk stays free.


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def new_buffer(size: int, device: torch.device) -> Tensor:
    """Return uninitialized bytes. On the host they suit direct reads, and take memory only once they are written."""
    size = _round_up(size, DISK_PAGE)
    with torch.inference_mode(False):
        if device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)
        buffer = torch.empty(size + DISK_PAGE, dtype=torch.uint8)
        start = -buffer.data_ptr() % DISK_PAGE
        return buffer[start : start + size]


def view_at(buffer: Tensor, offset: int, like: Tensor) -> Tensor:
    """Return a tensor of the same type, shape and strides that lies in a buffer."""
    return buffer[offset:].view(like.dtype).as_strided(like.shape, like.stride()).data


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def tensors_met(replace_all: Callable[[Callable[[Tensor], Tensor]], object]) -> list[Tensor]:
    """Return the tensors that a function such as `FrozenLinear.with_tensors` would replace."""
    tensors = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    replace_all(note)
    return tensors


class ImageLayout:
    """Where some tensors lie in an image. Those that are views of each other stay so."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.numel()]
        self._starts: list[int] = []  # These are the addresses of the runs of memory that the tensors cover.
        self._offsets: list[int] = []
        run_end = 0
        size = 0
        for start, extent in sorted((tensor.data_ptr(), _extent(tensor)) for tensor in self._tensors):
            if start >= run_end:
                self._starts.append(start)
                self._offsets.append(_round_up(size, _TENSOR_ALIGNMENT))
            run_end = max(run_end, start + extent)
            size = self._offsets[-1] + run_end - self._starts[-1]
        self.size = _round_up(size, DISK_PAGE)

    def view(self, buffer: Tensor, tensor: Tensor) -> Tensor:
        """Return what stands for one of the tensors in a buffer that has the image, or is going to."""
        if not tensor.numel():
            return tensor
        run = bisect.bisect_right(self._starts, tensor.data_ptr()) - 1
        return view_at(buffer, self._offsets[run] + tensor.data_ptr() - self._starts[run], tensor)

    def pack(self) -> Tensor:
        """Return the image, on the host."""
        image = new_buffer(self.size, torch.device("cpu")).zero_()
        for tensor in self._tensors:
            self.view(image, tensor).copy_(tensor)
        return image


def _unpin(values: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # A copy from it may be under way.
    torch.cuda.cudart().cudaHostUnregister(values.data_ptr())


class HostImage:
    """An image in a GPU's host. It is pinned where it lies, as PyTorch would round its size up to a power of two."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.values = values
        self.size = len(values)
        with torch.cuda.device(device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(values.data_ptr(), self.size, 0))
        weakref.finalize(self, _unpin, values, device).atexit = False


@functools.cache
def _warn_if_in_memory(folder: Path) -> None:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs"):
        logging.getLogger("swarm").warning("%s is in memory, so offloading there takes memory beyond --memory", folder)


class ImageFile:
    """A block's images in a file that has no name, and so goes with the last of them or with the process.

    On Linux it bypasses the page cache: a cache that is smaller than the model would never have the
    block that comes next, and would push out other programs' files.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._size = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        except OSError as error:
            raise SwarmError(f"cannot offload to {folder}: {describe(error)}") from None
        if sys.platform == "linux":
            _warn_if_in_memory(folder)
            with suppress(OSError):  # Some file systems lack direct access.
                direct = os.open(f"/proc/self/fd/{self._file.fileno()}", os.O_RDWR | os.O_DIRECT)
                os.dup2(direct, self._file.fileno(), inheritable=False)
                os.close(direct)
        weakref.finalize(self, self._file.close)

    def append(self, values: Tensor) -> "DiskImage":
        """Write an image. Nothing may read the file meanwhile."""
        image = DiskImage(self, self._size, len(values))
        data = values.numpy().data
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise SwarmError(f"cannot offload to {self._folder}: {describe(error)}") from None
        self._size += image.size
        return image

    def read(self, offset: int, buffer: Tensor) -> None:
        """Fill a buffer on the host. One thread may read at a time."""
        data = buffer.numpy().data
        try:
            self._file.seek(offset)
            while data:
                count = self._file.readinto(data)
                if not count:
                    raise OSError("the file ends early")
                data = data[count:]
        except OSError as error:
            raise SwarmError(f"cannot read the weights offloaded to {self._folder}: {describe(error)}") from None


@dataclass(frozen=True, eq=False)
class DiskImage:
    """An image in a file."""

    file: ImageFile
    offset: int
    size: int


Image = HostImage | DiskImage


def require_disk_space(folder: Path, size: float) -> None:
    """Raise unless this many more bytes would leave some of the disk free."""
    free = shutil.disk_usage(folder).free
    if size + _SPARE_DISK_BYTES > free:
        raise SwarmError(
            f"cannot offload to {folder}: its disk is too full, with {free >> 20:,} MiB free, of which "
            f"{_SPARE_DISK_BYTES >> 20:,} stay so, and the blocks need {int(size) >> 20:,} MiB more; "
            "make room, choose another folder, or lower --max-blocks"
        )
