"""Runs the gateway's background work, so that none of it ends unnoticed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

RESTART_DELAY_S = 1.0
Work = Callable[[], Awaitable[object]]


class Supervisor:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, name: str, work: Work, *, restarts: bool = True) -> asyncio.Task[None]:
        """Run `work` until it returns or is cancelled. A failure is logged, and it starts again."""

        async def supervise() -> None:
            while True:
                try:
                    await work()
                    return
                except Exception:
                    log.exception("%s failed%s", name, ", and starts again" if restarts else "")
                if not restarts:
                    return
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
