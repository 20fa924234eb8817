"""What a worker's process and its job, training or serving, need of each other."""

from collections.abc import Callable
from typing import Any, Protocol

from swarm.settings import Timeouts
from swarm.wire import access_pb2 as access
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import Payload


class Host(Protocol):
    """Any thread may call these, and none blocks."""

    def report(self, report: Any) -> None: ...

    def send(self, peer: access.Peer, parcel: Any, payload: Payload) -> None: ...

    def post(self, job: Callable[[], None]) -> None:
        """Have the compute thread run this."""


class Role(Protocol):
    """All calls come from the compute thread, except `occupancy`."""

    timeouts: Timeouts
    parcel_limit: int  # bytes

    @property
    def has_work(self) -> bool: ...

    def work(self) -> None: ...

    def introduce(self, spec: pb.RunSpec, peer: access.Peer) -> None:
        """Say Hello on a new control stream."""

    def command(self, command: Any) -> None: ...

    def parcel(self, sender: str, parcel: Any, payload: Payload) -> None: ...

    def occupancy(self) -> sv.Occupancy | None: ...

    def close(self) -> None: ...
