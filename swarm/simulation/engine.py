"""An engine whose tensors are numbers that prove where they came from.

Weights are the count of steps applied to them. A gradient is a large random tag for (weights, microbatch, stage), and
an accumulator a sum of tags, so one comparison at each update shows that every pair counted once, on the right weights.
"""

import functools
import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from swarm.scheduling.training.planning.layout import Layout, groups_of
from swarm.scheduling.training.step.optimizer_shards import numbers_in
from swarm.scheduling.training.worker.interfaces import Bucket, Later, Measurement, PassResult, Piece
from swarm.simulation.copies import SymbolicCopies, SymbolicCopy, pieces_of
from swarm.simulation.sparse_updates import SymbolicUpdates
from swarm.simulation.values import Blob, Violation
from swarm.wire import swarm_pb2 as pb
from swarm.wire.sizes import gradient_bytes

_FORWARD_SHARE = 1 / 3
_GRADIENT_BYTES = gradient_bytes(1)
_WHOLE = 10**9  # The shares of a synchronisation add up to this.


@dataclass(frozen=True)
class SimulatedRun:
    """The training run that is simulated."""

    layout: Layout
    microbatches: int
    tokens: int  # This many are in a step.
    activation_bytes: int  # A microbatch has this many between two stages.
    state_bytes_per_parameter: int = 12
    memory_bytes_per_second: float = 5e11  # Updates and copies go at this speed.
    store_bytes_per_second: float = 1.25e8  # Each worker has this much.
    host_bytes_per_second: float = 5e9  # A worker rebuilds a stage from its host's memory at this speed.
    update_seconds: float = 0.0  # An update takes this long beyond its memory traffic.
    weight_parts: int = 1  # A weight pass has this many parts. With none, the backward pass is not split.
    sparse_bytes_per_parameter: float = 0.04  # A sparse update has this many.

    def layout_of(self, partition: pb.Partition) -> Layout:
        if partition == self.layout.partition:
            return self.layout
        return Layout(self.layout.model, partition.bounds, partition)


@functools.lru_cache(maxsize=1 << 16)
def _tag(microbatch: int, stage: int) -> int:
    return random.Random(microbatch * 4096 + stage).getrandbits(60)


@functools.lru_cache(maxsize=1024)
def _all_tags(microbatches: int, stage: int) -> int:
    return sum(_tag(microbatch, stage) for microbatch in range(microbatches))


def _sums_of_some(microbatches: int, stages: Sequence[int], step: int) -> set[int]:
    sums = {0}
    for microbatch in range(microbatches):
        sums |= {total + step * sum(_tag(microbatch, stage) for stage in stages) for total in sums}
    return sums - {0}


def _lineage(before: float, update: pb.Update) -> float:
    return hash((before, update.gradient_scale)) if update.progress.has_diverged else 0


def loss_of(microbatch: int) -> float:
    return float(microbatch + 1)


@dataclass(eq=False)
class _WeightPass:
    stage: int
    tag: int  # It is in the group's accumulator already, but the unfinished buckets do not have it yet.
    unfinished: Fraction = Fraction(1)


@dataclass
class _Group:
    weights: int | None = None  # It is None while they arrive in buckets.
    buckets: dict[int, int] = field(default_factory=dict)
    accumulator: int = 0
    deferred: list[_WeightPass] = field(default_factory=list)
    sums: dict[tuple[int, int], int] = field(default_factory=dict)  # Like a real buffer, it is never cleared.
    sum_buckets: int = 0
    shards: dict[int, int | None] = field(default_factory=dict)  # This has the step of each one's optimizer state.
    lineage: float = 0  # This is a digest of the local steps since the last synchronisation.
    anchors: dict[int, int] = field(default_factory=dict)  # Each bucket has a digest of its sparse merges.


