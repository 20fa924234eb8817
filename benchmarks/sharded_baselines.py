"""PyTorch's own FSDP2 and tensor parallelism on two ranks. Each returns the module, and a step's gradients."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.functional import cross_entropy


def next_token_loss(logits, ids):
    return cross_entropy(logits.flatten(0, 1), nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def _accumulating(model, microbatches, context=nullcontext):
    def gradients():
        for rows in microbatches:
            with context():
                (next_token_loss(model(input_ids=rows, use_cache=False).logits, rows) / len(microbatches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return model, gradients


def fsdp2(model, rank, ids, size):
    """ZeRO-3, with a unit for each block."""
    mesh = init_device_mesh("cpu", (2,))
    for block in model.model.layers:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return _accumulating(model, [rows.chunk(2)[rank] for rows in ids.split(size)])


def tensor_parallel(model, _rank, ids, size):
    """The family's own plan, and the vocabulary sharded through the loss. The norms' activations stay whole."""
    mesh = init_device_mesh("cpu", (2,))
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {
        f"model.{name}": styles[style]() for name, style in model.config.base_model_tp_plan.items() if style in styles
    }
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, mesh, plan)
    for block in model.model.layers:  # The projections that share an input then share its gradient's all-reduce.
        for region in (block.self_attn, block.mlp):
            region.register_forward_pre_hook(lambda _, args, kwargs: _replicated(mesh, args, kwargs), with_kwargs=True)
    for module in model.modules():  # The optimizer and the clipping take only parameters of one kind.
        if type(module).__name__.endswith("RMSNorm"):
            _replicate_weight(module, mesh)
    return _accumulating(model, ids.split(size), loss_parallel)


def _replicated(mesh, args, kwargs):
    if args:
        return (DTensor.from_local(args[0], mesh, [Replicate()]),), kwargs
    return args, kwargs | {"hidden_states": DTensor.from_local(kwargs["hidden_states"], mesh, [Replicate()])}


def _replicate_weight(norm, mesh):
    norm.weight = nn.Parameter(DTensor.from_local(norm.weight.detach(), mesh, [Replicate()]))
    norm.forward = lambda x: torch.rms_norm(x, x.shape[-1:], norm.weight.to_local(), norm.variance_epsilon)


SHARDED = {"FSDP2": fsdp2, "PyTorch's tensor parallelism": tensor_parallel}
