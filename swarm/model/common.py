"""Helpers that training and serving both need."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# With fp8, only the products of linear layers are narrower than bf16.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. A copy from pageable memory would wait for all that a GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_together(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Upload host tensors of one type in a single copy."""
    if not tensors:
        return {}
    flat = upload(torch.cat([tensor.reshape(-1) for tensor in tensors.values()]), device)
    sections = flat.split([tensor.numel() for tensor in tensors.values()])
    return {name: section.view(tensors[name].shape) for name, section in zip(tensors, sections, strict=True)}


def upload_by_type(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Upload host tensors in one copy for the whole numbers, and one for any others."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    others = {name: tensor for name, tensor in tensors.items() if name not in floats}
    return upload_together(others, device) | upload_together(floats, device)


def is_parameter(tensor: Tensor) -> bool:
    """Whether a tensor is a parameter, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, nn.Parameter)


@contextmanager
def counting_activations() -> Iterator[dict[int, int]]:
    """Collects the bytes that the graphs built inside keep alive, by storage. Parameters are left out."""
    sizes: dict[int, int] = {}
    alive: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        if not is_parameter(tensor):
            alive.append(tensor.detach())  # Otherwise two tensors could reuse one address, and count once.
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def rope_threshold(config: Any) -> int | None:
    """Long-context rotary embeddings switch frequencies for a whole call once it reaches this position."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
