"""A simulated worker: the real protocol, a symbolic engine, a network card and a control stream."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from swarm.scheduling.training.worker.copies import COPY_MESSAGES
from swarm.scheduling.training.worker.interfaces import Later
from swarm.scheduling.training.worker.passes import Job
from swarm.scheduling.training.worker.state_machine import WorkerProtocol
from swarm.settings.parallel import ONE_DEVICE, Parallel
from swarm.simulation.engine import SymbolicEngine
from swarm.simulation.values import Blob
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.capabilities import BACKUPS
from swarm.wire.degrees import to_degrees

if TYPE_CHECKING:
    from swarm.simulation.world import World

_REDIAL_SECONDS = 0.2
_NOTICE_SECONDS = 1.0  # A sender takes this long to find that a link is broken.
_RELAY_SECONDS = 30.0


@dataclass(frozen=True)
class Hardware:
    """A simulated worker's machine."""

    pace: float = 1.0  # This is its compute time over the layout's.
    bytes_per_second: float = math.inf  # It has this much each way.
    latency: float = 0.0002
    memory: int = 1 << 62
    device: str = "simulated"
    is_volunteer: bool = False
    capabilities: tuple[str, ...] = (BACKUPS.name,)
    parallel: Parallel = ONE_DEVICE  # `pace` is then that of all its devices together, and `memory` that of each.


@dataclass(eq=False)
class SimulatedStream:
    """Ordered and reliable until it closes; a partition only delays it."""

    is_open: bool = True
    up_at: float = 0.0
    down_at: float = 0.0
    held: list[Any] = field(default_factory=list)  # These reports wait for the next one, or for a heartbeat.


