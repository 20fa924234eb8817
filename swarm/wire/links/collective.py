"""A link whose tensors go through a process group of two ranks: NCCL between GPUs, or gloo between CPUs.

The group moves only raw bytes, point to point. Headers, tensors on the host and the rendezvous take the encrypted
stream underneath.

An NCCL kernel occupies its GPU until the peer's kernel runs, and CUDA may queue any two kernels one behind the other.
Two workers who sent to each other at once could so wait forever. Therefore a worker takes part in one transfer at a
time, and the two ends take their locks in the order of their ids before either launches anything. The compute stream
never waits for a transfer: the link's thread polls it, and aborts the group if it takes too long.
"""

import datetime
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from swarm.wire.frames import BadFrame
from swarm.wire.links import staging
from swarm.wire.links.encrypted_stream import EncryptedStreamLink
from swarm.wire.links.handshake import is_tcp

_SETUP_SECONDS = 30
_POLL_SECONDS = 0.00005
_SLOWEST_BYTES_PER_SECOND = 20e6
_SENDER = 0
_RECEIVER = 1
_READY = b"ready"
_LOCKED = b"locked"
_TEST_BYTES = 256
_NCCL_ENVIRONMENT = {
    # PyTorch's watchdog would end the process at an error or a timeout. With a blocking wait, none is started.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # These would use the store from other threads.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(_SETUP_SECONDS),
    "NCCL_RAS_ENABLE": "0",  # It listens on a port of its own.
}
NCCL_WITHIN_NODE = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}

_transfer_locks: dict[str, threading.Lock] = {}  # Each worker has one, which outlasts its links.
_nccl_scope: dict[str, bool] = {}


def backend_for(device: torch.device) -> str:
    """Return the backend that serves a device, or "" if this PyTorch has none."""
    if not dist.is_available():
        return ""
    if device.type == "cuda" and dist.is_nccl_available():
        return "nccl"
    if device.type == "cpu" and dist.is_gloo_available():
        return "gloo"
    return ""


