"""Answers the coordinator's generation engine on a training worker, between two steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.model.common import DTYPES
from swarm.model.meta_model import parse_config
from swarm.model.serving.span import SpanModel
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import Payload, tensors_of
from swarm.wire.serving_codec import MAX_REQUEST_BYTES
from swarm.worker.colocated.replica import Replica
from swarm.worker.role import WorkerServices
from swarm.worker.serving.client_stream import ClientStream, request_id
from swarm.worker.serving.profiler import SpanProfile
from swarm.worker.serving.refusals import RequestRefused, to_refusal
from swarm.worker.training.current_weights import CurrentWeights


class Held(NamedTuple):
    """The commit that made a worker's weights, and the blocks of its stages."""

    version: int
    spans: list[tuple[int, int]]


class ColocatedServer:
    """The `RequestHandler` of a training worker. It runs rounds, and nothing else that a serving worker does.

    The first request for a version builds its `Replica`. A request for any other version is refused for now.
    """

    message_limit = MAX_REQUEST_BYTES

    def __init__(
        self,
        spec: pb.RunSpec,
        worker: str,
        device: torch.device,
        services: WorkerServices,
        held: Callable[[], Held],
        weights: Callable[[], CurrentWeights],
    ) -> None:
        self.run = spec.run
        self._spec = spec
        self._worker = worker
        self._device = device
        self._services = services
        self._held = held
        self._weights = weights
        self._span: SpanModel | None = None
        self._profile: tuple[list[tuple[int, int]], SpanProfile] | None = None  # It is for these spans.
        self._replica: Replica | None = None
        self._replica_of = Held(0, [])

    # The replica.

    def release(self) -> None:
        """Drop the served weights and every KV cache. The client replays what it still wants."""
        if self._replica:
            self._replica.close()
            self._replica = None

    def _current(self) -> Replica | None:
        if self._replica_of != self._held():
            self.release()
        return self._replica

    def _replica_for(self, version: int) -> Replica:
        held = self._held()
        if not version or version != held.version:
            raise RequestRefused(sv.Refusal.NOT_HELD, "its weights are of another commit")
        replica = self._replica = self._current() or self._build(held.spans)
        self._replica_of = held
        return replica

    def _build(self, spans: list[tuple[int, int]]) -> Replica:
        weights = self._weights()
        span = self._span
        if span is None or span.dtype != DTYPES[weights.precision]:
            span = self._span = SpanModel(parse_config(self._spec.config), self._device, weights.precision)
            span.on_progress = self._services.note_progress
            self._profile = None
        blocks = [index for first, end in spans for index in range(first, end)]
        replica = Replica(span, self._spec.colocated, weights, blocks, self._push)
        context = replica.context
        try:
            if self._profile is None or self._profile[0] != spans:
                self._profile = spans, SpanProfile(span, context.runner, range(*spans[0]), context.max_positions, False)
        except BaseException:
            replica.close()
            raise
        context.profile = self._profile[1]
        return replica

    # Requests.

    def handle_request(self, stream: ClientStream, request: Any, payload: Payload) -> None:
        try:
            self._dispatch(stream, request, tensors_of(payload))
        except Exception as error:
            stream.refuse(to_refusal(error, f"handling a {type(request).__name__}"), request_id(request))

    def _dispatch(self, stream: ClientStream, request: Any, tensors: tuple[Tensor, ...]) -> None:
        if isinstance(request, sv.OpenSession):
            self._replica_for(request.weights).sessions.open(stream, request, tensors)
        elif isinstance(request, sv.OpenRoute):
            self._replica_for(request.weights).rounds.open(stream, request)
        elif not isinstance(request, sv.Round | sv.FindRound | sv.Close):
            raise BadCall(f"a training worker takes no {type(request).__name__}")
        elif (replica := self._current()) is None:
            return  # The client has been told that its route is gone.
        elif isinstance(request, sv.Close) and replica.sessions.owner(request.id) is stream:
            replica.sessions.close(request.id)
        elif replica.rounds.owner(request.id) is not stream:
            return
        elif isinstance(request, sv.Close):
            replica.rounds.close(request.id)
        elif isinstance(request, sv.FindRound):
            replica.rounds.find(request)
        else:
            self.add_round(request, (replica.embed(request),) if request.tokens else tensors)

    def add_round(self, message: sv.Round, payload: Payload) -> None:
        """Take a round from the client or the previous hop. Nobody else knows the id in it."""
        if replica := self._current():
            replica.rounds.add(message, [tensor.cpu() for tensor in tensors_of(payload)])
            self._services.post(self._work)

    def _work(self) -> None:
        replica = self._current()
        if replica and replica.rounds.has_work:
            replica.rounds.work()

    def _push(self, hop: sv.Hop, message: sv.Round, hidden: Any) -> None:
        if hop.peer.id == self._worker:
            self._services.post(functools.partial(self.add_round, message, hidden))
        else:
            self._services.send(hop.peer, message, hidden)

    def touch(self, stream: ClientStream, id: bytes) -> None:
        pass

    def on_disconnect(self, stream: ClientStream) -> None:
        if replica := self._replica:
            replica.rounds.evict_if(lambda owner, _: owner is stream, "its client left")
            replica.sessions.evict_if(lambda owner, _: owner is stream, "its client left")
