"""One thread owns the scheduler and the course of the run. Every other thread reaches it through the inbox."""

import functools
import json
import queue
import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol, cast

from swarm.coordinator.clerk import Clerk, Listener, Origin
from swarm.coordinator.course import Course
from swarm.coordinator.events import Event, Reporter
from swarm.coordinator.feed import Feed
from swarm.coordinator.planning import policy_of
from swarm.coordinator.run import Run
from swarm.coordinator.service import Connection, Service
from swarm.errors import SwarmError
from swarm.scheduling import decisions as out
from swarm.scheduling.scheduler import Scheduler
from swarm.wire import swarm_pb2 as pb
from swarm.wire import swarm_pb2_grpc as rpc
from swarm.wire.channels import listen, own_host_towards, split_address

_TICK_SECONDS = 0.1
_PARTING_SECONDS = 2.0


class FleetListener(Protocol):
    def started(self, worker: str) -> None: ...

    def draining(self, worker: str) -> None: ...

    def died(self, worker: str, cause: str) -> None: ...

    def failed(self, error: SwarmError) -> None: ...


class Fleet(Protocol):
    """Whatever keeps a run supplied with workers."""

    minimum: int
    maximum: int
    head: str | None  # an address on the way to the workers, if any may be on another machine

    def start(self, address: str, token: str, generation: int, listener: FleetListener) -> list[str]:
        """Returns the workers that outlived an earlier coordinator, and were sent to this one."""

    def discard(self, worker: str) -> None:
        """Replace a worker that is of no use."""

    def stop(self, keep_workers: bool) -> None: ...


class _Mail:
    """Turns another thread's call of `name` into a call of the coordinator's `_on_name`, on its own thread."""

    def __init__(self, coordinator: "Coordinator", inbox: queue.SimpleQueue) -> None:
        self._coordinator, self._inbox = coordinator, inbox

    def __getattr__(self, name: str) -> Callable[..., None]:
        handler = getattr(self._coordinator, f"_on_{name}")
        return lambda *arguments: self._inbox.put(functools.partial(handler, *arguments))


