"""A user's callbacks, which run on the caller's thread while the coordinator has a thread of its own."""

import copy
import inspect
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from swarm.errors import InputError

if TYPE_CHECKING:
    from swarm.runs.assembly import TrainingRun

Event = dict[str, Any]
Callback = Callable[[Event], object]
_POLL_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt a wait.


class StopTraining(Exception):
    """A callback raises this, or returns True, to end the run after a checkpoint."""


def _checked(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for callback in listed:
        if not callable(callback):
            raise InputError(f"a callback is a function that takes an event, and {callback!r:.80} is not callable")
        if inspect.iscoroutinefunction(callback):
            raise InputError(f"the callback {callback.__name__} is async; give a plain function")
    return listed


def _is_true(answer: object) -> bool:
    """Only a boolean counts, so that `file.write` or the like can be a callback. NumPy and torch have their own."""
    return answer is True or (str(getattr(answer, "dtype", "")).endswith("bool") and bool(answer))


class EventLoop:
    """Hands a run's events to `show` and to the callbacks, in order.

    No step begins before the callbacks have seen every event, so one that stops the run at a step stops it there.
    """

    def __init__(self, callbacks: Callback | Iterable[Callback] | None, show: Callable[[Event], None]) -> None:
        self._callbacks = _checked(callbacks)
        self._show = show
        self._caller = threading.get_ident()
        self._run: TrainingRun | None = None
        self._unseen: deque[Event] = deque()  # An event stays here until the callbacks have returned from it.
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stop_wanted = False
        self._is_over = False
        self._is_done = False
        self._error: BaseException | None = None  # The first that a callback or a signal raised.
        self._run_error: BaseException | None = None

    def add(self, event: Event) -> None:
        """Any thread may call this."""
        self._unseen.append(event)
        self._arrivals.put(None)
        if self._run is None and threading.get_ident() == self._caller:
            self._deliver()  # The caller's thread is checking the run, which may take long.

    def stop(self) -> None:
        """It is safe in a signal handler."""
        self._is_stop_wanted = True
        if self._run:
            self._run.coordinator.stop()

    def train(self, run: "TrainingRun") -> bool:
        """Return whether the run is done. An exception on this thread is raised once the last step is saved."""
        self._run = run
        if self._is_stop_wanted:
            self.stop()
        threading.Thread(target=self._train, args=(run,), name="coordinator", daemon=True).start()
        while not self._is_over or self._unseen:
            try:
                self._deliver()
                with suppress(queue.Empty):
                    self._arrivals.get(timeout=_POLL_SECONDS)
            except BaseException as error:
                self._on_error(error)
        if self._run_error and not isinstance(self._run_error, KeyboardInterrupt):
            raise self._run_error from self._error
        if first := self._error or self._run_error:
            raise first
        return self._is_done

    def _train(self, run: "TrainingRun") -> None:
        try:
            self._is_done = run.train(is_held=lambda: bool(self._callbacks and self._unseen))
        except BaseException as error:
            self._run_error = error
        self._is_over = True
        self._arrivals.put(None)

    def _deliver(self) -> None:
        while self._unseen:
            try:
                self._show(self._unseen[0])
                self._call(self._unseen[0])
            except BaseException as error:
                self._on_error(error)
            self._unseen.popleft()
        if self._run and self._callbacks:
            self._run.coordinator.wake()

    def _call(self, event: Event) -> None:
        for callback in list(self._callbacks):
            try:
                if _is_true(callback(copy.deepcopy(event))):
                    self.stop()
            except StopTraining:
                self.stop()
            except Exception as error:
                self._callbacks.remove(callback)
                self._on_error(error)

    def _on_error(self, error: BaseException) -> None:
        if self._run and isinstance(error, KeyboardInterrupt) and isinstance(self._error, KeyboardInterrupt):
            self._run.coordinator.abort()
        if self._run is None and not isinstance(error, Exception):
            raise error  # There is nothing to save yet.
        if self._error is None or isinstance(error, KeyboardInterrupt):
            self._error = error
        self.stop()
