"""The coordinator's side of the training protocol. Events and the time go in; decisions come out through `take`.

This class hands each event to the part that owns it. `step/driver.py` has the step itself, in order.
"""

from collections.abc import Sequence
from typing import Any, Self

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import SYNC, Decision, SchedulerConfig, StepSpec
from swarm.scheduling.training.backups import BackupScheduler
from swarm.scheduling.training.checkpointing import CheckpointScheduler
from swarm.scheduling.training.cluster_state import ClusterState, Member, version_of
from swarm.scheduling.training.copies import Copies
from swarm.scheduling.training.failure_detector import FailureDetector
from swarm.scheduling.training.link_survey import LinkSurvey
from swarm.scheduling.training.membership import Membership
from swarm.scheduling.training.placement import StagePlacer
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.recovery import Recovery, Survivors, find_survivors
from swarm.scheduling.training.repartition import Move, Repartitioner
from swarm.scheduling.training.state_transfer import StateTransfers
from swarm.scheduling.training.step.driver import StepDriver
from swarm.scheduling.training.verification.blame import FaultAttribution
from swarm.scheduling.training.waiting import Awaited
from swarm.wire import swarm_pb2 as pb

_MAX_RESTARTS = 10  # One step may start again this often with nobody to blame.


class TrainingScheduler:
    """Decides which worker holds which stage, runs which microbatch, and saves which shard."""

    def __init__(self, generation: int, config: SchedulerConfig, seed: int) -> None:
        self.config = config
        cluster = self._cluster = ClusterState(generation, config, seed)
        self._failures = FailureDetector(cluster)
        self._copies = Copies(cluster)
        self._backups = BackupScheduler(cluster, self._copies)
        self._repartitioner = Repartitioner(cluster, self._copies, self._backups)
        self._recovery = Recovery(cluster, self._copies)
        self._transfers = StateTransfers(cluster)
        self._checkpoints = CheckpointScheduler(cluster)
        self._blame = FaultAttribution()
        self._driver = StepDriver(
            cluster, self._failures, self._transfers, self._checkpoints, self._backups, self._repartitioner, self._blame
        )
        self._membership = Membership(
            cluster, self._failures, self._recovery, self._transfers, self._checkpoints, self._driver, self._copies
        )
        self._placer = StagePlacer(cluster, self._transfers, self._membership.hold)
        self.link_survey = LinkSurvey(cluster)
        self._is_loaded = False
        self._is_finishing = False
        self._finishing_since = 0.0
        self._restarts = 0
        self.awaited: Awaited | None = None

    # What the caller asks.

    def take(self) -> list[Decision]:
        return self._cluster.take_decisions()

    @property
    def now(self) -> float:
        return self._cluster.now

    @property
    def step(self) -> int:
        """The step of the newest commit."""
        return self._cluster.state.progress.step

    @property
    def version(self) -> int:
        """The commit that made the newest weights."""
        return version_of(self._cluster.state)

    @property
    def saved_step(self) -> int:
        return self._checkpoints.saved_step

    @property
    def machines(self) -> list[pb.Machine]:
        return [member.machine for member in self._cluster.members.values()]

    @property
    def inherited_machines(self) -> list[pb.Machine]:
        """The fleet's workers that an earlier coordinator started."""
        return [machine for machine in self.machines if machine.peer.id in self._membership.inherited]

    @property
    def expects_survivors(self) -> bool:
        return bool(self._membership.expected)

    @property
    def survivors(self) -> Survivors | None:
        return find_survivors(member.hello for member in self._cluster.members.values())

    @property
    def layout(self) -> Layout:
        return self._cluster.layout

    def newest_backup(self, layout: Layout) -> pb.Update | None:
        """Return the newest state that the workers have all of between them, in their backups or on their devices."""
        return self._copies.newest(layout.part_sizes)

    @property
    def risks(self) -> list[out.StageRisk]:
        return self._backups.risks(self.saved_step)

    @property
    def tokens_per_second(self) -> dict[tuple[int, int], float]:
        """What each stage's replicas could do together, by the stage's blocks."""
        cluster = self._cluster
        rates = {}
        for stage, replicas in enumerate(cluster.replicas):
            microbatches = sum(1 / cluster.seconds(member) for member in replicas.values())
            rates[cluster.layout.spans[stage]] = microbatches * self._driver.microbatch_tokens
        return rates

    @property
    def wants_work(self) -> pb.Progress | None:
        """Where the run stands, if it is time to `supply` or `finish`."""
        is_idle = self._is_loaded and not (self._driver.is_running or self._is_finishing or self._is_pausing)
        return self._cluster.state.progress if is_idle else None

    @property
    def _is_pausing(self) -> bool:
        return bool(self._repartitioner.move and self._repartitioner.move.is_pausing)

    # What the run's lifecycle tells it.

    def at(self, now: float) -> Self:
        """Set the time. Call it before each event."""
        self._cluster.now = now
        return self

    def expect_survivors(self, workers: Sequence[str]) -> None:
        self._membership.expected.update(workers)
        self._membership.inherited.update(workers)

    def found_checkpoint(self, step: int) -> None:
        self._checkpoints.found(step)

    def checkpoint_deleted(self) -> None:
        self._checkpoints.note_deleted()
        self._review()

    def restore(
        self,
        generation: int,
        layout: Layout,
        progress: pb.Progress,
        checkpoint: str = "",
        shards: Sequence[pb.Shard] = (),
        origin: int = 0,
    ) -> None:
        """Have every worker load the backup of the version `origin`, or else a checkpoint, or else the model."""
        cluster = self._cluster
        self._drop_weights()
        if generation != cluster.generation:
            cluster.start_generation(generation)
        self._copies.void()
        self._copies.keep([origin])
        self._begin(layout, pb.Update(commit=cluster.serial(), progress=progress, origin=origin))
        load = pb.Load(partition=layout.partition, state=cluster.state, checkpoint=checkpoint, shards=shards)
        self._recovery.begin(load)
        self._review()

    def adopt(self, layout: Layout, state: pb.Update) -> None:
        """Go on from the weights of workers that outlived an earlier coordinator."""
        self._begin(layout, state)
        for member in self._cluster.members.values():
            self._membership.admit(member)
        self._review()

    def supply(self, work: StepSpec) -> None:
        """Start a step. A forward-only pass waits for the replicas to be synchronised, and must be supplied again."""
        needs_one_model = work.is_forward_only and not work.without_adapter
        must_synchronise = needs_one_model and self._cluster.state.progress.has_diverged
        self._driver.begin(SYNC if must_synchronise else work)
        self._driver.advance()

    def save(self) -> None:
        """Checkpoint the last commit. Call it until `saved_step` has come that far."""
        if self._checkpoints.request():
            self._review()

    def finish(self) -> None:
        """Abandon the step in progress and checkpoint the last commit."""
        if not self._driver.is_syncing:
            self._driver.abandon()
        if not self._is_finishing:
            self._is_finishing = True
            self._finishing_since = self.now
            self._transfers.abort()
            self._repartitioner.cancel()
            self._checkpoints.make_final()
            self._review()

    def published(self, save: int, error: str = "") -> None:
        """Answer `Publish`."""
        self._checkpoints.published(save, error)
        self._review()

    # What the workers, the fleet and the clock tell it.

    def disconnected(self, worker: str) -> None:
        if member := self._cluster.members.get(worker):
            self._backups.note_loss()
            self._membership.lose(member, "its connection closed")
            self._review()

    def died(self, worker: str, cause: str, is_failure: bool = True) -> None:
        """The worker is known never to come back."""
        self._membership.died(worker, cause, is_failure)
        self._review()

    def drain(self, worker: str) -> None:
        member = self._cluster.members.get(worker)
        if member and not member.history.is_draining:
            self._membership.drain(member)
            self._review()

    def dismiss(self, worker: str) -> None:
        """Have a worker leave while the swarm has no weights."""
        self.drain(worker)
        self._membership.release_drained()

    def tick(self) -> None:
        for member, seconds in self._failures.silent():
            self._backups.note_loss()
            self._membership.lose(member, f"silent for {seconds:.1f} s")
        self._copies.tick()
        is_expecting = self._driver.is_expecting or any(self._transfers)
        if not (is_expecting and self._cluster.is_covered):
            self._failures.note_activity()
        elif self._failures.has_stalled():
            self._cluster.notice("nothing has moved for a while: sending the work in flight again")
            self._transfers.abort()
            self._driver.resend()
        self._review()

    def report(self, worker: str, report: Any) -> None:
        if isinstance(report, pb.Hello):
            if self._membership.hello(report):
                self._review()
            return
        members = self._cluster.members
        if (member := members.get(worker)) is None:
            return
        self._failures.heard(member)
        match report:
            case pb.Accumulated() | pb.Released() | pb.Reduced() | pb.Applied():
                has_committed = self._driver.report(member, report)
                if has_committed:
                    self._restarts = 0
                    self._review()
                    self._consider_moving_blocks()
            case pb.Heartbeat() if self._failures.is_hung(member, report):
                self._failures.member_failed(member, f"worker {worker} hung")
                self._membership.lose(member, f"stuck in one job for {report.busy_seconds:.0f} s")
                self._review()
            case pb.Heartbeat():
                self._checkpoints.heard(member, report)
            case pb.StateSketches():
                self._compare_state(member, report)
            case pb.Complaint() if report.worker in members and (member.stages or self._transfers.involves(member)):
                self._blame.record_mismatch(members[report.worker], member, report.what)
            case pb.Loaded():
                self._loaded(member, report)
            case pb.CopiesTaken():
                self._copies.report(member, report)
            case pb.Copied():
                self._copies.report(member, report)
                self._review()
            case pb.Saved():
                self._checkpoints.saved(member, report)
            case pb.Unreachable() if report.worker in members:
                self._repair_link(member, members[report.worker])
            case pb.LinkReady() | pb.LinkMeasured():
                self.link_survey.report(member, report)
            case pb.Draining():
                self.drain(worker)
        if self._blame.has_findings:
            self._restart_step()

    def _compare_state(self, member: Member, report: pb.StateSketches) -> None:
        is_undecidable = self._transfers.note_sketches(member, report, self._blame)
        if is_undecidable:
            _, reason = self._blame.take()
            self._roll_back(reason, may_use_backups=False)  # They may have come from the replica that is wrong.
        elif not self._blame.has_findings:
            self._review()

    def _loaded(self, member: Member, report: pb.Loaded) -> None:
        if report.transfer:
            self._transfers.loaded(member, report)
        elif member.loading and report.commit == self._recovery.commit:
            is_current = report.commit == self._cluster.state.commit
            self._membership.hold(member, member.loading if is_current else ())
        self._review()

    def _repair_link(self, sender: Member, receiver: Member) -> None:
        ends = {sender, receiver}
        self._failures.note_broken_link(sender, receiver)
        self._copies.void(sender, receiver)
        if sender.stages and receiver.stages:
            self._driver.resend(ends.issubset)
        self._transfers.abort(lambda transfer: transfer.joiner in ends and not ends.isdisjoint(transfer.donors))
        self._review()

    def _restart_step(self) -> None:
        """Wrong results have reached the neighbours' accumulators, so the step starts again with all of them empty."""
        cluster = self._cluster
        work = self._driver.work
        culprits, reason = self._blame.take()
        self._driver.abandon()
        self._transfers.abort()
        for member, evidence in culprits.items():
            self._membership.ban(member, evidence)
            self._copies.discard()  # Some may have come from it.
        self._restarts = 0 if culprits else self._restarts + 1
        if self._restarts == _MAX_RESTARTS:
            text = f"results keep differing, and nobody is clearly wrong: {reason}"
            cluster.decisions.append(out.Failed(text, can_checkpoint=True))
        if work:
            cluster.notice(f"step {self.step + 1} starts again: {reason}")
            self._membership.empty_accumulators()
            self._driver.begin(work)
        self._review()

    # Weights.

    def _begin(self, layout: Layout, state: pb.Update) -> None:
        self._cluster.begin(layout, state)
        self._checkpoints.reset(is_from_backup=bool(state.origin))
        self._is_finishing = False
        self._recovery.screen(self._cluster.members.values())

    def _drop_weights(self, announce: bool = True) -> None:
        self._driver.reset()
        self._is_loaded = False
        self.awaited = None
        self._transfers.abort()
        self._repartitioner.cancel()
        self._membership.drop_all_stages(announce)
        self._recovery.abandon()

    def _roll_back(self, reason: str, may_use_backups: bool = True) -> None:
        self._drop_weights()
        if not may_use_backups:
            self._copies.discard()
        backup = self.newest_backup(self.layout)
        has_backup = bool(backup and backup.progress.step >= self.saved_step)
        step = max(backup.progress.step if backup else 0, self.saved_step)
        self._cluster.decisions.append(out.RollBack(reason, has_backup, step))
        self._failures.rolled_back()

    def _consider_moving_blocks(self) -> None:
        """Workers find their stages first, as a cut is judged for where they are."""
        driver = self._driver
        is_settled = self._is_loaded and self._placer.is_settled and not any(self._transfers)
        if self.config.rebalance and driver.last_step_seconds and is_settled:
            self._repartitioner.consider(driver.microbatches, driver.last_step_seconds, self.link_survey.links())

    def _move_blocks(self, move: Move) -> None:
        """Have each worker take up its new stage, from the weights that it has and the copies that it was sent."""
        cluster = self._cluster
        layout = move.cut.layout
        origin = version_of(cluster.state)
        progress = self._copies.state_of(origin).progress
        self._driver.report_step()
        self._drop_weights(announce=False)
        cluster.begin(layout, pb.Update(commit=cluster.serial(), progress=progress, origin=origin))
        cluster.notice(f"blocks move: a step should take {move.cut.seconds / move.seconds_before:.0%} of its time")
        details = {"replicas": move.cut.replicas, "seconds": move.cut.seconds, "moved": True}
        cluster.decisions.append(out.Planned(layout.partition, details))
        self._recovery.begin(pb.Load(partition=layout.partition, state=cluster.state), move.placed)

    # The review, which does everything that need not happen for each microbatch.

    def _review(self) -> None:
        cluster = self._cluster
        if not cluster.replicas:
            return
        if move := self._repartitioner.ready_move():
            self._move_blocks(move)
        self._recovery.send_loads()
        self._admit_joiners()
        if cluster.is_covered:
            self._backups.review(is_moving=bool(self._repartitioner.move))
        self._checkpoints.review(self._is_saving_urgent)
        if self._is_finishing and self._checkpoints.is_current:
            self._driver.report_step()
            self._drop_weights(announce=False)
            cluster.decisions.append(out.Finished())
            return
        if self._is_finishing and self._recovery.lacks_workers and self.now - self._finishing_since > self.config.grace:
            cluster.decisions.append(out.Finished())  # The backup cannot be loaded, and so cannot be saved.
            return
        if self._driver.disputed:
            self._repartitioner.cancel()
        if cluster.is_covered and not (self._is_finishing or self._repartitioner.move):
            # A worker that gave up a stage between two synchronisations would take its progress with it.
            is_between_steps = not (self._driver.is_running or cluster.state.progress.has_diverged)
            self._placer.review(is_between_steps, self._driver.disputed)
        self._membership.release_drained()
        if obstacle := self._recovery.backup_obstacle():
            self._roll_back(obstacle, may_use_backups=False)
            return
        if (loss := self._recovery.loss(self._driver.last_step_seconds)) and not self._checkpoints.is_writing:
            self._roll_back(loss)
            return
        self._synchronise_if_due()
        self._note_awaited()
        self._driver.advance()

    def _admit_joiners(self) -> None:
        """Put to work those whose state transfer has caught up with the newest commit."""
        cluster = self._cluster
        for transfer in self._transfers:
            if self._transfers.is_caught_up(transfer) and not self._driver.is_reducing:
                if cluster.config.local_steps:
                    cluster.inherit(transfer.joiner, transfer.first_donors)
                self._membership.hold(transfer.joiner, (*transfer.joiner.stages, transfer.stage))
                self._transfers.end(transfer)
                self._placer.move_seconds = cluster.now - transfer.started_at

    @property
    def _is_saving_urgent(self) -> bool:
        return self._is_finishing or self._cluster.is_at_risk

    def _synchronise_if_due(self) -> None:
        """With local steps, replicas synchronise after a full round, before a checkpoint, and when pipelines change."""
        driver = self._driver
        progress = self._cluster.state.progress
        if progress.has_diverged and not driver.is_syncing:
            is_due = progress.step % self.config.local_steps == 0
            if is_due or not driver.has_pipelines or self._checkpoints.would_start(self._is_saving_urgent):
                driver.begin(SYNC)
        elif driver.has_lost_its_pipelines:
            driver.abandon()
            self._membership.empty_accumulators()

    def _note_awaited(self) -> None:
        missing = self._recovery.waiting_for()
        self._is_loaded = missing is None
        if missing:
            self.awaited = Awaited(missing)
        elif disputed := self._driver.disputed:
            self.awaited = Awaited(f"a third replica of stage {disputed[0]}, as its two disagree")
        elif self._is_finishing:
            self.awaited = Awaited("the last checkpoint to be written", has_deadline=False)
        elif self._is_pausing:
            self.awaited = Awaited("blocks to reach their new workers", has_deadline=False)
        elif obstacle := self._driver.holding_up():
            self.awaited = Awaited(obstacle, has_deadline=False)
        else:
            self.awaited = None
