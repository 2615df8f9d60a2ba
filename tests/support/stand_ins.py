"""Handlers for stand-in replicas, which write raw bytes and misbehave on cue."""

import asyncio
import json

from aiohttp import web

PATH, BODY = "/v1/completions", {"model": "tiny", "prompt": "a"}
EVENTS = b"".join(b'data: {"text": "%d \xc3\xa9"}\n\n' % number for number in range(20))
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
CHUNKED_HEAD = STREAM_HEAD + b"Transfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def raw_answer(*pieces):
    """A handler that writes these bytes, with a pause after each, and then closes."""

    async def answer(request):
        await request.read()
        for piece in pieces:
            request.transport.write(piece)
            await asyncio.sleep(0.001)
        request.transport.close()
        return web.Response()

    return answer


async def echo(request):
    body = (await request.read()).decode()
    seen = {"body": body, "path": request.raw_path, "headers": list(request.headers.items())}
    return web.json_response(seen | {"peer": request.transport.get_extra_info("peername")})


async def gateway_for(servers, *answers, **settings):
    stand_ins = [await servers.stand_in(answer) for answer in answers]
    return await servers.gateway(stand_ins, policy="round-robin", **settings)


async def send_raw(client, version):
    reader, writer = await asyncio.open_connection(*client.url.removeprefix("http://").split(":"))
    body = json.dumps(BODY).encode()
    head = f"POST {PATH} HTTP/{version}\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
    writer.write(head.encode() + b"Connection: close\r\n\r\n" + body)
    return reader, writer


def failing(status, calls=None, **options):
    async def answer(request):
        await request.read()
        if calls is not None:
            calls.append(request)
        return web.Response(status=status, **{"body": b"the engine's own words"} | options)

    return answer


class Gate:
    """A handler that keeps each request until `open`, after any `opening` bytes of a stream."""

    def __init__(self, opening=b""):
        self.waiting, self._opening, self._opened = 0, opening, asyncio.Event()
        self.open = self._opened.set

    async def answer(self, request):
        await request.read()
        if self._opening:
            request.transport.write(CHUNKED_HEAD + chunk(self._opening))
        self.waiting += 1
        try:
            await self._opened.wait()
        finally:
            self.waiting -= 1
        return await (raw_answer(chunk(b"")) if self._opening else echo)(request)
