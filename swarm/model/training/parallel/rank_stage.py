"""One rank's part in the passes of a stage. All ranks make the same calls, with the same microbatch.

Only the first rank has the microbatch's hidden states, its gradients and its loss, and only it gets results.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swarm.model.common import upload_by_type
from swarm.model.labels import IGNORED
from swarm.model.losses.base import CrossEntropy, Loss, Scalar
from swarm.model.parallel.mesh import Mesh
from swarm.model.side_inputs import stream_width
from swarm.model.training.loss_call import LossCall, NamedTensors, find_targets
from swarm.model.training.parallel.head import GatheredHead
from swarm.model.training.parallel.local_stage import LocalStage
from swarm.model.training.parallel.token_layout import PADDING, TokenLayout
from swarm.model.training.stage import StageInputs, StageOptions, keeping_on_host

_WANTS = (
    *("mean_over", "needs_entropy", "needs_log_normalizer"),
    *("candidates", "temperature", "candidate_temperature"),
)


class SharedInputs(NamedTuple):
    """What every rank is told of a microbatch."""

    inputs: StageInputs  # They lack the hidden states, and of the loss they have only what it wants.
    hidden_dtype: torch.dtype | None
    with_gradients: bool

    @classmethod
    def of(cls, inputs: StageInputs) -> "SharedInputs":
        wanted = CrossEntropy() if type(inputs.loss) is CrossEntropy else Loss()
        for name in _WANTS:
            setattr(wanted, name, getattr(inputs.loss, name))
        candidates = {
            name: inputs.named.per_target[name] for name in inputs.named.per_target.keys() & {wanted.candidates}
        }
        shared = replace(
            inputs,
            hidden=None,
            lengths=list(inputs.lengths),
            row_lengths=list(inputs.row_lengths),
            loss=wanted,
            named=NamedTensors(candidates),
        )
        return cls(shared, None if inputs.hidden is None else inputs.hidden.dtype, torch.is_grad_enabled())


class _Share(NamedTuple):
    """A rank's share of a microbatch."""

    layout: TokenLayout
    inputs: StageInputs
    host_tensors: dict[str, Tensor]


