"""The generation engine for whole batches, with no HTTP. A training coordinator is handed this as its `Serving`."""

from swarm.client.offline.policy import Policy as open_policy
from swarm.client.offline.teacher import Teacher as open_teacher

__all__ = ["open_policy", "open_teacher"]
