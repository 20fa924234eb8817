"""A worker's streams to other workers: direct, or through the coordinator while that fails."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from torch import Tensor

from swarm.wire import swarm_pb2 as pb
from swarm.wire.channels import dial
from swarm.wire.frames import to_frames
from swarm.wire.swarm_pb2_grpc import WorkerStub

_PROBE_SECONDS = 10.0
_IDLE_SECONDS = 60.0  # before a broken link is forgotten


class _Stream:
    """One call, fed from a queue by gRPC's own thread."""

    def __init__(self, method: Any, metadata: Any, on_failure: Callable[[], None]) -> None:
        self.parcels: queue.SimpleQueue[tuple[str, Any, Tensor | None] | None] = queue.SimpleQueue()
        self._on_failure = on_failure
        self.call = method.future(self._frames(), metadata=metadata)

    def watch(self) -> None:
        self.call.add_done_callback(self._ended)

    def _frames(self) -> Iterator[pb.Frame]:
        while (parcel := self.parcels.get()) is not None:
            yield from to_frames(*parcel)
            del parcel  # it may be a view of a buffer that is no longer held

    def _ended(self, call: Any) -> None:
        self.parcels.put(None)
        if call.code() != grpc.StatusCode.OK:
            self._on_failure()


class _Link:
    def __init__(self, channel: grpc.Channel) -> None:
        self.channel, self.push = channel, WorkerStub(channel).Push
        self.stream: _Stream | None = None
        self.probe: Any = None  # an empty call, which tells when the direct way works again
        self.failed_at: float | None = None
        self.used_at = 0.0


class Links:
    """`send` never blocks. `on_loss` is told the peer whenever parcels may have been lost."""

    def __init__(self, relay: Any, metadata: Any, patience: float, on_loss: Callable[[str], None]) -> None:
        self._relay, self._metadata, self._patience, self._on_loss = relay, metadata, patience, on_loss
        self._links: dict[str, _Link] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def send(self, peer: pb.Peer, parcel: Any, tensor: Tensor | None) -> None:
        with self._lock:
            if peer.id not in self._links:
                self._links[peer.id] = _Link(dial(peer.address, self._patience))
            link = self._links[peer.id]
            link.used_at = time.monotonic()
            if link.failed_at is not None:
                self._try_direct(link)
            is_new = link.stream is None
            stream = link.stream = link.stream or self._open(peer.id, link)
            stream.parcels.put((peer.id, parcel, tensor))
            if is_new:
                stream.watch()

    def _open(self, worker: str, link: _Link) -> _Stream:
        def failed() -> None:
            with self._lock:
                if link.stream is stream:
                    link.stream, link.failed_at = None, time.monotonic()
            if not self._is_closed:
                self._on_loss(worker)

        stream = _Stream(link.push if link.failed_at is None else self._relay, self._metadata, failed)
        return stream

    def _try_direct(self, link: _Link) -> None:
        assert link.failed_at is not None
        if link.probe is None and link.used_at - link.failed_at > _PROBE_SECONDS:
            link.probe = link.push.future(iter(()), metadata=self._metadata, timeout=self._patience)
        elif link.probe is not None and link.probe.done():
            is_back, link.probe = link.probe.code() == grpc.StatusCode.OK, None
            link.failed_at = None if is_back else link.used_at
            if is_back and link.stream:
                link.stream.parcels.put(None)  # after what is queued
                link.stream = None

    def forget_broken(self) -> None:
        """Most are to workers that are gone for good."""
        with self._lock:
            horizon = time.monotonic() - _IDLE_SECONDS
            stale = [
                id for id, link in self._links.items() if link.failed_at and max(link.failed_at, link.used_at) < horizon
            ]
            links = [self._links.pop(id) for id in stale]
        self._close(links)

    def close(self) -> None:
        with self._lock:
            self._is_closed, links = True, list(self._links.values())
            self._links.clear()
        self._close(links)

    @staticmethod
    def _close(links: list[_Link]) -> None:
        for link in links:
            if stream := link.stream:
                stream.parcels.put(None)
            link.channel.close()
