"""One microbatch through a small model on a device group whose ranks are threads, for the parity check."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from swarm.model.meta_model import MetaModel
from swarm.model.parallel.mesh import Mesh
from swarm.model.parallel.plan import ParallelPlan
from swarm.model.parallel.threads import BUILDING, run_on_threads
from swarm.model.training.parallel.rank_stage import RankStage, SharedInputs
from swarm.model.training.parallel.shards import shard_of
from swarm.model.training.stage import StageInputs, StageOptions, trainable
from swarm.settings import Parallel


def run_on_ranks(
    parallel: Parallel, config: Any, tensors: Mapping[str, Any], inputs: StageInputs, options: StageOptions
) -> float:
    """Run forward and backward in two stages, add the gradients to those of `tensors`, and return the loss."""
    plan = ParallelPlan(MetaModel(config), parallel)
    ranks = range(parallel.devices)
    stored = [stored_on(plan, tensors, rank) for rank in ranks]
    blocks = config.num_hidden_layers
    spans = [(0, blocks // 2), (blocks // 2, blocks)] if blocks > 1 else [(0, 1)]
    loss, *_ = run_on_threads(parallel, functools.partial(_run_rank, config, spans, stored, inputs, options))
    for name, tensor in tensors.items():
        for rank in ranks if tensor.requires_grad else ():
            own = stored[rank][name].grad
            assert own is not None
            for run in shard_of(plan, name, tensor.shape, rank).runs(0, tensor.numel()):
                run.in_whole(tensor.grad.view(-1), 0).add_(run.in_shard(own.view(-1), 0))
    return loss


def stored_on(plan: ParallelPlan, tensors: Mapping[str, Any], rank: int) -> dict[str, Tensor]:
    return {name: _stored(plan, name, tensor, rank) for name, tensor in tensors.items()}


def _stored(plan: ParallelPlan, name: str, tensor: Tensor, rank: int) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return tensor
    shard = shard_of(plan, name, tensor.shape, rank).take(tensor.detach())
    return trainable(shard, torch.zeros_like(shard)) if tensor.requires_grad else nn.Parameter(shard, False)


def _run_rank(
    config: Any,
    spans: list[tuple[int, int]],
    stored: list[dict[str, Tensor]],
    inputs: StageInputs,
    options: StageOptions,
    mesh: Mesh,
) -> float:
    with BUILDING:
        *earlier, last = (RankStage(mesh, config, *span, stored[mesh.rank], options) for span in spans)
    shared = SharedInputs.of(inputs)
    whole = inputs if mesh.rank == 0 else None
    for stage in earlier:
        hidden = stage.forward(shared, 0, whole)
        shared = shared._replace(hidden_dtype=torch.float32)
        whole = whole and replace(whole, hidden=hidden)
    loss, gradient = last.loss(shared, 1.0, True, whole)
    for stage in earlier:
        stage.backward(0, True, gradient)
    return 0.0 if loss is None else loss.item()
