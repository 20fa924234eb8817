"""The stand-in's state in this process: its properties, its counters and the work that it has not finished."""

import os
import threading
import uuid
import warnings
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

_major, _minor = os.environ.get("SWARM_STAND_IN_CAPABILITY", "8.0").split(".")
# A test may set any of these.
properties = SimpleNamespace(
    name="Stand-in CUDA device",
    major=int(_major),
    minor=int(_minor),
    total_memory=int(os.environ.get("SWARM_STAND_IN_MEMORY", 2 << 30)),
    uuid=uuid.UUID(os.environ.get("SWARM_STAND_IN_UUID", "0" * 32)),
    multi_processor_count=108,
    clock_rate=1_410_000,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
    memory_fraction=1.0,  # The stand-in records this limit and does not enforce it.
    sync_debug_mode=0,
    sticky_error=None,  # While this has a text, every launch and sync raises it, as after an illegal access.
)

_counters = []
_capture = threading.local()
_downloads = []
_downloads_lock = threading.Lock()


@contextmanager
def counting():
    """Yield a counter of what every thread asks of the device meanwhile.

    Work: `launches` (also by name, as `launch:mm`), `casts`, `uploads`, `downloads`, `upload_bytes`, `download_bytes`
    and `graph_replays`. Syncs: `device_syncs`, `stream_syncs`, `blocking_reads` (`.item()`, a shape that depends on
    data, a blocking download), `blocking_uploads` and `event_waits`.
    """
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def syncs(counter):
    """Return how often the host waited for the device, in any way."""
    kinds = ("device_syncs", "stream_syncs", "blocking_reads", "blocking_uploads", "event_waits")
    return sum(counter[kind] for kind in kinds)


def count(kind, amount=1):
    for counter in _counters:
        counter[kind] += amount


def _raise_if_broken():
    if properties.sticky_error:
        raise RuntimeError(f"CUDA error: {properties.sticky_error}")


def captured_kernels():
    """Return the list that this thread's kernels are captured into, or None."""
    return getattr(_capture, "kernels", None)


@contextmanager
def capturing(kernels):
    _capture.kernels = kernels
    try:
        yield
    finally:
        _capture.kernels = None


def launch(name, repeat):
    """Note a kernel that has run. `repeat` runs it again on the same memory."""
    _raise_if_broken()
    count("launches")
    count(f"launch:{name}")
    if captured_kernels() is not None:
        captured_kernels().append(repeat)


def sync(kind):
    _raise_if_broken()
    if captured_kernels() is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if properties.sync_debug_mode in (1, "warn"):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
    count(kind)
    finish_downloads()


def start_download(target, values):
    """The target holds rubbish until something waits for the device, so a missing wait shows."""
    with _downloads_lock:
        _downloads.append((target.data, values.clone()))
        target.data.fill_(float("nan") if target.is_floating_point() else 113)


def finish_downloads():
    import torch

    with _downloads_lock, torch.inference_mode():
        for target, values in _downloads:
            target.copy_(values)
        _downloads.clear()
