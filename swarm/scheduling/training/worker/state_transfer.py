"""A worker's part in a state transfer, at either end."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from swarm.scheduling.sketches import Sketch, plus
from swarm.scheduling.training.state_transfer import MAX_LOG
from swarm.scheduling.training.step.reduce_plan import owner_of
from swarm.scheduling.training.worker.exchange import FragmentExchange, merge_bucket
from swarm.scheduling.training.worker.interfaces import Bucket, MalformedMessage, Parameters, Payload, Transport
from swarm.wire import swarm_pb2 as pb


def _buckets(plans: Iterable[pb.ReducePlan]) -> Iterator[tuple[Bucket, pb.ReducePlan]]:
    return ((Bucket(plan.group, n, plan.buckets), plan) for plan in plans for n in range(plan.buckets))


class _Shares:
    """Sketches of each donor's share of the state, at one commit."""

    def __init__(self) -> None:
        self._sketches: dict[tuple[int, int], Sketch] = defaultdict(list)

    def add(self, bucket: Bucket, plan: pb.ReducePlan, sketch: Sketch) -> None:
        key = bucket.group, bucket.number % len(plan.members)
        self._sketches[key] = plus(self._sketches[key], sketch)

    def report(self, transfer: int, commit: int) -> pb.StateSketches:
        shares = [
            pb.DonorSketch(group=group, donor=rank, sketch=sketch) for (group, rank), sketch in self._sketches.items()
        ]
        return pb.StateSketches(transfer=transfer, commit=commit, shares=shares)


class StateSender:
    """A donor's end of a transfer. A worker that is not among a plan's members is only a witness to it."""

    def __init__(
        self, me: str, command: pb.SendState, commit: int, parameters: Parameters, transport: Transport
    ) -> None:
        self._me = me
        self._command = command
        self._parameters = parameters
        self._transport = transport
        self._own = [bucket for bucket, plan in _buckets(command.plans) if owner_of(plan, bucket.number).id == me]
        for bucket in self._own:
            message = pb.StateBucket(transfer=command.transfer, group=bucket.group, bucket=bucket.number, sender=me)
            transport.send(command.joiner, message, parameters.copy_state(bucket))
        self.report_sketches(commit)

    def pass_on(self, update: pb.Update, merged: FragmentExchange | None = None) -> None:
        """Forward an update. Call it before applying it, which uses up the sum, or with sharded state afterwards."""
        if update.exchange:  # In sparse local steps, the joiner follows the merges and not the donor's inner steps.
            update = copy.copy(update)
            update.skip = True
        for bucket in self._own:
            message = pb.UpdateBucket(
                transfer=self._command.transfer,
                group=bucket.group,
                bucket=bucket.number,
                update=update,
                sender=self._me,
                sparse_updates=merged.updates_of(bucket) if merged else None,
            )
            self._transport.send(
                self._command.joiner, message, None if update.skip else self._parameters.copy_sum(bucket)
            )

    def report_sketches(self, commit: int) -> None:
        if seed := self._command.seed:
            shares = _Shares()
            for bucket, plan in _buckets(self._command.plans):
                shares.add(bucket, plan, self._parameters.sketch_state(bucket, seed))
            self._transport.report(shares.report(self._command.transfer, commit))


class StateReceiver:
    """The joiner's end. With an elementwise optimizer each bucket catches up by itself, as its updates come."""

    def __init__(self, receive: pb.ReceiveState, parameters: Parameters, transport: Transport) -> None:
        self._parameters = parameters
        self._transport = transport
        self.transfer = receive.transfer
        self._first_commit = receive.commit
        self._seed = receive.seed
        self._plans = {plan.group: plan for plan in receive.plans}
        self.groups = list(self._plans)
        self._commits = dict.fromkeys((bucket for bucket, _ in _buckets(receive.plans)), 0)
        self._early: dict[tuple[Bucket, int], tuple[pb.UpdateBucket, Payload]] = {}
        self._reached: Counter[int] = Counter()
        self._shares: dict[int, _Shares] = defaultdict(_Shares)
        self.commit = 0  # Every bucket has reached this one.
        parameters.allocate(receive.partition, self.groups)

    def receive(self, message: pb.StateBucket | pb.UpdateBucket, payload: Payload) -> None:
        plan = self._plans.get(message.group)
        if plan is None or message.bucket >= plan.buckets or message.sender != owner_of(plan, message.bucket).id:
            return
        bucket = Bucket(message.group, message.bucket, plan.buckets)
        if isinstance(message, pb.UpdateBucket):
            if len(self._early) > MAX_LOG * len(self._commits):
                raise MalformedMessage("updates that follow from nothing")
            if message.update.commit > max(self._commits[bucket], message.update.base):
                self._early[bucket, message.update.base] = message, payload
        elif not self._commits[bucket]:
            self._parameters.put_state(bucket, payload)
            self._advance(bucket, self._first_commit)
        buckets = [bucket] if self._parameters.is_elementwise else [p for p in self._commits if p.group == bucket.group]
        while (at := self._commits[bucket]) and all(
            (each, at) in self._early and self._commits[each] == at for each in buckets
        ):
            for each in buckets:
                self._apply(each, *self._early.pop((each, at)))

    def _apply(self, bucket: Bucket, message: pb.UpdateBucket, gradient: Payload) -> None:
        update = message.update
        self._parameters.apply_bucket(bucket, update, gradient)
        if message.sparse_updates:
            merge_bucket(self._parameters.sparse, bucket, update.merges[bucket.group], message.sparse_updates)
        self._advance(bucket, update.commit)

    def _advance(self, bucket: Bucket, commit: int) -> None:
        self._commits[bucket] = commit
        self._reached[commit] += 1
        if self._seed:
            self._shares[commit].add(
                bucket, self._plans[bucket.group], self._parameters.sketch_state(bucket, self._seed)
            )
        if self._reached[commit] == len(self._commits):
            self.commit = commit
            if self._seed:
                self._transport.report(self._shares.pop(commit).report(self.transfer, commit))
            self._transport.report(pb.Loaded(commit=commit, transfer=self.transfer))
