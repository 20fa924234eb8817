"""Backups in the workers' host memory: who keeps them, and after which commits they are refreshed.

A stage is lost together with the copies that its worker kept, and a backup that is behind sends every stage back. So
each part has two keepers: one apart from the stage's replicas, and if possible a replica, which needs no link.
"""

import copy
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from swarm.scheduling.decisions import StageRisk
from swarm.scheduling.training.cluster_state import ClusterState, Member, version_of
from swarm.scheduling.training.copies import Copies, CopyTransfer, Order, Parts
from swarm.scheduling.training.step.optimizer_shards import ShardAssignment, assign_shards
from swarm.wire import swarm_pb2 as pb
from swarm.wire.sizes import FP32_BYTES

_MAX_IN_PROGRESS = 3  # Senders and keepers hold a gradient for each refresh in progress.
_MAX_REPLAYS = 1000  # A CPU rounds an update otherwise than a GPU, so after this many the state is sent again.
_MAX_SENDERS = 4
TIME_SHARE = 0.05  # With `auto`, refreshes may take this share of the time.
# Frequent failures make backups worth more, so each recent one adds that share again.
_RECENT_SECONDS = 3600.0
_MOST_FAILURES = 4
_BURST_SECONDS = 10.0  # Losses this close together count as one failure.
_LEAST_ALLOWANCE_SECONDS = 2.0
_CPU_COST = 5  # On a CPU, hashing and replaying come out of the compute too, at this many times the taking of pieces.


