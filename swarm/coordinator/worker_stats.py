"""What each worker is doing, from its heartbeats, and the picture of the swarm that the dashboard and metrics show."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import group_fields, parallel_of

_WINDOW_SECONDS = 30.0


class Capacity(NamedTuple):
    """What the replicas of some blocks could do between them, if nothing else held them up."""

    first: int
    end: int
    tokens_per_second: float


class _Sample(NamedTuple):
    """A worker's running totals at one heartbeat."""

    at: float
    tokens: int
    worked: float


@dataclass
class _Window:
    """One worker's recent heartbeats."""

    samples: deque[_Sample] = field(default_factory=deque)
    memory_used: int = 0
    work: float = 0.0  # Tokens times blocks, since the worker joined.


class WorkerStats:
    """Each worker's rates, memory and share of the work."""

    def __init__(self) -> None:
        self._windows: dict[str, _Window] = {}
        self._work = 0.0  # The work of all workers, including those that are gone.

    def beat(self, member: pb.WorkerInfo, beat: pb.Heartbeat, now: float) -> None:
        window = self._windows.setdefault(member.machine.peer.id, _Window())
        if window.samples and member.blocks:
            length = sum(span.end - span.first for span in member.blocks) / len(member.blocks)
            work = max(0, beat.tokens - window.samples[-1].tokens) * length
            window.work += work
            self._work += work
        window.memory_used = beat.memory_used
        window.samples.append(_Sample(now, beat.tokens, beat.worked_seconds))
        while now - window.samples[0].at > _WINDOW_SECONDS:
            window.samples.popleft()

    def workers(self, members: Iterable[pb.WorkerInfo]) -> list[dict[str, Any]]:
        """Return a row for each worker, in the order of their blocks, and forget the workers that are gone."""
        rows = [self._row(member) for member in members]
        self._windows = {row["worker"]: self._windows.get(row["worker"], _Window()) for row in rows}
        return sorted(rows, key=lambda row: (not row["blocks"], row["blocks"], row["worker"]))

    def _row(self, member: pb.WorkerInfo) -> dict[str, Any]:
        machine = member.machine
        window = self._windows.get(machine.peer.id, _Window())
        parallel = parallel_of(machine)
        samples = window.samples or [_Sample(0, 0, 0)]
        first = samples[0]
        last = samples[-1]
        seconds = max(1.0, last.at - first.at)
        return {
            "worker": machine.peer.id,
            "state": member.state,
            "host": machine.host,
            "device": machine.device,
            **group_fields(parallel),
            "volunteer": machine.is_volunteer,
            "prefill": member.is_prefill,
            "blocks": [[span.first, span.end] for span in member.blocks],
            "memory": machine.memory,
            "memory_used": window.memory_used,
            "peak_flops": parallel.devices * machine.profile.flops,
            "tokens": last.tokens,
            "tokens_per_second": max(0, last.tokens - first.tokens) / seconds,
            "busy": min(1.0, max(0.0, last.worked - first.worked) / seconds),
            "share": window.work / self._work if self._work else 0.0,
            "sessions": member.load.sessions,
            "cache_used": member.load.cache_used,
            "cache_size": member.load.cache_size,
        }


def _timed_spans(members: Sequence[pb.WorkerInfo]) -> list[tuple[range, float]]:
    """Return each served span, with its worker's seconds for one token in one block."""
    return [(range(span.first, span.end), member.load.block_seconds) for member in members for span in member.blocks]


def serving_capacities(blocks: int, members: Sequence[pb.WorkerInfo]) -> list[Capacity]:
    """Return the capacity of each range of blocks with the same replicas, if they took one token at a time."""
    spans = _timed_spans(members)
    bounds = {0, blocks}
    for span, _ in spans:
        bounds.update((min(blocks, span.start), min(blocks, span.stop)))
    capacities = []
    for first, end in itertools.pairwise(sorted(bounds)):
        rates = [1 / (seconds * len(span)) for span, seconds in spans if seconds and first in span]
        capacities.append(Capacity(first, end, sum(rates)))
    return capacities


def token_latency(blocks: int, members: Sequence[pb.WorkerInfo]) -> float | None:
    """Return one token's compute time on the fastest replicas, as last measured, or None while blocks are missing."""
    spans = _timed_spans(members)
    latency = 0.0
    for block in range(blocks):
        times = [seconds for span, seconds in spans if block in span]
        if not times:
            return None
        latency += min(times)
    return latency
