"""A worker inside a Ray actor."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import ray

from swarm.fleet.preemption import await_notice, drain_node, notice_reader
from swarm.logs import catch_unhandled
from swarm.settings.parallel import Parallel

_LAST_WORDS_SECONDS = 3.0  # The fleet has this long to ask a broken worker why.


@dataclass(frozen=True)
class ActorOptions:
    """What the fleet tells each actor at its start."""

    run: str
    environment: dict[str, str]
    threads: int | None  # None means an equal share of the node's cores for each device.
    memory: int | None
    parallel: Parallel
    most_devices: int  # The fleet's workers have at most this many between them.
    cpus: float  # Ray sets this many aside for each device.
    gpus: float  # Each device is this share of a GPU. It is 0 on CPUs.
    orphan_seconds: float
    max_blocks: int | None
    start_seconds: float
    activation_share: float


class WorkerActor:
    """Hosts one worker. It ends its own process, and a group's other ranks, so a detached one needs no cleaning up."""

    def __init__(self, id: str, invite: str, generation: int, options: ActorOptions) -> None:
        os.environ.update(options.environment)  # This must come before the libraries read it.
        gc.set_threshold(50_000)  # This speeds up the imports, and the worker puts it back.
        catch_unhandled()
        from swarm.worker.device import find_device
        from swarm.worker.group.device_group import DeviceGroup
        from swarm.worker.group.rank import GroupOptions
        from swarm.worker.worker import Worker, WorkerOptions

        self._run = options.run
        self._generation = generation
        self._node = ray.get_runtime_context().get_node_id()
        self._handle = ray.get_runtime_context().current_actor
        neighbours, cores = self._share_of_node(options)
        device = find_device(options.memory, neighbours, "cuda" if options.gpus else "cpu", options.gpus)
        threads = options.threads or max(1, cores // neighbours)
        group = None
        if options.parallel.devices > 1:  # Ray shows the actor only its own GPUs.
            ranks = tuple(f"cuda:{rank}" if options.gpus else "cpu" for rank in range(options.parallel.devices))
            cap = None if options.gpus else options.memory  # On the fleet's GPUs it is only a budget.
            group = DeviceGroup(
                GroupOptions(options.parallel, ranks, threads, cap, options.start_seconds, options.activation_share)
            )
        worker_options = WorkerOptions(
            threads, options.max_blocks, options.orphan_seconds, node=self._node, group=group
        )
        self._worker = Worker(invite, device, worker_options, id)
        if has_notice := notice_reader():
            threading.Thread(target=self._drain_on_notice, args=(has_notice,), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: self._worker.drain())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # A private cluster's processes inherit a block.
        signal.signal(signal.SIGUSR2, lambda *_: self._leave_node())  # `swarm drain` sends this.
        self._worker.start()
        threading.Thread(target=self._exit_when_done, daemon=True).start()

    def _share_of_node(self, options: ActorOptions) -> tuple[int, int]:
        """Return how many of the fleet's devices the node may come to have, and its cores."""
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node)
        cores = int(resources.get("CPU", 0)) or int(ray._private.utils.get_num_cpus())
        if options.gpus:
            room = resources["GPU"] * int(1 / options.gpus)
        else:
            room = cores / options.cpus if options.cpus else options.most_devices
        return max(1, min(int(room), options.most_devices)), cores

    def _drain_on_notice(self, has_notice: Callable[[], bool]) -> None:
        await_notice(has_notice)
        self._leave_node()

    def _leave_node(self) -> None:
        self._worker.drain()
        drain_node(self._node)

    def _exit_when_done(self) -> None:
        self._worker.wait()
        if self._worker.failure:
            time.sleep(_LAST_WORDS_SECONDS)
        try:
            ray.kill(self._handle)  # Ray then takes the exit for an intended one.
            time.sleep(_LAST_WORDS_SECONDS)
        finally:
            os._exit(0)

    def status(self, seconds: float = 0.0) -> tuple[str, str]:
        """The node, and why the worker broke if it did. Outside a call, Ray wakes this thread 100 times a second."""
        self._worker.wait(seconds)
        return self._node, self._worker.failure

    def attach(self, invite: str, generation: int, run: str) -> None:
        """Another run means another model, or an output that was emptied and used again."""
        if generation > self._generation or run != self._run:
            self._run = run
            self._generation = generation
            self._worker.registration.redirect(invite)
