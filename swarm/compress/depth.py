"""Dropping whole blocks: those that turn the hidden states least, as in ShortGPT (Men et al., 2024)."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from swarm.compress.model_shape import ModelShape
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.side_inputs import has_side_inputs

# These settings list blocks by their numbers.
_BLOCK_LISTS = "moe_layers", "mlp_only_layers", "full_attn_idxs", "attn_layer_indices"
_BLOCK_COUNTS = "first_k_dense_replace", "num_dense_layers"  # These count the blocks of a kind that come first.


def influence(before: Tensor, after: Tensor) -> float:
    """Return the sum over tokens of one less the cosine between a block's input and its output."""
    return float((1 - functional.cosine_similarity(before, after, dim=-1)).sum())


def check_droppable(shape: ModelShape, count: int) -> None:
    """Refuse now what would fail once the blocks are ranked, as far as can be told."""
    blocks = len(shape.meta_model.blocks)
    if count > blocks - 2:
        raise InputError(f"--drop-blocks {count}: the model has {blocks} blocks, and the first and the last are kept")
    if has_side_inputs(shape.meta_model.config):
        raise InputError("--drop-blocks: this model's blocks have embeddings of their own, or share keys and values")
    with_blocks(shape, [0, *range(1 + count, blocks)])


def choose_blocks(influences: Sequence[float], count: int) -> list[int]:
    """Return the blocks to keep. The first and the last always are."""
    by_influence = sorted(range(1, len(influences) - 1), key=influences.__getitem__)
    return sorted(set(range(len(influences))) - set(by_influence[:count]))


def with_blocks(shape: ModelShape, kept: Sequence[int]) -> ModelShape:
    """Return the model with only these blocks, each of which is built exactly as it was."""
    if len(kept) == len(shape.meta_model.blocks):
        return shape
    try:
        shallow = shape.changed(_config_changes(shape.meta_model.config, kept))
        for new, old in enumerate(kept):
            if _traits(shallow.meta_model, new) != _traits(shape.meta_model, old):
                raise InputError(f"as block {new}, block {old} would be built differently")
    except InputError as error:
        family = shape.meta_model.config.model_type
        raise InputError(f"--drop-blocks: this {family} model's blocks cannot be renumbered: {error}") from None
    return shallow


def renumbered(meta_model: MetaModel, tensors: Mapping[str, Tensor], old: int, new: int) -> dict[str, Tensor]:
    before = f"{meta_model.blocks_name}.{old}."
    return {f"{meta_model.blocks_name}.{new}.{name.removeprefix(before)}": tensor for name, tensor in tensors.items()}


def _config_changes(config: Any, kept: Sequence[int]) -> dict[str, Any]:
    values = config.to_dict()
    numbers = {old: new for new, old in enumerate(kept)}
    changes: dict[str, Any] = {}
    for key, value in values.items():
        if key in _BLOCK_LISTS and value:
            changes[key] = [numbers[old] for old in value if old in numbers]
        elif key in _BLOCK_COUNTS and value:
            changes[key] = sum(old < value for old in kept)
        elif key == "per_layer_config" and value:
            changes[key] = {str(numbers[int(old)]): own for old, own in value.items() if int(old) in numbers}
        elif isinstance(value, list) and len(value) == config.num_hidden_layers and not key.endswith("token_id"):
            changes[key] = [value[old] for old in kept]
    return changes | {"num_hidden_layers": len(kept)}


def _traits(meta_model: MetaModel, block: int) -> list[Any]:
    """Return a block's shapes and its modules' plain settings, such as a sliding window."""
    traits: list[Any] = list(meta_model.parts[block_part(block)].shapes.values())
    for name, module in meta_model.blocks[block].named_modules():
        plain = {
            key: value for key, value in vars(module).items() if isinstance(value, bool | int | float | str | None)
        }
        # Gemma 4 marks the last block of each kind, which matters only where keys and values are shared.
        for key in ("layer_idx", "num_hidden_layers", "store_full_length_kv"):
            plain.pop(key, None)
        traits.append((name, type(module), plain))
    if getattr(meta_model.config, "scale_attn_by_inverse_layer_idx", False):
        traits.append(block)
    return traits
