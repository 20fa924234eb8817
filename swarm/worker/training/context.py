"""What a worker knows of the run that it trains."""

import socket
from collections.abc import Collection

from swarm.errors import InputError
from swarm.model.losses.registry import make_loss
from swarm.model.losses.user_loss import source_digest
from swarm.model.meta_model import MetaModel, parse_config
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb


class TrainingContext:
    """The one copy of a run's settings on a worker. Read `settings` at each use, as a new coordinator replaces them."""

    def __init__(self, spec: pb.RunSpec) -> None:
        self.config = parse_config(spec.config)
        self.meta_model = MetaModel(self.config)
        self.update(spec)

    def update(self, spec: pb.RunSpec) -> None:
        self.settings = TrainSettings.model_validate_json(spec.settings)
        self.loss = make_loss(self.settings.objective)
        path = self.settings.objective.loss
        if path and (own := source_digest(type(self.loss))) != spec.loss_digest:
            raise InputError(
                f"objective.loss: the source of {path} on {socket.gethostname()} differs from the coordinator's "
                f"({own}, not {spec.loss_digest}); install the same version on both"
            )


def require_allowed_loss(spec: pb.RunSpec, allowed: Collection[str]) -> None:
    """A volunteer imports no loss that its owner has not named. Call this before making a context."""
    path = None if spec.HasField("served") else TrainSettings.model_validate_json(spec.settings).objective.loss
    if path and path not in allowed:
        raise InputError(
            f"this run trains with the loss {path}, which is Python code that you would have to install; "
            f"if you trust it, install it and join with --allow-loss {path}"
        )
