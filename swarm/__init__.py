"""Train and serve language models on cheap, mixed, unreliable GPUs. Failures never change the result."""

import importlib
import logging
import os
from typing import Any

# gRPC's fork handlers restart its threads in a forked child, which at times kills it, as with a DataLoader's workers.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# transformers imports torchao, which would warn of compiled kernels and of deprecations that concern nobody here.
logging.getLogger("torchao").addFilter(
    lambda record: not str(record.msg).startswith(("Failed to load", "Skipping import"))
)
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in str(record.msg))

# Imported on first use, so that `import swarm` loads neither torch nor Ray.
_HOMES = {
    "DistributedModelForCausalLM": "swarm.client.hf.models",
    "DistributedModelForSequenceClassification": "swarm.client.hf.models",
    "InferenceSession": "swarm.client.hf.cache",
    "train": "swarm.runs.training",
    "TrainResult": "swarm.runs.result",
    "StopTraining": "swarm.runs.callbacks",
    "Loss": "swarm.model.losses.base",
    "Scalar": "swarm.model.losses.base",
    "Targets": "swarm.model.losses.base",
    "SwarmError": "swarm.errors",
    "InputError": "swarm.errors",
    "BadCall": "swarm.errors",
    "MissingBlocks": "swarm.errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'swarm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
