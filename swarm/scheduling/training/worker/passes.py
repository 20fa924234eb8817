"""A worker's microbatches within one step: which pass runs next, and that each counts once.

The backward pass is split, as in zero-bubble pipeline schedules. The input's gradient comes first, since the previous
stage waits for it. The weights' gradients wait for a gap in the pipeline, and are computed a part at a time.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from swarm.scheduling.training.planning.layout import groups_of
from swarm.scheduling.training.worker.interfaces import (
    Engine,
    Later,
    Measurement,
    PassResult,
    Payload,
    Transport,
    WeightPass,
)
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb

Pair = tuple[int, int]  # This is a microbatch and a stage.


@dataclass(eq=False)
class _WaitingPass:
    """A forward pass whose input is here, or a backward pass whose gradient is."""

    route: pb.Forward
    payload: Payload
    forward: PassResult | None = None  # It is set for a backward pass.

    @property
    def order(self) -> tuple[bool, int, int]:
        """Backward passes go first, then later stages, then the oldest route."""
        return self.forward is None, -self.route.stage, self.route.route


@dataclass(eq=False)
class _DeferredWeights:
    """A microbatch that counts here, but whose weight gradients are not all accumulated yet."""

    route: pb.Forward
    weight_pass: WeightPass
    unfinished: Fraction
    measurements: list[Later[Measurement]]


@dataclass(eq=False)
class Job:
    """One call of the engine. `compute` touches nothing of the protocol's, so messages may be handled meanwhile."""

    compute: Callable[[], Any]
    conclude: Callable[[Any], None]
    sender: str = ""  # Its input came from this worker.
    is_exclusive: bool = False  # It borrows the reduce buffer, so no bucket may be summed meanwhile.
    result: Any = field(default=None, repr=False)
    error: Exception | None = None

    def run(self) -> None:
        try:
            self.result = self.compute()
        except Exception as error:
            self.error = error


