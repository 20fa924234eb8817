"""A device group whose ranks are threads on the CPU, for checks on small models."""

import queue
import threading
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from swarm.model.parallel.mesh import Mesh
from swarm.settings.parallel import Parallel

T = TypeVar("T")
_PATIENCE = 300.0
BUILDING = threading.Lock()  # Hold it to build a model, as transformers changes global settings meanwhile.


def run_on_threads(parallel: Parallel, function: Callable[[Mesh], T]) -> list[T]:
    """Return each rank's result, or raise the first error. Ranks that then wait for the failed one are abandoned."""
    store = dist.HashStore()
    outcomes: queue.SimpleQueue[tuple[int, T] | Exception] = queue.SimpleQueue()
    meshes = []  # A process group that closes early would break its neighbours' last collective.

    def run(rank: int) -> None:
        try:
            mesh = Mesh(parallel, rank, torch.device("cpu"), store)
            meshes.append(mesh)
            outcomes.put((rank, function(mesh)))
        except Exception as error:
            outcomes.put(error)

    for rank in range(parallel.devices):
        threading.Thread(target=run, args=(rank,), name=f"rank-{rank}", daemon=True).start()
    results: dict[int, T] = {}
    while len(results) < parallel.devices:
        try:
            outcome = outcomes.get(timeout=_PATIENCE)
        except queue.Empty:
            raise TimeoutError("the ranks wait for each other") from None
        if isinstance(outcome, Exception):
            raise outcome
        results[outcome[0]] = outcome[1]
    return [results[rank] for rank in range(parallel.devices)]
