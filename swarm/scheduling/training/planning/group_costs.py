"""What a model costs one rank of a device group, in memory and in time."""

import math
from dataclasses import replace
from typing import NamedTuple

from swarm.scheduling.training.planning.cost_model import GroupShape, ModelCosts, ParameterBytes, PartSlice
from swarm.settings.parallel import Parallel

_FP32 = 4  # bytes
_BLOCKS_AT_ONCE = 2  # A rank gathers one block while it runs another, and reduces one while it runs the next.
_UNEVEN_ROUTING = 1.1  # The rank with the busiest experts is taken to have this much more work than the mean.
_CONTENTION = 0.1  # Traffic that overlaps the computing still delays it by this share of its own time.
_GPU_COLLECTIVE_SECONDS = 20e-6
_CPU_COLLECTIVE_SECONDS = 300e-6


class GroupPace(NamedTuple):
    """A group's time for a microbatch, divided by the cost model's."""

    computing: float
    collectives: float  # It waits this long for its other ranks.

    @property
    def total(self) -> float:
        return self.computing + self.collectives


class _Traffic(NamedTuple):
    """What a rank sends for one microbatch in the whole model."""

    blocking_bytes: float
    overlapping_bytes: float
    collectives: int


def token_share(shape: GroupShape, parallel: Parallel) -> float:
    """Return the share of a microbatch's tokens that the busiest rank has."""
    rows = shape.rows / parallel.row_shards
    rows = max(1.0, rows) if shape.is_packed else math.ceil(rows)
    return rows / shape.rows / parallel.sequence_shards


def rank_costs(model: ModelCosts, parallel: Parallel) -> ModelCosts:
    """Return the model with the memory that it takes on a group's first rank, which needs the most."""
    if parallel.devices == 1:
        return model
    if parallel not in model.rank_cache:
        model.rank_cache[parallel] = _rank_costs(model, parallel)
    return model.rank_cache[parallel]


