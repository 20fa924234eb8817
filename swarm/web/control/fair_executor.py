"""A pool of threads in whose queue no key can stand far ahead of another."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")


class FairExecutor:
    """An owner's jobs leave one of several threads to the others, and its further jobs wait outside the pool."""

    def __init__(self, threads: int, name: str) -> None:
        self._places_each = max(1, threads - 1)
        self._pool = ThreadPoolExecutor(threads, name)
        self._places: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def run(self, owner: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """A job that has begun keeps its place until it ends, even if its caller is cancelled."""
        loop = asyncio.get_running_loop()
        places = self._places.setdefault(owner, asyncio.Semaphore(self._places_each))
        await places.acquire()

        def release(_: object) -> None:
            with suppress(RuntimeError):  # The event loop has been closed.
                loop.call_soon_threadsafe(places.release)

        job = self._pool.submit(function, *arguments)
        job.add_done_callback(release)
        return await asyncio.wrap_future(job)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
