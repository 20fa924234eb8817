"""What a volunteer contributes: a device, and an amount of memory that is not exceeded."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch

from swarm.errors import InputError, SwarmError
from swarm.settings.parallel import Parallel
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


def choose_groups(name: str | None, parallel: Parallel) -> tuple[list[list[torch.device]], list[torch.device]]:
    """Return the devices of each worker's ranks, and the GPUs that are left over. A named GPU is one group's first."""
    first = choose_device(name)
    size = parallel.devices
    if first.type == "mps" and size > 1:
        raise InputError("--parallel needs NVIDIA GPUs, or --device cpu")
    if first.type != "cuda":
        return [[first] * size], []
    gpus = [torch.device("cuda", index) for index in range(first.index, gpu_count())]
    if len(gpus) < size:
        have = f"{len(gpus)} from {first} on" if first.index else len(gpus)
        raise InputError(f"--parallel {parallel} needs {size} GPUs, and this machine has {have}")
    if name not in (None, "cuda"):
        return [gpus[:size]], []
    count = len(gpus) // size
    return [gpus[size * group : size * (group + 1)] for group in range(count)], gpus[size * count :]


class ResourceLimits:
    """The device that a volunteer's worker uses, and the cap on its memory."""

    def __init__(self, name: str | None, cap: int | None, ranks: int = 1) -> None:
        """Each rank has the cap: a GPU on its memory, which PyTorch enforces, and a CPU on the whole process."""
        device = choose_device(name)
        self._process = psutil.Process()
        self.threads = max(1, torch.get_num_threads() // ranks) if device.type == "cpu" else 1
        self._cap = cap if device.type == "cpu" else None
        found = find_device(neighbours=ranks, kind=str(device))
        if device.type == "cpu":
            memory = min(found.memory, int(_FREE_SHARE * psutil.virtual_memory().available / ranks))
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

    def enforce(self, followers: Sequence[psutil.Process] = ()) -> None:
        """End the worker if it is above its cap, which the memory budgets should already prevent."""
        if not self._cap:
            return
        for process in (self._process, *followers):
            with suppress(psutil.Error):  # The group reports a rank that has ended.
                if (used := process.memory_info().rss) > self._cap:
                    raise SwarmError(f"left the swarm: it came to use {used >> 20} MiB, more than --memory allows")
