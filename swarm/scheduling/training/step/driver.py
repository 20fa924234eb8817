"""A training step, in order. The methods under the numbered headings below are its phases.

Paths are under `swarm/`.

1. Begin. coordinator/training/microbatching.py splits a batch. scheduling/training/lifecycle.py supplies it through
   scheduling/training/scheduler.py, which also hands this class every report.
2. Dispatch. scheduling/training/step/dispatch.py sends each microbatch down a route, with one replica a stage that
   scheduling/training/step/routing.py draws. Commands leave through coordinator/control_plane.py, and arrive through
   worker/worker.py and worker/training/role.py at scheduling/training/worker/state_machine.py.
3. Accumulate. scheduling/training/worker/passes.py orders a worker's passes, and worker/training/engine.py runs them
   on a model/training/stage.py. Tensors cross through worker/net/. Each worker reports `Accumulated`.
4. All-reduce. scheduling/training/step/commit.py plans an attempt. scheduling/training/worker/all_reduce.py has the
   replicas' gradients summed in worker/training/state/parameter_store.py. Each worker reports `Reduced`.
5. Commit. scheduling/training/step/commit.py decides the one `Update`. Each worker applies it in
   worker/training/state/flat_state.py, by worker/training/state/optimizers.py. The first `Applied` makes it an event.
   scheduling/training/backups.py has it copied to the backups, behind the next step.

With local steps, step/diloco.py fixes the routes, and step/streaming.py has sparse updates exchanged beside the steps.
"""

import math
from collections.abc import Callable

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import SYNC, StepSpec
from swarm.scheduling.training.backups import BackupScheduler
from swarm.scheduling.training.checkpointing import CheckpointScheduler
from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.failure_detector import FailureDetector
from swarm.scheduling.training.repartition import Repartitioner
from swarm.scheduling.training.state_transfer import StateTransfers
from swarm.scheduling.training.step.commit import ReduceAttempt
from swarm.scheduling.training.step.diloco import LocalPipelines
from swarm.scheduling.training.step.dispatch import MicrobatchTracker
from swarm.scheduling.training.step.streaming import ExchangeScheduler
from swarm.scheduling.training.verification.blame import FaultAttribution
from swarm.scheduling.training.verification.reduce_checks import check_reduce
from swarm.scheduling.training.verification.spot_checks import SpotChecker
from swarm.wire import swarm_pb2 as pb

MAX_SKIPS = 5  # This many gradients in a row that are not finite end the run.
_EARLY_REDUCES = 3  # A step may start this many before its last microbatch. Each is void once any work moves.


