"""From accumulated gradients, through the all-reduce, to the one commit decision."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from swarm.scheduling.decisions import SYNC
from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.step.dispatch import MicrobatchTracker
from swarm.scheduling.training.step.optimizer_shards import all_shards, assign_shards
from swarm.scheduling.training.step.reduce_plan import plan_by_links, plan_by_shards
from swarm.wire import swarm_pb2 as pb

FIRST_LOSS_SCALE = 65536.0
LOSS_SCALE_GROWTH_STEPS = 2000
_CLIP_EPSILON = 1e-6  # This is the one of torch's `clip_grad_norm_`.


def with_precision(progress: pb.Progress, precision: str) -> pb.Progress:
    """Return the progress to start or resume from, with a loss scale that suits the precision."""
    suited = pb.Progress()
    suited.CopyFrom(progress)
    if precision != "fp16":
        suited.loss_scale = 1.0
    elif progress.loss_scale <= 1:
        suited.loss_scale = FIRST_LOSS_SCALE
    return suited


class _Gradient(NamedTuple):
    """A gradient that some workers have summed among themselves: the whole swarm's, or one DiLoCo pipeline's."""

    workers: Sequence[Member]
    targets: int  # It is the mean over this many target tokens, or whatever else the objective's divisor counts.
    norm: float  # This is without the loss scale.


class ReduceAttempt:
    """One attempt to all-reduce the gradients. The accumulators stay whole, so a failed attempt is simply repeated.

    It may begin before the step is complete: a worker then contributes to a group once it has accumulated all that it
    owes. With ZeRO-1 a second phase follows, in which each shard's primary computes the new weights and sends them to
    the replicas that lack its optimizer state.
    """

    def __init__(
        self, cluster: ClusterState, step: MicrobatchTracker, checkpoint_follows: bool, exchange: int = 0
    ) -> None:
        """With sparse local steps, the workers also wait for all the updates of `exchange`."""
        self._exchange = exchange
        self.left_out: Sequence[Sequence[Member]] = ()  # These pipelines skip the step by themselves.
        self._cluster = cluster
        self._step = step
        self.attempt = cluster.serial()
        self._members = [member for member in cluster.members.values() if member.stages]
        self._pending = set(self._members)
        self._is_preparing = False
        self._next_shard_masks: dict[Member, dict[int, int]] = defaultdict(dict)  # They apply once it commits.
        self._owed = None if step.is_complete else step.owed()
        self.counts_as_overflow = False
        self.reports: dict[Member, pb.Reduced] = {}
        has_volunteers = any(member.is_volunteer for member in self._members)
        self.is_traced = bool(cluster.config.check_rate) and has_volunteers and not cluster.config.local_steps
        self.replicas = {group: cluster.group_replicas(group) for group in cluster.groups(cluster.layout.stages)}

        # Replicas on unlike devices drift apart, so they are made equal before a checkpoint.
        has_unlike_devices = len({member.machine.device for member in self._members}) > 1
        # So may a replica that was just loaded from a copy, whose updates were replayed on its keeper's CPU.
        has_gpus = any(member.machine.host_memory for member in self._members)
        may_differ = (has_unlike_devices or has_gpus) and bool(cluster.state.origin)
        is_due = checkpoint_follows or cluster.config.magnifies_rounding
        resync = (may_differ or (is_due and has_unlike_devices)) and not cluster.config.local_steps
        if step.pipelines:
            for workers in step.pipelines.worker_lists:
                self._send_reduce(workers, resync)
        else:
            self._send_reduce(self._members, resync)

    # The all-reduce.

    def _send_reduce(self, workers: Sequence[Member], resync: bool) -> None:
        """Have these workers all-reduce among themselves."""
        cluster = self._cluster
        included = set(workers)
        plans = {}
        for group, replicas in self.replicas.items():
            members = [member for member in replicas if member in included]
            if members:
                plans[group] = self._plan(group, members)
        commands: dict[tuple[int, ...], pb.Reduce] = {}  # Workers with the same stages share one message.
        for member in workers:
            if member.stages not in commands:
                own_plans = [plans[group] for group in cluster.groups(member.stages)]
                commands[member.stages] = pb.Reduce(
                    attempt=self.attempt,
                    plans=own_plans,
                    resync=resync,
                    is_traced=self.is_traced,
                    exchange=self._exchange,
                )
            cluster.send(member, commands[member.stages])

    def _plan(self, group: int, members: Sequence[Member]) -> pb.ReducePlan:
        cluster = self._cluster
        if cluster.layout.partition.shards:
            assignment = assign_shards(cluster, group, {member: member.stages for member in members})
            assert assignment
            plan = plan_by_shards(cluster, group, members, assignment)
            for member, mask in assignment.masks().items():
                self._next_shard_masks[member][group] = mask
        else:
            plan = plan_by_links(cluster, group, members)
        if self._owed is not None:
            plan.owed[:] = [self._owed[member, group] for member in members]
        if self._step.work is SYNC:
            plan.shares[:] = self._averaging_shares(group, members)
        return plan

    def _averaging_shares(self, group: int, members: Sequence[Member]) -> list[float]:
        """In a DiLoCo synchronisation, a replica counts by the target tokens that it has trained on."""
        targets = [self._cluster.targets(member, group) for member in members]
        total = sum(targets)
        if not total:
            return [1 / len(members)] * len(members)
        return [count / total for count in targets]

    def reduced(self, member: Member, report: pb.Reduced) -> bool:
        """Take a worker's report. Returns whether every member now has all that it needs to apply the update."""
        is_this_phase = report.attempt == self.attempt and report.is_prepare == self._is_preparing
        if is_this_phase and member in self._pending:
            self._pending.remove(member)
            self.reports.setdefault(member, report)
            if not self._pending and not self._is_preparing:
                self._prepare_if_needed()
        return not self._pending

    def _prepare_if_needed(self) -> None:
        """Begin the second phase, if some replica cannot compute all of its new weights."""
        if self._has_all_shards_everywhere():
            return
        update = self.decide()
        if update.skip:
            return
        self._is_preparing = True
        self._pending = set(self._members)
        prepare = pb.PrepareUpdate(update=update)
        for member in self._members:
            self._cluster.send(member, prepare)

    def _has_all_shards_everywhere(self) -> bool:
        for group, count in enumerate(self._cluster.layout.partition.shards):
            for member in self.replicas[group]:
                if self._next_shard_masks[member].get(group) != all_shards(count):
                    return False
        return True

    # The gradient.

    def _gradients(self) -> list[_Gradient]:
        """Return the swarm's gradient or, with DiLoCo, each pipeline's. Those without target tokens are left out."""
        step = self._step
        if step.pipelines:
            worker_lists = step.pipelines.worker_lists
            targets = [0] * len(worker_lists)
            for pipeline, count in zip(step.pipeline_of, step.work.each_divisor, strict=True):
                targets[pipeline] += count
        else:
            worker_lists = [self._members]
            targets = [step.work.divisor]

        gradients = []
        for workers, count in zip(worker_lists, targets, strict=True):
            if count and workers not in self.left_out:
                squared_norm = sum(self.reports[member].squared_norm for member in workers)
                unscaled = math.sqrt(squared_norm) / self._cluster.state.progress.loss_scale
                # Workers divide the loss by the whole step's divisor, of which a pipeline has only a part.
                gradients.append(_Gradient(workers, count, unscaled * step.work.divisor / count))
        return gradients

    def norms(self) -> list[tuple[Sequence[Member], float]]:
        """Return each gradient's workers and norm."""
        return [(gradient.workers, gradient.norm) for gradient in self._gradients()]

    @property
    def grad_norm(self) -> float:
        """The norm of the step's gradient or, with DiLoCo, the mean of the pipelines' norms."""
        if self.counts_as_overflow:
            return math.inf
        norms = [gradient.norm for gradient in self._gradients()]
        return sum(norms) / len(norms) if norms else 0.0

    # The decision.

    def decide(self) -> pb.Update:
        """Return the update that commits this attempt. Nothing changes until the caller sends it."""
        state = self._cluster.state
        work = self._step.work
        update = pb.Update(commit=self.attempt, base=state.commit, progress=state.progress, lr=work.lr, skip=True)
        if self._cluster.config.local_steps:
            self._carry_over_copies(update)
        if work is SYNC:
            self._synchronise(update)
            return update

        progress = update.progress
        is_finite = math.isfinite(self.grad_norm)
        if self._is_loss_scaled and progress.loss_scale > 1 and not is_finite:
            # After an fp16 overflow the step number stays, so the same batch is taken again at a lower scale.
            progress.loss_scale /= 2
            progress.clean_steps = 0
            return update

        progress.step += 1
        progress.cursor = work.cursor
        if work.plateau:
            progress.plateau.CopyFrom(work.plateau)
        # Sparse local steps keep replicas close enough for any of them to be evaluated or saved.
        progress.has_diverged = bool(self._step.pipelines) and not self._cluster.config.fragments
        update.kind = pb.Update.LOCAL if self._step.pipelines else pb.Update.STEP
        if not is_finite or not work.targets:
            return update

        update.skip = False
        progress.updates += 1
        if self._step.pipelines:
            self._take_local_steps(update)
        else:
            (gradient,) = self._gradients()
            update.gradient_scale = self._gradient_scale(gradient)
        if self._is_loss_scaled:
            _count_clean_step(progress)
        return update

    @property
    def _is_loss_scaled(self) -> bool:
        return self._cluster.layout.partition.precision == "fp16"

    def _gradient_scale(self, gradient: _Gradient) -> float:
        """Return the factor that clips a summed gradient, undoes the loss scale, and makes it a mean of its targets."""
        clip_norm = self._cluster.config.clip_norm
        clipping = min(1.0, clip_norm / (gradient.norm + _CLIP_EPSILON)) if clip_norm else 1.0
        loss_scale = self._cluster.state.progress.loss_scale
        return clipping / loss_scale * (self._step.work.divisor / gradient.targets)

    def _carry_over_copies(self, update: pb.Update) -> None:
        """Start from what each DiLoCo replica has trained on and missed so far."""
        for group, members in self.replicas.items():
            for member in members:
                copy = update.copies[member.id]
                copy.targets[group] = self._cluster.targets(member, group)
                copy.missed[group] = self._cluster.missed(member, group)

    def _synchronise(self, update: pb.Update) -> None:
        """Make the update DiLoCo's outer step if one is due, and otherwise a plain average of the replicas."""
        is_outer_step_due = update.progress.step % self._cluster.config.local_steps == 0
        update.kind = pb.Update.OUTER if is_outer_step_due else pb.Update.AVERAGE
        update.skip = False
        update.progress.has_diverged = False
        for copy in update.copies.values():
            for group in list(copy.targets):
                copy.targets[group] = 0

    def _take_local_steps(self, update: pb.Update) -> None:
        """Have each DiLoCo pipeline step by its own gradient. A replica without one misses this update."""
        for gradient in self._gradients():
            update.gradient_scale = self._gradient_scale(gradient)
            for member in gradient.workers:
                copy = update.copies[member.id]
                copy.gradient_scale = update.gradient_scale
                for group in list(copy.targets):
                    copy.targets[group] += gradient.targets
        for copy in update.copies.values():
            if not copy.gradient_scale:
                for group in list(copy.missed):
                    copy.missed[group] += 1

    def note_commit(self) -> None:
        """Record the shards that each member has now that the attempt is committed."""
        for member in self._members:
            member.shard_masks = self._next_shard_masks[member]


def _count_clean_step(progress: pb.Progress) -> None:
    """Double the loss scale after enough steps without an overflow."""
    progress.clean_steps += 1
    if progress.clean_steps >= LOSS_SCALE_GROWTH_STEPS:
        progress.loss_scale *= 2
        progress.clean_steps = 0
