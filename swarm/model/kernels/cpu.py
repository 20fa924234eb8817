"""The C kernels of this folder, if they were built and suit this processor. SWARM_KERNELS is avx512, avx2 or none."""

import ctypes
import importlib.util
import logging
import os
from ctypes import c_char_p, c_double, c_int64, c_void_p
from typing import Any

import torch

BUILDS = "avx512", "avx2"  # The fastest comes first.
OPENMP_THREADS, OWN_THREADS, LATEST_THREADS = range(3)  # team.h explains these.
_INTERFACE_VERSION = 5  # rows.c has the same constant.
_ARGUMENT_TYPES = {
    "multiply": [c_void_p, c_int64, c_void_p, c_void_p, c_double, c_void_p, c_void_p, c_int64, c_int64],
    "compress": [c_void_p, c_int64, c_int64, *[c_void_p] * 4, c_int64],
    "widen": [c_void_p, c_void_p, c_int64],
    "multiply_parameter": [c_void_p, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_int64],
    "unpack": [c_void_p, c_void_p, c_int64],
    "multiply_packed": [c_void_p, c_int64, c_void_p, c_void_p, c_int64],
    "normalize": [c_int64, c_int64, c_void_p, c_void_p, c_double, c_void_p],
    "gate": [c_int64, c_int64, c_void_p, c_void_p],
    "rotate": [c_int64, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_void_p],
    "attend": [c_void_p, c_int64, c_void_p, c_double, c_int64, c_double, c_void_p, c_int64],
    "run_blocks": [c_void_p, *[c_int64] * 3, *[c_void_p] * 7, c_int64],
    "sum_over_ranks": [c_void_p, c_int64, c_void_p, c_void_p, c_void_p],
    "sample": [c_void_p, c_int64, c_int64],
}
_ALLOCATING = "multiply", "attend", "run_blocks", "sample"  # These return 0 if they lack the memory.


class KernelMatrix(ctypes.Structure):
    """A weight matrix, laid out as in matrix.h."""

    _fields_ = (
        ("values", c_void_p),
        ("scales", c_void_p),
        ("bias", c_void_p),
        ("format", c_int64),
        ("outputs", c_int64),
        ("inputs", c_int64),
        *((name, c_void_p) for name in ("high_bytes", "outlier_starts", "outliers")),
    )


class KernelPacked(ctypes.Structure):
    """A matrix of a quantized checkpoint, laid out as in packed.c."""

    _fields_ = (
        *((name, c_void_p) for name in ("codes", "table", "scales", "zeros", "groups")),
        *((name, c_int64) for name in ("bits", "is_signed", "zero", "outputs", "inputs")),
        *((name, c_int64) for name in ("block_outputs", "block_inputs", "blocks_across")),
    )


class KernelBatch(ctypes.Structure):
    """A batch for paged attention, laid out as in attention.h."""

    _fields_ = (
        ("pool", c_void_p),
        *((name, c_char_p) for name in ("tables", "counts", "lengths", "visible")),
        *((name, c_int64) for name in ("sequences", "tokens", "pages", "heads", "kv_heads", "size")),
        *((name, c_int64) for name in ("first_kv_head", "all_kv_heads", "is_int8")),
    )


class KernelExchange(ctypes.Structure):
    """A rank's way to the memory in which its group sums, laid out as in exchange.h."""

    _fields_ = (("mailboxes", c_void_p), ("rank", c_int64), ("size", c_int64))


class KernelBlock(ctypes.Structure):
    """A fused Llama block, laid out as in span.c."""

    _fields_ = (
        *((name, c_void_p) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        ("epsilon", c_double),
        ("scale", c_double),
        ("window", c_int64),
    )


class KernelSampling(ctypes.Structure):
    """A batch for the sampler, laid out as in sampling.c."""

    _fields_ = (
        ("logits", c_void_p),
        *((name, c_char_p) for name in ("settings", "biases", "seen", "masks")),
        *((name, c_void_p) for name in ("tokens", "logprobs", "top_ids", "top_logprobs")),
        *((name, c_int64) for name in ("rows", "vocabulary", "bias_count", "seen_count", "mask_words", "alternatives")),
    )


def _check_memory(result: int) -> int:
    if not result:
        raise MemoryError("the CPU kernels are out of memory")
    return result


def _interface_version(library: ctypes.CDLL) -> int:
    return c_int64.in_dll(library, "interface_version").value if hasattr(library, "interface_version") else 0


def supported_builds() -> tuple[str, ...]:
    """Return the builds whose instructions this processor has, whether or not they were compiled."""
    by_capability = {"AVX512": BUILDS, "AVX2": ("avx2",)}
    return by_capability.get(torch.backends.cpu.get_cpu_capability(), ())


def load(name: str | None = None) -> Any:
    """Return the named build of the kernels, or the fastest. Return None if it cannot be used here."""
    for build in supported_builds():
        if name not in (None, build):
            continue
        spec = importlib.util.find_spec(f"swarm.model.kernels._{build}")
        if spec is None:
            continue
        library = ctypes.CDLL(spec.origin)
        if _interface_version(library) != _INTERFACE_VERSION:
            continue  # It was built from other sources, in a checkout that has been updated since.
        for function, types in _ARGUMENT_TYPES.items():
            getattr(library, function).argtypes = types
            if function in _ALLOCATING:
                getattr(library, function).restype = _check_memory
        return library
    return None


def _load_or_warn(name: str | None) -> Any:
    library = load(name)
    if library is None and name != "none" and (name or supported_builds()):
        cause = "they were not built, or were built from other sources: install swarm again, with GCC 11 or later"
        if name and name not in supported_builds():
            cause = f"SWARM_KERNELS is {name!r}, and can be {', '.join([*supported_builds(), 'none'])} here"
        logging.getLogger(__name__).warning("PyTorch stands in for the faster CPU kernels, as %s", cause)
    return library


kernels = _load_or_warn(os.environ.get("SWARM_KERNELS") or None)


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels can compute on this device in this type."""
    return kernels is not None and device.type == "cpu" and dtype == torch.float32
