"""A family's own model, with weights only outside the blocks.

The blocks keep their modules, so that PEFT finds its targets under the usual names, but have no parameters.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from swarm.errors import BadCall
from swarm.model.meta_model import EMBEDDING, HEAD, MetaModel
from swarm.model.weights import Pretrained, rebuild_buffers, set_tensor
from swarm.storage.model_files import ModelFiles

_METADATA_FUNCTIONS = {"size", "dim", "numel", "is_floating_point", "element_size", "__repr__", "__len__", "__hash__"}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "_base"}
# Stubbed modules, and those above them, get their own of these.
STUB_METHODS = "__deepcopy__", "named_modules", "named_parameters", "requires_grad_"
FROZEN_BLOCKS = (
    "the blocks' weights are on the workers and stay frozen: train an adapter, with PEFT's modules_to_save for whole "
    "modules, or use `swarm train`"
)
_NO_VALUES = (
    "the blocks' weights are on the workers, so they cannot be read or changed here: a block's parts cannot run "
    "locally, adapters cannot be merged into them, and DoRA, PiSSA, OLoRA, LoftQ and the like cannot be used"
)


class RemoteWeight(Tensor):
    """Stands in for a weight on the workers. It has a shape, a type and a device, but using its values is an error."""

    @classmethod
    def like(cls, meta_tensor: Tensor, dtype: torch.dtype, device: torch.device) -> "RemoteWeight":
        return torch.zeros((), dtype=dtype, device=device).expand(meta_tensor.shape).as_subclass(cls)

    def __deepcopy__(self, _memo: Any) -> "RemoteWeight":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        is_property = name in ("__get__", "__set__")
        if name == "requires_grad_" or (name == "__set__" and function.__self__.__name__ == "requires_grad"):
            if (*args[1:], *(kwargs or {}).values(), True)[0]:
                raise BadCall(FROZEN_BLOCKS)
            return args[0]
        uses_values = (
            function.__self__.__name__ in _VALUE_PROPERTIES if is_property else name not in _METADATA_FUNCTIONS
        )
        if uses_values:
            raise BadCall(_NO_VALUES)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def load_client_model(
    target: MetaModel, served: MetaModel, files: ModelFiles, dtype: torch.dtype, device: torch.device
) -> None:
    """Read the tensors outside the blocks into `target`, and stub its blocks. What `served` lacks is a new head."""
    model = target.model
    weights = Pretrained(served, files)
    rebuild_buffers(model, device)
    local_names = [name for name in model.state_dict() if target.place_of(name) in (EMBEDDING, HEAD)]
    served_names = served.model.state_dict().keys()
    sources = {name: served.aliases.get(name, name) for name in local_names if name in served_names}
    loaded: dict[str, Tensor] = {}
    for source, tensor in weights.read(dict.fromkeys(sources.values())):
        if source in served.aliases:
            loaded[source] = nn.Parameter(tensor.to(device, dtype), requires_grad=False)
        else:
            loaded[source] = tensor.to(device)
    for name in local_names:
        if name not in sources:
            _init_new_head(model, name, files, dtype, device)
        elif sources[name] in loaded:
            set_tensor(model, name, loaded[sources[name]])
    stub_blocks(target, weights, dtype, device)
    target.blocks.__class__ = _BlockList
    for name, module in model.named_modules():
        if not name or target.blocks_name.startswith(f"{name}."):
            vars(module)["requires_grad_"] = functools.partial(_only_freeze, module)
    decoder = target.decoder
    vars(decoder)["named_modules"] = functools.partial(_refuse_unfreezing_loop, decoder, list(decoder.parameters()))


def stub_blocks(target: MetaModel, weights: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
    """Replace the parameters of the blocks with `RemoteWeight`s."""
    fetch = functools.partial(_fetch, weights, dtype, device)
    block_depth = target.blocks_name.count(".") + 1
    for name, module in target.blocks.named_modules(prefix=target.blocks_name):
        parameter_names = [f"{name}.{inner}" for inner, _ in module.named_parameters()]
        is_inside_block = name.count(".") > block_depth
        if parameter_names and is_inside_block:
            module.__deepcopy__ = _FetchingCopier(module, name, parameter_names, fetch)
    with_weights = [module for block in target.blocks for module in block.modules() if list(module.parameters())]
    for module in target.blocks.modules():
        module._buffers.clear()
    for module in with_weights:
        own = list(module.named_parameters(recurse=False))
        for name, meta_tensor in own:
            del module._parameters[name]
            setattr(module, name, RemoteWeight.like(meta_tensor, dtype, device))
        if own:
            module.register_load_state_dict_pre_hook(_refuse_loaded_weights)
        vars(module)["named_parameters"] = functools.partial(_with_remote_weights, module)


def _with_remote_weights(
    module: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, Any]]:
    """Stand in for `named_parameters`, so that PEFT finds stacked experts, and unfreezing a block is refused."""
    for owner_name, owner in module.named_modules(prefix=prefix) if recurse else [(prefix, module)]:
        for name, value in list(vars(owner).items()):
            if isinstance(value, RemoteWeight):
                yield f"{owner_name}.{name}".removeprefix("."), value
    yield from nn.Module.named_parameters(module, prefix, recurse, remove_duplicate)


class _BlockList(nn.ModuleList):
    """The list of blocks. Its slices have this class too."""

    named_parameters = _with_remote_weights


def _only_freeze(module: nn.Module, requires_grad: bool = True) -> nn.Module:
    """Stand in for `requires_grad_` of a module that has the blocks below it."""
    if requires_grad:
        raise BadCall(FROZEN_BLOCKS)
    return nn.Module.requires_grad_(module, False)


def _refuse_unfreezing_loop(
    decoder: nn.Module, served: list[nn.Parameter], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, nn.Module]]:
    """Stand in for the decoder's `named_modules`, through which every loop over a model's parameters goes.

    Such a loop meets only the `served` ones, outside the blocks. If it unfreezes them all, it meant the blocks' too.
    """
    frozen = [parameter for parameter in served if not parameter.requires_grad]
    yield from nn.Module.named_modules(decoder, *args, **kwargs)
    if frozen and len(served) > 1 and all(parameter.requires_grad for parameter in served):
        for parameter in frozen:
            parameter.requires_grad_(False)
        raise BadCall(
            f"this loop unfreezes the whole decoder, but {FROZEN_BLOCKS}. To train only the embeddings and the final "
            "norm, call requires_grad_() on those modules"
        )


def _refuse_loaded_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """With `strict=False`, `load_state_dict` would skip a block's weights without a word."""
    for name, value in vars(module).items():
        if isinstance(value, RemoteWeight) and prefix + name in state:
            raise BadCall(f"{prefix}{name} cannot be loaded, because the blocks' weights are on the workers")


