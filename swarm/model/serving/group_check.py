"""Checks that a family can be served by a device group: a small random copy must give the same results as whole."""

from typing import Any

import torch
from torch import Tensor

from swarm.errors import InputError
from swarm.logs import log_exception
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.parallel.mesh import Mesh
from swarm.model.parallel.threads import BUILDING, run_on_threads
from swarm.model.parity_check import random_model
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.serving.span_axes import SpanAxes
from swarm.model.serving.span_plan import SpanPlan
from swarm.model.shrink import shrink
from swarm.model.side_inputs import stream_width
from swarm.settings.parallel import Parallel

_CPU = torch.device("cpu")
_LENGTH = 12
_CHUNKS = slice(0, _LENGTH - 1), slice(_LENGTH - 1, _LENGTH)
_TOLERANCE = 1e-4


def check_group_parity(config: Any, parallel: Parallel, quantize: str | None, is_paged: bool) -> None:
    """Raise `InputError` unless a group with these degrees computes the model as one device does."""
    plan = SpanPlan(MetaModel(config), parallel, quantize)
    small_parallel = Parallel(tensor=min(2, parallel.tensor), expert=min(2, parallel.expert))
    try:
        small = shrink(config, 3 if plan.has_uneven_heads else 2)
        small.base_model_tp_plan = config.base_model_tp_plan  # A config.json may have a plan of its own.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _compare(small, small_parallel, is_paged)
    except Exception as error:
        cause = log_exception(error, "checking the model's family")
        raise InputError(f"model family {config.model_type} cannot be served with {parallel}: {cause}") from error


def _compare(config: Any, parallel: Parallel, is_paged: bool) -> None:
    weights = random_model(config).state_dict()
    hidden = torch.randn(1, _LENGTH, stream_width(config))

    def run(mesh: Mesh | None) -> list[Tensor]:
        axes = SpanAxes(mesh) if mesh else None
        with BUILDING:
            span = SpanModel(config, _CPU, "fp32", axes=axes)
        for index in range(len(span.meta_model.blocks)):
            part = span.meta_model.parts[block_part(index)]
            own = {name: weights[name] for name in (*part.shapes, *part.constants)}
            if mesh and span.shard:
                own = {name: span.shard.plan.weight_for(name, whole, mesh.rank) for name, whole in own.items()}
            span.hold(index, [(name, tensor) for name, tensor in own.items() if tensor is not None])
        return _run_each_block(span, hidden, is_paged)

    expected = run(None)
    for outputs in run_on_threads(parallel, run):
        for actual, wanted in zip(outputs, expected, strict=True):
            if not (actual - wanted).norm() <= _TOLERANCE * wanted.norm():
                raise InputError("a block of a small copy gives other results when it is divided")


@torch.no_grad()
def _run_each_block(span: SpanModel, hidden: Tensor, is_paged: bool) -> list[Tensor]:
    """Return the outputs for a prompt and then for one token, through each kind of KV cache."""
    runner = ModelRunner(span, 4 << 20) if is_paged else None
    positions = torch.arange(_LENGTH)[None]
    outputs = []
    for index in range(len(span.meta_model.blocks)):
        cache = span.new_cache(None)
        table = runner and PageTable(runner.pool, 1, b"")
        for tokens in _CHUNKS:
            outputs.append(span.run(ForwardArgs(index, index + 1, hidden[:, tokens], positions[:, tokens]), cache))
            if runner and table:
                table.extend([b""] * (tokens.stop - tokens.start))
                outputs.append(runner.run(range(index, index + 1), BatchInputs.of_one(table, hidden[0, tokens])))
    return outputs
