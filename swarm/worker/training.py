"""A worker's role in a training run: a ledger, and the engine behind it."""

from typing import Any

from swarm.scheduling.ledger import Ledger
from swarm.settings import Settings
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import MAX_TENSOR_BYTES, Payload
from swarm.worker.device import Device, profile
from swarm.worker.engine import TorchEngine
from swarm.worker.role import Host


class Training:
    """See `Role`."""

    engine_type: Any = TorchEngine
    parcel_limit = MAX_TENSOR_BYTES

    def __init__(self, spec: pb.RunSpec, machine: pb.Machine, device: Device, host: Host) -> None:
        machine.profile.CopyFrom(profile(spec, device))
        self._machine = machine
        self.engine = self.engine_type(spec, device, machine.profile, host.report)
        self.timeouts = self.engine.settings.timeouts
        self._ledger = Ledger(machine, self.engine, host)

    @property
    def has_work(self) -> bool:
        return self._ledger.has_work

    def work(self) -> None:
        self._ledger.work()

    def introduce(self, spec: pb.RunSpec, peer: access.Peer) -> None:
        self.engine.settings = Settings.model_validate_json(spec.settings)
        self.timeouts = self.engine.settings.timeouts
        self._machine.peer.CopyFrom(peer)
        self._ledger.hello()

    def command(self, command: Any) -> None:
        self._ledger.command(command)

    def parcel(self, sender: str, parcel: Any, payload: Payload) -> None:
        self._ledger.parcel(parcel, payload)

    def occupancy(self) -> None:
        return None

    def close(self) -> None:
        self.engine.retain([], [])
