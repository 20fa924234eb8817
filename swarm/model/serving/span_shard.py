"""Makes a family's own blocks compute with one rank's slices. Every rank has every token's whole hidden state."""

from typing import Any

import torch
from torch import Tensor, nn

from swarm.model.meta_model import MetaModel
from swarm.model.parallel.collectives import all_gather, all_reduce
from swarm.model.parallel.mesh import Axis
from swarm.model.parallel.plan import GATHERED_COLUMNS, SPLIT_ROWS, Region
from swarm.model.serving.grouped_experts import GROUPED
from swarm.model.serving.span_axes import SpanAxes
from swarm.model.serving.span_plan import SpanPlan


class SpanShard:
    """One rank's part in a span. Building it reroutes the model's modules."""

    def __init__(self, meta_model: MetaModel, quantize: str | None, axes: SpanAxes) -> None:
        self.plan = SpanPlan(meta_model, axes.parallel, quantize)
        self.axes = axes
        self._rank = axes.world.rank
        for region in self.plan.regions:
            _sum_region(meta_model.model, region, axes.tensor)
        for name, split in self.plan.experts.items():
            _sum_experts(meta_model.model.get_submodule(name), split.range(self._rank), axes.world)

    def own_heads(self, heads: int) -> range:
        return self.plan.own_heads(heads, self._rank)

    def columns_to_keep(self, name: str) -> slice | None:
        return self.plan.columns_to_keep(name, self._rank)


def _summed(term: Tensor, axis: Axis) -> Tensor:
    return all_reduce(term, axis) if term.requires_grad else axis.sum(term.contiguous())


def _sum_region(model: nn.Module, region: Region, axis: Axis) -> None:
    def leave(_module: nn.Module, _args: tuple, output: Any) -> Any:
        if isinstance(output, Tensor):
            return _summed(output, axis)
        return _summed(output[0], axis), *output[1:]

    model.get_submodule(region.name).register_forward_hook(leave)
    for name, style in region.styles.items():
        layer = model.get_submodule(name)
        if style == GATHERED_COLUMNS:
            layer.register_forward_hook(lambda _layer, _args, output: all_gather(output, axis, -1))
        elif style == SPLIT_ROWS:
            layer.register_forward_pre_hook(lambda _layer, args: args[0].chunk(axis.size, -1)[axis.rank])


def _sum_experts(experts: Any, own: slice, axis: Axis) -> None:
    """Have a module that holds only some experts compute for the tokens that chose those, and sum over the ranks."""
    count = own.stop - own.start
    experts.num_experts = count
    experts.is_split = True
    compute = experts.forward

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        indexes = top_k_index - own.start
        is_own = (indexes >= 0) & (indexes < count)
        if experts.config._experts_implementation == GROUPED:  # The host then never waits to learn the choices.
            return _summed(compute(hidden_states, torch.where(is_own, indexes, count), top_k_weights), axis)
        tokens, choices = is_own.nonzero(as_tuple=True)
        term = hidden_states * 0  # It keeps a rank that nobody chose in the graph, as the others wait for its backward.
        if len(tokens):
            outputs = compute(
                hidden_states[tokens], indexes[tokens, choices, None], top_k_weights[tokens, choices, None]
            )
            term.index_add_(0, tokens, outputs.to(term.dtype))
        return _summed(term, axis)

    experts.forward = forward
