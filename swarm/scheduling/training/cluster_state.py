"""Who is in the swarm and what each holds. Every part of the scheduler reads this, and each field has one writer.

| Field | Writer |
|---|---|
| `members`, and each one's `stages`, `resident` and `hop` | `membership.py` |
| `layout`, `generation`, `now` | `scheduler.py` |
| `state` | `step/driver.py` at a commit; `scheduler.py` at a restore, and at a join with DiLoCo |
| A member's `loading` | `recovery.py`, until it is given stages |
| `decisions` | Any part appends, and the scheduler's caller takes them. |
"""

import functools
import math
import operator
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from swarm.scheduling.decisions import Decision, Notice, SchedulerConfig, Send, WorkerChanged
from swarm.scheduling.training.planning.layout import Layout, groups_of
from swarm.scheduling.training.planning.replicas import WorkerSpec, microbatch_seconds
from swarm.wire import swarm_pb2 as pb
from swarm.wire.capabilities import BACKUPS
from swarm.wire.degrees import parallel_of

_FIRST_BACKOFF_SECONDS = 30.0
_ERRORS_BEFORE_REPLACEMENT = 3


def generation_of(serial: int) -> int:
    return serial >> 32


def version_of(state: pb.Update) -> int:
    """Return the commit that made some weights. Loading them from workers' memory renames them, but keeps this."""
    return state.origin or state.commit


class Resident(NamedTuple):
    """The parts that a worker still has on its device, although it holds no stage."""

    version: int  # It is 0 if only the place is known, as their optimizer state is not the run's whole state.
    parts: frozenset[str]


def are_all(masks: Iterable[int], count: int) -> bool:
    """Whether these bit masks have all of `count` shards between them."""
    every_shard = (1 << count) - 1
    return functools.reduce(operator.or_, masks, 0) & every_shard == every_shard


@dataclass(slots=True)
class WorkerHistory:
    """What is remembered of a worker from one Hello to the next."""

    pace: float = 0.0  # This is its time for a microbatch over the layout's, or 0 until first estimated.
    is_measured: bool = False
    errors: int = 0  # These are counted since it last took part in a commit.
    backoffs: int = 0
    backoff_until: float = 0.0
    is_draining: bool = False
    patience: float = 1.0  # The failure detector multiplies the silence that it allows by this.
    moved_at: float = -math.inf  # This is the placer's.
    until_check: int = 0  # The spot checker counts microbatches down here.
    checked_step: int = 0

    @property
    def is_failing(self) -> bool:
        return self.errors >= _ERRORS_BEFORE_REPLACEMENT

    def note_error(self) -> None:
        self.errors += 1
        if self.is_failing:  # It hands over what only it has, and is replaced.
            self.is_draining = True

    def note_commit(self) -> None:
        self.errors = 0
        self.backoffs = 0

    def note_pace(self, pace: float) -> None:
        weight = 0.3 if self.is_measured else 1.0
        self.pace += weight * (pace - self.pace)
        self.is_measured = True

    def note_unused(self) -> None:
        """A worker that is too slow to be given work seems a little faster each step, so it is tried again in time."""
        self.pace *= 0.97

    def back_off(self, now: float) -> float:
        """Return the seconds for which the worker holds nothing, which double each time."""
        seconds = _FIRST_BACKOFF_SECONDS * 2 ** min(self.backoffs, 6)
        self.backoffs += 1
        self.backoff_until = now + seconds
        return seconds

    def bar(self) -> None:
        self.backoff_until = math.inf


