"""How many workers the fleet of a served model should have. docs/serving.md gives the rule."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from swarm.scheduling.ranges import gaps, name_blocks
from swarm.scheduling.serving.last_resort import last_resorts
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import is_on_cpu

GROW_AFTER_SECONDS = 5.0
_FULL_CACHE = 0.9  # A KV cache counts as full from this share on.
_SHRINK_BELOW = 0.6  # The workers that remain must be no fuller than this, or the fleet would soon grow again.
_REQUESTS_PER_GPU = 64
_REQUESTS_PER_CPU = 8


@dataclass(frozen=True)
class ScalingConfig:
    """The fleet's bounds, and when it moves between them."""

    minimum: int
    maximum: int
    requests_per_worker: int | None = None  # A worker is full with this many. The default depends on its device.
    shrink_after: float = 60.0


class Resize(NamedTuple):
    """The fleet should have `size` workers. If it has more, it drains those that are not in `keep`."""

    size: int
    keep: frozenset[str]
    reason: str


class _Replica(NamedTuple):
    """A worker that decodes."""

    id: str
    span: range
    requests: int
    cache_share: float
    room: int  # It is full with this many requests.
    is_volunteer: bool


class Autoscaler:
    """Takes the workers and the front ends' queues about once a second, with the time, and decides."""

    def __init__(self, blocks: int, config: ScalingConfig, count: int) -> None:
        self._blocks = blocks
        self._config = config
        self.count = min(max(count, config.minimum), config.maximum)
        self._short_since: float | None = None
        self._calm_since: float | None = None
        self._demands: deque[tuple[float, list[float]]] = deque()  # Those of the last `shrink_after` seconds.

    def observe(self, now: float, members: Iterable[pb.WorkerInfo], waiting: int, running: int) -> Resize | None:
        """`waiting` and `running` are the prompts of all front ends together."""
        active = [member for member in members if member.state == "active"]
        fleet = [member for member in active if not member.machine.is_volunteer]
        slow = last_resorts(member.machine for member in active)
        counted = [member for member in active if not member.is_prefill and member.machine.peer.id not in slow]
        replicas = [self._replica(member) for member in counted]
        demand = self._demand(replicas, waiting + running)
        self._demands.append((now, demand))
        while self._demands[0][0] < now - self._config.shrink_after:
            self._demands.popleft()

        if reason := self._shortage(replicas, demand, waiting):
            self._calm_since = None
            # Workers that were asked for come first, as they may be enough.
            if self._short_since is None or len(fleet) < self.count:
                self._short_since = now
            if now - self._short_since >= GROW_AFTER_SECONDS and self.count < self._config.maximum:
                return self._resize(self._grown(fleet, replicas, demand), _ids(fleet), reason)
            return None
        self._short_since = None
        if self._calm_since is None:
            self._calm_since = now
        if now - self._calm_since >= self._config.shrink_after:
            return self._shrink(fleet, replicas)
        return None

    def _replica(self, member: pb.WorkerInfo) -> _Replica:
        machine = member.machine
        load = member.load
        usual_room = _REQUESTS_PER_CPU if is_on_cpu(machine) else _REQUESTS_PER_GPU
        return _Replica(
            id=machine.peer.id,
            span=range(member.blocks[0].first, member.blocks[0].end),
            requests=load.users,
            cache_share=min(1.0, load.cache_used / max(1, load.cache_size)),
            room=self._config.requests_per_worker or usual_room,
            is_volunteer=machine.is_volunteer,
        )

    def _demand(self, replicas: Sequence[_Replica], prompts: int) -> list[float]:
        """Return, for each block, how many replicas its requests or their KV caches would fill."""
        demand = []
        for block in range(self._blocks):
            holders = [replica for replica in replicas if block in replica.span]
            requests = max(prompts, sum(holder.requests for holder in holders))  # Workers also count SDK clients.
            room = statistics.fmean(holder.room for holder in holders) if holders else math.inf
            demand.append(max(requests / room, sum(holder.cache_share for holder in holders) / _FULL_CACHE))
        return demand

    def _counts(self, replicas: Iterable[_Replica]) -> list[int]:
        counts = [0] * self._blocks
        for replica in replicas:
            for block in replica.span:
                counts[block] += 1
        return counts

    def _shortage(self, replicas: Sequence[_Replica], demand: list[float], waiting: int) -> str:
        """Return why more workers are needed, if they are."""
        if missing := gaps(self._blocks, (replica.span for replica in replicas)):
            return f"nobody holds blocks {name_blocks(missing)}"
        if waiting:
            return f"{waiting} request(s) are waiting"
        has_room = [needed <= count for needed, count in zip(demand, self._counts(replicas), strict=True)]
        if full := gaps(self._blocks, (range(block, block + 1) for block in range(self._blocks) if has_room[block])):
            return f"the workers of blocks {name_blocks(full)} are full"
        return ""

    def _grown(self, fleet: Sequence[pb.WorkerInfo], replicas: Sequence[_Replica], demand: list[float]) -> int:
        """Add whole copies of the model, as a request passes every block. One step at most doubles the replicas."""
        capacity = statistics.median_low(member.machine.capacity for member in fleet)
        counts = self._counts(replicas)
        if missing := counts.count(0):
            return self.count + math.ceil(missing / capacity)
        lacking = max(math.ceil(needed) - count for needed, count in zip(demand, counts, strict=True))
        copies = max(1, min(lacking, min(counts)))
        return self.count + copies * math.ceil(self._blocks / capacity)

    def _shrink(self, fleet: Sequence[pb.WorkerInfo], replicas: Sequence[_Replica]) -> Resize | None:
        """Give up the workers, least used first, without which the recent peak would have fitted easily."""
        peak = [max(values) for values in zip(*(demand for _, demand in self._demands), strict=True)]
        counts = self._counts(replicas)
        keep = _ids(fleet)
        for replica in sorted(replicas, key=lambda replica: (replica.requests, replica.cache_share)):
            is_spare = all(max(1, peak[block] / _SHRINK_BELOW) <= counts[block] - 1 for block in replica.span)
            if is_spare and not replica.is_volunteer and len(keep) > self._config.minimum:
                keep.remove(replica.id)
                for block in replica.span:
                    counts[block] -= 1
        count = max(len(keep), self._config.minimum)
        # Workers that are still to come are given up too, unless the present ones are nearly full.
        has_room = all(needed <= _SHRINK_BELOW * present for needed, present in zip(peak, counts, strict=True))
        if count < self.count and (has_room or len(fleet) >= self.count):
            return self._resize(count, keep, f"fewer would have been enough for {self._config.shrink_after:g} s")
        return None

    def _resize(self, count: int, keep: set[str], reason: str) -> Resize:
        count = min(count, self._config.maximum)
        verb = "growing" if count > self.count else "shrinking"
        text = f"{verb} from {self.count} to {count} worker(s): {reason}"
        self.count = count
        self._short_since = None
        self._calm_since = None
        return Resize(count, frozenset(keep), text)


def _ids(members: Iterable[pb.WorkerInfo]) -> set[str]:
    return {member.machine.peer.id for member in members}
