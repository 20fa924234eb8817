"""A worker that trains, and between steps lets its coordinator generate text on the stages that it holds."""

from typing import Any

from swarm.model.side_inputs import stream_width
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import COORDINATOR, Caller
from swarm.wire.frames import Payload
from swarm.wire.rounds import MAX_ROUND_TOKENS
from swarm.wire.sizes import FP32_BYTES
from swarm.worker.colocated.server import ColocatedServer, Held
from swarm.worker.device import Device
from swarm.worker.role import WorkerServices
from swarm.worker.training.role import TrainingRole

_NEEDS_MEMORY = pb.Load, pb.Hold, pb.ReceiveState, pb.Reduce, pb.Update


class ColocatedRole(TrainingRole):
    """Training and serving take turns on the compute thread, and in the memory that activations use."""

    def __init__(self, spec: pb.RunSpec, machine: pb.Machine, device: Device, services: WorkerServices) -> None:
        super().__init__(spec, machine, device, services)
        self._server: ColocatedServer | None = None

    def introduce(self, spec: pb.RunSpec, network: pb.Machine) -> None:
        if not spec.HasField("colocated"):
            self._release()
            self._server = None
        elif self._server is None:
            lend = self.engine.current_weights
            self._server = ColocatedServer(spec, network.peer.id, self._device.torch, self._services, self._held, lend)
        super().introduce(spec, network)

    def _held(self) -> Held:
        return Held(self._protocol.version, self._protocol.blocks)

    def _release(self) -> None:
        if self._server:
            self._server.release()

    def request_handler(self, client: Caller) -> ColocatedServer | None:
        return self._server if client.invite == COORDINATOR else None

    @property
    def push_limit(self) -> int:
        round_bytes = MAX_ROUND_TOKENS * stream_width(self._context.config) * FP32_BYTES
        return max(super().push_limit, round_bytes) if self._server else super().push_limit

    def work(self) -> None:
        self._release()
        super().work()

    def command(self, command: Any) -> None:
        if isinstance(command, _NEEDS_MEMORY):
            self._release()
        super().command(command)

    def message(self, sender: Caller, message: Any, payload: Payload) -> None:
        if isinstance(message, sv.Round) and self._server:
            self._server.add_round(message, payload)
        else:
            super().message(sender, message, payload)

    def close(self) -> None:
        self._release()
        self._server = None
        super().close()
