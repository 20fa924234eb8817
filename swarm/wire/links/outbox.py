"""The sending half of a stream between a client and a worker, which starts on gRPC and may move to a link."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import Outgoing, queued_frames, size_of
from swarm.wire.links.encrypted_stream import EncryptedStreamLink

_KEEPALIVE_SECONDS = 10.0


class Outbox:
    """Keeps the order of each thread's messages. The peer reads the frames to their end, and then the link.

    `put` never waits, so a finalizer may call it.
    """

    def __init__(self, on_sent: Callable[[Any, Outgoing], None] = lambda *_: None) -> None:
        self.is_on_link = False
        self._on_sent = on_sent
        self._queue: queue.SimpleQueue[tuple[Any, Outgoing] | None] = queue.SimpleQueue()
        self._unsent: deque[None] = deque()  # It counts the messages that are queued or being written, without a lock.
        self._link: EncryptedStreamLink | None = None
        self._writing = threading.Lock()
        self._is_closed = False

    @property
    def is_empty(self) -> bool:
        return not self._unsent

    def put(self, message: Any, payload: Outgoing = None) -> None:
        """Send a message. A small one leaves from the calling thread, as waking another would add to each token."""
        if self.is_on_link and not self._unsent and self._writing.acquire(blocking=False):
            try:
                if self._try_writing(message, payload):
                    return
            finally:
                self._writing.release()
        self._unsent.append(None)
        self._queue.put((message, payload))

    def _try_writing(self, message: Any, payload: Outgoing) -> bool:
        assert self._link
        try:
            if not self._link.takes_at_once(size_of(payload) + message.ByteSize()):
                return False
            self._link.send(message, payload)
        except (OSError, ValueError):  # ValueError: another thread has just closed the socket.
            self._link.interrupt()
        self._on_sent(message, payload)
        return True

    def frames(self) -> Iterator[pb.Frame]:
        """Yield the frames for gRPC, until `move_to` or `close`."""
        yield from queued_frames(self._queue, self._note_sent)
        if self._link and not self._is_closed:
            self.is_on_link = True
            threading.Thread(target=self._write_queued, args=(self._link,), name="link-writer", daemon=True).start()

    def move_to(self, link: EncryptedStreamLink) -> None:
        self._link = link
        self._queue.put(None)

    def close(self) -> None:
        """End the frames after those that are queued, and the link at once."""
        self._is_closed = True
        self._queue.put(None)
        if self._link:
            self._link.interrupt()

    def _note_sent(self, message: Any, payload: Outgoing) -> None:
        self._unsent.pop()
        self._on_sent(message, payload)

    def _write_queued(self, link: EncryptedStreamLink) -> None:
        try:
            with suppress(OSError):
                while self._write_next(link):
                    pass
        finally:
            link.interrupt()

    def _write_next(self, link: EncryptedStreamLink) -> bool:
        try:
            item = self._queue.get(timeout=_KEEPALIVE_SECONDS)
        except queue.Empty:
            with self._writing:
                link.write(b"", None)
            return True
        if item is None:
            return False
        with self._writing:
            link.send(*item)
        self._note_sent(*item)
        return True
