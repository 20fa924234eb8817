"""A worker's `parallel` as its `Machine` carries it."""

from typing import Any

from swarm.settings.parallel import DEGREES, ONE_DEVICE, Parallel
from swarm.wire import swarm_pb2 as pb


def to_degrees(parallel: Parallel) -> pb.Degrees:
    return pb.Degrees(**parallel.model_dump())


def parallel_of(machine: pb.Machine) -> Parallel:
    """Return a worker's degrees, which are all 1 for a single device. They are as the worker stated them, unchecked."""
    if not machine.HasField("parallel"):
        return ONE_DEVICE
    degrees = {name: getattr(machine.parallel, name) or 1 for name in DEGREES}
    return Parallel.model_construct(zero=machine.parallel.zero or None, **degrees)  # type: ignore[arg-type]


def group_fields(parallel: Parallel) -> dict[str, Any]:
    """Describe a worker's devices, as events and `swarm status` do."""
    degrees = {name: getattr(parallel, name) for name in DEGREES if getattr(parallel, name) > 1}
    if degrees and (parallel.zero or parallel.fsdp > 1):
        degrees["zero"] = 3 if parallel.shards_weights else 2
    return {"devices": parallel.devices, "parallel": degrees}


def is_on_cpu(machine: pb.Machine) -> bool:
    """A group's device is named as in "2 x cpu"."""
    return machine.device.removeprefix(f"{parallel_of(machine).devices} x ").startswith("cpu")
