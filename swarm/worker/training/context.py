"""What a worker knows of the run that it trains."""

from swarm.model.losses.registry import make_loss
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
