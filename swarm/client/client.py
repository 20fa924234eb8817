"""A client's view of a swarm: its map, its connections, and the choice of workers for a route."""

import os
import random
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from swarm.client.cluster_watcher import ClusterWatcher
from swarm.client.connection import WorkerConnection
from swarm.client.retry import CallTooLarge, RetryState, log
from swarm.errors import BadCall, InputError, MissingBlocks, SwarmError
from swarm.model.common import DTYPES
from swarm.model.meta_model import parse_config
from swarm.scheduling.ranges import gaps, name_blocks
from swarm.scheduling.serving.routing import SpanCost, cheapest_route
from swarm.scheduling.sketches import default_tolerance
from swarm.settings import ServeSettings, WorkerSettings
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import WORKER, parse_invite, role_of
from swarm.wire.coordinator_channel import ANSWER_SECONDS, CoordinatorChannel, connect
from swarm.wire.degrees import is_on_cpu

DEFAULT_TIMEOUT = 120.0
_HOP_SECONDS = 0.0005  # What a hop costs beyond its round trip.
_LAST_RESORT_FACTOR = 1000  # Draining, only prefilling, offloading and each error multiply a worker's cost by this.
_POLL_SECONDS = 0.05
_WARN_AFTER_SECONDS = 5.0
_SPOT_CHECK_TIMEOUT = 5.0
_PUSH_RETRY_SECONDS = 60.0
_FORGET_SECONDS = 60.0  # A worker that has left the map is forgotten after this long.
_MAX_RECONNECT_SECONDS = 5.0
_random = random.SystemRandom()  # A volunteer must not be able to predict which results are checked.


class ConnectedHop(NamedTuple):
    """A hop of a route, with a connection to its worker."""

    connection: WorkerConnection
    blocks: range


class Workload(NamedTuple):
    """What a route is chosen for."""

    tokens: int = 1  # In its first request.
    steps: int = 1  # Its requests in all. The later ones have a token each.
    cached: Mapping[str, int] = {}  # How many of the first request's tokens each worker is expected to have.


_ONE_TOKEN = Workload()


@dataclass
class _KnownWorker:
    connection: WorkerConnection | None = None
    failures: int = 0  # Attempts to connect that have failed in a row.
    retry_at: float = 0.0


def _close(channel: CoordinatorChannel, watcher: ClusterWatcher, known: dict[str, _KnownWorker]) -> None:
    watcher.close()
    for worker in list(known.values()):
        if worker.connection:
            worker.connection.fail("the client was closed")
    channel.close()


def _uncovered(blocks: range, spans: Iterable[range]) -> list[range]:
    return gaps(blocks.stop, [range(blocks.start), *spans])


