"""One stream to one worker, shared by all of a client's sessions and passes."""

import functools
import math
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import grpc
import torch
from torch import Tensor

from swarm.client.adapter_snapshot import PackedAdapter
from swarm.wire import access_pb2 as access
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.channels import dial, signed, split_address
from swarm.wire.coordinator_channel import CoordinatorChannel
from swarm.wire.frames import BadFrame, Outgoing, Payload, from_frames, tensors_of, unbundled
from swarm.wire.links import handshake
from swarm.wire.links.encrypted_stream import SLOW_PROGRESS_BYTES, EncryptedStreamLink
from swarm.wire.links.outbox import Outbox
from swarm.wire.serving_codec import CACHED_ADAPTERS, MAX_REQUEST_BYTES
from swarm.wire.swarm_pb2_grpc import WorkerStub

_CHECK_SECONDS = 0.2  # A waiting caller calls `check` this often.
_PING_SECONDS = 0.5
_QUIET_SECONDS = 0.1
_STUCK_TIMEOUTS = 6  # A worker that spends this many timeouts in one block is stuck.
_ACTIVE_SECONDS = 2.0
_HOST = torch.device("cpu")


class Answer(NamedTuple):
    """A worker's answer for one session or pass."""

    id: bytes
    message: Any  # The worker's message, or None if the stream is gone.
    tensors: tuple[Tensor, ...] = ()


Inbox = queue.SimpleQueue[Answer]


def poll(inbox: Inbox) -> Answer | None:
    """Return the next answer, or None when it is time to check on the connections."""
    try:
        return inbox.get(timeout=_CHECK_SECONDS)
    except queue.Empty:
        return None