class StepDriver:
    """Owns the step in progress: its microbatches, its spot checks and its attempt at the all-reduce."""

    def __init__(
        self,
        cluster: ClusterState,
        failures: FailureDetector,
        transfers: StateTransfers,
        checkpoints: CheckpointScheduler,
        backups: BackupScheduler,
        repartitioner: Repartitioner,
        blame: FaultAttribution,
    ) -> None:
        self._backups = backups
        self._repartitioner = repartitioner
        self._cluster = cluster
        self._failures = failures
        self._transfers = transfers
        self._checkpoints = checkpoints
        self._blame = blame
        self._step: MicrobatchTracker | None = None
        self._spot_checker: SpotChecker | None = None
        self._attempt: ReduceAttempt | None = None
        self._early_reduces = 0
        self._pipelines: LocalPipelines | None = None  # With local steps, they last until the replicas change.
        self._exchanges = ExchangeScheduler(cluster, blame)
        self._unreported: out.Stepped | None = None
        self.last_step_seconds = 0.0
        self._skips = 0
        self.microbatches = 0  # The newest training batch has this many.
        self.microbatch_tokens = 0.0  # This is the mean in the newest batch.

    # 1. Begin.

    def begin(self, work: StepSpec) -> None:
        cluster = self._cluster
        self.abandon()
        if work.is_forward_only or work is SYNC:
            self._step = MicrobatchTracker(cluster, work)
            # Training will depend on a scoring pass. After sparse local steps, only frozen weights score alike.
            may_differ = cluster.config.fragments and cluster.state.progress.step and not work.without_adapter
            if work.is_scoring and not may_differ:
                self._spot_checker = SpotChecker(cluster, self._step, self._blame)
            self._early_reduces = 0
        else:
            if cluster.config.local_steps and not self._pipelines:
                self._pipelines = LocalPipelines(cluster)
            self._step = MicrobatchTracker(cluster, work, self._pipelines)
            if not self._pipelines:  # No other replica has a pipeline's weights.
                self._spot_checker = SpotChecker(cluster, self._step, self._blame)
            self._early_reduces = _EARLY_REDUCES
            self.microbatches = work.microbatches
        if work.microbatches:
            self.microbatch_tokens = work.input_tokens / work.microbatches
        self._failures.note_activity()
        self._step.dispatch()

    def report(self, member: Member, report: pb.Accumulated | pb.Released | pb.Reduced | pb.Applied) -> bool:
        """Take a worker's report of the step, and return whether it led to the commit."""
        match report:
            case pb.Accumulated():
                self._on_accumulated(member, report)
            case pb.Released():
                self._on_released(member, report)
            case pb.Reduced() if self._on_reduced(member, report):
                self._commit()
                return True
            case pb.Applied() if report.commit == self._cluster.state.commit:
                self.report_step()
        if not self._blame.has_findings:
            self.advance()
        return False

    # 2. Dispatch.

    def advance(self) -> None:
        """Send what the pipeline has room for, and start the all-reduce when it is due."""
        if self._step is None:
            return
        if not self.has_lost_its_pipelines:
            self._step.dispatch()
        if self._is_sparse_step:
            self._exchanges.begin_if_needed()
        if self._spot_checker:
            self._spot_checker.advance()
        if self._attempt and not self._is_accumulated and self._may_be_held_up():
            self._attempt = None
        if self._is_reduce_due() and self._cluster.is_covered and not self.has_lost_its_pipelines:
            self._reduce(self._step)

    @property
    def _is_sparse_step(self) -> bool:
        return bool(self._cluster.config.fragments and self._step and self._step.pipelines)

    # 3. Accumulate.

    def _on_accumulated(self, member: Member, report: pb.Accumulated) -> None:
        if self._step and self._step.has_wrong_scores(member, report):
            self._blame.blame(member, "it sent the wrong number of log-probabilities")
            return
        if self._step:
            self._failures.note_activity()
            self._step.accumulated(member, report)
        if self._spot_checker:
            self._spot_checker.accumulated(member, report)

    def _on_released(self, member: Member, report: pb.Released) -> None:
        if self._step and self._step.released(member, report):
            self._attempt = None

    @property
    def _is_accumulated(self) -> bool:
        """Whether every microbatch is accumulated, and every spot check is over."""
        if self._step is None or not self._step.is_complete:
            return False
        return self._spot_checker is None or self._spot_checker.is_complete

    # 4. All-reduce.

    def _is_reduce_due(self) -> bool:
        if self._attempt:
            return False
        if self._is_accumulated:
            return not self.holding_up()
        return self._may_reduce_early() and not self._may_be_held_up()

    def _may_reduce_early(self) -> bool:
        if not (self._step and self._early_reduces and self._step.is_ending):
            return False
        is_checking = self._cluster.config.check_rate and self._spot_checker
        if is_checking and any(member.is_volunteer for member in self._cluster.members.values()):
            self._early_reduces = 0  # Spot checks borrow the reduce buffer, and may yet fail.
        return bool(self._early_reduces)

    def _may_be_held_up(self) -> bool:
        is_saving = self._checkpoints.holding_up() or self._backups.holding_up()
        return bool(self._cluster.endangered() or self._transfers.is_log_full or is_saving)

    def holding_up(self) -> str | None:
        """What a step whose gradients are all accumulated must wait for before its all-reduce."""
        if not (self._step and self._is_accumulated) or self._attempt:
            return None
        if self._step.work.is_forward_only or self.is_syncing:
            return None
        if endangered := self._cluster.endangered():
            return f"stage {endangered[0]} to be handed over or checkpointed"
        limit = max(self._cluster.config.pause, self.last_step_seconds)
        if obstacle := self._transfers.holding_up(limit) or self._checkpoints.holding_up():
            return obstacle
        if obstacle := self._backups.holding_up():
            self._backups.note_held_up()
        return obstacle

    def _reduce(self, step: MicrobatchTracker) -> None:
        """A forward-only pass has nothing to reduce, and ends here."""
        cluster = self._cluster
        done = cluster.state.progress.step
        work = step.work
        if work.is_scoring and self._blame.has_findings:
            return  # The scheduler starts it again.
        if work.needs_starting_model:
            self._failures.scored_ahead()
        if work.is_forward_only:
            cluster.decisions.append(
                out.Scored(work, step.log_probs, step.scalars)
                if work.is_scoring
                else out.Evaluated(done, step.mean_loss, step.source_losses, step.scalars, work.is_cross_entropy)
            )
            self.abandon()
            return
        exchange = self._exchanges.exchange if self._is_sparse_step and self._exchanges.is_merge_due else 0
        self._attempt = ReduceAttempt(cluster, step, self._checkpoints.is_due(done + 1), exchange)
        self._attempt.counts_as_overflow = bool(self._spot_checker and self._spot_checker.saw_overflow)
        self._early_reduces = max(0, self._early_reduces - 1)
        self._failures.note_activity()

    def _on_reduced(self, member: Member, report: pb.Reduced) -> bool:
        """Return whether every worker has the sum, and nothing speaks against it."""
        attempt = self._attempt
        if not (self._step and attempt and attempt.reduced(member, report)):
            return False
        if not self._is_accumulated:  # Some worker claims to have accumulated what it never reported.
            self._attempt = None
            return False
        if attempt.is_traced:
            check_reduce(attempt.replicas, attempt.reports, self._step.gradients(), self._blame)
        if self._is_sparse_step:
            self._exchanges.check(attempt)
        return not self._blame.has_findings

    # 5. Commit.

    def _commit(self) -> None:
        cluster = self._cluster
        step = self._step
        attempt = self._attempt
        assert step and attempt
        is_sparse_step = self._is_sparse_step
        self.report_step()
        self.abandon()
        done_before = cluster.state.progress.step
        grad_norm = attempt.grad_norm
        update = attempt.decide()
        if is_sparse_step:
            self._exchanges.add_merge(update)
        attempt.note_commit()
        # The workers hear of the refresh first, as applying the update uses up the gradient.
        refresh = self._backups.refresh(update, cluster.now - step.started_at, self._repartitioner.needs)
        cluster.commit(update)
        self._repartitioner.committed(refresh)
        for member in cluster.members.values():
            if member.stages:
                cluster.send(member, update)
            if step.involves(member):
                member.history.note_commit()
            elif member.stages and step.work is not SYNC:
                member.history.note_unused()
        self._failures.committed()
        if step.work is not SYNC:
            self.last_step_seconds = cluster.now - step.started_at
            if update.progress.step == done_before:
                scale = update.progress.loss_scale
                cluster.notice(f"fp16 overflow: step {done_before + 1} is redone at loss scale {scale:g}")
            else:
                self._note_step(step, update, grad_norm)
        self._transfers.committed()

    def _note_step(self, step: MicrobatchTracker, update: pb.Update, grad_norm: float) -> None:
        cluster = self._cluster
        self._unreported = out.Stepped(
            step=update.progress.step,
            loss=step.mean_loss,
            grad_norm=grad_norm,
            tokens=step.work.targets,
            seconds=self.last_step_seconds,
            lr=step.work.lr,
            skipped=update.skip,
            input_tokens=step.work.input_tokens,
            sources=step.source_losses,
            scalars=step.scalars,
        )
        is_finite = math.isfinite(grad_norm)
        self._skips = 0 if is_finite else self._skips + 1
        if update.skip:
            cause = "its batch has no target tokens" if is_finite else "its gradient is not finite"
            cluster.notice(f"step {update.progress.step} is skipped: {cause}")
        if self._skips == MAX_SKIPS:
            reason = f"{MAX_SKIPS} gradients in a row were not finite: lower optimizer.lr, or use a wider precision"
            cluster.decisions.append(out.Failed(reason, can_checkpoint=True))
        self._checkpoints.stepped()

    def report_step(self) -> None:
        """Make the newest commit an event, once it is known to outlive the coordinator."""
        if self._unreported:
            self._cluster.decisions.append(self._unreported)
            self._unreported = None

    # Repairs, which may come in any phase.

    def add_replica(self, member: Member) -> None:
        self._attempt = None  # It would leave the new replica out.
        self._exchanges.void()
        self.reroute(member)

    def reroute(self, member: Member) -> None:
        """Take account of a worker that has gained a stage or started to drain."""
        if member.stages:
            self._pipelines = None
        if self._step:
            self._step.enlist(member)

    def evict(self, member: Member) -> None:
        self._attempt = None
        self._pipelines = None
        self._exchanges.void()
        if self._step:
            self._step.evict(member)
        if self._spot_checker:
            self._spot_checker.evict(member)

    def resend(self, affected: Callable[[list[Member | None]], bool] = lambda _: True) -> None:
        self._attempt = None
        self._exchanges.void()
        if self._step:
            self._step.resend(affected)
        if self._spot_checker:
            self._spot_checker.resend()

    def abandon(self) -> None:
        self._step = None
        self._spot_checker = None
        self._attempt = None

    def reset(self) -> None:
        """Forget everything that depends on the workers' weights."""
        self.abandon()
        self._unreported = None
        self._pipelines = None
        self._exchanges.void()

    # What the rest of the scheduler asks.

    @property
    def is_running(self) -> bool:
        return self._step is not None

    @property
    def work(self) -> StepSpec | None:
        return self._step.work if self._step else None

    @property
    def is_reducing(self) -> bool:
        """An all-reduce that began before the last microbatch does not count, as little is lost with it."""
        return self._attempt is not None and self._is_accumulated

    @property
    def is_syncing(self) -> bool:
        return self.work is SYNC

    @property
    def has_pipelines(self) -> bool:
        return self._pipelines is not None

    @property
    def has_lost_its_pipelines(self) -> bool:
        return bool(self._step and self._step.pipelines and self._step.pipelines is not self._pipelines)

    @property
    def disputed(self) -> list[int]:
        """The stages that need one more replica to settle a spot check."""
        return self._spot_checker.lacking if self._spot_checker else []

    @property
    def is_expecting(self) -> bool:
        """Whether some message or report should be on its way."""
        if self._attempt:
            return True
        if self._step is None or self._is_accumulated:
            return False
        return not (self._step.is_complete and self.disputed)

    def involves(self, member: Member) -> bool:
        """Whether the step would lose work with this worker."""
        if self.is_reducing or self._cluster.state.progress.has_diverged:
            return True
        if self._spot_checker and self._spot_checker.involves(member):
            return True
        return self._step is not None and self._step.involves(member)
