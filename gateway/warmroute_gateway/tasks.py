"""Runs the gateway's background work, so that none of it ends unnoticed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

RESTART_DELAY_S = 1.0


class Supervisor:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, name: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Run `work` until it returns or is cancelled. If it fails, log that and run it again."""

        async def supervise() -> None:
            while True:
                try:
                    await work()
                    return
                except Exception:
                    log.exception("%s failed, and starts again", name)
                await asyncio.sleep(RESTART_DELAY_S)

        task = asyncio.create_task(supervise(), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def repeat(self, name: str, interval_s: float, work: Callable[[], object]) -> None:
        async def loop() -> None:
            while True:
                await asyncio.sleep(interval_s)
                work()

        self.start(name, loop)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
