"""What a model costs in time and memory, with a given microbatch size and given memory options."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from swarm.settings import Parallel, TrainSettings

_FP32 = 4  # bytes
_HALF = 2


class PartSize(NamedTuple):
    """A part of the model (a block, the embedding, the head or the tied tensors) and its trained parameters."""

    name: str
    size: int


class ParameterBytes(NamedTuple):
    """The bytes that one trained parameter takes, by where they lie."""

    fixed: float  # Every replica has these on its device. They include `buffer` and `snapshot`.
    shardable: float = 0.0  # These are on the device too, but replicas divide them among themselves.
    host: float = 0.0  # These are in the memory of a GPU's host.
    offloaded: float = 0.0  # These are read and written at each update.
    buffer: float = 0.0  # A stage's only replica needs no all-reduce buffer.
    snapshot: float = 0.0  # Replicas divide a checkpoint's snapshot, and have it only while they write it.

    def on_device(self, share: float) -> float:
        """Return the bytes on the device of a replica that has this share of the shardable state."""
        return self.fixed + share * self.shardable


def parameter_bytes(
    settings: TrainSettings, precision: str, offload: str, is_cpu: bool, casts_each_use: bool = False
) -> ParameterBytes:
    # The device computes with 16-bit copies of fp32 master weights, or with two fp8 copies in different layouts.
    has_copy = precision != "fp32" and not settings.lora
    has_master_copy = has_copy and bool(offload)
    weight = _HALF if has_master_copy else _FP32
    if has_copy and (precision == "fp8" or not (offload or casts_each_use)):
        weight += _HALF
    master = _FP32 if has_master_copy else 0
    in_backward = settings.optimizer.in_backward  # Only one block and the ends then have gradients, counted apart.
    gradient = 0 if in_backward else _FP32
    buffer = 0 if in_backward else _FP32
    optimizer = settings.optimizer.slot_bytes
    outer_optimizer = 2 * _FP32 if settings.local_steps else 0  # DiLoCo has an anchor and a momentum.
    error_feedback = 2 * _HALF if settings.compression.gradients == "int8" else 0

    resident = weight + gradient
    offloadable = master + outer_optimizer + buffer + error_feedback + optimizer
    snapshot = _FP32 + outer_optimizer + optimizer
    offloaded = master + outer_optimizer + optimizer + buffer if offload else 0
    sharded = optimizer if settings.optimizer.shard else 0

    if offload == "disk":
        return ParameterBytes(resident, offloaded=offloaded)
    if is_cpu:  # The host's memory is the device's, so the snapshot lies there, and its copy of the shards too.
        shardable = 2 * sharded
        if in_backward:  # The snapshot waits on disk.
            snapshot = 0
        fixed = resident + offloadable + snapshot - shardable
        return ParameterBytes(fixed, shardable, offloaded=offloaded, buffer=buffer, snapshot=snapshot)
    if offload:
        return ParameterBytes(resident, host=offloadable + snapshot, offloaded=offloaded)
    return ParameterBytes(resident + offloadable - sharded, sharded, buffer=buffer)


class PartSlice(NamedTuple):
    """The parameters of a part that a rank computes with, and shares with other ranks of its group."""

    shared: int
    shared_trained: int


class RankSlices(NamedTuple):
    """How some degrees divide a model, for the rank with the largest slices."""

    blocks: tuple[PartSlice, ...]
    ends: tuple[PartSlice, PartSlice, PartSlice]  # front, back and tied
    regions: int  # Tensor parallelism splits this many of a block's attention and MLP.
    weight_share: float  # The rank computes with this share of the blocks' weights.
    sent_share: float  # Other ranks store this share of the slices that it shares with them.
    imbalance: float  # Its slices are this much larger than even ones would be.


@dataclass(frozen=True)
class GroupShape:
    """What is needed beyond a device's costs to work out those of a device group."""

    rows: int
    tokens: int
    is_packed: bool
    width: int  # These three count the values of one token.
    query_width: int
    key_width: int
    experts_per_token: int
    value_bytes: int  # An activation or a gathered weight takes this much.
    recompute: bool
    fixed_share: float  # This share of a microbatch's time does not shrink with its tokens.
    is_cpu: bool
    head_bytes: Callable[[float], int]  # The head's activations take this much for so many tokens.
    slices: Callable[[Parallel], RankSlices]


class _PrefixSums:
    """Sums a value over any range of blocks in constant time."""

    def __init__(self, values: Iterable[float]) -> None:
        self._sums = [0, *itertools.accumulate(values)]

    def over(self, first: int, end: int) -> float:
        return self._sums[end] - self._sums[first]


