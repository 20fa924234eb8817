"""LoRA runs: which layers get factors, what is frozen beneath them, and how the two run together."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from swarm.errors import InputError
from swarm.model.layers.frozen_linear import FrozenLinear, PackedLinear, QuantizedExperts
from swarm.model.layers.grad_accum_linear import is_transposed, linear_sizes
from swarm.model.meta_model import MetaModel, Part, block_part
from swarm.model.quantized.packed_weight import Packed, PackedStack, PackedWeight
from swarm.model.training.new_tokens import ROWS, saved_tensors, token_ids, token_rows
from swarm.model.weights import Pretrained, derive_seed, set_experts, set_tensor
from swarm.settings import Lora

# The factors' names follow their layer's name, as PEFT stores them.
A = ".lora_A.weight"
B = ".lora_B.weight"
ALL_LINEAR = "all-linear"
_WITHOUT_OUT_PROJ = "nemotron_h", "falcon_h1"  # PEFT refuses an adapter for these that has factors on that layer.
Frozen = Tensor | FrozenLinear | QuantizedExperts


def _matches(layer: str, targets: str | list[str]) -> bool:
    """As in PEFT: a list has the ends of names, and one string is a pattern for the whole."""
    if isinstance(targets, str):
        return targets == ALL_LINEAR or bool(re.fullmatch(targets, layer))
    return any(f".{layer}".endswith(f".{target}") for target in targets)


def target_layers(meta_model: MetaModel, lora: Lora) -> list[str]:
    """Return the names of the layers that get factors. Every target must match, and match only linear layers."""
    targets = lora.target_modules
    modules = [name for name, _ in meta_model.model.named_modules()]
    linear = [name for name in modules if meta_model.is_matrix(f"{name}.weight")]
    if isinstance(targets, str):
        _check_target(targets, modules, linear)
    else:
        for target in targets:
            _check_target([target], modules, linear)
    whole = saved_tensors(meta_model, lora)
    return [name for name in linear if _matches(name, targets) and f"{name}.weight" not in whole]


def targets_for_peft(meta_model: MetaModel, lora: Lora) -> str | list[str]:
    """Return the run's targets, with `all-linear` narrowed to the layers that PEFT accepts for this family."""
    if lora.target_modules != ALL_LINEAR or meta_model.config.model_type not in _WITHOUT_OUT_PROJ:
        return lora.target_modules
    return sorted({layer.rpartition(".")[2] for layer in target_layers(meta_model, lora)} - {"out_proj"})


def _check_target(target: str | list[str], modules: list[str], linear: list[str]) -> None:
    try:
        found = linear if target == ALL_LINEAR else [name for name in modules if _matches(name, target)]
    except re.error as error:
        raise InputError(f"lora.target_modules is not a valid pattern: {error}") from None
    suffixes = dict.fromkeys(name.rpartition(".")[2] for name in linear)
    hint = f"the blocks' linear layers are {', '.join(suffixes)}"
    if not found:
        if isinstance(target, str):
            hint += "; give a list, as one string is a pattern for whole names"
        raise InputError(f"lora.target_modules: nothing matches {''.join(target)}; {hint}")
    if others := sorted(set(found).difference(linear)):
        raise InputError(f"lora.target_modules: {others[0] or 'the model'} cannot be adapted; {hint}")


def trained_parts(meta_model: MetaModel, lora: Lora | None) -> dict[str, Part]:
    """Return the parts that are reduced, transferred and checkpointed. With LoRA they hold only what it trains."""
    if lora is None:
        return meta_model.parts
    parts = {block_part(index): Part(block_part(index), {}, ()) for index in range(len(meta_model.blocks))}
    for layer in target_layers(meta_model, lora):
        inputs, outputs = linear_sizes(meta_model.model.get_submodule(layer))
        shapes = {layer + A: torch.Size((lora.r, inputs)), layer + B: torch.Size((outputs, lora.r))}
        parts[meta_model.place_of(layer)].shapes.update(shapes)
    if unadapted := [index for index, part in enumerate(parts.values()) if not part.shapes]:
        raise InputError(f"lora.target_modules must match a layer in every block, and block {unadapted[0]} has none")
    homes = {name: part for part in meta_model.parts.values() for name in part.shapes}
    for name in saved_tensors(meta_model, lora).values():
        parts.setdefault(homes[name].name, Part(homes[name].name, {}, ())).shapes[name] = homes[name].shapes[name]
    for name in token_rows(meta_model, lora).values():
        home = homes[_table_of(name)]
        shape = torch.Size((len(lora.trainable_tokens), home.shapes[_table_of(name)][1]))
        parts.setdefault(home.name, Part(home.name, {}, ())).shapes[name] = shape
    return parts


def _table_of(rows: str) -> str:
    return rows.removesuffix(ROWS) + ".weight"


