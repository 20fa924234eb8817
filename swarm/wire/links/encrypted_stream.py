"""A link between nodes: AES-256-GCM records on a socket.

A message is a record with its header's length, one with the header, and its body in records of `RECORD_BYTES`. So each
record's length follows from an earlier, authenticated one. Its nonce is its number, which authenticates the order.
"""

import functools
import socket
from collections.abc import Callable

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from swarm.wire.frames import BadFrame
from swarm.wire.links import staging
from swarm.wire.links.handshake import derive, read_into
from swarm.wire.links.link import Link, header_length

RECORD_BYTES = 1 << 20
RECORDS_PER_KEY = 1 << 16  # This keeps the bytes under one key well within what TLS 1.3 allows for AES-GCM.
SLOW_PROGRESS_BYTES = 32 << 10  # Even a home link shows life with every one of these, several times a second.
_TAG_BYTES = 16
_NONCE_BYTES = 12
_PREFIX_BYTES = 4
_SMALL_HEADER_BYTES = 64 << 10  # A header up to this size leaves in one write with the start of its body.


class _Cipher:
    """Encrypts or decrypts the records of one direction, in order."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._aead = AESGCM(key)
        self._count = 0

    def _next_nonce(self) -> bytes:
        self._count += 1
        if self._count % RECORDS_PER_KEY == 0:
            self._key = derive(self._key, "next key")
            self._aead = AESGCM(self._key)
        return self._count.to_bytes(_NONCE_BYTES, "little")

    def encrypt(self, plain: bytes | memoryview, buffer: memoryview, start: int) -> int:
        """Write a record into the buffer from `start`, and return where it ends."""
        nonce = self._next_nonce()
        end = start + len(plain) + _TAG_BYTES
        self._aead.encrypt_into(nonce, plain, None, buffer[start:end])
        return end

    def decrypt(self, record: memoryview, plain: memoryview) -> None:
        nonce = self._next_nonce()
        try:
            self._aead.decrypt_into(nonce, record, None, plain)
        except InvalidTag:
            raise BadFrame("a record was altered, repeated or made with another key") from None


class EncryptedStreamLink(Link):
    """Each direction has a key of its own, so one thread may write at either end while another reads."""

    kind = "stream"
    progress_bytes = RECORD_BYTES + _TAG_BYTES  # Progress is reported after this many bytes of a body.

    def __init__(self, connection: socket.socket, secret: bytes, is_sender: bool) -> None:
        super().__init__(connection)
        forward = _Cipher(derive(secret, "sender's key"))
        backward = _Cipher(derive(secret, "receiver's key"))
        self._outgoing = forward if is_sender else backward
        self._incoming = backward if is_sender else forward

    @functools.cached_property
    def _buffer(self) -> memoryview:
        return memoryview(bytearray(_PREFIX_BYTES + _SMALL_HEADER_BYTES + RECORD_BYTES + 3 * _TAG_BYTES))

    @functools.cached_property
    def _read_buffer(self) -> memoryview:
        return memoryview(bytearray(RECORD_BYTES + _TAG_BYTES))

    def takes_at_once(self, size: int) -> bool:
        return self._socket_takes(size)

    def write(self, header: bytes, body: Tensor | None) -> None:
        buffer = self._buffer
        end = self._outgoing.encrypt(len(header).to_bytes(_PREFIX_BYTES, "little"), buffer, 0)
        if len(header) > _SMALL_HEADER_BYTES:
            self._write_records(memoryview(header), end)
            end = 0
        elif header:
            end = self._outgoing.encrypt(header, buffer, end)
        if body is None:
            self._connection.sendall(buffer[:end])
        else:
            self._write_records(body.numpy().data, end)

    def _write_records(self, data: memoryview, unsent: int) -> None:
        """Send the buffer's first `unsent` bytes, and then the data."""
        for start in range(0, len(data), RECORD_BYTES):
            end = self._outgoing.encrypt(data[start : start + RECORD_BYTES], self._buffer, unsent)
            self._connection.sendall(self._buffer[:end])
            unsent = 0

    def _read_records(self, data: memoryview, on_progress: Callable[[], None] = lambda: None) -> None:
        for start in range(0, len(data), RECORD_BYTES):
            plain = data[start : start + RECORD_BYTES]
            record = self._read_buffer[: len(plain) + _TAG_BYTES]
            for at in range(0, len(record), self.progress_bytes):
                read_into(self._connection, record[at : at + self.progress_bytes])
                on_progress()
            self._incoming.decrypt(record, plain)

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self._read_records(memoryview(data))
        return bytes(data)

    def read_header(self) -> bytes:
        return self._read(header_length(self._read(_PREFIX_BYTES)))

    def read_body(self, size: int, device: torch.device | None, on_progress: Callable[[], None]) -> Tensor:
        body = staging.host_buffer(size, device)
        self._read_records(body.numpy().data, on_progress)
        return body

    def skip_body(self, size: int) -> None:
        for start in range(0, size, RECORD_BYTES):
            self._read(min(RECORD_BYTES, size - start))
