"""Records of modules and configs as the workers have them, against which a client's edits are found."""

import functools
from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from swarm.client.hf.change_detector import MODULE_INTERNALS
from swarm.client.hf.family_code import FamilyCode
from swarm.client.hf.stub_blocks import STUB_METHODS, RemoteWeight

# These settings of the config concern only the modules on this machine.
LOCAL_SETTINGS = (
    *("num_labels", "id2label", "label2id", "problem_type"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "use_cache", "output_hidden_states"),
)
_IGNORED_SETTINGS = {
    *LOCAL_SETTINGS,
    *("vocab_size", "tie_word_embeddings", "final_logit_softcapping", "logits_scaling", "logit_scale"),
    *("dtype", "architectures", "transformers_version", "return_dict", "task_specific_params", "initializer_range"),
    "num_hidden_layers",  # It only says how far the family's loop goes.
}
# These have no effect, or are checked at each call.
_IGNORED_ATTRIBUTES = {*MODULE_INTERNALS, *STUB_METHODS, "gradient_checkpointing", "_gradient_checkpointing_func"}
_MISSING = object()


def _comparable(value: Any) -> Any:
    """Return a value in a form that does not change with it, and that equals the form of a deep copy."""
    if isinstance(value, RemoteWeight):
        return RemoteWeight, id(value)
    if isinstance(value, Tensor):
        return Tensor, value.shape, None if value.is_meta else value.tolist()
    if isinstance(value, nn.Module | PreTrainedConfig):
        return type(value)
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, functools.partial):
        return _comparable([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, set):
        return frozenset(value)
    if type(value).__eq__ is object.__eq__ and not callable(value):
        return type(value)
    return value


class ConfigRecord:
    """The settings of a config that the blocks depend on."""

    def __init__(self, config: Any) -> None:
        self._settings = {name: _comparable(value) for name, value in vars(config).items()}
        self._ignored = {config.attribute_map.get(name, name) for name in _IGNORED_SETTINGS} | _IGNORED_SETTINGS
        count = getattr(config, "num_hidden_layers", None)
        # These lists have an entry for each block, which the family looks up by the block's place in its loop.
        self.per_block = {
            name: value
            for name, value in self._settings.items()
            if isinstance(value, list) and len(value) == count and name not in self._ignored
        }

    def changes(self, config: Any, code: FamilyCode) -> Iterator[str]:
        """Yield the names of the settings that differ. A new one counts only if the family may read it."""
        current = vars(config)
        for name in sorted(current.keys() | self._settings.keys()):
            if name.startswith("_") or name in self._ignored or name in self.per_block:
                continue
            value = current.get(name)
            if name in self._settings:
                if _comparable(value) != self._settings[name]:
                    yield name
            elif value is not None and code.reads(name) and (name, value) != ("is_causal", True):
                yield name
        if config._attn_implementation not in ("remote", "eager", "sdpa", None):
            yield "_attn_implementation"


class ModuleRecord:
    """One module's class and attributes, with records of its children."""

    def __init__(self, module: nn.Module, with_members: bool = True) -> None:
        """Members are children, parameters and buffers."""
        self.type = type(module)
        own = {name: value for name, value in vars(module).items() if name not in _IGNORED_ATTRIBUTES}
        self.weights = {name: value for name, value in own.items() if isinstance(value, RemoteWeight)}
        self.attributes = {name: _comparable(value) for name, value in own.items()}
        self.configs = {name: ConfigRecord(value) for name, value in own.items() if isinstance(value, PreTrainedConfig)}
        self._buffers: dict[str, Tensor] = {}
        self.children: dict[str, ModuleRecord] = {}
        if with_members:
            self._buffers = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
            self.children = {name: ModuleRecord(child) for name, child in module._modules.items() if child is not None}
        self._has_members = with_members

    def __deepcopy__(self, _memo: Any) -> "ModuleRecord":
        return self

    def types(self) -> set[type]:
        return {self.type}.union(*(child.types() for child in self.children.values()))

    def changes(self, module: nn.Module, code: FamilyCode, ignored: Collection[str] = ()) -> Iterator[str]:
        """Yield the names of the attributes that differ. Neither children nor buffers are looked into."""
        if type(module) is not self.type:
            yield "__class__"
            return
        current = {name: value for name, value in vars(module).items() if name not in _IGNORED_ATTRIBUTES}
        if self._has_members:
            current |= module._parameters | module._buffers | module._modules
        known = self.attributes.keys() | self._buffers.keys() | self.children.keys()
        for name in sorted((current.keys() | known).difference(ignored)):
            value = current.get(name, _MISSING)
            if name in self.attributes:
                is_changed = _comparable(value) != self.attributes[name]
            elif name in known:
                is_changed = value is _MISSING or value is None
            else:
                is_changed = value is not None and self._may_use(name, code)
            if is_changed:
                yield name
            elif name in self.configs:
                yield from (f"{name}.{setting}" for setting in self.configs[name].changes(value, code))

    def _may_use(self, name: str, code: FamilyCode) -> bool:
        """Return whether a new attribute could take part in the module's work. Other ones are the user's own."""
        is_container = issubclass(self.type, nn.Sequential | nn.ModuleList | nn.ModuleDict) and name.isdigit()
        return is_container or hasattr(self.type, name) or code.reads(name, self.type)

    def changed_buffers(self, module: nn.Module, ignored: Collection[str] = ()) -> Iterator[str]:
        """Yield the names of the buffers whose values differ by more than a cast of the model explains."""
        for name, served in self._buffers.items():
            if name not in ignored and not _is_cast_of(getattr(module, name), served):
                yield name


def _is_cast_of(buffer: Tensor, served: Tensor) -> bool:
    if buffer.requires_grad:
        return False
    casts = (served.to(dtype).to(buffer) for dtype in (served.dtype, torch.bfloat16, torch.float16))
    return any(torch.equal(buffer, cast) for cast in casts)
