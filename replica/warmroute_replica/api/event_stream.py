"""Streams the cache's content, and then its changes, to each gateway that asks."""

import asyncio

from aiohttp import web

from warmroute_core.events import HEARTBEAT_S, KVEvent, encode_events
from warmroute_replica.engine.loop import EngineLoop

_MAX_BACKLOG_STEPS = 10_000
"""A reader further behind is cut off. It catches up from a new snapshot."""


class EventStream:
    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self._readers: set[asyncio.Queue[bytes]] = set()
        loop.on_events = self._publish

    async def serve(self, request: web.Request) -> web.StreamResponse:
        backlog: asyncio.Queue[bytes] = asyncio.Queue()
        joined = asyncio.get_running_loop().create_future()

        def join(snapshot: list[KVEvent]) -> None:
            if not joined.cancelled():
                self._readers.add(backlog)
                joined.set_result(snapshot)

        self._loop.snapshot(join)
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        try:
            data = encode_events(await joined)
            await response.prepare(request)
            while backlog in self._readers:
                await response.write(data or b"\n")
                data = await _next_or_nothing(backlog)
        finally:
            self._readers.discard(backlog)
        return response

    def _publish(self, events: list[KVEvent]) -> None:
        self._readers = {each for each in self._readers if each.qsize() < _MAX_BACKLOG_STEPS}
        if self._readers:
            data = encode_events(events)
            for backlog in self._readers:
                backlog.put_nowait(data)


async def _next_or_nothing(backlog: asyncio.Queue[bytes]) -> bytes:
    try:
        async with asyncio.timeout(HEARTBEAT_S):
            return await backlog.get()
    except TimeoutError:
        return b""
