"""What one server has for taking requests in, and each request's use of it."""

import asyncio
import contextvars
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from warmroute_core.bodies import (
    LIGHT_BYTES,
    LIGHT_VALUES,
    Json,
    parse_if_light,
    parse_object,
    values_in,
)
from warmroute_core.errors import ApiError, too_busy
from warmroute_core.host import memory_limit_bytes, usable_cores
from warmroute_core.overload.loop_lag import LoopLag
from warmroute_core.overload.memory_budget import Claim, MemoryBudget
from warmroute_core.overload.pacer import Pacer
from warmroute_core.overload.subprocess_call import call_in_subprocess
from warmroute_core.overload.workers import Workers

_T = TypeVar("_T")

REQUEST_BYTES = 32 * 2**10
"""What a request takes beside its body: its connections, tasks and notes."""
MAX_WAIT_S = 60.0
"""For room for a body."""
MAX_WAITING_BODIES = 256
"""Each has some of itself in its connection's buffer."""
LATE_S = 1.0
INLINE_TEXT_BYTES = 8 * 2**10
"""Tokenising more would hold up other requests for milliseconds, so it goes to a thread."""
SMALL_JOB_BYTES = 32 * 2**10
_PARSING_SPEED_UP = 16
"""How much quicker than tokenising it is to parse and render a body, at the least."""
_MOST_BODY_BYTES, _PARSED_BYTES = 2**30, 128 * 2**20
_TRIVIAL_BYTES = 2**14
_COPIES, _VALUE_BYTES = 3, 40
"""Of a body's text while it is read, and what each of its values takes."""
_FLOW_SHARE = 15 / 16
_TURN_COST_BYTES = 2**12
"""What any request costs the loop, as bytes of new text."""


