"""The interface of every link, and messages on top of it."""

import select
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from swarm.wire import swarm_pb2 as pb
from swarm.wire.channels import MAX_MESSAGE_BYTES
from swarm.wire.frames import BadFrame, Deferred, Outgoing, check_header, from_bytes, to_header, unwrap, wire_bytes
from swarm.wire.links import staging


class Received(NamedTuple):
    """A message and its tensor. A borrowed tensor is valid only until the link is read again."""

    message: Any
    payload: Tensor | None
    is_borrowed: bool = False


class Link(ABC):
    """One end of a one-way connection between two workers. A message is a header and at most one tensor, its body.

    One thread at a time writes to a link, and one reads. Any thread may interrupt it. A broken link raises `OSError`.
    """

    kind: str
    device = torch.device("cpu")  # It takes bodies that are on this device, or on the host.

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._closing = threading.Lock()
        self.is_interrupted = False

    @abstractmethod
    def write(self, header: bytes, body: Tensor | None) -> None:
        """Return once the body's bytes are no longer needed. An empty header only shows that the sender is alive."""

    @abstractmethod
    def read_header(self) -> bytes: ...

    @abstractmethod
    def read_body(self, size: int, device: torch.device | None, on_progress: Callable[[], None]) -> Tensor:
        """Return the bytes of a body. `device` is where they are bound for, if the sender had them on its own."""

    def takes_at_once(self, size: int) -> bool:
        """Return whether a message of this size can be written without waiting for the peer."""
        return False

    def _socket_takes(self, size: int) -> bool:
        """Linux finds a socket writable while a third of its buffer is free, and counts up to twice the bytes."""
        if sys.platform != "linux" or self.is_interrupted:
            return False
        poller = select.poll()
        poller.register(self._connection, select.POLLOUT)
        return 8 * size < self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) and bool(poller.poll(0))

    def lends(self, size: int) -> bool:
        """Whether `read_body` returns a view of the link's own memory for a body of this size."""
        return False

    def is_on_device(self, body: Tensor) -> bool:
        return body.is_cuda

    def interrupt(self) -> None:
        """Make the current and all later calls fail, at both ends."""
        self.is_interrupted = True
        with self._closing, suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        with self._closing:
            self._connection.close()

    def send(self, message: Any, payload: Outgoing, ready: torch.cuda.Event | None = None) -> None:
        """Send a message. `ready` follows the kernels that make its payload."""
        if isinstance(payload, Deferred):
            payload = payload.read()
            ready = staging.ready_event(payload)
        header, tensors = to_header(message, payload)
        if len(tensors) > 1:
            raise ValueError("a link takes at most one tensor in a message")
        body = None
        if tensors and tensors[0].numel():
            header.tensors[0].is_on_device = self.is_on_device(tensors[0])
            body = staging.outgoing_bytes(tensors[0], ready, self.device)
        self.write(header.SerializeToString(), body)

    def receive(self, limit: int, device: torch.device, on_progress: Callable[[], None]) -> Received:
        """Wait for a message of at most `limit` bytes. What was on the sender's GPU goes to `device`."""
        header = self._next_header()
        on_progress()
        message = unwrap(header)
        check_header(header, limit)
        if not header.tensors:
            return Received(message, None)
        if len(header.tensors) > 1:
            raise BadFrame("a link takes at most one tensor in a message")
        kind = header.tensors[0]
        size = wire_bytes(kind)
        if not size:
            return Received(message, from_bytes(kind, torch.empty(0, dtype=torch.uint8)))
        body = self.read_body(size, device if kind.is_on_device else None, on_progress)
        is_borrowed = self.lends(size) and not kind.is_int8
        if kind.is_on_device and device.type == "cuda" and not body.is_cuda:
            body = staging.upload(body, device)
            is_borrowed = is_borrowed and not body.is_cuda
        return Received(message, from_bytes(kind, body), is_borrowed)

    def _next_header(self) -> pb.PeerMessage:
        data = b""
        while not data:
            data = self.read_header()
            if self.is_interrupted:  # The socket still gives what it had buffered.
                raise ConnectionError("the link was interrupted")
        try:
            return pb.PeerMessage.FromString(data)
        except DecodeError:
            raise BadFrame("a header is not a message") from None


def header_length(prefix: bytes) -> int:
    length = int.from_bytes(prefix, "little")
    if length > MAX_MESSAGE_BYTES:
        raise BadFrame(f"a header of {length:,} bytes is above the limit of {MAX_MESSAGE_BYTES:,}")
    return length
