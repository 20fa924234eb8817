"""A forked process, such as a `DataLoader`'s worker, inherits the SDK's connections and must leave them alone.

gRPC's own fork handlers, which at times crash such a child, are turned off in `swarm/__init__.py`.
"""

import os
import weakref

from swarm.client.client import Client
from swarm.errors import BadCall


class _Connections:
    def __init__(self) -> None:
        self.clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self.process: int | None = None  # The process that has connected, if one has.


_connections = _Connections()


def note_connection(client: Client) -> None:
    _connections.clients.add(client)
    _connections.process = os.getpid()


def refuse_in_forked_child() -> None:
    """gRPC's threads do not exist in a forked child, so a call would wait for ever."""
    if _connections.process not in (None, os.getpid()):
        raise BadCall(
            "this process was forked from one that had connected to a swarm, so it cannot use one: start it with "
            "multiprocessing's `spawn` method, and load the model there"
        )


def _disown_clients() -> None:
    for client in _connections.clients:
        client._closer.detach()  # Closing a channel in the child would hang, or shut the parent's sockets.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_clients)
