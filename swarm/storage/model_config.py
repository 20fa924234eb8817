"""A model's config.json, completed with what only its tensors can tell."""

import copy
from typing import Any

import torch

from swarm.model.meta_model import STORED_VOCABULARY_KEY, MetaModel, parse_config, take_quantization
from swarm.model.multimodal import LAYOUTS
from swarm.model.quantized.formats import UNQUANTIZED_KEY
from swarm.model.weight_names import WeightNameMapper
from swarm.model.weights import Pretrained
from swarm.storage.model_files import ModelFiles

_SAMPLED_VALUES = 64
NO_HEAD_KEY = "swarm_has_no_head"  # A served config has this if the model gives hidden states, and no logits.


def completed_config(config: dict[str, Any], files: ModelFiles) -> dict[str, Any]:
    """Return a config from which every peer builds the model that the files hold, and knows its size in memory.

    The config of a model that is neither multimodal nor quantized stays as it is.
    """
    if config.get("model_type") in LAYOUTS and _has_own_head(MetaModel(parse_config(config)), files):
        untied = {"tie_word_embeddings": False}
        config = config | untied | {"text_config": (config.get("text_config") or {}) | untied}
    without_quantization = copy.deepcopy(config)
    if quantization := take_quantization(without_quantization):
        meta_model = MetaModel(parse_config(config))
        unquantized = Pretrained(meta_model, files).unquantized()
        config = without_quantization | {"quantization_config": quantization | {UNQUANTIZED_KEY: unquantized}}
    return config


def served_config(files: ModelFiles) -> dict[str, Any]:
    """Return the config with which a model is served."""
    config = files.read_json("config.json") or {}
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            section.pop("output_router_logits", None)  # It only adds a loss in training.
            section.pop(STORED_VOCABULARY_KEY, None)  # A run's checkpoints have the rows that its base lacked.
    if _lacks_head(config, files):  # With a tied head in its place, it is built and loaded like any other.
        config |= {"tie_word_embeddings": True, NO_HEAD_KEY: True}
    return completed_config(config, files)


def _lacks_head(config: dict[str, Any], files: ModelFiles) -> bool:
    """Whether it was saved as a bare decoder, as embedding models are, and has no tensor that could be its head."""
    architecture = str((config.get("architectures") or [""])[0])
    if not architecture.endswith("Model") or architecture.endswith("LMHeadModel"):
        return False
    meta_model = MetaModel(parse_config(config))
    head = meta_model.model.get_output_embeddings()
    own_tensors = {name for name in meta_model.aliases.values() if meta_model.module_of(name) is head}
    return bool(own_tensors - WeightNameMapper(meta_model).sources(files.names()).keys())


def _has_own_head(meta_model: MetaModel, files: ModelFiles) -> bool:
    """Whether the files have a head that is not the embedding, although the config ties them.

    Mistral 3's config does so by default, and transformers then goes by the files too.
    """
    tied = [(alias, name) for alias, name in meta_model.aliases.items() if alias != name]
    sources = WeightNameMapper(meta_model).sources(files.names())
    for alias, name in tied:
        if alias in sources and sources[alias] != sources[name]:
            head, table = (files.sample(sources[each][0], _SAMPLED_VALUES) for each in (alias, name))
            return not torch.equal(head, table)
    return False
