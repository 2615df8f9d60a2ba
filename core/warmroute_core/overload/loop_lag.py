"""Measures how late the event loop runs, so that nobody else is blamed for it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

_TICK_S = 0.05
_TICKS_KEPT = 200


class LoopLag:
    def __init__(self) -> None:
        self._lags_s = deque([0.0], _TICKS_KEPT)
        self._past_s = 0.0
        self._due_at: float | None = None

    @property
    def longest_s(self) -> float:
        """Of the last ten seconds or so."""
        return max(self._lags_s)

    def total_s(self) -> float:
        """Since the start, with any lag that is under way."""
        return self._past_s + (max(0.0, time.monotonic() - self._due_at) if self._due_at else 0)

    def attentive_s(self) -> float:
        """A clock for timing others, which stands still while the loop is late."""
        return time.monotonic() - self.total_s()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """As `asyncio.timeout`, by that clock."""
        loop, deadline_s = asyncio.get_running_loop(), self.attentive_s() + seconds

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left_s := deadline_s - self.attentive_s()) > 0:
                timer = loop.call_later(max(left_s, _TICK_S), check)
            else:
                limit.reschedule(loop.time())

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(seconds, check)
            try:
                yield
            finally:
                timer.cancel()

    async def measure(self) -> None:
        """Until cancelled."""
        while True:
            self._due_at = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._lags_s.append(max(0.0, time.monotonic() - self._due_at))
            self._past_s += self._lags_s[-1]
