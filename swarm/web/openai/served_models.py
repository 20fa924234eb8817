"""The models that the API offers by name: the base, and each adapter with whatever it has of its own."""

import copy
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from swarm.client.adapter_snapshot import AdapterSnapshot
from swarm.client.generation.lora_loader import read_adapter
from swarm.client.generation.requests import ModelEnds
from swarm.coordinator.serving.preflight import ResolvedModel
from swarm.data.chat.template import ChatFormat, configured_stop_ids
from swarm.errors import InputError, describe
from swarm.model.meta_model import MetaModel


@dataclass
class NamedModel:
    config: Any
    tokenizer: Any
    stop_ids: list[int]
    adapter: AdapterSnapshot = field(default_factory=AdapterSnapshot)
    replaced: Mapping[str, Tensor] = field(default_factory=dict)  # These are its own tensors outside the blocks.
    ends: ModelEnds | None = None  # It is set when the engine is made.

    @functools.cached_property
    def chat(self) -> ChatFormat | None:
        return ChatFormat(self.tokenizer, self.stop_ids) if getattr(self.tokenizer, "chat_template", None) else None

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        end_of_text = getattr(self.tokenizer, "eos_token_id", None)
        return frozenset(token for token in (*self.stop_ids, end_of_text) if token is not None)


def base_model(served: ResolvedModel, config: Any) -> NamedModel:
    stop_ids = configured_stop_ids(served.config, served.files.read_json("generation_config.json"))
    return NamedModel(config, served.files.tokenizer(), stop_ids)


def adapted_model(base: NamedModel, served: ResolvedModel, name: str, path: str) -> NamedModel:
    """An adapter's folder may have its own tokenizer, chat template and stop tokens."""
    folder = Path(path).expanduser()
    try:
        tokenizer = base.tokenizer
        if (folder / "tokenizer.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(folder, config=base.config, trust_remote_code=False)
            tokenizer.chat_template = tokenizer.chat_template or getattr(base.tokenizer, "chat_template", None)
        generation = folder / "generation_config.json"
        stop_ids = configured_stop_ids({}, json.loads(generation.read_bytes())) if generation.is_file() else []
        tokens = 0 if tokenizer is base.tokenizer else len(tokenizer)
        adapter, replaced = read_adapter(folder, base.config, served.files, tokens)
    except Exception as error:
        raise InputError(f"--adapter {name}={path}: {describe(error)}") from None
    config = copy.deepcopy(base.config)
    tables = filter(MetaModel(config).has_token_rows, replaced)
    config.vocab_size = max((len(replaced[name]) for name in tables), default=config.vocab_size)
    return NamedModel(config, tokenizer, [*base.stop_ids, *stop_ids], adapter, replaced)
