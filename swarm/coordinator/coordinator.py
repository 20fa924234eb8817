"""One thread owns the scheduler. Every other thread reaches it through the inbox."""

import functools
import json
import queue
import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol, cast

from swarm.coordinator.clerk import Clerk, Listener, Origin
from swarm.coordinator.events import Event, Reporter
from swarm.coordinator.feed import Feed, Prepared, prepare_batch
from swarm.coordinator.planning import existing_layout, new_layout, policy_of
from swarm.coordinator.run import Run
from swarm.coordinator.service import Connection, Service
from swarm.errors import InputError, SwarmError, describe
from swarm.scheduling import decisions as out
from swarm.scheduling.commit import with_precision
from swarm.scheduling.layout import Layout
from swarm.scheduling.scheduler import Scheduler
from swarm.storage.output import Superseded
from swarm.wire import swarm_pb2 as pb
from swarm.wire import swarm_pb2_grpc as rpc
from swarm.wire.channels import listen, own_host_towards, split_address

_TICK_SECONDS = 0.1
_QUIET_START_SECONDS = 30.0
_PARTING_SECONDS = 2.0


class FleetListener(Protocol):
    def died(self, worker: str, cause: str) -> None: ...

    def draining(self, worker: str) -> None: ...

    def failed(self, error: SwarmError) -> None: ...


class Fleet(Protocol):
    """Whatever keeps a run supplied with workers."""

    minimum: int
    maximum: int
    head: str | None  # an address on the way to the workers, if any may be on another machine

    def start(self, address: str, token: str, generation: int, listener: FleetListener) -> list[str]:
        """Returns the workers that outlived an earlier coordinator, and were sent to this one."""

    def discard(self, worker: str) -> None:
        """Replace a worker that has not come back."""

    def stop(self, keep_workers: bool) -> None: ...