class Client:
    """A connection to a swarm that serves a model. Any thread may use it.

    `timeout`, `allowed_workers`, `blocked_workers` and `check_rate` may be changed at any time.
    """

    def __init__(
        self,
        invite: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        allowed_workers: Collection[str] | None = None,
        blocked_workers: Collection[str] = (),
    ) -> None:
        invite = invite or os.environ.get("SWARM_INVITE")
        if not invite:
            raise InputError("give the swarm's invite for clients as swarm=, or in SWARM_INVITE")
        if isinstance(allowed_workers, str) or isinstance(blocked_workers, str) or not timeout >= 0:
            raise BadCall("allowed_workers and blocked_workers are lists of ids, and timeout is in seconds")
        self.timeout = timeout
        self.allowed_workers = allowed_workers
        self.blocked_workers = blocked_workers or ()

        parsed = parse_invite(invite)
        if role_of(parsed) == WORKER:
            raise InputError("that invite is for workers (`join`); a client needs the `connect` invite")
        self.channel = connect(parsed)
        self.spec, settings = self._describe()
        served = self.spec.served
        self.config = parse_config(self.spec.config)
        self.dtype = DTYPES[served.precision]
        self.blocks = range(self.config.num_hidden_layers)
        self._silence = settings.timeouts.silence
        self.hang_seconds = settings.timeouts.hang

        rounds_to_int8 = served.int8_activations or served.integer_products or served.int8_kv_cache
        coarsest_precision = "bf16" if rounds_to_int8 else served.precision
        self.tolerance = settings.checks.tolerance or default_tolerance(coarsest_precision, served.has_experts)
        self.check_rate = settings.checks.rate
        self.reports_suspects = True
        self.uses_links = False  # A link is quicker than gRPC, but takes only one tensor in a message.
        self.weights = 0  # A training run's workers serve only the version of the weights that a request names.
        self._checked: set[str] = set()
        self._failed_checks: set[str] = set()

        self._changed = threading.Event()
        self._lock = threading.Lock()
        self._known: dict[str, _KnownWorker] = {}
        self._no_push_until: dict[tuple[str, str], float] = {}
        self._watcher = ClusterWatcher(self.channel, self.spec.run, self._changed)
        self._closer = weakref.finalize(self, _close, self.channel, self._watcher, self._known)
        self._watcher.has_map.wait(ANSWER_SECONDS)

    def _describe(self) -> tuple[pb.RunSpec, WorkerSettings]:
        spec = self.channel.describe()
        if not spec.HasField("served"):
            raise InputError("that swarm is training; only one that `swarm serve` started takes clients")
        return spec, ServeSettings.model_validate_json(spec.settings)

    def __deepcopy__(self, _memo: Any) -> "Client":
        return self

    def close(self) -> None:
        self._closer()

    # The workers.

    @property
    def workers(self) -> dict[str, range]:
        """The blocks that each worker serves."""
        members = self._watcher.members
        return {id: range(span.first, span.end) for id, member in members.items() for span in member.blocks}

    @property
    def cache_usage(self) -> float:
        """The share of the fullest worker's KV cache that is in use."""
        loads = [member.load for member in self._watcher.members.values()]
        return max((load.cache_used / load.cache_size for load in loads if load.cache_size), default=0.0)

    def may_use(self, worker: str) -> bool:
        if self.allowed_workers is not None and worker not in self.allowed_workers:
            return False
        return not (worker in self.blocked_workers or worker in self._watcher.banned or worker in self._failed_checks)

    def covers(self, blocks: range, excluded: Collection[str]) -> bool:
        """Return whether the blocks can be run without the excluded workers, and not far more slowly by a volunteer."""
        if not any(map(self.is_offloading, excluded)):
            excluded = {*excluded, *(id for id in self.workers if self.is_offloading(id) and self.is_volunteer(id))}
        return not _uncovered(blocks, (span for _, span in self._usable_spans(excluded, "")))

    def _usable_spans(self, excluded: Collection[str], device: str) -> list[tuple[str, range]]:
        """A worker that trains may have several spans."""
        return [
            (id, range(span.first, span.end))
            for id, member in self._watcher.members.items()
            if self.may_use(id) and id not in excluded and device in ("", member.machine.device)
            for span in member.blocks
        ]

    def is_draining(self, worker: str) -> bool:
        member = self._watcher.members.get(worker)
        return member is not None and member.state == "draining"

    def is_offloading(self, worker: str) -> bool:
        member = self._watcher.members.get(worker)
        return member is not None and bool(member.machine.offload)

    def device_of(self, worker: str) -> str:
        member = self._watcher.members.get(worker)
        return "" if member is None else member.machine.device

    def load_of(self, worker: str) -> sv.Occupancy:
        member = self._watcher.members.get(worker)
        return sv.Occupancy() if member is None else member.load

    def can_push(self, sender: str, receiver: str) -> bool:
        """Return whether one worker is expected to pass its outputs straight to another."""
        return self._no_push_until.get((sender, receiver), 0.0) < time.monotonic()

    def record_failed_push(self, sender: str, receiver: str) -> None:
        """Carry the hidden states between two workers through this client for a while."""
        self._no_push_until[sender, receiver] = time.monotonic() + _PUSH_RETRY_SECONDS

    # Spot checks.

    def is_volunteer(self, worker: str) -> bool:
        member = self._watcher.members.get(worker)
        return member is None or member.machine.is_volunteer

    def is_check_due(self, worker: str, new_share: float = 1.0) -> bool:
        """A volunteer's first result is always checked. `new_share` is the new part of what a check would compute."""
        if not (self.check_rate and self.is_volunteer(worker)):
            return False
        return worker not in self._checked or self.check_rate == 1 or _random.random() < self.check_rate * new_share

    def record_passed_check(self, worker: str) -> None:
        self._checked.add(worker)

    def record_failed_check(self, worker: str) -> None:
        """Never use the worker again, and report it."""
        self._failed_checks.add(worker)
        self.doubt(worker)

    def doubt(self, worker: str) -> None:
        """Check the worker's next result, and report it. The coordinator trusts no client, and checks for itself."""
        self._checked.discard(worker)
        if self.reports_suspects:
            with suppress(SwarmError):
                self.channel.doubt(worker, timeout=2)

    # Routes.

    def route(
        self, blocks: range, retry: RetryState, user: object, tokens: int = 1, device: str = ""
    ) -> list[ConnectedHop]:
        """Wait for the quickest route for requests of this many tokens, on one kind of device if that is given.

        `user` is the session or pass that will take it, and counts towards the load of its workers.
        """
        while True:
            started = time.monotonic()
            self._changed.clear()
            if hops := self.route_now(blocks, retry, user, Workload(tokens), device):
                return hops
            self._changed.wait(_POLL_SECONDS)
            retry.waited += time.monotonic() - started
            retry.check()
            self.check_deadline(blocks, retry, device)

    def route_now(
        self,
        blocks: range,
        retry: RetryState,
        user: object,
        workload: Workload = _ONE_TOKEN,
        device: str = "",
        avoid_draining: bool = False,
    ) -> list[ConnectedHop] | None:
        """Return the quickest route, or None if there is none or one of its workers has yet to answer."""
        if not self._closer.alive:
            raise BadCall("the model's connection to the swarm was closed")
        if refusal := self._watcher.refusal:
            raise type(refusal)(*refusal.args)  # Each thread needs an exception of its own.
        with self._lock:
            members = self._watcher.members
            self._drop_failed_connections(members)
            candidates = [member for member in members.values() if self._is_candidate(member, retry, device)]
            if avoid_draining:
                candidates = [member for member in candidates if member.state != "draining"]
            costs = [self._cost(member, span, workload, retry) for member in candidates for span in member.blocks]
            planned = cheapest_route(blocks, costs)
            if not planned:
                return None
            hops = [ConnectedHop(self._connect(members[hop.worker]), hop.span) for hop in planned]
            if any(hop.connection.round_trip is None for hop in hops):
                return None
            for hop in hops:
                hop.connection.record_use(user)
            return hops

    def prefill_hop(self, blocks: range, retry: RetryState, user: object, workload: Workload) -> ConnectedHop | None:
        """Return the quickest prefill worker that has all of these blocks, if any. It may have yet to answer."""
        with self._lock:
            suitable = [
                member
                for member in self._watcher.members.values()
                if member.is_prefill and member.state == "active" and self._is_candidate(member, retry, "")
                if member.blocks[0].first <= blocks.start and blocks.stop <= member.blocks[0].end
            ]
            if not suitable:
                return None
            quickest = min(suitable, key=lambda each: self._cost(each, each.blocks[0], workload, retry).block_seconds)
            connection = self._connect(quickest)
            connection.record_use(user)
            return ConnectedHop(connection, blocks)

    def trusted_connection(self, retry: RetryState, on_gpu: bool) -> WorkerConnection | None:
        """Connect to a worker of the fleet: the same for as long as it works, and with the last block if possible."""

        def is_suitable(member: pb.WorkerInfo) -> bool:
            if member.machine.is_volunteer or member.state != "active":
                return False
            if on_gpu and is_on_cpu(member.machine):
                return False
            return self._is_candidate(member, retry, "")

        with self._lock:
            members = self._watcher.members
            self._drop_failed_connections(members)
            suitable = [member for member in members.values() if is_suitable(member)]
            if not suitable:
                return None
            return self._connect(max(suitable, key=lambda member: (member.blocks[0].end, member.machine.peer.id)))

    def _is_candidate(self, member: pb.WorkerInfo, retry: RetryState, device: str) -> bool:
        id = member.machine.peer.id
        if not member.blocks or device not in ("", member.machine.device):
            return False
        if id in self._known and self._known[id].retry_at > time.monotonic():
            return False
        return self.may_use(id) and id not in retry.excluded and not retry.is_backing_off(id)

    def _cost(self, member: pb.WorkerInfo, span: sv.Span, workload: Workload, retry: RetryState) -> SpanCost:
        """An untried worker is taken to be near. While it does not answer, it seems ever further away."""
        id = member.machine.peer.id
        load = self.load_of(id)
        users = load.users
        round_trip = 0.0
        connection = self._known[id].connection if id in self._known else None
        if connection:
            users = connection.users(load.users)
            round_trip = connection.round_trip or time.monotonic() - connection.opened_at
        strikes = retry.errors[id]
        if member.state == "draining" or member.is_prefill:
            strikes += 1
        if member.machine.offload:
            strikes += 1
        penalty = _LAST_RESORT_FACTOR**strikes
        further_tokens = max(0, workload.tokens - 1 - workload.cached.get(id, 0))
        block_seconds = (workload.steps * load.block_seconds + further_tokens * load.token_seconds) * (1 + users)
        hop_seconds = workload.steps * (round_trip + _HOP_SECONDS)
        blocks = range(span.first, span.end)
        return SpanCost(id, blocks, penalty * block_seconds, penalty * hop_seconds, retry.max_blocks.get(id))

    # Connections.

    def _connect(self, member: pb.WorkerInfo) -> WorkerConnection:
        """Return the connection to a worker. New ones are direct and relayed in turn, until one works."""
        peer = member.machine.peer
        known = self._known.setdefault(peer.id, _KnownWorker())
        if known.connection is None:
            is_relayed = not peer.address or known.failures % 2 == 1
            timeout = self._silence * (1 + min(known.failures // 2, 4))  # A far worker may need longer to connect.
            known.connection = WorkerConnection(
                peer, self.channel, self.spec.run, timeout, is_relayed, self._changed, self.uses_links
            )
        return known.connection

    def _drop_failed_connections(self, members: dict[str, pb.WorkerInfo]) -> None:
        now = time.monotonic()
        for id, known in list(self._known.items()):
            connection = known.connection
            if connection is None:
                if id not in members and now > known.retry_at + _FORGET_SECONDS:
                    del self._known[id]
                continue
            if connection.round_trip is None:
                connection.check()
            if connection.failure:
                self._back_off(known, connection, now)

    def _back_off(self, known: _KnownWorker, failed: WorkerConnection, now: float) -> None:
        known.connection = None
        if failed.round_trip is None:
            known.failures += 1
        else:
            known.failures = 0
        known.retry_at = now
        if known.failures > 1:
            known.retry_at += min(_MAX_RECONNECT_SECONDS, 0.1 * known.failures**2)
        if failed.timed_out:
            known.retry_at += self._silence

    # Waiting for a route.

    def check_deadline(self, blocks: range, retry: RetryState, device: str = "") -> None:
        """Raise if a call has waited too long or can never fit, and warn once if it waits long."""
        timeout = _SPOT_CHECK_TIMEOUT if retry.excluded else max(self.timeout, 1.0)
        is_late = retry.waited > timeout
        should_warn = retry.waited > _WARN_AFTER_SECONDS and not retry.has_warned
        if not (is_late or should_warn or retry.max_blocks):
            return
        spans = self._usable_spans(retry.excluded, device)
        missing = _uncovered(blocks, (span for _, span in spans))
        if not missing:
            _check_memory(blocks, spans, retry)
            failing = {id for id, known in list(self._known.items()) if known.failures} | retry.reasons.keys()
            working_spans = [span for id, span in spans if id not in failing]
            missing = _uncovered(blocks, working_spans) or [blocks]
        if is_late:
            raise self._missing_blocks_error(missing, retry, device)
        if should_warn:
            retry.has_warned = True
            log.warning("waiting up to %.0f s for a worker to take blocks %s", self.timeout, name_blocks(missing))

    def _missing_blocks_error(self, missing: list[range], retry: RetryState, device: str) -> MissingBlocks:
        notes = [f"worker {id}: {reason}" for id, reason in list(retry.reasons.items())[-3:]]
        if not all(self.may_use(worker) for worker in self.workers):
            notes.append("allowed_workers or blocked_workers rule some out")
        if device:
            notes.append(f"a pass with dropout must end on the kind of device that began it, {device}")
        if not self._watcher.is_current:
            notes.append("the coordinator does not answer")
        message = f"no worker took blocks {name_blocks(missing)} within {self.timeout:g} s"
        if notes:
            message += f" ({'; '.join(notes)})"
        return MissingBlocks(message, missing)


def _check_memory(blocks: range, spans: list[tuple[str, range]], retry: RetryState) -> None:
    """Raise CallTooLarge if no route keeps within the numbers of blocks that the workers have memory for."""
    costs = [SpanCost(id, span, 1, 1, retry.max_blocks.get(id)) for id, span in spans]
    if not cheapest_route(blocks, costs):
        reason = retry.reasons[min(retry.max_blocks)]
        raise CallTooLarge(f"the workers with blocks {name_blocks([blocks])} lack the memory for this call: {reason}")
