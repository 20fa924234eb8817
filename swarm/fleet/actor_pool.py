"""Keeping a swarm's actors alive: adopting survivors, replacing the lost, and passing on drain notices."""

import functools
import hashlib
import queue
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from swarm.coordinator.interfaces import FleetListener
from swarm.errors import RANK_OUT_OF_MEMORY, InputError, SwarmError
from swarm.fleet.actor import ActorOptions, WorkerActor
from swarm.fleet.cluster import RayCluster
from swarm.fleet.node_selection import Selector
from swarm.fleet.resources import (
    ClusterResources,
    discover_resources,
    failed_launches,
    gpu_share,
    is_on_own_disk,
    node_labels,
    node_selector,
)
from swarm.fleet.sizing import fleet_slots, require_gpus, usual_count
from swarm.logs import log_exception
from swarm.precision import FP8_NEEDS, device_precision
from swarm.scheduling.worker_kinds import ClusterOffer
from swarm.settings import ServeSettings, TrainSettings
from swarm.settings.parallel import WorkerKind

_POLL_SECONDS = 0.5
# With one heap, what a reduce receives reuses the memory of freed activations. Huge pages fault in far faster.
_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "THP_MEM_ALLOC_ENABLE": "1"}
_STATUS_SECONDS = 3.0  # An actor may take this long to answer, and so to hear of a new coordinator.
_STOP_SECONDS = 10.0
_REVIEW_SECONDS = 2.0  # While actors wait for nodes, their selectors are reviewed this often.
_RAY_OUTAGE_SECONDS = 120.0
_FAILED_START_MEMORY_SECONDS = 1800.0


@dataclass
class _ActorRecord:
    actor: Any
    status: Any  # This is the pending answer to `status`.
    kind: WorkerKind | None  # It is None for a survivor that the fleet has no place for.
    selectors: list[Selector] = field(default_factory=list)
    node: str = ""
    is_draining: bool = False


def training_fleet(
    cluster: RayCluster, settings: TrainSettings, run: str, notify: Callable[[str], None] = print
) -> tuple[TrainSettings, "RayFleet"]:
    """Return the settings, with the precision fixed if the cluster decides that, and a fleet for the run of this id."""
    has_own_workers = settings.workers is None or settings.workers.max > 0
    found = discover_resources(cluster, settings, notify, has_own_workers and settings.precision == "auto")
    if settings.precision == "fp8" and not found.has_gpus and has_own_workers:
        raise InputError(f"{FP8_NEEDS}, and there is no GPU here; use bf16 or fp32")
    # On several nodes the precision is fixed now, so that a node which lacks it gets no worker.
    if settings.precision == "auto" and (found.old_gpus or (found.has_gpus and found.is_spread)):
        precision = device_precision(found.has_gpus, has_bf16=not found.old_gpus)
        settings = settings.model_copy(update={"precision": precision})
        if found.old_gpus:
            notify(f"training in {precision}, because {' and '.join(found.old_gpus)} GPUs may join and have no bf16")
    if found.is_spread and is_on_own_disk(settings.output):
        notify(
            f"warning: output {settings.output} is on this node's own disk. Workers on other nodes would write their "
            "shards to theirs, and no checkpoint would be whole: use a bucket, or a folder that every node mounts"
        )
    if settings.workers:
        workers = settings.workers.min, settings.workers.max
    else:
        usual = usual_count(found, settings, 1 if settings.stages == "auto" else settings.stages)
        workers = usual, usual
        if found.is_spread:
            notify(f"the run takes {usual} worker(s); `workers: {{min, max}}` lets it grow with the cluster")
    return settings, RayFleet(cluster, found, settings, workers, run, settings.output, notify)