def _init_new_head(model: Any, name: str, files: ModelFiles, dtype: torch.dtype, device: torch.device) -> None:
    """Make a trainable parameter, with the stored values if the files have some of its shape."""
    shape = model.get_parameter(name).shape
    set_tensor(model, name, nn.Parameter(torch.empty(shape, dtype=dtype, device=device)))
    stored = files.read(name) if name in files.names() else None
    if stored is not None and stored.shape == shape:
        model.get_parameter(name).data.copy_(stored)
    else:
        model._init_weights(model.get_submodule(name.rpartition(".")[0]))


def _fetch(weights: Pretrained, dtype: torch.dtype, device: torch.device, names: list[str]) -> dict[str, Tensor]:
    return {name: tensor.to(device, dtype) for name, tensor in weights.read(names)}


class _FetchingCopier:
    """A stub module's `__deepcopy__`.

    PEFT trains a copy of each of its `modules_to_save`, so a module that is copied by itself gets its real weights.
    """

    def __init__(
        self, module: nn.Module, name: str, parameter_names: list[str], fetch: Callable[[list[str]], Any]
    ) -> None:
        self._module = module
        self._name = name
        self._parameter_names = parameter_names
        self._fetch = fetch

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        is_copied_alone = not memo
        module_type = type(self._module)
        duplicate = module_type.__new__(module_type)
        memo[id(self._module)] = duplicate
        state = {key: value for key, value in vars(self._module).items() if value is not self}
        vars(duplicate).update(copy.deepcopy(state, memo))
        if not is_copied_alone:
            vars(duplicate)["__deepcopy__"] = _FetchingCopier(duplicate, self._name, self._parameter_names, self._fetch)
            return duplicate
        for name, tensor in self._fetch(self._parameter_names).items():
            set_tensor(duplicate, name.removeprefix(self._name + "."), nn.Parameter(tensor, requires_grad=False))
        for module in duplicate.modules():
            vars(module).pop("__deepcopy__", None)
            vars(module).pop("named_parameters", None)
        return duplicate
