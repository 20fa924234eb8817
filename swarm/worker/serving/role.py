"""A worker's serving role: it loads the span that the coordinator assigns, and dispatches clients' requests."""

import functools
import json
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from swarm.errors import InputError
from swarm.logs import log_exception
from swarm.model.meta_model import block_part, parse_config
from swarm.model.recurrent import is_recurrent
from swarm.model.serving.group_check import check_group_parity
from swarm.model.serving.offload.plan import OffloadPlan, plan_offload
from swarm.model.serving.offload.span import OffloadedSpan
from swarm.model.serving.span import SpanModel, avoid_cudnn_attention
from swarm.model.side_inputs import stream_width
from swarm.model.weights import Pretrained
from swarm.precision import stored_precision
from swarm.settings import ServeSettings
from swarm.settings.serve import NOT_IN_GROUPS
from swarm.storage.model_files import ModelFiles
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import FLEET, Caller
from swarm.wire.frames import Payload, tensors_of
from swarm.wire.int8_codec import Int8Tensor, decode_int8, encode_int8
from swarm.wire.serving_codec import MAX_REQUEST_BYTES, MAX_ROWS
from swarm.worker.device import Device
from swarm.worker.role import Holding, WorkerServices
from swarm.worker.serving.batch_scheduler import BatchScheduler, StepRequest
from swarm.worker.serving.client_stream import ClientStream, request_id
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.finetune import ForwardBackward
from swarm.worker.serving.group.group_span import GroupSpan
from swarm.worker.serving.group.span_rank import SpanOptions
from swarm.worker.serving.lm_head import RemoteLMHead
from swarm.worker.serving.page_transfer import PageTransfers, largest_message
from swarm.worker.serving.profiler import SpanProfile, warm_up
from swarm.worker.serving.refusals import RequestRefused
from swarm.worker.serving.rounds import RoundRunner
from swarm.worker.serving.sessions import Session, SessionManager

_WEIGHTS_SHARE = 0.7  # Weights take up to this share of the memory. The rest is for KV caches and passes.
_SOLE_BLOCK_SHARE = 0.9


def _blocks_that_fit(block_bytes: int, memory: float) -> int:
    blocks = int(_WEIGHTS_SHARE * memory / block_bytes)
    if blocks == 0 and block_bytes <= _SOLE_BLOCK_SHARE * memory:
        return 1
    return blocks


