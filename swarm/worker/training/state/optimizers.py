"""Each optimizer's update, by its library's own function. All work in place, and may use up the gradient."""

import math
from collections.abc import Sequence
from typing import Any, assert_never

import torch
from lion_pytorch.lion_pytorch import update_fn as lion
from torch import Tensor
from torch.optim._adafactor import adafactor
from torch.optim._muon import muon
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from swarm.model.meta_model import EMBEDDING, HEAD, TIED, Part
from swarm.settings import LocalSteps, Optimizer
from swarm.wire import swarm_pb2 as pb

_ADAFACTOR_DEFAULTS: dict[str, Any] = {"d": 1.0, "beta2_decay": -0.8, "eps1": None, "eps2": 1e-3}  # torch.optim's
_MUON_DEFAULTS: dict[str, Any] = {  # These are torch.optim's too.
    "nesterov": True,
    "ns_coefficients": (3.4445, -4.7750, 2.0315),
    "ns_steps": 5,
    "eps": 1e-7,
}


def _factor_shapes(shape: torch.Size) -> list[tuple[int, ...]]:
    """Adafactor keeps a value for each row and each column of a matrix, and for each element of a vector."""
    if len(shape) < 2:
        return [tuple(shape)]
    *batch, rows, columns = shape
    return [(*batch, rows, 1), (*batch, 1, columns)]


def factor_count(shape: torch.Size) -> int:
    """Count the values of Adafactor's state for a tensor."""
    return sum(map(math.prod, _factor_shapes(shape)))


def is_hidden_matrix(part: Part, name: str) -> bool:
    """Whether Muon updates a tensor: a block's weight matrix, a LoRA factor of one, or a stack of experts' matrices."""
    if part.name in (EMBEDDING, HEAD, TIED):
        return False
    dimensions = len(part.shapes[name])
    return (dimensions == 2 and name.endswith(".weight")) or (dimensions == 3 and ".experts." in name)


def step(weights: Tensor, slots: Sequence[Tensor], gradient: Tensor, update: pb.Update, settings: Optimizer) -> None:
    """Take one optimizer step. `slots` has the state that `Optimizer.slots` names.

    Adafactor needs one whole tensor, in its shape, and so does Muon for a hidden matrix. The others take any flat
    slice, and for one Muon takes AdamW's step.
    """
    match settings.name:
        case "sgd":
            _sgd(weights, slots, gradient, update, settings)
        case "lion":
            _lion(weights, slots, gradient, update, settings)
        case "adafactor":
            _adafactor(weights, slots, gradient, update, settings)
        case "muon" if weights.ndim > 1:
            _muon(weights, slots, gradient, update, settings)
        case "muon":
            lr_factor = 1.0 if settings.adamw_lr is None else settings.adamw_lr / settings.lr
            _adamw(weights, slots, gradient, update, settings, lr_factor)
        case "adamw" | "adamw8bit":  # The 8-bit state is decoded when it is read, and encoded when it is written.
            _adamw(weights, slots, gradient, update, settings)
        case _:
            assert_never(settings.name)


def _earlier_updates(update: pb.Update) -> float:
    """PyTorch's functions take the count before this update, and add one themselves."""
    return update.progress.updates - 1.0


def _scale(gradient: Tensor, update: pb.Update) -> None:
    if update.gradient_scale != 1:
        gradient.mul_(update.gradient_scale)


def _scale_or_divisor(gradient: Tensor, update: pb.Update) -> Tensor | None:
    """Return what the fused kernel divides the gradient by, which saves a pass over it. Otherwise scale it now."""
    if gradient.device.type in ("cpu", "cuda") and update.gradient_scale not in (0, 1):
        return torch.full((), 1 / update.gradient_scale, device=gradient.device)
    _scale(gradient, update)
    return None


def _sgd(weights: Tensor, slots: Sequence[Tensor], gradient: Tensor, update: pb.Update, settings: Optimizer) -> None:
    momentum_buffer = slots[0] if slots else None
    sgd(
        [weights],
        [gradient],
        [momentum_buffer],
        fused=True,
        grad_scale=_scale_or_divisor(gradient, update),
        lr=update.lr,
        weight_decay=settings.weight_decay,
        momentum=settings.momentum,
        dampening=0,
        nesterov=False,
        maximize=False,
    )


def _lion(weights: Tensor, slots: Sequence[Tensor], gradient: Tensor, update: pb.Update, settings: Optimizer) -> None:
    (exp_avg,) = slots
    _scale(gradient, update)
    lion(weights, gradient, exp_avg, update.lr, settings.weight_decay, *settings.betas)


def _adamw(
    weights: Tensor,
    slots: Sequence[Tensor],
    gradient: Tensor,
    update: pb.Update,
    settings: Optimizer,
    lr_factor: float = 1.0,
) -> None:
    exp_avg, exp_avg_sq = slots
    beta1, beta2 = settings.betas
    adamw(
        [weights],
        [gradient],
        [exp_avg],
        [exp_avg_sq],
        max_exp_avg_sqs=[],
        state_steps=[torch.full((), _earlier_updates(update), device=weights.device)],
        fused=True,
        grad_scale=_scale_or_divisor(gradient, update),
        lr=update.lr * lr_factor,
        weight_decay=settings.weight_decay,
        beta1=beta1,
        beta2=beta2,
        eps=settings.eps,
        amsgrad=False,
        maximize=False,
    )


def _muon(weights: Tensor, slots: Sequence[Tensor], gradient: Tensor, update: pb.Update, settings: Optimizer) -> None:
    """Each expert of a stack is a matrix of its own."""
    (momentum,) = slots
    _scale(gradient, update)
    shape = -1, *weights.shape[-2:]
    muon(
        list(weights.view(shape)),
        list(gradient.view(shape)),
        list(momentum.view(shape)),
        lr=update.lr,
        weight_decay=settings.weight_decay,
        momentum=settings.momentum,
        adjust_lr_fn=settings.adjust_lr,
        has_complex=False,
        **_MUON_DEFAULTS,
    )


def _adafactor(
    weights: Tensor, slots: Sequence[Tensor], gradient: Tensor, update: pb.Update, settings: Optimizer
) -> None:
    (flat,) = slots
    _scale(gradient, update)
    shapes = _factor_shapes(weights.shape)
    sections = flat.split([math.prod(shape) for shape in shapes])
    factors = [section.view(shape) for section, shape in zip(sections, shapes, strict=True)]
    row_variance = column_variance = variance = None
    if weights.ndim > 1:
        row_variance, column_variance = factors
    else:
        (variance,) = factors
    adafactor(
        [weights],
        [gradient],
        [row_variance],
        [column_variance],
        [variance],
        [torch.tensor(_earlier_updates(update))],
        lr=update.lr,
        weight_decay=settings.weight_decay,
        maximize=False,
        **_ADAFACTOR_DEFAULTS,
    )


def outer_step(anchor: Tensor, momentum: Tensor, drift: Tensor, settings: LocalSteps) -> None:
    """Take DiLoCo's outer step: SGD with Nesterov momentum, whose gradient is the replicas' mean drift."""
    sgd(
        [anchor],
        [drift],
        [momentum],
        foreach=False,
        lr=settings.lr,
        weight_decay=0,
        momentum=settings.momentum,
        dampening=0,
        nesterov=True,
        maximize=False,
    )
