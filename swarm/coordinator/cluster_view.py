"""The swarm as others see it. The coordinator's thread writes, and clients and `swarm status` watch."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from swarm.scheduling import decisions as out
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb

_PAUSE_SECONDS = 0.05  # A watcher gets two maps at least this far apart.
_REMEMBERED_WORKERS = 10_000
_NOTABLE_SPEED_CHANGE = 0.15  # Watchers are not told of a smaller relative change.


class ClusterView:
    """The workers, their blocks and the run's progress, as a `ClusterMap` that is sent to watchers when it changes."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._summary = pb.ClusterMap(blocks=blocks)  # All of the map but its members.
        self._members: dict[str, pb.WorkerInfo] = {}
        self._seen: deque[str] = deque(maxlen=_REMEMBERED_WORKERS)
        self._changed = threading.Condition()
        self._map: pb.ClusterMap | None = None  # It is built when somebody asks, and dropped at each change.

    def __contains__(self, worker: str) -> bool:
        """Whether a worker is here, or was here lately and may be back."""
        return worker in self._seen

    @property
    def members(self) -> dict[str, pb.WorkerInfo]:
        """The current workers by id. Only the coordinator's thread may read them."""
        return self._members

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._map = None
            self._changed.notify_all()

    def update(self, **fields: Any) -> None:
        """Set fields of the map other than its members."""
        with self._changing():
            for name in fields:
                self._summary.ClearField(name)
            self._summary.MergeFrom(pb.ClusterMap(**fields))

    def note(self, decision: out.Decision) -> None:
        if isinstance(decision, out.Stepped):
            self.update(step=decision.step, loss=decision.loss)
        elif isinstance(decision, out.WorkerChanged):
            id = decision.machine.peer.id
            if id not in self._members:
                self._seen.append(id)
            with self._changing():
                earlier = self._members.pop(id, pb.WorkerInfo())
                if decision.state not in ("left", "lost"):
                    spans = [sv.Span(first=first, end=end) for first, end in decision.blocks]
                    self._members[id] = pb.WorkerInfo(
                        machine=decision.machine,
                        state=decision.state,
                        blocks=spans,
                        load=earlier.load,
                        is_prefill=decision.is_prefill,
                    )

    def note_load(self, worker: str, load: sv.Occupancy) -> None:
        member = self._members.get(worker)
        if member is None:
            return
        known = member.load
        is_same_speed = abs(load.block_seconds - known.block_seconds) <= _NOTABLE_SPEED_CHANGE * known.block_seconds
        is_same_use = (load.sessions, load.users, load.cache_used) == (known.sessions, known.users, known.cache_used)
        if not (is_same_speed and is_same_use):
            with self._changing():
                known.CopyFrom(load)

    def watch(self, context: Any) -> Iterator[pb.ClusterMap]:
        """Yield the map now and after each change, while the call lasts."""
        sent: pb.ClusterMap | None = None

        def has_news() -> bool:
            return self._map is None or self._map is not sent or not context.is_active()

        def wake() -> None:
            with self._changed:
                self._changed.notify_all()

        context.add_callback(wake)
        while context.is_active():
            with self._changed:
                self._changed.wait_for(has_news)
                if self._map is None:
                    self._map = pb.ClusterMap(members=self._members.values())
                    self._map.MergeFrom(self._summary)
                sent = self._map
            yield sent
            time.sleep(_PAUSE_SECONDS)
