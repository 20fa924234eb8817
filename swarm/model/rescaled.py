"""Models whose layers `swarm compress` has rescaled. A LoRA of the original fits their shapes, and is wrong."""

import hashlib
import re
from typing import Any

RESCALED_KEY = "swarm_rescaled_from"  # Such a model's config has this, with its original's `name_digest`.


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]+", name.rstrip("/\\"))


def name_digest(name: str) -> str:
    """Two parts tell models/small from int4/small. A config gets published, so it does not show the path."""
    return hashlib.sha256("/".join(_parts(name)[-2:]).encode()).hexdigest()[:16]


def adapter_mismatch(config: Any, model: str, adapter_config: Any) -> str | None:
    """Return why a PEFT config does not go with a rescaled model. Folders move, so its last name is what counts."""
    original = getattr(config, RESCALED_KEY, None)
    base = str(adapter_config.base_model_name_or_path or "")
    own_name = _parts(model)[-1]
    if original is None or (_parts(base)[-1] == own_name and name_digest(base) != original):
        return None
    return (
        f"the adapter was trained on {base or 'a model that it does not name'}, and `swarm compress` has rescaled this "
        f"model's layers: merge the adapter into its base, and compress that. If it was trained on this very model, "
        f'set base_model_name_or_path to "{own_name}" in its adapter_config.json'
    )
