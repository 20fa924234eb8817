"""What a volunteer contributes: a device, and an amount of memory that is not exceeded."""

import dataclasses

import psutil
import torch

from swarm.errors import InputError, SwarmError
from swarm.worker.device import find_device

_FREE_SHARE = 0.8  # The worker takes at most this share of the available memory.
_TENSOR_SHARE = 0.85  # Tensors get this share of what a cap leaves. The rest is for messages and the allocator.
_OVERHEAD_BYTES = 150 << 20  # This is for the modules and threads that are yet to come.


def gpu_count() -> int:
    return torch.cuda.device_count()


def choose_device(name: str | None) -> torch.device:
    present = [f"cuda:{index}" for index in range(gpu_count())]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    if name is None:
        return torch.device(present[0])
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in present:
        raise InputError(f"--device {name}: this machine has {', '.join(present)}")
    return torch.device(chosen)


class ResourceLimits:
    """The device that a volunteer's worker uses, and the cap on its memory."""

    def __init__(self, name: str | None, cap: int | None) -> None:
        """On a GPU the cap is on its memory, and PyTorch enforces it. On the CPU it is on the whole process."""
        device = choose_device(name)
        self._process = psutil.Process()
        self.threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._cap = cap if device.type == "cpu" else None
        found = find_device(kind=str(device))
        if device.type == "cpu":
            memory = min(found.memory, int(_FREE_SHARE * psutil.virtual_memory().available))
            floor = self._process.memory_info().rss + _OVERHEAD_BYTES
        else:
            memory = found.memory
            floor = 0
        if cap is not None:
            if cap <= floor:
                raise InputError(f"--memory leaves nothing for the model: the program itself takes {floor >> 20} MiB")
            memory = min(memory, int(_TENSOR_SHARE * (cap - floor)))
            if device.type == "cuda":
                torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info(device)[1]), device)
            elif device.type == "mps":
                torch.mps.set_per_process_memory_fraction(min(1.0, cap / torch.mps.recommended_max_memory()))
        self.device = dataclasses.replace(found, memory=memory, is_capped=cap is not None)

    def enforce(self) -> None:
        """End the worker if it is above its cap, which the memory budgets should already prevent."""
        if self._cap and (used := self._process.memory_info().rss) > self._cap:
            raise SwarmError(f"left the swarm: it came to use {used >> 20} MiB, more than --memory allows")
