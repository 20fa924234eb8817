"""A worker process. One thread owns its role and computes, while others move bytes, send heartbeats and redial."""

import functools
import gc
import os
import queue
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import torch

from swarm import logs
from swarm.errors import SwarmError, describe
from swarm.scheduling.decisions import HEARTBEAT_SECONDS
from swarm.settings import TrainSettings
from swarm.storage.download_cache import DownloadCache
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import Caller, RootCertificate
from swarm.wire.capabilities import ERROR_LOGS, own_capabilities
from swarm.wire.coordinator_channel import CoordinatorChannel
from swarm.wire.degrees import to_degrees
from swarm.wire.frames import Outgoing, unbundled
from swarm.worker.colocated.role import ColocatedRole
from swarm.worker.device import Device, tune_allocator
from swarm.worker.error_reports import ErrorReports
from swarm.worker.file_access import DirectFileAccess, FileAccess, ProxiedFileAccess
from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.net.coordinator_connection import CoordinatorConnection
from swarm.worker.net.link_setup import LinkSetup, link_kinds
from swarm.worker.net.peer_streams import PeerStreams
from swarm.worker.net.receiver import Receiver
from swarm.worker.net.registration import Registration
from swarm.worker.role import Holding, Role
from swarm.worker.serving.client_stream import ClientStream
from swarm.worker.serving.role import ServingRole
from swarm.worker.training.context import require_allowed_loss

_SWITCH_SECONDS = 0.0005  # By default a busy thread may hold up a frame for 5 ms at each step of its way.
_FILE_PATIENCE = 30.0
_SILENCE_FOR_HELD_BEATS = 6 * HEARTBEAT_SECONDS  # A held heartbeat doubles the gap, which needs this margin.


@dataclass(frozen=True)
class WorkerOptions:
    """How a worker runs, beyond what its coordinator tells it."""

    threads: int
    max_blocks: int | None = None
    orphan_seconds: float = 300.0  # A fleet's worker ends by itself after this long without a coordinator.
    port: int = 0
    offload: str = ""  # A volunteer serves the blocks that do not fit from its "host" or its "disk".
    cache: DownloadCache | None = None  # Only a volunteer has one.
    node: str = ""  # By default it is the host's name.
    group: DeviceGroup | None = None  # The worker leads this, and its own device is the first rank's.
    allowed_losses: tuple[str, ...] = ()  # A volunteer imports only these users' losses.


