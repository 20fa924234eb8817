"""Makes sure that a hook or a wrapper changes nothing but a block's hidden states.

A worker builds a block's other arguments itself, from the call's positions and mask.
"""

import functools
import inspect
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from swarm.errors import BadCall

_CACHE_NAMES = "cache", "past_key_values", "layer_past"


class RemoteArgument:
    """Stands in for a block's attention mask or cache. It can be passed on, but any use of it is an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<the {self._name} on the workers>"

    def _refuse(self, *_args: Any) -> NoReturn:
        raise BadCall(f"a block's {self._name} exists only on the workers: a local module can pass it on, not use it")

    def to(self, device: Any = None, *args: Any, non_blocking: bool = False, **kwargs: Any) -> Self:
        """Accelerate's hooks move every argument to a device, which changes nothing. A cast could."""
        if args or kwargs or not isinstance(device, torch.device | str | int):
            self._refuse()
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, cls)]
        (found[0] if found else cls("attention_mask"))._refuse()

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse


@functools.cache
def _positional_names(block_type: Any) -> list[str]:
    parameters = list(inspect.signature(block_type.forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return tuple(map(_copied, value)) if isinstance(value, tuple | list) else value


def _is_same(value: Any, expected: Any) -> bool:
    if isinstance(expected, Tensor):
        return isinstance(value, Tensor) and not value.requires_grad and torch.equal(value.to(expected), expected)
    if isinstance(expected, tuple):
        return isinstance(value, tuple | list) and len(value) == len(expected) and all(map(_is_same, value, expected))
    return value is expected or (not isinstance(value, Tensor) and value == expected)


class BlockArguments:
    """The arguments that the family's loop gives to one member of its list of blocks."""

    def __init__(self, block_type: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._names = _positional_names(block_type)
        self.args = tuple(map(_hide, self._names, args)) + args[len(self._names) :]
        self.kwargs = {name: _hide(name, value) for name, value in kwargs.items()}
        self._expected = {name: _copied(value) for name, value in self._by_name(self.args, self.kwargs).items()}

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that are set, without the hidden states."""
        given = dict(zip(self._names, args, strict=False)) | kwargs
        given.pop(self._names[0], None)
        given.pop("use_cache", None)  # The cache itself decides.
        named = {name: value for name, value in given.items() if value is not None and value is not False}
        return {"cache" if name in _CACHE_NAMES else name: value for name, value in named.items()}

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any], place: str) -> None:
        """Raise BadCall unless these are still the family's arguments. Only flags and numbers may be left out."""
        given = self._by_name(args, kwargs)
        for name in sorted(given.keys() | self._expected.keys()):
            expected = self._expected.get(name)
            if name not in given and not isinstance(expected, Tensor | tuple | RemoteArgument):
                continue
            if not _is_same(given.get(name), expected):
                raise BadCall(
                    f"a hook or a wrapper changes or drops the argument {name} of {place}, which cannot be honoured, "
                    "because the blocks run on other machines: pass on all but the hidden states as they are"
                )


def _hide(name: str, value: Any) -> Any:
    """The client builds no masks and holds no keys, so what the family passes for those would mislead."""
    if name == "attention_mask":
        return RemoteArgument(name)
    if name in _CACHE_NAMES and value is not None:
        return RemoteArgument("cache")
    return value
