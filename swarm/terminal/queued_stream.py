"""Output that never blocks its writer, whether a pipe is not read, a terminal is paused, or either is gone."""

import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable

MAX_BACKLOG = 16 << 20  # This many characters may wait for the reader. Beyond that, the oldest are dropped.
PATIENCE_SECONDS = 5.0  # At the end, a reader that takes nothing for this long is given up on.


def discard_output(descriptor: int) -> None:
    """Lead a descriptor to the null device, so that later writes to it neither block nor fail."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), descriptor)


class QueuedStream(io.TextIOBase):
    """A text stream whose own thread writes to a file descriptor. Each `write` is kept or dropped whole."""

    def __init__(self, descriptor: int, encoding: str, describe_gap: Callable[[int], str]) -> None:
        """`describe_gap` returns the text that stands in for so many dropped lines."""
        self._descriptor = descriptor
        self._describe_gap = describe_gap
        self._is_terminal = os.isatty(descriptor)
        # Python flushes its own streams at exit, and would wait for the lock of one that a blocked thread holds.
        self._file = os.fdopen(os.dup(descriptor), "w", encoding=encoding, errors="backslashreplace")
        self._changed = threading.Condition()
        self._backlog: deque[str] = deque()
        self._backlog_size = 0
        self._dropped_lines = 0
        self._writing_since: float | None = None
        threading.Thread(target=self._deliver, name="output", daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._file.encoding

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return self._is_terminal

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        with self._changed:
            self._backlog.append(text)
            self._backlog_size += len(text)
            while self._backlog_size > MAX_BACKLOG and len(self._backlog) > 1:
                self._dropped_lines += self._take_oldest().count("\n")
            self._changed.notify_all()
        return len(text)

    def drain(self) -> bool:
        """Wait until all is written, for as long as the reader goes on taking it. Return whether it took all."""
        with self._changed:
            while self._backlog or self._writing_since is not None:
                waited = 0.0 if self._writing_since is None else time.monotonic() - self._writing_since
                if waited >= PATIENCE_SECONDS:
                    return False
                self._changed.wait(PATIENCE_SECONDS - waited)
        return True

    def _take_oldest(self) -> str:
        text = self._backlog.popleft()
        self._backlog_size -= len(text)
        return text

    def _next_text(self) -> str:
        with self._changed:
            self._writing_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._backlog)
            self._writing_since = time.monotonic()
            gap = self._describe_gap(self._dropped_lines) if self._dropped_lines else ""
            self._dropped_lines = 0
            return gap + self._take_oldest()

    def _deliver(self) -> None:
        while True:
            text = self._next_text()
            try:
                self._file.write(text)
                self._file.flush()
            except OSError:  # A reader that went away must not end the run.
                discard_output(self._file.fileno())
                discard_output(self._descriptor)
