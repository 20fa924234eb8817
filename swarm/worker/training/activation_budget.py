"""Where a microbatch's activations wait for its backward pass: on the device, in host memory, or nowhere."""

import enum
import weakref
from dataclasses import dataclass

from swarm.model.common import DTYPES
from swarm.model.meta_model import experts_per_token
from swarm.model.side_inputs import stream_width
from swarm.model.training.lora import frozen_bytes
from swarm.model.training.parallel.shards import gathered_bytes
from swarm.model.training.profiler import copied_bytes, estimate_costs
from swarm.model.training.stage import StageOptions
from swarm.scheduling.training.planning.cost_model import parameter_bytes
from swarm.settings import Parallel
from swarm.wire import swarm_pb2 as pb
from swarm.worker.device import Device
from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.state.parameter_store import ParameterStore

_HOST_BYTES_PER_SECOND = 20e9  # PCIe 4 carries about this much between a GPU and pinned memory.


class Place(enum.Enum):
    """Where activations are kept."""

    DEVICE = enum.auto()
    HOST = enum.auto()
    NOWHERE = enum.auto()  # The backward pass runs the forward pass again.


@dataclass(eq=False)
class Reservation:
    """Memory for one microbatch's activations. It is free again once nothing refers to this."""

    place: Place
    device_bytes: float = 0.0
    host_bytes: float = 0.0


def _fits(kept_bytes: float, peak_bytes: float, free_bytes: float) -> bool:
    return kept_bytes + peak_bytes <= free_bytes  # Beside the kept bytes, another pass may have to recompute.


class ActivationBudget:
    """Shares out the memory that the parameters leave."""

    def __init__(
        self,
        context: TrainingContext,
        device: Device,
        profile: pb.Profile,
        store: ParameterStore,
        group: DeviceGroup | None = None,
    ) -> None:
        """With a `group` it is the budget of its leader, and counts of tokens are those of one rank."""
        self._parallel = group.parallel if group else Parallel()
        self._context = context
        self._device = device
        self._store = store
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._usable_share = group.activation_share if group else 1.0
        self._fixed_bytes = 0.0
        self._copied_bytes: list[int] = []
        sizes = profile if profile.tokens else estimate_costs(context.meta_model, 1, StageOptions())
        self._token_bytes = [size / sizes.tokens for size in sizes.block_activation_bytes]
        self._profile = profile

    def note_stages(self, partition: pb.Partition, spans: list[tuple[int, int]], options: StageOptions) -> None:
        meta_model = self._context.meta_model
        parts = [meta_model.parts[name] for span in spans for name in meta_model.parts_of(*span)]
        dtype = DTYPES[partition.precision]
        frozen = sum(frozen_bytes(meta_model, part, dtype, options.lora) for part in parts)
        gathered = gathered_bytes(meta_model, self._parallel, parts, dtype, is_trained=not options.lora)
        self._fixed_bytes = frozen / self._parallel.devices + gathered
        self._copied_bytes = copied_bytes(meta_model, options)

    def note_out_of_memory(self) -> None:
        self._usable_share /= 2

    def free_bytes(self, partition: pb.Partition) -> float:
        return self._free_bytes(partition)[0]

    def has_room(self, partition: pb.Partition, stage: int, tokens: int) -> bool:
        kept_bytes, peak_bytes = self._activation_bytes(partition, stage, tokens)
        free, _ = self._free_bytes(partition)
        return _fits(kept_bytes, peak_bytes, free)

    def reserve(self, partition: pb.Partition, stage: int, tokens: int) -> Reservation:
        kept_bytes, peak_bytes = self._activation_bytes(partition, stage, tokens)
        free, host_free = self._free_bytes(partition)
        has_room = _fits(kept_bytes, peak_bytes, free)
        wish = self._context.settings.offload.activations
        is_gpu = self._device.torch.type != "cpu"
        host_bytes = 2 * kept_bytes  # Views of one tensor are copied apart.
        wants_host = wish is True
        if wish == "auto" and is_gpu and not has_room:
            round_trip_seconds = 2 * kept_bytes / _HOST_BYTES_PER_SECOND
            wants_host = round_trip_seconds < self._forward_seconds(partition, stage, tokens)
        if wants_host and is_gpu and host_bytes <= host_free:
            reservation = Reservation(Place.HOST, host_bytes=host_bytes)
        elif has_room:
            reservation = Reservation(Place.HOST if wants_host and not is_gpu else Place.DEVICE, kept_bytes)
        else:
            reservation = Reservation(Place.NOWHERE)
        self._reservations.add(reservation)
        return reservation

    def _forward_seconds(self, partition: pb.Partition, stage: int, tokens: int) -> float:
        """Return what running a forward pass again would cost, or 0 if the device was not measured."""
        profile = self._profile
        if not profile.tokens:
            return 0.0
        first, end = partition.bounds[stage : stage + 2]
        return sum(profile.block_seconds[first:end]) * profile.forward_share * tokens / profile.tokens

    def _activation_bytes(self, partition: pb.Partition, stage: int, tokens: int) -> tuple[float, float]:
        """Return the bytes that a microbatch keeps, and the most that a backward pass needs."""
        span = range(*partition.bounds[stage : stage + 2])
        width = stream_width(self._context.config)
        exchanged = self._exchanged_widths() * width * DTYPES[partition.precision].itemsize
        blocks = [tokens * (self._token_bytes[index] + exchanged) + self._copied_bytes[index] for index in span]
        devices = self._parallel.devices
        whole_ends = 2 * 4 * tokens * devices * width if devices > 1 else 0
        if not partition.recompute:
            return whole_ends + sum(blocks), whole_ends + sum(blocks)
        inputs = whole_ends + 4 * tokens * width * len(blocks)
        return inputs, inputs + max(blocks)

    def _exchanged_widths(self) -> int:
        """Return how many hidden states a block keeps of other ranks', for each of a rank's own."""
        parallel = self._parallel
        of_experts = experts_per_token(self._context.config) if parallel.expert > 1 else 0
        return 2 * (parallel.tensor - 1) + (parallel.context > 1) + of_experts

    def _free_bytes(self, partition: pb.Partition) -> tuple[float, float]:
        """Return the bytes left on the device and on the host."""
        is_cpu = self._device.torch.type == "cpu"
        each = parameter_bytes(
            self._context.settings, partition.precision, partition.offload, is_cpu, partition.casts_each_use
        )
        free = float(self._device.memory - self._fixed_bytes)
        host_free = float(self._device.host_memory)
        for group in self._store.groups.values():
            share = len(group.kept) / group.placement.shards if group.placement.shards else 1
            size = group.size / self._parallel.devices
            free -= size * each.on_device(share) + group.extra_bytes
            host_free -= size * each.host
        reservations = list(self._reservations)
        free = free * self._usable_share - sum(each.device_bytes for each in reservations)
        return free, host_free - sum(each.host_bytes for each in reservations)
