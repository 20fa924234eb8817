"""Watches the routes in use for what sends no message: a frozen worker, a lost round, a worker that should be left."""

import time
from collections import Counter

from swarm.client.client import Client
from swarm.client.connection import Answer, WorkerConnection
from swarm.client.generation.requests import EngineStats
from swarm.client.generation.route import Hop, Route, SentRound
from swarm.client.generation.router import Router
from swarm.client.retry import MAX_TIMEOUT_DOUBLINGS, RetryState
from swarm.wire import serving_pb2 as sv

CHECK_SECONDS = 0.05
# A worker that others can replace is left when a ping has had no answer for this long, and for four round trips.
_SPARE_SILENCE = 0.6
_OVERDUE_SECONDS = 1.0
_STAY_SECONDS = 3.0  # Sequences that found no room elsewhere stay this long on a draining worker.
_IDLE_ROUTE_SECONDS = 30.0
_FORGIVE_SECONDS = 600.0
_NO_ANSWER = Answer(b"", None)


class RouteMonitor:
    """The engine calls `check` every `CHECK_SECONDS` while it has requests."""

    def __init__(self, client: Client, router: Router, stats: EngineStats) -> None:
        self._client = client
        self._router = router
        self._stats = stats
        self._timeouts: Counter[str] = Counter()  # Each doubles a worker's time, in case it is only slow.
        self._forgiven_at = time.monotonic()
        self._searched_at = 0.0

    def check(self, now: float) -> None:
        routes = [route for route in self._router.routes.values() if route.sequences]
        opening = (hop for route in routes for sequence in route.sequences for hop in sequence.opening)
        for connection in {hop.connection for hop in (*opening, *(hop for route in routes for hop in route.hops))}:
            self._check_connection(connection)
        for route in routes:
            self.leave_unusable_workers(route)
            for sequence in [each for each in route.sequences if each.moved_by < now]:
                self._router.hand_over(sequence)
        if now - self._searched_at > _OVERDUE_SECONDS:
            self._searched_at = now
            for route in list(self._router.routes.values()):
                self._review(route, now)
        if now - self._forgiven_at > _FORGIVE_SECONDS:
            self._forgiven_at = now
            self._timeouts.clear()

    def _check_connection(self, connection: WorkerConnection) -> None:
        if connection.failure:
            return
        worker = connection.peer.id
        factor = 2 ** min(MAX_TIMEOUT_DOUBLINGS, self._timeouts[worker])
        connection.check(factor)
        silence = connection.unanswered_seconds()
        if silence > factor * _SPARE_SILENCE + 4 * (connection.round_trip or 0):
            span = self._client.workers.get(worker)
            if span is None or self._client.covers(span, [worker]):
                connection.time_out(f"silent for {silence:.1f} s")
        if connection.timed_out:
            self._timeouts[worker] += 1
            self._stats.timeouts += 1

    def leave_unusable_workers(self, route: Route) -> None:
        """Leave the workers that are ruled out, and those that drain if others can take over."""
        if left := [hop for hop in route.hops if self._should_leave(route, hop)]:
            for sequence in list(route.sequences):
                self._router.reroute(sequence, left)
            self._router.close_route(route)

    def _should_leave(self, route: Route, hop: Hop) -> bool:
        client = self._client
        if not client.may_use(hop.worker):
            return True
        if route.began_draining and time.monotonic() - route.opened_at < _STAY_SECONDS:
            return False
        if client.is_draining(hop.worker):
            return client.route_now(hop.blocks, RetryState(), None, avoid_draining=True) is not None
        return False

    def _review(self, route: Route, now: float) -> None:
        """A worker may answer every ping and nothing else, so each of its other answers has a deadline too."""
        late_before = now - self._client.hang_seconds
        error = f"it gave no answer in {self._client.hang_seconds:g} s"
        for sequence in list(route.sequences):
            for hop in sequence.sessions:
                hop.connection.record_use(sequence.number)
            if sequence.opening and sequence.placed_at < late_before:
                self._router.lose(sequence, next(iter(sequence.opening)), _NO_ANSWER, error)
        number, oldest = next(iter(route.in_flight.items()), (0, None))
        if route.opening and route.opened_at < late_before:
            self._router.on_route_failure(route, min(route.opening), _NO_ANSWER, error)
        elif oldest and oldest.sent_at < late_before:
            self._router.on_route_failure(route, route.owing_hop(oldest), _NO_ANSWER, error)
        elif oldest and now - oldest.sent_at > _OVERDUE_SECONDS:
            self._search(route, number, oldest)
        elif not route.sequences and now - route.used_at > _IDLE_ROUTE_SECONDS:
            self._router.close_route(route)

    def _search(self, route: Route, number: int, sent: SentRound) -> None:
        """Ask every hop about a round. One that no hop has, twice in a row, was lost between two of them."""
        if len(sent.found) == len(route.hops):
            arrived = [sent.found[index].has_arrived for index in range(len(route.hops))]
            is_held = all(arrived) or any(each.is_queued for each in sent.found.values())
            sent.misses = 0 if is_held else sent.misses + 1
            if sent.misses > 1:
                missed = arrived.index(False)
                if missed:
                    self._client.record_failed_push(route.hops[missed - 1].worker, route.hops[missed].worker)
                self._router.close_route(route)
                return
        elif sent.is_searched:
            return  # A hop answers after the job that it is busy with.
        sent.is_searched = True
        sent.found.clear()
        for hop, id in zip(route.hops, route.ids, strict=True):
            hop.connection.send(sv.FindRound(id=id, number=number))
