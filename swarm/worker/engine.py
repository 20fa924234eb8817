"""The tensors behind a worker's ledger."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swarm.model.measure import synchronize
from swarm.model.skeleton import TIED, Skeleton, parse_config
from swarm.model.stage import Inputs, Stage
from swarm.scheduling.layout import groups_of, stage_count
from swarm.scheduling.ports import Piece, Result
from swarm.settings import Settings
from swarm.wire import swarm_pb2 as pb
from swarm.worker.device import Device, is_out_of_memory
from swarm.worker.groups import Group
from swarm.worker.persistence import Persistence
from swarm.worker.role import Host


@dataclass(eq=False)
class _Kept:
    stage: Stage
    inputs: Inputs
    output: Tensor | None  # None if there was no room, and the backward pass must recompute it
    size: float


class TorchEngine:
    """See `swarm.scheduling.ports.Engine`."""

    def __init__(self, spec: pb.RunSpec, device: Device, profile: pb.Profile, host: Host) -> None:
        self.settings = Settings.model_validate_json(spec.settings)
        self._config = parse_config(spec.config)
        self._skeleton = Skeleton(self._config)
        self._device, self._memory = device.torch, device.memory
        self._persistence = Persistence(self.settings, self._skeleton, host.report, host.supplies)
        self._cut = pb.Cut()
        self._groups: dict[int, Group] = {}
        self._stages: dict[int, Stage] = {}
        self._kept: weakref.WeakSet[_Kept] = weakref.WeakSet()
        self._room_share = 1.0
        self.width: int = self._config.hidden_size
        self.blocks: list[tuple[int, int]] = []
        self.tokens = 0  # that have passed through
        tokens = self.settings.microbatch_size * (self.settings.data.seq_len or 1)
        self._token_bytes = [size / tokens for size in profile.block_activation_bytes]

    # What is held.

    def load(self, load: pb.Load) -> None:
        groups = groups_of(load.cut, load.stages)
        self.allocate(load.cut, groups)
        for group in groups:
            self._persistence.load(self._groups[group], load)
        self.retain(load.stages, groups)

    def allocate(self, cut: pb.Cut, groups: Sequence[int]) -> None:
        self._cut = cut
        for number in groups:
            if number == stage_count(cut):
                names = [TIED]
            else:
                names = self._skeleton.parts_of(*cut.bounds[number : number + 2])
                names = [name for name in names if not (cut.tied and name == TIED)]
            parts = [self._skeleton.parts[name] for name in names]
            self._groups[number] = Group(parts, len(self.settings.optimizer.slots), self._device)
            self._persistence.load_constants(self._groups[number])

    def retain(self, stages: Sequence[int], groups: Sequence[int]) -> None:
        for number in self._stages.keys() - set(stages):
            self._stages.pop(number).release()
        self._groups = {number: self._groups[number] for number in groups}
        for number in set(stages) - self._stages.keys():
            held = [self._groups[group] for group in groups_of(self._cut, [number])]
            tensors = {name: tensor for group in held for name, tensor in (group.constants | group.parameters).items()}
            first, end = self._cut.bounds[number : number + 2]
            self._stages[number] = Stage(self._config, first, end, tensors, self._device, self._cut.precision)
        self.blocks = [(self._cut.bounds[number], self._cut.bounds[number + 1]) for number in sorted(stages)]

    def empty_accumulators(self) -> None:
        for group in self._groups.values():
            group.accumulator.zero_()

    # Microbatches.

    def _inputs(self, route: pb.Forward, hidden: Tensor | None) -> Inputs:
        ids, labels = (
            torch.from_numpy(np.frombuffer(data, "<i4").astype(np.int64)).view(route.tokens.rows, -1).to(self._device)
            for data in (route.tokens.ids, route.tokens.labels)
        )
        self.tokens += ids.numel()
        is_eval = route.first_backward == len(route.hops)
        dropout_key = None if is_eval else (self.settings.seed, route.step, route.microbatch)
        return Inputs(ids, labels, None if hidden is None else hidden.to(self._device).detach(), dropout_key)

    def _room(self) -> float:
        """Bytes left for kept activations."""
        state = sum(group.size for group in self._groups.values())
        spare = self._memory - state * self.settings.optimizer.bytes_per_parameter(self._device.type == "cpu")
        return spare * self._room_share - sum(kept.size for kept in self._kept)

    @contextmanager
    def _computing(self, with_gradients: bool) -> Iterator[Callable[[], float]]:
        start = time.perf_counter()

        def seconds() -> float:
            synchronize(self._device)
            return time.perf_counter() - start

        try:
            with torch.set_grad_enabled(with_gradients):
                yield seconds
        except Exception as error:
            self._room_share /= 2 if is_out_of_memory(error) else 1
            raise

    def forward(self, route: pb.Forward, hidden: Tensor | None, keep: bool) -> Result:
        stage, inputs = self._stages[route.stage], self._inputs(route, hidden)
        first, end = self._cut.bounds[route.stage : route.stage + 2]
        size = inputs.ids.numel() * sum(self._token_bytes[first:end])
        has_room = keep and 2 * size <= self._room()  # the second share is for a pass that recomputes
        with self._computing(has_room) as seconds:
            output = stage.forward(inputs)
            kept = _Kept(stage, inputs, output, size) if has_room else _Kept(stage, inputs, None, 0)
            self._kept.add(kept)
            return Result(output.detach(), seconds(), kept)

    def backward(self, kept: _Kept, gradient: Tensor, add: bool) -> Result:
        with self._computing(True) as seconds:
            output = kept.stage.forward(kept.inputs) if kept.output is None else kept.output
            return Result(kept.stage.backward(output, gradient.to(self._device), kept.inputs.hidden, add), seconds())

    def last_stage(self, route: pb.Forward, hidden: Tensor | None, backward: bool, add: bool) -> Result:
        with self._computing(backward) as seconds:
            loss, gradient = self._stages[route.stage].loss(self._inputs(route, hidden), route.loss_weight, add)
            return Result(gradient, seconds(), loss=loss)

    # The reduce and the update.

    def _locate(self, piece: Piece) -> tuple[Group, slice]:
        group = self._groups[piece.group]
        return group, group.range(piece)

    def sum_alone(self, group: int) -> float:
        held = self._groups[group]
        held.sum = held.accumulator
        return self.squared_norm(held.sum)

    def contribution(self, piece: Piece) -> Tensor:
        group, where = self._locate(piece)
        return group.accumulator[where]

    def add_to_sum(self, piece: Piece, contribution: Tensor, is_first: bool) -> None:
        group, where = self._locate(piece)
        total = group.use_buffer()[where]
        torch.add(group.accumulator[where] if is_first else total, contribution.to(self._device), out=total)

    def finish_sum(self, piece: Piece, with_state: bool) -> tuple[Tensor, float]:
        group, where = self._locate(piece)
        total = group.sum[where]
        return torch.cat([total[None], group.state[:, where]]) if with_state else total[None], self.squared_norm(total)

    def put_sum(self, piece: Piece, payload: Tensor, with_state: bool = False) -> None:
        group, where = self._locate(piece)
        group.use_buffer()[where] = payload[0]
        if with_state:
            group.state[:, where] = payload[1:]

    def apply(self, groups: Sequence[int], update: pb.Update) -> None:
        for group in map(self._groups.__getitem__, groups):
            if not update.skip:
                group.step(slice(None), group.sum, update, self.settings.optimizer)
            group.accumulator.zero_()

    # Transfers and checkpoints.

    def copy_state(self, piece: Piece) -> Tensor:
        group, where = self._locate(piece)
        return group.state[:, where].to("cpu", copy=True)

    def put_state(self, piece: Piece, payload: Tensor) -> None:
        group, where = self._locate(piece)
        group.state[:, where] = payload

    def copy_sum(self, piece: Piece) -> Tensor:
        group, where = self._locate(piece)
        return group.sum[where].to("cpu", copy=True)

    def apply_piece(self, piece: Piece, update: pb.Update, gradient: Tensor | None) -> None:
        if gradient is not None:
            group, where = self._locate(piece)
            group.step(where, gradient.to(self._device), update, self.settings.optimizer)

    def save(self, save: pb.Save) -> None:
        self._persistence.save(self._groups.values(), save)

    @staticmethod
    def squared_norm(flat: Tensor) -> float:
        """In short runs, summed in double precision: one long fp32 sum would lose digits that clipping needs."""
        chunks = flat.split(1 << 16 if flat.is_cpu else 1 << 26)
        return torch.stack([torch.dot(chunk, chunk) for chunk in chunks]).cpu().double().sum().item()
