"""What the planner assumes of a GPU that it knows only by name, and of the links within a node."""

import re
from typing import NamedTuple

USABLE = 0.9  # A worker plans with this share of a device's memory,
HOST_SHARE = 0.7  # and may offload to this share of its host's.
# Ranks are taken to sustain these bytes a second each way: half of an A100's NVLink, and a third of PCIe 4.0 x16.
NVLINK = 150e9
PCIE = 10e9
LOOPBACK = 1e9  # Ranks on a CPU talk over gloo.
THROUGH_LEADER = 2e9  # What a group exchanges with other workers passes through its first rank's host memory.


class GpuType(NamedTuple):
    memory: int
    tflops: float  # It sustains about this much in 16-bit training, a third to a half of its peak.
    link: float


# The names are Ray's. A name that stands for several sizes has the smallest.
GPU_TYPES = {
    "T4": GpuType(16 * 10**9, 20, PCIE),
    "V100": GpuType(16 * 10**9, 45, NVLINK),
    "L4": GpuType(24 * 10**9, 40, PCIE),
    "A10G": GpuType(24 * 10**9, 35, PCIE),
    "A10": GpuType(24 * 10**9, 45, PCIE),
    "A40": GpuType(48 * 10**9, 60, PCIE),
    "L40": GpuType(48 * 10**9, 70, PCIE),
    "L40S": GpuType(48 * 10**9, 130, PCIE),
    "A100": GpuType(40 * 10**9, 150, NVLINK),
    "A100-40G": GpuType(40 * 10**9, 150, NVLINK),
    "A100-80G": GpuType(80 * 10**9, 150, NVLINK),
    "H100": GpuType(80 * 10**9, 340, 1.5 * NVLINK),
    "H200": GpuType(141 * 10**9, 340, 1.5 * NVLINK),
    "B200": GpuType(180 * 10**9, 750, 3 * NVLINK),
}
UNKNOWN_GPU = GpuType(24 * 10**9, 40, PCIE)


def rank_link(device: str) -> float:
    """Return the bytes a second between the ranks of a group whose device has this name."""
    words = re.findall(r"[A-Z0-9]+", device.upper())
    if "CPU" in words:
        return LOOPBACK
    if "PCIE" in words:
        return PCIE
    return next((GPU_TYPES[word].link for word in words if word in GPU_TYPES), PCIE)
