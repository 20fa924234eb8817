"""A pool of threads in whose queue no key can stand far ahead of another."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class FairExecutor:
    """An owner has at most as many jobs in the pool as there are threads, and its others wait outside."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, name)
        self._places: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def run(self, owner: str, function: Callable[..., Result], *arguments: Any) -> Result:
        async with self._places.setdefault(owner, asyncio.Semaphore(self._threads)):
            return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
