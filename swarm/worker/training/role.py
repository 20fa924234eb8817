"""A worker's role in a training run: the protocol, the engine behind it, and the check of who sends what."""

import functools
import threading
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from swarm.logs import log_exception
from swarm.model.side_inputs import stream_width
from swarm.model.training.parallel.support import check_parallel_training
from swarm.scheduling.decisions import BUCKET_SIZE, GPU_BUCKET_SIZE
from swarm.scheduling.training.worker.copies import COPY_MESSAGES
from swarm.scheduling.training.worker.link_probe import LinkProber
from swarm.scheduling.training.worker.state_machine import BUCKET_MESSAGES, WorkerProtocol
from swarm.settings import Timeouts
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import FLEET, Caller
from swarm.wire.auth.route_digest import route_digest
from swarm.wire.frames import Payload
from swarm.worker.device import Device, profile
from swarm.worker.role import Holding, WorkerServices
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.engine import TrainingEngine
from swarm.worker.training.group.engine import GroupEngine
from swarm.worker.training.probes import DeviceProbes
from swarm.worker.training.reports import OrderedTransport

_WAITING_PIECES = 64
_BUCKET_ROWS = 7  # A bucket may carry a sum, the weights and four slots of state. One more covers its alignment.


class TrainingRole:
    """The `Role` of a worker that trains.

    A lock guards the protocol. It is free while a pass runs, so the threads that receive gradient buckets sum them.
    """

    push_backlog = 2
    engine_type: Any = TrainingEngine
    group_engine_type: Any = GroupEngine

    def __init__(self, spec: pb.RunSpec, machine: pb.Machine, device: Device, services: WorkerServices) -> None:
        self._machine = machine
        self._device = device
        self._services = services
        self._context = TrainingContext(spec)
        self._require_precision()
        if services.group and machine.is_volunteer:  # The fleet's groups were checked before the run began.
            check_parallel_training(self._context.settings, self._context.meta_model, services.group.parallel)
        machine.profile.CopyFrom(profile(self._context.settings, self._context.config, device))
        engine_type = self.group_engine_type if services.group else self.engine_type
        self.engine: TrainingEngine = engine_type(self._context, device, machine.profile, services)
        explain = functools.partial(log_exception, doing="training")
        self._transport = OrderedTransport(services, device.torch.type == "cuda", on_error=self._fail_soon)
        self._protocol = WorkerProtocol(machine, self.engine, self._transport, explain)
        self._prober = LinkProber(DeviceProbes(services, device.torch))
        self._lock = threading.Lock()
        self._room_for_pieces = threading.Semaphore(_WAITING_PIECES)
        self._is_closed = False  # Late messages of this run must not reach the next one's coordinator.

    def _require_precision(self) -> None:
        self._device.require(self._context.settings.precision)

    @property
    def timeouts(self) -> Timeouts:
        return self._context.settings.timeouts

    @property
    def push_limit(self) -> int:
        settings = self._context.settings
        hidden = max(settings.microbatch_sizes) * settings.example_tokens * stream_width(self._context.config)
        is_fleet_gpu = self._device.torch.type == "cuda" and not self._machine.is_volunteer
        return 4 * max(hidden, _BUCKET_ROWS * (GPU_BUCKET_SIZE if is_fleet_gpu else BUCKET_SIZE))

    @property
    def has_work(self) -> bool:
        return self._protocol.has_work

    def work(self) -> None:
        with self._lock:
            job = self._protocol.start_job()
        if job is None:
            return
        with self._lock if job.is_exclusive else nullcontext():
            job.run()
        with self._lock:
            self._protocol.finish_job(job)

    def introduce(self, spec: pb.RunSpec, network: pb.Machine) -> None:
        self._context.update(spec)
        self._require_precision()
        self._machine.ClearField("peer")
        self._machine.MergeFrom(network)
        with self._lock:
            self._protocol.hello()

    def command(self, command: Any) -> None:
        if isinstance(command, pb.ProbeLink):
            self._prober.command(command)
            return
        if isinstance(command, pb.Load | pb.ReceiveState):
            self._device.require(command.partition.precision)
        with self._lock:
            self._protocol.command(command)

    def take_now(self, sender: Caller, message: Any, payload: Payload) -> bool:
        if isinstance(message, COPY_MESSAGES) and self._may_send(sender, message):
            # A peer that sends faster than pieces are stored is held back, and not buffered.
            if not self._is_closed and self._room_for_pieces.acquire(timeout=self.timeouts.hang):
                self._protocol.take_piece(
                    message, payload.to("cpu", copy=True) if isinstance(payload, Tensor) else None
                )
                self.engine.copies.post(self._room_for_pieces.release)
            return True
        if not isinstance(message, BUCKET_MESSAGES) or not self._may_send(sender, message):
            return False
        try:
            with self._lock:
                return self._is_closed or self._protocol.take_bucket(message, payload)
        except Exception as error:
            self._fail_soon(error)
            return True

    def _fail_soon(self, error: Exception) -> None:
        """Have the compute thread deal with another thread's error, after its current job."""

        def fail() -> None:
            with self._lock:
                if not self._is_closed:
                    self._protocol.fail(error)

        self._services.post(fail)

    def message(self, sender: Caller, message: Any, payload: Payload) -> None:
        if self._is_closed:
            return
        if isinstance(message, pb.Probe):
            self._prober.message(sender.id, message, payload)
        elif self._may_send(sender, message):
            with self._lock:
                self._protocol.message(message, payload)
        else:
            self._services.report(pb.Complaint(worker=sender.id, what="a message that is not its own to send"))

    def _may_send(self, sender: Caller, message: Any) -> bool:
        if not isinstance(message, pb.Forward):
            return getattr(message, "sender", None) == sender.id
        if not message.stage:  # Only the coordinator starts a route.
            return False
        hops = [hop.peer.id for hop in message.hops[message.stage - 1 : message.stage + 1]]
        if hops != [sender.id, self._machine.peer.id]:
            return False
        return sender.role == FLEET or self._services.root.has_signed(message.signature, route_digest(message))

    def request_handler(self, client: Caller) -> Any:
        return None

    def close(self) -> None:
        self._transport.close()
        with self._lock:
            self._is_closed = True
            self.engine.retain(pb.Partition(), [], [])
            self.engine.copies.close()

    def occupancy(self) -> None:
        return None

    def holding(self) -> Holding:
        return Holding(self._protocol.blocks, self.engine.tokens)
