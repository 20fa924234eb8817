"""Device groups whose followers are forked, which saves each the imports."""

import os

from swarm.worker.group.device_group import DeviceGroup
from swarm.worker.group.follower import follow
from swarm.worker.group.rank import GroupOptions


def _fork(spec):
    if pid := os.fork():
        return pid
    follow(spec)


def forked_group(parallel, kind="cpu", memory=None):
    """Call it in a process that has no other thread yet."""
    devices = tuple(f"cuda:{rank}" if kind == "cuda" else "cpu" for rank in range(parallel.devices))
    return DeviceGroup(GroupOptions(parallel, devices, memory=memory), _fork)
