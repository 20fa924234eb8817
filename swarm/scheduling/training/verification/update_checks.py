"""The checks of volunteers in sparse local steps, where no two replicas have the same weights to repeat work on.

Each replica reports a digest of every update that it got, the update's norm, and its cosine with the replica's own
drift. A fleet worker's word counts wherever there is one.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.verification.blame import FaultAttribution
from swarm.wire import swarm_pb2 as pb

NORM_BOUND = 2.0  # A volunteer's update is scaled down to this many times the reference norm.
OPPOSED = -0.02  # An update whose cosine is below this is left out.
MAX_OPPOSED = 12  # A volunteer is removed once this many of its updates in a row were left out...
MAX_NOT_FINITE = 3  # ...or this many of its gradients in a row were not finite.

_Receipts = Mapping[tuple[str, Member], pb.UpdateReceipt]  # by sender and receiver


def _trusted(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if not member.is_volunteer]


def _describe_the_same(a: pb.UpdateReceipt, b: pb.UpdateReceipt) -> bool:
    return a.sha256 == b.sha256 and math.isclose(a.norm, b.norm, rel_tol=1e-6)


class UpdateChecker:
    """Bounds and compares volunteers' updates, and counts how often each has failed in a row."""

    def __init__(self, cluster: ClusterState, blame: FaultAttribution) -> None:
        self._cluster = cluster
        self._blame = blame
        self._opposed = Counter[tuple[str, int]]()  # by worker and group
        self._not_finite = Counter[str]()

    def scales(
        self, group: int, members: Sequence[Member], trained: Sequence[Member], reports: Mapping[Member, pb.Reduced]
    ) -> dict[Member, float]:
        """Return the factor for the update of each volunteer among those that have `trained` in this turn."""
        receipts = {
            (receipt.sender, member): receipt
            for member in members
            for receipt in reports[member].update_receipts
            if receipt.group == group
        }
        if len(members) < 2 or not self._are_alike(members, receipts) or not trained:
            return {}
        norms = {member: self._norm(member, members, receipts) for member in trained}
        trusted_norms = [norms[member] for member in _trusted(trained)]
        bound = NORM_BOUND * (max(trusted_norms) if trusted_norms else statistics.median_low(norms.values()))
        scales = {}
        for member in trained:
            if not member.is_volunteer:
                continue
            if self._is_opposed(member, trained, receipts):
                scales[member] = 0.0
                self._note_opposed(member, group)
            else:
                scales[member] = bound / norms[member] if norms[member] > bound else 1.0
                del self._opposed[member.id, group]
        return scales

    def _are_alike(self, members: Sequence[Member], receipts: _Receipts) -> bool:
        """Check that every replica has the very bytes that their sender has. Otherwise the anchors would part."""
        for sender in members:
            sent = receipts.get((sender.id, sender))
            for receiver in members:
                received = receipts.get((sender.id, receiver))
                if received is None:
                    self._blame.blame(receiver, "it did not say what updates it has")
                    return False
                if sent is not None and not _describe_the_same(sent, received):
                    self._blame.record_mismatch(sender, receiver, "the update that one sent the other")
        return not self._blame.has_findings

    def _norm(self, sender: Member, members: Sequence[Member], receipts: _Receipts) -> float:
        witnesses = _trusted(members) or [member for member in members if member is not sender]
        return statistics.median_low(receipts[sender.id, witness].norm for witness in witnesses)

    def _is_opposed(self, sender: Member, trained: Sequence[Member], receipts: _Receipts) -> bool:
        """Two volunteers that are opposed to each other cannot be told apart, so it takes a third."""
        others = [member for member in trained if member is not sender]
        if not _trusted(others) and len(others) < 2:
            return False
        cosines = [receipts[sender.id, witness].cosine for witness in _trusted(others) or others]
        return statistics.median_high(cosines) < OPPOSED

    def _note_opposed(self, member: Member, group: int) -> None:
        self._opposed[member.id, group] += 1
        if self._opposed[member.id, group] >= MAX_OPPOSED:
            del self._opposed[member.id, group]
            self._blame.blame(member, "its updates keep pointing against the other replicas'")

    def spoilt_pipelines(self, norms: Sequence[tuple[Sequence[Member], float]]) -> list[Sequence[Member]]:
        """Given each pipeline's workers and gradient norm, return those that skip the step by themselves.

        These have a volunteer and a gradient that is not finite, while another pipeline's is.
        """
        cluster = self._cluster
        may_overflow = cluster.state.progress.loss_scale > 1
        if not cluster.config.check_rate or may_overflow or not any(math.isfinite(norm) for _, norm in norms):
            return []
        spoilt = []
        for workers, norm in norms:
            volunteers = [member for member in workers if member.is_volunteer]
            if math.isfinite(norm):
                for member in volunteers:
                    del self._not_finite[member.id]
            elif volunteers:
                spoilt.append(workers)
                self._note_not_finite(volunteers)
        return spoilt

    def _note_not_finite(self, volunteers: Sequence[Member]) -> None:
        """Any volunteer of a pipeline may have spoilt it, so only one that is alone is removed."""
        names = " and ".join(member.id for member in volunteers)
        self._cluster.notice(f"the pipeline of {names} skips a step: its gradient is not finite")
        if len(volunteers) > 1:
            return
        (member,) = volunteers
        self._not_finite[member.id] += 1
        if self._not_finite[member.id] >= MAX_NOT_FINITE:
            del self._not_finite[member.id]
            self._blame.blame(member, "its gradients keep being not finite")
