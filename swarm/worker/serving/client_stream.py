"""One client's stream. Its threads move bytes and answer pings, and the requests go to the compute thread."""

import functools
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Protocol

import grpc
import torch

from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import Caller
from swarm.wire.frames import BadFrame, MessageTooLarge, Outgoing, Payload, from_frames, size_of
from swarm.wire.links.encrypted_stream import SLOW_PROGRESS_BYTES, EncryptedStreamLink
from swarm.wire.links.outbox import Outbox
from swarm.wire.serving_codec import MAX_REQUEST_BYTES
from swarm.worker.net.link_setup import LinkSetup
from swarm.worker.role import WorkerServices

_MAX_BACKLOG_BYTES = 64 << 20  # With more requests and answers waiting than this, the client is not read from.
_MESSAGE_OVERHEAD_BYTES = 16 << 10
_KEEPALIVE_SECONDS = 0.25
_LINK_CHECK_SECONDS = 5.0
_HOST = torch.device("cpu")


class RequestHandler(Protocol):
    """What a stream needs of the serving role. The compute thread makes the calls, except to `touch`."""

    run: str
    message_limit: int

    def handle_request(self, stream: "ClientStream", request: Any, payload: Payload) -> None: ...

    def on_disconnect(self, stream: "ClientStream") -> None: ...

    def touch(self, stream: "ClientStream", id: bytes) -> None:
        """Mark a session as not idle."""


def _backlog_bytes(message: Any, payload: Outgoing) -> int:
    return _MESSAGE_OVERHEAD_BYTES + message.ByteSize() + size_of(payload)


def _skip_tensors(frames: Iterator[pb.Frame], size: int) -> Iterator[pb.Frame]:
    """Discard up to `size` bytes of tensors, and return the frames from the next message on."""
    for frame in frames:
        if frame.HasField("header"):
            return itertools.chain([frame], frames)
        size -= len(frame.data)
        if not frame.data or size < 0:
            raise BadFrame("a tensor has more bytes than its shape")
    return iter(())


def request_id(request: Any) -> bytes:
    """Return the id of the session or pass that a request is for, which is empty if it has none."""
    if isinstance(request, sv.SessionStep):
        return request.hops[0].id if request.hops else b""
    return getattr(request, "id", b"")


