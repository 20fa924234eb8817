"""A device group as its leader sees it. The leader is rank 0, and is the process that speaks the protocol.

Every other rank, a follower, carries out the leader's calls in the order in which they were made. An error in a call on
any rank ends the whole group, since the others may wait for it in a collective.
"""

import dataclasses
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, NoReturn, TypeVar

import psutil

from swarm.errors import GROUP_FAILED, InputError, SwarmError
from swarm.model.parallel.mesh import Mesh
from swarm.scheduling.training.planning.hardware import USABLE
from swarm.settings import Timeouts
from swarm.worker.device import Device
from swarm.worker.group.channel import Channel, Encoded
from swarm.worker.group.follower import FollowerSpec
from swarm.worker.group.liveness import BEAT_SECONDS, Liveness, end_process
from swarm.worker.group.rank import RANK_KEY, GroupOptions, Rank, StateKey, explain_failure

S = TypeVar("S")
T = TypeVar("T")
_SILENT_SECONDS = 3 * BEAT_SECONDS
_SOCKET_BYTES = 4 << 20


def start_follower(spec: FollowerSpec) -> int:
    """Start a follower's process, and return its id. On Linux it ends with the thread that started it."""
    command = [sys.executable, "-P", "-m", "swarm.worker.group.follower", json.dumps(dataclasses.asdict(spec))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    descriptors = spec.calls, spec.liveness
    return subprocess.Popen(command, env=environment, pass_fds=descriptors, stdin=subprocess.DEVNULL, stdout=2).pid


class _Follower:
    def __init__(self, rank: int, patience: float, start: Callable[[FollowerSpec], int]) -> None:
        self.rank = rank
        calls, their_calls = socket.socketpair()
        beats, their_beats = socket.socketpair()
        with their_calls, their_beats:
            for end in (calls, their_calls):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            spec = FollowerSpec(rank, their_calls.fileno(), their_beats.fileno(), patience)
            self.process = psutil.Process(start(spec))
        self.channel = Channel(calls)
        self.liveness = Liveness(beats)


class DeviceGroup:
    """Starts the followers, waits until they have joined, and watches them from then on."""

    def __init__(self, options: GroupOptions, start: Callable[[FollowerSpec], int] = start_follower) -> None:
        if os.name != "posix":
            raise InputError("parallel: a worker with several devices needs Linux or macOS")
        self.parallel = options.parallel
        self.failure = ""
        self.activation_share = options.activation_share
        self._on_failure: Callable[[SwarmError], None] | None = None
        self._patience = options.start_seconds
        self._calls = threading.Lock()  # It keeps the calls in one order for all followers.
        self._ending = threading.RLock()
        self._keys = itertools.count(RANK_KEY + 1)
        self._unused: deque[int] = deque()  # A finalizer may run anywhere, so it only leaves a key here.
        self._followers = [_Follower(rank, self._patience, start) for rank in range(1, self.parallel.devices)]
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()
        with tempfile.TemporaryDirectory(prefix="swarm-group-") as folder:
            self._rank = self._join(options, os.path.join(folder, "store"))
            self._ranks = Ranks[Rank](self, RANK_KEY)
            self._free_bytes = self._ranks.ask(Rank.free_memory)
        self.set_patience(Timeouts().grace)

    def _join(self, options: GroupOptions, store_path: str) -> Rank:
        """The wait for the others cannot be interrupted, so a thread of its own does it."""
        joined: list[Rank] = []

        def join() -> None:
            try:
                for follower in self._followers:
                    follower.channel.send(Encoded((options, store_path)))
                joined.append(Rank(0, options, store_path))
            except Exception as error:
                self._end_after(error)

        thread = threading.Thread(target=join, name="mesh", daemon=True)
        thread.start()
        deadline = time.monotonic() + self._patience
        while not joined:
            if time.monotonic() > deadline:
                self.end(f"the ranks did not connect within {self._patience:g} s")
            if self.failure:
                raise SwarmError(self.failure)
            thread.join(BEAT_SECONDS)
        return joined[0]

    @property
    def mesh(self) -> Mesh:
        return self._rank.mesh

    @property
    def processes(self) -> list[psutil.Process]:
        """The followers' processes."""
        return [follower.process for follower in self._followers]

    @property
    def has_silent_rank(self) -> bool:
        return any(follower.liveness.silent_seconds > _SILENT_SECONDS for follower in self._followers)

    def described(self, leader: Device) -> Device:
        """Return the leader's device with the group's name, and the memory that every rank has."""
        memory = min([leader.memory, *(int(USABLE * free) for free in self._free_bytes if free is not None)])
        name = f"{self.parallel.devices} x {leader.name}, {self.parallel}"
        return dataclasses.replace(leader, name=name, memory=memory)

    def on_failure(self, listener: Callable[[SwarmError], None]) -> None:
        """The listener must have the process end. From now on a call that fails never returns, and before it raises."""
        with self._ending:
            self._on_failure = listener
            if self.failure:
                listener(SwarmError(self.failure))

    def set_patience(self, seconds: float) -> None:
        """End the group when any of ranks has been silent for this long."""
        self._patience = seconds
        self._ranks.run(Rank.set_patience, seconds)

    def create(self, factory: Callable[..., S], *arguments: Any) -> "Ranks[S]":
        """Have every rank build `factory(mesh, *arguments)`. For an argument that is `Ranks`, it gets its own.

        The objects last until the result is closed, or until a later call once nothing refers to it.
        """
        self.discard_unused()
        key = next(self._keys)
        keyed = tuple(StateKey(each._key) if isinstance(each, Ranks) else each for each in arguments)
        self._ranks.run(Rank.create, key, factory, keyed)
        return Ranks(self, key)

    def discard_unused(self) -> None:
        keys = []
        with suppress(IndexError):
            while True:
                keys.append(self._unused.popleft())
        if keys:
            self._ranks.run(Rank.discard, keys)

    def end(self, reason: str) -> None:
        """Kill the followers, which frees their devices. Only the first reason counts."""
        with self._ending:
            if self.failure:
                return
            self.failure = GROUP_FAILED + reason
            for process in self.processes:
                end_process(process)
            if self._on_failure:
                self._on_failure(SwarmError(self.failure))
        psutil.wait_procs(self.processes, timeout=1)

    def _watch(self) -> None:
        while not self.failure:
            for follower in self._followers:
                follower.liveness.beat()
            time.sleep(BEAT_SECONDS)
            self._check_followers()

    def _check_followers(self) -> None:
        with self._ending:
            for follower in self._followers:
                follower.liveness.listen()
            # One that was killed says nothing, and those that waited for it then speak of a broken connection.
            for follower in sorted(self._followers, key=lambda each: _is_consequence(each.liveness.last_words)):
                liveness = follower.liveness
                if liveness.last_words:
                    self.end(f"rank {follower.rank} {liveness.last_words}")
                elif liveness.is_closed:
                    self.end(f"the process of its rank {follower.rank} ended")
                elif liveness.silent_seconds >= self._patience:
                    self.end(f"rank {follower.rank} was silent for {self._patience:g} s")

    def _end_after(self, error: Exception) -> None:
        """The leader's error is often only the sign of a follower's end."""
        if isinstance(error, EOFError | OSError) or _is_consequence(str(error)):
            time.sleep(BEAT_SECONDS)
            self._check_followers()
        if not self.failure:
            self.end(f"rank 0 {explain_failure(error)}")

    def _fail(self, error: Exception) -> NoReturn:
        self._end_after(error)
        if self._on_failure:  # A worker that lived to report the error would offer weights that it no longer has.
            threading.Event().wait()
        raise SwarmError(self.failure) from error

    @contextmanager
    def _failing_as_one(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error)


def _is_consequence(text: str) -> bool:
    return any(sign in text for sign in ("by peer", "Broken pipe", "remote process exited"))


class Ranks(Generic[S]):
    """An object that exists on every rank. A call names a function that takes it first, such as one of its methods.

    Functions and arguments are pickled, and tensors arrive on the host. Any thread may call, but only the compute
    thread may run functions with collectives.
    """

    def __init__(self, group: DeviceGroup, key: int) -> None:
        self._group = group
        self._key = key
        self.count = group.parallel.devices
        self._give_up = weakref.finalize(self, group._unused.append, key)

    @property
    def local(self) -> S:
        """The leader's own."""
        state: S = self._group._rank.states[self._key]
        return state

    def run(self, function: Callable[..., T], *arguments: Any, **only_for_leader: Any) -> T:
        """Run a function on every rank, and return the leader's result without waiting for the others."""
        group = self._group
        call = Encoded((function, self._key, arguments, False))
        with group._failing_as_one():
            with group._calls:
                for follower in group._followers:
                    follower.channel.send(call)
            return function(self.local, *arguments, **only_for_leader)

    def run_each(self, function: Callable[..., Any], arguments: Sequence[tuple | None]) -> None:
        """Run a function without collectives, with each rank's own arguments. A rank with `None` is left out."""
        self._call_each(function, arguments, needs_result=False)

    def ask(self, function: Callable[..., T], arguments: Sequence[tuple | None] | None = None) -> list[T]:
        """Do as `run_each` does, and return the results of the ranks that were not left out."""
        return self._call_each(function, arguments or [()] * self.count, needs_result=True)

    def _call_each(self, function: Callable[..., T], arguments: Sequence[tuple | None], needs_result: bool) -> list[T]:
        group = self._group
        own, *others = arguments
        called = [(follower, each) for follower, each in zip(group._followers, others, strict=True) if each is not None]
        with group._failing_as_one(), group._calls:
            for follower, each in called:
                follower.channel.send(Encoded((function, self._key, each, needs_result)))
            results = [] if own is None else [function(self.local, *own)]
            if needs_result:
                results += [follower.channel.receive() for follower, _ in called]
            return results

    def close(self) -> None:
        self._give_up()
        self._group.discard_unused()
