"""A few threads, shared fairly."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmroute_core.overload.job_queue import JobQueue

_T = TypeVar("_T")


class Workers:
    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, name)
        self._idle = count
        self._waiting: JobQueue[asyncio.Future[None]] = JobQueue()

    async def acquire(self, flow: Hashable, size: int) -> None:
        """Wait for a thread, which `run` must then be given at once."""
        if self._idle:
            self._idle -= 1
            return
        self._waiting.push(flow, size, granted := asyncio.get_running_loop().create_future())
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release()
            raise

    async def run(self, work: Callable[[], _T]) -> _T:
        """If the caller is cancelled, the thread still counts as busy until the work ends."""
        loop, running = asyncio.get_running_loop(), self._threads.submit(work)
        try:
            return await asyncio.wrap_future(running)
        finally:
            if running.done():
                self._release()
            else:
                running.add_done_callback(lambda _: loop.call_soon_threadsafe(self._release))
            del running  # an error's traceback would keep it, and it the error

    def _release(self) -> None:
        while self._waiting:
            if not (granted := self._waiting.pop()[1]).cancelled():
                granted.set_result(None)
                return
        self._idle += 1
