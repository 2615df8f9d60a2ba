"""A connection to an `HttpService`. Its requests are read and answered one at a time."""

import asyncio
import contextlib
import socket
import time
from typing import cast

from aiohttp.web import RequestPayloadError

from warmroute_cli.connections import AcceptedConnection, Acceptor
from warmroute_core.errors import ApiError
from warmroute_core.http1.content import MAX_UNREAD_BYTES, BodyStream
from warmroute_core.http1.messages import HttpRequest, HttpResponse
from warmroute_core.http1.parser import RequestHead
from warmroute_core.http_service import HttpService

LINGER_S = 10.0
"""How long the rest of a body is read after an early answer. Closing could lose that answer."""


class HttpConnection(AcceptedConnection, asyncio.Protocol):
    def __init__(self, service: HttpService, acceptor: Acceptor) -> None:
        super().__init__(acceptor)
        self.task: asyncio.Task[None] | None = None
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._head: RequestHead | None = None
        self._request: HttpRequest | None = None
        """Until its answer has been written and its body has been read."""
        self._pipelined = b""
        """What has come after that request."""
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_busy(self) -> bool:
        return self.has_request and self._request is not None and self._request.content.has_ended

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.note_opened(cast("asyncio.Transport", transport))
        with contextlib.suppress(OSError):
            client = transport.get_extra_info("socket")
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        self.note_closed()
        if self._head:
            self._head.close()
        if self.task:
            self.task.cancel()  # or work would go on for a client that has left
        self.task = self._head = self._request = None

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        if self._request is None:
            data = self._read_head(data)
        if not data or (request := self._request) is None or request.content.is_broken:
            return
        if not request.content.has_ended:
            data = request.content.feed(data)
        if data:
            self._pipelined += data
            if len(self._pipelined) > MAX_UNREAD_BYTES:
                self.socket_transport.pause_reading()

    def _read_head(self, data: bytes) -> bytes:
        """Begins the request once its head is whole, and gives what follows that."""
        head, self._head = self._head or RequestHead(), None
        try:
            rest = head.feed(data)
        except ApiError as error:
            self.refuse(error)
            return b""
        if head.is_complete:
            self.has_request, self.head_began_at = True, None
            self._request = HttpRequest(head, self.socket_transport, self._writable)
            self.task = self._loop.create_task(self._serve(self._request))
        else:
            self._head, self.head_began_at = head, self.head_began_at or self.heard_at
            self.acceptor.heads.add(self, len(data))
        return rest

    # One request's task

    async def _serve(self, request: HttpRequest) -> None:
        under_way, may_go_on = self._service.shutdown.requests, False
        if request.method == "POST":
            under_way.add(request)
        try:
            self._end_answer(request, await self._service.answer(request))
            if not self._writable.is_set():
                await self._writable.wait()
            under_way.discard(request)
            if not request.content.has_ended:
                await _discard(request.content)
            may_go_on = request.keeps_alive and request.content.has_ended
        finally:
            under_way.discard(request)
            self.task = None
            if not may_go_on:
                request.transport.close()
        if not request.transport.is_closing():
            self._turn_to_next()

    def _end_answer(self, request: HttpRequest, response: HttpResponse | None) -> None:
        must_close = self.note_answered(response.status if response else 200)
        if must_close or self._service.shutdown.has_begun or request.content.is_broken:
            request.keeps_alive = False
        if response is None or request.transport.is_closing():
            return
        if request.has_answer:  # a stream that failed, which must not pass for a whole one
            request.transport.close()
        else:
            request.respond(response)

    def _turn_to_next(self) -> None:
        pipelined, self._pipelined, self._request = self._pipelined, b"", None
        if pipelined:
            self.socket_transport.resume_reading()
            if pipelined := pipelined.lstrip(b"\r\n"):  # some clients end a body with a line
                self.data_received(pipelined)


async def cut_off(acceptor: Acceptor, grace_s: float) -> None:
    """Close its connections, once their requests have had a moment to end."""

    def tasks() -> list[asyncio.Task[None]]:
        return [task for each in acceptor.connections if (task := cast(HttpConnection, each).task)]

    await asyncio.sleep(0)  # for those that have just been accepted
    if under_way := tasks():
        await asyncio.wait(under_way, timeout=grace_s)
    under_way = tasks()
    for connection in list(acceptor.connections):
        connection.socket_transport.abort()
    if under_way:
        await asyncio.wait(under_way, timeout=grace_s)


async def _discard(body: BodyStream) -> None:
    with contextlib.suppress(TimeoutError, RequestPayloadError):
        async with asyncio.timeout(LINGER_S):
            while not body.at_eof():
                await body.readany()
