"""The adapters of `swarm serve --adapter`, read by PEFT itself."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from swarm.client.adapter_snapshot import AdapterSnapshot
from swarm.client.generation.adapter_ends import replaced_tensors
from swarm.client.hf.adapter_names import PREFIX, for_text_decoder
from swarm.client.hf.peft_adapters import ActiveAdapters, check_config
from swarm.client.hf.stub_blocks import stub_blocks
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.rescaled import adapter_mismatch
from swarm.model.weights import Pretrained
from swarm.storage.model_files import ModelFiles

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"


def read_adapter(
    folder: Path, config: Any, files: ModelFiles, tokens: int = 0
) -> tuple[AdapterSnapshot, dict[str, torch.Tensor]]:
    """Return what a LoRA folder has for the blocks, and the tensors that it replaces outside them.

    `tokens` is the size of the folder's own tokenizer, if it has one.
    """
    import peft

    for file in (_CONFIG, _WEIGHTS):
        if not (folder / file).is_file():
            raise InputError(f"there is no {file} in it")
    peft_config = peft.PeftConfig.from_pretrained(folder)
    stored = load_file(folder / _WEIGHTS)
    if peft_config.is_prompt_learning:
        raise InputError("only LoRA can be served by name; use this one through the SDK")
    check_config(peft_config)
    if mismatch := adapter_mismatch(config, files.name, peft_config):
        raise InputError(mismatch)
    meta_model = MetaModel(config)
    if meta_model.layout:
        peft_config, stored = for_text_decoder(peft_config, stored, meta_model)
    in_blocks = f".{meta_model.blocks_name}."
    outside = {key.removeprefix(PREFIX): stored.pop(key) for key in list(stored) if in_blocks not in key}
    replaced = replaced_tensors(
        outside, peft_config.trainable_token_indices, tokens, meta_model, Pretrained(meta_model, files)
    )
    peft_config.trainable_token_indices = None
    peft_config.ensure_weight_tying = False
    peft_config.modules_to_tie = None
    modules = [name for name, _ in meta_model.model.named_modules() if in_blocks in f".{name}"]
    saved = tuple(f".{end}" for end in peft_config.modules_to_save or ())
    peft_config.modules_to_save = [name for name in modules if f".{name}".endswith(saved)] or None
    stub_blocks(meta_model, Pretrained(MetaModel(config), files), torch.float32, torch.device("cpu"))
    peft_config.base_model_name_or_path = None
    model = peft.get_peft_model(meta_model.model, peft_config).eval()
    result = peft.set_peft_model_state_dict(model, stored)
    mismatched = [*result.unexpected_keys, *(key for key in result.missing_keys if "lora_" in key)]
    if mismatched:
        raise InputError(f"it is for another model: see {mismatched[0]}")
    adapters = ActiveAdapters(meta_model.blocks, model.peft_config)
    return AdapterSnapshot(adapters.entries, adapters.tensors), replaced
