"""Everything that is checked and fixed before a model is served."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from swarm.coordinator.file_proxy import public_name
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.ops.int8_kv import SCALE_BYTES
from swarm.model.parity_check import check_serving_parity
from swarm.model.serving.group_check import check_group_parity
from swarm.model.serving.model_runner import kv_shape
from swarm.model.weights import Pretrained
from swarm.precision import serving_precision
from swarm.settings import ServeSettings
from swarm.storage.checkpoint_as_model import open_model, verified_revision
from swarm.storage.model_config import served_config
from swarm.storage.model_files import ModelFiles
from swarm.wire import serving_pb2 as sv


@dataclass(frozen=True)
class ResolvedModel:
    """A model that is checked and ready to serve, with its revision pinned."""

    settings: ServeSettings
    files: ModelFiles
    config: dict[str, Any]
    blocks: int
    model: sv.ServedModel

    @cached_property
    def id(self) -> str:
        """Workers that hold blocks under this id can keep them for the next coordinator."""
        return hashlib.sha256(self.model.SerializeToString() + self.files.version().encode()).hexdigest()

    def on_devices(self, device_precision: str) -> "ResolvedModel":
        """Return it with its precision chosen, for devices that are best at `device_precision`."""
        precision = serving_precision(self.settings.precision, device_precision, self.config)
        model = copy.copy(self.model)
        model.precision = precision
        return replace(self, settings=self.settings.model_copy(update={"precision": precision}), model=model)


def resolve_served_model(settings: ServeSettings, notify: Callable[[str], None]) -> ResolvedModel:
    """Raises InputError for whatever the user must change."""
    settings = settings.model_copy(deep=True)
    files = open_model(settings.model, verified_revision(settings.model, settings.revision, notify))
    settings.model = files.name
    settings.revision = files.revision
    config = served_config(files)
    meta_model = MetaModel(parse_config(config))
    if settings.quantize and meta_model.weight_format:
        raise InputError(f"--quantize: the model is already quantized, as {meta_model.weight_format.name}")
    parity = check_serving_parity(meta_model.config, settings.quantize)
    if settings.prefill_workers and not parity.is_paged:
        raise InputError("--prefill-workers: this model's KV cache is not paged, so it cannot move between workers")
    if settings.kv_cache and not parity.is_paged:
        raise InputError("--kv-cache: this model's KV cache is not paged, and only pages are kept in 8 bits")
    if settings.kv_cache and kv_shape(meta_model.config)[1] % SCALE_BYTES:
        raise InputError(f"--kv-cache needs attention heads whose size is a multiple of {SCALE_BYTES}")
    for parallel in settings.parallel_kinds:
        check_group_parity(meta_model.config, parallel, settings.quantize, parity.is_paged)
    Pretrained(meta_model, files).check(files.known_shapes())
    model = sv.ServedModel(
        name=public_name(files),
        has_experts=meta_model.has_experts,
        has_dropout=parity.has_dropout,
        blocks_return_tuples=parity.returns_tuples,
        is_paged=parity.is_paged,
        quantize=settings.quantize,
        quantize_head=settings.quantize_head,
        integer_products=settings.integer_products,
        int8_kv_cache=bool(settings.kv_cache),
        int8_activations=bool(settings.activations),
    )
    return ResolvedModel(settings, files, config, len(meta_model.blocks), model)
