"""A run's lifecycle: plan, load or restore, supply batches, roll back, and finish.

Like the scheduler that it drives, it has no clock, thread or store, so the simulator runs it too.
"""

import copy
import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from swarm.errors import InputError, SwarmError
from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import Decision, RestorePoint, StepSpec
from swarm.scheduling.training.cluster_state import version_of
from swarm.scheduling.training.held_out import HeldOutJudge, HeldOutRules
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.planning.links import WorkerLinks
from swarm.scheduling.training.scheduler import TrainingScheduler
from swarm.scheduling.training.step.commit import with_precision
from swarm.scheduling.training.waiting import Awaited, WaitTimer
from swarm.settings.parallel import Parallel
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import parallel_of

_QUIET_SECONDS = 10.0
_QUIET_START_SECONDS = 45.0


class LayoutSource(Protocol):
    """Chooses the layout for the workers that are here."""

    def has_choice(self, machines: Sequence[pb.Machine]) -> bool:
        """Whether several numbers of stages are allowed and fit, so that the links are worth timing."""

    def plan(
        self, machines: Sequence[pb.Machine], links: Mapping[str, WorkerLinks]
    ) -> tuple[Layout, Mapping[str, Any]]:
        """Return the layout and the details of the `plan` event, or raise `InputError` if nothing fits."""

    def existing(self, machines: Sequence[pb.Machine], partition: pb.Partition) -> tuple[Layout, bool]:
        """Return the layout that workers already hold, and whether the run's settings allow it."""


class BatchSource(Protocol):
    """Supplies the data without blocking. Only the coordinator's thread calls it.

    It is asked whenever the scheduler is idle, so the workers have the weights of the `progress` that it is given.
    A step may be asked for again, after a rollback or an overflow, and must then be the same. In place of a batch it
    may return a scoring pass; it is asked again once that is `scored`, or abandoned. For passes that need the starting
    model, the run is checkpointed and the workers load that model, until the source returns something else.
    """

    def use(self, layout: Layout) -> None:
        """Split batches into the microbatches of this layout from now on."""

    def after(self, progress: pb.Progress) -> StepSpec | Awaited | None:
        """Return the next step's batch or, until it is ready, what it waits for or None.

        Raise `SwarmError` if it never will be.
        """

    def held_out(self, progress: pb.Progress) -> StepSpec | out.Evaluated | Awaited | None:
        """Return the held-out data as `after` returns a batch, or the result if it has evaluated the model itself."""

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        """Take the result of a scoring pass: for each microbatch, the log-probabilities of its targets."""


@dataclass(frozen=True)
class LifecycleConfig:
    """When a run starts, evaluates and ends."""

    steps: float
    eval_every: int | None = None
    least_workers: int = 0  # The run waits for this many of the fleet's workers,
    start_seconds: float = 300.0  # but no longer than this.
    held_out: HeldOutRules = field(default_factory=HeldOutRules)
    degrees: Collection[Parallel] | None = None  # The fleet's workers are to have these, if they are given.


class Phase(enum.Enum):
    """Where a run is in its lifecycle."""

    STARTING = "It has had no weights yet, and may adopt the workers of an earlier coordinator."
    TRAINING = "The scheduler has weights, or is loading them."
    REPARTITIONING = "Adopted workers hold a layout that the settings rule out, which is checkpointed first."
    SWITCHING = "The workers are to load the starting model, or to come back from it. Any steps are checkpointed first."
    RESTORING = "It has given up its weights, and returns to a backup or a checkpoint."


_ENDING_PHASES = Phase.REPARTITIONING, Phase.SWITCHING  # These give up their weights once they are checkpointed.


class _Visit(NamedTuple):
    """Where a run really stands while its workers have the starting model, to score with it."""

    progress: pb.Progress
    is_evaluating: bool


