"""The device that a worker computes on."""

import ctypes
import functools
import gc
import os
import platform
import shutil
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch

from swarm.errors import InputError, SwarmError, describe
from swarm.model.layers.compiler import should_compile
from swarm.model.meta_model import MetaModel
from swarm.model.training.profiler import measure, peak_flops
from swarm.model.training.stage import StageOptions
from swarm.precision import FP8_CAPABILITY, FP8_NEEDS, device_precision, training_precision
from swarm.scheduling.training.planning.hardware import HOST_SHARE, USABLE
from swarm.settings import TrainSettings
from swarm.wire import swarm_pb2 as pb
from swarm.worker import host_memory

_INTERPRETER_BYTES = 500 << 20
_CUDA_CONTEXT_BYTES = 512 << 20  # Each process takes about this much of a card, outside PyTorch's allocator.
# The CPU's and Apple's allocators, the CUDA runtime and its libraries have no error type for running out of memory.
_OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "can't allocate memory",  # The CPU's allocator says this on Linux and macOS.
    "not enough memory",  # It says this on Windows.
    "bad allocation",  # This is C++'s own error on Windows.
    "std::bad_alloc",
    "Invalid buffer size",  # One tensor is above the limit of Apple's Metal.
    "Insufficient Memory",  # Metal says this of a command buffer.
)
# Windows has these codes for too little memory, and for a paging file that is too small.
_WINDOWS_OUT_OF_MEMORY = 8, 14, 1455
_process = functools.cache(psutil.Process)


@dataclass(frozen=True)
class Device:
    """A CPU or one GPU, with the memory that the worker may use."""

    torch: torch.device
    name: str
    precision: str  # This is the precision that it is best at.
    memory: int
    lacks: tuple[str, ...] = ()  # It cannot compute in these precisions.
    is_capped: bool = False  # If so, freed memory must go back to the system.
    host_memory: int = 0  # A GPU may offload this much to its host.

    def memory_used(self) -> int:
        if self.torch.type == "cpu":
            return _process(os.getpid()).memory_info().rss
        return (
            torch.cuda.memory_reserved(self.torch) if self.torch.type == "cuda" else torch.mps.driver_allocated_memory()
        )

    @property
    def has_fp8(self) -> bool:
        return self.torch.type == "cuda" and torch.cuda.get_device_capability(self.torch) >= FP8_CAPABILITY

    def require(self, precision: str) -> None:
        if precision == "fp8" and not self.has_fp8:
            raise InputError(f"{FP8_NEEDS}, and this is a {self.name}; use bf16")
        if precision in self.lacks:
            raise InputError(f"the swarm computes in {precision}, which this {self.name} lacks; try --device cpu")


def _limit_to_share(device: torch.device, share: float) -> int:
    """Have PyTorch refuse this process more than a share of the card, and return the bytes that it may allocate."""
    card_bytes = torch.cuda.mem_get_info(device)[1]
    share_bytes = int(share * card_bytes)
    allowed = max(share_bytes - _CUDA_CONTEXT_BYTES, share_bytes // 2)
    torch.cuda.set_per_process_memory_fraction(allowed / card_bytes, device)
    return allowed


def find_device(
    memory: int | None = None, neighbours: int = 1, kind: str | None = None, gpu_share: float = 1.0
) -> Device:
    """Return a share of the first visible GPU, or else a CPU whose memory `neighbours` workers share in all."""
    device = torch.device(kind or ("cuda" if torch.cuda.is_available() else "cpu"))
    total = host_memory.total_bytes()
    if device.type != "cpu":
        if device.type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", device.index or 0))
            name = torch.cuda.get_device_name(device)
            free = torch.cuda.mem_get_info(device)[0]
            if gpu_share < 1:
                free = min(free, _limit_to_share(device, gpu_share))
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            name = "Apple GPU"
            free = min(torch.mps.recommended_max_memory(), psutil.virtual_memory().available)
            has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        usable = min(int(USABLE * free), memory or free)
        on_host = 0  # An Apple GPU has no memory beside its own.
        if device.type == "cuda":
            on_host = int(HOST_SHARE * total / max(neighbours, torch.cuda.device_count() / gpu_share))
        lacks = () if has_bf16 else ("bf16",)
        return Device(device, name, device_precision(True, has_bf16), usable, lacks, host_memory=on_host)
    share = max(1, int(USABLE * total / neighbours) - _INTERPRETER_BYTES)
    name = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return Device(torch.device("cpu"), name, device_precision(False), memory or share, is_capped=memory is not None)


class UnusedGpu(NamedTuple):
    """Why PyTorch cannot use this machine's NVIDIA GPU, and what to do about it."""

    cause: str
    remedy: str


def find_unused_gpu() -> UnusedGpu | None:
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda:
        return UnusedGpu(
            f"PyTorch, built for CUDA {torch.version.cuda}, finds no GPU",
            "check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows that version or a later one",
        )
    remedy = "install PyTorch's CUDA build"
    if platform.system() == "Windows":
        remedy += " as PyTorch's site describes, since on Windows `pip install torch` takes the CPU build"
    return UnusedGpu("NVIDIA's driver is here, but PyTorch lacks CUDA", remedy)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if getattr(error, "winerror", None) in _WINDOWS_OUT_OF_MEMORY:
        return True
    return any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def require_working(device: torch.device) -> None:
    """Raise if a GPU fails a tiny kernel. After an illegal access or an ECC error, only a new process can use it."""
    if device.type == "cpu":
        return
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise SwarmError(f"its GPU no longer works: {describe(error)}") from error


def tune_allocator(keep_freed: bool) -> None:
    """By default glibc hands activations back to the kernel and faults them in again, for a tenth of a CPU's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20 if keep_freed else 256 << 10)
        libc.mallopt(trim_threshold, 256 << 20 if keep_freed else 1 << 20)


def profile(settings: TrainSettings, config: Any, device: Device) -> pb.Profile:
    """Measure a microbatch. The result is empty if not even one block fits, and the coordinator says what would."""
    if (2 if settings.lora else 8) * max(part.size for part in MetaModel(config).parts.values()) > device.memory:
        return pb.Profile()
    precision = training_precision(settings.precision, [device.precision])
    device.require(precision)
    options = StageOptions(precision, lora=settings.lora, is_compiled=should_compile(settings.compile, device.torch))
    found = pb.Profile()
    rows, *larger = (size * settings.objective.sequences_per_example for size in settings.microbatch_sizes[:3])
    assert settings.data.seq_len
    try:
        found = pb.Profile(
            **measure(config, rows, settings.data.seq_len, device.torch, options, memory=device.memory)._asdict()
        )
        found.flops = peak_flops(device.torch, options.precision)
        if larger:
            seconds = measure(
                config, larger[-1], settings.data.seq_len, device.torch, options, memory=device.memory
            ).block_seconds
            growth = (sum(seconds) / sum(found.block_seconds) - 1) / (larger[-1] / rows - 1)
            found.fixed_share = min(max(1 - growth, 0), 0.9)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        if not found.tokens or (larger and not found.fixed_share):
            gc.collect()  # A stage that ran out of memory was not released, and its hooks hold its tensors in cycles.
        torch.cuda.empty_cache()
    return found
