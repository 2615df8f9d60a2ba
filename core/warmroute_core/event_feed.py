"""The serving end of a KV event stream: what each reader has yet to be sent."""

import asyncio

from aiohttp import web

from warmroute_core.events import HEARTBEAT_S, KVEvent, encode_events

_MAX_BACKLOG_BATCHES = 10_000
"""A reader further behind is cut off. It catches up from a new snapshot."""

Backlog = asyncio.Queue[bytes]


class EventFeed:
    def __init__(self) -> None:
        self.readers: set[Backlog] = set()

    def publish(self, events: list[KVEvent]) -> None:
        self.readers = {each for each in self.readers if each.qsize() < _MAX_BACKLOG_BATCHES}
        if self.readers:
            data = encode_events(events)
            for backlog in self.readers:
                backlog.put_nowait(data)

    async def send(
        self, request: web.Request, snapshot: list[KVEvent], backlog: Backlog
    ) -> web.StreamResponse:
        """`backlog` must have joined `readers` at the moment of the snapshot."""
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        data = encode_events(snapshot)
        snapshot.clear()  # the stream outlives it by far
        await response.prepare(request)
        while backlog in self.readers:
            await response.write(data or b"\n")
            data = await _next_or_nothing(backlog)
        return response


async def _next_or_nothing(backlog: Backlog) -> bytes:
    try:
        async with asyncio.timeout(HEARTBEAT_S):
            return await backlog.get()
    except TimeoutError:
        return b""
