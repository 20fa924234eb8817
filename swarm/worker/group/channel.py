"""Calls and results between two processes of one device group.

They are pickled, which is safe only because the socket is a pair that a process shares with its own child.
"""

import io
import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Encoded(pickle.Pickler):
    """A value that is ready to be sent to any number of ranks. Its tensors travel beside the pickle, uncopied."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.dump(value)
        self.header = file.getvalue()
        self.clear_memo()

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value.detach().cpu().contiguous())
        return tuple(value.shape), value.dtype


class _Decoder(pickle.Unpickler):
    def __init__(self, header: bytes, connection: socket.socket) -> None:
        super().__init__(io.BytesIO(header))
        self._connection = connection

    def persistent_load(self, description: Any) -> Tensor:
        shape, dtype = description
        tensor = torch.empty(shape, dtype=dtype)
        missing = _bytes_of(tensor) if tensor.numel() else memoryview(b"")
        while missing:
            count = self._connection.recv_into(missing, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            missing = missing[count:]
        return tensor


class Channel:
    """One end of a socket pair. Tensors arrive on the host."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._messages = Connection(connection.dup().detach())

    def send(self, encoded: Encoded) -> None:
        self._messages.send_bytes(encoded.header)
        for tensor in encoded.tensors:
            if tensor.numel():
                self._socket.sendall(_bytes_of(tensor))

    def receive(self) -> Any:
        return _Decoder(self._messages.recv_bytes(), self._socket).load()
