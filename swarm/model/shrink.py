"""A small copy of a model's architecture, for the parity check."""

from typing import Any

from swarm.model.multimodal import FAMILY_KEY
from swarm.model.recurrent import block_kinds

_MAX_BLOCKS = 6  # This is enough to meet both kinds of attention in families that alternate them.
_VOCABULARY = 96
_KEY_HEADS = "num_key_value_heads", "num_kv_heads"
# The upper limit of each of these config values in the small copy.
_SMALLER = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], _VOCABULARY),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "floor_scale"], 5),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["intermediate_size_mlp", "shared_intermediate_size", "moe_shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["n_inner", "ffn_dim", "ffn_hidden_size", "q_lora_rank", "kv_lora_rank", "moe_latent_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "num_experts_per_tok", "top_k_experts"], 2),
    **dict.fromkeys(["mamba_n_groups", "n_groups", "linear_num_key_heads"], 2),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"], 8),
    "mamba_d_ssm": 32,
    "hidden_size_per_layer_input": 8,
}


def shrink(config: Any, key_heads: int = 0) -> Any:
    """Return the same architecture with few blocks and two heads. Heads keep their size, on which much depends.

    With `key_heads` it has that many key-value heads instead, for ranks to divide among them.
    """
    values = config.to_dict()
    values.pop(FAMILY_KEY, None)
    _keep_blocks(config, values, key_heads or 1)
    if config.model_type.startswith("gemma4"):
        _narrow_heads(values)
    for key, value in _smaller_sizes(config, values, key_heads).items():
        stored = config.attribute_map.get(key, key)
        if stored in values:
            values[stored] = value
    if "mamba_d_head" in values:  # These heads must add up to the width of their mixer.
        width = values.get("mamba_d_ssm") or values["mamba_expand"] * values["hidden_size"]
        values["mamba_d_head"] = width // values["mamba_n_heads"]
    return type(config).from_dict(values)


def _narrow_heads(values: dict[str, Any]) -> None:
    """Gemma 4 does not scale its scores. With wide random heads, rounding alone would fail the check."""
    values["head_dim"] = 8
    for changes in (values.get("per_layer_config") or {}).values():
        if "head_dim" in changes:
            changes["head_dim"] = 16


def _one_of_each_kind(kinds: list[str], blocks: range, count: int) -> list[int]:
    """Return `count` of these blocks: the first of each kind, and the earliest of the others."""
    firsts = {kinds[index]: index for index in reversed(blocks)}.values()
    others = [index for index in blocks if index not in firsts]
    return sorted([*firsts, *others[: max(0, count - len(firsts))]])


def _keep_blocks(config: Any, values: dict[str, Any], key_heads: int) -> None:
    """Cut every setting that goes by block down to a few blocks, which are of all the kinds that the model has."""
    kinds = block_kinds(config)
    blocks = config.num_hidden_layers
    first_reusing = blocks - values.get("num_kv_shared_layers", 0)
    reusing = _one_of_each_kind(kinds, range(first_reusing, blocks), 0)
    kept = _one_of_each_kind(kinds, range(first_reusing), _MAX_BLOCKS - len(reusing)) + reusing
    if config.model_type.startswith("gemma4") and kinds[kept[-1]] != kinds[-1]:  # Its last block must be of that kind.
        kept.append(blocks - 1)
    if reusing:
        values["num_kv_shared_layers"] = sum(index >= first_reusing for index in kept)
    for key, value in values.items():
        if isinstance(value, list) and len(value) == blocks and key != "architectures":
            values[key] = [value[index] for index in kept]
    if by_block := values.get("per_layer_config"):
        by_index = {int(index): changes for index, changes in by_block.items()}
        values["per_layer_config"] = {new: by_index[old] for new, old in enumerate(kept) if old in by_index}
        for changes in values["per_layer_config"].values():
            if "num_key_value_heads" in changes:
                changes["num_key_value_heads"] = key_heads
    stored = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if stored in values:
        values[stored] = len(kept)


def _smaller_sizes(config: Any, values: dict[str, Any], key_heads: int) -> dict[str, int]:
    heads = config.num_attention_heads
    head_size = values.get("head_dim") or config.hidden_size // heads
    is_grouped = any(values.get(key) not in (None, heads) for key in _KEY_HEADS)
    small_heads = (2 * key_heads if is_grouped else key_heads) or 2
    sizes = {"num_attention_heads": small_heads, "hidden_size": small_heads * head_size}
    if getattr(config, "word_embed_proj_dim", None):
        is_projected = config.word_embed_proj_dim != config.hidden_size
        sizes["word_embed_proj_dim"] = 16 if is_projected else sizes["hidden_size"]
    for key in _KEY_HEADS:
        if values.get(key):
            sizes[key] = small_heads if values[key] == heads else small_heads // 2
    for key, limit in _SMALLER.items():
        value = getattr(config, key, None)
        if value:
            sizes[key] = min(value, limit) if isinstance(value, int) else limit
    return sizes
