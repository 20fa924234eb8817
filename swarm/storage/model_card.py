"""An export's README.md, which says how the model was trained."""

import json
import posixpath
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import yaml

from swarm.model.meta_model import STORED_VOCABULARY_KEY
from swarm.storage.base_model import BaseModel
from swarm.storage.model_files import is_path
from swarm.storage.output import RunRecord

MODEL_CARD = "README.md"
_TEMPLATE_ENDINGS = ".jinja", ".jinja2", ".j2", ".txt"  # A relative path may have the form of a name on the hub.
_SHOWN_KEYS = (
    *("init", "config", "added_tokens", "steps", "epochs", "batch_size", "seed", "precision", "packing"),
    *("optimizer", "lora", "local_steps", "compression", "growth", "early_stopping"),
)
_OBJECTIVE_KEYS = (
    *("name", "loss", "beta", "loss_type", "desirable_weight", "undesirable_weight"),
    *("temperature", "cross_entropy_weight"),
)


def _public(name: str) -> str:
    """A card gets published, so of a path or a bucket it has only the last name."""
    is_on_hub = name.startswith("hf://") or not (is_path(name) or name.endswith(_TEMPLATE_ENDINGS))
    return name if is_on_hub else posixpath.basename(name.rstrip("/"))


def _data(section: Mapping[str, Any]) -> dict[str, Any]:
    shown = {key: section[key] for key in ("split", "subset", "weight", "seq_len") if section.get(key)}
    if paths := section.get("path"):
        shown["path"] = [
            path if path.startswith("hf://") else posixpath.basename(path.rstrip("/")) for path in paths[:20]
        ]
    if sources := section.get("mix"):
        shown["mix"] = list(map(_data, sources))
    if template := section.get("chat_template"):
        shown["chat_template"] = _public(template)
    return shown


def _without_unset(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {key: _without_unset(each) for key, each in value.items()}
    return {key: each for key, each in kept.items() if each not in (None, [], {})}


def _loading_code(base: BaseModel, is_adapter: bool) -> list[str]:
    """For some multimodal families, the classes for causal language models have other names than the adapter."""
    kind = "AutoModelForImageTextToText" if base.is_multimodal else "AutoModelForCausalLM"
    if not is_adapter:
        return [f"from transformers import {kind}", f'model = {kind}.from_pretrained("FOLDER")']
    if not base.is_multimodal:
        return [
            "from peft import AutoPeftModelForCausalLM",
            'model = AutoPeftModelForCausalLM.from_pretrained("FOLDER")',
        ]
    lines = ["from peft import PeftModel", f"from transformers import {kind}", f'base = {kind}.from_pretrained("BASE")']
    config = base.meta_model.config
    if hasattr(config, STORED_VOCABULARY_KEY):
        lines.append(f"base.resize_token_embeddings({config.vocab_size})")
    return [*lines, 'model = PeftModel.from_pretrained(base, "FOLDER")']


def _indented(lines: Iterable[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


def model_card(
    record: RunRecord, base_model: BaseModel, settings: Mapping[str, Any], step: int, is_adapter: bool
) -> bytes:
    is_on_hub = not is_path(record.model)
    is_pretrained = settings.get("init") != "random"
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    metadata |= {"pipeline_tag": "text-generation", "tags": ["swarm"]}
    if is_on_hub and is_pretrained:
        metadata["base_model"] = record.model
    base = json.dumps(_public(record.model)) + (f" at revision {record.revision}" if is_on_hub else "")
    if not is_pretrained:
        what = f"A model with the architecture of {base}, trained from random weights"
    elif is_adapter:
        what = f"A LoRA adapter for {base}, trained"
    else:
        what = f"{base}, fine-tuned" + (" with a LoRA that is merged in," if settings.get("lora") else "")
    shown = _without_unset({"data": _data(settings.get("data", {}))} | {key: settings.get(key) for key in _SHOWN_KEYS})
    loss = "The loss is cross-entropy on the next token."
    objective = settings.get("objective") or {"name": "sft"}
    if objective["name"] != "sft" or objective.get("loss"):
        loss = f"The objective is {objective.get('loss') or objective['name']}."
        # Other keys may name files or hosts.
        shown["objective"] = {key: value for key, value in objective.items() if key in _OBJECTIVE_KEYS and value}
    shown_lines = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).splitlines()
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n"
        f"# Model card\n\n"
        f"{what} for {step:,} steps in a run that began on {record.date}. {loss} "
        f"It was exported by swarm {version('swarm')}.\n\n"
        f"{_indented(_loading_code(base_model, is_adapter))}\n"
        f"## Training settings\n\n{_indented(shown_lines)}"
    ).encode()
