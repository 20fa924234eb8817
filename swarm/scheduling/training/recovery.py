"""Giving a swarm its weights: from workers that still have them, from backups, or from a checkpoint."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from swarm.scheduling.training.cluster_state import ClusterState, Member, are_all
from swarm.scheduling.training.copies import Copies
from swarm.scheduling.training.placement import first_placement, placement_as_before, slowest_stage_seconds
from swarm.scheduling.training.planning.layout import in_units, stage_count
from swarm.scheduling.training.step.optimizer_shards import assign_shards, from_bytes, to_bytes
from swarm.settings.parallel import ONE_DEVICE
from swarm.wire import swarm_pb2 as pb

_MAX_GATHERS = 4
_WORTH_RESHUFFLING = 1.2  # Survivors keep their stages at a restore, unless the pipeline would be this much slower.


class Survivors(NamedTuple):
    """The weights that the workers of an earlier coordinator still have."""

    partition: pb.Partition
    state: pb.Update


def can_reach(hello: pb.Hello, state: pb.Update) -> bool:
    """Whether a worker has a commit's weights, or can make them from the sum that it kept."""
    has_sum = hello.summed == state.commit and hello.state.commit == state.base
    return bool(hello.stages) and (hello.state.commit == state.commit or has_sum)


def shard_masks_at(hello: pb.Hello, state: pb.Update) -> Mapping[int, bytes]:
    """Return a worker's shards at a commit that it can reach."""
    return hello.shard_masks if hello.state.commit == state.commit else hello.next_shard_masks


def find_survivors(hellos: Iterable[pb.Hello]) -> Survivors | None:
    """The newest commit that some worker applied, and that a replica of every stage can reach."""
    holding = [hello for hello in hellos if hello.stages]
    for _, witness in sorted({hello.state.commit: hello for hello in holding}.items(), reverse=True):
        able = [hello for hello in holding if can_reach(hello, witness.state)]
        shard_masks = [from_bytes(shard_masks_at(hello, witness.state)) for hello in able]
        has_shards = all(
            are_all((own.get(n, 0) for own in shard_masks), count) for n, count in enumerate(witness.partition.shards)
        )
        if has_shards and len({stage for hello in able for stage in hello.stages}) == stage_count(witness.partition):
            return Survivors(witness.partition, witness.state)
    return None


