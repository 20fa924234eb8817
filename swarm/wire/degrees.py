"""A worker's `parallel` as its `Machine` carries it."""

from swarm.settings.parallel import DEGREES, Parallel
from swarm.wire import swarm_pb2 as pb


def to_degrees(parallel: Parallel) -> pb.Degrees:
    return pb.Degrees(**parallel.model_dump())


def parallel_of(machine: pb.Machine) -> Parallel:
    """Return a worker's degrees, which are all 1 for a single device. They are as the worker stated them, unchecked."""
    degrees = {name: getattr(machine.parallel, name) or 1 for name in DEGREES}
    return Parallel.model_construct(zero=machine.parallel.zero or None, **degrees)  # type: ignore[arg-type]
