"""Runs a family's stacked experts by the grouped GPU kernel, through the experts interface of `transformers`."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from swarm.model.layers.frozen_linear import QuantizedExperts
from swarm.model.ops import gpu_kernels, linear
from swarm.model.ops.experts import ExpertMatrices, route
from swarm.model.ops.gpu_kernels import random_values, relative_error
from swarm.model.ops.matrix_form import dense_matrix

if TYPE_CHECKING:
    from swarm.model.serving.span import SpanModel

GROUPED = "swarm_grouped"
_prepared: WeakKeyDictionary[nn.Module, tuple[ExpertMatrices, ExpertMatrices]] = WeakKeyDictionary()


def _up_name(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """In a module that `is_split`, the index after its last expert stands for another rank's, which adds nothing."""
    up, down = _prepared[module]
    up_name = _up_name(module)
    routing = route(top_k_index, up.experts)
    is_crowded = len(routing.order) > linear.SHORT_TILE * up.experts
    tile_rows = linear.tile_heights(hidden_states)[-1 if is_crowded else 0]
    y = up.multiply(hidden_states, routing, getattr(module, f"{up_name}_bias", None), tile_rows)
    y = module.act_fn(y) if up_name == "up_proj" else module._apply_gate(y)
    y = down.multiply(y, routing, getattr(module, "down_proj_bias", None), tile_rows)
    if getattr(module, "is_split", False):
        y = y.masked_fill(top_k_index.reshape(-1, 1) == up.experts, 0)  # The kernel has not written these rows.
        top_k_index = top_k_index.clamp(max=up.experts - 1)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, top_k_index.flatten())
    return (y.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(GROUPED, _forward)


def _matrices(module: Any, name: str) -> ExpertMatrices | None:
    stack = getattr(module, name, None)
    if isinstance(stack, Tensor):
        return ExpertMatrices.of([[dense_matrix(each.T if module.is_transposed else each)] for each in stack])
    if isinstance(stack, QuantizedExperts) and stack.is_transposed == module.is_transposed:
        return ExpertMatrices.of([[piece.for_kernel for piece in each.gpu_pieces] for each in stack.matrices])
    return None


def _error(module: Any, top_k: int, like: Tensor) -> float:
    """Compare with the family's own forward pass, for a few tokens and for enough of them to get tall tiles."""
    up, _ = _prepared[module]
    errors = []
    for tokens in (3, linear.SHORT_TILE * up.experts // top_k + 1):
        x = random_values((tokens, up.inputs), like)
        weights, ids = random_values((tokens, up.experts), like).float().softmax(1).topk(top_k)
        arguments = (module, x, ids, weights.to(x.dtype))
        # The module's own `forward` may be one that waits for other ranks.
        errors.append(relative_error(_forward(*arguments), type(module).forward(*arguments)))
    return max(errors)


class GroupedExperts:
    """Knows for which ranges of a span's blocks the kernel may take every stack of experts."""

    def __init__(self, span: "SpanModel") -> None:
        self._span = span
        self._ranges: dict[range, bool] = {}
        self._blocks: dict[int, bool] = {}

    def serves(self, blocks: range) -> bool:
        """The first call for a block prepares and checks its experts."""
        span = self._span
        if blocks not in self._ranges:
            has_stacks = span.meta_model.has_experts and not span.is_offloaded
            may_run = has_stacks and not gpu_kernels.obstacle(span.device, span.dtype)
            self._ranges[blocks] = may_run and all(self._serves_block(index) for index in blocks)
        return self._ranges[blocks]

    def forget(self) -> None:
        """Let go of all weights."""
        for index in self._blocks:
            for module in self._modules(index):
                _prepared.pop(module, None)
        self._ranges.clear()
        self._blocks.clear()

    def _modules(self, index: int) -> list[nn.Module]:
        """Return the block's modules that take the experts interface, which gives them this method."""
        return [module for module in self._span.meta_model.blocks[index].modules() if hasattr(module, "_apply_gate")]

    def _serves_block(self, index: int) -> bool:
        if index not in self._blocks:
            self._blocks[index] = all(self._prepare(module) for module in self._modules(index))
        return self._blocks[index]

    def _prepare(self, module: Any) -> bool:
        span = self._span
        if not hasattr(module, "is_transposed"):
            return False
        up = _matrices(module, _up_name(module))
        down = _matrices(module, "down_proj")
        if up is None or down is None:
            return False
        _prepared[module] = (up, down)
        top_k = min(getattr(module.config, "num_experts_per_tok", None) or 2, up.experts)
        like = torch.empty(0, device=span.device, dtype=span.dtype)
        variant = (type(module).__name__, up.variant, down.variant, top_k)
        return gpu_kernels.passes("experts", span.device, span.dtype, variant, lambda: _error(module, top_k, like))
