"""How a model makes one vector of a text, as its files for sentence-transformers say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Mode = Literal["first", "last", "mean", "weighted_mean", "max"]
_MODES: dict[str, Mode] = {
    "cls": "first",
    "lasttoken": "last",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean",
    "weightedmean": "weighted_mean",
    "max": "max",
}
# Older files have a flag for each mode.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_max_tokens": "max",
}
_PIPELINES = ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]
_POOLING_FOLDER = "1_Pooling"
# With any of these, sentence-transformers prepares a text in a way that is not followed here.
_OTHER_PREPARATIONS = "do_lower_case", "processing_kwargs", "query_expansion"


@dataclass(frozen=True)
class Pooling:
    mode: Mode = "last"
    scales_by_root_of_length: bool = False
    normalizes: bool = False
    uses_chat_template: bool = False  # The text is a user's turn, and a prompt is the system's.
    max_tokens: int | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)  # Instructions that may come before a text, by name.
    default_prompt: str | None = None
    pools_prompt: bool = True
    refusal: str | None = None  # Why the model's vectors cannot be made here.


def read_pooling(files: Mapping[str, bytes], config: Mapping[str, Any], has_chat_template: bool) -> Pooling:
    """`files` has those of the model's files that are for sentence-transformers."""
    if "modules.json" not in files:  # These are the library's defaults.
        is_language_model = (config.get("architectures") or [""])[0].endswith("ForCausalLM")
        return Pooling("last" if is_language_model else "mean", uses_chat_template=has_chat_template)
    try:
        return _configured({name: json.loads(content) for name, content in files.items()})
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return Pooling(refusal=f"its files for sentence-transformers cannot be read: {error!r}")


def _configured(files: Mapping[str, Any]) -> Pooling:
    modules = files["modules.json"]
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in _PIPELINES or [module["path"] for module in modules[:2]] != ["", _POOLING_FOLDER]:
        return Pooling(refusal=f"its modules are {', '.join(kinds)}, and only {', '.join(_PIPELINES[1])} are run")
    pooling = files[f"{_POOLING_FOLDER}/config.json"]
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if pooling.get(flag)] or "mean"
    if isinstance(modes, str):
        modes = [modes]
    if len(modes) > 1:
        return Pooling(refusal=f"it joins several kinds of pooling: {', '.join(modes)}")
    transformer = files.get("sentence_bert_config.json", {})
    for name in _OTHER_PREPARATIONS:
        if transformer.get(name):
            return Pooling(refusal=f"its sentence_bert_config.json sets {name}")
    general = files.get("config_sentence_transformers.json", {})
    return Pooling(
        mode=_MODES[modes[0]],
        scales_by_root_of_length=modes[0] == "mean_sqrt_len_tokens",
        normalizes="Normalize" in kinds,
        uses_chat_template="message" in (transformer.get("modality_config") or {}),
        max_tokens=transformer.get("max_seq_length"),
        prompts=dict(general.get("prompts") or {}),
        default_prompt=general.get("default_prompt_name"),
        pools_prompt=pooling.get("include_prompt", True) or modes[0] == "lasttoken",
    )
