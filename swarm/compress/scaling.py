"""Activation-aware scales, as in AWQ (Lin et al., 2023).

An input with large activations gets larger weights, and so more of its group's range. Whatever makes that input is
scaled down in turn, so the block computes the same. Which tensors can be paired like that is found by trying it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from swarm.compress.matrices import MatrixId, as_stack
from swarm.model.meta_model import MetaModel, block_part

# A module's last matrix has one of these names, and gets its inputs from the last outputs of one of the others.
_LAST = "o_proj", "out_proj", "down_proj", "w2", "output_linear", "dense", "dense_4h_to_h", "fc2", "fc2_latent_proj"
_BEFORE_LAST = "v_proj", "qkv_proj", "up_proj", "gate_up_proj", "w3", "input_linear"
_TOLERANCE = 1e-4  # A right pair changes a token's output by rounding alone.
_MAX_SCALE = 32


@dataclass(frozen=True)
class Pair:
    """Tensors that make some channels, and the matrices that alone take them as inputs."""

    source: str  # A norm's weight, or a matrix whose last outputs are the channels.
    takers: tuple[str, ...]
    channels: int
    offset: float = 0.0  # Gemma's norms multiply by one plus their weight.
    head_size: int = 1
    repeats: int = 1  # This many query heads take each head of values.

    def spread(self, scales: Tensor) -> Tensor:
        """Return the takers' [experts, inputs] from [experts, channels]."""
        return scales.unflatten(1, (-1, self.head_size)).repeat_interleave(self.repeats, 1).flatten(1)

    def pooled(self, values: Tensor) -> Tensor:
        """Return [experts, channels] from the takers' [experts, inputs]."""
        return values.unflatten(1, (-1, self.repeats, self.head_size)).mean(2).flatten(1)

    @property
    def bias(self) -> str:
        return self.source.removesuffix("weight") + "bias"


def _layer(name: str) -> tuple[str, str]:
    """Return the module that has a layer or a stack, and its name there."""
    owner, _, layer = name.removesuffix(".weight").rpartition(".")
    return owner, layer


