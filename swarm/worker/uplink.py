"""A worker's connections to one coordinator: the control stream, and the relay beside it."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from swarm.wire import swarm_pb2 as pb
from swarm.wire.channels import credentials, dial
from swarm.wire.frames import BadFrame, unwrap, wrap
from swarm.wire.swarm_pb2_grpc import CoordinatorStub

_DESCRIBE_SECONDS = 10.0
_CONTROL_PATIENCE = 15.0
_RELAY_PATIENCE = 30.0
_RETRY_SECONDS = 0.5


class Uplink:
    """Used once: when the control stream ends, the worker makes another."""

    def __init__(self, address: str, token: str) -> None:
        self.metadata = credentials(token)
        # Two connections, so that relayed tensors never delay a heartbeat.
        self._channels = dial(address, _CONTROL_PATIENCE), dial(address, _RELAY_PATIENCE)
        self._control, self._bulk = map(CoordinatorStub, self._channels)
        self.relay = self._bulk.Relay
        self._reports: queue.SimpleQueue[pb.Report | None] = queue.SimpleQueue()
        self._closed = threading.Event()

    def describe(self) -> pb.RunSpec:
        return self._control.Describe(pb.Empty(), metadata=self.metadata, timeout=_DESCRIBE_SECONDS)

    def report(self, report: Any) -> None:
        if not self._closed.is_set():
            self._reports.put(wrap(pb.Report, report))

    def commands(self) -> Iterator[Any]:
        """Opens the control stream."""
        return map(unwrap, self._control.Control(iter(self._reports.get, None), metadata=self.metadata))

    def collect(self, me: pb.Peer, deliver: Callable[[Iterable[pb.Frame]], None]) -> None:
        """Fetch relayed parcels until closed."""
        while not self._closed.is_set():
            with suppress(grpc.RpcError, BadFrame, ValueError):  # ValueError: the channel was closed meanwhile
                deliver(self._bulk.Collect(me, metadata=self.metadata))
            self._closed.wait(_RETRY_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._reports.put(None)
        for channel in self._channels:
            channel.close()
