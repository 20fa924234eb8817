"""The coordinator of a training run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import cast

from swarm.coordinator.clerk import Clerk, Listener, Origin
from swarm.coordinator.course import Course
from swarm.coordinator.events import Event, Reporter
from swarm.coordinator.feed import Feed
from swarm.coordinator.hub import Fleet, Hub
from swarm.coordinator.office import Office
from swarm.coordinator.planning import policy_of
from swarm.coordinator.run import Run
from swarm.coordinator.service import Connection
from swarm.coordinator.state import State
from swarm.errors import SwarmError
from swarm.scheduling import decisions as out
from swarm.scheduling.scheduler import Scheduler
from swarm.wire import swarm_pb2 as pb
from swarm.wire.trust import Caller


class Coordinator(Hub):
    """`stop` checkpoints the last commit, and makes `train` return."""

    _scheduler: Scheduler

    def __init__(
        self,
        run: Run,
        fleet: Fleet,
        show: Callable[[Event], None],
        address: str | None = None,
        advertise: str | None = None,
        state: Path | None = None,
    ) -> None:
        office = Office(State(state, run.settings.output), address, advertise, fleet.head, Reporter(show).notice)
        super().__init__(office, fleet, run.settings.timeouts, len(run.skeleton.blocks))
        self._run = run
        self._board.update(steps=run.steps)
        run.output.start(run.record, run.assets)
        self._scheduler = Scheduler(run.output.generation, policy_of(run, fleet.maximum), run.settings.seed)
        self._clerk = Clerk(run, cast(Listener, self._mail))
        self._report = Reporter(show, self._record)
        self._feed = Feed(run, lambda: self._inbox.put(lambda: None))
        workers = fleet.minimum, fleet.maximum
        self._course = Course(run, self._scheduler, self._clerk, self._feed, self._report, workers)

    def _describe(self, caller: Caller) -> pb.RunSpec:
        run = self._run
        return pb.RunSpec(run=run.record.id, settings=run.settings.model_dump_json(), config=json.dumps(run.config))

    def _record(self, event: Event) -> None:
        self._clerk.record({key: value for key, value in event.items() if key not in self.office.invites})

    def train(self) -> bool:
        """Whether the run reached its last step."""
        course, is_aborted = self._course, False
        try:
            course.awaited.update(self._open(self._run.output.generation))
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

    def _advance(self) -> bool:
        self._course.advance()
        self._carry_out()
        return not self._course.is_over

    def _shut_down(self, is_aborted: bool) -> None:
        """Workers stay if they are a newer coordinator's, or hold steps that the next one could take up."""
        keep_workers = False
        try:
            self._feed.close()
            self._clerk.close()
            keep_workers = self._clerk.is_superseded or (self._course.workers_have_unsaved_steps and not is_aborted)
        finally:
            self._close(keep_workers, "the run is over", keep_volunteers=self._course.step < self._run.steps)

    def _note(self, decision: out.Decision) -> None:
        self._course.note(decision)
        match decision:
            case out.Publish():
                self._clerk.publish(decision)
            case out.Damaged(shard):
                self._clerk.inspect(shard)

    def _send(self, send: out.Send) -> None:
        if isinstance(send.command, pb.Forward):
            assert self._course.current
            send.command.tokens.CopyFrom(self._course.current.tokens[send.command.microbatch])
        super()._send(send)

    def _connect(self, connection: Connection) -> None:
        super()._connect(connection)
        self._course.awaited.discard(connection.worker)

    # Mail.

    def _on_died(self, worker: str, cause: str) -> None:
        self._course.awaited.discard(worker)
        super()._on_died(worker, cause)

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