class _Mailed:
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
        self._mail = _Mailed(self, self._inbox)
        self.token = secrets.token_urlsafe(32)
        self._listen(address, advertise)
        run.output.start(run.record, run.assets)
        self._scheduler = Scheduler(run.output.generation, policy_of(run), run.settings.seed)
        self._clerk = Clerk(run, cast(Listener, self._mail))
        self._report = Reporter(show, self._clerk.record)
        self._feed = Feed(run, lambda: self._inbox.put(lambda: None))
        self._held_out = run.held_out and prepare_batch(run, run.held_out, None)
        self._connections: dict[str, Connection] = {}
        self._lost_at: dict[str, float] = {}
        self._started_at = time.monotonic()
        self._awaited: set[str] = set()  # survivors that have yet to report
        self._said_waiting = False
        self._origin: Origin | None = None  # found, and not yet restored
        self._layout: Layout | None = None
        self._has_weights = False
        self._is_recutting = False  # survivors hold another layout than the run's: checkpoint it, then cut anew
        self._is_resuming = False  # the `restore` event waits until the load has succeeded
        self._current: Prepared | None = None
        self._step = 0
        self._evaluated: int | None = None
        self._is_stopping = self._is_over = False
        self._error: SwarmError | None = None

    def _listen(self, address: str | None, advertise: str | None) -> None:
        run, head = self._run, self._fleet.head
        host, port = split_address(address) if address else (own_host_towards(head) if head else "127.0.0.1", 0)
        self._server, port = listen(f"{host}:{port}", lambda: self.token)
        spec = pb.RunSpec(run=run.record.id, settings=run.settings.model_dump_json(), config=json.dumps(run.config))
        rpc.add_CoordinatorServicer_to_server(Service(spec, self._mail.report), self._server)
        if host in ("0.0.0.0", "[::]"):
            host = own_host_towards(head) if head else "127.0.0.1"
        self.address = f"{host}:{port}"
        if advertise:
            self.address = advertise if advertise.rpartition(":")[2].isdecimal() else f"{advertise}:{port}"

    def stop(self) -> None:
        """Checkpoint the last commit and return from `train`. Safe in a signal handler."""
        self._mail.stop()

    def train(self) -> bool:
        """Whether the run reached its last step."""
        run = self._run
        try:
            self._server.start()
            self._report.emit("listening", address=self.address)
            self._clerk.find_origin(new_generation=False)
            listener = cast(FleetListener, self._mail)
            self._awaited = set(self._fleet.start(self.address, self.token, run.output.generation, listener))
            self._loop()
            if self._error:
                raise self._error
            self._report.emit("done" if self._step >= run.steps else "stopped", step=self._step)
            return self._step >= run.steps
        finally:
            self._shut_down()

    def _loop(self) -> None:
        next_tick = 0.0
        while not self._is_over:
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
            self._direct()
            self._carry_out()

    def _shut_down(self) -> None:
        is_superseded = isinstance(self._error, Superseded)
        connections = list(self._connections.values())
        if not is_superseded:
            self._scheduler.take()
            self._scheduler.dismiss("the run is over")
            for decision in self._scheduler.take():
                if isinstance(decision, out.Send) and isinstance(decision.command, pb.Leave):
                    self._send(decision)
            deadline = time.monotonic() + _PARTING_SECONDS
            for connection in connections:
                connection.ended.wait(max(0.0, deadline - time.monotonic()))
        try:
            self._fleet.stop(keep_workers=is_superseded)
        finally:
            self._server.stop(0).wait(_PARTING_SECONDS)
            self._feed.close()
            self._clerk.close()

    # Mail.

    def _on_report(self, connection: Connection, report: Any) -> None:
        if isinstance(report, pb.Hello) and not connection.worker:
            connection.worker = report.machine.peer.id
            if earlier := self._connections.get(connection.worker):
                earlier.close()
            self._connections[connection.worker] = connection
            self._awaited.discard(connection.worker)
            self._lost_at.pop(connection.worker, None)
        if self._connections.get(connection.worker) is not connection:
            return
        if report is None:
            self._scheduler.disconnected(connection.worker)
            del self._connections[connection.worker]
        else:
            self._scheduler.report(connection.worker, report)

    def _on_died(self, worker: str, cause: str) -> None:
        self._awaited.discard(worker)
        self._scheduler.died(worker, cause)

    def _on_draining(self, worker: str) -> None:
        self._scheduler.drain(worker)

    def _on_notice(self, text: str) -> None:
        self._report.notice(text)

    def _on_found(self, origin: Origin) -> None:
        self._origin = origin

    def _on_published(self, publish: out.Publish, folder: str, error: str) -> None:
        if not error:
            self._report.emit("checkpoint", step=publish.progress.step, path=folder)
        self._scheduler.published(publish.save, error)

    def _on_stop(self) -> None:
        self._is_stopping = True

    def _on_failed(self, error: SwarmError) -> None:
        """The first error stops the run after a checkpoint, if one can be had. A second stops it at once."""
        self._is_over |= self._error is not None or isinstance(error, Superseded)
        self._error = error if isinstance(error, Superseded) else self._error or error
        self._is_stopping = True

    def _tick(self) -> None:
        self._scheduler.tick()
        horizon = time.monotonic() - self._run.settings.timeouts.grace
        for worker in [worker for worker, since in self._lost_at.items() if since < horizon]:
            del self._lost_at[worker]
            self._fleet.discard(worker)

    # The course of the run.

    def _direct(self) -> None:
        if self._is_over:
            return
        if self._is_stopping or self._is_recutting:
            self._is_over = not self._has_weights
            if self._has_weights:
                self._scheduler.finish()
        elif self._origin is not None:
            self._give_weights(self._origin)
        elif (progress := self._scheduler.wants_work) is not None:
            self._supply(progress)

    def _give_weights(self, origin: Origin) -> None:
        if self._layout is None and not self._choose_layout(origin):
            return
        assert self._layout
        if not self._has_weights:
            progress = with_precision(origin.progress, self._layout.cut.precision)
            self._scheduler.restore(origin.generation, self._layout, progress, origin.folder, origin.shards)
            self._step, self._is_resuming = progress.step, self._is_resuming or bool(origin.folder)
        self._origin, self._has_weights = None, True

    def _choose_layout(self, origin: Origin) -> bool:
        """False while it is better to wait for more workers."""
        run, timeouts, machines = self._run, self._run.settings.timeouts, self._scheduler.machines
        waited = time.monotonic() - self._started_at
        if self._awaited and waited < timeouts.grace:
            return False
        survivors = self._scheduler.survivors if not self._is_resuming else None
        if survivors and survivors.state.progress.step >= max(1, origin.progress.step):
            self._layout, is_allowed = existing_layout(run, machines, survivors.cut)
            self._scheduler.adopt(self._layout, survivors.state, origin.progress.step)
            self._step, self._is_recutting = survivors.state.progress.step, not is_allowed
            self._has_weights = self._is_resuming = True
            return True
        is_overdue = waited > timeouts.start
        if len(machines) >= self._fleet.minimum or (machines and is_overdue):
            try:
                self._layout = new_layout(run, machines)
            except InputError as error:
                if is_overdue or len(machines) >= self._fleet.maximum:
                    self._on_failed(error)
                return False
            spans = [list(span) for span in self._layout.spans]
            self._report.emit("plan", steps=run.steps, stages=spans, precision=self._layout.cut.precision)
            return True
        if waited > timeouts.wait:
            self._on_failed(SwarmError(f"no worker joined in {timeouts.wait:.0f} s"))
        elif waited > _QUIET_START_SECONDS and not self._said_waiting:
            self._said_waiting = True
            have = f"{len(machines)} of {self._fleet.minimum} are here"
            self._report.notice(f"waiting for workers: {have}; after {timeouts.start:.0f} s the run starts with fewer")
        return False

    def _supply(self, progress: pb.Progress) -> None:
        run, step = self._run, progress.step
        if self._is_resuming:
            self._is_resuming = False
            self._report.emit("restore", step=step)
        if self._evaluated is None:
            self._evaluated = step
        every = run.settings.eval.every if run.settings.eval else None
        if every and step and step != self._evaluated and (step % every == 0 or step >= run.steps):
            self._current = self._held_out
        elif step >= run.steps:
            self._scheduler.finish()
            return
        else:
            try:
                self._current = self._feed.after(progress)
            except Exception as error:
                self._on_failed(
                    error
                    if isinstance(error, SwarmError)
                    else SwarmError(f"the data cannot be read: {describe(error)}")
                )
                return
            if self._current:
                self._report.data(self._current.batch)
        if self._current:
            self._scheduler.supply(self._current.work)

    def _send(self, send: out.Send) -> None:
        if isinstance(send.command, pb.Forward):
            assert self._current
            send.command.tokens.CopyFrom(self._current.tokens[send.command.microbatch])
        if connection := self._connections.get(send.worker):
            connection.send(send.command)

    def _carry_out(self) -> None:
        for decision in self._scheduler.take():
            self._report.decision(decision)
            match decision:
                case out.Send():
                    self._send(decision)
                case out.HangUp(worker):
                    self._lost_at[worker] = time.monotonic()
                    if connection := self._connections.pop(worker, None):
                        connection.close()
                case out.Stepped(step):
                    self._step = step
                case out.Evaluated(step):
                    self._evaluated = step
                case out.Publish():
                    self._clerk.publish(decision)
                case out.Damaged(folder):
                    self._clerk.condemn(folder)
                case out.RollBack():
                    self._start_over()
                case out.Finished() if self._is_recutting and not self._is_stopping:
                    self._start_over()
                case out.Finished():
                    self._is_over = True
                case out.Outranked():
                    self._on_failed(Superseded())
                case out.Failed(reason):
                    self._on_failed(SwarmError(reason))

    def _start_over(self) -> None:
        if self._is_recutting:
            self._layout, self._is_recutting = None, False
        self._has_weights, self._is_resuming = False, True
        self._clerk.find_origin(new_generation=True)