class WorkerConnection:
    """Sends requests, puts each answer into the inbox of its id, and tracks the worker's health and load."""

    def __init__(
        self,
        peer: access.Peer,
        coordinator: CoordinatorChannel,
        run: str,
        timeout: float,
        is_relayed: bool,
        changed: threading.Event,
        wants_link: bool = False,
    ) -> None:
        """`changed` is set when the round trip is known, and when the stream ends."""
        self.peer = peer
        self.is_relayed = is_relayed
        self._run = run
        self._timeout = timeout
        self._changed = changed

        self.opened_at = time.monotonic()
        self.round_trip: float | None = None  # It is None until the worker has answered.
        self.failure = ""
        self.timed_out = False  # The worker had answered, and then fell silent or got stuck.
        self._heard_at = self.opened_at
        self._checked_at = self.opened_at
        self._busy_seconds = 0.0
        self._pings = 0
        self._pinged_at = 0.0
        self._probed_at = 0.0
        self._owed_since = math.inf

        self._other_users = (0, 0.0)  # How many users are other clients', and when the worker said so.
        self._own_users: dict[object, float] = {}

        self._inboxes: dict[bytes, Inbox] = {}
        self._sent_adapters: list[bytes] = []  # The hashes of those that the worker should have cached.
        self._send_lock = threading.Lock()
        self._outbox = Outbox()
        self._open_link: Any = None  # It is set until a link has been tried.
        self._link: EncryptedStreamLink | None = None
        self._link_call: Any = None
        self._channel = None
        if is_relayed:
            start = functools.partial(coordinator.relay, to=peer.id)
        else:
            credentials = coordinator.credentials
            self._channel = dial(peer.address, credentials.root, peer.id, 5 * timeout)
            stub = WorkerStub(self._channel)
            metadata = signed(credentials, peer.id)
            start = functools.partial(stub.Attach, metadata=metadata)
            if wants_link:
                self._open_link = functools.partial(stub.OpenLink, metadata=metadata)
        self._call = start(self._outbox.frames())
        self._ping()
        threading.Thread(target=self._read, name="connection", daemon=True).start()

    # Requests.

    def expect(self, id: bytes, inbox: Inbox) -> None:
        """Have the answers for this id put into the inbox, until `close_id`."""
        self._inboxes[id] = inbox
        if self.failure:
            inbox.put(Answer(id, None))

    def send(self, request: Any, *tensors: Tensor, adapter: PackedAdapter | None = None) -> None:
        """Queue a request. An adapter's values travel only if the worker has not had them lately."""
        with self._send_lock:
            if adapter and adapter.message.hash in self._sent_adapters:
                request.adapter.hash = adapter.message.hash
            elif adapter:
                request.adapter.CopyFrom(adapter.message)
                tensors += (adapter.flat,)
                self._sent_adapters = [*self._sent_adapters, adapter.message.hash][-CACHED_ADAPTERS:]
            self._outbox.put(request, tensors)

    def send_step(self, step: sv.SessionStep | sv.Round, hidden: Outgoing) -> None:
        self._outbox.put(step, hidden)

    def close_id(self, id: bytes, user: object, tell_worker: bool = True) -> None:
        """Stop expecting answers, and have the worker free the id. It takes no lock, so a finalizer may call it."""
        self._inboxes.pop(id, None)
        self.forget_use(user)
        if tell_worker and not self.failure:
            self._outbox.put(sv.Close(id=id))

    # Load.

    def record_use(self, user: object) -> None:
        self._own_users[user] = time.monotonic()

    def forget_use(self, user: object) -> None:
        self._own_users.pop(user, None)

    def users(self, on_map: int) -> int:
        """Return the worker's users. Its own latest word beats the map, which may still count finished work."""
        now = time.monotonic()
        own = sum(now - used_at < _ACTIVE_SECONDS for used_at in list(self._own_users.values()))
        others, reported_at = self._other_users
        is_recent = now - reported_at < 2 * _ACTIVE_SECONDS
        return own + others if is_recent else max(own, on_map)

    # Health.

    def check(self, timeout_factor: int = 1) -> None:
        """Ping the worker, and fail the connection if it is silent or stuck."""
        now = time.monotonic()
        timeout = timeout_factor * self._timeout
        # Silence counts only while a caller waits, and not while this process itself stands still.
        if now - self._checked_at > 5 * _CHECK_SECONDS:
            self._heard_at = now
            self._busy_seconds = 0.0
        self._checked_at = now
        if now - self._heard_at > timeout:
            self.time_out(f"silent for {now - self._heard_at:.1f} s")
        elif self._busy_seconds > _STUCK_TIMEOUTS * timeout:
            self.time_out(f"stuck in one block for {self._busy_seconds:.0f} s")
        elif now - self._pinged_at > _PING_SECONDS and self.round_trip is not None:
            self._ping()

    def unanswered_seconds(self) -> float:
        """Ping a quiet worker, and return for how long it has owed an answer. Call it many times a second."""
        now = time.monotonic()
        stood_still = now - self._probed_at > 2 * _QUIET_SECONDS
        self._probed_at = now
        if stood_still or self._heard_at > self._owed_since:
            self._owed_since = math.inf
        if self._owed_since == math.inf and now - self._heard_at > _QUIET_SECONDS and self.round_trip is not None:
            self._owed_since = now
            self._ping()
        return max(0.0, now - self._owed_since)

    def time_out(self, reason: str) -> None:
        self.timed_out = self.round_trip is not None
        self.fail(reason)

    def _ping(self) -> None:
        self._pings += 1
        self._pinged_at = time.monotonic()
        self._outbox.put(sv.Ping(number=self._pings))

    def fail(self, reason: str) -> None:
        """End the stream, and wake every caller that waits on it. The first reason stays."""
        if not self.failure:
            self.failure = reason
        self._outbox.close()
        self._call.cancel()
        if self._link_call:
            self._link_call.cancel()
        for id, inbox in list(self._inboxes.items()):
            inbox.put(Answer(id, None))
        self._changed.set()

    # The reading thread.

    def _note_heard(self) -> None:
        self._heard_at = time.monotonic()

    def _frames(self) -> Iterator[pb.Frame]:
        for frame in unbundled(self._call):
            self._note_heard()
            yield frame

    def _read(self) -> None:
        reason = "it closed the connection"
        try:
            for message, payload in from_frames(self._frames(), MAX_REQUEST_BYTES):
                self._on_message(message, payload)
                del payload  # Otherwise it would stay alive until the next message comes.
            while self._link:
                self._on_message(*self._link.receive(MAX_REQUEST_BYTES, _HOST, self._note_heard)[:2])
        except OSError:
            reason = "its connection broke"
        except grpc.RpcError as error:
            reason = "its connection broke" if error.code() == grpc.StatusCode.UNAVAILABLE else str(error.details())
        except BadFrame as problem:
            reason = str(problem)
        finally:
            self.fail(reason)
            if self._link:
                self._link.close()
            if self._channel:
                self._channel.close()

    def _on_message(self, message: Any, payload: Payload) -> None:
        if isinstance(message, sv.Pong):
            self._on_pong(message)
            return
        if isinstance(message, sv.Output):
            self._other_users = (message.others, time.monotonic())
            self._busy_seconds = 0.0
        elif isinstance(message, sv.Round | sv.FindRound):
            self._busy_seconds = 0.0
        elif isinstance(message, sv.Refusal):
            if not message.id:  # It refuses the whole stream.
                raise BadFrame(message.text)
            self._sent_adapters = []  # The worker may have evicted them.
        else:
            raise BadFrame(f"it sent a {type(message).__name__}")
        if inbox := self._inboxes.get(message.id):
            inbox.put(Answer(message.id, message, tensors_of(payload)))

    def _on_pong(self, pong: sv.Pong) -> None:
        self._busy_seconds = pong.busy_seconds
        if pong.number and pong.run != self._run:
            raise BadFrame("it serves another model")
        if pong.stream and self._open_link:
            arguments = self._open_link, pong.stream
            self._open_link = None
            threading.Thread(target=self._move_to_link, args=arguments, name="open-link", daemon=True).start()
        if pong.number != self._pings:
            return
        if pong.number == 1:  # The first ping waited for the handshake, so it says nothing of the round trip.
            self._ping()
            return
        seconds = time.monotonic() - self._pinged_at
        if self.round_trip:
            seconds = min(seconds, 1.2 * self.round_trip)  # A busy moment says little of the link.
        self.round_trip = seconds
        self._changed.set()

    # Moving to a link.

    def _move_to_link(self, open_link: Any, stream: bytes) -> None:
        """Nothing waits for this. If the link cannot be opened, the stream stays on gRPC."""
        secret = secrets.token_bytes(handshake.SECRET_BYTES)
        with suppress(OSError, ValueError, StopIteration, grpc.RpcError), ExitStack() as undo:
            call = open_link(pb.LinkRequest(kind="stream", secret=secret, stream=stream))
            undo.callback(call.cancel)
            port = next(call).port
            if not 0 < port < 1 << 16:
                return
            host, _ = split_address(self.peer.address)
            link = EncryptedStreamLink(handshake.dial(host, port, secret), secret, is_sender=True)
            undo.callback(link.close)
            link.progress_bytes = SLOW_PROGRESS_BYTES
            next(call)
            self._link_call = call
            self._link = link
            if call.add_callback(link.interrupt) and not self.failure:
                self._outbox.move_to(link)
                undo.pop_all()