class Member:
    """A worker from one Hello until its eviction, which voids everything that it owned."""

    def __init__(self, hello: pb.Hello, history: WorkerHistory) -> None:
        self.hello = hello
        self.history = history
        self.machine = hello.machine
        self.peer = hello.machine.peer
        self.id: str = self.peer.id
        self.node: str = hello.machine.node or self.id
        self.is_volunteer = hello.machine.is_volunteer
        self.parallel = parallel_of(hello.machine)
        self.stages: tuple[int, ...] = ()
        self.loading: tuple[int, ...] = ()  # It is reading these stages from a checkpoint or the model.
        self.resident: Resident | None = None  # It lasts until the worker is next told what to hold or load.
        self.has_copies = BACKUPS.name in hello.machine.capabilities
        self.hop = pb.StageOwner()
        self.shard_masks: dict[int, int] = {}  # Each group has a bit for each shard of optimizer state that it holds.

    @property
    def state(self) -> str:
        if self.history.is_draining:
            return "draining"
        return "active" if self.stages else "joined"


class ClusterState:
    """The members, the layout and the newest commit, and the questions that the scheduler's parts ask of them."""

    layout: Layout  # It is set from the first restore on.

    def __init__(self, generation: int, config: SchedulerConfig, seed: int) -> None:
        self.config = config
        self.random = random.Random(seed)
        self.now = 0.0
        self.members: dict[str, Member] = {}
        self.replicas: list[dict[str, Member]] = []  # There is one for each stage while the swarm has weights.
        self.state = pb.Update()  # This is the newest commit.
        self.decisions: list[Decision] = []
        self.start_generation(generation)

    def start_generation(self, generation: int) -> None:
        self.generation = generation
        self._serial = generation << 32

    def begin(self, layout: Layout, state: pb.Update) -> None:
        self.layout = layout
        self.state = state
        self.replicas = [{} for _ in layout.stages]

    def commit(self, update: pb.Update) -> None:
        self.state = update

    def drop_weights(self) -> None:
        self.replicas = []

    def take_decisions(self) -> list[Decision]:
        decisions = self.decisions
        self.decisions = []
        return decisions

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def send(self, member: Member, command: Any) -> None:
        self.decisions.append(Send(member.id, command))

    def notice(self, text: str, **details: str) -> None:
        self.decisions.append(Notice(text, details))

    def announce(self, member: Member, state: str | None = None, reason: str = "") -> None:
        state = state or member.state
        blocks = [] if state in ("left", "lost") else [self.layout.spans[stage] for stage in member.stages]
        self.decisions.append(WorkerChanged(member.machine, state, blocks, reason))

    def set_stages(self, member: Member, stages: Sequence[int]) -> None:
        for stage in member.stages:
            del self.replicas[stage][member.id]
        member.stages = tuple(sorted(stages))
        member.loading = ()
        for stage in member.stages:
            self.replicas[stage][member.id] = member
        member.shard_masks = {group: mask for group, mask in member.shard_masks.items() if group in self.groups(stages)}

    def _copy_of(self, member: Member) -> pb.Update.Copy:
        return self.state.copies.get(member.id) or pb.Update.Copy()

    def targets(self, member: Member, group: int) -> int:
        """With local steps, the target tokens that its weights have been trained on since the last sync."""
        return self._copy_of(member).targets.get(group, 0)

    def missed(self, member: Member, group: int) -> int:
        """With local steps, the updates that its optimizer state has not had."""
        return self._copy_of(member).missed.get(group, 0)

    def is_doubted(self, member: Member) -> bool:
        """Whether a replica's own state is a volunteer's that no check has compared with another's."""
        return member.is_volunteer and bool(self.config.fragments and self.config.check_rate)

    def inherit(self, joiner: Member, donors: Mapping[int, Member]) -> None:
        """In these groups the joiner has the donor's optimizer state, and its weights add nothing to the donor's.

        In sparse local steps it has no optimizer state yet.
        """
        state = pb.Update()
        state.CopyFrom(self.state)
        for group, donor in donors.items():
            state.copies[joiner.id].targets[group] = 0
            state.copies[joiner.id].missed[group] = (
                state.progress.updates if self.config.fragments else self.missed(donor, group)
            )
        self.state = state

    def group_replicas(self, group: int) -> list[Member]:
        if group == len(self.replicas):  # The tied tensors are in the first stage and in the last.
            return list((self.replicas[0] | self.replicas[-1]).values())
        return list(self.replicas[group].values())

    def groups(self, stages: Iterable[int]) -> list[int]:
        return groups_of(self.layout.partition, stages)

    @property
    def are_replicas_whole(self) -> bool:
        """Whether any one replica has all of its stage's state. Shards and local steps leave each with its own."""
        return not (self.config.local_steps or self.layout.partition.shards)

    def plan(self, group: int, members: Sequence[Member], buckets: int = 0, bucket_size: int = 0) -> pb.ReducePlan:
        each = math.ceil(self.layout.group_sizes[group] / len(members) / (bucket_size or self.config.bucket_size))
        buckets = buckets or max(1, each) * len(members)
        return pb.ReducePlan(group=group, buckets=buckets, members=[member.peer for member in members])

    def has_shards(self, group: int, replicas: Iterable[Member]) -> bool:
        """Whether these replicas have every shard of the group's optimizer state between them."""
        masks = (member.shard_masks.get(group, 0) for member in replicas)
        counts = self.layout.partition.shards
        return not counts or are_all(masks, counts[group])

    def lacks(self, stage: int) -> bool:
        """Whether a stage has no replica, or some shard of its optimizer state is gone."""
        if not self.replicas[stage]:
            return True
        if not self.layout.partition.shards:
            return False
        return not all(self.has_shards(group, self.group_replicas(group)) for group in self.groups([stage]))

    def can_drop(self, member: Member, stages: Sequence[int]) -> bool:
        """Whether replicas that stay have every shard that would go with these stages."""
        remaining = set(member.stages) - set(stages)
        for group in set(self.groups(member.stages)) - set(self.groups(remaining)):
            others = [other for other in self.group_replicas(group) if other is not member]
            if not self.has_shards(group, (other for other in others if not other.history.is_draining)):
                return False
        return True

    @property
    def is_covered(self) -> bool:
        return bool(self.replicas) and not any(map(self.lacks, range(len(self.replicas))))

    def staying(self, stage: int) -> list[Member]:
        return [member for member in self.replicas[stage].values() if not member.history.is_draining]

    def endangered(self) -> list[int]:
        """The stages whose every replica is about to leave."""
        return [s for s, held in enumerate(self.replicas) if held and all(m.history.is_draining for m in held.values())]

    @property
    def is_at_risk(self) -> bool:
        """Whether the leavers would take some stage or shard with them."""
        leavers = (member for member in self.members.values() if member.history.is_draining)
        return bool(self.endangered()) or not all(self.can_drop(member, member.stages) for member in leavers)

    def is_available(self, member: Member) -> bool:
        return not member.history.is_draining and member.history.backoff_until <= self.now

    def back_off(self, member: Member, reason: str) -> None:
        """Give a worker nothing to hold for a while, twice as long each time."""
        seconds = member.history.back_off(self.now)
        self.notice(f"worker {member.id} is set aside for {seconds:.0f} s: {reason}")

    def pace(self, member: Member) -> float:
        history = member.history
        if not history.pace:
            own = sum(member.machine.profile.block_seconds)
            typical = self.layout.model.profiled_seconds
            device_pace = own / typical if own and typical else 1.0
            history.pace = WorkerSpec.of(member.machine, device_pace).as_group(self.layout.model).pace
        return history.pace

    def seconds(self, member: Member, stages: Sequence[int] | None = None) -> float:
        """What a microbatch takes a worker over all that it holds, or would over other stages."""
        machine = member.machine
        stages = member.stages if stages is None else stages
        is_relayed = not member.peer.address
        return microbatch_seconds(
            self.layout, stages, self.pace(member), machine.byte_seconds, machine.round_trip, is_relayed
        )

    def observe(self, member: Member, stage: int, seconds: float) -> None:
        member.history.note_pace(seconds / self.layout.seconds[stage])
