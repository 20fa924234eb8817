"""Removing the MLPs' channels and the attention's heads, as in LLM-Pruner (Ma et al., 2023) and Sheared LLaMA.

A unit is a channel, or a key-value head with its query heads. It is some outputs of a module's first matrices and some
inputs of its last. Units are chosen by that last one's Hessian, and its other weights make up for them, as in ZipLM.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swarm.compress.hessian import inverse_factor
from swarm.compress.matrices import matrix_names, stack_shape
from swarm.compress.model_shape import ModelShape
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.side_inputs import has_side_inputs

_CHANNEL_KEYS = (
    *("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "shared_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "ffn_dim", "block_ff_dim", "n_inner"),
)
_HEADS_OUTPUTS = ".o_proj.weight", ".out_proj.weight"
_ROUNDS = 8  # The units go in this many rounds, each ranked after the one before is made up for.


@dataclass(frozen=True)
class Cut:
    """The units of one MLP, one stack of experts or one attention."""

    last_matrix: str
    units: int
    kept_units: int
    # For each of the module's tensors, the dimension that shrinks and its sections, each of which has all the units.
    sections: dict[str, tuple[int, list[int]]]

    def apply(self, name: str, tensor: Tensor, kept: Tensor) -> Tensor:
        """Return a tensor with only the kept units. `kept` has a row of their numbers for each expert."""
        dimension, sizes = self.sections[name]
        pieces = []
        start = 0
        for size in sizes:
            pieces.append(start + unit_positions(kept, size // self.units))
            start += size
        positions = torch.cat(pieces, 1)
        if ".experts." not in name or len(kept) == 1:
            return tensor.index_select(dimension, positions[0])
        return torch.stack([own.index_select(dimension - 1, at) for own, at in zip(tensor, positions, strict=True)])


def unit_positions(units: Tensor, size: int) -> Tensor:
    """Return the positions of units that have this many each."""
    return (units[..., None] * size + torch.arange(size, device=units.device)).flatten(-2)


def narrowed(shape: ModelShape, width: float) -> ModelShape:
    """Return the model with about this share of its channels, and of its heads if its family allows fewer."""
    if width == 1:
        return shape
    config = shape.meta_model.config
    sizes = {key: getattr(config, key, None) for key in _CHANNEL_KEYS}
    if hasattr(config, "n_inner") and not config.n_inner:
        sizes["n_inner"] = 4 * config.hidden_size
    changes = {key: _fewer_channels(size, width) for key, size in sizes.items() if isinstance(size, int) and size > 0}
    for head_changes in _head_choices(config, width):
        try:
            return _checked(shape, changes | head_changes)
        except InputError:
            continue
    try:
        return _checked(shape, changes)
    except InputError as error:
        raise InputError(f"--width {width:g} does not suit this {config.model_type} model: {error}") from None


def _fewer_channels(channels: int, width: float) -> int:
    """Kernels and groups of quantized weights want a multiple of a power of two."""
    step = math.gcd(channels, 128)
    while step > 8 and step > channels / 8:
        step //= 2
    return max(1, round(width * channels / step)) * step


def _head_choices(config: Any, width: float) -> list[dict[str, int]]:
    """Return settings with fewer heads, the nearest first. None is further from `width` than keeping all would be."""
    if has_side_inputs(config) or getattr(config, "is_heterogeneous", False):
        return []
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None)
    if not isinstance(groups, int):
        return []
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    counts = sorted(range(groups, 0, -1), key=lambda count: abs(count - width * groups))
    return [
        {"num_key_value_heads": count, "num_attention_heads": heads // groups * count, "head_dim": head_size}
        for count in counts[: counts.index(groups)]
    ]


def _checked(shape: ModelShape, changes: Mapping[str, int]) -> ModelShape:
    narrow = shape.changed(changes)
    blocks = range(len(shape.meta_model.blocks))
    if not [cut for block in blocks for cut in find_cuts(shape.meta_model, narrow.meta_model, block)]:
        raise InputError("no matrix would be narrower")
    return narrow


def find_cuts(wide: MetaModel, narrow: MetaModel, block: int) -> list[Cut]:
    """Explain every difference between a block's shapes in the two models, or raise `InputError`."""
    old = wide.parts[block_part(block)].shapes
    new = narrow.parts[block_part(block)].shapes
    changed = [name for name in old if old[name] != new[name]]
    cuts = []
    for last in matrix_names(wide, block):
        _, inputs, outputs = stack_shape(wide, last)
        _, kept_inputs, kept_outputs = stack_shape(narrow, last)
        if inputs == kept_inputs:
            continue
        if outputs != kept_outputs:
            raise InputError(f"{last} would lose both inputs and outputs")
        units = wide.config.num_key_value_heads if last.endswith(_HEADS_OUTPUTS) else inputs
        owner = last.removesuffix(".weight").rpartition(".")[0]
        members = [name for name in changed if _belongs_to(name, owner)]
        sections = {name: _sections(wide, name, old[name], new[name], last, units) for name in members}
        cut = Cut(last, units, units * kept_inputs // inputs, sections)
        for name, (dimension, sizes) in sections.items():
            if sum(size // units * cut.kept_units for size in sizes) != new[name][dimension]:
                raise InputError(f"{name} does not shrink in step with {last}")
        changed = [name for name in changed if name not in members]
        cuts.append(cut)
    if changed:
        raise InputError(f"{changed[0]} would shrink, but belongs to no MLP or attention that is known")
    return cuts


def _belongs_to(name: str, module: str) -> bool:
    """Whether a tensor is a module's own, or one of its layers'."""
    inner = name.removeprefix(module + ".")
    return inner != name and inner.count(".") <= 1


def _sections(
    meta_model: MetaModel, name: str, old: torch.Size, new: torch.Size, last: str, units: int
) -> tuple[int, list[int]]:
    dimensions = [index for index in range(len(old)) if old[index] != new[index]]
    size = old[dimensions[0]]
    if len(dimensions) > 1 or size % units:
        raise InputError(f"{name} does not shrink in step with {last}")
    if ".qkv_proj." in name:
        queries = stack_shape(meta_model, last)[1]
        return dimensions[0], [queries, (size - queries) // 2, (size - queries) // 2]
    is_by_unit = last.endswith(_HEADS_OUTPUTS) or not getattr(meta_model.module_of(name), "is_concatenated", True)
    return dimensions[0], [size] if is_by_unit else [units] * (size // units)


def remove_units(weights: Tensor, hessian: Tensor, units: int, kept_units: int) -> tuple[Tensor, Tensor]:
    """Return the units to keep, and the [inputs, outputs] weights that make up for the others, which are zero."""
    size = len(weights) // units
    factor = inverse_factor(hessian, torch.arange(len(hessian), device=hessian.device))
    inverse = factor.T @ factor
    del factor
    weights = weights.clone()
    kept = torch.arange(units, device=weights.device)
    per_round = math.ceil((units - kept_units) / _ROUNDS)
    while len(kept) > kept_units:
        positions = unit_positions(kept, size).view(-1, size)
        own = weights[positions]
        costs = (own * torch.linalg.solve(inverse[positions[:, :, None], positions[:, None]], own)).sum((1, 2))
        order = costs.argsort(stable=True)
        count = min(per_round, len(kept) - kept_units)
        removed = positions[order[:count]].flatten()
        shares = torch.linalg.solve(inverse[removed[:, None], removed], inverse[removed]).T
        weights.addmm_(shares, weights[removed], alpha=-1)
        inverse.addmm_(shares, inverse[removed], alpha=-1)
        kept = kept[order[count:].sort().values]
    return kept, weights
