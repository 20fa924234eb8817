"""The worker: one thread owns the ledger and computes, while others move bytes, beat and redial."""

import functools
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc
import torch
from torch import Tensor

from swarm.errors import describe
from swarm.scheduling.health import HEARTBEAT_SECONDS
from swarm.scheduling.ledger import Ledger
from swarm.settings import Settings
from swarm.wire import swarm_pb2 as pb
from swarm.wire import swarm_pb2_grpc as rpc
from swarm.wire.channels import listen, own_host_towards
from swarm.wire.frames import BadFrame, from_frames
from swarm.worker.device import Device, keep_freed_memory, profile
from swarm.worker.engine import TorchEngine
from swarm.worker.links import Links
from swarm.worker.uplink import Uplink

_REDIAL_SECONDS = 0.2
_SWITCH_SECONDS = 0.0005  # Python's default lets a busy thread hold up a frame for 5 ms at each step of its way


class Worker(rpc.WorkerServicer):
    engine_type = TorchEngine

    def __init__(
        self, id: str, coordinator: str, token: str, device: Device, threads: int, orphan_seconds: float
    ) -> None:
        """The worker ends by itself after `orphan_seconds` without a coordinator."""
        self._coordinator = coordinator, token
        self._device, self._threads, self._orphan_seconds = device, threads, orphan_seconds
        host = own_host_towards(coordinator)
        self._server, port = listen(f"{host}:0", lambda: self._coordinator[1])
        rpc.add_WorkerServicer_to_server(self, self._server)
        self.peer = pb.Peer(id=id, address=f"{host}:{port}")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._dialled: Uplink | None = None
        self._is_draining = False
        self._activity = 0
        self._busy_since: float | None = None
        self._ended = threading.Event()
        self.failure = ""
        # The compute thread sets these:
        self._uplink: Uplink | None = None
        self._links: Links | None = None
        self._run = ""
        self._engine: TorchEngine
        self._ledger: Ledger | None = None

    def start(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        keep_freed_memory()
        self._server.start()
        for loop in (self._compute, self._keep_connected, self._beat):
            threading.Thread(target=self._until_failure, args=(loop,), name=loop.__name__, daemon=True).start()

    def wait(self, timeout: float | None = None) -> bool:
        """Until the worker is dismissed, orphaned or broken (see `failure`). Its process should then exit."""
        return self._ended.wait(timeout)

    def drain(self) -> None:
        """Hand over and leave. Safe in a signal handler."""
        self._is_draining = True

    def redirect(self, coordinator: str, token: str) -> None:
        self._coordinator = coordinator, token
        if self._dialled:
            self._dialled.close()

    def _until_failure(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self.failure = describe(error)
        self._ended.set()

    # The ledger's post.

    def report(self, report: Any) -> None:
        if uplink := self._uplink:
            uplink.report(report)

    def send(self, peer: pb.Peer, parcel: Any, payload: Tensor | None) -> None:
        assert self._links
        self._links.send(peer, parcel, payload)

    # The compute thread.

    def _compute(self) -> None:
        torch.set_num_threads(self._threads)
        while not self._ended.is_set():
            has_work = self._ledger is not None and self._ledger.has_work and self._inbox.empty()
            job = self._ledger.work if self._ledger and has_work else self._inbox.get()
            self._busy_since = time.monotonic()
            job()
            del job  # it may hold a tensor
            self._busy_since = None
            self._activity += 1

    def _introduce(self, uplink: Uplink, spec: pb.RunSpec) -> None:
        settings = Settings.model_validate_json(spec.settings)
        if self._ledger is None or spec.run != self._run:
            if self._ledger:
                self._engine.retain([], [])
            self._run, self._ledger = spec.run, self._new_ledger(spec)
        self._engine.settings, self._orphan_seconds = settings, settings.timeouts.orphan
        if self._links:
            self._links.close()
        patience = 2 * settings.timeouts.silence
        self._links = Links(
            uplink.relay, uplink.metadata, patience, lambda to: uplink.report(pb.Unreachable(worker=to))
        )
        self._uplink = uplink
        self._ledger.hello()

    def _new_ledger(self, spec: pb.RunSpec) -> Ledger:
        device = self._device
        machine = pb.Machine(
            peer=self.peer,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=device.name,
            precision=device.precision,
            memory=device.memory,
            profile=profile(spec, device),
        )
        self._engine = self.engine_type(spec, device, machine.profile, self.report)
        return Ledger(machine, self._engine, self)

    def _obey(self, command: Any) -> None:
        assert self._ledger
        self._ledger.command(command)

    def _take(self, parcel: Any, tensor: Tensor | None) -> None:
        if self._ledger:
            self._ledger.parcel(parcel, tensor)

    # The other threads.

    def _keep_connected(self) -> None:
        heard_at = time.monotonic()
        while time.monotonic() - heard_at < self._orphan_seconds:
            uplink = self._dialled = Uplink(*self._coordinator)
            is_heard = False
            try:
                self._inbox.put(functools.partial(self._introduce, uplink, uplink.describe()))
                is_heard = True
                threading.Thread(target=uplink.collect, args=(self.peer, self._deliver), daemon=True).start()
                for command in uplink.commands():
                    if isinstance(command, pb.Leave):
                        return
                    self._inbox.put(functools.partial(self._obey, command))
            except (grpc.RpcError, ValueError):  # ValueError: `redirect` closed the channel
                pass
            finally:
                uplink.close()
            heard_at = time.monotonic() if is_heard else heard_at
            if self._is_draining and not is_heard:
                return
            time.sleep(_REDIAL_SECONDS)

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            since = self._busy_since
            self.report(pb.Heartbeat(activity=self._activity, busy_seconds=time.monotonic() - since if since else 0.0))
            if self._is_draining:
                self.report(pb.Draining())
            if self._links:
                self._links.forget_broken()

    def _deliver(self, frames: Iterable[pb.Frame]) -> None:
        def counted() -> Iterator[pb.Frame]:
            for frame in frames:
                self._activity += 1
                yield frame

        for to, parcel, tensor in from_frames(counted()):
            if to == self.peer.id:  # a port may have been another worker's
                self._inbox.put(functools.partial(self._take, parcel, tensor))
            del tensor

    def Push(self, request_iterator: Iterable[pb.Frame], context: Any) -> pb.Empty:
        try:
            self._deliver(request_iterator)
        except BadFrame as problem:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(problem))
        return pb.Empty()
