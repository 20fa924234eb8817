"""When to take a checkpoint, and who writes which part. One is written at a time, while training goes on."""

import copy
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from swarm.scheduling.decisions import Failed, Publish
from swarm.scheduling.training.checkpoint_interval import CheckpointInterval
from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.step.optimizer_shards import ShardAssignment, assign_shards, state_file, to_bytes
from swarm.wire import swarm_pb2 as pb
from swarm.wire.sizes import FP32_BYTES

# Training waits for writes that take less than this, so that a quick store gets exactly the steps asked for.
_QUICK_WRITE_SECONDS = 2.0
_AT_RISK_SECONDS = 120.0  # This much unsaved work is worth an extra checkpoint
_MAX_RETRY_SECONDS = 60.0
_FINAL_TRIES = 8  # These take about a minute.
_STUCK_TRIES = 3  # A write that never returns counts for this many of them.
_SLOW_WRITE = 5  # A write is stuck after this many times the last one's time or, if it is the first, below this speed.
_SLOWEST_BYTES_PER_SECOND = 2e6


@dataclass
class _Save:
    id: int
    progress: pb.Progress
    started_at: float
    deadline: float  # A write that is not done by then counts as stuck. Progress puts it off.
    writers: set[Member]
    chunks: dict[Member, int] = field(default_factory=dict)  # Each writer's count in its last heartbeat.
    shards: list[pb.Shard] = field(default_factory=list)


