"""One request to one replica, and its answer on the way to the client.

An event stream is written to the client's transport from the upstream's callback, with no task
woken in between. Any other answer is collected and sent whole.
"""

import asyncio

from aiohttp import web
from multidict import CIMultiDict

from warmroute_core.errors import ApiError
from warmroute_gateway.relay import headers as header_rules
from warmroute_gateway.relay.sse import EventSplitter
from warmroute_gateway.relay.upstream import (
    Connection,
    StaleConnectionError,
    UnreachableError,
    Upstream,
    UpstreamError,
)
from warmroute_gateway.relay.watch import Watcher


async def relay(
    request: web.Request,
    upstream: Upstream,
    head: bytes,
    body: bytes,
    extra_headers: dict[str, str],
    watcher: Watcher,
) -> web.StreamResponse:
    """Send a request and pass its answer on. Leaving early, by cancellation, hangs up on it.

    Raises `UpstreamError` only while the client has had no byte, so the caller may try elsewhere.
    """
    connection = upstream.take_idle() or await upstream.connect()
    while True:
        exchange = _Exchange(request, connection, watcher)
        try:
            connection.send(head, body, exchange)
            return await exchange.run(extra_headers)
        except StaleConnectionError:
            try:
                connection = await upstream.connect()
            except UnreachableError as error:  # so it was not stale: the replica died on this
                raise UpstreamError("it closed the connection") from error
        finally:
            exchange.hang_up()


class _Exchange:
    def __init__(self, request: web.Request, connection: Connection, watcher: Watcher) -> None:
        self._failure: UpstreamError | None = None
        self._request = request
        self._connection = connection
        self._watcher = watcher
        self._status = 0
        self._headers: CIMultiDict[str] = CIMultiDict()
        self._splitter: EventSplitter | None = None
        self._is_stream = self._is_chunked = self._ended = False
        self._pending: list[bytes] = []
        self._client: asyncio.Transport | None = None
        """Set once the stream's headers have been sent."""
        self._changed = asyncio.Event()

    async def run(self, extra_headers: dict[str, str]) -> web.StreamResponse:
        await self._changed.wait()
        if self._failure and not (self._is_stream and self._pending):
            raise self._failure
        self._headers.update(extra_headers)
        if self._is_stream:
            return await self._stream()
        body = b"".join(self._pending)
        if self._status == 200:
            self._watcher.see_body(body)
        return web.Response(status=self._status, headers=self._headers, body=body)

    def hang_up(self) -> None:
        self._connection.abandon(self)

    async def _stream(self) -> web.StreamResponse:
        request = self._request
        response = web.StreamResponse(status=self._status, headers=self._headers)
        writer = await response.prepare(request)
        assert writer is not None
        self._is_chunked = "Transfer-Encoding" in response.headers
        await response.write(b"")  # makes sure that the headers have gone
        self._client = request.transport
        self._write(b"".join(self._pending))
        self._pending.clear()
        while not self._ended:
            self._changed.clear()
            await writer.drain()
            self._connection.resume(self)
            await self._changed.wait()
        if self._failure is None:
            await response.write_eof(self._splitter.unfinished if self._splitter else b"")
        elif self._splitter:
            message = f"The replica broke off its answer: {self._failure}."
            await response.write_eof(ApiError(message, status=502).event())
        elif self._client:
            self._client.close()  # nothing can be added to a compressed stream
        return response

    def _write(self, data: bytes) -> None:
        client = self._client
        if not data or client is None or client.is_closing():
            return
        client.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        if self._request.protocol.writing_paused:
            self._connection.pause(self)
            self._changed.set()

    # The upstream's callbacks

    def on_head(self, status: int, headers: list[tuple[str, str]]) -> None:
        self._status = status
        self._headers.extend(header_rules.to_client(headers))
        content_type = self._headers.get("content-type", "").lower()
        self._is_stream = content_type.startswith("text/event-stream")
        if self._is_stream and self._headers.get("content-encoding", "identity") == "identity":
            self._splitter = EventSplitter()

    def on_data(self, data: bytes) -> None:
        if self._splitter and (data := self._splitter.feed(data)):
            data = self._watcher.see_events(data)
        if self._client:
            self._write(data)
        elif data:
            self._pending.append(data)
            if self._is_stream:
                self._changed.set()

    def on_end(self, data: bytes) -> None:
        self.on_data(data)
        self._ended = True
        self._changed.set()

    def on_failure(self, error: UpstreamError) -> None:
        self._failure, self._ended = error, True
        self._changed.set()
