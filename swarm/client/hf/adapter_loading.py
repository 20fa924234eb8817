"""What the SDK does around PEFT's loading of an adapter, so that all of it takes effect or an error says why not."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange

from swarm.client.hf.adapter_names import for_text_decoder, is_for_tower, lost_alpha_pattern
from swarm.client.hf.peft_adapters import check_config
from swarm.errors import BadCall
from swarm.model.meta_model import MetaModel
from swarm.model.multimodal import layout_of
from swarm.model.rescaled import adapter_mismatch
from swarm.model.weights import with_new_rows

_WEIGHTS = "adapter_model.safetensors"


def with_renamed_adapter(model: Any, source: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `load_adapter` for a multimodal model, with the adapter read and renamed."""
    from peft import PeftConfig, load_peft_weights

    config = options.get("peft_config")
    stored = options.get("adapter_state_dict")
    if source is None and (config is None or stored is None):
        raise BadCall("load_adapter needs an adapter's name or folder, or both peft_config and adapter_state_dict")
    hub_options = options.get("download_kwargs", {}) | (options.get("adapter_kwargs") or {})
    if options.get("local_files_only"):
        hub_options["local_files_only"] = True
    if config is None:
        config = PeftConfig.from_pretrained(source, **hub_options)
    check_config(config)
    if config.is_prompt_learning:
        raise BadCall("load_adapter takes LoRA; for prompt and prefix tuning use peft.PeftModel.from_pretrained")
    if stored is None:
        stored = load_peft_weights(os.fspath(source), device="cpu", **hub_options)
    config, stored = for_text_decoder(config, stored, MetaModel(model.swarm.config))
    # A text family's own rules may take `language_model` out of the names again.
    rules = [rule for rule in get_model_conversion_mapping(model) if not isinstance(rule, PrefixChange)]
    return {"weight_mapping": rules} | options | {"peft_config": config, "adapter_state_dict": stored}


def refuse_unplaced(unexpected_keys: Iterable[str]) -> None:
    """PEFT and `transformers` only warn of such tensors, and go on without them."""
    if unplaced := sorted(key for key in unexpected_keys if ".lora_" in key and not is_for_tower(key)):
        raise BadCall(f"this model has no place for {len(unplaced)} of the adapter's tensors, such as {unplaced[0]}")


def refuse_other_base(model: Any) -> None:
    for config in getattr(model, "peft_config", {}).values():
        is_new = not (config.base_model_name_or_path or config.inference_mode)  # PEFT names its base as it saves it.
        if not is_new and (mismatch := adapter_mismatch(model.config, model.name_or_path, config)):
            raise BadCall(mismatch)


def check_loaded_adapter(model: Any, result: Any) -> None:
    """Run after `load_state_dict`, by which a `PeftModel` loads an adapter whose config we cannot rename."""
    refuse_unplaced(result.unexpected_keys)
    refuse_other_base(model)
    configs = getattr(model, "peft_config", {}).values()
    patterns = [pattern for config in configs for pattern in getattr(config, "alpha_pattern", None) or ()]
    if patterns and layout_of(model.config) and (lost := lost_alpha_pattern(patterns, MetaModel(model.swarm.config))):
        raise BadCall(f"alpha_pattern has {lost}, a name from another class of this model: use model.load_adapter")


def make_room_for_added_tokens(model: Any, config: Any, folder: Path) -> None:
    """Grow the embedding and the head to the vocabulary that a saved LoRA was trained with."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = [module for module in (embedding, head) if module is not None]
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in tables]
    size = max(_rows_of_whole_tables(folder, names), _highest_trained_token(config) + 1)
    if size <= embedding.num_embeddings:
        return
    for table in tables:
        for parameter in table.parameters():
            parameter.data = with_new_rows(parameter.data, size)
    embedding.num_embeddings = size
    if head is not None:
        head.out_features = size
    model.config.vocab_size = size
    model.vocab_size = size  # Some families' losses go by this.


def _rows_of_whole_tables(folder: Path, modules: list[str]) -> int:
    if not (folder / _WEIGHTS).is_file():
        return 0
    endings = tuple(f".{module}{wrapper}.weight" for module in modules for wrapper in ("", ".base_layer"))
    with safe_open(folder / _WEIGHTS, "pt") as file:
        keys = file.keys()
        return max((file.get_slice(key).get_shape()[0] for key in keys if key.endswith(endings)), default=0)


def _highest_trained_token(config: Any) -> int:
    indices = getattr(config, "trainable_token_indices", None) or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    return max((token for tokens in lists for token in tokens), default=-1)