class BackupScheduler:
    """Starts the transfers that follow a commit, and owns the time that `auto` may still spend on them."""

    def __init__(self, cluster: ClusterState, copies: Copies) -> None:
        self._cluster = cluster
        self._copies = copies
        self._refreshes: list[CopyTransfer] = []
        self._refreshed_step = -math.inf
        self._replays = 0
        self._failed_at: deque[float] = deque(maxlen=_MOST_FAILURES)
        self._allowance = _LEAST_ALLOWANCE_SECONDS
        self._allowance_at = cluster.now
        self._held_since: float | None = None
        self._is_awaited = False  # A commit waits for the refreshes in progress however long they take.

    def note_loss(self) -> None:
        if not self._failed_at or self._cluster.now - self._failed_at[-1] > _BURST_SECONDS:
            self._failed_at.append(self._cluster.now)

    @property
    def replays_updates(self) -> bool:
        """Whether a gradient for each step is less to send than the state for each refresh."""
        config = self._cluster.config
        steps = config.backup if isinstance(config.backup, int) else 1
        has_gradients = not self._cluster.layout.partition.in_backward
        return has_gradients and self._cluster.are_replicas_whole and steps < config.state_rows

    # Keepers.

    def _lost_with(self, member: Member) -> list[Member]:
        """Return the workers on a worker's node or, if that is the only node, the worker alone."""
        members = self._cluster.members.values()
        on_node = [other for other in members if other.node == member.node]
        return on_node if len(on_node) < len(members) else [member]

    def _has_fallback(self, stage: int) -> bool:
        cluster = self._cluster
        replicas = cluster.staying(stage)
        if len({member.node for member in replicas}) > 1:
            return True
        return len(replicas) > 1 and all(member.node == replicas[0].node for member in cluster.members.values())

    @property
    def _is_exposed(self) -> bool:
        return not all(map(self._has_fallback, self._cluster.layout.stages))

    def _keepers(self) -> dict[Member, set[str]]:
        """Return the parts that each worker is to keep. Only the fleet's workers keep backups."""
        cluster = self._cluster
        fleet = [each for each in cluster.members.values() if not each.is_volunteer and self._copies.may_keep(each)]
        base = version_of(cluster.state)
        load = Counter[Member]()
        keepers: dict[Member, set[str]] = {}
        # Sole holders keep each other's backups in pairs, which leaves the fewest ways to lose two that matter.
        partners: dict[Member, Member] = {}
        newest = self._copies.newest_backup() or base
        had = {
            member: self._copies.promised(member, base) or set(self._copies.kept(member, newest)) for member in fleet
        }
        for group, group_parts in enumerate(cluster.layout.group_parts):
            parts = {part.name for part in group_parts}
            replicas = set(cluster.group_replicas(group))
            nodes = {member.node for member in replicas}
            others = [member for member in fleet if member not in replicas]
            apart = [member for member in others if member.node not in nodes] or others
            holder = next(iter(replicas)) if len(replicas) == 1 else None
            partner = partners.get(holder) if holder else None
            unsuitability = {
                member: (-len(had[member] & parts), member is not partner, member in partners, load[member])
                for member in fleet
            }
            chosen: list[Member] = []
            for candidates in (apart, [member for member in fleet if member in replicas], fleet):
                if len(chosen) < 2 and (candidates := [member for member in candidates if member not in chosen]):
                    chosen.append(min(candidates, key=unsuitability.__getitem__))
                    load[chosen[-1]] += cluster.layout.group_sizes[group] * (chosen[-1] not in replicas)
                    keepers.setdefault(chosen[-1], set()).update(parts)
            if holder and chosen:
                partners.setdefault(chosen[0], holder)
                partners.setdefault(holder, chosen[0])
        return keepers

    # Refreshes.

    def _orders(self, keepers: Mapping[Member, set[str]], may_replay: bool) -> list[Order] | None:
        """Return what must be sent for the next commit, or None if some group has no replica that can send it."""
        cluster = self._cluster
        base = version_of(cluster.state)
        orders = []
        for group, group_parts in enumerate(cluster.layout.group_parts):
            for keeper, own in keepers.items():
                if not (parts := frozenset(part.name for part in group_parts if part.name in own)):
                    continue
                replayed = parts & self._copies.promised(keeper, base) if may_replay else frozenset()
                senders = list(self._senders(group, keeper))
                if not senders or not all(sender.has_copies for sender, _, _ in senders):
                    return None
                for some, is_gradient in ((replayed, True), (parts - replayed, False)):
                    if some:
                        orders += [
                            Order(sender, keeper, some, is_gradient, False, *share) for sender, *share in senders
                        ]
        return orders

    def _senders(self, group: int, keeper: Member) -> Iterator[tuple[Member, int, int]]:
        """Yield the replicas that send a group to a keeper, each with a count of buckets and the mask of its own."""
        cluster = self._cluster
        replicas = cluster.group_replicas(group)
        if shards := cluster.layout.partition.shards:
            if assignment := assign_shards(cluster, group, {member: member.stages for member in replicas}):
                masks = ShardAssignment(assignment.primaries, assignment.primaries).masks()
                yield from ((member, shards[group], mask) for member, mask in masks.items())
            return
        able = [member for member in replicas if member.has_copies]
        if cluster.config.local_steps:  # Each replica has optimizer state of its own, so both keepers get one's.
            able.sort(key=lambda each: (cluster.is_doubted(each), cluster.missed(each, group), each.is_volunteer))
            able = able[:1]
        elif keeper in able:
            able = [keeper]
        able = ([member for member in able if not member.is_volunteer] or able)[:_MAX_SENDERS]
        yield from ((member, len(able), 1 << rank) for rank, member in enumerate(able))

    @property
    def _is_on(self) -> bool:
        setting = self._cluster.config.backup
        if setting == "off" or len(self._cluster.members) < 2:
            return False
        return setting != "auto" or self._is_exposed

    def _is_due(self, update: pb.Update) -> bool:
        setting = self._cluster.config.backup
        if not isinstance(setting, int) or self.replays_updates:
            return True
        return not 0 <= update.progress.step - self._refreshed_step < setting

    def refresh(self, update: pb.Update, step_seconds: float, moving: Mapping[Member, Parts]) -> CopyTransfer | None:
        """Begin to copy what an update is about to make, if that is due. `moving` has further parts to copy."""
        cluster = self._cluster
        self._settle_allowance()
        if update.progress.has_diverged:
            return None
        if not (self._is_on or moving):
            self._copies.discard()  # A move, or a time with fewer replicas, may have left some.
            return None
        keepers = self._keepers() if self._is_on and self._is_due(update) else {}
        is_backup = bool(keepers)
        for member, parts in moving.items():
            keepers.setdefault(member, set()).update(parts)
        may_replay = self.replays_updates and self._replays < _MAX_REPLAYS
        orders = self._orders(keepers, may_replay) if len(self._copies.in_progress) < _MAX_IN_PROGRESS else None
        self._is_awaited = bool(moving) or isinstance(cluster.config.backup, int)
        if not orders or not (self._is_awaited or self._can_afford(orders, step_seconds)):
            return None
        self._copies.keep([self._copies.newest_backup(), version_of(cluster.state)])
        self._replays = self._replays + 1 if any(order.is_gradient for order in orders) else 0
        if is_backup:
            self._refreshed_step = update.progress.step
        transfer = self._copies.start(self._as_restored(update, orders), version_of(cluster.state), orders)
        self._refreshes.append(transfer)
        return transfer

    def _as_restored(self, update: pb.Update, orders: Sequence[Order]) -> pb.Update:
        """As in a checkpoint, the count of updates must not exceed what DiLoCo's optimizer state has had."""
        if not update.copies:
            return update
        senders = {order.sender.id for order in orders}
        missed = max(
            max(each.missed.values(), default=0) for worker, each in update.copies.items() if worker in senders
        )
        state = copy.copy(update)
        state.ClearField("copies")
        state.ClearField("merges")
        state.progress.updates -= missed
        return state

    def review(self, is_moving: bool) -> None:
        """Once a refresh is whole, free the backup before it."""
        if any(transfer.is_done for transfer in self._refreshes) and not is_moving:
            self._copies.keep([self._copies.newest_backup(), version_of(self._cluster.state)])
        for transfer in self._refreshes:
            if transfer.is_done:
                taking = transfer.taking_seconds.items()
                costs = (seconds * (1 if member.machine.host_memory else _CPU_COST) for member, seconds in taking)
                self._allowance -= max(costs, default=0.0)
        self._refreshes = [transfer for transfer in self._refreshes if not (transfer.is_done or transfer.is_void)]

    # What refreshes may cost.

    @property
    def _share(self) -> float:
        return TIME_SHARE * (1 + sum(self._cluster.now - time < _RECENT_SECONDS for time in self._failed_at))

    def _settle_allowance(self) -> None:
        now = self._cluster.now
        self._allowance += (now - self._allowance_at) * self._share
        self._allowance_at = now
        if self._held_since is not None:
            self._allowance -= now - self._held_since
            self._held_since = None

    def _link_cost(self, orders: Iterable[Order], step_seconds: float) -> float:
        """Return the time that these orders take from training's links."""
        cluster = self._cluster
        window_bytes = FP32_BYTES * cluster.config.copy_window * cluster.config.bucket_size
        cost = 0.0
        for member, seconds in self._copies.link_seconds(orders).items():
            if member.stages:
                busy = cluster.layout.link_seconds(member.stages, member.machine.byte_seconds) / cluster.seconds(member)
                excess = seconds - max(0.0, 1 - busy) * step_seconds
                # Even on an idle link, the step's first hidden states wait behind a window of pieces.
                waiting = min(seconds, window_bytes * member.machine.byte_seconds)
                replicas = len(cluster.replicas[member.stages[0]])  # The others take over its work.
                cost = max(cost, max(excess, waiting) / replicas)
        return cost

    def _is_in_vain(self, orders: Sequence[Order], cost: float, step_seconds: float) -> bool:
        """Whether backups could neither follow each step, nor be refreshed more often than checkpoints are taken."""
        save_seconds = self._cluster.config.save_seconds
        if not save_seconds or cost <= self._share * save_seconds:
            return False
        gradients = (order._replace(is_gradient=True) for order in orders)
        return not self.replays_updates or self._link_cost(gradients, step_seconds) > self._share * step_seconds

    def _can_afford(self, orders: Sequence[Order], step_seconds: float) -> bool:
        """Charge the orders' time on the links, if there is enough left."""
        cost = self._link_cost(orders, step_seconds)
        if self._is_in_vain(orders, cost, step_seconds):
            return False
        self._allowance = min(self._allowance, max(_LEAST_ALLOWANCE_SECONDS, 2 * cost, TIME_SHARE * step_seconds))
        if self._allowance <= cost:
            return False
        self._allowance -= cost
        return True

    def holding_up(self) -> str | None:
        """Why no commit may be made now, if so: the backup would fall a further step behind."""
        if not self._copies.in_progress:
            return None
        waited = 0.0 if self._held_since is None else self._cluster.now - self._held_since
        setting = self._cluster.config.backup
        if isinstance(setting, int):
            oldest = self._copies.in_progress[0]
            is_due = self._cluster.state.progress.step + 1 - self._copies.step_of(oldest.version) >= setting
            must_wait = is_due or len(self._copies.in_progress) == _MAX_IN_PROGRESS
        elif self._is_awaited:
            must_wait = len(self._copies.in_progress) == _MAX_IN_PROGRESS
        else:
            must_wait = self._is_exposed and waited < self._allowance / 2
        return "a backup to be refreshed" if must_wait else None

    def note_held_up(self) -> None:
        """A step has all of its gradients, and waits."""
        if self._held_since is None and self._cluster.config.backup == "auto":
            self._held_since = self._cluster.now

    # What a loss would cost.

    def risks(self, saved_step: int) -> list[StageRisk]:
        cluster = self._cluster
        step = cluster.state.progress.step
        risks = []
        for stage, replicas in enumerate(cluster.replicas):
            blocks = cluster.layout.spans[stage]
            lost = self._lost_with(next(iter(replicas.values()))) if replicas else []
            is_of_node = len(lost) > 1
            if not set(replicas.values()) <= set(lost):
                risks.append(StageRisk(blocks, "replica", 0, is_of_node))
            elif (
                backup := self._copies.newest(cluster.layout.part_sizes, lost)
            ) and backup.progress.step >= saved_step:
                risks.append(StageRisk(blocks, "backup", step - backup.progress.step, is_of_node))
            else:
                risks.append(StageRisk(blocks, "checkpoint", step - saved_step, is_of_node))
        return risks
