"""A model with no weights, and the parts that its tensors fall into."""

import copy
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from swarm.errors import InputError, describe
from swarm.model.layers.frozen_linear import QUANTIZED_BYTES
from swarm.model.layers.grad_accum_linear import is_linear
from swarm.model.multimodal import layout_of, name_as_in_whole, text_config_of
from swarm.model.quantized.formats import SETTINGS_KEY, UNQUANTIZED_KEY, weight_format
from swarm.model.recurrent import block_kinds, has_attention
from swarm.model.side_inputs import carry_side_inputs, has_side_inputs

# A part is the unit of checkpoints: a block, or one of these.
EMBEDDING = "embedding"
HEAD = "head"
TIED = "tied"
STORED_VOCABULARY_KEY = "swarm_stored_vocab_size"  # A config has this if added tokens made it outgrow the weights.
# These are small, and a quantized one selects other experts.
_ROUTERS = ".gate", ".router", ".router.proj", "_expert_gate"
_INPUT_NAMES = "embed", "project_in", "per_layer_"


def block_part(index: int) -> str:
    return f"block-{index:04d}"


def _read_section(fields: dict[str, Any]) -> Any:
    """Return one object of a config.json as the config's class takes it."""
    if fields.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # JSON has no such numbers.
        return float(fields["__float__"])
    # These can name a kernel on the hub, which transformers would download and run.
    return {key: value for key, value in fields.items() if "_implementation" not in key}


def parse_config(values: dict[str, Any] | str) -> Any:
    """Return the contents of a config.json as a `transformers` config, if it is one that can be trained exactly.

    For a multimodal model, that is the config of its text decoder.
    """
    text = values if isinstance(values, str) else json.dumps(values)
    fields = json.loads(text, object_hook=_read_section)
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        raise InputError(f"the installed transformers has no model family {family!r}, and remote code is never run")
    quantization = take_quantization(fields)
    weight_format(quantization)  # This refuses a format that cannot be read.
    try:
        config = CONFIG_MAPPING[family].from_dict(fields)
    except Exception as error:
        raise InputError(f"the model's config is invalid: {describe(error)}") from None
    if getattr(config, "text_config", None) is not None:
        config = text_config_of(config)
    if quantization:
        setattr(config, SETTINGS_KEY, quantization)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"model family {family} is not a text-only decoder")
    if getattr(config, "layerdrop", 0):
        raise InputError("layerdrop skips blocks at random: set config.layerdrop to 0")
    return config


def take_quantization(fields: dict[str, Any]) -> Any:
    """Remove the `quantization_config` from the contents of a config.json, and return it."""
    text_fields = fields.get("text_config")
    inner = text_fields.pop("quantization_config", None) if isinstance(text_fields, dict) else None
    return fields.pop("quantization_config", None) or inner


def experts_per_token(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1


def build(config: Any, **options: Any) -> Any:
    """Build the causal language model of a config, in fp32 on the current default device."""
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._from_config(copy.deepcopy(config), dtype=torch.float32, **options)


@dataclass(frozen=True)
class Part:
    """The tensors of one block, the embedding, the head, or the weight that those two share."""

    name: str
    shapes: dict[str, torch.Size]  # The parameters, by their names in the model.
    constants: tuple[str, ...]  # The buffers that are stored with the weights.

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())