class ServingRole:
    """Implements `Role` for the worker's process, and `RequestHandler` for its clients' streams."""

    push_backlog = 16

    def __init__(self, spec: pb.RunSpec, machine: pb.Machine, device: Device, services: WorkerServices) -> None:
        served = spec.served
        self._settings = ServeSettings.model_validate_json(spec.settings)
        self.run = spec.run
        self.timeouts = self._settings.timeouts
        self._machine = machine
        self._services = services
        self._has_dropout = served.has_dropout
        self._int8_activations = served.int8_activations

        device.require(served.precision)
        avoid_cudnn_attention()
        self._error = ""
        span = self._new_span(spec, device)
        blocks = len(span.meta_model.blocks)
        block_bytes = int(max(span.block_bytes(index) for index in range(blocks)))
        wanted = min(blocks, machine.capacity or blocks)
        machine.capacity = min(wanted, _blocks_that_fit(block_bytes, device.memory))
        free_memory = device.memory - machine.capacity * block_bytes
        if plan := self._plan_offload(span, spec, device, wanted):
            options = (served.precision, served.quantize or None, served.integer_products)
            span = OffloadedSpan(parse_config(spec.config), device.torch, *options, plan)
            machine.capacity = plan.blocks
            free_memory = device.memory - int(plan.weight_memory)
        else:
            machine.ClearField("offload")
        span.on_progress = services.note_progress
        if not machine.capacity and not self._error:
            where = " on each device" if services.group else ""
            self._error = f"a block takes {block_bytes >> 20:,} MiB, and it has {device.memory >> 20:,} MiB{where}"

        paged_share = self._settings.cache_share if served.is_paged else 0.0
        self.context = ServingContext(span, free_memory, paged_share, served.int8_kv_cache)
        self._sessions = SessionManager(self.context)
        self._scheduler = BatchScheduler(self.context, self._sessions, self._deliver)
        self._passes = ForwardBackward(self.context)
        self._lm_head = None
        if not machine.is_volunteer:
            self._lm_head = RemoteLMHead(self.context, services, served, lambda: self._files)
        self._rounds = RoundRunner(self.context, self._sessions, self._lm_head, self._push, self._int8_activations)
        self._page_transfers = PageTransfers(self.context, self._sessions, self._push)
        # Each kind of work gets a turn of a few tens of milliseconds.
        self._turns: deque[Any] = deque([self._rounds, self._scheduler, self._page_transfers, self._passes])
        self.push_limit = MAX_ROWS * stream_width(span.meta_model.config) * span.dtype.itemsize
        if runner := self.context.runner:
            self.push_limit = max(self.push_limit, largest_message(runner.pool, machine.capacity))
        self.message_limit = min(MAX_REQUEST_BYTES, int(self.context.budget.total))

        self._assigned = range(0)
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loaded: set[int] = set()  # Only the loader's thread uses this.

    def _new_span(self, spec: pb.RunSpec, device: Device) -> SpanModel | GroupSpan:
        """A group that cannot serve the model sets `_error`, and gets a span that is never loaded."""
        served = spec.served
        config = parse_config(spec.config)
        options = SpanOptions(spec.config, served.precision, served.quantize or None, served.integer_products)
        if group := self._services.group:
            try:
                if served.int8_kv_cache or self._machine.offload:
                    raise InputError(NOT_IN_GROUPS)
                check_group_parity(config, group.parallel, options.quantize, served.is_paged)
                return GroupSpan(group, options)
            except InputError as error:
                self._error = str(error)
        return SpanModel(config, device.torch, *options[1:])

    def _plan_offload(
        self, span: SpanModel | GroupSpan, spec: pb.RunSpec, device: Device, wanted: int
    ) -> OffloadPlan | None:
        """Return a plan if the worker may offload, and would then hold more blocks. A volunteer decides for itself."""
        machine = self._machine
        if not machine.is_volunteer:
            machine.offload = self._settings.offload_to or ""
        if not machine.offload or machine.capacity == wanted or self._error or isinstance(span, GroupSpan):
            return None
        folder = (
            self._services.file_access.scratch(self._settings.offload_folder) if machine.offload == "disk" else None
        )
        try:
            stored = stored_precision(json.loads(spec.config))
            plan = plan_offload(span, wanted, device.memory, _WEIGHTS_SHARE, device.host_memory, folder, stored)
        except InputError as error:
            self._error = str(error)
            return None
        return plan if plan.blocks > machine.capacity else None

    @property
    def has_work(self) -> bool:
        return any(each.has_work for each in self._turns)

    def work(self) -> None:
        for _ in range(len(self._turns)):
            self._turns.rotate(-1)
            if self._turns[-1].has_work:
                self._turns[-1].work()
                return

    def introduce(self, spec: pb.RunSpec, network: pb.Machine) -> None:
        self.timeouts = ServeSettings.model_validate_json(spec.settings).timeouts
        self._machine.ClearField("peer")
        self._machine.MergeFrom(network)
        span = sv.Span(first=self._assigned.start, end=self._assigned.stop)
        self._services.report(pb.Hello(machine=self._machine, span=span, error=self._error))

    def occupancy(self) -> sv.Occupancy | None:
        context = self.context
        if not context.has_profile:
            return None
        load = sv.Occupancy(
            block_seconds=context.profile.block_seconds,
            token_seconds=context.profile.token_seconds,
            sessions=self._sessions.count,
            users=context.users.count,
        )
        if context.runner:
            pool = context.runner.pool
            load.cache_used = pool.used * pool.slot_bytes
            load.cache_size = pool.total * pool.slot_bytes
        return load

    def holding(self) -> Holding:
        held = self.context.held
        spans = [(held.start, held.stop)] if held else []
        return Holding(spans, self.context.tokens)

    def close(self) -> None:
        self._move_to(range(0))
        if self.context.runner:  # The next role needs the memory now.
            self.context.runner.close()
        if isinstance(self.context.span, GroupSpan):
            self.context.span.close()

    # Loading the span.

    def command(self, command: Any) -> None:
        if isinstance(command, sv.Span):
            self._move_to(range(command.first, command.end))

    def _move_to(self, assigned: range) -> None:
        """Start loading another span. The blocks that stay go on serving meanwhile."""
        held = self.context.held
        staying = range(max(held.start, assigned.start), min(held.stop, assigned.stop))
        self.context.held = staying

        def is_outside(_stream: ClientStream, blocks: range) -> bool:
            return blocks[0] not in staying or blocks[-1] not in staying

        self._rounds.evict_if(is_outside, "it moved to other blocks")
        self._sessions.evict_if(is_outside, "it moved to other blocks")
        self._passes.close_if(is_outside)
        if self.context.runner:
            self.context.runner.reset_graphs()
        self._assigned = assigned
        self._loader.submit(self._load, assigned)

    @functools.cached_property
    def _files(self) -> ModelFiles:
        return self._services.file_access.model(self._settings.model, self._settings.revision)

    @functools.cached_property
    def _weights(self) -> Pretrained:
        return Pretrained(self.context.span.meta_model, self._files)

    def _load(self, assigned: range) -> None:
        """Drop and load blocks on the loader's thread, and stop early if another span is assigned."""
        span = self.context.span
        try:
            for index in self._loaded.difference(assigned):
                span.drop(index)
                self._loaded.remove(index)
            for index in sorted(set(assigned) - self._loaded):
                if self._assigned is not assigned:
                    return
                span.hold(index, self._weights.narrow_tensors(span.meta_model.parts[block_part(index)]))
                self._loaded.add(index)
            self._services.post(functools.partial(self._start_serving, assigned))
        except Exception as error:
            if self._assigned is assigned:
                self._services.report(sv.SpanLoaded(error=log_exception(error, "loading its blocks")))

    def _start_serving(self, loaded: range) -> None:
        context = self.context
        if self._assigned is not loaded or not loaded:
            return
        # What a hybrid's blocks cost depends on which of them the span has.
        is_first_span = not context.has_profile
        if is_first_span or is_recurrent(context.span.meta_model.config):
            context.profile = SpanProfile(
                context.span, context.runner, loaded, context.max_positions, self._has_dropout
            )
        elif context.span.device.type == "cuda":
            warm_up(context.span, context.runner, loaded)
        if is_first_span and context.runner:
            graph_bytes = context.runner.graph_bytes(context.profile.working_bytes(1, 1, 0))
            context.budget.total -= min(graph_bytes, context.budget.total / 4)
        context.held = loaded
        span = sv.Span(first=loaded.start, end=loaded.stop)
        self._services.report(sv.SpanLoaded(span=span, load=self.occupancy()))

    # Requests.

    def request_handler(self, client: Caller) -> "ServingRole":
        return self

    def handle_request(self, stream: ClientStream, request: Any, payload: Payload) -> None:
        """Handle a client's request. Whatever goes wrong concerns this request only, unless the device has died."""
        try:
            self._dispatch(stream, request, tensors_of(payload))
        except Exception as error:
            refusal = self.context.refusal_for(error, f"handling a client's {type(request).__name__}")
            number = request.number if isinstance(request, sv.SessionStep) else 0
            stream.refuse(refusal, request_id(request), number)

    def _dispatch(self, stream: ClientStream, request: Any, tensors: tuple[torch.Tensor, ...]) -> None:
        match request:
            case sv.Round():
                if self._rounds.owner(request.id) is stream:
                    self._rounds.add(request, tensors)
            case sv.SessionStep():
                if self._sessions.owner(request_id(request)) is not stream:
                    raise RequestRefused(sv.Refusal.UNKNOWN, "it has no such session")
                self._scheduler.add(request, tensors, was_pushed=False)
            case sv.OpenSession():
                self._sessions.open(stream, request, tensors)
                self._report_change(self._sessions[request.id])
            case sv.Close():
                self._passes.close(stream, request.id)
                if self._sessions.owner(request.id) is stream:
                    session = self._sessions[request.id]
                    self._sessions.close(request.id)
                    self._report_change(session)
                elif self._rounds.owner(request.id) is stream:
                    self._rounds.close(request.id)
            case sv.OpenRoute():
                self._rounds.open(stream, request)
            case sv.FindRound():
                if self._rounds.owner(request.id) is stream:
                    self._rounds.find(request)
            case sv.MovePages():
                if self._sessions.owner(request.id) is stream:
                    self._page_transfers.start(self._sessions[request.id], request.to)
            case sv.UncachedPass():
                self._passes.run(stream, request, tensors)
            case sv.Gradient():
                self._passes.backward(stream, request, tensors)
            case sv.Sample() if self._lm_head:
                self._lm_head.answer(stream, request, tensors)
            case _:
                text = f"a client cannot send a {type(request).__name__}"
                stream.answer(sv.Refusal(cause=sv.Refusal.INVALID, text=text))

    def _report_change(self, session: Session) -> None:
        """Tell the coordinator at once that a session has come or gone. The API's are too many, and wait for a beat."""
        if not session.is_for_rounds:
            self._services.report(pb.Heartbeat(load=self.occupancy()))

    def take_now(self, sender: Caller, message: Any, payload: Payload) -> bool:
        return False

    def message(self, sender: Caller | None, message: Any, payload: Payload) -> None:
        """Take what another worker has pushed. Only the workers that a client has named know the ids in it."""
        if isinstance(message, sv.Round):
            self._rounds.add(message, tensors_of(payload))
        elif isinstance(message, sv.Pages) and sender and sender.role == FLEET:
            self._page_transfers.receive(message, tensors_of(payload))
        elif isinstance(message, sv.SessionStep) and self._sessions.owner(request_id(message)):
            self._scheduler.add(message, tensors_of(payload), was_pushed=True)

    def _deliver(self, request: StepRequest, output: torch.Tensor) -> None:
        """Send a step's output to the next hop first, as the client's copy is not on the critical path."""
        step = request.step
        session = request.session
        payload = encode_int8(output) if self._int8_activations else output
        if len(step.hops) > 1:
            self._push_to_next_hop(step, payload)
        others = self.context.users.touch(session.stream, session.client_session)
        answer = sv.Output(id=session.id, number=step.number, was_pushed=request.was_pushed, others=others)
        session.stream.answer(answer, payload)

    def _push_to_next_hop(self, step: sv.SessionStep, payload: torch.Tensor | Int8Tensor) -> None:
        next_step = sv.SessionStep()
        next_step.CopyFrom(step)
        del next_step.hops[0]
        self._push(next_step.hops[0], next_step, payload)

    def _push(self, hop: sv.Hop, message: Any, payload: torch.Tensor | Int8Tensor) -> None:
        if hop.peer.id == self._machine.peer.id:
            hidden = decode_int8(payload) if isinstance(payload, Int8Tensor) else payload
            self._services.post(functools.partial(self.message, None, message, hidden))
        else:
            self._services.send(hop.peer, message, payload)

    def touch(self, stream: ClientStream, id: bytes) -> None:
        self._sessions.touch(stream, id)

    def on_disconnect(self, stream: ClientStream) -> None:
        self._rounds.evict_if(lambda owner, _: owner is stream, "its client left")
        self._sessions.evict_if(lambda owner, _: owner is stream, "its client left")
        self._passes.close_if(lambda owner, _: owner is stream)
        self.context.adapters.drop_client(stream)
