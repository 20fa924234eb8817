"""Sparse local steps: replicas synchronise a fragment of the model at a time, behind the compute.

A round of `local_steps` steps has one *turn* for each fragment. As a turn begins, each replica sends all the others
its sparse update of the fragment, and trains on. The turn's last step waits for whatever has not arrived, and its
commit also merges the updates. Nothing changes before that, so an exchange is simply begun again after any trouble.

scheduling/training/worker/exchange.py has the worker's side, and worker/training/state/sparse_updates.py the tensors.
"""

import math
from collections.abc import Sequence

from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.step.commit import ReduceAttempt
from swarm.scheduling.training.verification.blame import FaultAttribution
from swarm.scheduling.training.verification.update_checks import UpdateChecker
from swarm.wire import swarm_pb2 as pb


def fragment_plan(cluster: ClusterState, group: int, members: Sequence[Member]) -> pb.ReducePlan:
    """Divide a group into buckets, which the fragments take in turn. It is the same division for any members."""
    fragments = cluster.config.fragments
    each = math.ceil(cluster.layout.group_sizes[group] / fragments / cluster.config.bucket_size)
    return cluster.plan(group, members, buckets=max(1, each) * fragments)


class ExchangeScheduler:
    """Owns the exchange in progress."""

    def __init__(self, cluster: ClusterState, blame: FaultAttribution) -> None:
        self._cluster = cluster
        self._blame = blame
        self._checker = UpdateChecker(cluster, blame)
        self.exchange = 0  # It is 0 while there is none.
        self._is_checked = False
        self._replicas: dict[int, list[Member]] = {}  # by group
        self._scales: dict[tuple[int, Member], float] = {}  # The checks scale these updates down.

    def _turn(self, steps_done: int) -> int:
        config = self._cluster.config
        return steps_done * config.fragments // config.local_steps

    @property
    def is_merge_due(self) -> bool:
        """Whether the step in progress ends the turn."""
        done = self._cluster.state.progress.step
        return self._turn(done + 1) > self._turn(done)

    def void(self) -> None:
        self.exchange = 0

    def begin_if_needed(self) -> None:
        cluster = self._cluster
        if self.exchange or not cluster.is_covered:
            return
        self.exchange = cluster.serial()
        self._replicas = {group: cluster.group_replicas(group) for group in cluster.groups(cluster.layout.stages)}
        self._scales = {}
        holders = [member for member in cluster.members.values() if member.stages]
        self._is_checked = bool(cluster.config.check_rate) and any(member.is_volunteer for member in holders)
        plans = {group: fragment_plan(cluster, group, members) for group, members in self._replicas.items()}
        for member in holders:
            command = pb.Exchange(
                exchange=self.exchange,
                fragment=self._turn(cluster.state.progress.step) % cluster.config.fragments,
                fragments=cluster.config.fragments,
                plans=[plans[group] for group in cluster.groups(member.stages)],
                is_checked=self._is_checked,
            )
            cluster.send(member, command)

    def check(self, attempt: ReduceAttempt) -> None:
        """Judge the volunteers' gradients, and the updates that this attempt's commit would merge."""
        if not self._is_checked:
            return
        attempt.left_out = self._checker.spoilt_pipelines(attempt.norms())
        update = attempt.decide()
        if not self._merges_with(update):
            return
        for group, members in self._replicas.items():
            trained = [member for member in members if update.copies[member.id].targets[group]]
            for member, scale in self._checker.scales(group, members, trained, attempt.reports).items():
                self._scales[group, member] = scale
        if self._blame.has_findings:
            self.void()

    def _merges_with(self, update: pb.Update) -> bool:
        """A step that is redone after an fp16 overflow does not end the turn."""
        return self.is_merge_due and update.progress.step > self._cluster.state.progress.step

    def add_merge(self, update: pb.Update) -> None:
        """Have a commit merge the updates if it ends the turn. Each counts by its target tokens in the turn."""
        update.exchange = self.exchange
        if not self._merges_with(update):
            return
        for group, members in self._replicas.items():
            counted = {}
            for member in members:
                targets = update.copies[member.id].targets
                if targets[group] and self._scales.get((group, member), 1.0):
                    counted[member] = targets[group]
                targets[group] = 0
            terms = update.merges[group].terms
            for member, count in counted.items():
                scale = self._scales.get((group, member), 1.0)
                terms.add(sender=member.id, share=count / sum(counted.values()), scale=scale)
        self.void()
