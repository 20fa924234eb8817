"""The forward and backward passes of a worker's stages."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarm.model.common import upload
from swarm.model.layers.compiler import COMPILER, should_compile
from swarm.model.layers.grad_accum_linear import DeferredGradient
from swarm.model.losses.registry import disables_dropout
from swarm.model.side_inputs import stream_width
from swarm.model.training.loss_call import NamedTensors
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions
from swarm.scheduling.training.planning.layout import groups_of
from swarm.scheduling.training.worker.interfaces import Later, Measurement, PassResult
from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import Outgoing
from swarm.wire.int8_codec import encode_int8
from swarm.wire.named_tensors import decode_named
from swarm.worker.device import Device, is_out_of_memory
from swarm.worker.role import WorkerServices
from swarm.worker.training.activation_budget import ActivationBudget, Place, Reservation
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.current_weights import CurrentWeights
from swarm.worker.training.device_clock import DeviceClock
from swarm.worker.training.payloads import expect_tensor
from swarm.worker.training.readings import read_results
from swarm.worker.training.sketch import sketch
from swarm.worker.training.state.error_feedback import decode_on
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.in_backward import InBackwardParams
from swarm.worker.training.state.parameter_store import ParameterStore
from swarm.worker.training.state.part_copies import PartCopies
from swarm.worker.training.weight_pass import LinearWeightPass

_TOKEN_BYTES = 4


class _BuiltStage:
    """A stage's modules, with the partition and the parameter groups that they were built from."""

    def __init__(self, model: PipelineStage, partition: pb.Partition, groups: list[FlatParams]) -> None:
        self.partition = partition
        self.groups = groups
        self._versions = [group.version for group in groups]
        self.model = model
        if isinstance(groups[0], InBackwardParams):
            groups[0].watch(model.blocks)

    def current_model(self) -> PipelineStage:
        """Return the model for a pass. The first pass after the weights change rounds them again."""
        versions = [group.version for group in self.groups]
        if versions != self._versions:
            self.model.refresh_weights()
            self._versions = versions
        return self.model


@dataclass(eq=False)
class _SavedActivations:
    """What a forward pass leaves for its backward pass."""

    route: pb.Forward
    inputs: StageInputs
    output: Tensor | None  # It is None if there was no room, so the backward pass must recompute it.
    shape: torch.Size
    reservation: Reservation
    trace: pb.Trace | None
    has_compiled: Callable[[], bool]  # Whether anything was compiled since the forward pass began.