def default_body_bytes() -> int:
    return min(_MOST_BODY_BYTES, memory_limit_bytes() // 4)


class OverloadManager:
    def __init__(self) -> None:
        self.pacer, self.lag = Pacer(), LoopLag()
        self.bodies = MemoryBudget(default_body_bytes())
        self.parsed = MemoryBudget(_PARSED_BYTES)
        """For bodies as objects. It is apart, or bodies that fill memory could never be read."""
        count = min(4, max(1, usable_cores() - 1))
        self.small_jobs, self.large_jobs = Workers(count, "small"), Workers(count, "large")
        self.subprocesses = Workers(1, "subprocess")
        self.max_requests: Callable[[], int] = lambda: sys.maxsize
        """As many as there are files for. Whatever listens on the port sets it."""
        self.requests = 0
        self.requests_by_flow: Counter[Hashable] = Counter()
        self.actions = dict.fromkeys(("estimated", "no_memory", "no_connection"), 0)
        """How many requests have been dealt with in each way, for want of capacity."""


class Allowance:
    """One request's way to its server's loop, threads and memory. It must be closed."""

    __slots__ = ("_body", "_is_admitted", "_parsed", "manager", "waited_s")

    def __init__(self, manager: OverloadManager) -> None:
        self.manager = manager
        self.waited_s = 0.0
        """For the loop and the threads."""
        self._body, self._parsed = Claim(), Claim()
        self._is_admitted = False

    @property
    def is_late(self) -> bool:
        """If so, the server is past its capacity, and work that can be left out should be."""
        return self.waited_s > LATE_S

    @property
    def flow(self) -> Hashable:
        return self._body.flow

    def join(self, flow: Hashable) -> None:
        """Share with its tenant's other requests. Call before anything else."""
        self._body.flow = self._parsed.flow = flow

    def admit(self) -> None:
        """Count it among the requests under way, or refuse it. No tenant may have all of them."""
        manager, flow, most = self.manager, self.flow, self.manager.max_requests()
        own = 0 if flow is None else manager.requests_by_flow[flow]
        if manager.requests >= most or own > _FLOW_SHARE * most:
            manager.actions["no_connection"] += 1
            message = f"The server has {manager.requests:,} requests under way"
            raise too_busy(f"{message}, and its limit on open files allows no more.", 1)
        self._is_admitted = True
        manager.requests += 1
        manager.requests_by_flow[flow] += 1

    async def turn(self, size: int) -> None:
        """Wait until the loop has time for work on so many bytes."""
        if not self.manager.pacer.take(size := size + _TURN_COST_BYTES):
            began_at, due = time.monotonic(), asyncio.Event()
            self.manager.pacer.defer(self.flow, size, due.set)
            await due.wait()
            self.waited_s += time.monotonic() - began_at

    async def in_thread(self, size: int, work: Callable[[], _T]) -> _T:
        """Small jobs have threads of their own, so none waits for a large one to end."""
        manager, began_at = self.manager, time.monotonic()
        workers = manager.small_jobs if size <= SMALL_JOB_BYTES else manager.large_jobs
        await workers.acquire(self.flow, size)
        self.waited_s += time.monotonic() - began_at
        return await workers.run(work)

    async def in_subprocess(
        self, function: Callable[..., _T], data: bytes, *arguments: object
    ) -> _T:
        await self.manager.subprocesses.acquire(self.flow, len(data))
        return await self.manager.subprocesses.run(
            lambda: call_in_subprocess(function, data, *arguments)
        )

    async def reserve(self, size: int) -> None:
        """Wait until there is room for a body of that size, or refuse the request."""
        bodies, size = self.manager.bodies, size + REQUEST_BYTES
        if bodies.try_resize(self._body, size):
            return
        if sum(each.claim.flow == self.flow for each in bodies.waiters) >= MAX_WAITING_BODIES:
            raise self._no_memory()
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                await bodies.wait_to_resize(self._body, size)
        except TimeoutError:
            raise self._no_memory() from None

    def hold(self, size: int) -> None:
        """Its body, and what has been made of it, have turned out to take so much."""
        self.manager.bodies.resize(self._body, size + REQUEST_BYTES)

    async def prepare_to_parse(self, raw: bytes) -> bool:
        """Wait for the time and the memory to parse it. False if it is too heavy for the loop."""
        # All of it is parsed on the loop, but only a little new text is tokenised there.
        work = min(len(raw), INLINE_TEXT_BYTES) + len(raw) // _PARSING_SPEED_UP
        await self.turn(work)
        if len(raw) <= _TRIVIAL_BYTES:
            return True
        values = values_in(raw)
        size = _COPIES * min(len(raw), LIGHT_BYTES) + _VALUE_BYTES * min(values, LIGHT_VALUES)
        if not self.manager.parsed.try_resize(self._parsed, size):
            began_at = time.monotonic()
            await self.manager.parsed.wait_to_resize(self._parsed, size)
            self.waited_s += time.monotonic() - began_at
            await self.turn(work)
        return len(raw) <= LIGHT_BYTES and values <= LIGHT_VALUES

    async def parse(self, raw: bytes) -> Json:
        """All of it, in a subprocess if it is heavy. It counts until `release_parsed`."""
        if await self.prepare_to_parse(raw) and (body := parse_if_light(raw)) is not None:
            return body
        return await self.in_subprocess(parse_object, raw)

    def release_parsed(self) -> None:
        if self._parsed.size:
            self.manager.parsed.resize(self._parsed, 0)

    def close(self) -> None:
        self.release_parsed()
        manager = self.manager
        manager.bodies.resize(self._body, 0)
        if self._is_admitted:
            manager.requests -= 1
            manager.requests_by_flow[self.flow] -= 1
            if not manager.requests_by_flow[self.flow]:
                del manager.requests_by_flow[self.flow]

    def _no_memory(self) -> ApiError:
        self.manager.actions["no_memory"] += 1
        mib = self.manager.bodies.total_bytes >> 20
        return too_busy(f"The server has no room for this body in its {mib:,} MiB for them.", 5)


current_allowance = contextvars.ContextVar[Allowance]("allowance")
"""That of the request which this task serves. Whatever takes requests in must set it."""
