"""What a coordinator needs of the things around it: the fleet of workers, and whatever shows its events."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from swarm.coordinator.access import AccessManager
from swarm.coordinator.events import Event
from swarm.errors import SwarmError
from swarm.scheduling.worker_kinds import ClusterOffer
from swarm.settings import ServeSettings, TrainSettings


class FleetListener(Protocol):
    """Hears what becomes of the fleet's workers. Any thread may call it."""

    def started(self, worker: str) -> None: ...

    def draining(self, worker: str) -> None: ...

    def died(self, worker: str, cause: str) -> None: ...

    def failed(self, error: SwarmError) -> None: ...


class Fleet(Protocol):
    """Keeps a swarm supplied with workers."""

    minimum: int
    maximum: int
    head: str | None  # This is an address on the way to the workers, if any may be on another machine.

    def start(self, invite: str, generation: int, listener: FleetListener) -> list[str]:
        """Return the workers that outlived an earlier coordinator, and were sent to this one."""

    def discard(self, worker: str) -> None:
        """Replace a worker that is of no use."""

    def resize(self, count: int, keep: Collection[str]) -> None:
        """Have this many workers from now on. Any that are too many drain, but none of those in `keep`."""

    def stop(self, keep_workers: bool) -> None: ...


class FleetSource(Protocol):
    """Makes fleets, all on one cluster. A call may wait for that to start."""

    def for_training(
        self, settings: TrainSettings, run: str, notify: Callable[[str], None]
    ) -> tuple[TrainSettings, Fleet]:
        """Return the settings, with whatever the cluster decides filled in, and a fleet for the run of this id."""

    def usable_nodes(self, settings: TrainSettings, notify: Callable[[str], None]) -> ClusterOffer:
        """Return the nodes that a run's workers may use. Only `parallel: auto` asks."""

    def best_precision(self, settings: ServeSettings, notify: Callable[[str], None]) -> str:
        """Return the precision that the devices for serving are best at."""

    def for_serving(self, settings: ServeSettings, model: str, swarm: str, notify: Callable[[str], None]) -> Fleet:
        """Return a fleet for the model of this id. The next coordinator of `swarm` finds its workers."""


class NoFleet:
    """The fleet of a swarm that has only volunteers."""

    minimum = maximum = 0
    head: str | None = None

    def start(self, invite: str, generation: int, listener: FleetListener) -> list[str]:
        return []

    def discard(self, worker: str) -> None:
        pass

    def resize(self, count: int, keep: Collection[str]) -> None:
        pass

    def stop(self, keep_workers: bool) -> None:
        pass


class EventSink(Protocol):
    """Shows a swarm beyond the terminal. It gets every event, and `vitals` each second."""

    def open(self, access_manager: AccessManager) -> dict[str, Any]:
        """Return further fields for the `listening` event."""

    def add(self, event: Event) -> None: ...

    def close(self) -> None: ...


class NoEventSink:
    """Drops every event."""

    def open(self, access_manager: AccessManager) -> dict[str, Any]:
        return {}

    def add(self, event: Event) -> None:
        pass

    def close(self) -> None:
        pass
