"""Models whose layers `swarm compress` has rescaled. A LoRA of the original fits their shapes, and is wrong."""

import re
from typing import Any

RESCALED_KEY = "swarm_rescaled"  # It is true in such a model's config.


def last_name(model: str) -> str:
    """Folders move, so this is what tells a model from its original."""
    return re.split(r"[/\\]+", model.rstrip("/\\"))[-1]


def adapter_mismatch(config: Any, model: str, adapter_config: Any) -> str | None:
    """Return why a PEFT config does not go with a rescaled model."""
    base = str(adapter_config.base_model_name_or_path or "")
    if not getattr(config, RESCALED_KEY, False) or last_name(base) == last_name(model):
        return None
    return (
        f"the adapter was trained on {base or 'a model that it does not name'}, and `swarm compress` has rescaled this "
        f"model's layers: merge the adapter into its base, and compress that. If it was trained on this very model, "
        f'set base_model_name_or_path to "{last_name(model)}" in its adapter_config.json'
    )
