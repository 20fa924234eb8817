"""A volunteer's worker process. `worker_process.py` describes how it talks to `swarm join`."""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swarm import logs
from swarm.cli.signals import on_stop_signals
from swarm.cli.volunteer.worker_process import DRAIN, WorkerProcessOptions
from swarm.coordinator.events import make_event
from swarm.errors import InputError, SwarmError
from swarm.settings.parallel import ONE_DEVICE, Parallel
from swarm.settings.parsing import parse_parallel
from swarm.settings.serve import HOST_NEEDS_CUDA, NOT_IN_GROUPS
from swarm.terminal.display import Event, display

if TYPE_CHECKING:
    import torch

    from swarm.worker.group.device_group import DeviceGroup
    from swarm.worker.group.follower import FollowerSpec
    from swarm.worker.group.rank import GroupOptions
    from swarm.worker.worker import Worker

_POLL_SECONDS = 0.25
_CONTRIBUTION_SECONDS = 10.0
Show = Callable[[Event], None]


class _Orders:
    """What the supervisor has asked for. A signal to the whole process group asks for a hand-over too."""

    def __init__(self) -> None:
        self.device_index: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.should_drain = False
        # On Windows, a blocked read of standard input itself would hold up the loading of libraries.
        descriptor = os.dup(0)
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), 0)
        on_stop_signals(self._on_signal)
        threading.Thread(target=self._read, args=(descriptor,), name="orders", daemon=True).start()

    def _on_signal(self, _number: int) -> None:
        self.should_drain = True

    def _read(self, descriptor: int) -> None:
        with open(descriptor) as lines:
            for line in lines:
                if line.strip() == DRAIN:
                    self.should_drain = True
                else:
                    self.device_index.put(int(line))
        os._exit(0)


def run_worker(invite: str, options: WorkerProcessOptions) -> None:
    """Work until the swarm lets the worker go. An error is reported to the supervisor, which shows it."""
    orders = _Orders()
    with display(as_json=True) as show:
        try:
            parallel = parse_parallel(options.parallel) if options.parallel else ONE_DEVICE
            machine = describe_machine(options.device, parallel)
            show(machine)
            index = orders.device_index.get()
            _work(invite, options, parallel, machine["devices"][index]["ranks"], index, orders, show)
        except (SwarmError, OSError) as error:
            from swarm.wire.coordinator_channel import NoAnswer

            kind = "other"
            if isinstance(error, InputError):
                kind = "input"
            elif isinstance(error, NoAnswer):
                kind = "unreachable"
            show(make_event("failed", kind=kind, text=logs.log_exception(error, "running the command")))


def describe_machine(device: str | None, parallel: Parallel = ONE_DEVICE) -> Event:
    """Return the event that lists each worker's devices, with a warning if a GPU is left out by mistake."""
    from swarm.worker.device import find_unused_gpu
    from swarm.worker.resource_limits import choose_groups

    warnings = []
    # Somebody with an NVIDIA card means to lend it, unless they name another device.
    if unused := find_unused_gpu():
        if device is None:
            warnings.append(f"warning: only the CPU is lent, not the GPU. {unused.cause}; {unused.remedy}")
        elif device.startswith("cuda"):
            raise InputError(f"--device {device}: {unused.cause}; {unused.remedy}")
    groups, left_over = choose_groups(device, parallel)
    if left_over:
        warnings.append(f"warning: too few for a group with {parallel}, so not lent: {', '.join(map(str, left_over))}")
    devices = []
    for ranks in groups:
        distinct = list(dict.fromkeys(ranks))
        name = "+".join(map(str, distinct))
        devices.append({"name": name, "ranks": list(map(str, ranks)), "uuids": list(map(_uuid, distinct))})
    return make_event("machine", pid=os.getpid(), devices=devices, warnings=warnings)


def _uuid(device: "torch.device") -> str | None:
    """NVML numbers the cards in another order than CUDA may, so they are matched by UUID."""
    import torch

    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None) if device.type == "cuda" else None
    return uuid and f"GPU-{uuid}"


def _start_group(options: "GroupOptions", show: Show) -> "DeviceGroup":
    """The supervisor hears of each rank before it takes its card, or it would step aside for it."""
    from swarm.worker.group.device_group import DeviceGroup, start_follower

    def start(spec: "FollowerSpec") -> int:
        pid = start_follower(spec)
        show(make_event("rank", rank=spec.rank, pid=pid))
        return pid

    return DeviceGroup(options, start)


def _work(
    invite: str,
    options: WorkerProcessOptions,
    parallel: Parallel,
    ranks: list[str],
    index: int,
    orders: _Orders,
    show: Show,
) -> None:
    from swarm.storage.download_cache import DownloadCache
    from swarm.wire.degrees import group_fields
    from swarm.worker.group.rank import GroupOptions
    from swarm.worker.resource_limits import ResourceLimits
    from swarm.worker.worker import Worker, WorkerOptions

    if options.offload and len(ranks) > 1:
        raise InputError(NOT_IN_GROUPS)
    if options.offload == "host" and not ranks[0].startswith("cuda"):
        raise InputError(HOST_NEEDS_CUDA)
    limits = ResourceLimits(ranks[0], options.memory, len(ranks))
    threads = options.threads or limits.threads
    group = None
    if len(ranks) > 1:
        group = _start_group(GroupOptions(parallel, tuple(ranks), threads, options.memory), show)
    worker_options = WorkerOptions(
        threads,
        options.max_blocks,
        port=options.port and options.port + index,
        offload=options.offload,
        cache=DownloadCache(Path(options.cache) if options.cache else None, options.cache_size),
        allowed_losses=tuple(options.allowed_losses),
        group=group,
    )
    worker = Worker(invite, limits.device, worker_options, notify=lambda text: show(make_event("notice", text=text)))
    device = group.described(limits.device) if group else limits.device
    reporter = _WorkerReporter(worker, {"device": device.name, **group_fields(parallel)}, show)
    worker.start()
    is_over = False
    while not is_over:
        if orders.should_drain:
            worker.drain()
        is_over = worker.wait(_POLL_SECONDS)
        limits.enforce(group.processes if group else ())
        reporter.report(is_over)
    if worker.error:
        raise worker.error


class _WorkerReporter:
    """Shows each change of a worker's state, and its contribution from time to time."""

    def __init__(self, worker: "Worker", devices: dict[str, Any], show: Show) -> None:
        self._worker = worker
        self._show = show
        self._where = {"host": socket.gethostname(), "pid": os.getpid(), **devices}
        self._shown: Any = None
        self._counted = (0, 0)
        self._counted_at = 0.0

    def report(self, is_over: bool) -> None:
        worker = self._worker
        id = worker.registration.id
        state = "left" if is_over else worker.state
        blocks, tokens = worker.holding()
        is_changed = bool(state and id) and self._shown != (state, blocks)
        is_count_due = is_changed or time.monotonic() - self._counted_at > _CONTRIBUTION_SECONDS
        counts = (tokens, worker.fetched)
        if is_count_due and counts != self._counted:
            self._counted = counts
            self._counted_at = time.monotonic()
            self._show(make_event("contribution", worker=id, tokens=tokens, fetched_bytes=counts[1]))
        if is_changed:
            self._shown = (state, blocks)
            spans = [] if is_over else [list(span) for span in blocks]
            reason = worker.registration.farewell
            self._show(make_event("worker", worker=id, state=state, **self._where, blocks=spans, reason=reason))
