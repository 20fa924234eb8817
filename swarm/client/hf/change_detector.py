"""A quick test of whether anything has been assigned in some modules, so that a slow check need not be repeated."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
MEMBER_TABLES = "_modules", "_parameters", "_buffers"
MODULE_INTERNALS = frozenset(vars(nn.Module()))


class ChangeDetector:
    """Keeps a shallow copy of every dict, list and set in the modules and in their configs.

    The comparison runs in C, and values that are still the same objects are not looked into.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._types = list(map(type, self._modules))
        self._filled: list[Any] = []
        self._empty: list[Any] = []
        self._seen: set[int] = set()
        for module in self._modules:
            attributes = vars(module)
            self._filled.append(attributes)
            for name, value in attributes.items():
                if name not in MODULE_INTERNALS or name in HOOK_TABLES or name in MEMBER_TABLES:
                    self._add(value)
        self._copies = list(map(copy.copy, self._filled))

    def _add(self, value: Any) -> None:
        if isinstance(value, PreTrainedConfig):
            value = vars(value)
        if not isinstance(value, dict | list | set) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if not value:
            self._empty.append(value)
            return
        self._filled.append(value)
        for item in value.values() if isinstance(value, dict) else value:
            self._add(item)

    def has_changed(self) -> bool:
        try:
            return any(self._empty) or self._filled != self._copies or list(map(type, self._modules)) != self._types
        except (RuntimeError, ValueError, TypeError):  # A tensor was replaced, and the two give no single answer.
            return True
