"""Telling a dead worker from a slow one, a lost message from a busy link, and bad luck from a crash loop."""

from swarm.scheduling.decisions import Failed
from swarm.scheduling.heartbeats import Heartbeats
from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.wire import swarm_pb2 as pb

_MAX_PATIENCE = 8.0
_MAX_STALL_SECONDS = 60.0
_SLOW_JOB = 20  # A job is stuck only after this many times its usual time.


class FailureDetector:
    """Watches heartbeats, activity and the count of failures. It owns each worker's `patience`."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._heartbeats = Heartbeats(cluster.config.silence)
        self._activities: dict[Member, int] = {}
        self._active_at = 0.0
        self._stalls = 0
        self._stalled_since = 0.0
        self._failures = 0
        self._last_cause = "none known"
        self._most_workers = cluster.config.workers
        self._furthest_step = 0
        self._rollbacks = 0
        self._broken_links: dict[tuple[Member, Member], None] = {}

    # Dead and stuck workers.

    def joined(self, member: Member) -> None:
        self.heard(member)
        self._most_workers = max(self._most_workers, len(self._cluster.members))

    def heard(self, member: Member) -> None:
        self._heartbeats.heard(member.id, self._cluster.now)

    def left(self, member: Member) -> None:
        self._heartbeats.forget(member.id)
        self._activities.pop(member, None)
        self.note_activity()

    def silent(self) -> list[tuple[Member, float]]:
        """Return the workers to give up on, with their seconds of silence. Call it several times a second."""
        members = self._cluster.members
        now = self._cluster.now
        if self._heartbeats.stood_still(now):
            self.note_activity()
        silences = self._heartbeats.silent(now, lambda worker: members[worker].history.patience)
        for worker in silences:  # If it comes back, it was only slow to be heard.
            history = members[worker].history
            history.patience = min(2 * history.patience, _MAX_PATIENCE)
        return [(members[worker], seconds) for worker, seconds in silences.items()]

    def is_hung(self, member: Member, beat: pb.Heartbeat) -> bool:
        cluster = self._cluster
        if beat.activity != self._activities.get(member, 0) or beat.busy_seconds:
            self._activities[member] = beat.activity
            self.note_activity()
        if not member.stages:
            return beat.busy_seconds > cluster.config.wait
        return beat.busy_seconds > max(cluster.config.hang, _SLOW_JOB * cluster.seconds(member))

    # Lost messages.

    def note_activity(self) -> None:
        self._active_at = self._cluster.now

    def note_broken_link(self, sender: Member, receiver: Member) -> None:
        """The user hears of it at the next commit, if both are still there. Mostly the receiver has just died."""
        self._broken_links[sender, receiver] = None

    def has_stalled(self) -> bool:
        """Whether nobody has computed or received anything for a while, so that whatever is awaited was lost."""
        cluster = self._cluster
        limit = (cluster.config.silence + 1) * 2 ** min(self._stalls, 10)
        if cluster.now - self._active_at <= min(limit, _MAX_STALL_SECONDS):
            return False
        if not self._stalls:
            self._stalled_since = cluster.now
        self._stalls += 1
        self.note_activity()
        if cluster.now - self._stalled_since > cluster.config.wait:
            reason = "the workers answer, but what they send each other does not arrive"
            cluster.decisions.append(Failed(reason, can_checkpoint=True))
        return True

    # Crash loops.

    def member_failed(self, member: Member, cause: str) -> None:
        """Volunteers that keep failing are sent away, but only the fleet's failures can end the run."""
        if not member.is_volunteer:
            self.failed(cause)

    def failed(self, cause: str) -> None:
        """A worker raised an error or died. Three such for each worker, with no commit between, end the run."""
        self._failures += 1
        self._last_cause = cause
        if self._failures == 3 * max(2, self._most_workers):
            reason = f"workers failed {self._failures} times with no step between; the last: {cause}"
            self._cluster.decisions.append(Failed(reason, can_checkpoint=True))

    def rolled_back(self) -> None:
        self._rollbacks += 1
        if self._rollbacks == self._cluster.config.max_rollbacks:
            reason = f"{self._rollbacks} rollbacks without getting past step {self._furthest_step}"
            self._cluster.decisions.append(Failed(f"{reason}; the last failure: {self._last_cause}"))

    def scored_ahead(self) -> None:
        """The starting model may score for hours before the first step, and each pass of that is progress."""
        self._stalls = 0
        self._failures = 0
        self._rollbacks = 0

    def committed(self) -> None:
        cluster = self._cluster
        self._stalls = 0
        self._failures = 0
        for sender, receiver in self._broken_links:
            if all(cluster.members.get(member.id) is member for member in (sender, receiver)):
                cluster.notice(f"worker {sender.id} lost its link to {receiver.id} and sends through the coordinator")
        self._broken_links.clear()
        if cluster.state.progress.step > self._furthest_step:
            self._furthest_step = cluster.state.progress.step
            self._rollbacks = 0
        for member in cluster.members.values():
            member.history.patience = max(1.0, 0.9 * member.history.patience)