def first_values(part: Part, seed: int, lora: Lora, base: Pretrained) -> Iterator[tuple[str, Tensor]]:
    """Yield PEFT's initial values. Factors have a seed for each layer, so that any layout gets the same."""
    yield from base.read(name for name in part.shapes if not name.endswith((A, B, ROWS)))
    for name, shape in part.shapes.items():
        if name.endswith(ROWS):
            ((_, table),) = base.read([_table_of(name)])
            yield name, table[token_ids(lora)]
        if not name.endswith((A, B)):
            continue
        bound = 1 / math.sqrt(shape[1]) if name.endswith(A) else 0.0
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        yield name, torch.empty(shape).uniform_(-bound, bound, generator=generator)


def freeze(
    meta_model: MetaModel,
    name: str,
    tensor: Tensor | Packed,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
) -> Frozen:
    """Return a tensor of the base model in the form in which a LoRA run keeps it."""
    if isinstance(tensor, PackedWeight):
        return PackedLinear([tensor], None, device, dtype)
    if isinstance(tensor, PackedStack):
        return QuantizedExperts(tensor, device, dtype, None)
    if name not in meta_model.aliases:
        return tensor.to(device)
    if quantize and meta_model.is_stack(name):
        return QuantizedExperts(tensor, device, dtype, quantize)
    if quantize and meta_model.is_quantizable(name):
        matrix = tensor.T if is_transposed(meta_model.module_of(name)) else tensor
        return FrozenLinear.of(matrix, None, device, dtype, quantize)
    stored_dtype = dtype if tensor.ndim > 1 else torch.float32
    return nn.Parameter(tensor.to(device, stored_dtype), requires_grad=False)


def merged(meta_model: MetaModel, name: str, tensor: Tensor, factors: Mapping[str, Tensor], lora: Lora) -> Tensor:
    """Return a tensor as the run computed with it: rounded if it was quantized, and with its factors added."""
    layer = name.rpartition(".")[0]
    if name in factors:
        return factors[name]
    if layer + ROWS in factors and name.endswith(".weight"):
        return tensor.float().index_copy(0, token_ids(lora), factors[layer + ROWS])
    frozen = freeze(meta_model, name, tensor, tensor.device, torch.float32, lora.quantize)
    if isinstance(frozen, QuantizedExperts):
        return torch.stack([frozen[expert] for expert in range(len(tensor))])
    is_stored_transposed = meta_model.is_matrix(name) and is_transposed(meta_model.module_of(name))
    if isinstance(frozen, FrozenLinear):
        weight = frozen.dense()
    elif is_stored_transposed:
        weight = frozen.detach().T
    else:
        weight = frozen.detach()
    if meta_model.is_matrix(name) and layer + A in factors:
        weight = torch.addmm(weight, factors[layer + B], factors[layer + A], alpha=lora.alpha / lora.r)
    if is_stored_transposed:
        weight = weight.T
    return weight.contiguous()


def frozen_bytes(meta_model: MetaModel, part: Part, dtype: torch.dtype, lora: Lora | None) -> int:
    """Return the memory that a part's frozen weights take. Without LoRA nothing is frozen."""
    if lora is None:
        return 0
    return int(meta_model.frozen_bytes(part, dtype, lora.quantize))


def set_frozen(model: Any, name: str, frozen: Frozen) -> None:
    """Put a frozen tensor into the model. A `FrozenLinear` is left for `adapt` to install."""
    if isinstance(frozen, Tensor):
        set_tensor(model, name, frozen)
    elif isinstance(frozen, QuantizedExperts):
        set_experts(model, name, frozen)


class AdapterSwitch:
    """Whether a stage's layers add their factors in the current pass. Without them, they are the base model's."""

    is_on = True


def adapt(layer: Any, name: str, tensors: Mapping[str, Any], lora: Lora, switch: AdapterSwitch) -> None:
    """Reroute a module through its quantized matrix and its factors, if it has any."""
    if isinstance(layer, nn.Embedding):  # A 16-bit table must not narrow the residual stream.
        layer.register_forward_hook(lambda _layer, _inputs, output: output.float())
    base = layer.forward
    a = tensors.get(name + A)
    b = tensors.get(name + B)
    matrix = tensors.get(f"{name}.weight")
    if isinstance(matrix, FrozenLinear):

        def base(x: Tensor) -> Tensor:
            y = matrix(x.to(matrix.dtype))
            return y if layer.bias is None else y + layer.bias.to(y.dtype)

        layer.forward = base
    if a is not None and b is not None:

        def forward(x: Tensor) -> Tensor:
            if not switch.is_on:
                return base(x)
            narrow = functional.linear(functional.dropout(x, lora.dropout, layer.training), a)
            return base(x) + functional.linear(narrow * (lora.alpha / lora.r), b)

        layer.forward = forward