def usable_nodes(cluster: RayCluster, settings: TrainSettings, notify: Callable[[str], None] = print) -> ClusterOffer:
    """Return the nodes that a run's workers may use, for the planner to choose their degrees."""
    found = discover_resources(
        cluster, settings, notify, needs_gpu_type=settings.workers is None or settings.workers.max > 0
    )
    precision = device_precision(found.has_gpus, has_bf16=not found.old_gpus)
    return ClusterOffer(list(found.nodes), found.has_gpus, precision, cluster.is_private)


def best_precision(cluster: RayCluster, settings: ServeSettings, notify: Callable[[str], None] = print) -> str:
    """Return the precision that the devices for serving are best at."""
    found = discover_resources(cluster, settings, notify, settings.precision == "auto")
    return device_precision(found.has_gpus, has_bf16=not found.old_gpus)


def serving_fleet(
    cluster: RayCluster, settings: ServeSettings, model: str, swarm: str, notify: Callable[[str], None] = print
) -> "RayFleet":
    """Return a fleet for the model of this id, whose precision is chosen."""
    found = discover_resources(cluster, settings, notify)
    workers = settings.workers or usual_count(found, settings, 1)
    bounds = workers, settings.max_workers or workers
    return RayFleet(cluster, found, settings, bounds, model, swarm, notify)