class ClientStream:
    """Reads a client's requests and sends its answers, with backpressure."""

    def __init__(
        self, handler: RequestHandler, services: WorkerServices, busy_seconds: Callable[[], float], credential: str
    ) -> None:
        self.credential = credential  # The invite that the client came with.
        self.id = secrets.token_bytes(16)
        self._handler = handler
        self._services = services
        self._busy_seconds = busy_seconds
        self._answers = Outbox(self._on_sent)
        self._link: EncryptedStreamLink | None = None
        self._ended = threading.Event()
        self._backlog = 0
        self._backlog_changed = threading.Condition()
        self._last_keepalive_at = 0.0

    def handle_stream(self, frames: Iterable[pb.Frame]) -> Iterator[pb.Frame]:
        """Start reading the client's frames, and yield those of the answers."""
        threading.Thread(target=self._read, args=(frames,), name="client-stream", daemon=True).start()
        try:
            yield from self._answers.frames()
        finally:
            if not self._answers.is_on_link:
                self._end()

    def handle_link(
        self, setup: LinkSetup, caller: Caller, request: pb.LinkRequest, host: str, context: Any
    ) -> Iterator[pb.LinkOffer]:
        """Answer an `OpenLink` call. The stream moves to the link when the client ends its frames."""
        with suppress(OSError):
            listener, offer = setup.listen(caller, request, host)
            with listener:
                yield offer
                link = setup.accept(listener, caller, request, context)
            with closing(link):
                assert isinstance(link, EncryptedStreamLink)  # No other kind is open to a client.
                link.progress_bytes = SLOW_PROGRESS_BYTES
                self._link = link
                yield pb.LinkOffer()
                while not (self._ended.wait(_LINK_CHECK_SECONDS) or link.is_interrupted):
                    pass

    def _end(self) -> None:
        self._ended.set()
        self._answers.close()

    def answer(self, message: Any, payload: Outgoing = None) -> None:
        self._add_to_backlog(_backlog_bytes(message, payload))
        self._answers.put(message, payload)

    def refuse(self, refusal: sv.Refusal, id: bytes, number: int = 0) -> None:
        """Answer one request with a refusal's cause and text."""
        self.answer(sv.Refusal(id=id, number=number, cause=refusal.cause, text=refusal.text))

    def _on_sent(self, message: Any, payload: Outgoing) -> None:
        self._add_to_backlog(-_backlog_bytes(message, payload))

    def _add_to_backlog(self, size: int) -> None:
        with self._backlog_changed:
            self._backlog += size
            self._backlog_changed.notify()

    # The reading thread.

    def _keep_alive(self) -> None:
        """Send a Pong unasked, as the client's pings may be stuck behind what it sends."""
        if time.monotonic() - self._last_keepalive_at > _KEEPALIVE_SECONDS and self._answers.is_empty:
            self._last_keepalive_at = time.monotonic()
            self.answer(sv.Pong(busy_seconds=self._busy_seconds()))

    def _with_keepalives(self, frames: Iterable[pb.Frame]) -> Iterator[pb.Frame]:
        for frame in frames:
            if not frame.HasField("header"):
                self._keep_alive()
            yield frame

    def _read(self, frames: Iterable[pb.Frame]) -> None:
        try:
            with suppress(grpc.RpcError, OSError):
                self._read_requests(self._with_keepalives(frames))
                if self._link:
                    self._answers.move_to(self._link)
                    self._read_link(self._link)
        except BadFrame as problem:
            self.answer(sv.Refusal(cause=sv.Refusal.INVALID, text=str(problem)))
        finally:
            self._end()
            self._services.post(functools.partial(self._handler.on_disconnect, self))

    def _read_requests(self, frames: Iterator[pb.Frame]) -> None:
        """Read to the end of the stream. A request that this worker lacks the memory for is refused and skipped."""
        remaining: Iterable[pb.Frame] = frames
        while True:
            try:
                for request, payload in from_frames(remaining, self._handler.message_limit):
                    self._accept(request, payload)
                    del payload  # Otherwise it would stay alive until the next request comes.
                return
            except MessageTooLarge as problem:
                self._refuse_oversized(problem)
                remaining = _skip_tensors(frames, problem.size)

    def _read_link(self, link: EncryptedStreamLink) -> None:
        while True:
            try:
                request, payload, _ = link.receive(self._handler.message_limit, _HOST, self._keep_alive_if_slow())
            except MessageTooLarge as problem:
                self._refuse_oversized(problem)
                link.skip_body(problem.wire_bytes)
                continue
            self._accept(request, payload)
            del payload

    def _keep_alive_if_slow(self) -> Callable[[], None]:
        """Return what to call for each part of a request. One that comes in few parts needs no sign of life."""
        parts = itertools.count()
        return lambda: self._keep_alive() if next(parts) > 1 else None

    def _refuse_oversized(self, problem: MessageTooLarge) -> None:
        id = request_id(problem.message)
        if problem.size > MAX_REQUEST_BYTES or not id:
            raise problem
        self.answer(sv.Refusal(id=id, cause=sv.Refusal.TOO_LARGE, text=str(problem)))

    def _pong(self, ping: sv.Ping) -> None:
        group = self._services.group
        if not (group and group.has_silent_rank):  # The whole worker is then as silent as that rank.
            busy_seconds = self._busy_seconds()
            self.answer(sv.Pong(number=ping.number, busy_seconds=busy_seconds, run=self._handler.run, stream=self.id))

    def _accept(self, request: Any, payload: Payload) -> None:
        if isinstance(request, sv.Ping) and request.id:
            self._handler.touch(self, request.id)
        elif isinstance(request, sv.Ping):
            self._pong(request)
        else:
            size = _backlog_bytes(request, payload)
            self._add_to_backlog(size)
            self._services.post(functools.partial(self._serve, request, payload, size))
        while self._backlog > _MAX_BACKLOG_BYTES and not self._ended.is_set():
            with self._backlog_changed:
                self._backlog_changed.wait_for(lambda: self._backlog <= _MAX_BACKLOG_BYTES, _KEEPALIVE_SECONDS)
            self._keep_alive()

    # The compute thread.

    def _serve(self, request: Any, payload: Payload, size: int) -> None:
        if not self._ended.is_set():
            self._handler.handle_request(self, request, payload)
        self._add_to_backlog(-size)
