"""Checks of a loss before any worker starts. A user's is tried on the first examples, with made-up logits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.data.batches import Batch
from swarm.data.example import Example
from swarm.errors import InputError
from swarm.model.common import rope_threshold
from swarm.model.labels import IGNORED, KL, REFERENCE, TEACHER_IDS, TEACHER_LOG_PROBS
from swarm.model.losses.base import Loss
from swarm.model.losses.user_loss import explain, require_unedited
from swarm.model.meta_model import MetaModel
from swarm.model.training.head import HeadPass
from swarm.model.training.loss_call import LossCall, NamedTensors
from swarm.model.training.vocabulary import Vocabulary
from swarm.scheduling.training.step.scalars import MAX_SCALARS, SCALAR_NAME
from swarm.settings import Grpo, Objective, TrainSettings
from swarm.settings.objective import Distill
from swarm.wire.named_tensors import decode_named, encode_named

TRIAL_EXAMPLES = 4
_VOCABULARY = 16
_TOLERANCE = 1e-3


def check_loss(settings: TrainSettings, loss: Loss, meta_model: MetaModel) -> None:
    """Refuse a loss that the run could not give what it needs."""
    objective = settings.objective
    if objective.loss:
        require_unedited(type(loss))
    if objective.adds_tensors_at_run_time and loss.needs_reference:
        raise InputError(f"objective.loss: needs_reference does not go with {objective.name}'s own requests to a model")
    if isinstance(objective, Grpo) and (loss.sequence_columns or loss.target_columns or loss.mean_over != "targets"):
        raise InputError("objective.loss: with grpo a loss reads no columns, and its mean_over must be targets")
    threshold = rope_threshold(meta_model.config)
    if (loss.needs_reference or objective.name == "kto") and threshold and (settings.data.seq_len or 0) > threshold:
        raise InputError(
            f"data.seq_len: this model rotates a whole batch by its longest row, so the reference would get other "
            f"rotary factors than the step; set it to at most {threshold}"
        )


def _with_run_time_tensors(objective: Objective, example: Example, number: int) -> Example:
    """Make up what a served teacher would add to an example, or a completion that GRPO would add to a prompt."""
    if isinstance(objective, Distill) and objective.teacher:
        ranks = np.tile(np.arange(objective.top_k, dtype=np.int32), (example.targets, 1))
        named = {TEACHER_IDS: ranks, TEACHER_LOG_PROBS: -1 - ranks.astype(np.float32)}
        return example._replace(per_target={**example.per_target, **named})
    if not isinstance(objective, Grpo):
        return example
    completion = np.arange(number + 2, dtype=np.int32)
    ids = np.concatenate([example.ids, completion]).astype(np.int32)
    labels = np.concatenate([np.full(len(example.ids), IGNORED, np.int32), completion])
    per_target = {REFERENCE: np.full(len(completion), -math.log(_VOCABULARY), np.float32)} if objective.beta else {}
    return Example(ids, labels, per_target=per_target, per_sequence={"advantage": 1.25 - number, "weight": 1.0})


def _uniform_reference(sequence: Example) -> dict[str, float]:
    return {REFERENCE: -math.log(_VOCABULARY) * sequence.targets}


class _Trial:
    """Runs a loss as the last stage does. A target's logits are the same in whichever microbatch it comes."""

    def __init__(self, objective: Objective, loss: Loss, examples: Sequence[Example]) -> None:
        self._loss = loss
        self._per_step = {KL: torch.tensor(0.1)} if objective.name == "kto" else {}
        self._examples = list(examples)
        generator = torch.Generator().manual_seed(0)
        counts = [Batch([example]).targets for example in examples]
        self._logits = torch.randn(sum(counts), _VOCABULARY, generator=generator).split(counts)
        if loss.needs_reference:
            self._examples = [example.with_per_sequence(_uniform_reference) for example in examples]

    def run(self, chosen: slice, chunk_tokens: float = math.inf) -> tuple[float, Tensor, list[str]]:
        """Return the loss of some examples, the gradient of their logits, and the names of the scalars."""
        (microbatch,) = Batch(self._examples[chosen]).split(TRIAL_EXAMPLES)
        per_target = decode_named(encode_named(microbatch.per_target))
        per_sequence = decode_named(encode_named(microbatch.per_sequence))
        named = NamedTensors(per_target, per_sequence, self._per_step)
        call = LossCall(self._loss, torch.from_numpy(microbatch.labels.astype(np.int64)), (), named)
        tensors = call.host_tensors()
        candidates = call.candidates(tensors)
        with torch.enable_grad():
            head = HeadPass(
                torch.cat(self._logits[chosen]),
                tensors["targets"] % _VOCABULARY,
                None if candidates is None else candidates % _VOCABULARY,
                chunk_tokens,
                Vocabulary(),
                logits_of=lambda states: states,
                backward=lambda outputs, gradients, states: torch.autograd.grad(outputs, states, gradients)[0],
            )
            loss = call.run(head, tensors, 1.0).item()
        return loss, head.states_gradient(), list(call.scalars)


def try_loss(objective: Objective, loss: Loss, examples: Sequence[Example], notify: Callable[[str], None]) -> None:
    """Refuse a loss that fails, or whose result would depend on how a batch is split."""
    prefix = f"objective.loss: {objective.loss}"
    examples = [_with_run_time_tensors(objective, example, number) for number, example in enumerate(examples)]
    examples = [example for example in examples if example.targets][:TRIAL_EXAMPLES]
    if not examples:
        return
    trial = _Trial(objective, loss, examples)
    everything = slice(None)
    try:
        whole, gradient, names = trial.run(everything)
        apart = [trial.run(slice(index, index + 1))[:2] for index in range(len(examples))]
        chunked, chunked_gradient, _ = trial.run(everything, chunk_tokens=max(1, len(gradient) // 5))
    except Exception as error:
        raise InputError(f"{prefix} fails on the first rows: {explain(error)}") from None
    if not (math.isfinite(whole) and gradient.isfinite().all()):
        raise InputError(f"{prefix} or its gradient is not finite on the first rows")
    if not gradient.any():  # A hinge or a weight of 0 may explain it.
        notify(f"warning: {prefix} has no gradient on the first rows, with made-up logits")
    if len(names) > MAX_SCALARS or not all(isinstance(name, str) and SCALAR_NAME.fullmatch(name) for name in names):
        raise InputError(f"{prefix} may name {MAX_SCALARS} scalars, each with up to 100 letters, digits and _ . / -")

    def differs(other: float, other_gradient: Tensor) -> bool:
        is_loss_close = math.isclose(whole, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        return not (is_loss_close and (gradient - other_gradient).norm() <= _TOLERANCE * gradient.norm())

    if differs(sum(each for each, _ in apart), torch.cat([each for _, each in apart])):
        raise InputError(
            f"{prefix} gives {len(examples)} rows together another loss than the sum of their own, so the result "
            f"would depend on microbatch_size. Return a sum, not a mean: swarm divides it as mean_over says"
        )
    if differs(chunked, chunked_gradient):
        raise InputError(f"{prefix} sets is_sum_over_targets, but changes when it gets a few targets at a time")
