"""Streams the cache's content, and then its changes, to each gateway that asks."""

import asyncio

from aiohttp import web

from warmroute_core.event_feed import Backlog, EventFeed
from warmroute_core.events import KVEvent
from warmroute_replica.engine.loop import EngineLoop


class EventStream:
    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self._feed = EventFeed()
        loop.on_events = self._feed.publish

    async def serve(self, request: web.Request) -> web.StreamResponse:
        backlog = Backlog()
        joined = asyncio.get_running_loop().create_future()

        def join(snapshot: list[KVEvent]) -> None:
            if not joined.cancelled():
                self._feed.readers.add(backlog)
                joined.set_result(snapshot)

        self._loop.snapshot(join)
        try:
            return await self._feed.send(request, await joined, backlog)
        finally:
            self._feed.readers.discard(backlog)
