"""Which workers the fleet's size and roles are planned without."""

from collections.abc import Iterable

from swarm.wire import swarm_pb2 as pb


def last_resorts(machines: Iterable[pb.Machine]) -> set[str]:
    """Return the ids of the workers that offload, but for those of a fleet that has no quicker one."""
    machines = list(machines)
    has_quick_fleet = any(not (machine.is_volunteer or machine.offload) for machine in machines)
    return {machine.peer.id for machine in machines if machine.offload and (machine.is_volunteer or has_quick_fleet)}