class RunLifecycle:
    """After each event for the scheduler or for this, call `take`, then `advance`, then `take` again."""

    def __init__(
        self, scheduler: TrainingScheduler, layouts: LayoutSource, batches: BatchSource, config: LifecycleConfig
    ) -> None:
        self._scheduler = scheduler
        self._layouts = layouts
        self._batches = batches
        self._config = config
        self._decisions: list[Decision] = [out.FindRestorePoint(new_generation=False)]
        self._started_at = scheduler.now
        self._wait = WaitTimer(scheduler.config.wait)
        self._phase = Phase.STARTING
        self._restore_point: RestorePoint | None = None
        self._layout: Layout | None = None
        self._refusal: tuple[set[str], InputError] | None = None  # These workers are too small for this reason.
        self._owes_restored = False  # `Restored` waits until the load has succeeded.
        self._evaluated_step: int | None = None
        self._judge = HeldOutJudge(config.held_out)
        self._supplied_at = pb.Progress()  # The newest work began here.
        self._visit: _Visit | None = None
        self._hidden_saved_step = 0  # The scheduler is not told of the checkpoints while it has the starting model.
        self._is_stopping = False
        self.is_over = False
        self.error: SwarmError | None = None

    @property
    def _has_weights(self) -> bool:
        return self._phase in (Phase.TRAINING, *_ENDING_PHASES)

    @property
    def is_done(self) -> bool:
        """Whether the run has no step left to take, as it has reached its last or stops early."""
        return self._scheduler.step >= self._config.steps or self._judge.is_out_of_patience

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, also while the workers have the starting model."""
        return self._hidden_saved_step or self._scheduler.saved_step

    @property
    def workers_have_unsaved_steps(self) -> bool:
        scheduler = self._scheduler
        if self._phase is not Phase.STARTING:
            return scheduler.step > scheduler.saved_step if self._has_weights else self._has_unsaved_backup
        survivors = scheduler.survivors
        if survivors and survivors.state.progress.step > scheduler.saved_step:
            return True
        return scheduler.expects_survivors

    @property
    def _has_unsaved_backup(self) -> bool:
        backup = self._scheduler.newest_backup(self._layout) if self._layout else None
        return bool(backup and backup.progress.step > self._scheduler.saved_step)

    # Events.

    def found(self, restore_point: RestorePoint) -> None:
        """Answer `FindRestorePoint`."""
        self._restore_point = restore_point
        self._scheduler.found_checkpoint(restore_point.progress.step)
        self._judge.restart(restore_point.best_loss)

    def marked(self, mark: out.MarkBest) -> None:
        """Answer `MarkBest`."""
        self._judge.marked(mark)

    def stop(self) -> None:
        """End the run after a checkpoint of its last commit."""
        if self._scheduler.step > self._scheduler.saved_step and not self._is_stopping:
            self._decisions.append(out.Notice("stopping after a checkpoint; Ctrl-C again stops at once"))
        self._is_stopping = True

    def fail(self, error: SwarmError) -> None:
        """The first error stops the run after a checkpoint, if one can be had. A second stops it at once."""
        self._is_stopping = True
        if self.error is None:
            self.error = error
            return
        if str(error) != str(self.error):
            self._decisions.append(out.Notice(str(error)))
        self.is_over = True

    def abort(self, error: SwarmError) -> None:
        """End the run at once with this error, as when a newer coordinator has taken it over."""
        self.fail(error)
        self.error = error
        self.is_over = True

    def take(self) -> list[Decision]:
        """Return the scheduler's decisions and its own, in order."""
        for decision in self._scheduler.take():
            if isinstance(decision, out.RollBack) and self._hidden_saved_step:
                decision = replace(decision, has_backup=False, step=self._hidden_saved_step)
            self._decisions.append(decision)
            if not isinstance(decision, out.Send):
                self._observe(decision)
        if mark := self._judge.take_mark(self._scheduler.saved_step):
            self._decisions.append(mark)
        decisions = self._decisions
        self._decisions = []
        return decisions

    def _observe(self, decision: Decision) -> None:
        match decision:
            case out.Evaluated(step, loss):
                self._evaluated_step = step
                self._judge_evaluation(loss)
            case out.Scored(work, log_probs):
                self._batches.scored(work, log_probs)
            case out.Planned() if self._has_weights:
                self._layout = self._scheduler.layout
            case out.RollBack():
                self._return_to_checkpoint()
            case out.Finished() if self._phase in _ENDING_PHASES and not self._is_stopping:
                self._return_to_checkpoint()
            case out.Finished():
                if self._hidden_saved_step:
                    self._scheduler.found_checkpoint(self._hidden_saved_step)
                self.is_over = True
            case out.Failed(reason, can_checkpoint):
                self.fail(SwarmError(reason))
                if not can_checkpoint:
                    self.is_over = True

    def _judge_evaluation(self, loss: float) -> None:
        self._judge.evaluated(self._supplied_at, loss)
        plateau = self._judge.plateau
        if plateau and self._judge.is_out_of_patience and self._supplied_at.step < self._config.steps:
            since = f" since step {plateau.step}" if plateau.step else ""
            reason = f"the held-out loss has not improved in {plateau.evaluations} evaluation(s){since}"
            self._decisions.append(out.Notice(f"stopping early: {reason}"))

    def _return_to_checkpoint(self) -> None:
        if self._config.held_out.are_any:
            self._judge.restart(math.inf)
            self._evaluated_step = None
        if self._phase is Phase.REPARTITIONING:
            self._layout = None
        self._phase = Phase.RESTORING
        self._owes_restored = True
        self._decisions.append(out.FindRestorePoint(new_generation=True))

    # What happens next. Each of these returns what it has to wait for, if anything.

    def advance(self) -> None:
        if self.is_over:
            return
        if not self._has_weights:
            self.is_over = self._is_stopping and not self._has_unsaved_backup
            awaited = None if self.is_over else self._get_weights()
        elif self._is_stopping or self._phase in _ENDING_PHASES:
            self._scheduler.finish()
            awaited = self._scheduler.awaited
        elif (progress := self._scheduler.wants_work) is not None:
            awaited = self._supply(progress)
        else:
            awaited = self._scheduler.awaited
        if decision := self._wait.check(awaited, self._scheduler.now):
            self._decisions.append(decision)
            self._observe(decision)

    def _awaiting(self, what: str) -> Awaited:
        quiet_seconds = _QUIET_START_SECONDS if self._phase is Phase.STARTING else _QUIET_SECONDS
        return Awaited(what, quiet_seconds, can_checkpoint=self._has_weights)

    def _get_weights(self) -> Awaited | None:
        scheduler = self._scheduler
        point = self._restore_point
        if point is None:
            return self._awaiting("the output to list its checkpoints")
        if self._phase is Phase.STARTING:
            if scheduler.expects_survivors and scheduler.now - self._started_at < scheduler.config.grace:
                return self._awaiting("the workers of the last coordinator")
            if self._adopt_survivors(point):
                return None
        if self._layout is None and (awaited := self._plan()):
            return awaited
        assert self._layout
        precision = self._layout.partition.precision
        backup = None if point.is_chosen else scheduler.newest_backup(self._layout)
        self._hidden_saved_step = point.progress.step if self._visit else 0
        if self._visit:
            scheduler.found_checkpoint(0)  # These weights must never be saved as the newest.
            scheduler.restore(point.generation, self._layout, with_precision(pb.Progress(), precision))
        elif backup and backup.progress.step >= max(1, point.progress.step):
            progress = with_precision(backup.progress, precision)
            scheduler.restore(point.generation, self._layout, progress, origin=version_of(backup))
            self._owes_restored = True
        else:
            progress = with_precision(point.progress, precision)
            scheduler.restore(point.generation, self._layout, progress, point.folder, point.shards)
            self._owes_restored = self._owes_restored or bool(point.folder)
        self._phase = Phase.TRAINING
        self._restore_point = None
        return None

    def _adopt_survivors(self, point: RestorePoint) -> bool:
        """Go on from the workers' own weights, unless the checkpoint is newer."""
        survivors = self._scheduler.survivors
        if not survivors or point.is_chosen or survivors.state.progress.step < max(1, point.progress.step):
            return False
        layout, is_allowed = self._layouts.existing(self._scheduler.machines, survivors.partition)
        self._use(layout, {})
        self._scheduler.adopt(layout, survivors.state)
        self._phase = Phase.TRAINING if is_allowed and not self._outdated_workers() else Phase.REPARTITIONING
        self._restore_point = None
        self._owes_restored = True
        return True

    def _outdated_workers(self) -> list[str]:
        """Return the fleet's workers that an earlier coordinator started with other degrees."""
        degrees = self._config.degrees
        if degrees is None:
            return []
        return [
            machine.peer.id for machine in self._scheduler.inherited_machines if parallel_of(machine) not in degrees
        ]

    def _plan(self) -> Awaited | None:
        config = self._config
        for worker in self._outdated_workers():  # Their replacements may be waiting for their devices.
            self._scheduler.dismiss(worker)
        machines = self._scheduler.machines
        from_fleet = sum(not machine.is_volunteer for machine in machines)
        is_overdue = self._scheduler.now - self._started_at > config.start_seconds
        if from_fleet < config.least_workers and not is_overdue:
            fallback = f"after {config.start_seconds:.0f} s the run starts with any number"
            return self._awaiting(f"{config.least_workers} worker(s); {fallback}")
        if not machines:
            return self._awaiting("a first worker")
        ids = {machine.peer.id for machine in machines}
        if self._refusal is None or self._refusal[0] != ids:
            survey = self._scheduler.link_survey
            if not survey.has_started and self._layouts.has_choice(machines):
                survey.start()
            if survey.is_running:
                return self._awaiting("the workers to time their links")
            try:
                self._use(*self._layouts.plan(machines, survey.links()))
                return None
            except InputError as error:
                self._refusal = ids, error
        reason = self._refusal[1]
        if 0 < self._scheduler.config.workers <= from_fleet:  # No more will come.
            self.fail(reason)
        return self._awaiting(f"more workers, as {reason}")

    def _use(self, layout: Layout, details: Mapping[str, Any]) -> None:
        self._layout = layout
        self._batches.use(layout)
        self._decisions.append(out.Planned(layout.partition, details))

    def _supply(self, progress: pb.Progress) -> Awaited | None:
        """Hand the idle scheduler an evaluation or the next batch, or have it finish."""
        if self._visit:
            return self._supply_starting_model(self._visit)
        if self._owes_restored:
            self._owes_restored = False
            self._decisions.append(out.Restored(progress.step))
            return None  # The next event brings the batch, whose notices must follow this.
        is_evaluating = self._is_evaluation_due(progress.step)
        if self._judge.unstored:
            self._scheduler.save()
            return self._awaiting(f"the checkpoint of step {progress.step}, the best so far, to be written")
        if self.is_done and not is_evaluating:
            self._scheduler.finish()
            return None
        try:
            batch = self._batches.held_out(progress) if is_evaluating else self._batches.after(progress)
        except SwarmError as error:
            self.fail(error)
            return None
        if batch is None:
            return self._awaiting("the held-out data" if is_evaluating else f"the data of step {progress.step + 1}")
        if isinstance(batch, Awaited):
            return batch._replace(can_checkpoint=True)
        self._supplied_at = progress
        if isinstance(batch, out.Evaluated):
            self._decisions.append(batch)
            self._observe(batch)
        elif batch is out.NO_EVALUATION:
            self._evaluated_step = progress.step
        elif batch.needs_starting_model and progress.step:
            self._visit_starting_model(progress, is_evaluating)
        elif self._judge.plateau and not batch.is_forward_only:
            self._scheduler.supply(replace(batch, plateau=self._judge.plateau))
        else:
            self._scheduler.supply(batch)
        return None

    def _visit_starting_model(self, progress: pb.Progress, is_evaluating: bool) -> None:
        self._visit = _Visit(copy.copy(progress), is_evaluating)
        text = f"the workers load the starting model to score further rows, and then return to step {progress.step}"
        self._decisions.append(out.Notice(text))
        self._switch_weights()

    def _supply_starting_model(self, visit: _Visit) -> Awaited | None:
        """Ask the source again what made it need the starting model, until that needs it no longer."""
        try:
            work = (self._batches.held_out if visit.is_evaluating else self._batches.after)(visit.progress)
        except SwarmError as error:
            self.fail(error)
            return None
        if work is None or isinstance(work, Awaited):
            return work or self._awaiting("the rows for the starting model to score")
        if isinstance(work, StepSpec) and work.needs_starting_model:
            self._scheduler.supply(work)
        else:
            self._visit = None
            self._switch_weights()
        return None

    def _switch_weights(self) -> None:
        self._phase = Phase.SWITCHING
        self._scheduler.finish()

    def _is_evaluation_due(self, step: int) -> bool:
        is_last = step >= self._config.steps
        if self._evaluated_step is None:
            # A resumed run repeats only its last evaluation, which may have been interrupted, or one to be judged.
            self._evaluated_step = 0 if is_last or self._config.held_out.are_any else step
        every = self._config.eval_every
        if not every or step in (0, self._evaluated_step):
            return False
        return is_last or step % every == 0
