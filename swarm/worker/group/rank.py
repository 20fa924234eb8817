"""What each process of a device group has: its device, its place in the mesh, and the objects that calls are for."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from swarm.errors import RANK_OUT_OF_MEMORY
from swarm.logs import log_exception
from swarm.model.parallel.mesh import Mesh
from swarm.settings import Timeouts
from swarm.settings.parallel import Parallel
from swarm.wire.links.collective import NCCL_WITHIN_NODE
from swarm.worker.device import is_out_of_memory, tune_allocator

RANK_KEY = 0  # Calls with this key are for the `Rank` itself.
_NCCL_ENVIRONMENT = NCCL_WITHIN_NODE | {
    "NCCL_RAS_ENABLE": "0",  # It listens on a port of its own.
    # These would use the store, which is gone once the ranks have connected.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}


@dataclass(frozen=True)
class GroupOptions:
    """How the ranks of a device group run."""

    parallel: Parallel
    devices: tuple[str, ...]  # There is one for each rank, and the first is the leader's.
    threads: int = 1  # Each rank has this many.
    memory: int | None = None  # This is the user's cap on each device.
    start_seconds: float = Timeouts().start
    activation_share: float = 1.0  # Activations get this much of the free memory. It falls after a group has run out.


@dataclass(frozen=True)
class StateKey:
    """Stands for each rank's own instance of an object."""

    key: int


class Rank:
    """Building it waits until every rank has joined the mesh."""

    def __init__(self, number: int, options: GroupOptions, store_path: str) -> None:
        device = torch.device(options.devices[number])
        if device.type == "cuda":
            os.environ.update(_NCCL_ENVIRONMENT)
            torch.cuda.set_device(device)
        if number:  # The worker sets the leader's process up.
            _set_up_process(device, options)
        self.mesh = Mesh(options.parallel, number, device, dist.FileStore(store_path, -1))
        self.states: dict[int, Any] = {RANK_KEY: self}
        self.on_patience: Callable[[float], None] = lambda _: None

    def create(self, key: int, factory: Callable[..., Any], arguments: tuple) -> None:
        resolved = (self.states[each.key] if isinstance(each, StateKey) else each for each in arguments)
        self.states[key] = factory(self.mesh, *resolved)

    def discard(self, keys: list[int]) -> None:
        for key in keys:
            del self.states[key]

    def set_patience(self, seconds: float) -> None:
        self.on_patience(seconds)

    def free_memory(self) -> int | None:
        """Return the bytes that are free on a GPU."""
        device = self.mesh.device
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def explain_failure(error: BaseException) -> str:
    """Return what follows a rank's name in the reason for its group's end."""
    is_memory = isinstance(error, Exception) and is_out_of_memory(error)
    return f"{RANK_OUT_OF_MEMORY if is_memory else 'failed'}: {log_exception(error, 'computing')}"


def _set_up_process(device: torch.device, options: GroupOptions) -> None:
    torch.set_num_threads(options.threads)
    gc.freeze()
    tune_allocator(keep_freed=options.memory is None)
    if device.type == "cuda" and options.memory:
        share = options.memory / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)
