"""Finds what PEFT has put into the stub blocks. PEFT itself owns, names, saves and loads those tensors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from swarm.errors import BadCall
from swarm.model.layers.grad_accum_linear import is_linear
from swarm.model.serving.adapter import LEFT, LORA_A, LORA_B, PARAMETER, RIGHT, TensorSpec

# These options need the base weights, or change what a LoRA layer computes.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("megatron_config", "arrow_config", "velora_config", "monteclora_config", "kasa_config"),
)
_SUPPORTED_INITS = (True, False, "gaussian", "orthogonal")


def check_config(config: Any) -> None:
    """Raise BadCall, naming the option, for a PEFT config that remote blocks cannot run."""
    if config.is_prompt_learning:
        return
    if config.peft_type != "LORA":
        kind = getattr(config.peft_type, "value", config.peft_type)
        raise BadCall(f"{kind} adapters cannot run on remote blocks: use LoRA, prompt tuning or prefix tuning")
    for option in _UNSUPPORTED:
        if getattr(config, option, None):
            raise BadCall(f"LoRA with {option} cannot run on remote blocks")
    if config.bias != "none":
        raise BadCall(f"LoRA with bias={config.bias!r} cannot run on remote blocks")
    if config.init_lora_weights not in _SUPPORTED_INITS:
        raise BadCall(f"LoRA with init_lora_weights={config.init_lora_weights!r} needs weights that only workers have")


def _active_loras(layer: Any) -> list[str]:
    if layer.disable_adapters:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]


class ActiveAdapters:
    """The tensors of the adapters that are active in consecutive blocks."""

    def __init__(self, blocks: Iterable[nn.Module], configs: dict[str, Any], first_block: int = 0) -> None:
        self.entries: list[TensorSpec] = []
        self.tensors: list[Tensor] = []
        for config in configs.values():
            check_config(config)
        for index, block in enumerate(blocks, first_block):
            self._visit(index, "", block)

    def _add(
        self, kind: str, block: int, name: str, tensor: Tensor, scaling: float = 1.0, dropout: float = 0.0
    ) -> None:
        self.entries.append(TensorSpec(kind, block, name, tuple(tensor.shape), scaling, dropout))
        self.tensors.append(tensor)

    def _visit(self, block: int, name: str, module: Any) -> None:
        """Look at a module and all below it. `name` is its name within the block, and empty for the block itself."""
        children = module._modules
        is_replaced = "modules_to_save" in children
        is_lora = "base_layer" in children
        if is_replaced:
            self._add_replaced_module(block, name, module)
        elif is_lora and "parameter_name" in vars(module):
            self._add_parameter_lora(block, name, module)
            self._visit(block, name, module.base_layer)
        elif is_lora:
            self._add_lora(block, name, module)
        else:
            for child_name, child in children.items():
                if child is not None:
                    self._visit(block, f"{name}.{child_name}" if name else child_name, child)

    def _add_parameter_lora(self, block: int, module_name: str, layer: Any) -> None:
        """Add the LoRAs that PEFT puts on a parameter itself, as for stacked experts."""
        name = f"{module_name}.{layer.parameter_name}"
        is_stacked = len(layer.get_param().shape) == 3
        for adapter in _active_loras(layer):
            if is_stacked:
                left, right, _ = layer.get_delta_factors(adapter)
            else:
                left = layer.lora_B[adapter].weight
                right = layer.lora_A[adapter].weight
            self._add(LEFT, block, name, left, float(layer.scaling[adapter]))
            self._add(RIGHT, block, name, right)

    def _add_lora(self, block: int, name: str, layer: Any) -> None:
        if not is_linear(layer.base_layer) or type(layer).__name__ != "Linear" or getattr(layer, "lora_variant", None):
            raise BadCall(f"remote blocks take plain LoRA on linear layers, which {name} of block {block} is not")
        for adapter in _active_loras(layer):
            dropout = layer.lora_dropout[adapter]
            rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
            self._add(LORA_A, block, name, layer.lora_A[adapter].weight, float(layer.scaling[adapter]), rate)
            self._add(LORA_B, block, name, layer.lora_B[adapter].weight)

    def _add_replaced_module(self, block: int, name: str, wrapper: Any) -> None:
        """Add the parameters of one of `modules_to_save`, for which only the first active adapter counts."""
        if not name:
            raise BadCall(f"modules_to_save cannot take the whole of block {block}: name the modules in it")
        if wrapper.disable_adapters or not wrapper.active_adapters:
            return
        adapter = wrapper.active_adapters[0]
        if adapter in wrapper.modules_to_save:
            for inner_name, parameter in wrapper.modules_to_save[adapter].named_parameters():
                self._add(PARAMETER, block, f"{name}.{inner_name}", parameter)
