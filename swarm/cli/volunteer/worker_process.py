"""The supervisor's handle on one worker's process. `worker_main.py` is the other end.

The child prints events, the first of which lists the machine's devices. It then reads a line with the index of its
device, and later perhaps the line `drain`. When its input ends, because the supervisor has died, it ends at once.
With `--parallel`, a device group stands for a device, and the child leads it.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from swarm.coordinator.events import Event
from swarm.errors import InputError, SwarmError

DRAIN = "drain"


@dataclass(frozen=True)
class WorkerProcessOptions:
    """The options of `swarm join` that a worker's process needs. Sizes are in bytes."""

    device: str | None
    memory: int | None
    max_blocks: int | None
    threads: int | None
    port: int
    cache: str | None
    cache_size: int
    offload: str = ""
    verbose: bool = False
    allowed_losses: Sequence[str] = ()
    parallel: str | None = None  # This is the text of --parallel.


class Unreachable(SwarmError):
    """The worker never got an answer from the swarm."""


def _command(options: WorkerProcessOptions) -> list[str]:
    # `-P` keeps the current folder's files from shadowing modules, unless this process was itself started with `-m`.
    is_module = getattr(sys.modules["__main__"], "__spec__", None) is not None
    flags = [] if is_module else ["-P"]
    return [sys.executable, *flags, "-m", "swarm", "join-worker", json.dumps(asdict(options))]


class WorkerProcess:
    """A child process, and what it has said of itself."""

    def __init__(self, invite: str, options: WorkerProcessOptions) -> None:
        environment = os.environ | {"SWARM_INVITE": invite}
        self._process = subprocess.Popen(
            _command(options), stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0
        )
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._failure: Event | None = None
        self._was_killed = False
        self.has_ended = False
        self.pid: int | None = None  # On Windows, the process that was started may only be a launcher.
        self._follower_pids: dict[int, int] = {}  # These are the processes of a group's other ranks, by rank.
        self.machine: Event | None = None  # It has the `devices`, and `warnings` about them.
        self.last_state: Event | None = None  # This is its latest `worker` event.
        threading.Thread(target=self._read, name="worker-output", daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        with open(self._process.stdout.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                with suppress(ValueError):  # A library may print before the child has taken over its output.
                    event: Any = json.loads(line)
                    if isinstance(event, dict) and "event" in event:
                        self._events.put(event)
        self._process.stdout.close()
        self._process.wait()
        self._events.put(None)

    def poll(self) -> list[Event]:
        """Return the new events that are for the user."""
        events = []
        while not self._events.empty():
            event = self._events.get()
            if event is None:
                self.has_ended = True
                self._close_input()
            elif event["event"] == "machine":
                self.machine = event
                self.pid = event["pid"]
            elif event["event"] == "rank":
                self._follower_pids[event["rank"]] = event["pid"]
            elif event["event"] == "failed":
                self._failure = event
            else:
                events.append(event)
                if event["event"] == "worker":
                    self.last_state = event
        return events

    def error(self) -> SwarmError | None:
        """Return what went wrong in a process that has ended."""
        status = self._process.returncode
        if self._failure:
            kinds = {"input": InputError, "unreachable": Unreachable}
            return kinds.get(self._failure["kind"], SwarmError)(self._failure["text"])
        if status == 0 or self._was_killed:
            return None
        return SwarmError(f"the worker's process ended with {'signal' if status < 0 else 'status'} {abs(status)}")

    def pid_of(self, rank: int) -> int | None:
        return self._follower_pids.get(rank) if rank else self.pid

    def start_on(self, device_index: int) -> None:
        self._send(str(device_index))

    def drain(self) -> None:
        self._send(DRAIN)

    def kill(self) -> None:
        self._was_killed = True
        self._close_input()
        self._process.kill()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # It has ended, which `poll` finds out.
            self._process.stdin.write(f"{line}\n".encode())

    def _close_input(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
