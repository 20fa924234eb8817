"""Refuses the edits that the workers cannot follow: those inside a block, and to what the decoder feeds its blocks."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from swarm.client.hf.change_detector import HOOK_TABLES, ChangeDetector
from swarm.client.hf.family_code import FamilyCode
from swarm.client.hf.module_records import ModuleRecord
from swarm.errors import BadCall
from swarm.model.side_inputs import has_side_inputs

_DROPOUT_ATTRIBUTES = "p", "dropout", "attention_dropout", "hidden_dropout"
_LORA_PARTS = nn.ModuleDict, nn.ParameterDict, nn.Linear, nn.Dropout, nn.Identity
# The decoder uses these before or after its blocks.
_LOCAL_ATTRIBUTES = {
    *("forward", "name_or_path", "vocab_size", "padding_idx", "embedding_multiplier", "embed_scale", "dropout"),
    "all_tied_weights_keys",
}
_REASON = "because the blocks run on other machines"


class MixedBatch(BadCall):
    """PEFT has put hooks on its layers, by which it passes `adapter_names`."""


def _hook_source(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def has_user_hooks(module: nn.Module) -> bool:
    """Return whether a module has hooks other than those by which `transformers` collects its outputs."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    hooks = module._forward_hooks
    return bool(hooks) and not all(_hook_source(hook).startswith("transformers.utils.") for hook in hooks.values())


def remove_peft_hooks(model: nn.Module) -> None:
    """PEFT would leave them in place after an error."""
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if _hook_source(hook).startswith("peft.")]:
            del hooks[key]


def refuse_global_hooks() -> None:
    if any(getattr(torch_module, f"_global{table}") for table in HOOK_TABLES):
        raise BadCall("a global module hook would never run inside the remote blocks; hook the blocks themselves")


def _is_peft_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _join(*names: str) -> str:
    return ".".join(filter(None, names))


class CheckedBlock:
    """A block that was found to be as the workers have it, but for PEFT's layers and for dropout that is off."""

    def __init__(self, block: nn.Module, index: int, record: ModuleRecord, code: FamilyCode, config: Any) -> None:
        """It raises BadCall for any other edit. `config` is the served one."""
        self.block = block
        self.index = index
        self.has_adapter = False
        self._code = code
        self._dropout_states: set[bool] = set()  # Whether dropout is on, for each place that has some.
        self._modules: list[nn.Module] = []
        # A block's number normally only says where its cache is, which here goes by the order of the calls.
        uses_number = has_side_inputs(config) or getattr(config, "scale_attn_by_inverse_layer_idx", False)
        self._free_attributes = set() if uses_number else {"layer_idx"}
        self._check_module("", block, record, has_own_weights=False)
        if len(self._dropout_states) > 1:
            raise BadCall(f"dropout is on in only a part of block {index}: a remote block has all of it or none")
        self.has_dropout = True in self._dropout_states
        self.detector = ChangeDetector(self._modules)

    def _refuse(self, name: str) -> BadCall:
        return BadCall(
            f"a change to {name} of block {self.index} cannot be honoured, {_REASON}: hook or wrap the whole block, "
            "or change its weights through PEFT"
        )

    def _check_hooks(self, name: str, module: nn.Module) -> None:
        if any(_hook_source(hook).startswith("peft.") for hook in module._forward_pre_hooks.values()):
            raise MixedBatch(
                "adapter_names cannot be honoured: remote blocks apply one set of adapters to a whole batch"
            )
        if name and has_user_hooks(module):
            raise BadCall(f"a hook on {name} of block {self.index} would never run; hook the block itself")
        if module._backward_hooks and not module._is_full_backward_hook:
            raise BadCall(f"register_backward_hook cannot be honoured, {_REASON}: use register_full_backward_hook")

    def _check_module(self, name: str, module: Any, record: ModuleRecord, has_own_weights: bool) -> None:
        """`name` is the module's name within the block, and empty for the block itself."""
        self._modules.append(module)
        self._check_hooks(name, module)
        if name and _is_peft_layer(module):
            self._check_peft_layer(name, module, record)
            return
        if type(module) is not record.type:
            raise self._refuse(name or "the class")
        ignored = self._free_attributes | self._check_dropout(name, module, record)
        if not name:
            ignored.add("forward")  # Whatever stands in its place runs on this machine.
        if has_own_weights:
            ignored |= record.weights.keys()
        for attribute in record.changes(module, self._code, ignored):
            raise self._refuse(_join(name, attribute))
        for child_name, child_record in record.children.items():
            self._check_module(_join(name, child_name), getattr(module, child_name), child_record, has_own_weights)

    def _check_dropout(self, name: str, module: nn.Module, record: ModuleRecord) -> set[str]:
        """Note whether the module's dropout is on, and return the attributes that have its rates."""
        attributes = set()
        for attribute in _DROPOUT_ATTRIBUTES:
            served_rate = record.attributes.get(attribute)
            if not isinstance(served_rate, int | float):
                continue
            attributes.add(attribute)
            rate = getattr(module, attribute, None) if module.training else 0
            if rate not in (0, served_rate):
                raise self._refuse(_join(name, attribute))
            if served_rate:
                self._dropout_states.add(bool(rate))
        return attributes

    def _check_peft_layer(self, name: str, layer: nn.Module, record: ModuleRecord) -> None:
        self.has_adapter = True
        if "forward" in vars(layer):
            raise self._refuse(f"{name}.forward")
        for child_name, child in layer.named_children():
            if child_name in ("base_layer", "original_module"):
                self._check_module(name, child, record, has_own_weights=False)
            elif child_name == "modules_to_save":
                self._modules.append(child)
                for trained_copy in child.children():
                    self._check_module(name, trained_copy, record, has_own_weights=True)
            elif child._modules:
                for part_name, part in child.named_modules(prefix=f"{name}.{child_name}"):
                    self._check_lora_part(part_name, part)

    def _check_lora_part(self, name: str, part: nn.Module) -> None:
        self._modules.append(part)
        self._check_hooks(name, part)
        if type(part) not in _LORA_PARTS or "forward" in vars(part) or part._parameters.get("bias") is not None:
            raise self._refuse(name)