class Worker:
    """The same class runs in a Ray actor and on a volunteer's machine."""

    registration_type = Registration
    training_type: Any = ColocatedRole
    serving_type: Any = ServingRole

    def __init__(
        self,
        invite: str,
        device: Device,
        options: WorkerOptions,
        id: str = "",
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Only the fleet's workers choose their id."""
        self.group = options.group
        self._device = self.group.described(device) if self.group else device
        self._options = options
        self._is_in_fleet = bool(id)  # Unlike the role in its certificate, no coordinator has a say in this.
        self._notify = notify
        self.registration = self.registration_type(invite, id, options.port, self, notify)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.is_draining = False
        self._activity = 0
        self._saved_chunks = 0
        self._worked_seconds = 0.0
        self._busy_since: float | None = None
        self._redialled_at: float | None = None  # The compute thread has yet to greet the connection made then.
        self._device_work: tuple[float, Callable[[], bool]] = 0.0, lambda: True
        self._ended = threading.Event()
        self.error: SwarmError | None = None
        self._error_reports = ErrorReports()
        self._client_streams = weakref.WeakValueDictionary[tuple[str, bytes], ClientStream]()  # These have no link yet.
        # The compute thread sets these:
        self._coordinator: CoordinatorConnection | None = None
        self._peers: PeerStreams | None = None
        self._link_setup: LinkSetup | None = None
        self._run = ""
        self._role: Role | None = None
        self._file_channel: CoordinatorChannel | None = None
        self.file_access: FileAccess = DirectFileAccess()

    def start(self) -> None:
        logs.name_process(f"worker {self.registration.id}".strip())
        logs.logger.addHandler(self._error_reports)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # A full collection would walk all of torch and transformers, and stall the work for 0.3 s.
        gc.set_threshold(700)
        # Waiting gRPC threads wake ten times a second to look for signals, which only the main thread gets.
        grpc._common.MAXIMUM_WAIT_TIMEOUT = 5.0
        tune_allocator(keep_freed=not self._device.is_capped)
        if self.group:
            self.group.on_failure(self._end_with)
        for loop in (self._compute, self.registration.run, self._beat):
            threading.Thread(target=self._until_failure, args=(loop,), name=loop.__name__, daemon=True).start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the worker is dismissed, orphaned or broken (see `failure`). Its process should then exit."""
        return self._ended.wait(timeout)

    def drain(self) -> None:
        """Hand over and leave. It is safe in a signal handler."""
        self.is_draining = True

    @property
    def failure(self) -> str:
        return describe(self.error) if self.error else ""

    @property
    def state(self) -> str:
        """The state as the `worker` event has it. It is empty before the first connection."""
        if self.registration.is_connected is None:
            return ""
        if not self.registration.is_connected:
            return "lost"
        if self.is_draining:
            return "draining"
        return "active" if self.holding().blocks else "joined"

    @property
    def fetched(self) -> int:
        return self.file_access.fetched

    def holding(self) -> Holding:
        return self._role.holding() if self._role else Holding([], 0)

    def _until_failure(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except SwarmError as error:
            self.error = error
        except Exception as error:
            self.error = SwarmError(logs.log_exception(error, "working"))
        self._ended.set()

    def _end_with(self, error: SwarmError) -> None:
        """Leave at once, whatever the compute thread is waiting for."""
        self.error = error
        self._ended.set()
        if coordinator := self._coordinator:
            coordinator.close()

    # The role's `WorkerServices`.

    @property
    def root(self) -> RootCertificate:
        assert self.registration.auth
        return self.registration.auth.credentials.root

    def report(self, report: Any, bundle: int = 1) -> None:
        if coordinator := self._coordinator:
            coordinator.report(report, bundle)

    def send(self, peer: access.Peer, message: Any, payload: Outgoing) -> None:
        assert self._peers
        self._peers.send(peer, message, payload)

    def connect(self, peer: access.Peer, then: Callable[[], None]) -> None:
        assert self._peers
        self._peers.connect(peer, functools.partial(self.post, then))

    def link_kind(self, peer: access.Peer) -> str:
        return self._peers.link_kind(peer) if self._peers else ""

    def post(self, job: Callable[[], None]) -> None:
        self._inbox.put(job)

    def note_progress(self) -> None:
        if self._busy_since:
            self._busy_since = time.monotonic()

    def note_saved_chunk(self) -> None:
        self._saved_chunks += 1

    def note_device_work(self, is_done: Callable[[], bool]) -> None:
        self._device_work = time.monotonic(), is_done

    # The compute thread.

    def _compute(self) -> None:
        torch.set_num_threads(self._options.threads)
        if self._device.torch.type == "cuda":
            torch.cuda.set_device(self._device.torch)
        while not self._ended.is_set():
            role = self._role
            job = role.work if role and role.has_work and self._inbox.empty() else self._inbox.get()
            self._busy_since = began = time.monotonic()
            job()
            self._worked_seconds += time.monotonic() - began
            del job, role  # They may hold tensors.
            self._busy_since = None
            self._activity += 1

    def _introduce(self, coordinator: CoordinatorConnection, spec: pb.RunSpec, network: pb.Machine) -> None:
        self._redialled_at = None
        logs.name_process(f"worker {self.registration.id}")
        # A volunteer's tracebacks, which name its folders, stay on its own machine.
        sends_logs = ERROR_LOGS.name in spec.capabilities and not self.registration.is_volunteer
        self._error_reports.report = coordinator.report if sends_logs else None
        if not self._is_in_fleet:
            require_allowed_loss(spec, self._options.allowed_losses)
        if self._role is None or spec.run != self._run:
            if self._role:
                self._role.close()
            if self.registration.is_volunteer:
                self._file_channel = self._file_channel or CoordinatorChannel(
                    coordinator.bulk.address, coordinator.bulk.credentials, _FILE_PATIENCE
                )
                self.file_access = ProxiedFileAccess(
                    self._file_channel, spec.origin, self._options.cache or DownloadCache(), self._notify
                )
            kind = self.serving_type if spec.HasField("served") else self.training_type
            self._run, self._role = spec.run, kind(spec, self._machine(network.peer), self._device, self)
        assert self._role
        if self._peers:
            self._peers.close()
        if self.group:
            self.group.set_patience(self._role.timeouts.grace)
        patience = 2 * self._role.timeouts.silence
        self._link_setup = self._link_setup_for(spec, coordinator, patience)
        self._peers = PeerStreams(
            coordinator.bulk, patience, lambda to: coordinator.report(pb.Unreachable(worker=to)), self._link_setup
        )
        self._coordinator = coordinator
        self._role.introduce(spec, network)

    def _link_setup_for(self, spec: pb.RunSpec, coordinator: CoordinatorConnection, patience: float) -> LinkSetup:
        is_volunteer = self.registration.is_volunteer
        if spec.HasField("served"):  # The prefix cache hashes hidden states, so they pass through the host.
            host = torch.device("cpu")
            return LinkSetup(
                coordinator.bulk.credentials, host, link_kinds("shm", host, is_volunteer), sends_at_once=True
            )
        settings = TrainSettings.model_validate_json(spec.settings)
        device = self._device.torch
        # A group keeps NCCL within its node, and what it sends to other replicas lies on the host anyway.
        is_kept_from_nccl = self.group and settings.transport in ("auto", "collective")
        kinds = link_kinds("shm" if is_kept_from_nccl else settings.transport, device, is_volunteer)
        return LinkSetup(coordinator.bulk.credentials, device, kinds, settings.network == "trusted", patience)

    def _machine(self, peer: access.Peer) -> pb.Machine:
        device = self._device
        return pb.Machine(
            peer=peer,
            host=socket.gethostname(),
            node=self._options.node or socket.gethostname(),
            pid=os.getpid(),
            is_volunteer=self.registration.is_volunteer,
            device=device.name,
            precision=device.precision,
            memory=device.memory,
            host_memory=device.host_memory,
            capacity=self._options.max_blocks or 0,
            offload=self._options.offload,
            capabilities=own_capabilities(),
            parallel=to_degrees(self.group.parallel) if self.group else None,
        )

    def _obey(self, command: Any) -> None:
        assert self._role
        self._role.command(command)

    # The registration's thread.

    @property
    def orphan_seconds(self) -> float:
        return self._role.timeouts.orphan if self._role else self._options.orphan_seconds

    @property
    def has_clients(self) -> bool:
        load = self._role and self._role.occupancy()
        return bool(load and (load.users or load.sessions))

    def connected(self, coordinator: CoordinatorConnection, spec: pb.RunSpec, machine: pb.Machine) -> None:
        self._redialled_at = self._redialled_at or time.monotonic()
        self.post(functools.partial(self._introduce, coordinator, spec, machine))

    def commanded(self, command: Any) -> None:
        self.post(functools.partial(self._obey, command))

    # The other threads.

    def _busy_seconds(self) -> float:
        since = self._busy_since
        queued_at, is_done = self._device_work
        if since is None and not is_done():
            since = queued_at
        return time.monotonic() - since if since else 0.0

    def _end_stuck_group(self) -> None:
        """A hung rank still beats. The coordinator then drops the worker, but cannot end a volunteer's processes."""
        role = self._role
        redialled_at = self._redialled_at
        if not (self.group and role and redialled_at):
            return
        stuck_seconds = self._busy_seconds()
        if time.monotonic() - redialled_at > role.timeouts.grace and stuck_seconds > role.timeouts.hang:
            self.group.end(f"the ranks were stuck for {stuck_seconds:.0f} s")

    def _beat(self) -> None:
        pause = HEARTBEAT_SECONDS
        while not self._ended.wait(pause):
            pause = HEARTBEAT_SECONDS
            self._end_stuck_group()
            if self.group and self.group.has_silent_rank:  # The whole worker is then as silent as that rank.
                continue
            load = self._role.occupancy() if self._role else None
            if self._role and load and not load.users:  # An idle server beats as seldom as it may.
                pause = max(pause, self._role.timeouts.silence / 3)
            beat = pb.Heartbeat(activity=self._activity, busy_seconds=self._busy_seconds(), load=load)
            beat.tokens = self.holding().tokens
            beat.saved_chunks = self._saved_chunks
            beat.worked_seconds = self._worked_seconds
            beat.memory_used = self._device.memory_used()
            coordinator = self._coordinator
            if coordinator and self._role and self._role.timeouts.silence >= _SILENCE_FOR_HELD_BEATS:
                coordinator.beat(beat)
            else:
                self.report(beat)
            if self._device.torch.type == "cpu" and beat.memory_used > self._device.memory / 2:
                tune_allocator(keep_freed=False)  # Plans leave no room for what it keeps.
            if self.is_draining:
                self.report(pb.Draining())
            if self._peers:
                self._peers.forget_broken()
            if self.registration.auth:
                self.registration.auth.sweep()

    def handle_stream(self, caller: Caller, frames: Iterable[pb.Frame]) -> Iterator[pb.Frame]:
        role = self._role
        frames = unbundled(frames)
        if role and caller.is_worker:
            Receiver(self, role, caller).read_frames(frames)
        elif handler := role and role.request_handler(caller):
            stream = ClientStream(handler, self, self._busy_seconds, caller.invite)
            self._client_streams[caller.id, stream.id] = stream
            return stream.handle_stream(frames)
        return iter(())

    def handle_link(self, caller: Caller, request: pb.LinkRequest, host: str, context: Any) -> Iterator[pb.LinkOffer]:
        role = self._role
        setup = self._link_setup
        if role is None or setup is None:
            return iter(())
        if caller.is_worker:
            return Receiver(self, role, caller).read_link(setup, request, host, context)
        if stream := self._client_streams.pop((caller.id, request.stream), None):
            return stream.handle_link(setup, caller, request, host, context)
        return iter(())

    @property
    def role(self) -> Role | None:
        return self._role

    def note_activity(self) -> None:
        self._activity += 1
