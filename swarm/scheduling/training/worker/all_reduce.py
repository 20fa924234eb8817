"""A worker's part in one attempt at an all-reduce.

Each bucket is summed by its owner (reduce-scatter), who sends the sum to the rest (all-gather). With sharded
optimizer state (ZeRO-1) the sum goes only to the bucket's backup, and the rest get its new weights once the
coordinator has sent `PrepareUpdate`.
"""

import math
from collections.abc import Callable
from fractions import Fraction

from swarm.scheduling.sketches import plus
from swarm.scheduling.training.step.reduce_plan import owner_of
from swarm.scheduling.training.worker.exchange import FragmentExchange
from swarm.scheduling.training.worker.interfaces import Bucket, Parameters, Payload, SquaredNorm, Transport
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb

Key = tuple[int, int]  # This is a group and the number of a bucket.


class AllReduce:
    """Sends, sums and awaits buckets, and reports `Reduced` once it has the whole sum."""

    def __init__(
        self,
        me: str,
        reduce: pb.Reduce,
        parameters: Parameters,
        transport: Transport,
        exchange: FragmentExchange | None = None,
    ) -> None:
        """`exchange` is the one in progress, which the attempt may have to wait for."""
        if reduce.exchange and not (exchange and exchange.id == reduce.exchange):
            raise RuntimeError("told to await an exchange that it has no part in")
        self._exchange = exchange if reduce.exchange else None
        self._me = me
        self._parameters = parameters
        self._transport = transport
        self.attempt = reduce.attempt
        self._resync = reduce.resync
        self._is_traced = reduce.is_traced
        self._plans = {plan.group: plan for plan in reduce.plans}
        self._ranks = {plan.group: [peer.id for peer in plan.members].index(me) for plan in reduce.plans}
        self._moving = {(plan.group, bucket) for plan in reduce.plans for bucket in plan.moving}
        # Each group's buckets before this number may still change in its accumulator.
        self._first_final = {plan.group: plan.buckets for plan in reduce.plans}
        self._unheard: dict[Key, set[str]] = {}  # Each bucket that it has yet to sum lacks these senders.
        self._awaited_sums = set[Key]()
        self._awaited_weights = set[Key]()
        self._is_preparing = False
        self._receipts: dict[tuple[int, str], pb.ReduceSketch] = {}
        self._squared_norms: list[SquaredNorm] = []
        self.shard_masks: dict[int, int] = {}  # It holds these shards if the attempt commits.
        for plan in reduce.plans:
            self._expect(plan)
        parameters.begin_reduce({s.group: s.shares[self._ranks[s.group]] for s in reduce.plans if s.shares})

    @property
    def is_done(self) -> bool:
        if self._exchange and not self._exchange.is_complete:
            return False
        return not (self._unheard or self._awaited_sums or any(self._first_final.values()))

    def _expect(self, plan: pb.ReducePlan) -> None:
        group = plan.group
        rank = self._ranks[plan.group]
        others = {peer.id for peer in plan.members} - {self._me}
        for number in range(plan.buckets):
            is_own = owner_of(plan, number).id == self._me
            is_kept = is_own or not plan.secondaries or plan.secondaries[number] == rank
            if is_own and others:
                self._unheard[group, number] = set(others)
            elif not is_own:
                (self._awaited_sums if is_kept else self._awaited_weights).add((group, number))
            if plan.secondaries:
                self.shard_masks[group] = self.shard_masks.get(group, 0) | is_kept << number

    def _bucket(self, key: Key) -> Bucket:
        return Bucket(*key, self._plans[key[0]].buckets)

    def _others(self, key: Key, with_state: bool) -> list[access.Peer]:
        """Return the other replicas that hold a bucket's optimizer state, or those that do not."""
        plan = self._plans[key[0]]
        rank = self._ranks[key[0]]
        ranks = [*range(rank + 1, len(plan.members)), *range(rank)]
        return [plan.members[n] for n in ranks if (not plan.secondaries or plan.secondaries[key[1]] == n) == with_state]

    def contribute(self, counted: Callable[[int], int], unfinished: Callable[[int], Fraction]) -> None:
        """Contribute the buckets that have become final. Call it at the start, and after each pass.

        For a group, `counted` gives its passes so far, and `unfinished` the share that they may still change.
        """
        for group, plan in sorted(self._plans.items()):
            was_final = self._first_final[group]
            if not was_final or (plan.owed and counted(group) != plan.owed[self._ranks[group]]):
                continue
            first = math.ceil(unfinished(group) * plan.buckets)
            if len(plan.members) > 1:
                self._first_final[group] = min(first, was_final)
                self._scatter(plan, range(first, was_final))
            elif not first:
                self._first_final[group] = 0
                self._sum_alone(group)
            if not first:
                self._report_if_done()

    def _sum_alone(self, group: int) -> None:
        squared_norm = self._parameters.sum_alone(group)
        self._squared_norms.append(squared_norm)
        if self._is_traced:
            self._receipt(group, self._me).squared_norm = self._parameters.total([squared_norm])()

    def _scatter(self, plan: pb.ReducePlan, numbers: range) -> None:
        group = plan.group
        for turn in range(len(numbers)):  # Each starts with another neighbour, so no link is everyone's first.
            number = numbers[(self._ranks[group] + 1 + turn) % len(numbers)]
            key = group, number
            if key not in self._unheard:
                message = pb.Contribution(attempt=self.attempt, group=group, bucket=number, sender=self._me)
                self._transport.send(owner_of(plan, number), message, self._parameters.contribution(self._bucket(key)))
            elif not self._unheard[key]:
                self._finish(key)

    def receive(self, message: pb.Contribution | pb.Sum | pb.Weights, payload: Payload) -> None:
        key = message.group, message.bucket
        if isinstance(message, pb.Contribution):
            self._add(key, message.sender, payload)
            return
        is_sum = isinstance(message, pb.Sum)
        awaited = self._awaited_sums if is_sum else self._awaited_weights
        if key in awaited and message.sender == owner_of(self._plans[message.group], message.bucket).id:
            self._parameters.put_sum(self._bucket(key), payload, is_sum and self._has_state(key))
            self._note_sum(key, message.sender, payload)
            awaited.remove(key)
            if is_sum or self._is_preparing:
                self._report_if_done()

    def note_complete(self, exchange: FragmentExchange) -> None:
        if exchange is self._exchange:
            self._report_if_done()

    def _has_state(self, key: Key) -> bool:
        return self._resync or key in self._moving

    def _add(self, key: Key, sender: str, payload: Payload) -> None:
        if sender in (unheard := self._unheard.get(key, set())):
            is_first = len(unheard) == len(self._plans[key[0]].members) - 1
            self._parameters.add_to_sum(self._bucket(key), payload, is_first)
            unheard.remove(sender)
            self._note_contribution(key, sender, payload)
            if not unheard and key[1] >= self._first_final[key[0]]:
                self._finish(key)
                self._report_if_done()

    def _finish(self, key: Key) -> None:
        total, squared_norm = self._parameters.finish_sum(self._bucket(key), self._has_state(key))
        self._squared_norms.append(squared_norm)
        for peer in self._others(key, with_state=True):
            self._transport.send(
                peer, pb.Sum(attempt=self.attempt, group=key[0], bucket=key[1], sender=self._me), total
            )
        if self._is_traced:
            self._note_contribution(key, self._me, self._parameters.contribution(self._bucket(key)))
            self._note_sum(key, self._me, total)
        del self._unheard[key]

    def prepare_update(self, update: pb.Update) -> None:
        self._is_preparing = True
        for group, plan in self._plans.items():
            for key in ((group, n) for n in range(plan.buckets) if owner_of(plan, n).id == self._me):
                if peers := self._others(key, with_state=False):
                    message = pb.Weights(attempt=self.attempt, group=group, bucket=key[1], sender=self._me)
                    weights = self._parameters.prepare_update(self._bucket(key), update)
                    for peer in peers:
                        self._transport.send(peer, message, weights)
        self._report_if_done()

    def _receipt(self, group: int, sender: str) -> pb.ReduceSketch:
        return self._receipts.setdefault((group, sender), pb.ReduceSketch(group=group, sender=sender))

    def _note_contribution(self, key: Key, sender: str, payload: Payload) -> None:
        if self._is_traced:
            receipt = self._receipt(key[0], sender)
            receipt.contribution[:] = plus(receipt.contribution, self._parameters.sketch(self._bucket(key), payload)[0])

    def _note_sum(self, key: Key, sender: str, payload: Payload) -> None:
        if self._is_traced:
            receipt = self._receipt(key[0], sender)
            sketch, squared = self._parameters.sketch(self._bucket(key), payload)
            receipt.sum[:] = plus(receipt.sum, sketch)
            receipt.squared_norm += squared

    def _report_if_done(self) -> None:
        if not self.is_done or (self._is_preparing and self._awaited_weights):
            return
        reduced = pb.Reduced(attempt=self.attempt, is_prepare=self._is_preparing, receipts=self._receipts.values())
        if self._exchange:
            reduced.update_receipts.extend(self._exchange.receipts())
        squared_norm = self._parameters.total(self._squared_norms)

        def make() -> pb.Reduced:
            reduced.squared_norm = squared_norm()
            return reduced

        self._transport.report_later(make)
