"""Fleets on the Ray cluster of this process, which it joins or starts when the first is asked for."""

from collections.abc import Callable
from contextlib import ExitStack

from swarm.coordinator.interfaces import Fleet
from swarm.fleet.cluster import RayCluster, ray_cluster
from swarm.scheduling.worker_kinds import ClusterOffer
from swarm.settings import ServeSettings, TrainSettings

Notify = Callable[[str], None]


class RayFleets:
    """A `FleetSource` for swarm's own processes: Ray changes a process's environment, hooks and logging for good.

    It imports `actor_pool` late, because a private cluster's variables must be set before Ray is imported.
    """

    def __init__(self, cluster: RayCluster | None = None) -> None:
        self._cluster = cluster
        self._stack = ExitStack()

    def connect(self) -> RayCluster:
        if self._cluster is None:
            self._cluster = self._stack.enter_context(ray_cluster())
        return self._cluster

    def for_training(self, settings: TrainSettings, run: str, notify: Notify) -> tuple[TrainSettings, Fleet]:
        cluster = self.connect()
        from swarm.fleet.actor_pool import training_fleet

        return training_fleet(cluster, settings, run, notify)

    def usable_nodes(self, settings: TrainSettings, notify: Notify) -> ClusterOffer:
        cluster = self.connect()
        from swarm.fleet.actor_pool import usable_nodes

        return usable_nodes(cluster, settings, notify)

    def best_precision(self, settings: ServeSettings, notify: Notify) -> str:
        cluster = self.connect()
        from swarm.fleet.actor_pool import best_precision

        return best_precision(cluster, settings, notify)

    def for_serving(self, settings: ServeSettings, model: str, swarm: str, notify: Notify) -> Fleet:
        cluster = self.connect()
        from swarm.fleet.actor_pool import serving_fleet

        return serving_fleet(cluster, settings, model, swarm, notify)

    def close(self) -> None:
        self._stack.close()