class Recovery:
    """Tracks the loads in progress, and the replicas that are gone but may be back."""

    def __init__(self, cluster: ClusterState, copies: Copies) -> None:
        self._cluster = cluster
        self._copies = copies
        self._placed: dict[Member, tuple[int, ...]] | None = None  # These are the workers that it is meant for.
        self._load: pb.Load | None = None  # It waits here until there are workers to send it to.
        self.commit = 0  # The loads give the weights of this commit.
        self._absent: dict[str, tuple[tuple[int, ...], float]] = {}
        self._covered_at: float | None = None
        self._device = ""
        self._gathers = 0  # The backup has been sent to the workers this often for the load.
        self._begun_at = 0.0

    def begin(self, load: pb.Load, placed: dict[Member, tuple[int, ...]] | None = None) -> None:
        self._load = load
        self._placed = placed
        self._covered_at = None
        self._gathers = 0
        self._begun_at = self._cluster.now
        self.commit = load.state.commit
        self._absent.clear()

    def abandon(self) -> None:
        self._load = None

    @property
    def lacks_workers(self) -> bool:
        return self._load is not None and self._placed is None

    def note_absent(self, member: Member) -> None:
        self._absent[member.id] = member.stages + member.loading, self._cluster.now

    def forget(self, worker: str) -> None:
        """It is back, or known to be dead."""
        self._absent.pop(worker, None)

    def screen(self, members: Iterable[Member]) -> None:
        """With dropout, keep to one kind of device: a microbatch that is repeated must meet the same masks."""
        cluster = self._cluster
        members = list(members)
        if not cluster.config.same_device or not members:
            return
        self._device = self._device or Counter(member.machine.device for member in members).most_common(1)[0][0]
        for member in members:
            if member.machine.device != self._device and member.history.backoff_until < math.inf:
                member.history.bar()
                cluster.notice(
                    f"worker {member.id} is not used: its {member.machine.device} draws other dropout masks than the "
                    f"run's {self._device}; set the model's dropout to 0 under config to mix devices"
                )

    def may_use(self, member: Member) -> bool:
        """Whether the load that is waiting may need the weights that a worker still has."""
        return bool(self._load and member.resident and member.resident.version == self._load.state.origin != 0)

    def _place(self, origin: int) -> dict[Member, tuple[int, ...]] | None:
        cluster = self._cluster
        members = [member for member in cluster.members.values() if cluster.is_available(member)]
        if not origin:
            return first_placement(cluster, members)
        members = [member for member in members if member.has_copies]
        able = [member for member in members if member.resident or self._copies.may_keep(member)]
        return self._place_among(able) or self._place_among(members)

    def _place_among(self, members: Sequence[Member]) -> dict[Member, tuple[int, ...]] | None:
        cluster = self._cluster
        if self._placed and self._placed.keys() <= set(members):
            return self._placed
        as_before = None if cluster.layout.partition.shards else placement_as_before(cluster, members)
        afresh = first_placement(cluster, members)
        if (
            as_before
            and afresh
            and slowest_stage_seconds(cluster, afresh) * _WORTH_RESHUFFLING < slowest_stage_seconds(cluster, as_before)
        ):
            return afresh
        return as_before or afresh

    def _is_gathered(self, origin: int, placed: Mapping[Member, tuple[int, ...]]) -> bool:
        """Whether each worker has the parts that it is to load. If not, have them copied to it."""
        copies = self._copies
        needs = {member: self._cluster.layout.part_names(stages) for member, stages in placed.items()}
        if all(parts <= copies.available(member, origin) for member, parts in needs.items()):
            return True
        if not copies.in_progress and copies.covers(origin, self._cluster.layout.part_sizes):
            self._gathers += 1
            copies.keep([origin])
            copies.gather(copies.state_of(origin), needs)
        return False

    def send_loads(self) -> None:
        cluster = self._cluster
        if self._load is None:
            return
        origin = self._load.state.origin
        placed = self._placed = self._place(origin)
        if placed is None or (shard_masks := self._assign_shards(placed)) is None:
            self._placed = None
            return
        if origin and not self._is_gathered(origin, placed):
            return
        for member in cluster.members.values():
            if member in placed:
                member.loading = placed[member]
                member.shard_masks = shard_masks[member]
                load = pb.Load(stages=member.loading, shard_masks=to_bytes(member.shard_masks))
                load.MergeFrom(self._load)
                load.reuses_weights = self.may_use(member)
                cluster.send(member, load)
            else:
                cluster.send(member, pb.Hold())
            member.resident = None
        self._load = None

    def _assign_shards(self, placed: Mapping[Member, tuple[int, ...]]) -> dict[Member, dict[int, int]] | None:
        cluster = self._cluster
        shard_masks = {member: dict[int, int]() for member in placed}
        for group in range(len(cluster.layout.partition.shards)):
            replicas = {member: stages for member, stages in placed.items() if group in cluster.groups(stages)}
            if (assignment := assign_shards(cluster, group, replicas)) is None:
                return None
            for member, mask in assignment.masks().items():
                shard_masks[member][group] = mask
        return shard_masks

    def _missing(self) -> list[int]:
        return list(filter(self._cluster.lacks, range(len(self._cluster.replicas))))

    def _patience(self, step_seconds: float) -> float:
        """Return how long a stage's last replica is waited for. It is not long if a backup has nearly all it had."""
        cluster = self._cluster
        backup = self._copies.newest(cluster.layout.part_sizes)
        if backup is None:
            return cluster.config.grace
        steps_behind = cluster.state.progress.step - backup.progress.step
        return min(cluster.config.grace, cluster.config.silence + steps_behind * step_seconds)

    def backup_obstacle(self) -> str | None:
        """Say why the backup that is to be loaded should be given up for the checkpoint, if it should."""
        cluster = self._cluster
        if self._load is None or not self._load.state.origin:
            return None
        if self._gathers > _MAX_GATHERS:
            return f"the backup has failed to reach the workers {_MAX_GATHERS} times"
        if self._placed or cluster.now - self._begun_at <= cluster.config.grace:
            return None
        members = list(filter(cluster.is_available, cluster.members.values()))
        if all(member.has_copies for member in members) or not first_placement(cluster, members):
            return None
        return "the run needs a worker whose release cannot load a backup"

    def loss(self, step_seconds: float) -> str | None:
        """Describe a stage that nobody holds, loads or may bring back, if there is one."""
        cluster = self._cluster
        self._absent = {id: gone for id, gone in self._absent.items() if cluster.now - gone[1] <= cluster.config.grace}
        if self._load is not None:
            origin = self._load.state.origin
            is_lost = origin and not self._copies.covers(origin, cluster.layout.part_sizes)
            return "a worker with part of the backup is gone" if is_lost else None
        if cluster.is_covered:
            return None
        patience = self._patience(step_seconds)
        hoped = {
            stage for stages, since in self._absent.values() if cluster.now - since <= patience for stage in stages
        }
        hoped |= {stage for member in cluster.members.values() for stage in member.loading}
        ends = {0, len(cluster.replicas) - 1}
        partition = cluster.layout.partition
        if partition.tied and partition.shards and hoped & ends:  # An end may lack only shards of the tied tensors.
            hoped |= {stage for stage in ends if cluster.replicas[stage]}
        for stage in self._missing():
            if stage not in hoped:
                first, end = cluster.layout.spans[stage]
                what = "all of the optimizer state of blocks" if cluster.replicas[stage] else "blocks"
                return f"no worker holds {what} {first} to {end - 1}"
        return None

    def waiting_for(self) -> str | None:
        cluster = self._cluster
        if self._load is not None and self._placed:
            return "the backup to reach the workers"
        if self._load is not None:
            kinds = (member.parallel for member in cluster.members.values())
            widest = max(kinds, key=lambda parallel: parallel.devices, default=ONE_DEVICE)
            need = in_units(max(cluster.layout.memory([stage], widest) for stage in cluster.layout.stages))
            if widest.devices > 1:
                need += f" a device with {widest}"
            if on_host := max(cluster.layout.host_memory([stage]) for stage in cluster.layout.stages):
                need += f", and {in_units(on_host)} of their host's memory,"
            have = sum(cluster.is_available(member) for member in cluster.members.values())
            lack = f"more than the {have} here can hold" if have else "and no worker is here"
            return f"workers: {len(cluster.replicas)} stage(s) need up to {need} each, {lack}"
        is_loading = any(member.loading for member in cluster.members.values())
        if cluster.is_covered:
            if self._covered_at is None:
                self._covered_at = cluster.now
            if cluster.now - self._covered_at >= cluster.config.grace:
                is_loading = False  # Those who are later still join like newcomers.
        if is_loading:
            return "the workers to load their weights"
        if missing := self._missing():
            first, end = cluster.layout.spans[missing[0]]
            return f"a replica of blocks {first} to {end - 1} to come back, for up to {cluster.config.grace:.0f} s"
        return None
