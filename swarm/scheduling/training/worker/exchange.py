"""A worker's part in one exchange of sparse updates. scheduling/training/step/streaming.py has the protocol."""

import hashlib
from collections.abc import Iterator, Mapping

from swarm.scheduling.training.worker.interfaces import Bucket, Comparison, MalformedMessage, SparseUpdates, Transport
from swarm.wire import swarm_pb2 as pb


def merge_bucket(
    sparse: SparseUpdates, bucket: Bucket, merge: pb.Merge, data: Mapping[str, bytes], me: str | None = None
) -> None:
    """Merge one bucket. `data` has the updates by sender. A joiner sent none, and does not name itself."""
    if any(term.sender not in data for term in merge.terms):
        raise MalformedMessage("a merge without its updates")
    updates = [(data[term.sender], term.share * term.scale) for term in merge.terms]
    sent = next(((data[me], term.scale) for term in merge.terms if term.sender == me), None)
    sparse.merge(bucket, updates, sent)


class FragmentExchange:
    """Sends this replica's update of a fragment to the others, and keeps theirs until a commit merges them."""

    def __init__(self, me: str, command: pb.Exchange, sparse: SparseUpdates, transport: Transport) -> None:
        self.id = command.exchange
        self._me = me
        self._sparse = sparse
        self._is_checked = command.is_checked
        self._plans = {plan.group: plan for plan in command.plans}
        self._senders = {plan.group: {peer.id for peer in plan.members} for plan in command.plans}
        self._data: dict[Bucket, dict[str, bytes]] = {}  # Each bucket has the updates by sender.
        self._comparisons: dict[tuple[Bucket, str], Comparison] = {}
        self._missing = 0
        for plan in command.plans:
            for number in range(command.fragment, plan.buckets, command.fragments):
                self._send(Bucket(plan.group, number, plan.buckets), transport)

    def _send(self, bucket: Bucket, transport: Transport) -> None:
        members = self._plans[bucket.group].members
        data = self._sparse.encode(bucket)
        self._data[bucket] = {}
        self._missing += len(members)
        self._keep(bucket, self._me, data)
        message = pb.SparseUpdate(
            exchange=self.id, group=bucket.group, bucket=bucket.number, sender=self._me, data=data
        )
        for peer in members:
            if peer.id != self._me:
                transport.send(peer, message, None)

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def receive(self, message: pb.SparseUpdate) -> bool:
        """Keep another replica's update. Return whether it was the last one missing."""
        plan = self._plans.get(message.group)
        if plan is None or message.sender not in self._senders[message.group]:
            return False
        bucket = Bucket(message.group, message.bucket, plan.buckets)
        if bucket not in self._data or message.sender in self._data[bucket]:
            return False
        self._keep(bucket, message.sender, message.data)
        return self.is_complete

    def _keep(self, bucket: Bucket, sender: str, data: bytes) -> None:
        if self._is_checked:
            self._comparisons[bucket, sender] = self._sparse.compare(bucket, data)
        else:
            self._sparse.check(bucket, data)
        self._data[bucket][sender] = data
        self._missing -= 1

    def receipts(self) -> Iterator[pb.UpdateReceipt]:
        """Describe what each replica sent, this one included, if the exchange is checked."""
        if not self._is_checked:
            return
        for group, plan in self._plans.items():
            buckets = [bucket for bucket in self._data if bucket.group == group]
            for peer in plan.members:
                digest = hashlib.sha256(b"".join(self._data[bucket][peer.id] for bucket in buckets)).digest()
                whole = Comparison.total(self._comparisons[bucket, peer.id] for bucket in buckets)
                yield pb.UpdateReceipt(group=group, sender=peer.id, sha256=digest, norm=whole.norm, cosine=whole.cosine)

    def updates_of(self, bucket: Bucket) -> Mapping[str, bytes]:
        """Return a bucket's updates by sender. One outside the fragment has none."""
        return self._data.get(bucket, {})

    def merge(self, update: pb.Update) -> None:
        for bucket, data in self._data.items():
            merge_bucket(self._sparse, bucket, update.merges[bucket.group], data, self._me)
