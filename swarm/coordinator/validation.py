"""What a worker's report must look like before the coordinator's thread sees it."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from swarm.scheduling.training.planning.layout import stage_count
from swarm.scheduling.training.step.scalars import MAX_SCALAR_VALUES, MAX_SCALARS, SCALAR_NAME
from swarm.settings.parallel import MAX_DEVICES
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import parallel_of
from swarm.wire.frames import BadFrame

MAX_REPORT_BYTES = 8 << 20
_MAX_NAME_LENGTH = 100
_MAX_TEXT_LENGTH = 1500
_MAX_LOG_ENTRY_LENGTH = 16_000
_MAX_CAPABILITIES = 64
_MAX_CAPABILITY_LENGTH = 64
_PRECISIONS = "fp32", "bf16", "fp16"
_RUN_PRECISIONS = *_PRECISIONS, "fp8"  # No device chooses fp8 by itself.
_MIN_SECONDS = 1e-12
_MAX_SECONDS = 1e7
_MAX_SHARDS = 1 << 20
_TRANSPORT_NAME = re.compile(r"[\w +-]{1,32}", re.ASCII)


def _require(is_met: object, what: str) -> None:
    if not is_met:
        raise BadFrame(f"a report has {what}")


def _require_seconds(*values: float) -> None:
    _require(all(value == 0 or _MIN_SECONDS <= value <= _MAX_SECONDS for value in values), "a time out of range")


def validate_report(report: Any, blocks: int) -> None:
    """Shorten a report's texts in place, and raise `BadFrame` for anything that the scheduler could not take."""
    _require(report.ByteSize() <= MAX_REPORT_BYTES, "too many bytes")
    if isinstance(report, pb.Accumulated):  # Nearly all reports are these.
        _require(report.seconds == 0 or _MIN_SECONDS <= report.seconds <= _MAX_SECONDS, "a time out of range")
        if report.scalars:
            _validate_scalars(report.scalars)
        return
    for name in ("error", "what", "damaged_shard"):
        if hasattr(report, name):
            setattr(report, name, getattr(report, name)[:_MAX_TEXT_LENGTH])
    match report:
        case pb.Hello():
            _validate_machine(report.machine, blocks)
            if report.stages:
                _validate_held_state(report, blocks)
        case pb.CopiesTaken():
            _require_seconds(report.seconds)
        case pb.ErrorLog():
            report.entry = report.entry[-_MAX_LOG_ENTRY_LENGTH:]  # A traceback ends with what matters most.
        case pb.Heartbeat():
            _require_seconds(report.load.block_seconds, report.load.token_seconds, report.busy_seconds)
            _require(0 <= report.worked_seconds < 1e12, "a time out of range")
        case sv.SpanLoaded():
            _require_seconds(report.load.block_seconds, report.load.token_seconds)
        case pb.LinkMeasured():
            _require_seconds(report.round_trip, report.seconds)
            _require(report.size and report.seconds, "a probe of no size or time")
            _require(_TRANSPORT_NAME.fullmatch(report.transport), "a bad name of a transport")
        case pb.Reduced():
            norms = report.squared_norm, *(receipt.squared_norm for receipt in report.receipts)
            _require(not any(norm < 0 or 1e300 < norm < math.inf for norm in norms), "a norm out of range")
            receipts = report.update_receipts
            _require(all(0 <= each.norm < 1e300 and abs(each.cosine) <= 1 for each in receipts), "a bad receipt")


def _validate_scalars(scalars: Sequence[pb.Scalar]) -> None:
    values = sum(len(scalar.totals) for scalar in scalars)
    _require(len(scalars) <= MAX_SCALARS and values <= MAX_SCALAR_VALUES, "too many scalars")
    _require(all(SCALAR_NAME.fullmatch(scalar.name) for scalar in scalars), "a bad name of a scalar")


def _validate_machine(machine: pb.Machine, blocks: int) -> None:
    machine.host = machine.host[:_MAX_NAME_LENGTH]
    machine.device = machine.device[:_MAX_NAME_LENGTH]
    machine.node = machine.node[:_MAX_NAME_LENGTH]
    machine.capabilities[:] = [name[:_MAX_CAPABILITY_LENGTH] for name in machine.capabilities[:_MAX_CAPABILITIES]]
    parallel = parallel_of(machine)
    _require(parallel.devices <= MAX_DEVICES and parallel.zero in (None, 2, 3), "degrees that no worker has")
    profile = machine.profile
    _require(profile.flops == 0 or 1 <= profile.flops < 1e20, "a speed out of range")
    _require(machine.precision in _PRECISIONS, "an unknown precision")
    _require(machine.offload in ("", "host", "disk"), "an unknown place to offload to")
    _require_seconds(*profile.block_seconds, profile.head_seconds, machine.round_trip, machine.byte_seconds)
    sizes = {len(profile.block_seconds), len(profile.block_activation_bytes)}
    _require(sizes in ({0}, {blocks}) and all(profile.block_seconds), "a profile of another model")
    _require(bool(profile.tokens) == bool(profile.block_seconds), "a profile of no tokens")
    _require(0 <= profile.forward_share <= 1 and 0 <= profile.fixed_share < 1, "a share out of range")


def _validate_held_state(hello: pb.Hello, blocks: int) -> None:
    """Check what a worker that already holds stages says of them."""
    partition = hello.partition
    stages = stage_count(partition)
    parameter_groups = stages + 1 if partition.tied else stages
    has_known_offload = partition.offload in ("", "host", "disk")
    has_sane_sizes = max([partition.microbatch_size, *partition.shards]) <= _MAX_SHARDS
    has_shards_for_all_or_none = len(partition.shards) in (0, parameter_groups)
    _require(has_known_offload and has_sane_sizes and has_shards_for_all_or_none, "options that no run has")

    bounds = list(partition.bounds)
    is_rising = all(a < b for a, b in itertools.pairwise(bounds))
    covers_model = bounds[:1] == [0] and bounds[-1:] == [blocks]
    _require(not partition.is_interleaved or stages % 2 == 0, "a bad partition")
    _require(is_rising and covers_model and partition.precision in _RUN_PRECISIONS, "a bad partition")

    has_known_stages = max(hello.stages) < stages and len(set(hello.stages)) == len(hello.stages)
    _require(has_known_stages and 1 <= hello.state.progress.loss_scale < math.inf, "a state that no run has")
