"""A worker's streams to other workers: direct, or through the coordinator while that fails.

A direct route starts on gRPC, and moves to a faster link as soon as one is open. So no message waits for a link that a
firewall blocks, or that the peer's release lacks.
"""

import functools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.channels import dial, signed
from swarm.wire.coordinator_channel import CoordinatorChannel
from swarm.wire.frames import Outgoing, queued_frames
from swarm.wire.swarm_pb2_grpc import WorkerStub
from swarm.worker.net.link_sender import LinkSender
from swarm.worker.net.link_setup import LinkSetup

_PROBE_SECONDS = 10.0
_IDLE_SECONDS = 60.0  # A broken route is forgotten after this long.
_MOST_BREAKS = 3  # A kind of link that has broken this often is no longer tried with that peer.


class _Stream:
    """One call, fed from a queue by gRPC's own thread."""

    def __init__(
        self, kind: str, start: Callable[[Iterator[pb.Frame]], Any], on_failure: Callable[[Any], None]
    ) -> None:
        self.kind = kind
        self.messages: queue.SimpleQueue[tuple[Any, Outgoing] | None] = queue.SimpleQueue()
        self._on_failure = on_failure
        self._is_finished = False
        self._call = start(queued_frames(self.messages))

    def watch(self) -> None:
        self._call.add_done_callback(self._ended)

    def put(self, message: Any, payload: Outgoing) -> None:
        self.messages.put((message, payload))

    def hand_over(self, successor: LinkSender) -> None:
        """Pass on the messages that still wait, and end the call after the rest."""
        with suppress(queue.Empty):
            while item := self.messages.get_nowait():
                successor.put(*item)
        self.finish()

    def finish(self) -> None:
        """End the call after what is queued."""
        self._is_finished = True
        self.messages.put(None)

    def _ended(self, call: Any) -> None:
        if not (self._is_finished and call.code() == grpc.StatusCode.OK):
            self._on_failure(self)
        with suppress(queue.Empty):  # What was never sent may hold much memory or disk.
            while True:
                self.messages.get_nowait()
        self.messages.put(None)


class _Route:
    """The way to one peer."""

    def __init__(self, peer: access.Peer, coordinator: CoordinatorChannel, patience: float) -> None:
        """Only an address that the coordinator signed is dialled."""
        self.peer = peer
        credentials = coordinator.credentials
        self.channel = None
        self.push = None
        self.open_link: Any = None
        if peer.address and credentials.root.has_signed_peer(peer):
            self.channel = dial(peer.address, credentials.root, peer.id, patience)
            stub = WorkerStub(self.channel)
            metadata = signed(credentials, peer.id)
            self.push = functools.partial(stub.Push, metadata=metadata)
            self.open_link = functools.partial(stub.OpenLink, metadata=metadata)
        self.stream: _Stream | LinkSender | None = None
        self.opening: LinkSender | None = None  # This takes the place of `stream` once its link is open.
        self.breaks = Counter[str]()  # by kind
        self.probe: Any = None  # This empty call tells when the direct way works again.
        self.failed_at: float | None = None
        self.used_at = 0.0
        self.waiting: list[Callable[[], None]] = []  # These are called once no link is opening.

    def tell_if_settled(self) -> None:
        while self.waiting and not self.opening:
            self.waiting.pop()()


