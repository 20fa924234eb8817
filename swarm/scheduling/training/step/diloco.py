"""DiLoCo's local steps: fixed pipelines, each of which trains its own copy of the model until a synchronisation."""

import heapq

from swarm.scheduling.training.cluster_state import ClusterState, Member


class LocalPipelines:
    """The pipelines between two synchronisations. A worker is in one at most.

    Any change of replicas calls for a synchronisation, and for new pipelines.
    """

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        replicas = [member for member in cluster.members.values() if member.stages]
        replicas.sort(key=cluster.pace)
        staying = [member for member in replicas if not member.history.is_draining]
        self.routes = self._form_routes(staying) or self._form_routes(replicas)  # A route has each stage's worker.

        # The workers of a list reduce together. One that is in no pipeline is alone, and only follows the commits.
        self.worker_lists = [list(dict.fromkeys(route)) for route in self.routes]
        in_pipelines = {member for route in self.routes for member in route}
        self.worker_lists += [[member] for member in replicas if member not in in_pipelines]

    def _form_routes(self, members: list[Member]) -> list[list[Member]]:
        """Form as many pipelines as these workers allow, from those with the fewest stages first."""
        free = sorted(members, key=lambda member: len(member.stages))
        routes = []
        while route := self._form_route(free):
            routes.append(route)
            free = [member for member in free if member not in route]
        return routes

    def _form_route(self, free: list[Member]) -> list[Member] | None:
        route: list[Member] = []
        for stage in self._cluster.layout.stages:
            candidates = (member for member in route + free if stage in member.stages)  # Its own workers come first.
            owner = next(candidates, None)
            if owner is None:
                return None
            route.append(owner)
        return route

    def share_out(self, microbatches: int) -> list[int]:
        """Return the pipeline of each microbatch. Pipelines get them in proportion to their speeds."""
        seconds = [max(map(self._cluster.seconds, route)) for route in self.routes]
        next_finishes = [(finish, pipeline) for pipeline, finish in enumerate(seconds)]
        heapq.heapify(next_finishes)
        pipelines = []
        for _ in range(microbatches):
            finish, pipeline = next_finishes[0]
            pipelines.append(pipeline)
            heapq.heapreplace(next_finishes, (finish + seconds[pipeline], pipeline))
        witness = self._witness(seconds)
        if witness is not None and pipelines and witness not in pipelines:
            pipelines[-1] = witness
        return pipelines

    def _witness(self, seconds: list[float]) -> int | None:
        """Return the fleet's fastest pipeline, if the checks of volunteers' updates need it to train in every step."""
        doubted = [any(map(self._cluster.is_doubted, route)) for route in self.routes]
        trusted = [pipeline for pipeline, is_doubted in enumerate(doubted) if not is_doubted]
        return min(trusted, key=seconds.__getitem__) if trusted and any(doubted) else None