class SymbolicEngine:
    """It is both the `Engine` and its `Parameters`."""

    is_elementwise = True

    def __init__(self, job: SimulatedRun, pace: Callable[[], float], write: Callable[[pb.Saved, float], None]) -> None:
        self._job = job
        self._pace = pace
        self._write = write
        self._layout = job.layout
        self._groups: dict[int, _Group] = {}
        self.spent = 0.0  # The caller collects these virtual seconds.
        self.fail_in: set[str] = set()  # The next call of each of these operations raises.
        self.overflow = False
        self._shares: Mapping[int, float] = {}
        self.copies = SymbolicCopies(job.state_bytes_per_parameter, self._maybe_fail)
        self.sparse = SymbolicUpdates(
            lambda group: self._groups[group].anchors,
            lambda bucket: self._bytes(bucket, job.sparse_bytes_per_parameter),
            self._maybe_fail,
        )

    @property
    def parameters(self) -> "SymbolicEngine":
        return self

    def _maybe_fail(self, operation: str) -> None:
        if operation in self.fail_in:
            self.fail_in.remove(operation)
            raise MemoryError(f"out of memory in {operation}")

    def _bytes(self, bucket: Bucket, per_parameter: float = _GRADIENT_BYTES) -> float:
        return self._layout.group_sizes[bucket.group] * per_parameter / bucket.total

    def load(self, load: pb.Load) -> None:
        self._maybe_fail("load")
        self._layout = self._job.layout_of(load.partition)
        versions = {int(shard.sha256) for shard in load.shards} or {0}
        if versions != {load.state.progress.step}:
            raise Violation(f"the checkpoint of step {load.state.progress.step} holds steps {versions}")
        self._groups = {group: _Group(min(versions)) for group in groups_of(load.partition, load.stages)}
        for group, mask in load.shard_masks.items():
            self._groups[group].shards = dict.fromkeys(numbers_in(mask), min(versions))
        size = sum(self._layout.group_sizes[group] for group in self._groups) * self._job.state_bytes_per_parameter
        self.spent += size / self._job.store_bytes_per_second

    def allocate(self, partition: pb.Partition, groups: Sequence[int]) -> None:
        self._maybe_fail("transfer")
        self._layout = self._job.layout_of(partition)
        self._groups |= {group: _Group() for group in groups}

    def retain(self, partition: pb.Partition, stages: Sequence[int], groups: Sequence[int]) -> None:
        self._groups = {group: self._groups[group] for group in groups}
        for number in groups_of(self._layout.partition, stages):
            if (group := self._groups[number]).weights is None:
                if len(set(group.buckets.values())) != 1:
                    raise Violation(f"a joiner holds buckets of steps {set(group.buckets.values())}")
                group.weights = group.buckets[0]

    def keep_shards(self, group: int, shards: Collection[int]) -> None:
        self._groups[group].shards = {shard: self._groups[group].shards.get(shard) for shard in shards}

    def empty_accumulators(self) -> None:
        for group in self._groups.values():
            group.accumulator = 0
            group.deferred.clear()

    def _compute(self, stage: int, share: float) -> Later[Measurement]:
        seconds = self._layout.seconds[stage] * share * self._pace()
        self.spent += seconds
        return lambda: Measurement(seconds)

    def _trace(self, route: pb.Forward, hidden: Blob | None) -> tuple[int, int, float]:
        """The microbatch and the weights that it met, which must be the same all along."""
        trace = route.microbatch, route.step - 1, self._groups[route.stage].lineage
        for group in groups_of(self._layout.partition, [route.stage]):
            if self._groups[group].weights != trace[1] or (hidden and hidden.value != trace):
                raise Violation(f"step {route.step} met the weights of step {self._groups[group].weights}")
        return trace

    def has_room(self, route: pb.Forward) -> bool:
        return True

    def forward(self, route: pb.Forward, hidden: Blob | None, keep: bool) -> PassResult:
        self._maybe_fail("forward")
        trace = self._trace(route, hidden)
        measure = self._compute(route.stage, _FORWARD_SHARE)
        return PassResult(Blob(trace, self._job.activation_bytes), measure, (route.stage, trace))

    def backward(
        self, saved: tuple[int, tuple[int, int, float]], gradient: Blob, add: bool, may_defer: bool = False
    ) -> PassResult:
        stage, trace = saved
        microbatch, weights, _ = trace
        if gradient.value != trace:
            raise Violation(f"the gradient of {gradient.value} met the activations of {trace}")
        if not add:  # A repeat skips the weights' half.
            return PassResult(gradient, self._compute(stage, _FORWARD_SHARE))
        tag = _tag(microbatch, stage) * (weights + 1)
        for group in groups_of(self._layout.partition, [stage]):
            self._groups[group].accumulator += tag
            self._maybe_fail("backward")
        if not (may_defer and self._job.weight_parts):
            return PassResult(gradient, self._compute(stage, 2 * _FORWARD_SHARE))
        weight_pass = _WeightPass(stage, tag)
        self._groups[stage].deferred.append(weight_pass)
        return PassResult(gradient, self._compute(stage, _FORWARD_SHARE), weight_pass=weight_pass)

    def last_stage(
        self, route: pb.Forward, hidden: Blob | None, backward: bool, add: bool, may_defer: bool = False
    ) -> PassResult:
        result = self.forward(route, hidden, backward)
        seconds = result.measure().seconds
        if backward:
            result = self.backward(result.saved, result.payload, add, may_defer)
            seconds += result.measure().seconds
        measurement = Measurement(seconds, loss_of(route.microbatch))
        return PassResult(result.payload, lambda: measurement, weight_pass=result.weight_pass)

    def backward_weights(self, weight_pass: _WeightPass) -> Later[Measurement]:
        self._maybe_fail("weights")
        weight_pass.unfinished -= Fraction(1, self._job.weight_parts)
        if not weight_pass.unfinished:
            self._groups[weight_pass.stage].deferred.remove(weight_pass)
        return self._compute(weight_pass.stage, _FORWARD_SHARE / self._job.weight_parts)

    def total(self, squared_norms: Sequence[float]) -> Later[float]:
        total = sum(squared_norms)
        return lambda: total

    def _squared_norm(self) -> float:
        is_overflow = self.overflow
        self.overflow = False
        return math.inf if is_overflow else 1.0

    def for_link(self, payload: Blob, is_local: bool) -> Blob:
        return payload

    def begin_reduce(self, shares: Mapping[int, float]) -> None:
        self._shares = shares

    def _own(self, bucket: Bucket) -> int:
        if self._shares:
            return round(_WHOLE * self._shares[bucket.group])
        group = self._groups[bucket.group]
        lacking = (each.tag for each in group.deferred if each.unfinished > Fraction(bucket.number, bucket.total))
        return group.accumulator - sum(lacking)

    def sum_alone(self, group: int) -> float:
        buckets = self._layout.partition.shards[group] if self._layout.partition.shards else 1
        for number in range(buckets):
            bucket = Bucket(group, number, buckets)
            self.put_sum(bucket, Blob(self._own(bucket), 0))
        return self._squared_norm()

    def _require_gradient(self, group: int) -> None:
        if self._layout.partition.in_backward and group in self._layout.stages:
            raise Violation("a gradient is sent that an update inside the backward pass never has")

    def contribution(self, bucket: Bucket) -> Blob:
        self._require_gradient(bucket.group)
        return Blob(self._own(bucket), self._bytes(bucket))

    def add_to_sum(self, bucket: Bucket, contribution: Blob, is_first: bool) -> None:
        self.put_sum(
            bucket, Blob((0 if is_first else self._groups[bucket.group].sums[bucket[1:]]) + contribution.value, 0)
        )

    def finish_sum(self, bucket: Bucket, with_state: bool) -> tuple[Blob, float]:
        group = self._groups[bucket.group]
        self.add_to_sum(bucket, self.contribution(bucket), is_first=False)
        total = Blob(
            group.sums[bucket[1:]], self._bytes(bucket), group.shards.get(bucket.number) if with_state else None
        )
        return total, self._squared_norm()

    def put_sum(self, bucket: Bucket, payload: Blob, with_state: bool = False) -> None:
        self._maybe_fail("reduce")
        group = self._groups[bucket.group]
        group.sums[bucket[1:]] = payload.value
        group.sum_buckets = bucket.total
        if with_state and self._layout.partition.shards:
            group.shards[bucket.number] = payload.state

    def prepare_update(self, bucket: Bucket, update: pb.Update) -> Blob:
        """Weights are negative in the buffer."""
        group = self._groups[bucket.group]
        self._check(bucket.group, group.shards[bucket.number], group.sums[bucket[1:]], update)
        return Blob(-update.commit, self._bytes(bucket))

    def _sum(self, number: int) -> int | None:
        group = self._groups[number]
        values = {group.sums.get((bucket, group.sum_buckets)) for bucket in range(group.sum_buckets)}
        return values.pop() if len(values) == 1 else None

    def _check(self, group: int, weights: int | None, total: int | None, update: pb.Update) -> None:
        last = len(self._layout.stages) - 1
        step = update.progress.step
        stages = (0, last) if group > last else (group,)
        if update.kind in (pb.Update.AVERAGE, pb.Update.OUTER):
            if weights != step or total is None or abs(total - _WHOLE) > 1000:
                raise Violation(f"the synchronisation after step {step} is no mean of the replicas")
            return
        if weights != step - 1:
            raise Violation(f"step {step} was applied to the weights of step {weights}")
        if update.kind == pb.Update.LOCAL:
            if not update.skip and total not in _sums_of_some(self._job.microbatches, stages, step):
                raise Violation(f"local step {step} counts a microbatch twice, or in one stage only, in group {group}")
        elif total != step * sum(_all_tags(self._job.microbatches, stage) for stage in stages):
            raise Violation(f"step {step} does not count each microbatch once in group {group}")

    def apply(self, groups: Sequence[int], update: pb.Update) -> None:
        for number in groups:
            group = self._groups[number]
            if not update.skip and self._layout.partition.shards:
                self._apply_shards(number, update)
            elif not update.skip or update.kind == pb.Update.LOCAL:
                self._check(number, group.weights, self._sum(number), update)
                group.weights, group.lineage = update.progress.step, _lineage(group.lineage, update)
            group.accumulator = 0
            group.deferred.clear()
            self.spent += 32 * self._layout.group_sizes[number] / self._job.memory_bytes_per_second
            self._maybe_fail("apply")
        self.spent += self._job.update_seconds

    def _apply_shards(self, number: int, update: pb.Update) -> None:
        group = self._groups[number]
        count = self._layout.partition.shards[number]
        step = update.progress.step
        for shard in range(count):
            if shard in group.shards:
                self._check(number, group.shards[shard], group.sums.get((shard, count)), update)
            elif group.sums.get((shard, count)) != -update.commit:
                raise Violation(f"step {step} lacks the weights of a shard")
        group.weights, group.shards = step, dict.fromkeys(group.shards, step)

    def copy_state(self, bucket: Bucket) -> Blob:
        self._maybe_fail("transfer")
        group = self._groups[bucket.group]
        size = self._bytes(bucket, self._job.state_bytes_per_parameter)
        return Blob(group.weights, size, group.anchors.get(bucket.number, 0))

    def put_state(self, bucket: Bucket, payload: Blob) -> None:
        self._groups[bucket.group].buckets[bucket.number] = payload.value
        self._groups[bucket.group].anchors[bucket.number] = payload.state or 0

    def copy_sum(self, bucket: Bucket) -> Blob:
        self._require_gradient(bucket.group)
        value = self._groups[bucket.group].weights if self._layout.partition.shards else self._sum(bucket.group)
        return Blob(value, self._bytes(bucket))

    def apply_bucket(self, bucket: Bucket, update: pb.Update, gradient: Blob | None) -> None:
        buckets = self._groups[bucket.group].buckets
        if gradient is not None and self._layout.partition.shards:
            buckets[bucket.number] = gradient.value
        elif gradient is not None or update.kind == pb.Update.LOCAL:
            self._check(bucket.group, buckets[bucket.number], gradient and gradient.value, update)
            buckets[bucket.number] = update.progress.step

    def save(self, save: pb.Save) -> None:
        self._maybe_fail("save")
        shards = [
            pb.Shard(part=part.name, size=part.size * self._job.state_bytes_per_parameter, sha256=str(group.weights))
            for number, group in self._groups.items()
            for part in self._layout.group_parts[number]
            if part.name in save.parts
        ]
        for number, mask in save.shard_masks.items():
            if {self._groups[number].shards.get(shard) for shard in numbers_in(mask)} != {save.step}:
                raise Violation(f"the checkpoint of step {save.step} has other optimizer state")
        if any(group.lineage for group in self._groups.values()):
            raise Violation(f"the checkpoint of step {save.step} has weights that were not synchronised")
        self._write(
            pb.Saved(save=save.save, shards=shards), sum(s.size for s in shards) / self._job.store_bytes_per_second
        )

    def part_names(self, groups: Sequence[int]) -> list[str]:
        return [part.name for group in groups for part in self._layout.group_parts[group]]

    def take_pieces(self, order: pb.SendCopies.Order, size: int) -> list[Piece]:
        self._maybe_fail("copy")
        pieces = []
        each_bytes = _GRADIENT_BYTES if order.is_gradient else self._job.state_bytes_per_parameter
        for number in self._groups:
            total = self._layout.group_sizes[number]
            offset = 0
            for name, length in self._layout.group_parts[number]:
                for bucket in numbers_in(order.mask) if name in order.parts else ():
                    start = max(0, total * bucket // order.buckets - offset)
                    stop = min(length, total * (bucket + 1) // order.buckets - offset)
                    value = self._copied_value(number, bucket, order.is_gradient)
                    pieces += pieces_of(name, range(start, stop), length, size, value, each_bytes)
                offset += length
        return pieces

    def _copied_value(self, number: int, bucket: int, is_gradient: bool) -> int:
        group = self._groups[number]
        assert group.weights is not None
        if group.lineage or (self._layout.partition.shards and group.shards.get(bucket) != group.weights):
            raise Violation(f"a copy of step {group.weights} has other optimizer state, or unsynchronised weights")
        if is_gradient:
            self._require_gradient(number)
            self._check(number, group.weights, self._sum(number), pb.Update(progress={"step": group.weights + 1}))
        return group.weights

    def load_copies(self, load: pb.Load, held: Sequence[int], copies: Mapping[str, SymbolicCopy]) -> None:
        self._maybe_fail("load")
        steps: dict[str, int | None] = {part: copy.step for part, copy in copies.items()}
        steps |= {part: self._groups[group].weights for group in held for part in self.part_names([group])}
        before = {tuple(self.part_names([group])) for group in held}
        self._layout = self._job.layout_of(load.partition)
        step = load.state.progress.step
        self._groups = {group: _Group(step) for group in groups_of(load.partition, load.stages)}
        if (found := {steps[part] for part in self.part_names(list(self._groups))}) != {step}:
            raise Violation(f"the backup of step {step} holds steps {found}")
        for group, mask in load.shard_masks.items():
            self._groups[group].shards = dict.fromkeys(numbers_in(mask), step)
        rebuilt = (group for group in self._groups if tuple(self.part_names([group])) not in before)
        size = sum(self._layout.group_sizes[group] for group in rebuilt) * self._job.state_bytes_per_parameter
        self.spent += size / self._job.host_bytes_per_second

    def sketch(self, bucket: Bucket, payload: Blob) -> tuple[list[float], float]:
        raise Violation("a trusted worker was asked for a sketch")

    def sketch_state(self, bucket: Bucket, seed: int) -> list[float]:
        """Volunteers are checked here only in sparse local steps."""
        return [1.0 + self._groups[bucket.group].anchors.get(bucket.number, 0) % 1000]
