"""Context parallelism as in DeepSpeed-Ulysses: a rank has some positions of every head, and attends with some heads.

Each rank's attention sees whole sequences, so masks, windows and packing need no change, and the ranks have equal work.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from swarm.errors import InputError
from swarm.model.parallel.collectives import all_to_all
from swarm.model.parallel.mesh import Axis, even_bounds, lengths_of

_AXIS = "swarm_context_axis"


def parallelize_context(model: Any, blocks: list[nn.Module], axis: Axis) -> None:
    """Call it once the model has its attention function."""
    inner = model.config._attn_implementation
    if inner not in AttentionInterface():
        raise InputError("it has an attention of its own, which only packing replaces")
    name = f"{inner}_context"
    AttentionInterface.register(name, functools.partial(_attend, AttentionInterface()[inner]))
    if inner in AttentionMaskInterface():
        AttentionMaskInterface.register(name, AttentionMaskInterface()[inner])
    model.config._attn_implementation = name
    for block in blocks:
        block.register_forward_pre_hook(functools.partial(_own_positions, axis), with_kwargs=True)
        for module in block.modules():
            setattr(module, _AXIS, axis)


def _own_positions(axis: Axis, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The family has made positions for the whole sequence."""

    def own(whole: Any) -> Any:
        if isinstance(whole, tuple):
            return tuple(map(own, whole))
        return whole.chunk(axis.size, 1)[axis.rank] if isinstance(whole, Tensor) else whole

    return args, kwargs | {key: own(kwargs[key]) for key in ("position_embeddings", "position_ids") if key in kwargs}


def _repeats_for(query_heads: int, key_heads: int, ranks: int) -> int:
    """Return how often to repeat each key-value head, so that they divide among the ranks as evenly as they can."""
    if query_heads < ranks:
        raise InputError(f"a rank has {query_heads} attention heads, which is too few for context={ranks}")
    queries_per_key = query_heads // key_heads
    choices = [count for count in range(1, queries_per_key + 1) if queries_per_key % count == 0]
    return next((count for count in choices if count * key_heads % ranks == 0), queries_per_key)


def _to_own_heads(heads: Tensor, counts: list[int], axis: Axis) -> Tensor:
    """Turn [rows, all heads, own positions, width] into [rows, own heads, all positions, width]."""
    received = all_to_all(heads.transpose(0, 1), axis, counts, [counts[axis.rank]] * axis.size)
    return received.unflatten(0, (axis.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)


def _to_own_positions(output: Tensor, counts: list[int], axis: Axis) -> Tensor:
    """Turn [rows, all positions, own heads, width] into [rows, own positions, all heads, width]."""
    by_rank = output.unflatten(1, (axis.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return all_to_all(by_rank, axis, [counts[axis.rank]] * axis.size, counts).permute(1, 2, 0, 3).contiguous()


class _Regrouped:
    """An attention module, with another number of queries for each key."""

    def __init__(self, module: nn.Module, queries_per_key: int) -> None:
        self._module = module
        self.num_key_value_groups = queries_per_key

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _attend(inner: Callable, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    axis: Axis = getattr(module, _AXIS)
    if torch.is_autocast_enabled(query.device.type):  # The attention would round them next.
        query, key, value = (each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value))
    repeats = _repeats_for(query.shape[1], key.shape[1], axis.size)
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    queries_per_key = query.shape[1] // key.shape[1]
    key_counts = lengths_of(even_bounds(key.shape[1], axis.size))
    query_counts = [count * queries_per_key for count in key_counts]
    exchanged = itertools.starmap(
        functools.partial(_to_own_heads, axis=axis), [(query, query_counts), (key, key_counts), (value, key_counts)]
    )
    output, _ = inner(_Regrouped(module, queries_per_key), *exchanged, *args, **options)
    return _to_own_positions(output, query_counts, axis), None
