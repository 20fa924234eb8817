"""The child of `DriverProcess`: a Ray driver that makes and runs fleets as its parent asks."""

import functools
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import IO, Any

from swarm.coordinator.interfaces import Fleet
from swarm.errors import SwarmError
from swarm.fleet.driver_process import FleetFacts, Reply, Request
from swarm.fleet.source import RayFleets
from swarm.logs import catch_unhandled, log_exception, name_process


class _Replies:
    """Sends the replies to one request. It is also the `FleetListener` of the fleet that the request starts."""

    _lock = threading.Lock()

    def __init__(self, pipe: IO[bytes], number: int) -> None:
        self._pipe = pipe
        self._number = number

    def send(self, kind: str, *arguments: Any) -> None:
        with self._lock, suppress(OSError):
            self._pipe.write(pickle.dumps(Reply(self._number, kind, arguments)))
            self._pipe.flush()

    def send_error(self, error: Exception) -> None:
        is_explained = isinstance(error, SwarmError)
        self.send("error", error if is_explained else SwarmError(log_exception(error, "managing the workers")))

    def started(self, worker: str) -> None:
        self.send("started", worker)

    def draining(self, worker: str) -> None:
        self.send("draining", worker)

    def died(self, worker: str, cause: str) -> None:
        self.send("died", worker, cause)

    def failed(self, error: SwarmError) -> None:
        self.send("failed", error)


class _Driver:
    def __init__(self, source: RayFleets) -> None:
        self._source = source
        self.fleets: dict[int, Fleet] = {}  # Those that have not been stopped.

    def answer(self, request: Request, replies: _Replies) -> None:
        try:
            replies.send("result", self._call(request, replies))
        except Exception as error:
            replies.send_error(error)

    def _call(self, request: Request, replies: _Replies) -> Any:
        if request.fleet is not None:
            fleet = self.fleets.pop(request.fleet) if request.method == "stop" else self.fleets[request.fleet]
            listener = [replies] if request.method == "start" else []
            return getattr(fleet, request.method)(*request.arguments, *listener)
        result = getattr(self._source, request.method)(*request.arguments, functools.partial(replies.send, "notice"))
        if request.method == "for_training":
            settings, fleet = result
            return settings, self._keep(request.number, fleet)
        return self._keep(request.number, result) if request.method == "for_serving" else result

    def _keep(self, number: int, fleet: Fleet) -> FleetFacts:
        self.fleets[number] = fleet
        return FleetFacts(number, fleet.minimum, fleet.maximum, fleet.head)


def _next_request(pipe: IO[bytes]) -> Request | None:
    try:
        request: Request | None = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None
    return request


def main() -> None:
    # Ray's processes must not inherit the pipes.
    requests = os.fdopen(os.dup(0), "rb")
    pipe = os.fdopen(int(sys.argv[1]), "wb")
    os.set_inheritable(pipe.fileno(), False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # A batch scheduler signals every process. The parent decides.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    name_process("fleet")
    catch_unhandled()
    # A call may wait long for nodes, and this thread must see the parent's end meanwhile.
    calls = ThreadPoolExecutor(1)
    with closing(RayFleets()) as source:
        driver = _Driver(source)
        while request := _next_request(requests):
            replies = _Replies(pipe, request.number)
            try:
                source.connect()  # A private cluster ends with the thread that started it.
            except Exception as error:
                replies.send_error(error)
                continue
            calls.submit(driver.answer, request, replies)
        for fleet in list(driver.fleets.values()):
            fleet.stop(keep_workers=True)  # The parent died, and the next coordinator may adopt them.
    os._exit(0)


if __name__ == "__main__":
    main()
