"""The links between workers, as the planner knows them: measured, described by the user, or assumed."""

from typing import NamedTuple

ASSUMED_BYTE_SECONDS = 1 / 600e6  # gRPC manages no more from Python, however fast the link is.


class Link(NamedTuple):
    """A transport and its speed."""

    transport: str
    byte_seconds: float  # A byte takes this long, each way.
    round_trip: float
    source: str  # It is "measured", "described" or "assumed".


class WorkerLinks(NamedTuple):
    """What is known of a worker's links to the other workers of its node, and to those of other nodes."""

    node: Link | None = None
    network: Link | None = None
    ranks: float = 0.0  # A group's ranks exchange this many bytes a second, if the user has said so.


def assumed_link(byte_seconds: float, round_trip: float, is_relayed: bool) -> Link:
    """Return what stands for a worker's unknown links, given its link to the coordinator."""
    transport = "relay" if is_relayed else "direct"
    return Link(transport, max(byte_seconds, ASSUMED_BYTE_SECONDS), round_trip, "assumed")