class DecoderCheck:
    """Checks the decoder's own attributes, its config and its rotary embeddings, as each worker has its own."""

    def __init__(self, decoder: nn.Module, block_types: set[type]) -> None:
        self._record = ModuleRecord(decoder, with_members=False)
        self._rotary_records = {
            name: ModuleRecord(child) for name, child in decoder.named_children() if "rotary" in name or "rope" in name
        }
        self.code = FamilyCode(block_types.union([type(decoder)], *(r.types() for r in self._rotary_records.values())))
        self.per_block_settings = self._record.configs["config"].per_block
        self._detector: ChangeDetector | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts unchecked."""
        return vars(self) | {"_detector": None}

    def check(self, decoder: Any) -> None:
        """Raise BadCall for an edit."""
        self.code.check()
        rotary_modules: dict[str, Any] = {name: getattr(decoder, name, None) for name in self._rotary_records}
        if self._detector is None or self._detector.has_changed():
            self._check_attributes(decoder, rotary_modules)
            self._detector = ChangeDetector([decoder, *filter(None, rotary_modules.values())])
        for name, module in rotary_modules.items():
            for buffer in self._rotary_records[name].changed_buffers(module, _self_updated(module)):
                raise _refused(f"{name}.{buffer}")

    def _check_attributes(self, decoder: Any, rotary_modules: dict[str, Any]) -> None:
        private = [name for name in vars(decoder) if name.startswith("_") and not hasattr(type(decoder), name)]
        for attribute in self._record.changes(decoder, self.code, [*_LOCAL_ATTRIBUTES, *private]):
            raise _refused(attribute if attribute.startswith("config") else f"the decoder's {attribute}")
        for name, module in rotary_modules.items():
            if not isinstance(module, nn.Module):
                raise _refused(name)
            if has_user_hooks(module):
                raise BadCall(f"a hook on {name} cannot be honoured, {_REASON}")
            for attribute in self._rotary_records[name].changes(module, self.code, _self_updated(module)):
                raise _refused(f"{name}.{attribute}")


def _self_updated(rotary: Any) -> list[str]:
    """LongRoPE writes its frequencies at each call, from the original ones and the config."""
    if "longrope" not in str(vars(rotary).get("rope_type")):
        return []
    return [name for name in (*vars(rotary), *rotary._buffers) if name.endswith("inv_freq") and "original" not in name]


def _refused(name: str) -> BadCall:
    return BadCall(f"a change to {name} cannot be honoured, {_REASON}")
