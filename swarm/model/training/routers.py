"""The routers of a mixture of experts in training: each expert's load, and the balance loss.

For one block and one sequence, the loss is `experts * sum(f * p)`. There `f` is the share of the sequence's tokens that
chose an expert, and `p` is the mean of that expert's softmax probability over them. It needs nothing of other
sequences or blocks, so it is the same for any microbatches, stages and ranks.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swarm.errors import InputError
from swarm.model.labels import IGNORED
from swarm.model.losses.base import Scalar
from swarm.model.meta_model import MetaModel, experts_per_token
from swarm.model.scalar_names import BALANCE_LOSS, EXPERT_LOAD
from swarm.model.training.loss_call import add_scalar


def find_routers(meta_model: MetaModel) -> dict[int, tuple[nn.Module, int]]:
    """Return each block's router, and which of its outputs has the logits, as the family records them."""
    recorder = (getattr(meta_model.decoder, "_can_record_outputs", None) or {}).get("router_logits")
    kind = getattr(recorder, "target_class", recorder)
    if not isinstance(kind, type):
        return {}
    layer_name = getattr(recorder, "layer_name", None) or ""
    routers: dict[int, tuple[nn.Module, int]] = {}
    for index, block in enumerate(meta_model.blocks):
        for name, module in block.named_modules():
            if issubclass(type(module), kind) and layer_name.strip(".") in name:
                routers[index] = module, getattr(recorder, "index", 1)
    return routers


def balance_coefficient(meta_model: MetaModel) -> float | None:
    """Return the weight of the balance loss, or None if the config does not ask for that loss."""
    config = meta_model.config
    if not getattr(config, "output_router_logits", False):
        return None
    coefficient = getattr(config, "router_aux_loss_coef", None)
    if coefficient is None or not find_routers(meta_model):
        raise InputError(
            f"output_router_logits asks for a balance loss, and model family {config.model_type} has none: "
            f"set config.output_router_logits to false"
        )
    return float(coefficient)


def router_tensors(labels: Tensor, lengths: Sequence[int], is_packed: bool, by_targets: bool) -> dict[str, Tensor]:
    """Return the host tensors that `Routers.begin` needs on the device. Padding is one more sequence, of no weight."""
    counts = torch.tensor(list(lengths) or [labels.shape[1]] * len(labels))
    numbers = torch.arange(len(counts))
    if is_packed:
        sequence = numbers.repeat_interleave(counts)[None]
    else:
        sequence = torch.where(torch.arange(labels.shape[1]) < counts[:, None], numbers[:, None], len(counts))
    weights = torch.ones(len(counts))
    if by_targets:
        weights = torch.bincount(sequence[:, 1:][labels[:, 1:] != IGNORED], minlength=len(counts))[
            : len(counts)
        ].float()
    factors = torch.cat([weights / counts.square(), torch.zeros(1)])
    return {"router_sequence": sequence, "router_factors": factors, "router_weight": weights.sum()}


class _WithLoss(torch.autograd.Function):
    """Passes hidden states on, and starts a loss's backward pass when theirs comes by."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_full((), ctx.weight, dtype=torch.float32), None


class Routers:
    """Watches the routers of a stage's blocks during the forward passes between `begin` and `end`."""

    def __init__(self, meta_model: MetaModel, first: int, end: int) -> None:
        routers = find_routers(meta_model)
        coefficient = balance_coefficient(meta_model)
        self._block_weight = None if coefficient is None else coefficient / len(routers)
        self._top_k = experts_per_token(meta_model.config)
        if coefficient is not None:  # The family would add a loss of its own, over the whole microbatch.
            meta_model.config.output_router_logits = False
        self.add_over_ranks: Callable[[Tensor], Tensor] = lambda own: own
        self._uploaded: Mapping[str, Tensor] | None = None
        self._loss_weight = 0.0
        self._routed: tuple[Tensor, Tensor] | None = None
        self._scalars: dict[str, Scalar] = {}
        own = [index for index in routers if first <= index < end]
        self.are_present = bool(own)
        for index in own:
            router, logits_index = routers[index]
            router.register_forward_hook(functools.partial(self._note, logits_index))
            meta_model.blocks[index].register_forward_hook(functools.partial(self._after_block, index))

    def begin(self, uploaded: Mapping[str, Tensor], loss_weight: float, scalars: dict[str, Scalar]) -> None:
        self._uploaded = uploaded
        self._loss_weight = loss_weight
        self._scalars = scalars

    def end(self) -> None:
        self._uploaded = None
        self._routed = None

    def _note(self, logits_index: int, _router: nn.Module, _args: tuple, output: Any) -> None:
        if self._uploaded is None:  # The backward pass is running the block again.
            return
        outputs = [output] if isinstance(output, Tensor) else output
        logits = outputs[logits_index if len(outputs) > 1 else 0].flatten(0, -2)
        shape = len(logits), self._top_k
        # Some routers choose by more than the logits, and they all return their choice.
        choices = [each for each in outputs if isinstance(each, Tensor) and not each.is_floating_point()]
        chosen = next((each for each in choices if each.shape == shape), None)
        self._routed = logits, logits.detach().topk(self._top_k).indices if chosen is None else chosen

    def _after_block(self, index: int, _block: nn.Module, _args: tuple, output: Any) -> Any:
        if self._uploaded is None or self._routed is None:
            return None
        logits, chosen = self._routed
        self._routed = None
        sequence = self._uploaded["router_sequence"].flatten()
        factors = self._uploaded["router_factors"]
        experts = logits.shape[1]
        cells = (sequence[:, None] * experts + chosen).flatten()
        counts = factors.new_zeros(len(factors) * experts).index_add_(0, cells, factors.new_ones(len(cells)))
        counts = self.add_over_ranks(counts).view(-1, experts)
        load = counts[:-1].sum(0)
        self._scalars[f"{EXPERT_LOAD}{index}"] = Scalar(load, load.sum())
        if self._block_weight is None:
            return None
        loss = (logits.float().softmax(-1) * (experts * counts * factors[:, None])[sequence]).sum()
        total = self.add_over_ranks(loss.detach().clone())
        add_scalar(self._scalars, BALANCE_LOSS, Scalar(total, self._uploaded["router_weight"]))
        if not loss.requires_grad:
            return None
        hidden = output if isinstance(output, Tensor) else output[0]
        hidden = _WithLoss.apply(hidden, loss, self._block_weight * self._loss_weight)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])
