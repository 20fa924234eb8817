"""What the process that workers are forked from does once for all of them. It must start no thread."""

import gc

import tests.cheats  # noqa: F401
from swarm.model.skeleton import Skeleton
from swarm.model.weights import Naming
from tests.models import FAMILIES, tiny_config

for _family in FAMILIES:
    Naming(Skeleton(tiny_config(_family)))
gc.freeze()
