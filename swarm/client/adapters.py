"""Finds what PEFT has put into the hollow blocks. PEFT itself owns, names, saves and loads those tensors."""

from typing import Any

from torch import Tensor, nn

from swarm.errors import BadCall
from swarm.model.adapter import LORA_A, LORA_B, PARAMETER, Entry
from swarm.model.linear import is_linear

# Options that need the base weights, or change what a LoRA layer computes.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "megatron_config", "arrow_config", "velora_config", "monteclora_config", "kasa_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


def check_config(config: Any) -> None:
    """Refuses by name whatever remote blocks cannot do."""
    if config.is_prompt_learning:
        return
    if config.peft_type != "LORA":
        kind = getattr(config.peft_type, "value", config.peft_type)
        raise BadCall(f"{kind} adapters cannot run on remote blocks: use LoRA, prompt tuning or prefix tuning")
    if option := next((option for option in _UNSUPPORTED if getattr(config, option, None)), None):
        raise BadCall(f"LoRA with {option} cannot run on remote blocks")
    if config.bias != "none":
        raise BadCall(f"LoRA with bias={config.bias!r} cannot run on remote blocks")
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise BadCall(f"LoRA with init_lora_weights={config.init_lora_weights!r} needs weights that only workers have")


class Found:
    """The active adapters' tensors in the blocks."""

    def __init__(self, blocks: nn.ModuleList, configs: dict[str, Any]) -> None:
        self.entries: list[Entry] = []
        self.tensors: list[Tensor] = []
        for config in configs.values():
            check_config(config)
        for index, block in enumerate(blocks if configs else ()):
            self._walk(index, "", block)

    def _add(self, kind: str, block: int, name: str, tensor: Tensor, *rest: float) -> None:
        self.entries.append(Entry(kind, block, name, tuple(tensor.shape), *rest))
        self.tensors.append(tensor)

    def _walk(self, block: int, name: str, module: Any) -> None:
        children = module._modules
        if "base_layer" in children:
            self._lora(block, name, module)
        elif "modules_to_save" in children:
            self._replacement(block, name, module)
        else:
            for child_name, child in children.items():
                if child is not None:
                    self._walk(block, f"{name}.{child_name}" if name else child_name, child)

    def _lora(self, block: int, name: str, layer: Any) -> None:
        if not is_linear(layer.base_layer) or type(layer).__name__ != "Linear" or getattr(layer, "lora_variant", None):
            raise BadCall(f"remote blocks take plain LoRA on linear layers, which {name} of block {block} is not")
        if layer._forward_pre_hooks:
            raise BadCall("adapter_names cannot be honoured: remote blocks apply one set of adapters to a whole batch")
        for adapter in () if layer.disable_adapters else layer.active_adapters:
            if adapter in layer.lora_A:
                dropout = layer.lora_dropout[adapter]
                rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
                self._add(LORA_A, block, name, layer.lora_A[adapter].weight, float(layer.scaling[adapter]), rate)
                self._add(LORA_B, block, name, layer.lora_B[adapter].weight)

    def _replacement(self, block: int, name: str, wrapper: Any) -> None:
        for adapter in () if wrapper.disable_adapters else wrapper.active_adapters[:1]:
            if adapter in wrapper.modules_to_save:
                for inner, parameter in wrapper.modules_to_save[adapter].named_parameters():
                    self._add(PARAMETER, block, f"{name}.{inner}", parameter)