class PassQueue:
    """Everything here is void when the worker's accumulators are."""

    def __init__(self, me: str, engine: Engine, transport: Transport) -> None:
        self._me = me
        self._engine = engine
        self._transport = transport
        self._counted: set[Pair] = set()
        self._counted_by_stage = Counter[int]()
        self._seen: dict[Pair, int] = {}  # Routes up to this number are refused.
        self._waiting: dict[Pair, _WaitingPass] = {}
        self._saved: dict[Pair, tuple[pb.Forward, PassResult]] = {}  # These wait for their gradient.
        self._deferred: list[_DeferredWeights] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._deferred)

    def counted(self, partition: pb.Partition, group: int) -> int:
        """Count the passes that have added, or are adding, to a group's accumulator."""
        counts = self._counted_by_stage.items()
        return sum(count for stage, count in counts if group in groups_of(partition, [stage]))

    def unfinished(self, group: int) -> Fraction:
        """Return the share of a group, from its start, that deferred weight gradients may still change."""
        return max((each.unfinished for each in self._deferred if each.route.stage == group), default=Fraction(0))

    # Arrivals.

    def add_forward(self, route: pb.Forward, hidden: Payload) -> None:
        pair = route.microbatch, route.stage
        if route.route > self._seen.get(pair, 0):
            self._seen[pair] = route.route
            self._saved.pop(pair, None)
            self._waiting[pair] = _WaitingPass(route, hidden)

    def add_backward(self, backward: pb.Backward, gradient: Payload) -> None:
        pair = backward.microbatch, backward.stage
        if pair not in self._saved:
            return
        route, forward = self._saved[pair]
        if route.route == backward.route and route.hops[backward.stage + 1].peer.id == backward.sender:
            del self._saved[pair]
            self._waiting[pair] = _WaitingPass(route, gradient, forward)

    def release(self, release: pb.Release) -> None:
        """Give up a microbatch unless it is started, and refuse its routes up to the one named."""
        pair = release.microbatch, release.stage
        waiting = self._waiting.get(pair)
        is_started = pair in self._counted or pair in self._saved or (waiting and waiting.forward is not None)
        if not is_started and self._seen.get(pair, 0) <= release.route:
            self._seen[pair] = release.route
            self._waiting.pop(pair, None)
            self._transport.report(pb.Released(microbatch=release.microbatch, stage=release.stage, route=release.route))

    def drop_checks_before(self, serial: int) -> None:
        """A spot check that is older than an all-reduce must not write to its buffer."""
        for pair, waiting in list(self._waiting.items()):
            if waiting.route.is_check and waiting.route.route < serial:
                del self._waiting[pair]

    # Choosing the next job.

    def next_job(self, is_reducing: bool, on_local: Callable[[Any, Payload], None]) -> Job | None:
        """`on_local` takes what one of this worker's stages hands to another."""
        waiting = min(self._waiting.values(), key=lambda each: each.order, default=None)
        if waiting is None:
            if is_reducing and not self._saved:
                # Going through all microbatches a layer at a time finishes the first buckets soonest.
                deferred = max(self._deferred, key=lambda each: each.unfinished, default=None)
            else:
                deferred = next(iter(self._deferred), None)
        elif waiting.forward is None:
            deferred = self._overdue_weights(waiting.route)
        else:
            deferred = None
        if deferred:
            # Parts let an arriving pass or a finished bucket go sooner. An overdue weight pass has no gap to fit into.
            return self._weights_job(deferred, is_whole=waiting is not None)
        if waiting:
            del self._waiting[waiting.route.microbatch, waiting.route.stage]
            return self._pass_job(waiting, on_local)
        return None

    def _overdue_weights(self, forward: pb.Forward) -> _DeferredWeights | None:
        """Return the weight pass that must free its activations before this forward pass may start, if any."""
        own = [each for each in self._deferred if each.route.stage == forward.stage]
        # A stage's tail has to last until the last gradient reaches the first stage, which takes a pass for each hop.
        if len(own) > forward.stage:
            return own[0]
        if self._deferred and not self._engine.has_room(forward):
            return self._deferred[0]
        return None

    def _is_uncounted(self, pair: Pair) -> bool:
        return pair not in self._counted

    # Forward and backward passes.

    def _pass_job(self, waiting: _WaitingPass, on_local: Callable[[Any, Payload], None]) -> Job:
        engine = self._engine
        route = waiting.route
        forward = waiting.forward
        goes_back = route.stage >= route.first_backward
        add = goes_back and not route.is_check and self._is_uncounted((route.microbatch, route.stage))
        is_last = route.stage == len(route.hops) - 1
        # Without a pipeline, only the last microbatch gains by a split: the all-reduce overlaps its weight pass.
        may_defer = add and (len(route.hops) > 1 or not self._waiting)

        def compute() -> PassResult:
            if forward is not None:
                return engine.backward(forward.saved, waiting.payload, add, may_defer)
            if is_last:
                return engine.last_stage(route, waiting.payload, goes_back, add, may_defer)
            return engine.forward(route, waiting.payload, keep=goes_back)

        def conclude(result: PassResult) -> None:
            if forward is None and not is_last:
                self._after_forward(route, result, on_local)
            else:
                self._after_backward(route, forward, result, add, on_local)

        sender = route.hops[route.stage + 1 if forward else route.stage - 1].peer.id
        return Job(compute, conclude, sender, is_exclusive=route.is_traced)

    def _after_forward(self, route: pb.Forward, result: PassResult, on_local: Callable[[Any, Payload], None]) -> None:
        if route.stage >= route.first_backward:
            self._saved[route.microbatch, route.stage] = route, result._replace(payload=None)
        onward = pb.Forward()
        onward.CopyFrom(route)
        onward.stage += 1
        self._hand_on(route.hops[onward.stage].peer, onward, result.payload, on_local)
        if route.is_scoring:
            self._report(route, [result.measure], is_timed=False, trace=result.trace)

    def _after_backward(
        self,
        route: pb.Forward,
        forward: PassResult | None,
        result: PassResult,
        add: bool,
        on_local: Callable[[Any, Payload], None],
    ) -> None:
        stage = route.stage
        if stage > route.first_backward:
            backward = pb.Backward(microbatch=route.microbatch, stage=stage - 1, route=route.route, sender=self._me)
            self._hand_on(route.hops[stage - 1].peer, backward, result.payload, on_local)
        measurements = [result.measure, forward.measure] if forward else [result.measure]
        if add:
            self._counted.add((route.microbatch, stage))
            self._counted_by_stage[stage] += 1
        if weight_pass := result.weight_pass:
            self._deferred.append(_DeferredWeights(route, weight_pass, weight_pass.unfinished, measurements))
        elif add or route.is_check or stage < route.first_backward:
            self._report(route, measurements, is_timed=add, trace=result.trace)

    def _hand_on(
        self, peer: access.Peer, message: Any, payload: Payload, on_local: Callable[[Any, Payload], None]
    ) -> None:
        payload = self._engine.for_link(payload, is_local=peer.id == self._me)
        if peer.id == self._me:
            on_local(message, payload)
        else:
            self._transport.send(peer, message, payload)

    # Weight passes.

    def _weights_job(self, deferred: _DeferredWeights, is_whole: bool) -> Job:
        weight_pass = deferred.weight_pass

        def compute() -> list[Later[Measurement]]:
            measurements = [self._engine.backward_weights(weight_pass)]
            while is_whole and weight_pass.unfinished:
                measurements.append(self._engine.backward_weights(weight_pass))
            return measurements

        def conclude(measurements: list[Later[Measurement]]) -> None:
            deferred.measurements += measurements
            deferred.unfinished = weight_pass.unfinished
            if not deferred.unfinished:
                self._deferred.remove(deferred)
                self._report(deferred.route, deferred.measurements, is_timed=True)

        return Job(compute, conclude)

    # Reports.

    def _report(
        self,
        route: pb.Forward,
        measurements: list[Later[Measurement]],
        is_timed: bool,
        trace: pb.Trace | None = None,
    ) -> None:
        def make() -> pb.Accumulated:
            measured = [measure() for measure in measurements]
            return pb.Accumulated(
                microbatch=route.microbatch,
                stage=route.stage,
                route=route.route,
                loss=sum(each.loss for each in measured),
                seconds=sum(each.seconds for each in measured) if is_timed else 0.0,
                trace=trace,
                scalars=[scalar for each in measured for scalar in each.scalars],
                log_probs=measured[0].log_probs,
            )

        has_more = self.has_work or bool(self._saved)  # A report waits only for one that is sure to follow.
        self._transport.report_later(make, route.report_bundle if has_more else 1)
