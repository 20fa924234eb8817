"""Heartbeats between a device group's leader and each other rank. It imports no PyTorch, so they begin at once."""

import socket
from contextlib import suppress
from typing import Any

import psutil

BEAT_SECONDS = 0.25
_BEAT = b"\0"


class Liveness:
    """One end of a socket pair that carries heartbeats, and a rank's last words.

    Silence is counted in polls and not by the clock, so a group that was paused as a whole finds nobody silent.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._heard = b""
        self._silent_polls = 0
        self.is_closed = False

    @property
    def silent_seconds(self) -> float:
        return self._silent_polls * BEAT_SECONDS

    @property
    def last_words(self) -> str:
        return self._heard.decode(errors="replace")

    def beat(self) -> None:
        """Send a heartbeat, and count one more poll."""
        self.say(_BEAT)
        self._silent_polls += 1

    def say(self, words: bytes) -> None:
        with suppress(OSError):  # The other end has ended, or is frozen and has a full buffer.
            self._socket.send(words)

    def listen(self) -> None:
        try:
            while data := self._socket.recv(1 << 16):
                self._silent_polls = 0
                self._heard += data.replace(_BEAT, b"")
        except BlockingIOError:
            return
        except OSError:
            pass
        self.is_closed = True


def end_process(process: Any) -> None:
    """Kill a `psutil.Process`, which knows if its id has gone to another."""
    with suppress(psutil.Error):
        process.kill()
