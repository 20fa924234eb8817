"""The checks of a run's model, and the settings that follow from it."""

import json
import math
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from swarm.errors import InputError, without_secrets
from swarm.model.common import rope_threshold
from swarm.model.losses.registry import disables_dropout, make_loss
from swarm.model.meta_model import STORED_VOCABULARY_KEY, MetaModel, parse_config, take_quantization
from swarm.model.multimodal import FAMILY_KEY, LAYOUTS
from swarm.model.parity_check import check_training_parity
from swarm.model.training.lora import ALL_LINEAR, targets_for_peft, trained_parts
from swarm.model.training.parallel.support import check_parallel_training
from swarm.model.weights import Pretrained
from swarm.settings import TrainSettings
from swarm.storage.model_config import completed_config
from swarm.storage.model_files import ModelFiles
from swarm.storage.output import RunRecord

DEFAULT_SEQ_LEN = 1024
MAX_MICROBATCH_TOKENS = 4 << 20


def open_model(settings: TrainSettings, earlier: RunRecord | None) -> ModelFiles:
    """A run that asks for the same model and revision as before gets the commit that it got then."""
    if earlier and earlier.model == without_secrets(settings.model) and earlier.asked_revision == settings.revision:
        return ModelFiles(settings.model, earlier.revision)
    return ModelFiles(settings.model, settings.revision)


def resolve_model(
    model: ModelFiles, settings: TrainSettings, earlier: RunRecord | None = None, tokens: int = 0
) -> tuple[dict[str, Any], MetaModel]:
    """Return the model's config and its meta model, and fill in the settings that follow from them.

    The model gets rows for at least this many `tokens`.
    """
    config = _with_vocabulary(_config(model, settings), tokens, settings)
    meta_model = MetaModel(parse_config(config))
    _check_quantized_base(settings, meta_model)
    blocks = len(meta_model.blocks)
    if settings.stages != "auto" and settings.stages > blocks:
        raise InputError(f"stages: {settings.stages} is more than the model's {blocks} blocks")
    settings.data.seq_len = _sequence_length(settings, meta_model)
    _resolve_microbatch_size(settings, settings.example_tokens)
    earlier_lora = (earlier and earlier.identity.get("lora")) or {}
    if settings.lora and earlier_lora.get("target_modules") != ALL_LINEAR:  # A run keeps the layers that it began with.
        settings.lora.target_modules = targets_for_peft(meta_model, settings.lora)
    trained_parts(meta_model, settings.lora)  # This refuses LoRA targets that the model lacks.
    return config, meta_model


def _config(model: ModelFiles, settings: TrainSettings) -> dict[str, Any]:
    """Return the model's config.json with the run file's changes."""
    stored = model.read_json("config.json") or {}
    if settings.init == "random":
        stored = _architecture_alone(stored)
    if stored.get("model_type") in LAYOUTS:
        config = _change_multimodal(stored, settings.config)
    else:
        config = _change(stored, settings.config)
    config.pop("torch_dtype", None)
    return completed_config(config, model) if settings.init == "pretrained" else config


def _with_vocabulary(config: dict[str, Any], tokens: int, settings: TrainSettings) -> dict[str, Any]:
    parsed = parse_config(config)
    if tokens <= parsed.vocab_size:
        return config
    if getattr(parsed, "hidden_size_per_layer_input", 0):
        raise InputError("added_tokens: this model's per-layer embeddings cannot grow; train one of its unused tokens")
    changes = {"vocab_size": tokens} | (
        {STORED_VOCABULARY_KEY: parsed.vocab_size} if settings.init == "pretrained" else {}
    )
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes}
    return config | changes


def _architecture_alone(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the config for weights that are drawn at random: they are not quantized, and there are no towers."""
    take_quantization(stored)
    if stored.get("model_type") not in LAYOUTS:
        return stored
    text_config = parse_config(stored)
    delattr(text_config, FAMILY_KEY)
    text_config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)].__name__]
    return json.loads(text_config.to_json_string())


def _change(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if changes:
        defaults = parse_config({"model_type": stored.get("model_type")}).to_dict()
        unknown = changes.keys() - stored.keys() - defaults.keys()
        if unknown:
            raise InputError(f"config.{min(unknown)} is not a setting of {stored['model_type']} models")
    return stored | changes


def _change_multimodal(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The changes are the text decoder's, whether or not they stand under `text_config`."""
    changes = dict(changes)
    nested = changes.pop("text_config", {})
    if not isinstance(nested, dict):
        raise InputError("config.text_config must be a mapping of settings")
    changes |= nested
    if not changes:
        return stored
    family = CONFIG_MAPPING[stored["model_type"]]().text_config.model_type
    text_config = _change({"model_type": family} | (stored.get("text_config") or {}), changes)
    # The whole model reads its own copy of some settings, such as tie_word_embeddings.
    repeated = {key: value for key, value in changes.items() if key in stored or key == "tie_word_embeddings"}
    return stored | repeated | {"text_config": text_config}


def _check_quantized_base(settings: TrainSettings, meta_model: MetaModel) -> None:
    if meta_model.weight_format is None:
        return
    quantized = f"model {without_secrets(settings.model)} is quantized, as {meta_model.weight_format.name}"
    if settings.lora is None:
        raise InputError(f"{quantized}, so its weights cannot be trained: add lora, or use its unquantized original")
    if settings.lora.quantize:
        raise InputError(f"lora.quantize: {quantized}, and stays so in memory; leave the setting out")


def _sequence_length(settings: TrainSettings, meta_model: MetaModel) -> int:
    context = getattr(meta_model.config, "max_position_embeddings", None)
    length = settings.data.seq_len or min(DEFAULT_SEQ_LEN, context or DEFAULT_SEQ_LEN)
    if context and length > context:
        raise InputError(f"data.seq_len: {length} is longer than the model's context of {context}")
    rescaled_beyond = rope_threshold(meta_model.config)
    if settings.packing and rescaled_beyond and length > rescaled_beyond:
        raise InputError("packing: this model rotates a whole microbatch by its longest row; shorten data.seq_len")
    return length


def _resolve_microbatch_size(settings: TrainSettings, length: int) -> None:
    if settings.packing and settings.packing.tokens:
        if settings.packing.tokens < length:
            raise InputError(f"packing.tokens must hold the longest row, which with this data.seq_len is {length}")
        settings.microbatch_size = math.ceil(settings.packing.tokens / length)
    if settings.microbatch_size != "auto":
        settings.microbatch_size = min(settings.microbatch_size, settings.batch_size)
    if max(settings.microbatch_sizes) * length > MAX_MICROBATCH_TOKENS:
        raise InputError(f"microbatch_size times data.seq_len is above the limit of {MAX_MICROBATCH_TOKENS:,} tokens")


def check_model(model: ModelFiles, settings: TrainSettings, meta_model: MetaModel) -> bool:
    """Check the stored weights, and that the model trains in stages as it does whole.

    Returns whether the run has dropout.
    """
    parity = check_training_parity(meta_model.config, bool(settings.packing), settings.lora)
    has_dropout = parity.has_dropout or bool(settings.lora and settings.lora.dropout)
    has_dropout = has_dropout and not disables_dropout(settings.objective, make_loss(settings.objective))
    if has_dropout and settings.microbatch_size == "auto":
        raise InputError("dropout is drawn for each microbatch, so its size must not change with the workers: give one")
    for parallel in settings.parallel_kinds:
        check_parallel_training(settings, meta_model, parallel)
    if settings.init == "pretrained":
        Pretrained(meta_model, model).check(model.known_shapes())
    return has_dropout
