"""Tensor parallelism in training, with the activations between attention and MLP sharded along the sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from swarm.model.parallel.collectives import all_gather, all_reduce, reduce_scatter
from swarm.model.parallel.mesh import Axis
from swarm.model.parallel.plan import GATHERED_COLUMNS, ROWS, SPLIT_ROWS, Region

_SEQUENCE = -2


def drop_repeated_biases(model: nn.Module, region: Region, axis: Axis) -> None:
    """Leave the bias of a layer whose outputs are summed to the first rank. Call it before the layer is rerouted."""
    for name, style in region.styles.items():
        if style in (ROWS, SPLIT_ROWS) and axis.rank:
            model.get_submodule(name).bias = None  # type: ignore[assignment]


def parallelize_region(model: nn.Module, region: Region, axis: Axis) -> None:
    """Have a region gather its input along the sequence, and scatter the sum of its output."""

    def gather(hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled(hidden.device.type):  # Its linear layers would round it next.
            hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
        return all_gather(hidden, axis, _SEQUENCE)

    def enter(_module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if args:
            return (gather(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": gather(kwargs["hidden_states"])}

    def leave(_module: nn.Module, _args: tuple, output: Any) -> Any:
        if isinstance(output, Tensor):
            return reduce_scatter(output, axis, _SEQUENCE)
        return reduce_scatter(output[0], axis, _SEQUENCE), *output[1:]

    module = model.get_submodule(region.name)
    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(leave)
    for name, style in region.styles.items():
        layer = model.get_submodule(name)
        if style == GATHERED_COLUMNS:
            layer.register_forward_hook(lambda _layer, _args, output: all_gather(output, axis, -1))
        elif style == SPLIT_ROWS:
            layer.register_forward_pre_hook(lambda _layer, args: args[0].chunk(axis.size, -1)[axis.rank])


def parallelize_embedding(table: nn.Embedding, tokens: slice, axis: Axis) -> None:
    """Have a table that holds only some tokens' rows give the rows of all."""
    look_up = table.forward
    table.padding_idx = None  # It counts the whole vocabulary, and `skip_padding_on_device` has taken its place.

    def forward(ids: Tensor) -> Tensor:
        is_own = (ids >= tokens.start) & (ids < tokens.stop)
        rows = look_up((ids - tokens.start) * is_own)
        return all_reduce(rows * is_own[..., None], axis)

    table.forward = forward  # type: ignore[method-assign, assignment]