def card_of(device: torch.device) -> str:
    """Return a GPU's UUID, which is the same in every process that sees it, or "" for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


@dataclass(frozen=True)
class GroupMember:
    """How one end takes part in a group."""

    device: torch.device
    is_sender: bool
    own_id: str
    peer_id: str
    patience: float  # It gives up on a peer that is silent for this many seconds during a transfer.


def _peer_store(send: Callable[[bytes], None], receive: Callable[[], bytes]) -> Any:
    """Return a rendezvous store that passes each entry to the peer, and so listens nowhere."""
    entries: dict[str, bytes] = {}

    class PeerStore(dist.Store):  # A PyTorch without `torch.distributed` lacks the base class.
        def set(self, key: str, value: Any) -> None:
            entries[key] = bytes(value)
            send(key.encode() + b"\0" + entries[key])

        def get(self, key: str) -> bytes:
            while key not in entries:
                name, _, value = receive().partition(b"\0")
                entries[name.decode()] = value
            return entries[key]

        def wait(self, keys: list[str], timeout: Any = None) -> None:
            for key in keys:
                self.get(key)

        def check(self, keys: list[str]) -> bool:
            return all(key in entries for key in keys)

    return PeerStore()


def _configure_nccl(is_local: bool) -> None:
    """NCCL reads its environment once, so a process keeps the scope of its first group."""
    if _nccl_scope.setdefault("is_local", is_local) != is_local:
        raise ConnectionError("NCCL was set up for another `network`")
    os.environ.update(_NCCL_ENVIRONMENT)
    if is_local:
        os.environ.update(NCCL_WITHIN_NODE)


class CollectiveLink(EncryptedStreamLink):
    """Over a Unix socket the group binds only to loopback. Call `connect` before anything else."""

    def __init__(self, connection: socket.socket, secret: bytes, member: GroupMember) -> None:
        super().__init__(connection, secret, member.is_sender)
        self.kind = backend_for(member.device)
        self.device = member.device
        self._member = member
        self._group: Any = None
        self._store: Any = None  # The group does not keep its store's Python half alive.

    def connect(self) -> None:
        """Form the group, and prove it with a first transfer, in which NCCL makes its connections."""
        self._store = _peer_store(self._signal, functools.partial(self._hear, _SETUP_SECONDS))
        rank = _SENDER if self._member.is_sender else _RECEIVER
        self._group = self._nccl_group(rank) if self.kind == "nccl" else self._gloo_group(rank)
        pattern = torch.arange(_TEST_BYTES, dtype=torch.uint8)
        if self._member.is_sender:
            self._transfer(pattern.to(self.device), _SETUP_SECONDS)
            self._expect(_READY, _SETUP_SECONDS)
            return
        received = staging.device_buffer(_TEST_BYTES, self.device)
        self._transfer(received, _SETUP_SECONDS)
        if not torch.equal(received.cpu(), pattern):
            raise RuntimeError(f"{self.kind} delivered other bytes than were sent")
        self._signal(_READY)

    def _nccl_group(self, rank: int) -> Any:
        _configure_nccl(is_local=not is_tcp(self._connection))
        torch.cuda.set_device(self.device)
        # Streams of high priority come from another pool than the side streams, so no copy queues behind a transfer.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.blocking = 0  # Only such a communicator can be aborted at any point.
        return dist.ProcessGroupNCCL(self._store, rank, 2, options)

    def _gloo_group(self, rank: int) -> Any:
        host = self._connection.getsockname()[0] if is_tcp(self._connection) else "127.0.0.1"
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._threads = 1
        options._timeout = datetime.timedelta(seconds=_SETUP_SECONDS)
        return gloo(self._store, rank, 2, options)

    def is_on_device(self, body: Tensor) -> bool:
        return body.device.type == self.device.type

    def write(self, header: bytes, body: Tensor | None) -> None:
        if body is None or not self.is_on_device(body):
            super().write(header, body)
            return
        super().write(header, None)
        self._transfer(body, self._member.patience)

    def read_body(self, size: int, device: torch.device | None, on_progress: Callable[[], None]) -> Tensor:
        if device is None:
            return super().read_body(size, device, on_progress)
        body = staging.device_buffer(size, self.device)
        self._transfer(body, self._member.patience)
        return body

    def _signal(self, word: bytes) -> None:
        super().write(word, None)

    def _hear(self, patience: float | None) -> bytes:
        """Return the peer's next word. Each sign of life renews the patience."""
        self._connection.settimeout(patience)
        try:
            word = b""
            while not word:
                word = self.read_header()
            return word
        finally:
            self._connection.settimeout(None)

    def _expect(self, word: bytes, patience: float | None) -> None:
        if self._hear(patience) != word:
            raise BadFrame("the two ends of a transfer are out of step")

    @contextmanager
    def _both_locks(self) -> Iterator[None]:
        """Hold this worker's lock, once the peer holds its own for the same transfer."""
        member = self._member
        lock = _transfer_locks.setdefault(member.own_id, threading.Lock())
        locks_first = member.own_id < member.peer_id
        if member.is_sender:
            self._expect(_READY, None)  # A receiver with a backlog may take long, and no lock is held meanwhile.
        else:
            self._signal(_READY)
        if not locks_first:
            self._expect(_LOCKED, None)
        while not lock.acquire(timeout=member.patience / 4):
            self._signal(b"")
        try:
            self._signal(_LOCKED)
            if locks_first:
                self._expect(_LOCKED, member.patience)
            yield
        finally:
            lock.release()

    def _transfer(self, body: Tensor, patience: float) -> None:
        seconds = patience + len(body) / _SLOWEST_BYTES_PER_SECOND
        # NCCL's stream first waits for the current one, which must not be the compute stream.
        stream = torch.cuda.stream(staging.side_stream(self.device, "nccl")) if body.is_cuda else nullcontext()
        with self._both_locks(), stream:
            try:
                self._wait(self._launch(body), seconds)
            except (RuntimeError, OSError) as error:
                self._abort()  # Its kernel must be gone before the next transfer takes the lock.
                raise ConnectionError(f"a transfer through {self.kind} failed: {error}") from error

    def _launch(self, body: Tensor) -> Any:
        if self._member.is_sender:
            return self._group.send([body], _RECEIVER, 0)
        return self._group.recv([body], _SENDER, 0)

    def _wait(self, work: Any, seconds: float) -> None:
        if self.kind == "gloo":  # Its work completes only within `wait`.
            work.wait(datetime.timedelta(seconds=seconds))
            return
        deadline = time.monotonic() + seconds
        while not work.is_completed():
            if self.is_interrupted or time.monotonic() > deadline:
                raise TimeoutError("the peer does not take part")
            time.sleep(_POLL_SECONDS)
        work.wait()  # Work that failed also counts as completed, and raises here.

    def _abort(self) -> None:
        group = self._group
        self._group = None
        if group is not None:
            group.abort()

    def close(self) -> None:
        super().close()
        self._abort()
        self._store = None
