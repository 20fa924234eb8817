"""Fleets whose Ray driver is a child process, so that Ray never enters the process of a user's script.

That process may have a Ray cluster of its own, before or after. `driver_main` is the child. The two exchange pickles
over its standard input and a pipe for the replies, which nobody else can reach.
"""

import itertools
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from swarm.coordinator.interfaces import Fleet, FleetListener
from swarm.errors import InputError, SwarmError
from swarm.logs import log_exception
from swarm.scheduling.worker_kinds import ClusterOffer
from swarm.settings import ServeSettings, TrainSettings

Notify = Callable[[str], None]
_EXIT_SECONDS = 30.0


class Request(NamedTuple):
    """A call that the child is to make. Its number also names the fleet or the listener that it gives rise to."""

    number: int
    fleet: int | None  # Without one, it is a call of the `FleetSource`.
    method: str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    """The outcome of a request, or a call of the listener or of the `notify` that came with it."""

    number: int
    kind: str  # "result", "error", "notice" or the name of a listener's method.
    arguments: tuple[Any, ...]


class FleetFacts(NamedTuple):
    """The attributes of a `Fleet`."""

    number: int
    minimum: int
    maximum: int
    head: str | None


class _Call(Future[Any]):
    """The outcome of a request. The thread that waits for it gives its notices, as only that one may show them."""

    def __init__(self, notify: Notify) -> None:
        super().__init__()
        self._notify = notify
        self._notices: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.add_done_callback(lambda _: self._notices.put(None))

    def notice(self, text: str) -> None:
        """A fleet may give notices long after the call that made it."""
        if self.done():
            self._notify(text)
        else:
            self._notices.put(text)

    def wait(self) -> Any:
        for text in iter(self._notices.get, None):
            self._notify(text)
        return self.result()


def _joined_cluster() -> str | None:
    """Return the address of the cluster that the user has connected to, unless their `ray.init` started it."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    if ray.util.client.ray.is_connected():
        raise InputError("a Ray Client cannot train: run the script on a node of that cluster, or as a Ray job")
    node = ray._private.worker._global_node
    return None if node is None or node.is_head() else str(node.gcs_address)


class DriverProcess:
    """A `FleetSource`. The child starts with the first call, and ends when this process does at the latest."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pending: dict[int, Future[Any]] = {}
        self._notifiers: dict[int, Notify] = {}
        self._listeners: dict[int, FleetListener] = {}
        self._error: SwarmError | None = None  # This is set once the child has ended.

    def for_training(self, settings: TrainSettings, run: str, notify: Notify) -> tuple[TrainSettings, Fleet]:
        settings, facts = self.request(None, "for_training", settings, run, notify=notify).wait()
        return settings, _RemoteFleet(self, facts)

    def usable_nodes(self, settings: TrainSettings, notify: Notify) -> ClusterOffer:
        offer: ClusterOffer = self.request(None, "usable_nodes", settings, notify=notify).wait()
        return offer

    def best_precision(self, settings: ServeSettings, notify: Notify) -> str:
        return str(self.request(None, "best_precision", settings, notify=notify).wait())

    def for_serving(self, settings: ServeSettings, model: str, swarm: str, notify: Notify) -> Fleet:
        return _RemoteFleet(self, self.request(None, "for_serving", settings, model, swarm, notify=notify).wait())

    def request(
        self,
        fleet: int | None,
        method: str,
        *arguments: Any,
        notify: Notify | None = None,
        listener: FleetListener | None = None,
    ) -> _Call:
        outcome = _Call(notify or (lambda _: None))
        with self._lock:
            if self._error:
                outcome.set_exception(self._error)
                return outcome
            self._process = process = self._process or self._start()
            number = next(self._numbers)
            self._pending[number] = outcome
            if notify:
                self._notifiers[number] = outcome.notice
            if listener:
                self._listeners[number] = listener
            assert process.stdin
            with suppress(OSError, ValueError):  # The reader fails the request when it sees the child's end.
                process.stdin.write(pickle.dumps(Request(number, fleet, method, arguments)))
                process.stdin.flush()
        return outcome

    def _start(self) -> subprocess.Popen[bytes]:
        quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}
        # Workers on this machine can then import whatever the caller can, such as a loss beside a notebook.
        environment = quiet | os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if address := _joined_cluster():
            environment["RAY_ADDRESS"] = address
        # Python may print before any of the child's code runs, so the replies cannot share its standard output.
        reading, writing = os.pipe()
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "swarm.fleet.driver_main", str(writing)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[writing],
                env=environment,
                process_group=0,  # A terminal or a notebook interrupts the whole of the caller's group.
            )
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        threading.Thread(target=self._read, args=(process, reading), name="fleet", daemon=True).start()
        return process

    def _read(self, process: subprocess.Popen[bytes], pipe: int) -> None:
        try:
            with os.fdopen(pipe, "rb") as replies:
                while True:
                    self._on_reply(pickle.load(replies))
        except (EOFError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            problem = "stopped answering" if process.returncode is None else f"ended with status {process.returncode}"
        except Exception as unexpected:
            problem = f"gave a reply that cannot be used: {log_exception(unexpected, 'managing the workers')}"
        error = SwarmError(f"the process that manages the workers {problem}")
        with self._lock:
            self._error = error
        for outcome in self._pending.values():
            outcome.set_exception(error)
        for listener in self._listeners.values():
            listener.failed(error)

    def _on_reply(self, reply: Reply) -> None:
        if reply.kind == "result":
            self._pending.pop(reply.number).set_result(*reply.arguments)
        elif reply.kind == "error":
            self._pending.pop(reply.number).set_exception(*reply.arguments)
        elif reply.kind == "notice":
            self._notifiers[reply.number](*reply.arguments)
        else:
            getattr(self._listeners[reply.number], reply.kind)(*reply.arguments)

    def close(self) -> None:
        """End the child, and with it a private cluster."""
        if self._process is None:
            return
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(pickle.dumps(None))  # A fork of this process may hold the pipe open.
            self._process.stdin.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


class _RemoteFleet:
    def __init__(self, driver: DriverProcess, facts: FleetFacts) -> None:
        self._driver = driver
        self._number, self.minimum, self.maximum, self.head = facts

    def start(self, invite: str, generation: int, listener: FleetListener) -> list[str]:
        return list(self._driver.request(self._number, "start", invite, generation, listener=listener).result())

    def discard(self, worker: str) -> None:
        self._driver.request(self._number, "discard", worker)

    def resize(self, count: int, keep: Collection[str]) -> None:
        self._driver.request(self._number, "resize", count, list(keep))

    def stop(self, keep_workers: bool) -> None:
        with suppress(SwarmError, TimeoutError):  # Actors that lose their coordinator end by themselves.
            self._driver.request(self._number, "stop", keep_workers).result(_EXIT_SECONDS)