class RayFleet:
    """Actors are detached, in a namespace named after `subject`, where the next coordinator finds them."""

    def __init__(
        self,
        cluster: RayCluster,
        found: ClusterResources,
        settings: TrainSettings | ServeSettings,
        workers: tuple[int, int],
        run: str,
        subject: str,
        notify: Callable[[str], None] = print,
    ) -> None:
        self.minimum, self.maximum = workers
        # A run takes all the workers that it can get. A served model has the fewest until `resize` asks for more.
        is_serving = isinstance(settings, ServeSettings)
        self._wanted = self.minimum if is_serving else self.maximum
        self._selector = None if cluster.is_private else node_selector(found, settings.precision, notify)
        self._review_at = 0.0
        self.head = None if cluster.is_private else ray.get_runtime_context().gcs_address
        self._run = run
        self._nodes = found.nodes
        self._slots = fleet_slots(found, settings, self.maximum)  # The fleet has the first `_wanted` of these.
        self._kinds = set(self._slots)
        needed = self._slots if is_serving else self._slots[: self.minimum]
        if cluster.is_private and found.has_gpus and any(kind.devices > 1 for kind in needed):
            require_gpus(found, needed)
        threads = None if settings.threads == "auto" else settings.threads
        self._options = functools.partial(
            ActorOptions,
            run=run,
            environment=cluster.environment,
            threads=threads,
            memory=settings.memory,
            most_devices=sum(kind.devices for kind in self._slots),
            cpus=0 if cluster.is_private or found.has_gpus else threads or 1,
            gpus=gpu_share(found, settings, len(needed), cluster.is_private),
            start_seconds=settings.timeouts.start,
            orphan_seconds=settings.timeouts.orphan,
            max_blocks=settings.max_blocks if isinstance(settings, ServeSettings) else None,
        )
        self._namespace = "swarm-" + hashlib.sha256(subject.encode()).hexdigest()[:16]
        self._actors: dict[str, _ActorRecord] = {}
        self._discarded: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._resizes: queue.SimpleQueue[tuple[int, Collection[str]]] = queue.SimpleQueue()
        self._failed_starts: list[float] = []  # At these times workers were discarded, or failed to start.
        self._out_of_memory = Counter[WorkerKind | None]()  # One device adapts by itself, but a group ends.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fleet", daemon=True)

    def start(self, invite: str, generation: int, listener: FleetListener) -> list[str]:
        self._coordinator = (invite, generation)
        self._listener = listener
        found = []
        for entry in ray.util.list_named_actors(all_namespaces=True):
            if entry["namespace"] == self._namespace:
                with suppress(ValueError):  # It has just ended.
                    actor = ray.get_actor(entry["name"], self._namespace)
                    state = ray._private.state.actors(actor._actor_id.hex())
                    if state.get("State") == "ALIVE":
                        found.append((state["StartTime"], entry["name"], actor))
                    else:
                        ray.kill(actor)  # It never got a node, so it has nothing to bring.
        free = list(self._slots)
        for _, name, actor in sorted(found):  # If there are too many, the youngest drain: they may hold nothing yet.
            id = name.partition(" ")[0]
            kind = next((kind for kind in free if _actor_name(id, kind) == name), None)
            if kind:
                free.remove(kind)
            actor.attach.remote(*self._coordinator, self._run)
            self._actors[id] = _ActorRecord(actor, actor.status.remote(), kind, is_draining=kind is None)
        survivors = list(self._actors)
        self._wanted = max(self._wanted, len(self._slots) - len(free))
        self._thread.start()
        return survivors

    def discard(self, worker: str) -> None:
        self._discarded.put(worker)

    def resize(self, count: int, keep: Collection[str]) -> None:
        self._resizes.put((count, keep))

    def stop(self, keep_workers: bool) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)
        for record in list(self._actors.values()):
            if not (keep_workers and record.node):  # One that waits for a node would have the autoscaler buy it.
                ray.kill(record.actor)

    def _watch(self) -> None:
        answered_at = time.monotonic()
        while not self._stopping.is_set():
            try:
                self._reap()
                while not self._resizes.empty():
                    self._resize(*self._resizes.get())
                self._pass_on_drains()
                self._review_waiting()
                self._top_up()
                answered_at = time.monotonic()
            except Exception as error:
                if time.monotonic() - answered_at > _RAY_OUTAGE_SECONDS:
                    self._listener.failed(SwarmError(f"Ray does not answer: {log_exception(error, 'managing actors')}"))
                    return
            self._pause()

    def _pause(self) -> None:
        """Wait until an actor answers, so that it is asked again at once."""
        self._stopping.wait(_POLL_SECONDS / 10)
        with suppress(Exception):
            if pending := [record.status for record in self._actors.values()]:
                ray.wait(pending, timeout=_POLL_SECONDS)

    def _resize(self, count: int, keep: Collection[str]) -> None:
        """Actors that wait for a node go first, which withdraws their demand from Ray's autoscaler."""
        self._wanted = count
        staying = [id for id, record in self._actors.items() if not record.is_draining]
        spare = sorted((id for id in staying if id not in keep), key=lambda id: bool(self._actors[id].node))
        for id in spare[: max(0, len(staying) - count)]:
            if self._actors[id].node:
                self._actors[id].is_draining = True
            else:
                ray.kill(self._actors.pop(id).actor)

    def _review_waiting(self) -> None:
        """Withdraw the actors that wait for the wrong nodes, as a selector cannot be changed. Others replace them."""
        waiting = {id: record for id, record in self._actors.items() if record.selectors and not record.node}
        is_complete = not waiting and not self._missing()
        if not self._selector or is_complete or time.monotonic() < self._review_at:
            return
        self._review_at = time.monotonic() + _REVIEW_SECONDS
        self._selector.note_nodes(node_labels())
        self._selector.note_failed_launches(failed_launches())
        selectors = {kind: self._selectors(kind) for kind in self._kinds}
        for id, record in waiting.items():
            if record.kind and record.selectors != selectors[record.kind] and not _has_process(record.actor):
                ray.kill(record.actor)
                del self._actors[id]

    def _top_up(self) -> None:
        """Start the missing actors, more and more slowly while they turn out useless, as on a broken node."""
        now = time.monotonic()
        self._failed_starts = [at for at in self._failed_starts if now - at < _FAILED_START_MEMORY_SECONDS]
        if self._failed_starts:
            delay = 2 ** min(8, len(self._failed_starts) // self._wanted) - 2
            if now < self._failed_starts[-1] + delay:
                return
        missing = self._missing()
        # Smaller workers wait for the next round, or they could take a device from each node before a group does.
        devices = max((kind.devices for kind in missing), default=0)
        for kind in missing:
            if kind.devices == devices:
                self._add(kind)

    def _missing(self) -> list[WorkerKind]:
        missing = Counter(self._slots[: self._wanted])
        missing.subtract(record.kind for record in self._actors.values() if record.kind and not record.is_draining)
        return list(missing.elements())

    def _selectors(self, kind: WorkerKind) -> list[Selector]:
        if self._selector is None:
            return [{}]
        larger = [other for other in self._kinds if other.devices > kind.devices]
        reserved = [node.id for node in self._nodes if node.id and any(map(node.holds, larger))] if larger else []
        return self._selector.selectors(kind.node_type, reserved)

    def _add(self, kind: WorkerKind) -> None:
        id = f"w-{secrets.token_hex(4)}"
        selectors = self._selectors(kind)
        options = self._options(parallel=kind.degrees, activation_share=0.5 ** self._out_of_memory[kind])
        actor_class = _RemoteWorker.options(
            name=_actor_name(id, kind),
            namespace=self._namespace,
            lifetime="detached",
            runtime_env={"env_vars": _ALLOCATOR},
            num_cpus=kind.devices * options.cpus,
            num_gpus=kind.devices * options.gpus,
            scheduling_strategy="SPREAD",
            label_selector=selectors[0],
            fallback_strategy=[{"label_selector": selector} for selector in selectors[1:]],
        )
        actor = actor_class.remote(id, *self._coordinator, options)
        self._actors[id] = _ActorRecord(actor, actor.status.remote(), kind, selectors)

    def _reap(self) -> None:
        while not self._discarded.empty():
            self._remove(self._discarded.get(), "it was given up on", is_failed_start=True)
        pending = {record.status: id for id, record in self._actors.items()}
        answered, _ = ray.wait(list(pending), num_returns=len(pending), timeout=0) if pending else ([], [])
        for answer in answered:
            self._read_status(pending[answer])

    def _read_status(self, id: str) -> None:
        record = self._actors[id]
        try:
            node, failure = ray.get(record.status)
        except ray.exceptions.ActorUnavailableError:
            # Ray cannot reach it just now; whether it works is the coordinator's to say
            node = record.node
            failure = ""
        except ray.exceptions.RayError as error:
            is_failed_start = getattr(error, "actor_init_failed", False)
            self._remove(
                id, str(error).strip().splitlines()[-1] if is_failed_start else "its process ended", is_failed_start
            )
            return
        if failure:
            self._out_of_memory[record.kind] += RANK_OUT_OF_MEMORY in failure
            self._remove(id, failure, is_failed_start=True)
            return
        if node and not record.node:
            self._listener.started(id)
        record.node, record.status = node, record.actor.status.remote(_STATUS_SECONDS)

    def _remove(self, id: str, cause: str, is_failed_start: bool) -> None:
        if record := self._actors.pop(id, None):
            if is_failed_start:
                self._failed_starts.append(time.monotonic())
            self._listener.died(id, cause)
            ray.kill(record.actor)

    def _pass_on_drains(self) -> None:
        """No signal reaches an actor whose node is to be reclaimed. Survivors without a place drain too."""
        reclaimed = ray._private.state.state.get_draining_nodes()
        for id, record in [item for item in self._actors.items() if item[1].node]:
            if record.node in reclaimed:
                record.is_draining = True
            if record.is_draining:
                self._listener.draining(id)


def _actor_name(id: str, kind: WorkerKind) -> str:
    """The name tells the next coordinator a survivor's kind."""
    degrees = str(kind.degrees) if kind.devices > 1 else None
    return " ".join(filter(None, [id, degrees, kind.node_type]))


def _has_process(actor: Any) -> bool:
    return bool(ray._private.state.actors(actor._actor_id.hex()).get("Pid"))


_RemoteWorker: Any = ray.remote(WorkerActor)