class Coordinator:
    def __init__(
        self,
        run: Run,
        fleet: Fleet,
        show: Callable[[Event], None],
        address: str | None = None,
        advertise: str | None = None,
    ) -> None:
        self._run, self._fleet = run, fleet
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mail = _Mail(self, self._inbox)
        self._connections: dict[str, Connection] = {}
        self._due_back: dict[str, float] = {}  # workers that should connect, and by when
        self.token = secrets.token_urlsafe(32)
        self._listen(address, advertise)
        run.output.start(run.record, run.assets)
        self._scheduler = Scheduler(run.output.generation, policy_of(run, fleet.maximum), run.settings.seed)
        self._clerk = Clerk(run, cast(Listener, self._mail))
        self._report = Reporter(show, self._clerk.record)
        self._feed = Feed(run, lambda: self._inbox.put(lambda: None))
        workers = fleet.minimum, fleet.maximum
        self._course = Course(run, self._scheduler, self._clerk, self._feed, self._report, workers)

    def _listen(self, address: str | None, advertise: str | None) -> None:
        run, head = self._run, self._fleet.head
        own_host = own_host_towards(head) if head else "127.0.0.1"
        host, port = split_address(address) if address else (own_host, 0)
        self._server, port = listen(f"{host}:{port}", lambda: self.token)
        spec = pb.RunSpec(run=run.record.id, settings=run.settings.model_dump_json(), config=json.dumps(run.config))
        rpc.add_CoordinatorServicer_to_server(Service(spec, self._mail.report), self._server)
        self.address = advertise or (own_host if host in ("0.0.0.0", "[::]") else host)
        if not self.address.rpartition(":")[2].isdecimal():
            self.address += f":{port}"

    def stop(self) -> None:
        """Checkpoint the last commit and return from `train`. Safe in a signal handler."""
        self._mail.stop()

    def train(self) -> bool:
        """Whether the run reached its last step."""
        course, is_aborted = self._course, False
        try:
            self._server.start()
            self._report.emit("listening", address=self.address)
            listener = cast(FleetListener, self._mail)
            course.awaited.update(self._fleet.start(self.address, self.token, self._run.output.generation, listener))
            self._due_back |= dict.fromkeys(course.awaited, time.monotonic() + self._run.settings.timeouts.grace)
            self._loop()
            if course.error:
                raise course.error
            if course.step > course.saved_step:
                raise SwarmError(
                    f"stopped, but the workers were gone before the steps after {course.saved_step} were saved"
                )
            is_done = course.step >= self._run.steps
            self._report.emit("done" if is_done else "stopped", step=course.saved_step)
            return is_done
        except KeyboardInterrupt:
            is_aborted = True
            raise
        finally:
            self._shut_down(is_aborted)

    def _loop(self) -> None:
        next_tick = 0.0
        while not self._course.is_over:
            now = time.monotonic()
            # Reports that are already here come first, or a busy coordinator would take workers for silent.
            if now >= next_tick and (self._inbox.empty() or now >= next_tick + 10 * _TICK_SECONDS):
                next_tick, action = now + _TICK_SECONDS, self._tick
            else:
                try:
                    action = self._inbox.get(timeout=max(0.0, next_tick - now))
                except queue.Empty:
                    continue
            self._scheduler.at(time.monotonic())
            action()
            self._carry_out()
            self._course.advance()
            self._carry_out()

    def _shut_down(self, is_aborted: bool) -> None:
        """Workers stay if they are a newer coordinator's, or hold steps that the next one could take up."""
        keep_workers = False
        try:
            self._feed.close()
            self._clerk.close()
            keep_workers = self._clerk.is_superseded or (self._course.workers_have_unsaved_steps and not is_aborted)
            if not keep_workers:
                for connection in self._connections.values():
                    connection.send(pb.Leave(reason="the run is over"))
                deadline = time.monotonic() + _PARTING_SECONDS
                for connection in self._connections.values():
                    connection.ended.wait(max(0.0, deadline - time.monotonic()))
        finally:
            self._fleet.stop(keep_workers)
            self._server.stop(0).wait(_PARTING_SECONDS)

    def _tick(self) -> None:
        self._scheduler.tick()
        for worker in [worker for worker, deadline in self._due_back.items() if deadline < time.monotonic()]:
            del self._due_back[worker]
            self._fleet.discard(worker)

    def _carry_out(self) -> None:
        for decision in self._scheduler.take():
            if isinstance(decision, out.Send):
                self._send(decision)
                continue
            self._report.decision(decision)
            self._course.note(decision)
            match decision:
                case out.HangUp(worker):
                    self._due_back[worker] = time.monotonic() + self._run.settings.timeouts.grace
                    if connection := self._connections.pop(worker, None):
                        connection.close()
                case out.Discard(worker):
                    self._fleet.discard(worker)
                case out.Publish():
                    self._clerk.publish(decision)
                case out.Damaged(shard):
                    self._clerk.inspect(shard)

    def _send(self, send: out.Send) -> None:
        if isinstance(send.command, pb.Forward):
            assert self._course.current
            send.command.tokens.CopyFrom(self._course.current.tokens[send.command.microbatch])
        if connection := self._connections.get(send.worker):
            connection.send(send.command)

    # Mail.

    def _on_report(self, connection: Connection, report: Any) -> None:
        if isinstance(report, pb.Hello) and not connection.worker:
            connection.worker = report.machine.peer.id
            if earlier := self._connections.get(connection.worker):
                earlier.close()
            self._connections[connection.worker] = connection
            self._course.awaited.discard(connection.worker)
            self._due_back.pop(connection.worker, None)
        if self._connections.get(connection.worker) is not connection:
            return
        if report is None:
            self._scheduler.disconnected(connection.worker)
            del self._connections[connection.worker]
        else:
            self._scheduler.report(connection.worker, report)

    def _on_started(self, worker: str) -> None:
        if worker not in self._connections:
            self._due_back.setdefault(worker, time.monotonic() + self._run.settings.timeouts.start)

    def _on_draining(self, worker: str) -> None:
        self._scheduler.drain(worker)

    def _on_died(self, worker: str, cause: str) -> None:
        self._course.awaited.discard(worker)
        self._scheduler.died(worker, cause)

    def _on_notice(self, text: str) -> None:
        self._report.notice(text)

    def _on_found(self, origin: Origin) -> None:
        self._course.found(origin)

    def _on_published(self, publish: out.Publish, folder: str, error: str) -> None:
        if not error:
            self._course.saved_step = publish.progress.step
            self._report.emit("checkpoint", step=publish.progress.step, path=folder)
        self._scheduler.published(publish.save, error)

    def _on_stop(self) -> None:
        self._course.stop()

    def _on_failed(self, error: SwarmError) -> None:
        self._course.fail(error)
