"""Gives back to the system the memory that a burst of requests has left free."""

import asyncio
import ctypes
import gc
from typing import NoReturn

from warmroute_core.overload.memory_budget import MemoryBudget

CHECK_INTERVAL_S = 2.0
_SLACK_BYTES = 16 * 2**20
malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
"""Unless it is asked, glibc keeps all the free memory that lies below any in use."""


async def keep_trimming(bodies: MemoryBudget) -> NoReturn:
    """Whenever the requests under way have come to take far less than they did."""
    while True:
        await asyncio.sleep(CHECK_INTERVAL_S)
        if bodies.peak_bytes > 4 * bodies.used_bytes + _SLACK_BYTES:
            bodies.peak_bytes = bodies.used_bytes
            gc.collect()  # which also empties the interpreter's lists of spare objects
            await asyncio.to_thread(malloc_trim, 0)