@dataclass(frozen=True)
class ModelCosts:
    """A model as the scheduler sees it. Seconds and activations are those of one microbatch.

    A span is a range of blocks [first, end). The one that starts the model also has the `front` parts, the one that
    ends it has the `back` parts, and both have the `tied` ones.
    """

    front: tuple[PartSize, ...]
    blocks: tuple[PartSize, ...]
    back: tuple[PartSize, ...]
    tied: tuple[PartSize, ...]
    block_seconds: tuple[float, ...]
    head_seconds: float
    block_activation_bytes: tuple[int, ...]
    head_activation_bytes: int
    parameter_bytes: ParameterBytes
    shard_share: float = 1.0  # Each replica must have room for this share of the shardable state.
    # The extra bytes are those that `parameter_bytes` does not cover, such as frozen weights.
    block_extra_bytes: tuple[int, ...] = ()
    end_extra_bytes: tuple[int, int, int] = (0, 0, 0)  # front, back and tied
    working_bytes: int = 0  # These are needed for a moment, as when activation checkpointing recomputes a block.
    boundary_bytes: int = 0  # These cross the link between two stages, each way.
    profiled_seconds: float = 0.0  # All blocks take this long in the profile of a worker whose pace is 1.
    forward_share: float = 1 / 3  # The forward pass takes this share of a microbatch's time.
    weight_share: float = 1 / 3  # The weight pass takes this share, or 0 if the backward pass is not split.
    # A trained parameter takes this much of a GPU's host during a checkpoint. A host without room uses its disk.
    host_snapshot_bytes: float = 0.0
    shape: GroupShape | None = None  # Without it, a group divides time and memory perfectly.
    whole_boundary_bytes: int = 0  # A group's first rank keeps this for a microbatch's input, and for its output.

    @cached_property
    def rank_cache(self) -> dict[Parallel, "ModelCosts"]:
        """`rank_costs` keeps its results here."""
        return {}

    @cached_property
    def _seconds(self) -> _PrefixSums:
        return _PrefixSums(self.block_seconds)

    @cached_property
    def _sizes(self) -> _PrefixSums:
        return _PrefixSums(part.size for part in self.blocks)

    @cached_property
    def _extras(self) -> _PrefixSums:
        return _PrefixSums(self.block_extra_bytes or [0] * len(self.blocks))

    @cached_property
    def _activations(self) -> _PrefixSums:
        return _PrefixSums(self.block_activation_bytes)

    def parts(self, first: int, end: int) -> tuple[PartSize, ...]:
        """Return a span's parts, without the tied ones."""
        parts = self.blocks[first:end]
        if first == 0:
            parts = self.front + parts
        if end == len(self.blocks):
            parts += self.back
        return parts

    def seconds(self, first: int, end: int) -> float:
        """Return the time of a span's forward and backward pass."""
        seconds = self._seconds.over(first, end)
        if end == len(self.blocks):
            seconds += self.head_seconds
        return seconds

    def activation_bytes(self, first: int, end: int) -> float:
        """Return the bytes that a span keeps for its backward pass."""
        size = self._activations.over(first, end)
        if end == len(self.blocks):
            size += self.head_activation_bytes
        else:
            size += self.whole_boundary_bytes
        if first:
            size += self.whole_boundary_bytes
        return size

    def size(self, spans: Sequence[tuple[int, int]]) -> float:
        """Count the trained parameters of these spans, with the tied ones once."""
        has_front = any(first == 0 for first, _ in spans)
        has_back = any(end == len(self.blocks) for _, end in spans)
        ends: list[PartSize] = []
        if has_front:
            ends += self.front
        if has_back:
            ends += self.back
        if has_front or has_back:
            ends += self.tied
        return sum(self._sizes.over(*span) for span in spans) + sum(part.size for part in ends)

    def _extra_bytes(self, first: int, end: int) -> float:
        front, back, tied = self.end_extra_bytes
        has_front = first == 0
        has_back = end == len(self.blocks)
        size = self._extras.over(first, end)
        if has_front:
            size += front
        if has_back:
            size += back
        if has_front or has_back:
            size += tied
        return size

    def memory(self, spans: Sequence[tuple[int, int]]) -> int:
        """Return the least memory that holds these spans: their state, and one microbatch in one of them."""
        extras = sum(self._extra_bytes(*span) for span in spans)
        microbatch = max((self.activation_bytes(*span) + self.working_bytes for span in spans), default=0)
        state = self.size(spans) * self.parameter_bytes.on_device(self.shard_share)
        return int(extras + microbatch + state)
