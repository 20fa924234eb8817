"""The threads that open a link to one peer and feed it from a queue."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import torch

from swarm.logs import log_exception
from swarm.wire.frames import BadFrame, Outgoing, size_of
from swarm.wire.links import staging
from swarm.wire.links.link import Link

MOST_CONNECTIONS = 4
BACKLOG_SECONDS = 0.5  # An encrypted stream gets another connection when messages have waited for this long...
FAST_BYTES_PER_SECOND = 16e6  # ...unless it is slower than this, which a core or TCP's window does not explain.
_KEEPALIVE_SECONDS = 10.0
_BROKEN = OSError, BadFrame, grpc.RpcError

Dial = Callable[[str], tuple[Link, Any]]


class LinkSender:
    """Each connection has a thread, which takes whole messages from the one queue. If one breaks, all end."""

    def __init__(
        self,
        dial: Dial,
        on_open: Callable[["LinkSender"], bool],
        on_failure: Callable[["LinkSender"], None],
        sends_at_once: bool = False,
    ) -> None:
        """`on_open` is called once a link is open or none can be, and returns whether the link is still wanted.

        With `sends_at_once`, a small message on the host leaves from the caller's thread if the link is idle.
        """
        self.kind = ""  # It stays empty if no link can be opened.
        self._dial = dial
        self._on_open = on_open
        self._on_failure = on_failure
        self._messages: queue.SimpleQueue[tuple[Any, Outgoing, torch.cuda.Event | None] | None] = queue.SimpleQueue()
        self._links: list[Link] = []
        self._connections = 1  # It has opened or tried this many.
        self._is_ended = False
        self._lock = threading.Lock()
        self._sends_at_once = sends_at_once
        self._unsent: deque[None] = deque()  # It counts the messages that are queued or being written.
        self._idle_link: Link | None = None
        self._writing = threading.Lock()  # It guards the writes to `_idle_link` that are not counted.

    def start(self, kinds: Sequence[str]) -> None:
        threading.Thread(target=self._open_first, args=(kinds,), name="link-sender", daemon=True).start()

    def put(self, message: Any, payload: Outgoing) -> None:
        """One thread at a time may call this."""
        ready = staging.ready_event(payload)
        if ready is None and not self._unsent and self._try_sending(message, payload):
            return
        self._unsent.append(None)
        self._messages.put((message, payload, ready))

    def _try_sending(self, message: Any, payload: Outgoing) -> bool:
        link = self._idle_link
        if link is None or not self._writing.acquire(blocking=False):
            return False
        try:
            if not link.takes_at_once(size_of(payload) + message.ByteSize()):
                return False
            link.send(message, payload)
        except (OSError, ValueError):  # ValueError: its thread has just closed it.
            self._messages.put(None)  # That thread reports the break.
        finally:
            self._writing.release()
        return True

    def finish(self) -> None:
        """End at once, without a report."""
        self._end()

    def _end(self) -> bool:
        """Return whether this call ended it."""
        with self._lock:
            was_open = not self._is_ended
            self._is_ended = True
            links = list(self._links)
        for link in links:
            link.interrupt()
            self._messages.put(None)
        return was_open

    def _fail(self) -> None:
        if self._end():
            self._on_failure(self)

    def _try(self, kind: str) -> tuple[Link, Any] | None:
        try:
            return self._dial(kind)
        except (*_BROKEN, ValueError) as error:  # ValueError: the channel was closed meanwhile
            if isinstance(error.__cause__, RuntimeError):  # The process group failed, and its user wants to know why.
                log_exception(error, f"opening a link through {kind}")
        except Exception as error:
            log_exception(error, f"opening a link through {kind}")
        return None

    def _open_first(self, kinds: Sequence[str]) -> None:
        for kind in kinds:
            if opened := self._try(kind):
                self.kind = kind
                if not self._on_open(self):
                    self._end()
                self._run(*opened)
                return
        self._on_open(self)

    def _open_another(self) -> None:
        if opened := self._try(self.kind):
            self._run(*opened)

    def _run(self, link: Link, call: Any) -> None:
        with self._lock:
            self._links.append(link)
        if self._sends_at_once and self._idle_link is None:
            self._idle_link = link
        try:
            if call.add_callback(self._fail):
                self._feed(link)
        except _BROKEN:
            pass
        except Exception as error:
            log_exception(error, f"sending through {link.kind}")
        finally:
            self._fail()
            call.cancel()
            with self._writing:
                link.close()
            with self._lock:
                self._links.remove(link)
                if not self._links:  # What was never sent may hold much memory or disk.
                    self._messages = queue.SimpleQueue()

    def _feed(self, link: Link) -> None:
        busy_since = time.monotonic()
        busy_bytes = 0
        while not self._is_ended:
            was_idle = self._messages.empty()
            try:
                item = self._messages.get(timeout=_KEEPALIVE_SECONDS)
            except queue.Empty:
                with self._writing:
                    link.write(b"", None)
                continue
            if item is None:
                return
            now = time.monotonic()
            if was_idle or now - busy_since > BACKLOG_SECONDS:
                if not was_idle and busy_bytes > FAST_BYTES_PER_SECOND * (now - busy_since):
                    self._add_connection()
                busy_since = now
                busy_bytes = 0
            busy_bytes += size_of(item[1])
            link.send(*item)
            self._unsent.pop()
            del item  # The payload may be a view of a buffer that is no longer held.

    def _add_connection(self) -> None:
        with self._lock:
            if self.kind != "stream" or self._connections == MOST_CONNECTIONS:
                return
            self._connections += 1
        threading.Thread(target=self._open_another, name="link-sender", daemon=True).start()
