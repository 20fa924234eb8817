"""Decides whether a Triton kernel may run. Where one may not, its operation runs in plain PyTorch.

A kernel is compiled for each *variant*: a card, a type and some sizes. Before its first use, each variant must give
what PyTorch gives on random inputs. So a kernel that does not compile, or is wrong on some card, costs only speed.
"""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from swarm.errors import describe

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}
_MIN_CAPABILITY = (7, 5)
_AMPERE = (8, 0)
_generator = torch.Generator().manual_seed(0)

# For each operation and variant that has been checked, this has why it failed, or an empty text.
failures: dict[tuple[str, tuple[torch.device, torch.dtype, Hashable]], str] = {}


@functools.cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str:
    """Return why no kernel can run on this device in this type, or an empty text."""
    if device.type != "cuda":
        return "this is not a CUDA device"
    found = _cuda_obstacle(device, dtype)
    if found:
        logging.getLogger("swarm").warning("%s serves in %s without GPU kernels: %s", device, dtype, found)
    return found


def _cuda_obstacle(device: torch.device, dtype: torch.dtype) -> str:
    if os.environ.get("SWARM_KERNELS") == "none":
        return "SWARM_KERNELS is none"
    capability = torch.cuda.get_device_capability(device)
    if capability < _MIN_CAPABILITY:
        return "the card's compute capability is below 7.5"
    if dtype not in _TOLERANCES or (dtype == torch.bfloat16 and capability < _AMPERE):
        return f"the card has no {str(dtype).removeprefix('torch.')}"
    try:
        importlib.import_module("triton")
    except ImportError:
        return "Triton is not installed"
    return ""


@functools.cache
def load(name: str) -> Any:
    """Return a module of triton_kernels. Importing one needs Triton."""
    return importlib.import_module(f"swarm.model.ops.triton_kernels.{name}")


@functools.cache
def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Triton multiplies on tensor cores. It does not before Ampere, or in exact fp32."""
    return dtype != torch.float32 and torch.cuda.get_device_capability(device) >= _AMPERE


def passes(name: str, device: torch.device, dtype: torch.dtype, sizes: Hashable, error: Callable[[], float]) -> bool:
    """Return whether a variant may run. At the first call, `error` compares the kernel with PyTorch."""
    if obstacle(device, dtype):
        return False
    device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    key = (name, (device, dtype, sizes))
    if key not in failures:
        failures[key] = _failure(device, _TOLERANCES[dtype], error)
        if failures[key]:
            logging.getLogger("swarm").warning("%s runs without its GPU kernel: %s", name, failures[key])
    return not failures[key]


def _failure(device: torch.device, tolerance: float, error: Callable[[], float]) -> str:
    try:
        with torch.cuda.device(device), torch.no_grad():
            measured = error()
    except torch.OutOfMemoryError:
        raise  # This says nothing about the kernel, which is checked again at its next use.
    except Exception as exception:
        return describe(exception)
    return "" if measured <= tolerance else f"it is off by {measured:.1e} from PyTorch"


def random_values(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return inputs for a check, with the device and type of `like`.

    They never repeat, and a check runs the kernel before PyTorch. Otherwise a kernel that writes nothing could be
    given freed memory that holds the right result.
    """
    return torch.randn(shape, generator=_generator).to(like)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any row, so that one wrong row does not hide among many."""
    norms = expected.float().norm(dim=-1)
    errors = (actual.float() - expected.float()).norm(dim=-1) / (norms + 0.01 * norms.mean() + 1e-30)
    return errors.nan_to_num(torch.inf, torch.inf).max().item()