class TrainingEngine:
    """The real `Engine` of `swarm.scheduling.training.worker.interfaces`."""

    store_type = ParameterStore

    def __init__(self, context: TrainingContext, device: Device, profile: pb.Profile, services: WorkerServices) -> None:
        self._context = context
        self._device = device.torch
        self._stages: dict[int, _BuiltStage] = {}
        self.parameters = self.store_type(context, device.torch, services)
        self.copies = PartCopies(context, services)
        self._budget = ActivationBudget(context, device, profile, self.parameters, services.group)
        self._clock = DeviceClock(device.torch, services.note_device_work)
        COMPILER.note_progress = services.note_progress
        self.tokens = 0  # This many have passed through its stages.

    def retain(self, partition: pb.Partition, stages: Sequence[int], groups: Sequence[int]) -> None:
        for number in self._stages.keys() - set(stages):
            self._stages.pop(number).model.release()
        self.parameters.retain(groups)
        if not stages:
            return
        settings = self._context.settings
        is_compiled = should_compile(settings.compile, self._device)
        options = StageOptions(
            partition.precision,
            partition.recompute,
            partition.is_packed,
            settings.lora,
            is_compiled,
            partition.casts_each_use,
        )
        spans = {number: (partition.bounds[number], partition.bounds[number + 1]) for number in stages}
        for number in spans.keys() - self._stages.keys():
            held = [self.parameters.groups[group] for group in groups_of(partition, [number])]
            self._stages[number] = _BuiltStage(self._new_stage(spans[number], held, options), partition, held)
        self._budget.note_stages(partition, list(spans.values()), options)

    def _new_stage(self, span: tuple[int, int], held: list[FlatParams], options: StageOptions) -> PipelineStage:
        tensors = {name: tensor for group in held for name, tensor in (group.constants | group.parameters).items()}
        return PipelineStage(self._context.config, *span, tensors, self._device, options)

    def current_weights(self) -> CurrentWeights:
        """Lend the weights of its stages until the next pass or command. It must hold some stage."""
        partition = next(iter(self._stages.values())).partition
        groups = {id(group): group for stage in self._stages.values() for group in stage.groups}
        return CurrentWeights(self._context, groups.values(), partition.precision, self._budget.free_bytes(partition))

    def has_room(self, route: pb.Forward) -> bool:
        return self._budget.has_room(self._stages[route.stage].partition, route.stage, self._tokens_on_device(route))

    def _tokens_on_device(self, route: pb.Forward) -> int:
        return len(route.tokens.ids) // _TOKEN_BYTES

    def forward(self, route: pb.Forward, hidden: Any, keep: bool) -> PassResult:
        inputs = self._inputs(route, hidden)
        has_compiled = COMPILER.watch()
        model = self._stages[route.stage].current_model()
        reservation = self._reserve(route) if keep else Reservation(Place.NOWHERE)
        has_graph = reservation.place is not Place.NOWHERE
        with self._computing(has_graph) as stop:
            output = model.forward(replace(inputs, keeps_on_host=reservation.place is Place.HOST))
            results = read_results(model.take_scalars())
            measure = _measuring(stop(), has_compiled, results)
        payload = output.detach()
        trace = pb.Trace(input=_sketched(hidden), output=_sketched(payload)) if route.is_traced else None
        kept = output if has_graph else None
        saved = _SavedActivations(route, inputs, kept, output.shape, reservation, trace, has_compiled)
        return PassResult(payload, measure, saved, trace)

    def backward(self, saved: _SavedActivations, gradient: Any, add: bool, may_defer: bool = False) -> PassResult:
        expect_tensor(gradient, saved.shape, dtype=None)
        route = saved.route
        model = self._stages[route.stage].current_model()
        trace = saved.trace if add or route.is_check else None
        deferred = self._deferral(route, saved.reservation) if may_defer else None
        with (
            self._tracing(route, trace),
            self._computing(True) as stop,
            self._noting(route, add, saved.inputs, gradient),
        ):
            output = model.forward(saved.inputs) if saved.output is None else saved.output
            gradient = upload(gradient, self._device).to(output.dtype)
            input_gradient = model.backward(output, gradient, saved.inputs.hidden, add or trace is not None, deferred)
            weight_pass = self._weight_pass(route, deferred, saved.reservation, saved.has_compiled)
            measure = _measuring(stop(), saved.has_compiled)
        if trace is not None:
            trace.output_gradient.extend(_sketched(gradient))
            trace.input_gradient.extend(_sketched(input_gradient))
        return PassResult(input_gradient, measure, trace=trace, weight_pass=weight_pass)

    def last_stage(
        self, route: pb.Forward, hidden: Any, backward: bool, add: bool, may_defer: bool = False
    ) -> PassResult:
        inputs = self._inputs(route, hidden)
        has_compiled = COMPILER.watch()
        model = self._stages[route.stage].current_model()
        if route.is_scoring:
            with self._computing(False) as stop:
                log_probs = model.score(inputs)
                results = read_results(model.take_scalars(), log_probs=log_probs)
                measure = _measuring(stop(), has_compiled, results)
            return PassResult(None, measure, trace=pb.Trace(input=_sketched(hidden)) if route.is_traced else None)
        trace = pb.Trace(input=_sketched(hidden)) if route.is_traced and (add or route.is_check) else None
        reservation = self._reserve(route) if may_defer else Reservation(Place.NOWHERE)
        deferred = self._deferral(route, reservation)
        with self._tracing(route, trace), self._computing(backward) as stop, self._noting(route, add, inputs):
            loss, input_gradient = model.loss(inputs, route.loss_weight, add or trace is not None, deferred)
            weight_pass = self._weight_pass(route, deferred, reservation, has_compiled)
            results = read_results(model.take_scalars(), loss)
            measure = _measuring(stop(), has_compiled, results)
        if trace is not None:
            trace.input_gradient.extend(_sketched(input_gradient))
        return PassResult(input_gradient, measure, trace=trace, weight_pass=weight_pass)

    def backward_weights(self, weight_pass: LinearWeightPass) -> Later[Measurement]:
        with self._computing(False) as stop:
            weight_pass.run_part()
            return _measuring(stop(), weight_pass.has_compiled)

    def for_link(self, payload: Tensor, is_local: bool) -> Outgoing:
        """A hand-over within the worker is rounded too, so that a result does not depend on its route."""
        match self._context.settings.compression.activations:
            case "bf16":
                return payload.bfloat16()
            case "int8" | "int4" as kind:
                encoded = encode_int8(payload, is_int4=kind == "int4")
                return decode_on(self._device, encoded) if is_local else encoded
        return payload

    def _reserve(self, route: pb.Forward) -> Reservation:
        return self._budget.reserve(self._stages[route.stage].partition, route.stage, self._tokens_on_device(route))

    def _deferral(self, route: pb.Forward, reservation: Reservation) -> list[DeferredGradient] | None:
        """Deferred weight gradients keep every layer's input on the device, so they need room for all activations."""
        partition = self._stages[route.stage].partition
        has_room = reservation.place is Place.DEVICE and not partition.recompute
        return [] if has_room and not (route.is_traced or partition.in_backward) else None

    def _noting(
        self, route: pb.Forward, add: bool, inputs: StageInputs, gradient: Any = None
    ) -> AbstractContextManager[None]:
        """A group that is updated inside the backward pass takes note of the step's pass, to run it again."""
        stage = self._stages[route.stage]
        group = stage.groups[0]
        if not (add and isinstance(group, InBackwardParams)):
            return nullcontext()
        repeat = functools.partial(_repeat_pass, stage.model, inputs, gradient, route.loss_weight)
        return group.measuring(repeat, stage.groups)

    def _weight_pass(
        self,
        route: pb.Forward,
        deferred: list[DeferredGradient] | None,
        reservation: Reservation,
        has_compiled: Callable[[], bool],
    ) -> LinearWeightPass | None:
        if not deferred:
            return None
        weight_pass = LinearWeightPass(deferred, self.parameters.groups[route.stage], reservation, has_compiled)
        return weight_pass if weight_pass.unfinished else None

    def _inputs(self, route: pb.Forward, hidden: Any) -> StageInputs:
        ids = _tokens(route.tokens.ids, route.tokens.rows)
        labels = _tokens(route.tokens.labels, route.tokens.rows)
        if route.stage:
            expect_tensor(hidden, (*ids.shape, stream_width(self._context.config)), dtype=None)
            hidden = upload(hidden, self._device).detach()
            if self._context.settings.compression.activations == "bf16":
                hidden = hidden.float()
        self.tokens += ids.numel()
        settings = self._context.settings
        is_training = route.first_backward < len(route.hops)
        has_dropout = is_training and not disables_dropout(settings.objective, self._context.loss)
        tokens = route.tokens
        is_last = route.stage == len(route.hops) - 1
        return StageInputs(
            ids,
            labels,
            hidden,
            dropout_key=(settings.seed, route.step, route.microbatch) if has_dropout else None,
            lengths=tokens.lengths,
            row_lengths=tokens.row_lengths,
            loss=self._context.loss,
            named=NamedTensors(
                per_target=decode_named(tokens.per_target if is_last else ()),
                per_sequence=decode_named(tokens.per_sequence),
                per_step=decode_named(tokens.per_step),
            ),
            without_adapter=route.without_adapter,
            loss_weight=route.loss_weight if is_training else 0.0,
        )

    @contextmanager
    def _computing(self, with_gradients: bool) -> Iterator[Callable[[], Later[float]]]:
        """Yield a function to call at the end of the pass, for its seconds."""
        try:
            with torch.set_grad_enabled(with_gradients):
                yield self._clock.start()
        except Exception as error:
            if is_out_of_memory(error):
                self._budget.note_out_of_memory()
            raise

    @contextmanager
    def _tracing(self, route: pb.Forward, trace: pb.Trace | None) -> Iterator[None]:
        """Sketch one microbatch's weight gradients by themselves. In the accumulator, others would drown them."""
        if trace is None:
            yield
            return
        groups = self._stages[route.stage].groups
        with ExitStack() as stack:
            gradients = [stack.enter_context(group.accumulating_aside(keep=not route.is_check)) for group in groups]
            yield
            for group, gradient in zip(groups, gradients, strict=True):
                trace.weights.extend(group.sketch_of(gradient).tolist())


def _repeat_pass(model: PipelineStage, inputs: StageInputs, gradient: Tensor | None, loss_weight: float) -> None:
    """Run a stage forward and backward by itself. The last has no `gradient`, and starts from its loss."""
    if inputs.hidden is not None:  # The first pass's gradient of it may still be on its way to the previous stage.
        inputs = replace(inputs, hidden=inputs.hidden.detach())
    if gradient is None:
        model.loss(inputs, loss_weight, add=True)
        return
    output = model.forward(inputs)
    model.backward(output, upload(gradient, output.device).to(output.dtype), None, add=True)


def _tokens(data: bytes, rows: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, "<i4").astype(np.int64)).view(rows, -1)


def _measuring(
    seconds: Later[float], has_compiled: Callable[[], bool], results: Later[Measurement] = lambda: Measurement(0.0)
) -> Later[Measurement]:
    """A microbatch that waited for the compiler takes no seconds, so that it does not count towards the pace."""

    def measure() -> Measurement:
        elapsed = seconds()
        return results()._replace(seconds=0.0 if has_compiled() else elapsed)

    return measure


def _sketched(tensor: Tensor | None) -> list[float]:
    return [] if tensor is None else sketch(tensor).tolist()
