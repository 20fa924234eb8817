"""Quantized matrices in compressed-tensors' `pack-quantized` layout, and the config that describes them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from swarm.compress.gptq import Quantized
from swarm.compress.grid import Scheme
from swarm.compress.matrices import has_inputs_first, input_widths
from swarm.compress.options import BITS, CompressOptions
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.multimodal import TOWER
from swarm.model.weight_names import WeightNameMapper

_DEFAULT_GROUP_SIZES = 32, 16, 8  # int4 takes the first that divides every matrix's inputs.
# These families publish their experts stacked, and transformers reads them quantized one by one.
_SPLIT_WHEN_QUANTIZED = "llama4_text", "qwen3_5_moe_text"
_PIECES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Quantization:
    """A scheme, and the tensors of a model that get it."""

    scheme: Scheme
    names: frozenset[str]


def plan_quantization(
    meta_model: MetaModel, options: CompressOptions, dtype: torch.dtype, notify: Callable[[str], None]
) -> Quantization | None:
    """Quantize only what `transformers` can read back."""
    if not options.quantize:
        return None
    family = meta_model.config.model_type
    mapper = WeightNameMapper(meta_model)
    widths = input_widths(meta_model)
    left = [name for name in widths if not _has_layers(meta_model, mapper, name)]
    widths = {name: width for name, width in widths.items() if name not in left}
    if not widths:
        raise InputError(
            f"--quantize: compressed-tensors cannot hold the layers of {family} models; `swarm serve --quantize` "
            f"rounds them as they load"
        )
    if left:
        notify(f"warning: transformers cannot read quantized experts of {family} models, so they stay as they are")
    bits = BITS[options.quantize]
    # For experts, transformers ignores zero points, and computes the weights in the type of their scales.
    has_experts = any(map(meta_model.is_stack, widths))
    is_symmetric = bits == 8 or has_experts
    scale_dtype = dtype if dtype.itemsize == 2 or has_experts else torch.bfloat16
    scheme = Scheme(bits, _group_size(widths, options, notify), is_symmetric, scale_dtype)
    return Quantization(scheme, frozenset(widths))


def _group_size(widths: dict[str, int], options: CompressOptions, notify: Callable[[str], None]) -> int | None:
    if options.quantize == "int8" and not options.group_size:
        return None
    sizes = (options.group_size,) if options.group_size else _DEFAULT_GROUP_SIZES
    for size in sizes:
        undivided = [name for name, width in widths.items() if width % size]
        if not undivided:
            if size != sizes[0]:
                notify(f"groups have {size} weights, as {sizes[0]} does not divide the inputs of every matrix")
            return size
    raise InputError(f"--quantize: groups of {size} do not divide the {widths[undivided[0]]} inputs of {undivided[0]}")


def _has_layers(meta_model: MetaModel, mapper: WeightNameMapper, name: str) -> bool:
    """Whether a tensor is stored as linear layers, which are all that the format holds."""
    if not meta_model.is_stack(name):
        return not has_inputs_first(meta_model, name)
    if meta_model.config.model_type in _SPLIT_WHEN_QUANTIZED:
        return True
    stored = mapper.to_stored({name: meta_model.model.get_parameter(name).detach()})
    return all(tensor.ndim == 2 for tensor in stored.values())


def _by_layer(mapper: WeightNameMapper, name: str, stack: Tensor) -> dict[str, Tensor]:
    """Return [experts, outputs, columns] by the stored names of its linear layers."""
    stored = mapper.to_stored({name: stack[0] if name.endswith(".weight") else stack})
    layers = {}
    for stored_name, tensor in stored.items():
        if tensor.ndim == 2:
            layers[stored_name.removesuffix(".weight")] = tensor
            continue
        experts, _, kind = stored_name.rpartition(".")
        for expert, matrix in enumerate(tensor):
            for piece, rows in zip(_PIECES[kind], matrix.chunk(len(_PIECES[kind])), strict=True):
                layers[f"{experts}.{expert}.{piece}"] = rows
    return layers


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Return each row of unsigned codes as int32 words, with the first code in the lowest bits."""
    padded = functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        padded = padded[:, ::2] | padded[:, 1::2] << 4
    return padded.flatten().clone().view(torch.int32).view(len(codes), -1)


@dataclass(frozen=True)
class Codes:
    """A quantized matrix on the host, with a row for each output."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor

    @classmethod
    def of(cls, quantized: Quantized, outputs: slice) -> "Codes":
        grid = quantized.grid
        zeros = grid.zeros[:, outputs]
        codes = quantized.steps[:, outputs].unflatten(0, (len(zeros), -1)) + zeros[:, None]
        parts = codes.flatten(0, 1).byte(), grid.scales[:, outputs].to(grid.scheme.scale_dtype), zeros.byte()
        return cls(*(part.T.contiguous().cpu() for part in parts))


def packed_tensors(mapper: WeightNameMapper, name: str, experts: Sequence[Codes], scheme: Scheme) -> dict[str, Tensor]:
    """Return the stored tensors of a matrix, or of a stack of experts."""
    codes = _by_layer(mapper, name, torch.stack([expert.codes for expert in experts]))
    scales = _by_layer(mapper, name, torch.stack([expert.scales for expert in experts]))
    zeros = _by_layer(mapper, name, torch.stack([expert.zeros for expert in experts]))
    tensors = {}
    for layer, own in codes.items():
        tensors[f"{layer}.weight_packed"] = pack_words(own, scheme.bits)
        tensors[f"{layer}.weight_scale"] = scales[layer]
        tensors[f"{layer}.weight_shape"] = torch.tensor(own.shape)
        if not scheme.is_symmetric:
            tensors[f"{layer}.weight_zero_point"] = pack_words(zeros[layer].T, scheme.bits).T
    return tensors


def quantization_config(meta_model: MetaModel, quantization: Quantization) -> dict[str, Any]:
    scheme = quantization.scheme
    weights = {
        "type": "int",
        "num_bits": scheme.bits,
        "symmetric": scheme.is_symmetric,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    linear = [name for name, module in meta_model.model.named_modules() if isinstance(module, nn.Linear)]
    ignored = [name for name in linear if f"{name}.weight" not in quantization.names]
    if layout := meta_model.layout:  # Each class that opens such a model has its own names for the decoder.
        endings = (name.removeprefix(layout.modules.decoder).removeprefix("language_model.") for name in ignored)
        ignored = [rf"re:(.*\.)?{re.escape(ending)}$" for ending in endings] + [f"re:{TOWER.pattern}.*"]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}},
        "ignore": ignored,
    }
