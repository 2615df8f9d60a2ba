"""Spreads new work over the event loop's turns, so that streams under way are served in each."""

import asyncio
from collections.abc import Callable, Hashable

from warmroute_core.overload.job_queue import JobQueue

TURN_BYTES = 64 * 2**10
"""Of new text in one turn. If none of it has been seen before, that is about 20 ms of work."""


class Pacer:
    def __init__(self) -> None:
        self._waiting: JobQueue[Callable[[], object]] = JobQueue()
        self._used_bytes = 0
        """In this turn. While it is not zero, `_next_turn` is due."""

    def take(self, size: int) -> bool:
        """Whether work on so many bytes may be done now. If so, it has been counted."""
        if self._waiting or self._used_bytes >= TURN_BYTES:
            return False
        self._count(size)
        return True

    def defer(self, flow: Hashable, size: int, work: Callable[[], object]) -> None:
        """Do it in a later turn that has room."""
        if self.take(size):
            asyncio.get_running_loop().call_soon(work)
        else:
            self._waiting.push(flow, size, work)

    def _count(self, size: int) -> None:
        if not self._used_bytes:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._used_bytes += size or 1

    def _next_turn(self) -> None:
        self._used_bytes, loop = 0, asyncio.get_running_loop()
        while self._waiting and self._used_bytes < TURN_BYTES:
            size, work = self._waiting.pop()
            loop.call_soon(work)
            self._count(size)
