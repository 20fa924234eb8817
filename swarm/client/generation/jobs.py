"""Work that may take long runs on other threads, and its result comes back to the engine as an event."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

import torch

_THREADS = {"head": 1, "draft": 1, "grammar": 4, "check": 8}
Kind = Literal["head", "draft", "grammar", "check"]
T = TypeVar("T")


class Jobs:
    """Each kind has threads of its own, so that a slow job delays only its like."""

    def __init__(self, post: Callable[[Callable[[], None]], None]) -> None:
        """`post` has the engine's thread make a call."""
        self._post = post
        self._pools = {kind: ThreadPoolExecutor(threads, kind) for kind, threads in _THREADS.items()}

    def run(self, kind: Kind, job: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        future = self._pools[kind].submit(torch.inference_mode()(job))
        future.add_done_callback(lambda done: self._post(functools.partial(then, done)))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
