"""Keeps parsing, templating, tokenizing and rendering off the event loop, and long jobs off the GIL too."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from swarm.web.api import helper
from swarm.web.api.errors import ApiError
from swarm.web.api.prompter import Catalog
from swarm.web.control.fair_executor import FairExecutor

Result = TypeVar("Result")
SMALL_BYTES = 32 << 10  # A job up to this size takes milliseconds, and runs on a thread.
_HUGE_BYTES = 2 << 20  # Larger jobs take turns on one helper, so that they never hold up all of them.
_JOB_SECONDS = 120.0
_IDLE_MEMORY_BYTES = 1 << 30  # A helper that still has more after a job is ended.


class _Helper:
    """The front end's end of a helper process. One thread uses it at a time."""

    def __init__(self) -> None:
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        environment |= {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", helper.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is for the front end.
        )

    def run(self, catalog: Catalog, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[int, Any]:
        """Return the helper's last message about a job."""
        assert self.process.stdin and self.process.stdout
        keys = {name: prompter.key for name, prompter in catalog.prompters.items()}
        helper.send(self.process.stdin, (keys, catalog.aliases, function, arguments))
        while True:
            kind, value = pickle.load(self.process.stdout)
            if kind != helper.NEEDS_PROMPTER:
                return kind, value
            helper.send(self.process.stdin, next(each for each in catalog.prompters.values() if each.key == value))

    def is_reusable(self) -> bool:
        with suppress(psutil.Error):
            return (
                self.process.poll() is None and psutil.Process(self.process.pid).memory_info().rss < _IDLE_MEMORY_BYTES
            )
        return False

    def close(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


class Offloader:
    """Runs jobs by their size: on a thread, or in helper processes that are started as they are needed."""

    def __init__(self) -> None:
        self._small = FairExecutor(3, "api-small")
        self._large = FairExecutor(max(3, min(8, (os.cpu_count() or 1) // 2)), "api-large")
        self._huge = FairExecutor(1, "api-huge")
        self._idle: queue.LifoQueue[_Helper] = queue.LifoQueue()
        self._helpers: set[_Helper] = set()

    async def run(
        self, owner: str, size: int, function: Callable[..., Result], catalog: Catalog, *arguments: Any
    ) -> Result:
        """Return `function(catalog, *arguments)`. `size` is about the bytes of JSON that it reads or writes.

        The function's module must not import torch. Its arguments and result must be quick to pickle.
        """
        if size <= SMALL_BYTES:
            return await self._small.run(owner, function, catalog, *arguments)
        lane = self._large if size <= _HUGE_BYTES else self._huge
        return await lane.run(owner, self._run_in_helper, catalog, function, arguments)

    def close(self) -> None:
        for lane in (self._small, self._large, self._huge):
            lane.close()
        for each in list(self._helpers):
            each.process.kill()
        with suppress(queue.Empty):
            while True:
                self._retire(self._idle.get_nowait())

    def _run_in_helper(self, catalog: Catalog, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        taken = self._take_helper()
        deadline = threading.Timer(_JOB_SECONDS, taken.process.kill)
        deadline.start()
        try:
            kind, value = taken.run(catalog, function, arguments)
        except (EOFError, OSError, pickle.UnpicklingError):
            taken.process.kill()
            taken.process.wait()
            message = f"the process that reads large requests ended: it had no memory, or took over {_JOB_SECONDS:g} s"
            raise ApiError(503, message) from None
        finally:
            deadline.cancel()
            if taken.is_reusable():
                self._idle.put(taken)
            else:
                self._retire(taken)
        if kind == helper.FAILED:
            error = RuntimeError(value.splitlines()[-1])
            error.add_note(f"In a helper process:\n{value}")
            raise error
        if kind == helper.REFUSED:
            raise value
        return value

    def _take_helper(self) -> _Helper:
        with suppress(queue.Empty):
            while not (idle := self._idle.get_nowait()).is_reusable():
                self._retire(idle)
            return idle
        started = _Helper()
        self._helpers.add(started)
        return started

    def _retire(self, retired: _Helper) -> None:
        self._helpers.discard(retired)
        retired.close()
