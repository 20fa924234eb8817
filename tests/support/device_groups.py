"""Device groups whose followers are forked, which saves each the imports."""

import functools
import os
from types import SimpleNamespace

import torch

from swarm.model.parallel.mesh import Mesh
from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.group.follower import follow
from swarm.worker.group.rank import GroupOptions


def _fork(spec):
    if pid := os.fork():
        return pid
    follow(spec)


def has_nccl_for(ranks):
    """It asks NVML, which leaves the process free to fork."""
    return torch.distributed.is_nccl_available() and torch.cuda.device_count() >= ranks


class _StagedGroup:
    """Stands in for NCCL where the ranks share a card: it takes only tensors on the GPU, and has gloo move copies."""

    def __init__(self, gloo):
        self._gloo = gloo

    def _call(self, name, output, *arguments, is_list=False):
        assert all(each.is_cuda and each.is_contiguous() for each in (output, *arguments) if torch.is_tensor(each))
        on_host = output.cpu()
        rest = [each.cpu() if torch.is_tensor(each) else each for each in arguments]
        getattr(self._gloo, name)([on_host] if is_list else on_host, *rest).wait()
        output.copy_(on_host)
        return SimpleNamespace(wait=lambda: None)

    def __getattr__(self, name):
        if name in ("allreduce", "broadcast"):
            return lambda tensors, *options: self._call(name, tensors[0], *options, is_list=True)
        return functools.partial(self._call, name)


def _staged_group(mesh, ranks, index, process_group=Mesh._process_group):
    on_host = SimpleNamespace(device=torch.device("cpu"), _store=mesh._store)
    return _StagedGroup(process_group(on_host, ranks, index))


def forked_group(parallel, kind="cpu", memory=None):
    """Call it in a process that has no other thread yet."""
    devices = tuple(f"cuda:{rank}" if kind == "cuda" else "cpu" for rank in range(parallel.devices))
    if kind == "cuda" and not has_nccl_for(parallel.devices):
        devices = ("cuda:0",) * parallel.devices
        Mesh._process_group = _staged_group
    return DeviceGroup(GroupOptions(parallel, devices, memory=memory), _fork)
