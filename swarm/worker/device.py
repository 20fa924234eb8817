"""The device that a worker computes on."""

import ctypes
import platform
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from swarm.model.measure import measure
from swarm.model.skeleton import Skeleton, parse_config
from swarm.settings import Settings
from swarm.wire import swarm_pb2 as pb

_USABLE = 0.9
_INTERPRETER_BYTES = 500 << 20
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Device:
    torch: torch.device
    name: str
    precision: str  # what `auto` means here
    memory: int


def find_device(memory: int | None = None, neighbours: int = 1, kind: str | None = None) -> Device:
    """The first visible GPU, or else a CPU whose memory is shared with `neighbours` workers in all."""
    if (kind or ("cuda" if torch.cuda.is_available() else "cpu")) == "cuda":
        device, name = torch.device("cuda", 0), torch.cuda.get_device_name(0)
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        free = int(_USABLE * torch.cuda.mem_get_info(0)[0])
        return Device(device, name, precision, min(free, memory or free))
    total = psutil.virtual_memory().total
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdecimal():
        total = min(total, int(limit))
    share = max(1, int(_USABLE * total / neighbours) - _INTERPRETER_BYTES)
    name = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return Device(torch.device("cpu"), name, "fp32", memory or share)


def is_out_of_memory(error: Exception) -> bool:
    """The CPU allocator's error has no type of its own."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def keep_freed_memory() -> None:
    """By default glibc hands activations back to the kernel and faults them in again, for a tenth of a CPU's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)


def profile(spec: pb.RunSpec, device: Device) -> pb.Profile:
    """Empty if not even one block fits; the coordinator then says what would."""
    settings, config = Settings.model_validate_json(spec.settings), parse_config(spec.config)
    if 8 * max(part.size for part in Skeleton(config).parts.values()) > device.memory:
        return pb.Profile()
    precision = device.precision if settings.precision == "auto" else settings.precision
    assert settings.data.seq_len
    try:
        measured = measure(config, settings.microbatch_size, settings.data.seq_len, device.torch, precision)
    except Exception as error:
        if is_out_of_memory(error):
            return pb.Profile()
        raise
    finally:
        torch.cuda.empty_cache()
    return pb.Profile(**measured._asdict())
