"""How a worker that offloads divides its device's memory."""

from dataclasses import dataclass
from pathlib import Path

import torch

from swarm.errors import InputError
from swarm.model.kernels import cpu
from swarm.model.meta_model import Part, block_part
from swarm.model.serving.offload.experts import expert_modules, stack_names
from swarm.model.serving.span import SpanModel
from swarm.settings.serve import HOST_NEEDS_CUDA

BUFFERS = 3  # One block or expert runs, the next arrives, and a third is being prepared while a span loads.
_MOST_WEIGHTS_SHARE = 0.9


@dataclass(frozen=True)
class OffloadPlan:
    """Sizes are in bytes. A block's do not include the experts that are offloaded one by one."""

    folder: Path | None  # The weights wait here, or else in the host's memory.
    blocks: int  # The most blocks that the worker holds.
    block_size: float
    experts_size: float  # The experts of one block take this much.
    block_memory: float  # This is for the blocks that stay on the device, and the slots of those that do not.
    expert_memory: float  # This is for the experts that stay.
    weight_memory: float  # This is all that the weights take of the device.


def _sizes(span: SpanModel, index: int, stored_precision: str) -> tuple[float, float, float]:
    """Estimate the bytes of a whole block, of all of it but its experts, and of one expert."""
    meta_model = span.meta_model
    dtype = span.dtype
    if cpu.serves(span.device, dtype) and stored_precision != "fp32":
        dtype = torch.bfloat16  # The kernels read such matrices as they are stored.
    part = meta_model.parts[block_part(index)]
    whole = meta_model.frozen_bytes(part, dtype, span.quantize)
    rest = whole
    one_expert = 0.0
    for prefix, module in expert_modules(meta_model, index).items():
        shapes = {f"{prefix}.{name}": part.shapes[f"{prefix}.{name}"] for name in stack_names(module)}
        size = meta_model.frozen_bytes(Part(part.name, shapes, ()), dtype, span.quantize)
        rest -= size
        one_expert = max(one_expert, size / next(iter(shapes.values()))[0])
    return whole, rest, one_expert


def plan_offload(
    span: SpanModel,
    blocks: int,
    memory: int,
    weights_share: float,
    host_memory: int,
    folder: Path | None,
    stored_precision: str = "fp32",
) -> OffloadPlan:
    """Plan for up to so many blocks, of which a worker that does not offload would hold fewer."""
    each = [_sizes(span, index, stored_precision) for index in range(len(span.meta_model.blocks))]
    whole, block, expert = map(max, zip(*each, strict=True))
    experts_size = sum(own_whole - rest for own_whole, rest, _ in each) / len(each)
    if folder is None:
        if span.device.type != "cuda":
            raise InputError(HOST_NEEDS_CUDA)
        blocks = min(blocks, int(host_memory / whole))
    least = BUFFERS * (block + expert)
    needed = max(least, whole) if span.device.type == "cpu" else least  # A block is read whole, on the host.
    if needed > _MOST_WEIGHTS_SHARE * memory:
        needed /= _MOST_WEIGHTS_SHARE
        raise InputError(f"even with --offload it needs {int(needed) >> 20:,} MiB, and it has {memory >> 20:,} MiB")
    # The fewer blocks can stay, the more a pass costs, and the more memory goes to the large batches that pay for it.
    usual = weights_share * memory
    weight_memory = max(least, usual * min(1.0, usual / (blocks * block or 1)))
    block_memory = min(max(blocks + 1, BUFFERS) * block, weight_memory - BUFFERS * expert) if expert else weight_memory
    expert_memory = weight_memory - block_memory - BUFFERS * expert
    return OffloadPlan(folder, blocks, block, experts_size, block_memory, expert_memory, weight_memory)