class CheckpointScheduler:
    """Owns the saved step and the save in progress."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self.saved_step = 0
        self._last_write_seconds = 0.0
        self._interval = CheckpointInterval()
        self._started_at = cluster.now
        self._current: _Save | None = None
        self._due_step: int | None = None
        self._failures = 0
        self._retry_at = 0.0
        self._tries_left = math.inf

    def found(self, step: int) -> None:
        """The store's newest good checkpoint is of this step."""
        self.saved_step = step

    def reset(self, is_from_backup: bool) -> None:
        """Start afresh, with weights that are restored or adopted. A backup's are no newer on the store for that."""
        if not is_from_backup or not self._interval.has_begun:
            self._started_at = self._cluster.now
        if not is_from_backup and self._interval.has_begun:
            self._interval.note_rollback()
        self._interval.note_pause()
        step = self._cluster.state.progress.step
        is_owed = self.is_writing or self._due_step is not None or self._is_milestone(step)
        self._due_step = step if is_from_backup and is_owed and step > self.saved_step else None
        self._current = None
        self._failures = 0
        self._retry_at = 0.0
        self._tries_left = math.inf

    @property
    def is_current(self) -> bool:
        """Whether the newest commit is safely stored."""
        return self.saved_step == self._cluster.state.progress.step

    @property
    def is_writing(self) -> bool:
        return self._current is not None

    def involves(self, member: Member) -> bool:
        return self._current is not None and member in self._current.writers

    def _is_milestone(self, step: int) -> bool:
        every = self._cluster.config.milestone_every
        return bool(every and step % every == 0)

    def is_due(self, step: int) -> bool:
        every = self._cluster.config.save_every
        seconds = self._cluster.config.save_seconds
        if self._cluster.config.is_saving_auto:
            seconds = min(seconds or math.inf, self._interval.seconds(self._last_write_seconds))
        by_time = seconds and self._cluster.now - self._started_at >= seconds
        return bool(by_time or (every and step % every == 0) or self._is_milestone(step))

    def stepped(self) -> None:
        step = self._cluster.state.progress.step
        self._interval.note_step(self._cluster.now)
        if self._due_step == step - 1 and self._current:
            self._cluster.notice(f"the checkpoint of step {step - 1} is put off: the one before is still being written")
        if (self._due_step is None and self.is_due(step)) or self._is_milestone(step):
            self._due_step = step

    def holding_up(self) -> str | None:
        """Why no commit may be made now, if so: it would replace weights that are waiting to be saved."""
        step = self._cluster.state.progress.step
        save = self._current
        if self._due_step != step or save is None:
            return None
        is_quick = max(self._cluster.now - save.started_at, self._last_write_seconds) < _QUICK_WRITE_SECONDS
        is_worth_it = self._is_milestone(step) or is_quick
        return f"the checkpoint of step {save.progress.step} to be written" if is_worth_it else None

    def note_loss(self) -> None:
        self._interval.note_loss()

    def note_exposure(self) -> None:
        """A loss has left a stage with one replica. Losses come in bursts, and the next may cause a rollback."""
        if self._due_step is None and not self.is_current and self._cluster.now - self._started_at > _AT_RISK_SECONDS:
            self._due_step = self._cluster.state.progress.step

    def note_deleted(self) -> None:
        """The newest checkpoint is gone, and the whole run may be at risk. So the next is due at once."""
        self.saved_step = 0
        if self._due_step is None and self._current is None and not self.is_current:
            self._due_step = self._cluster.state.progress.step

    def request(self) -> bool:
        """Make a checkpoint of the newest commit due, and return whether that changed anything."""
        if self.is_current or self._current or self._due_step is not None:
            return False
        self._due_step = self._cluster.state.progress.step
        return True

    def make_final(self) -> None:
        """From now on, only a few more failures are put up with."""
        self._tries_left = _FINAL_TRIES
        self._failures = 0
        self._retry_at = 0.0

    def would_start(self, is_urgent: bool) -> bool:
        is_wanted = (is_urgent or self._due_step is not None) and not self.is_current
        return is_wanted and not self._current and self._cluster.now >= self._retry_at and self._cluster.is_covered

    def review(self, is_urgent: bool) -> None:
        if self._current and self._cluster.now > self._current.deadline:
            self._tries_left -= _STUCK_TRIES - 1
            self._fail(f"its write has not returned after {self._cluster.now - self._current.started_at:.0f} s")
        if self.would_start(is_urgent) and not self._cluster.state.progress.has_diverged:
            self._start()

    def _start(self) -> None:
        cluster = self._cluster
        parts: dict[Member, list[str]] = defaultdict(list)
        shard_masks: dict[Member, dict[int, int]] = defaultdict(dict)
        written = Counter[Member]()
        missed = 0
        for group, group_parts in enumerate(cluster.layout.group_parts):
            for part in sorted(group_parts, key=lambda part: -part.size):
                writer = self._choose_writer(group, written)
                parts[writer].append(part.name)
                written[writer] += part.size
                missed = max(missed, cluster.missed(writer, group))
            for number, (writer, mask) in enumerate(self._primary_masks(group).items()):
                shard_masks[writer][group] = mask
                parts[writer] += [state_file(part.name, number) for part in group_parts]
        progress = copy.copy(cluster.state.progress)
        progress.updates -= missed  # State that is younger than its count would take steps several times too long.
        save = self._current = _Save(cluster.serial(), progress, cluster.now, self._deadline(written), set(parts))
        self._interval.note_write()
        self._due_step = None
        self._started_at = cluster.now
        for writer, names in parts.items():
            masks = to_bytes(shard_masks[writer])
            cluster.send(writer, pb.Save(save=save.id, step=progress.step, parts=names, shard_masks=masks))

    def _deadline(self, written: Counter[Member]) -> float:
        config = self._cluster.config
        most_bytes = FP32_BYTES * config.state_rows * max(written.values(), default=0)
        expected = _SLOW_WRITE * self._last_write_seconds or most_bytes / _SLOWEST_BYTES_PER_SECOND
        return self._after(max(config.hang, expected))

    def _after(self, seconds: float) -> float:
        """Each failure in a row doubles the patience."""
        return self._cluster.now + seconds * 2 ** min(self._failures, 4)

    def heard(self, member: Member, beat: pb.Heartbeat) -> None:
        """A write that moves on is slow and not stuck, however long it takes."""
        save = self._current
        if save is None or member not in save.writers:
            return
        if beat.saved_chunks > save.chunks.get(member, beat.saved_chunks):
            save.deadline = max(save.deadline, self._after(self._cluster.config.hang))
        save.chunks[member] = beat.saved_chunks

    def _choose_writer(self, group: int, written: Counter[Member]) -> Member:
        cluster = self._cluster

        def unsuitability(member: Member) -> tuple[bool, int, bool, bool, int]:
            missed = cluster.missed(member, group)
            return cluster.is_doubted(member), missed, member.is_volunteer, member.history.is_draining, written[member]

        return min(cluster.group_replicas(group), key=unsuitability)

    def _primary_masks(self, group: int) -> dict[Member, int]:
        """With sharded optimizer state, each shard's primary writes it."""
        cluster = self._cluster
        if not cluster.layout.partition.shards:
            return {}
        assignment = assign_shards(cluster, group, {member: member.stages for member in cluster.group_replicas(group)})
        return ShardAssignment(assignment.primaries, assignment.primaries).masks() if assignment else {}

    def saved(self, member: Member, report: pb.Saved) -> None:
        save = self._current
        if save is None or save.id != report.save or member not in save.writers:
            return
        if report.error:
            self._fail(report.error)
            return
        save.writers.remove(member)
        save.shards += report.shards
        if not save.writers:
            shards = sorted(save.shards, key=lambda shard: shard.part)
            self._cluster.decisions.append(Publish(save.id, save.progress, shards))

    def published(self, save: int, error: str) -> None:
        if self._current is None or self._current.id != save:
            return
        if error:
            self._fail(error)
        else:
            self.saved_step = self._current.progress.step
            self._last_write_seconds = self._cluster.now - self._current.started_at
            self._interval.note_written()
            self._current = None
            self._failures = 0

    def lose(self, member: Member) -> None:
        if self.involves(member):
            self._retake()

    def _retake(self) -> None:
        assert self._current
        self._due_step = self._due_step or self._current.progress.step
        self._current = None

    def _fail(self, error: str) -> None:
        assert self._current
        delay = min(0.5 * 2 ** min(self._failures, 10), _MAX_RETRY_SECONDS)
        self._cluster.notice(
            f"the checkpoint of step {self._current.progress.step} failed and will be retaken: {error}"
        )
        self._failures += 1
        self._retry_at = self._cluster.now + delay
        self._retake()
        self._tries_left -= 1
        if self._tries_left <= 0:
            lost = f"the steps after {self.saved_step} are not saved"
            self._cluster.decisions.append(Failed(f"the last checkpoint cannot be written, so {lost}: {error}"))
