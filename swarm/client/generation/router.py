"""Gives each sequence a route and a KV cache on every hop of it, and others when workers fail.

Nothing is logged for failover. A sequence on a new route is replayed from its tokens: the hops that it kept return
their stored outputs, and only a new hop computes.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterable

from swarm.client.client import Client, ConnectedHop, Workload
from swarm.client.connection import Answer, Inbox, WorkerConnection
from swarm.client.generation.owners import Owners
from swarm.client.generation.prefix_index import PrefixIndex
from swarm.client.generation.requests import EngineStats
from swarm.client.generation.route import Hop, Route
from swarm.client.generation.sequence import Generation, Sequence
from swarm.client.retry import NOT_FINITE, NotFinite, RetryState
from swarm.errors import SwarmError
from swarm.model.serving.page_pool import PAGE
from swarm.scheduling.ranges import gaps
from swarm.wire import serving_pb2 as sv

_EXPECTED_TOKENS = 128  # Routing takes a completion to have at most this many.
_RETRY_SECONDS = 0.005, 0.25  # The shortest and the longest pause of a sequence that finds no route.
_ADMISSION_SECONDS = 0.02  # After this long, rounds go before the next sequence is placed.
_MIN_HANDED_OVER_TOKENS = 128  # A prompt with fewer uncached tokens is not worth a prefill worker.
_SENIORITY_SECONDS = 3600.0  # Beside a busy owner, others count as this much older, and so may preempt its sessions.
_MOVE_SECONDS = 2.0  # Pages have this long to arrive, and a millisecond more for each token.


class Router:
    """Owns the routes, and where each sequence is. Only the engine's thread uses it."""

    def __init__(
        self,
        client: Client,
        inbox: Inbox,
        may_sample: bool,
        stats: EngineStats,
        owners: Owners,
        fail: Callable[[Generation, Exception], None],
    ) -> None:
        """`fail` is called for a request that no route can serve."""
        self._client = client
        self._inbox = inbox
        self._may_sample = may_sample
        self._stats = stats
        self._owners = owners
        self._fail = fail
        self.routes: dict[tuple[Hop, ...], Route] = {}
        self.waiting: dict[Sequence, None] = {}
        self.retry_at = math.inf  # When a waiting sequence is next due.
        self._hops: dict[tuple[WorkerConnection, range], Hop] = {}
        # These two are by the id under which a worker answers.
        self.route_hops: dict[bytes, tuple[Route, int]] = {}
        self._sessions: dict[bytes, tuple[Sequence, Hop]] = {}
        self._prefixes = PrefixIndex()

    # Finding routes.

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        sequence.waiting_since = time.monotonic()
        sequence.retry_at = 0.0
        self.retry_at = 0.0

    def admit(self, now: float) -> None:
        """Try to place the waiting sequences that are due."""
        due = [each for each in self.waiting if each.retry_at <= now]
        if busy := self._owners.busy():
            due.sort(key=lambda sequence: sequence.generation.request.owner in busy)
        for sequence in due:
            if time.monotonic() - now > _ADMISSION_SECONDS:
                break
            if sequence not in self.waiting:
                continue
            retry = sequence.retry = sequence.retry or RetryState()
            retry.waited += max(0.0, now - sequence.waiting_since)
            sequence.waiting_since = now
            try:
                if not self._place(sequence, retry):
                    self._client.check_deadline(self._client.blocks, retry)
                    shortest, longest = _RETRY_SECONDS
                    sequence.retry_at = now + min(shortest + retry.waited / 8, longest)
            except SwarmError as error:
                self._fail(sequence.generation, error)
        self.retry_at = min((sequence.retry_at for sequence in self.waiting), default=math.inf)

    def _place(self, sequence: Sequence, retry: RetryState) -> bool:
        client = self._client
        if broken := [hop for hop in sequence.sessions if hop.connection.failure]:
            self.reroute(sequence, broken)
        kept = list(sequence.sessions)
        cached = self._prefixes.cached_tokens(_scope(sequence), sequence.ids) if client.spec.served.is_paged else {}
        steps = min(sequence.completion.remaining, _EXPECTED_TOKENS)
        workload = Workload(len(sequence.ids), max(1, steps), cached)
        hops = kept.copy()
        for blocks in gaps(len(client.blocks), [hop.blocks for hop in kept]):
            found = client.route_now(blocks, retry, sequence.number, workload)
            if found is None:
                for hop in hops[len(kept) :]:
                    hop.connection.forget_use(sequence.number)
                return False
            hops += map(self._hop, found)
        hops.sort(key=lambda hop: hop.blocks.start)
        sequence.reusable = min(len(sequence.ids) if hop in kept else cached.get(hop.worker, 0) for hop in hops)
        first_hops = self._prefill_hops(sequence, hops, retry, workload._replace(steps=1))
        if first_hops is None:
            return False
        del self.waiting[sequence]
        sequence.placed_at = time.monotonic()
        for hop in dict.fromkeys([*first_hops, *hops]):
            if hop not in kept:
                self._open_session(sequence, hop)
        if first_hops != hops:
            sequence.decode_hops = tuple(hops)
            sequence.goal = (len(sequence.ids) - 1) // PAGE * PAGE
            sequence.reusable = min(cached.get(hop.worker, 0) for hop in first_hops)
        self._attach(sequence, tuple(first_hops), 0)
        return True

    def _hop(self, found: ConnectedHop) -> Hop:
        if found not in self._hops:
            self._hops = {key: hop for key, hop in self._hops.items() if not hop.connection.failure}
            self._hops[found] = Hop(*found, self._client.is_volunteer(found.connection.peer.id))
        return self._hops[found]

    def _open_session(self, sequence: Sequence, hop: Hop) -> None:
        request = sequence.generation.request
        is_fork = sequence.completion.number and not sequence.first_token_at
        age = time.monotonic() - sequence.first_token_at if sequence.first_token_at else 0.0
        busy = self._owners.busy()
        if busy and request.owner not in busy:
            age += _SENIORITY_SECONDS
        message = sv.OpenSession(
            id=hop.session_id(sequence),
            session=sequence.number,
            span=sv.Span(first=hop.blocks.start, end=hop.blocks.stop),
            rows=1,
            tokens=len(sequence.ids) - (sequence.reusable if is_fork else 0),  # A fork shares its prompt's pages.
            age=age,
            is_for_rounds=True,
            owner=request.owner,
            weights=self._client.weights,
        )
        sequence.sessions.add(hop)
        sequence.opening.add(hop)
        self._sessions[message.id] = sequence, hop
        hop.connection.expect(message.id, self._inbox)
        hop.connection.send(message, adapter=request.adapter.pack(hop.blocks))

    def _attach(self, sequence: Sequence, hops: tuple[Hop, ...], position: int) -> None:
        route = self.routes.get(hops)
        if route is None:
            route = self.routes[hops] = Route(self._client, hops, self._inbox, self._may_sample)
            self.route_hops.update({id: (route, index) for index, id in enumerate(route.ids)})
        sequence.route = route
        sequence.rewind(position)
        route.sequences.add(sequence)
        route.offer(sequence)

    def record_prefix(self, sequence: Sequence) -> None:
        """Remember that the workers of its route have its tokens so far."""
        if sequence.route and sequence.cached >= PAGE:
            workers = [hop.worker for hop in sequence.route.hops]
            self._prefixes.record(_scope(sequence), sequence.ids[: sequence.cached], workers)

    # Prefill on other workers.

    def _prefill_hops(
        self, sequence: Sequence, hops: list[Hop], retry: RetryState, workload: Workload
    ) -> list[Hop] | None:
        """Return the hops that run a prompt for these, which may be the same, or None if one has yet to answer."""
        is_long = len(sequence.ids) - sequence.reusable >= _MIN_HANDED_OVER_TOKENS
        wants_only_last = sequence.next_output == len(sequence.ids) - 1 == sequence.goal - 1
        if not (sequence.may_hand_over and is_long and wants_only_last) or any(hop.is_volunteer for hop in hops):
            return hops
        found = [self._client.prefill_hop(hop.blocks, retry, sequence.number, workload) for hop in hops]
        if any(each and each.connection.round_trip is None for each in found):
            return None if retry.waited < _RETRY_SECONDS[1] else hops
        return [self._hop(each) if each else hop for each, hop in zip(found, hops, strict=True)]

    def move_pages(self, sequence: Sequence) -> None:
        """Have the prefill workers send a finished prompt's pages to the workers that decode."""
        assert sequence.route
        self.record_prefix(sequence)
        sequence.moved_by = time.monotonic() + _MOVE_SECONDS + sequence.cached / 1000
        for sender, receiver in zip(sequence.route.hops, sequence.decode_hops, strict=True):
            if sender is not receiver:
                sequence.moving.add(receiver)
                to = sv.Hop(peer=receiver.connection.peer, id=receiver.session_id(sequence))
                sender.connection.send(sv.MovePages(id=sender.session_id(sequence), to=to))

    def hand_over(self, sequence: Sequence) -> None:
        """Go on with the workers that decode. If any lacks its pages, the prompt is replayed there."""
        hops = sequence.decode_hops
        position = 0 if sequence.moving else sequence.cached
        self._stats.moved_pages += position // PAGE
        sequence.reusable = sequence.cached
        self._detach(sequence)
        self._close_sessions(sequence, sequence.sessions.difference(hops))
        self._attach(sequence, hops, position)

    # Answers and failures.

    def on_session_answer(self, answer: Answer) -> None:
        if answer.id not in self._sessions:
            return
        sequence, hop = self._sessions[answer.id]
        if answer.message is None:
            self._stats.failovers += 1
            self.lose(sequence, hop, answer, keeps_others=True)
        elif not isinstance(answer.message, sv.Output):
            self.lose(sequence, hop, answer)
        elif answer.message.number and hop in sequence.moving:
            sequence.moving.remove(hop)
            if not sequence.moving:
                self.hand_over(sequence)
        elif hop in sequence.opening:
            sequence.opening.remove(hop)
            if sequence.route:
                sequence.route.offer(sequence)

    def on_route_failure(self, route: Route, index: int, answer: Answer, error: str = "") -> None:
        """A hop's connection is gone, or it has refused the route or a round, or given a wrong answer."""
        for sequence in list(route.sequences):
            if sequence.route is route:  # A sibling's failure may have ended it.
                self._stats.failovers += 1
                self.lose(sequence, route.hops[index], answer, error, keeps_others=answer.message is None)
        self.close_route(route)

    def lose(self, sequence: Sequence, hop: Hop, answer: Answer, error: str = "", keeps_others: bool = False) -> None:
        """Count a failure against a worker, and find the sequence another route.

        Unless the worker is simply gone, all its KV caches are freed: two sequences must not each hold the memory that
        the other waits for.
        """
        retry = sequence.retry = sequence.retry or RetryState()
        try:
            if error:
                retry.record_error(hop.worker, error, NotFinite if error == NOT_FINITE else SwarmError)
            else:
                retry.accepts(hop.connection, answer, hop.blocks)
        except SwarmError as fatal:
            self._fail(sequence.generation, fatal)
        else:
            self.reroute(sequence, [hop] if keeps_others else sequence.sessions)

    def reroute(self, sequence: Sequence, left: Iterable[Hop]) -> None:
        """Have a sequence wait for a route that keeps its KV caches on all but these hops."""
        left = set(left)
        if sequence.decode_hops:
            left = set(sequence.sessions)
        elif left and any(hop.is_volunteer for hop in sequence.sessions):
            # The later KV caches were built from results that can no longer be checked.
            first = min(hop.blocks.start for hop in left)
            left = {hop for hop in sequence.sessions if hop.blocks.start >= first}
        if sequence.route and (sequence.cached or sequence.decode_hops):
            sequence.may_hand_over = False
        self._detach(sequence)
        self._close_sessions(sequence, left)
        if sequence not in self.waiting:
            self.add(sequence)

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's KV caches for good."""
        self.record_prefix(sequence)
        self._detach(sequence)
        self._close_sessions(sequence, sequence.sessions)
        self.waiting.pop(sequence, None)

    def close_route(self, route: Route) -> None:
        """Its sequences keep their KV caches, and get a new route."""
        for sequence in list(route.sequences):
            self.reroute(sequence, ())
        route.close()
        del self.routes[route.hops]
        for id in route.ids:
            del self.route_hops[id]

    def _detach(self, sequence: Sequence) -> None:
        if sequence.route:
            sequence.route.remove(sequence)
        if sequence.decode_hops:
            sequence.may_hand_over = False
            sequence.goal = len(sequence.ids)
        sequence.route = None
        sequence.decode_hops = ()
        sequence.moving.clear()
        sequence.moved_by = math.inf
        sequence.states.clear()
        sequence.rewind(0)

    def _close_sessions(self, sequence: Sequence, hops: Iterable[Hop]) -> None:
        for hop in sequence.sessions.intersection(hops):
            id = hop.session_id(sequence)
            del self._sessions[id]
            hop.connection.close_id(id, sequence.number)
            sequence.sessions.remove(hop)
            sequence.opening.discard(hop)


def _scope(sequence: Sequence) -> Hashable:
    request = sequence.generation.request
    return request.owner, id(request.adapter) if request.adapter.entries else 0