def _rank_costs(model: ModelCosts, parallel: Parallel) -> ModelCosts:
    devices = parallel.devices
    shape = model.shape
    share = token_share(shape, parallel) if shape else 1 / devices
    front, back, tied = (size // devices for size in model.end_extra_bytes)
    sharded = replace(
        model,
        parameter_bytes=ParameterBytes(*(size / devices for size in model.parameter_bytes)),
        host_snapshot_bytes=model.host_snapshot_bytes / devices,
        block_extra_bytes=tuple(size // devices for size in model.block_extra_bytes or [0] * len(model.blocks)),
        end_extra_bytes=(front, back, tied),
        block_activation_bytes=tuple(int(share * size) for size in model.block_activation_bytes),
        head_activation_bytes=int(share * model.head_activation_bytes),
        working_bytes=int(share * model.working_bytes) + _assembled_bytes(model),
        weight_share=0.0,
    )
    if shape is None:
        return sharded
    return _with_exchanged_tokens(_with_gathered_weights(sharded, shape, parallel), shape, parallel)


def _assembled_bytes(model: ModelCosts) -> int:
    """For a checkpoint the first rank puts each part together, one row after another. A GPU's host does that."""
    snapshot = model.parameter_bytes.snapshot
    if not snapshot:
        return 0
    largest = max(part.size for part in (*model.front, *model.blocks, *model.back, *model.tied))
    return int((snapshot + _FP32) * largest)


def _with_gathered_weights(rank: ModelCosts, shape: GroupShape, parallel: Parallel) -> ModelCosts:
    """Add the slices that a rank shares with others, and their whole gradients. The ends stay in fp32."""
    slices = shape.slices(parallel)

    def weights(part: PartSlice) -> int:
        return shape.value_bytes * part.shared

    def gradients(part: PartSlice) -> int:
        return _FP32 * part.shared_trained

    working = _BLOCKS_AT_ONCE * max(map(gradients, slices.blocks))
    extras = rank.block_extra_bytes
    if parallel.shards_weights:
        working += _BLOCKS_AT_ONCE * max(map(weights, slices.blocks))
    else:
        extras = tuple(size + weights(part) for size, part in zip(extras, slices.blocks, strict=True))
    ends = zip(rank.end_extra_bytes, slices.ends, strict=True)
    front, back, tied = (size + _FP32 * part.shared + gradients(part) for size, part in ends)
    return replace(
        rank, block_extra_bytes=extras, end_extra_bytes=(front, back, tied), working_bytes=rank.working_bytes + working
    )


def _with_exchanged_tokens(rank: ModelCosts, shape: GroupShape, parallel: Parallel) -> ModelCosts:
    """Add the activations that ranks get from each other, and the first rank's whole input and output."""
    tokens = token_share(shape, parallel) * shape.tokens
    values = shape.slices(parallel).regions * (parallel.tensor - 1) * shape.width
    if parallel.context > 1:  # The attention's output is kept by heads, and again by positions.
        values += shape.query_width
    if parallel.expert > 1:
        values += shape.experts_per_token * shape.width
    exchanged = int(tokens * values * shape.value_bytes)
    rank = replace(
        rank,
        head_activation_bytes=shape.head_bytes(tokens * parallel.tensor) // parallel.tensor,
        whole_boundary_bytes=_FP32 * shape.tokens * shape.width,
    )
    if shape.recompute:
        return replace(rank, working_bytes=rank.working_bytes + exchanged)
    return replace(rank, block_activation_bytes=tuple(size + exchanged for size in rank.block_activation_bytes))


def _traffic(shape: GroupShape, parallel: Parallel) -> _Traffic:
    slices = shape.slices(parallel)
    passes = len(slices.blocks) * (3 if shape.recompute else 2)
    values = 0.0  # A rank sends this many for each of its tokens, in one pass of one block.
    collectives = 0
    if parallel.tensor > 1:
        values += 2 * slices.regions * (parallel.tensor - 1) * shape.width
        collectives += 2 * slices.regions
    if parallel.context > 1:
        values += 2 * (shape.query_width + shape.key_width) * (1 - 1 / parallel.context)
        collectives += 4
    if parallel.expert > 1:
        values += 2 * shape.experts_per_token * shape.width * (1 - 1 / parallel.expert)
        collectives += 4
    tokens = token_share(shape, parallel) * shape.tokens
    parts = (*slices.blocks, *slices.ends)
    gathers = 2 if parallel.shards_weights else 0
    weights = sum(gathers * shape.value_bytes * part.shared + _FP32 * part.shared_trained for part in parts)
    return _Traffic(
        passes * tokens * values * shape.value_bytes, slices.sent_share * weights, passes * (collectives + 1)
    )


def group_pace(model: ModelCosts, parallel: Parallel, device_pace: float, link: float) -> GroupPace:
    """Return the pace of a group whose devices each have `device_pace`, and exchange `link` bytes a second."""
    shape = model.shape
    if parallel.devices == 1 or shape is None:
        return GroupPace(device_pace / parallel.devices, 0.0)
    slices = shape.slices(parallel)
    share = token_share(shape, parallel) * slices.imbalance
    if parallel.expert > 1:
        share *= _UNEVEN_ROUTING
    weight_share = 1.0 if shape.is_cpu else slices.weight_share  # A CPU's fixed time is mostly Python's.
    computing = device_pace * (shape.fixed_share * weight_share + (1 - shape.fixed_share) * share)

    traffic = _traffic(shape, parallel)
    seconds = model.seconds(0, len(model.blocks))
    latency = _CPU_COLLECTIVE_SECONDS if shape.is_cpu else _GPU_COLLECTIVE_SECONDS
    blocking = (traffic.blocking_bytes / link + traffic.collectives * latency) / seconds
    overlapping = traffic.overlapping_bytes / link / seconds
    if shape.is_cpu:  # The cores that compute also move the bytes.
        return GroupPace(computing, blocking + overlapping)
    return GroupPace(computing, blocking + max(overlapping - computing, _CONTENTION * overlapping))
