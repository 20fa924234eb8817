"""A TCP proxy on loopback that can limit the rate towards its target, or go down."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, target_port, bytes_per_second=None):
        self._target, self._rate = ("127.0.0.1", target_port), bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.is_down, self.refused = False, 0
        self._free_at, self._lock = 0.0, threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(self._target)
                for ends in ((client, server, self._rate), (server, client, None)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, rate):
        with source:
            with suppress(OSError):
                while data := source.recv(1 << 18):
                    if self.is_down:
                        self.refused += 1
                        break
                    if rate:
                        with self._lock:
                            due = self._free_at = max(self._free_at, time.monotonic() - 0.02) + len(data) / rate
                        time.sleep(max(0, due - time.monotonic()))
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
