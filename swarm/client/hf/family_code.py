"""The code that the workers run for a model. A client that has patched its own copy of it is refused."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from swarm.errors import BadCall

# `transformers` takes its kernels from these where they are installed.
_KERNEL_PACKAGES = {"kernels", "fla", "mamba_ssm", "causal_conv1d", "flash_attn", "einops", "triton"}
_PATCHING_PACKAGES = {"swarm", *_KERNEL_PACKAGES}  # Their functions may also come after a model was loaded.
_UNPATCHED_PACKAGES = {"torch", "transformers", *_PATCHING_PACKAGES, *sys.stdlib_module_names}
# The attention, mask and cache functions that all families share look for these on modules and configs.
_SHARED_NAMES = {"is_causal", "num_key_value_groups", "sliding_window", "attention_chunk_size", "layer_types"}


def _names_in(code: CodeType) -> set[str]:
    """Return the attributes and globals that some code names, and its strings, which it may pass to `getattr`."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _layers_of(function: Any) -> Iterator[Any]:
    """Yield a callable, and then each one that it wraps."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        else:
            yield getattr(function, "__func__", function)
            function = getattr(function, "__wrapped__", None)


def _package_of(function: Any) -> str:
    """A function's `__module__` would not do, as `functools.wraps` copies it."""
    module = (
        function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__
    )
    return module.partition(".")[0]


class FamilyCode:
    """The `forward` methods of some classes, with the methods and module-level functions that those call."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = set(classes)
        self._names: dict[type, set[str]] = {}
        self._functions: dict[tuple[Any, str], Any] = {}  # By their class or module, and their name in it.
        self._originals: dict[tuple[Any, str], Any] = {}  # The first in each place that was no patch.
        self._patched = ""
        self._read()

    def __deepcopy__(self, _memo: Any) -> "FamilyCode":
        return self

    def reads(self, name: str, module_type: type | None = None) -> bool:
        """Return whether the code of a class, or of any of them, may read an attribute of this name."""
        classes = self._classes if module_type is None else [module_type]
        return name in _SHARED_NAMES or any(name in self._names[each] for each in classes)

    def check(self) -> None:
        """Raise BadCall if any of the functions has been replaced by one from elsewhere."""
        if any(getattr(owner, name, None) != function for (owner, name), function in self._functions.items()):
            self._read()
        if self._patched:
            raise BadCall(f"{self._patched} is patched in this process, but the workers run the original")

    def _read(self) -> None:
        functions: dict[tuple[Any, str], Any] = {}
        self._names = {module_type: _follow_calls(module_type, functions) for module_type in self._classes}
        patched = [place for place, function in functions.items() if self._is_patch(place, function)]
        self._patched = min((f"{owner.__name__}.{name}" for owner, name in patched), default="")
        self._functions = functions

    def _is_patch(self, place: tuple[Any, str], function: Any) -> bool:
        """A library's own function is a patch too where it replaces another, as `nn.Identity.forward` may."""
        packages = set(map(_package_of, _layers_of(function)))
        if packages - _UNPATCHED_PACKAGES:
            return True
        return not packages & _PATCHING_PACKAGES and self._originals.setdefault(place, function) != function


def _follow_calls(module_type: type, functions: dict[tuple[Any, str], Any]) -> set[str]:
    """Add what a class's `forward` calls to `functions`, and return all the names that this code uses."""
    names: set[str] = set()
    own_modules = {base.__module__ for base in module_type.__mro__}
    # A class that swarm has derived from the family's calls the family's `forward`.
    pending: list[tuple[Any, str]] = [(base, "forward") for base in module_type.__mro__ if "forward" in vars(base)]
    pending.append((module_type, "forward"))
    visited = set()
    while pending:
        place = pending.pop()
        if place in visited:
            continue
        visited.add(place)
        functions[place] = getattr(*place)
        for layer in _layers_of(functions[place]):
            home = layer.__globals__.get("__name__") if isinstance(layer, FunctionType) else None
            if home not in own_modules or home not in sys.modules:
                continue
            used = _names_in(layer.__code__)
            names |= used
            methods = [(module_type, name) for name in used if not hasattr(nn.Module, name)]
            callees = methods + [(sys.modules[home], name) for name in used]
            pending += [(owner, name) for owner, name in callees if _has_function(owner, name)]
    return names


def _has_function(owner: Any, name: str) -> bool:
    value = inspect.getattr_static(owner, name, None)
    return isinstance(value, classmethod) or (callable(value) and not isinstance(value, type))
