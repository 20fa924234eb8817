"""What a worker's process and its job, training or serving, need of each other."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from swarm.settings import Timeouts
from swarm.wire import access_pb2 as access
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import Caller, RootCertificate
from swarm.wire.frames import Outgoing, Payload
from swarm.worker.file_access import FileAccess
from swarm.worker.group.device_group import DeviceGroup


class Holding(NamedTuple):
    """The blocks that a worker holds, and how many tokens have passed through them."""

    blocks: list[tuple[int, int]]
    tokens: int


class WorkerServices(Protocol):
    """What a worker offers its role. Any thread may call these, and none blocks."""

    file_access: FileAccess
    group: DeviceGroup | None  # It is None for a worker with one device.

    @property
    def root(self) -> RootCertificate: ...

    def report(self, report: Any, bundle: int = 1) -> None:
        """Send to the coordinator. It may wait until `bundle` reports can go together, or for a heartbeat."""

    def send(self, peer: access.Peer, message: Any, payload: Outgoing) -> None: ...

    def connect(self, peer: access.Peer, then: Callable[[], None]) -> None:
        """Open the best link to a peer, and then have the compute thread make a call."""

    def link_kind(self, peer: access.Peer) -> str:
        """Return how messages reach a peer: shm, nccl, gloo, stream, grpc or relay, or "" until that is settled."""

    def post(self, job: Callable[[], None]) -> None:
        """Have the compute thread run this."""

    def note_progress(self) -> None:
        """The current job is long, but not stuck."""

    def note_saved_chunk(self) -> None:
        """The write of a checkpoint has moved on."""

    def note_device_work(self, is_done: Callable[[], bool]) -> None:
        """The worker counts as busy until the device has done what was just queued."""


class Role(Protocol):
    """A worker's job. All calls come from the compute thread, except `take_now`, `occupancy` and `holding`."""

    push_backlog: int  # This many messages from one peer may wait, whatever their size.

    @property
    def timeouts(self) -> Timeouts: ...

    @property
    def push_limit(self) -> int:
        """The most bytes in a message from another worker."""

    @property
    def has_work(self) -> bool: ...

    def work(self) -> None: ...

    def introduce(self, spec: pb.RunSpec, network: pb.Machine) -> None:
        """Say Hello on a new control stream."""

    def command(self, command: Any) -> None: ...

    def take_now(self, sender: Caller, message: Any, payload: Payload) -> bool:
        """Deal with a peer's message on the thread that received it, if possible, and keep nothing of its payload."""

    def message(self, sender: Caller, message: Any, payload: Payload) -> None: ...

    def request_handler(self, client: Caller) -> Any:
        """Return the `RequestHandler` for a client's stream, or None if it may not have one. Any thread may ask."""

    def close(self) -> None: ...

    def occupancy(self) -> sv.Occupancy | None: ...

    def holding(self) -> Holding: ...