def _candidates(meta_model: MetaModel, block: int) -> Iterator[Pair]:
    shapes = meta_model.parts[block_part(block)].shapes
    prefix = f"{meta_model.blocks_name}.{block}"
    matrices = [name for name in shapes if len(shapes[name]) == 2 or meta_model.is_stack(name)]
    inputs = {name: as_stack(meta_model, name, torch.empty(shapes[name], device="meta")).shape[1] for name in matrices}
    for last in (name for name in matrices if _layer(name)[1] in _LAST):
        owner, _ = _layer(last)
        for source in (name for name in matrices if _layer(name) in [(owner, layer) for layer in _BEFORE_LAST]):
            if _layer(source)[1].endswith("v_proj"):
                attention = meta_model.model.get_submodule(owner)
                repeats = getattr(attention, "num_key_value_groups", 1)
                head_size = getattr(attention, "head_dim", 1)
                yield Pair(source, (last,), inputs[last] // repeats, head_size=head_size, repeats=repeats)
            else:
                yield Pair(source, (last,), inputs[last])
    norms = [
        name for name in shapes if len(shapes[name]) == 1 and name.endswith(".weight") and _layer(name)[0] == prefix
    ]
    for norm in norms:
        (channels,) = shapes[norm]
        firsts = [name for name in matrices if inputs[name] == channels and _layer(name)[1] not in _LAST]
        for module, _ in meta_model.blocks[block].named_children():
            takers = tuple(name for name in firsts if name.startswith(f"{prefix}.{module}."))
            if takers:
                yield from (Pair(norm, takers, channels, offset) for offset in (0.0, 1.0))


def find_pairs(
    meta_model: MetaModel, block: int, tensors: Mapping[str, Tensor], run: Callable[[], Tensor]
) -> list[Pair]:
    """`run` returns the block's output for a few tokens, with these very tensors. They end as they began."""
    expected = run()
    pairs: list[Pair] = []
    for pair in _candidates(meta_model, block):
        if any(pair.source == found.source or pair.takers == found.takers for found in pairs):
            continue
        source = tensors[pair.source]
        vector = source.clone() if source.ndim == 1 else None
        # Powers of two undo exactly. These span the real scales, so a clamp between the two tensors shows.
        scales = 2.0 ** (torch.arange(pair.channels, device=source.device) % 11 - 5)[None]
        _rescale(meta_model, pair, tensors, scales)
        errors = (run() - expected).norm(dim=-1)
        _rescale(meta_model, pair, tensors, 1 / scales)
        if vector is not None:
            source.copy_(vector)
        if (errors <= _TOLERANCE * expected.norm(dim=-1)).all():
            pairs.append(pair)
    return pairs


def _rescale(meta_model: MetaModel, pair: Pair, tensors: Mapping[str, Tensor], scales: Tensor) -> None:
    """`scales` is [experts, channels], or has one row for all."""
    source = tensors[pair.source]
    if source.ndim == 1:
        source.add_(pair.offset).div_(scales[0]).sub_(pair.offset)
    else:
        as_stack(meta_model, pair.source, source)[:, :, -pair.channels :] /= scales[:, None]
    if pair.bias in tensors:
        tensors[pair.bias][-pair.channels :] /= scales[0]
    for name in pair.takers:
        as_stack(meta_model, name, tensors[name]).mul_(pair.spread(scales)[:, :, None])


def apply_scales(
    meta_model: MetaModel,
    pairs: list[Pair],
    tensors: Mapping[str, Tensor],
    hessians: Mapping[MatrixId, Tensor],
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """Change the tensors and the Hessians in place. `dtypes` has the types that the tensors will be stored in."""
    chosen = [(pair, _best_scales(meta_model, pair, tensors, hessians)) for pair in pairs]
    for pair, scales in chosen:
        source = tensors[pair.source]
        if source.ndim == 1:  # The takers make up for the rounding of the norm's new weight.
            stored = ((source + pair.offset) / scales - pair.offset).to(dtypes[pair.source]).float() + pair.offset
            scales = torch.where(stored != 0, (source + pair.offset) / stored, 1.0)
        _rescale(meta_model, pair, tensors, scales)
        shared = {id(hessian): matrix for matrix, hessian in hessians.items() if matrix.name in pair.takers}
        for matrix in shared.values():
            own = pair.spread(scales)[matrix.expert if len(scales) > 1 else 0]
            hessians[matrix].div_(own).div_(own[:, None])


def _best_scales(
    meta_model: MetaModel, pair: Pair, tensors: Mapping[str, Tensor], hessians: Mapping[MatrixId, Tensor]
) -> Tensor:
    """A group's error is about sum(s**2 * weights**2) * sum(activations**2 / s**2), which these scales make least."""
    names = [name for name in pair.takers if MatrixId(name) in hessians]  # A router has none.
    if not names:
        return torch.ones(1, pair.channels, device=tensors[pair.source].device)
    stacks = [as_stack(meta_model, name, tensors[name]) for name in names]
    weights = torch.cat([stack.norm(dim=2).square() for stack in stacks])
    activations = torch.stack(
        [
            hessians[MatrixId(name, expert)].diagonal()
            for name, stack in zip(names, stacks, strict=True)
            for expert in range(len(stack))
        ]
    )
    if tensors[pair.source].ndim < 3:
        weights = weights.mean(0, keepdim=True)
        activations = activations.mean(0, keepdim=True)
    ratios = pair.pooled(activations) / pair.pooled(weights).clamp(min=torch.finfo(torch.float32).eps ** 2)
    medians = ratios.sort(1).values[:, (pair.channels - 1) // 2, None]
    return (ratios / medians).pow(0.25).clamp(1 / _MAX_SCALE, _MAX_SCALE)