class MetaModel:
    """The model on the meta device: its modules and shapes, with no memory behind them."""

    def __init__(self, config: Any, builder: Callable[[Any], Any] = build) -> None:
        try:
            with torch.device("meta"):
                self.model = builder(config)
        except Exception as error:
            raise InputError(f"cannot build a {config.model_type} model from its config: {describe(error)}") from error
        self.config = self.model.config
        if has_side_inputs(config):
            carry_side_inputs(self.model.base_model)
        self.layout = layout_of(config)
        if self.layout:
            name_as_in_whole(self.model, self.layout)
        quantization = getattr(config, SETTINGS_KEY, None) or {}
        self.weight_format = weight_format(quantization)
        self._unquantized = set(quantization.get(UNQUANTIZED_KEY, ()))
        self.blocks_name = self._find_blocks()
        self.blocks: nn.ModuleList = self.model.get_submodule(self.blocks_name)
        self.decoder = self.model.get_submodule(self.blocks_name.rpartition(".")[0])
        # A tied parameter goes by the first of its names.
        first_names: dict[int, str] = {}
        self.aliases = {
            name: first_names.setdefault(id(parameter), name)
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
        }
        self.parts = self._divide()

    def _find_blocks(self) -> str:
        count = getattr(self.config, "num_hidden_layers", None)
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return str(name)
        raise InputError(f"model family {self.config.model_type} is not one stack of blocks")

    @property
    def has_experts(self) -> bool:
        return any(".experts." in name for name in self.aliases)

    def module_of(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def is_matrix(self, name: str) -> bool:
        """Whether a tensor is the weight of a block's linear layer."""
        return name.startswith(self.blocks_name + ".") and name.endswith(".weight") and is_linear(self.module_of(name))

    def has_token_rows(self, name: str) -> bool:
        """Whether a tensor is the embedding's or the head's, with a row for each token."""
        return self.module_of(name) in (self.model.get_input_embeddings(), self.model.get_output_embeddings())

    def is_stack(self, name: str) -> bool:
        """Whether a tensor is a stack of experts' matrices."""
        if ".experts." not in name or name not in self.aliases:
            return False
        shape = self.parts[self.place_of(name)].shapes[name]
        return len(shape) == 3

    def is_quantizable(self, name: str) -> bool:
        return self.is_stack(name) or (self.is_matrix(name) and not name.removesuffix(".weight").endswith(_ROUTERS))

    def is_packed(self, name: str) -> bool:
        """Whether a tensor is stored quantized, and stays so in memory."""
        return self.weight_format is not None and name not in self._unquantized and self.is_quantizable(name)

    def frozen_bytes(self, part: Part, dtype: torch.dtype, quantize: str | None) -> float:
        """Return the memory of a part's weights when they are not trained."""
        total = 0.0
        for name, shape in part.shapes.items():
            if self.weight_format and self.is_packed(name):
                total += shape.numel() * self.weight_format.weight_bytes
            elif quantize and self.is_quantizable(name):
                total += shape.numel() * QUANTIZED_BYTES[quantize]
            else:
                total += shape.numel() * dtype.itemsize
        return total

    def part_flops(self, length: int, is_frozen: bool) -> list[float]:
        """Return the operations of training on one token, for each block and then for the head.

        That is six for each parameter that multiplies it, or four if it is frozen, and causal attention.
        """
        config = self.config
        per_parameter = 4 if is_frozen else 6
        flops = []
        for index, kind in enumerate(block_kinds(config)[: len(self.blocks)]):
            attention = 6 * self._attention_width(index) * length if has_attention(kind) else 0
            active_parameters = 0.0
            for name, shape in self.parts[block_part(index)].shapes.items():
                share = experts_per_token(config) / shape[0] if self.is_stack(name) else 1
                active_parameters += shape.numel() * share
            flops.append(per_parameter * active_parameters + attention)
        return [*flops, per_parameter * self.model.get_output_embeddings().weight.numel()]

    def _attention_width(self, index: int) -> int:
        config = self.config
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[index]
        heads = config.num_attention_heads
        return heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)

    def training_flops(self, length: int, is_frozen: bool = False) -> float:
        return sum(self.part_flops(length, is_frozen))

    def place_of(self, name: str) -> str:
        """Return the part that uses a tensor. Outside the blocks this is a heuristic, which the parity check tests."""
        if name.startswith(self.blocks_name + "."):
            return block_part(int(name.removeprefix(self.blocks_name + ".").partition(".")[0]))
        module = self.module_of(name)
        if module is getattr(self.decoder, "embedding_norm", None):  # LFM2 calls its final norm so.
            return HEAD
        is_input = isinstance(module, nn.Embedding) or any(word in name for word in _INPUT_NAMES)
        return EMBEDDING if is_input and module is not self.model.get_output_embeddings() else HEAD

    def _divide(self) -> dict[str, Part]:
        places: dict[str, set[str]] = {}
        for alias, name in self.aliases.items():
            places.setdefault(name, set()).add(self.place_of(alias))
        shapes: dict[str, dict[str, torch.Size]] = {}
        for name, used in places.items():
            if len(used) > 1 and used != {EMBEDDING, HEAD}:
                raise InputError(f"model family {self.config.model_type} shares {name} between blocks")
            part = TIED if len(used) > 1 else next(iter(used))
            shapes.setdefault(part, {})[name] = self.model.get_parameter(name).shape
        constants = [name for name in self.model.state_dict() if name not in self.aliases]
        parts = {}
        for part, own_shapes in shapes.items():
            own_constants = tuple(name for name in constants if self.place_of(name) == part)
            parts[part] = Part(part, own_shapes, own_constants)
        return parts

    def parts_of(self, first: int, end: int) -> list[str]:
        """Return the parts that a stage of blocks [first, end) needs, the tied one included."""
        is_first = first == 0
        is_last = end == len(self.blocks)
        wanted = [block_part(index) for index in range(first, end)]
        if is_first:
            wanted.insert(0, EMBEDDING)
        if is_last:
            wanted.append(HEAD)
        if is_first or is_last:
            wanted.append(TIED)
        return [part for part in wanted if part in self.parts]
