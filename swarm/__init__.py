"""Train and serve language models on cheap, mixed, unreliable GPUs. Failures never change the result."""

import importlib
from typing import Any

# Imported on first use, so that `import swarm` loads neither torch nor Ray.
_HOMES = {
    "DistributedModelForCausalLM": "swarm.client.models",
    "DistributedModelForSequenceClassification": "swarm.client.models",
    "InferenceSession": "swarm.client.cache",
    **dict.fromkeys(["SwarmError", "InputError", "BadCall", "MissingBlocks"], "swarm.errors"),
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'swarm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
