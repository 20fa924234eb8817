"""A link within one node: a ring of slots in shared memory, with headers and credits on a Unix socket.

The memory is a memfd, which has no name and goes with the last process that maps it.
"""

import mmap
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from swarm.wire.links import staging
from swarm.wire.links.link import Link, header_length

SLOTS = 4
SLOT_BYTES = 4 << 20  # A CPU's gradient bucket fits, and is summed straight from its slot.
_PREFIX_BYTES = 4
_SIGNAL = b"\0"  # From the sender it says that the next slot is full, and from the receiver that the oldest is free.


def is_supported() -> bool:
    return hasattr(os, "memfd_create")


class SharedMemoryLink(Link):
    """Both ends go through the slots in the same order. A body that is larger than a slot takes several."""

    kind = "shm"

    def __init__(self, connection: socket.socket, is_sender: bool) -> None:
        super().__init__(connection)
        descriptor = self._create() if is_sender else self._take()
        try:
            memory = mmap.mmap(descriptor, SLOTS * SLOT_BYTES)
        finally:
            os.close(descriptor)
        self._slots = np.frombuffer(memory, np.uint8).reshape(SLOTS, SLOT_BYTES)
        self._incoming = connection.makefile("rb")
        self._turn = 0
        self._credits = SLOTS
        self._is_lent = False

    def _create(self) -> int:
        descriptor = os.memfd_create("swarm-link")
        try:
            os.ftruncate(descriptor, SLOTS * SLOT_BYTES)
            socket.send_fds(self._connection, [_SIGNAL], [descriptor])
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _take(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._connection, 1, 1)
        if not descriptors:
            raise ConnectionError("the peer sent no shared memory")
        return descriptors[0]

    def _next_slot(self, size: int) -> np.ndarray:
        slot = self._slots[self._turn % SLOTS, :size]
        self._turn += 1
        return slot

    def write(self, header: bytes, body: Tensor | None) -> None:
        unsent = len(header).to_bytes(_PREFIX_BYTES, "little") + header
        if body is None:
            self._connection.sendall(unsent)
            return
        data = body.numpy()
        for start in range(0, len(data), SLOT_BYTES):
            chunk = data[start : start + SLOT_BYTES]
            self._take_credit()
            np.copyto(self._next_slot(len(chunk)), chunk)
            self._connection.sendall(unsent + _SIGNAL)
            unsent = b""

    def takes_at_once(self, size: int) -> bool:
        if not self._credits:
            with suppress(BlockingIOError):
                self._credits = len(self._connection.recv(SLOTS, socket.MSG_DONTWAIT))
        return self._credits > 0 and self._socket_takes(size)

    def _take_credit(self) -> None:
        if not self._credits:
            self._credits = len(self._connection.recv(SLOTS))
        if not self._credits:
            raise ConnectionError("the peer closed the link")
        self._credits -= 1

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise ConnectionError("the peer closed the link")
        return data

    def read_header(self) -> bytes:
        if self._is_lent:
            self._is_lent = False
            self._connection.sendall(_SIGNAL)
        return self._read(header_length(self._read(_PREFIX_BYTES)))

    def lends(self, size: int) -> bool:
        return size <= SLOT_BYTES

    def read_body(self, size: int, device: torch.device | None, on_progress: Callable[[], None]) -> Tensor:
        if self.lends(size):
            self._read(len(_SIGNAL))
            self._is_lent = True
            return torch.from_numpy(self._next_slot(size))
        body = staging.host_buffer(size, device)
        data = body.numpy()
        for start in range(0, size, SLOT_BYTES):
            chunk = data[start : start + SLOT_BYTES]
            self._read(len(_SIGNAL))
            np.copyto(chunk, self._next_slot(len(chunk)))
            self._connection.sendall(_SIGNAL)
            on_progress()
        return body

    def close(self) -> None:
        self._incoming.close()
        self._slots = np.empty((0, 0), np.uint8)  # The memory is unmapped with its last view.
        super().close()