class RankStage:
    """The counterpart of `PipelineStage` on one rank. A graph that waits for its backward pass is named by a key."""

    def __init__(
        self, mesh: Mesh, config: Any, first: int, end: int, stored: Mapping[str, Tensor], options: StageOptions
    ) -> None:
        self._mesh = mesh
        self._width = stream_width(config)
        self._stage = LocalStage(config, first, end, stored, mesh, options)
        self._graphs: dict[int, tuple[_Share, Tensor]] = {}

    def refresh_weights(self) -> None:
        self._stage.refresh_weights()

    def release(self) -> None:
        self._graphs.clear()
        self._stage.release()

    def forget(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._graphs.pop(key, None)

    def take_scalars(self) -> dict[str, Scalar]:
        return self._stage.take_scalars()

    def _share(self, shared: SharedInputs, whole: StageInputs | None) -> _Share:
        inputs = shared.inputs
        layout = TokenLayout(self._mesh, inputs.ids.shape, inputs.lengths)
        hidden = None
        if shared.hidden_dtype:
            hidden = layout.scatter(whole.hidden if whole else None, self._width, shared.hidden_dtype)
        ids = layout.pick(inputs.ids, layout.row_tokens, 0)
        labels = layout.pick(inputs.labels, layout.row_tokens, IGNORED)
        own = replace(inputs, ids=ids, labels=labels, hidden=hidden, lengths=layout.lengths, row_lengths=())
        tensors = self._stage.router_tensors(inputs)
        if tensors:
            padding = len(tensors["router_factors"]) - 1
            tensors["router_sequence"] = layout.pick(tensors["router_sequence"], layout.own_tokens, padding)
        return _Share(layout, own, tensors)

    def forward(self, shared: SharedInputs, key: int, whole: StageInputs | None = None) -> Tensor | None:
        """Run a stage that is not the last."""
        share = self._share(shared, whole)
        offloading = keeping_on_host(self._mesh.device) if shared.inputs.keeps_on_host else nullcontext()
        with torch.set_grad_enabled(shared.with_gradients), self._stage.weights.running(False, False), offloading:
            output = self._stage.run(share.inputs, share.host_tensors)
        if shared.with_gradients:
            self._graphs[key] = share, output
        return share.layout.gather(output)

    def backward(self, key: int, add: bool, gradient: Tensor | None = None) -> Tensor | None:
        share, output = self._graphs.pop(key)
        own = share.layout.scatter(gradient, self._width, output.dtype)
        with torch.enable_grad(), self._stage.weights.running(True, add):
            input_gradient = self._stage.backward(output, own, share.inputs.hidden, add)
        return None if input_gradient is None else share.layout.gather(input_gradient)

    def loss(
        self, shared: SharedInputs, weight: float, add: bool, whole: StageInputs | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        share = self._share(shared, whole)
        stage = self._stage
        with torch.set_grad_enabled(shared.with_gradients), stage.weights.running(shared.with_gradients, add):
            targets, count = self._own_targets(shared.inputs, share.layout)
            states, head, uploaded = stage.run_to_head(share.inputs, share.host_tensors | targets, add)
            if type(shared.inputs.loss) is CrossEntropy:  # Each rank sums over its own targets.
                own = LossCall(shared.inputs.loss, share.inputs.labels, (), NamedTensors()).run(head, uploaded, weight)
                total: Tensor | None = self._mesh.replicas("tensor").sum(own)
            else:
                gathered = GatheredHead(head, uploaded["indexes"], count, self._mesh)
                total = self._call_loss(gathered, shared.inputs.loss, weight, whole)
            if not shared.with_gradients:
                return total, None
            gradient = stage.backward(states, head.states_gradient(), share.inputs.hidden, add)
        return total, None if gradient is None else share.layout.gather(gradient)

    def _call_loss(self, head: GatheredHead, wanted: Loss, weight: float, whole: StageInputs | None) -> Tensor | None:
        if whole is None:
            head.all_quantities(wanted)
            if torch.is_grad_enabled():
                head.backward_all({}, wanted)
            return None
        call = LossCall(whole.loss, whole.labels, whole.lengths, whole.named)
        total = call.run_whole(head, upload_by_type(call.host_tensors(), self._mesh.device), weight)
        self._stage.scalars.update(call.scalars)
        return total

    @torch.no_grad()
    def score(self, shared: SharedInputs, whole: StageInputs | None = None) -> Tensor:
        share = self._share(shared, whole)
        wanted = Loss()
        wanted.temperature = shared.inputs.loss.temperature
        targets, count = self._own_targets(replace(shared.inputs, loss=wanted), share.layout)
        with self._stage.weights.running(False, False):
            _, head, uploaded = self._stage.run_to_head(share.inputs, share.host_tensors | targets, add=False)
            return GatheredHead(head, uploaded["indexes"], count, self._mesh).all_quantities(wanted)["log_probs"]

    def _own_targets(self, inputs: StageInputs, layout: TokenLayout) -> tuple[dict[str, Tensor], int]:
        """Return what the head needs of this rank's targets, and the count of all."""
        predicting, targets = find_targets(inputs.labels)
        numbers = torch.full((inputs.labels.numel(),), PADDING).index_copy_(0, predicting, torch.arange(len(targets)))
        context = self._mesh.context
        own = layout.pick(numbers, layout.row_tokens.chunk(context.size, 1)[context.rank], PADDING).flatten()
        positions = (own != PADDING).nonzero().flatten()
        indexes = own[positions]
        tensors = {"predicting": positions, "targets": targets[indexes], "indexes": indexes}
        if inputs.loss.candidates:
            tensors["candidates"] = inputs.named.per_target[inputs.loss.candidates][indexes]
        return tensors, len(targets)
