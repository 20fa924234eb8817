"""Features that were added within a protocol version, which peers name to each other in the handshake.

A peer lists its capabilities in `Describe`, and the answer lists the coordinator's. So an older peer can join a swarm
that does not use a feature, is refused by name where the swarm needs it, and is never sent what it would misread.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from swarm.settings import ServeSettings, TrainSettings

Settings = TrainSettings | ServeSettings


@dataclass(frozen=True)
class Capability:
    name: str
    # The dotted keys that it adds to the settings. Peers refuse unknown keys, so those without it never see these.
    keys: tuple[str, ...] = ()
    # The values that it adds to older keys. Each comes with what those without it get there instead.
    values: tuple[tuple[str, str, str | None], ...] = ()
    # Whether a peer without it would compute something else under these settings.
    is_required: Callable[[Settings], bool] = lambda _: False


ERROR_LOGS = Capability("error-logs")  # The coordinator takes `ErrorLog` reports.
LARGE_BUCKETS = Capability("large-buckets")  # A fleet's GPU takes buckets of `GPU_BUCKET_SIZE`.
LINK_PROBES = Capability("link-probes")  # A worker obeys `ProbeLink`.
LINKS = Capability("links", keys=("transport", "network"))  # A worker answers `OpenLink`.
BF16_ACTIVATIONS = Capability(
    "bf16-activations",
    is_required=lambda settings: isinstance(settings, TrainSettings) and settings.compression.activations == "bf16",
)
INT4_ACTIVATIONS = Capability(
    "int4-activations",
    is_required=lambda settings: isinstance(settings, TrainSettings) and settings.compression.activations == "int4",
)
SPARSE_LOCAL_STEPS = Capability(
    "sparse-local-steps",
    keys=("compression.density", "compression.bits", "local_steps.fragments"),
    is_required=lambda settings: isinstance(settings, TrainSettings) and bool(settings.fragments),
)
COMPILE = Capability("compile", keys=("compile",))  # A worker without it computes the same, uncompiled.
FP8 = Capability("fp8", is_required=lambda settings: settings.precision == "fp8")
GPU_SHARES = Capability("gpu-shares", keys=("gpus_per_worker",))  # Only the fleet reads the key.
# Only the coordinator reads these keys.
DATA_SOURCES = Capability(
    "data-sources",
    keys=(
        *("data.mix", "data.prompt_template", "data.split", "data.subset"),
        *("eval.fraction", "eval.split", "eval.subset"),
    ),
)
NEW_TOKENS = Capability(
    "new-tokens",
    keys=("added_tokens", "lora.modules_to_save", "lora.trainable_tokens"),
    is_required=lambda settings: isinstance(settings, TrainSettings) and settings.has_new_tokens,
)
# Only the coordinator reads these keys.
RESUME_POINTS = Capability("resume-points", keys=("checkpoint.resume_from", "data.skip_batches"))
# A worker sends, keeps and loads copies of parts. Only the coordinator reads the keys.
BACKUPS = Capability("backups", keys=("backup", "rebalance"), values=(("checkpoint.every", "auto", None),))
# A client without it decodes on prefill workers too, with the same results.
PREFILL_POOL = Capability("prefill-pool", keys=("prefill_workers",))
# Only the coordinator reads these keys.
AUTOSCALING = Capability("autoscaling", keys=("max_workers", "requests_per_worker", "shrink_after"))
API_SYNC = Capability("api-sync")  # The coordinator has the service `Api`.
QUANTIZED_HEAD = Capability(
    "quantized-head",
    keys=("quantize_head",),
    is_required=lambda settings: isinstance(settings, ServeSettings) and bool(settings.quantize_head),
)
INTEGER_PRODUCTS = Capability(
    "integer-products",
    keys=("integer_products",),
    is_required=lambda settings: isinstance(settings, ServeSettings) and settings.integer_products,
)
ROUNDS = Capability("rounds")  # A worker runs the API's rounds. One without it cannot serve.
DEVICE_GROUPS = Capability("device-groups", keys=("parallel",))  # To its peers, a group is like any worker.
OBJECTIVES = Capability(
    "objectives",
    keys=("objective",),
    is_required=lambda settings: isinstance(settings, TrainSettings) and not settings.objective.is_cross_entropy,
)
MUON = Capability(
    "muon",
    keys=("optimizer.adjust_lr", "optimizer.adamw_lr"),
    is_required=lambda settings: isinstance(settings, TrainSettings) and settings.optimizer.name == "muon",
)
NO_DECAY = Capability(
    "no-decay",
    keys=("optimizer.no_decay",),
    is_required=lambda settings: isinstance(settings, TrainSettings) and bool(settings.optimizer.no_decay),
)
# Only the coordinator reads these keys. A worker without it passes `Progress.plateau` on all the same.
RECIPES = Capability("recipes", keys=("growth", "early_stopping", "checkpoint.keep_best"))
# Only the coordinator reads these keys.
SCHEDULES = Capability(
    "schedules",
    keys=tuple(f"optimizer.{key}" for key in ("warmup_ratio", "min_lr", "decay_steps", "decay_ratio", "decay_type")),
    values=(("optimizer.schedule", "wsd", "constant"),),
)
# A training worker generates text for its coordinator, and knows GRPO's loss.
COLOCATED = Capability(
    "colocated-generation",
    keys=("eval.prompts", "eval.max_completion_length", "eval.temperature"),
    is_required=lambda settings: isinstance(settings, TrainSettings) and settings.generates_text,
)
IN_BACKWARD = Capability(
    "in-backward",
    keys=("optimizer.in_backward",),
    is_required=lambda settings: isinstance(settings, TrainSettings) and settings.optimizer.in_backward,
)
BALANCE_LOSS = Capability("balance-loss")  # The model's config says whether a run needs it.
OFFLOADED_SPANS = Capability("offloaded-spans", keys=("offload_to", "offload_folder"))  # The fleet reads them.
INT8_KV_CACHE = Capability(
    "int8-kv-cache",
    keys=("kv_cache",),
    is_required=lambda settings: isinstance(settings, ServeSettings) and bool(settings.kv_cache),
)

CAPABILITIES = [
    OFFLOADED_SPANS,
    INT8_KV_CACHE,
    BALANCE_LOSS,
    IN_BACKWARD,
    COLOCATED,
    MUON,
    NO_DECAY,
    RECIPES,
    SCHEDULES,
    OBJECTIVES,
    DEVICE_GROUPS,
    ROUNDS,
    GPU_SHARES,
    ERROR_LOGS,
    LARGE_BUCKETS,
    LINK_PROBES,
    LINKS,
    BF16_ACTIVATIONS,
    INT4_ACTIVATIONS,
    SPARSE_LOCAL_STEPS,
    COMPILE,
    FP8,
    DATA_SOURCES,
    NEW_TOKENS,
    RESUME_POINTS,
    BACKUPS,
    PREFILL_POOL,
    AUTOSCALING,
    API_SYNC,
    QUANTIZED_HEAD,
    INTEGER_PRODUCTS,
]


class MissingCapability(Exception):
    """A peer's release is too old for this swarm."""


def own_capabilities() -> list[str]:
    return [capability.name for capability in CAPABILITIES]


def settings_for(peer_capabilities: Collection[str], settings: Settings, needed: Collection[Capability] = ()) -> str:
    """Return the settings as JSON that a peer can read, or raise `MissingCapability`.

    `needed` has what the swarm requires beyond its settings.
    """
    lacking = [capability for capability in CAPABILITIES if capability.name not in peer_capabilities]
    if required := [each.name for each in lacking if each.is_required(settings) or each in needed]:
        raise MissingCapability(f"it uses {' and '.join(required)}, which this release lacks")
    values = settings.model_dump(mode="json")
    for capability in lacking:
        for key in capability.keys:
            section, name = _find(values, key)
            section.pop(name, None)
        for key, value, substitute in capability.values:
            section, name = _find(values, key)
            if section.get(name) == value:
                section[name] = substitute
    return json.dumps(values)


def _find(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the section that a dotted key is in, and its name there."""
    *sections, name = key.split(".")
    for section in sections:
        values = values.get(section) or {}
    return values, name
