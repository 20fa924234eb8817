"""The coordinator's gRPC face. Handlers only pass messages on; all decisions are made on the coordinator's thread."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from swarm.wire import swarm_pb2 as pb
from swarm.wire import swarm_pb2_grpc as rpc
from swarm.wire.frames import BadFrame, from_frames, to_frames, unwrap, wrap

_RELAY_BACKLOG = 8  # parcels held for one worker; its senders then wait
_POLL_SECONDS = 0.5


class Connection:
    """One control stream."""

    def __init__(self) -> None:
        self.commands: queue.SimpleQueue[pb.Command | None] = queue.SimpleQueue()
        self.worker = ""
        self.ended = threading.Event()

    def send(self, command: Any) -> None:
        self.commands.put(wrap(pb.Command, command))

    def close(self) -> None:
        """After what was sent."""
        self.commands.put(None)


class Service(rpc.CoordinatorServicer):
    def __init__(self, spec: pb.RunSpec, on_report: Callable[[Connection, Any], None]) -> None:
        """`on_report` gets None when a stream ends."""
        self._spec, self._on_report = spec, on_report
        self._mailboxes: dict[str, queue.Queue[Any]] = {}

    def Describe(self, request: pb.Empty, context: Any) -> pb.RunSpec:
        return self._spec

    def Control(self, request_iterator: Iterable[pb.Report], context: Any) -> Iterator[pb.Command]:
        connection = Connection()

        def read() -> None:
            with suppress(grpc.RpcError, BadFrame):
                for report in request_iterator:
                    self._on_report(connection, unwrap(report))
            connection.close()
            connection.ended.set()
            self._on_report(connection, None)

        threading.Thread(target=read, name="control", daemon=True).start()
        return iter(connection.commands.get, None)

    def Relay(self, request_iterator: Iterable[pb.Frame], context: Any) -> pb.Empty:
        try:
            for parcel in from_frames(request_iterator):
                while (mailbox := self._mailboxes.get(parcel[0])) is not None and context.is_active():
                    with suppress(queue.Full):
                        mailbox.put(parcel, timeout=_POLL_SECONDS)
                        break
        except BadFrame as problem:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(problem))
        return pb.Empty()

    def Collect(self, request: pb.Peer, context: Any) -> Iterator[pb.Frame]:
        mailbox = self._mailboxes[request.id] = queue.Queue(_RELAY_BACKLOG)

        def close() -> None:
            if self._mailboxes.get(request.id) is mailbox:
                del self._mailboxes[request.id]

        if not context.add_callback(close):
            close()
        while context.is_active():
            with suppress(queue.Empty):
                yield from to_frames(*mailbox.get(timeout=_POLL_SECONDS))