class Node:
    """One simulated worker."""

    def __init__(self, world: "World", name: str, hardware: Hardware, protocol: type[WorkerProtocol]) -> None:
        self._world = world
        self._clock = world.clock
        self.id = name
        self.hardware = hardware
        self.engine = SymbolicEngine(world.job, self._pace, self._write)
        machine = pb.Machine(peer=access.Peer(id=name), memory=hardware.memory, device=hardware.device)
        machine.peer.address = name
        machine.is_volunteer = hardware.is_volunteer
        machine.capabilities.extend(hardware.capabilities)
        if hardware.parallel.devices > 1:
            machine.parallel.CopyFrom(to_degrees(hardware.parallel))
        machine.byte_seconds = 1 / hardware.bytes_per_second
        self._protocol = protocol(machine, self.engine, self)
        self._inbox: deque[tuple[Any, ...]] = deque()
        self._outbox: list[tuple[Any, ...]] = []
        self._busy_since: float | None = None
        self._job: Job | None = None  # It has been computed, and completes when its time is spent.
        self._is_awake = False
        self._sent_at = self._received_at = 0.0  # The network card is next free at these times.
        self._relayed_until: dict[str, float] = {}
        self._activity = 0
        self.stream = SimulatedStream(is_open=False)
        self.is_alive = True
        self.messages_to_coordinator = 0
        self.buckets_beside_jobs = 0
        # Faults, which the world's user sets.
        self.slowdown = 1.0
        self.frozen_until = self.mute_until = self.deaf_until = 0.0
        self.is_draining = False

    def _pace(self) -> float:
        noise = self._world.network_faults.compute_noise
        return self.hardware.pace * self.slowdown * (1 + noise * (2 * self._world.random.random() - 1))

    def _write(self, saved: pb.Saved, seconds: float) -> None:
        if self._clock.now < self._world.store_down_until:
            saved = pb.Saved(save=saved.save, error="the store is down")
        self._clock.after(seconds, self._report_now, saved, self.stream)

    # The control stream.

    def dial(self) -> None:
        if self.is_alive and self._world.scheduler is None:
            self._clock.after(_REDIAL_SECONDS, self.dial)
        else:
            self._enqueue(self._connected)

    def _connected(self) -> None:
        self.stream = SimulatedStream()
        self._world.connect(self)
        self._protocol.hello()
        if self.is_draining:
            self.report(pb.Draining())

    def hang_up(self) -> None:
        if self.stream.is_open:
            self.stream.is_open = False
            self._clock.at(max(self.stream.down_at, self.deaf_until, self._clock.now) + _REDIAL_SECONDS, self.dial)

    def command(self, command: Any) -> None:
        stream = self.stream
        stream.down_at = max(stream.down_at, self.deaf_until, self._clock.now + self._world.delay(self))
        if isinstance(command, pb.Leave):
            self._clock.at(stream.down_at, self._world.crash, self.id)
        else:
            self._clock.at(stream.down_at, self._enqueue, self._protocol.command, command)

    def report(self, report: Any) -> None:
        self.report_later(lambda: report)

    def report_later(self, make: Later[Any], bundle: int = 1) -> None:
        self._outbox.append((self._report_now, make(), self.stream, bundle))

    def _report_now(self, report: Any, stream: SimulatedStream, bundle: int = 1) -> None:
        stream.held.append(report)
        if len(stream.held) >= bundle:
            self._flush(stream)

    def _flush(self, stream: SimulatedStream) -> None:
        if self.is_alive and stream.held:
            self.messages_to_coordinator += 1
            sent_at = self._clock.now + self._world.delay(self)
            stream.up_at = max(stream.up_at, self.mute_until, self.frozen_until, sent_at)
            for report in stream.held:
                self._clock.at(stream.up_at, self._world.hear, self, stream, report)
            stream.held.clear()

    def heartbeat(self) -> pb.Heartbeat | None:
        now = self._clock.now
        if not self.stream.is_open or now < self.frozen_until or now < self.mute_until:
            return None
        self._flush(self.stream)
        self._activity += now < self._received_at
        return pb.Heartbeat(
            activity=self._activity, busy_seconds=0 if self._busy_since is None else now - self._busy_since
        )

    # Links to other workers. A message holds the sender's card and then the receiver's, for its size each time.

    def send(self, peer: access.Peer, message: Any, payload: Blob | None) -> None:
        self._outbox.append((self._send_now, peer.id, message, payload))

    def _send_now(self, to: str, message: Any, payload: Blob | None) -> None:
        world = self._world
        now = self._clock.now
        start = max(now, self._sent_at)
        size = payload.size if payload else float(len(getattr(message, "data", b"")))
        self._sent_at = start + size / self.hardware.bytes_per_second
        if (target := world.nodes.get(to)) is None:
            return
        if world.is_severed(self.id, to) and self._relayed_until.get(to, 0.0) < now:
            self._clock.after(_NOTICE_SECONDS, self._notice_broken_link, to)
            return
        for delay in world.deliveries(self):
            self._clock.at(start + delay, target._arrive, message, payload, size, self._sent_at + delay)

    def _notice_broken_link(self, to: str) -> None:
        self._relayed_until[to] = self._clock.now + _RELAY_SECONDS
        self._report_now(pb.Unreachable(worker=to), self.stream)

    def _arrive(self, message: Any, payload: Blob | None, size: float, sent_by: float) -> None:
        self._received_at = max(self._clock.now, self._received_at) + size / self.hardware.bytes_per_second
        self._clock.at(max(self._received_at, sent_by), self._receive, message, payload)

    def _receive(self, message: Any, payload: Blob | None) -> None:
        """A bucket of the all-reduce or a piece of a copy is taken at once, beside the job that is running."""
        if isinstance(message, COPY_MESSAGES) and self.is_alive and self._clock.now >= self.frozen_until:
            waiting, self._outbox = self._outbox, []
            self._protocol.take_piece(message, payload)
            self._send_outbox()
            self._outbox = waiting
            return
        if self._job and self.is_alive and self._clock.now >= self.frozen_until:
            try:
                if self._protocol.take_bucket(message, payload):
                    self.buckets_beside_jobs += 1
                    self._send_outbox()
                    return
            except Exception as error:
                self._enqueue(self._protocol.fail, error)
                return
        self._enqueue(self._protocol.message, message, payload)

    # The compute thread: empty the inbox, run one job, and again. What it sends leaves when its time is spent.

    def _enqueue(self, *call: Any) -> None:
        self._activity += 1
        self._inbox.append(call)
        if not self._is_awake:
            self._is_awake = True
            self._turn()

    def _send_outbox(self) -> None:
        outbox = self._outbox
        self._outbox = []
        for action, *arguments in outbox:
            action(*arguments)

    def _turn(self) -> None:
        now = self._clock.now
        engine = self.engine
        if not self.is_alive:
            return
        if now < self.frozen_until:
            self._clock.at(self.frozen_until, self._turn)
            return
        self._busy_since = None
        while True:
            if job := self._job:
                self._job = None
                self._protocol.finish_job(job)
            self._send_outbox()
            if self._inbox:
                action, *arguments = self._inbox.popleft()
                action(*arguments)
            elif self._protocol.has_work:
                self._job = self._protocol.start_job()
                if self._job:
                    self._job.run()
                self._activity += 1
            else:
                self._is_awake = False
                return
            if engine.spent:
                self._busy_since = now
                self._clock.at(now + engine.spent, self._turn)
                engine.spent = 0.0
                return
