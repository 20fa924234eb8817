"""Buffers on the device that images are copied into, behind the compute."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from swarm.model.serving.offload.images import HostImage, Image, new_buffer

_STAGED_BYTES = 16 << 20  # An image goes from the disk to a GPU in pieces of this size.
_CPU = torch.device("cpu")

Wait = Callable[[], None]


class ImageLoader:
    """Copies images to the device on a thread of its own, one after another. On CUDA it has its own stream too."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.loaded_bytes = 0
        self._thread = ThreadPoolExecutor(1, "offload")
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staging: list[tuple[HostImage, Any]] = []  # Each buffer has the event of the latest copy from it.

    def start(self, image: Image, buffer: Tensor) -> Wait:
        """Begin a copy, which follows all that the device has been given to do. Call the result before any use."""
        self.loaded_bytes += image.size
        target = buffer[: image.size]
        if self._stream:
            is_free = torch.cuda.current_stream(self.device).record_event()
            queued = self._thread.submit(self._copy_to_gpu, image, target, is_free)
            return lambda: torch.cuda.current_stream(self.device).wait_event(queued.result())
        assert not isinstance(image, HostImage)
        if target.is_cpu:
            return self._thread.submit(image.file.read, image.offset, target).result
        staged = new_buffer(image.size, _CPU)  # Only the compute thread may give an Apple GPU work.
        read: Future[None] = self._thread.submit(image.file.read, image.offset, staged)

        def copy() -> None:
            read.result()
            target.copy_(staged)

        return copy

    def _copy_to_gpu(self, image: Image, target: Tensor, is_free: Any) -> Any:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            self._stream.wait_event(is_free)
            if isinstance(image, HostImage):
                target.copy_(image.values, non_blocking=True)
                return self._stream.record_event()
            for start in range(0, image.size, _STAGED_BYTES):
                piece = target[start : start + _STAGED_BYTES]
                staging = self._take_staging()
                image.file.read(image.offset + start, staging.values[: len(piece)])
                piece.copy_(staging.values[: len(piece)], non_blocking=True)
                self._staging.append((staging, self._stream.record_event()))
            return self._stream.record_event()

    def _take_staging(self) -> HostImage:
        """Two buffers take turns, so that the disk fills one while the GPU empties the other."""
        if len(self._staging) < 2:
            return HostImage(new_buffer(_STAGED_BYTES, _CPU), self.device)
        staging, is_copied = self._staging.pop(0)
        is_copied.synchronize()
        return staging


class Slot:
    """A buffer on the device, and the image that it has or is getting. Only the compute thread uses it."""

    def __init__(self, loader: ImageLoader, size: int) -> None:
        self._loader = loader
        self.buffer = new_buffer(size, loader.device)
        self.image: Image | None = None
        self._wait: Wait | None = None

    def load(self, image: Image) -> None:
        """Begin to replace what it has, unless that is this image."""
        if image is not self.image:
            self._wait = self._loader.start(image, self.buffer)
            self.image = image

    def wait(self) -> None:
        """Have what the device does next find the image there."""
        wait = self._wait
        self._wait = None
        try:
            if wait:
                wait()
        except BaseException:
            self.image = None
            raise