class PeerStreams:
    """`send` never blocks. `on_loss` is told the peer whenever messages may have been lost."""

    def __init__(
        self,
        coordinator: CoordinatorChannel,
        patience: float,
        on_loss: Callable[[str], None],
        links: LinkSetup | None = None,
    ) -> None:
        """Without `links` it uses only gRPC."""
        self._links = links
        self._channel = coordinator
        self._patience = patience
        self._on_loss = on_loss
        self._routes: dict[tuple[str, str], _Route] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def send(self, peer: access.Peer, message: Any, payload: Outgoing) -> None:
        with self._lock:
            if self._is_closed:
                return
            if stream := self._route_to(peer).stream:
                stream.put(message, payload)
            else:
                self._on_loss(peer.id)

    def connect(self, peer: access.Peer, on_settled: Callable[[], None]) -> None:
        """Open the route to a peer, and call back once it has the link that it will keep."""
        with self._lock:
            if self._is_closed:
                return
            route = self._route_to(peer)
            route.waiting.append(on_settled)
            route.tell_if_settled()

    def _route_to(self, peer: access.Peer) -> _Route:
        """Return a peer's route, with a stream unless that has failed at once."""
        key = peer.id, peer.address
        if key not in self._routes:
            self._routes[key] = _Route(peer, self._channel, self._patience)
        route = self._routes[key]
        route.used_at = time.monotonic()
        if route.failed_at is not None and route.push:
            self._try_direct(route)
        if route.stream is None:
            with suppress(ValueError):  # The coordinator's channel is closed, and new routes will follow with the next.
                stream = route.stream = self._open(route)
                stream.watch()
                self._start_link(route)
        return route

    def link_kind(self, peer: access.Peer) -> str:
        with self._lock:
            route = self._routes.get((peer.id, peer.address))
            if route is None or route.stream is None or route.opening:
                return ""
            return route.stream.kind

    def _open(self, route: _Route) -> _Stream:
        failed = functools.partial(self._failed, route)
        if route.push and route.failed_at is None:
            return _Stream("grpc", route.push, failed)
        return _Stream("relay", functools.partial(self._channel.relay, to=route.peer.id), failed)

    def _failed(self, route: _Route, stream: _Stream | LinkSender) -> None:
        with self._lock:
            if route.stream is stream:
                route.stream = None
                route.opening = None
                route.failed_at = time.monotonic()
                route.breaks[stream.kind] += 1
                route.tell_if_settled()
        if not self._is_closed:
            self._on_loss(route.peer.id)

    def _start_link(self, route: _Route) -> None:
        if self._links is None or route.stream is None or route.stream.kind != "grpc":
            return
        kinds = [kind for kind in self._links.kinds if route.breaks[kind] < _MOST_BREAKS]
        if not kinds:
            return
        route.opening = LinkSender(
            functools.partial(self._links.dial, route.open_link, route.peer),
            on_open=functools.partial(self._move_to_link, route),
            on_failure=functools.partial(self._failed, route),
            sends_at_once=self._links.sends_at_once,
        )
        route.opening.start(kinds)

    def _move_to_link(self, route: _Route, sender: LinkSender) -> bool:
        with self._lock:
            if route.opening is not sender or self._is_closed:
                return False
            route.opening = None
            if sender.kind:
                assert isinstance(route.stream, _Stream)
                route.stream.hand_over(sender)
                route.stream = sender
            route.tell_if_settled()
            return True

    def _try_direct(self, route: _Route) -> None:
        assert route.failed_at is not None and route.push
        if route.probe is None and route.used_at - route.failed_at > _PROBE_SECONDS:
            route.probe = route.push(iter(()), timeout=self._patience)
        elif route.probe is not None and route.probe.done():
            is_back = route.probe.code() == grpc.StatusCode.OK
            route.probe = None
            route.failed_at = None if is_back else route.used_at
            if is_back and route.stream:
                route.stream.finish()
                route.stream = None

    def forget_broken(self) -> None:
        """Most are to workers that are gone for good."""
        with self._lock:
            horizon = time.monotonic() - _IDLE_SECONDS
            stale = [
                id
                for id, route in self._routes.items()
                if route.failed_at and max(route.failed_at, route.used_at) < horizon
            ]
            routes = [self._routes.pop(id) for id in stale]
        self._close(routes)

    def close(self) -> None:
        with self._lock:
            self._is_closed, routes = True, list(self._routes.values())
            self._routes.clear()
        self._close(routes)

    @staticmethod
    def _close(routes: list[_Route]) -> None:
        for route in routes:
            if stream := route.stream:
                stream.finish()
            if route.channel:
                route.channel.close()
