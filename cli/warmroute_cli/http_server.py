"""An application on a port: claiming the port, serving, and stopping without failing a request."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.typedefs import Handler

from warmroute_cli.connections import (
    KEEP_ALIVE_TIMEOUT_S,
    Acceptor,
    ConnectionLimits,
    server_limits,
)
from warmroute_core.errors import ApiError, StartupError
from warmroute_core.web import OVERLOAD, SHUTDOWN, error_response

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 32 * 2**10
MAX_HEADERS = 128
_BACKLOG = 4096
_READ_BUFFER_BYTES = 2**16
_NEVER_S = 10.0**9
_CUT_OFF_S = 0.5
_QUIET_S = 0.25
"""A client that has just had its answer may be sending its next request on that connection."""


def url_of(claimed: socket.socket) -> str:
    return local_url(*claimed.getsockname()[:2])


def local_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@dataclass(frozen=True, slots=True)
class HttpServer:
    """An application that is being served."""

    app: web.Application
    server: Acceptor

    async def wind_down(self, delay_s: float, timeout_s: float) -> None:
        """Turn unready, serve on until whoever sends to us has noticed, and finish what is left."""
        shutdown = self.app[SHUTDOWN]
        log.info("Stopping, once %d request(s) under way have ended", len(shutdown.requests))
        shutdown.begin()
        try:
            async with asyncio.timeout(timeout_s):
                await asyncio.sleep(delay_s)
                self.server.close()
                was_idle = False
                while shutdown.requests or not was_idle:
                    was_idle = not shutdown.requests
                    await asyncio.sleep(_QUIET_S)
        except TimeoutError:
            if unfinished := len(shutdown.requests):
                log.warning("--shutdown-timeout has passed. Cutting off %d request(s)", unfinished)


@contextlib.asynccontextmanager
async def serving(
    app: web.Application,
    claimed: socket.socket,
    limits: Callable[[], ConnectionLimits] = server_limits,
    keep_alive_s: float = KEEP_ALIVE_TIMEOUT_S,
) -> AsyncIterator[HttpServer]:
    app.middlewares.insert(0, _note_request)
    # Without `handler_cancellation`, work would go on for a client that has left.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_CUT_OFF_S)
    await runner.setup()

    def connect() -> _TimedConnection:
        assert runner.server
        return _TimedConnection(runner.server, acceptor)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        try:
            claimed.listen(_BACKLOG)
        except OSError as error:  # another process claimed it too, and was ready first
            raise StartupError(f"Cannot listen at {url_of(claimed)}: {error.strerror}.") from error
        acceptor = Acceptor(claimed, connect, limits, keep_alive_s)
        stack.callback(acceptor.close)
        if overload := app.get(OVERLOAD):
            overload.max_requests = lambda: acceptor.limits.requests
        yield HttpServer(app, acceptor)


@web.middleware
async def _note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = cast("_TimedConnection", request.protocol)
    connection.request, connection.head_began_at = request, None
    try:
        response = await handler(request)
    finally:
        connection.request, connection.heard_at = None, time.monotonic()
        connection.acceptor.heads.release(connection)
    if response.status < 400:
        connection.has_been_served = True
    elif len(connection.acceptor.connections) > connection.acceptor.limits.requests:
        response.force_close()  # others are waiting for it
    return response


class _TimedConnection(web.RequestHandler):
    """aiohttp's, with what `Acceptor` needs to time it out."""

    def __init__(self, server: web.Server, acceptor: Acceptor) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
            keepalive_timeout=_NEVER_S,
            read_bufsize=_READ_BUFFER_BYTES,
            auto_decompress=False,
        )
        self.acceptor = acceptor
        self.request: web.BaseRequest | None = None
        self.heard_at = time.monotonic()
        self.head_began_at: float | None = self.heard_at
        self.has_been_served = False
        self._unsent_bytes = 0
        self._last_body: StreamReader = EMPTY_PAYLOAD

    @property
    def is_busy(self) -> bool:
        return self.request is not None and self.request.content.is_eof()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._own_transport = cast("asyncio.Transport", transport)  # aiohttp drops it on closing
        self.acceptor.connections.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.acceptor.connections.discard(self)
        self.acceptor.heads.release(self)
        self.acceptor.resume()
        del self._own_transport, self._last_body  # each refers back to this

    def data_received(self, data: bytes) -> None:
        if self.transport is None:  # aiohttp calls this too, to parse what it has put by
            return
        if self._payload_parser is not None:  # a WebSocket, whose request lasts as long as it does
            self.acceptor.heads.release(self)
            super().data_received(data)
            return
        is_head, requests = self._last_body.is_eof(), len(self._messages)
        self.heard_at = time.monotonic()
        if is_head and data and self.request is None and self.head_began_at is None:
            self.head_began_at = self.heard_at
        super().data_received(data)
        if len(self._messages) > requests:
            self._last_body = self._messages[-1][1]
        elif is_head and data:
            self.acceptor.heads.add(self, len(data))

    def dismiss(self, reason: ApiError | None) -> None:
        """Not while it is getting anywhere with reading its last answer."""
        transport, earlier = self._own_transport, self._unsent_bytes
        self._unsent_bytes = transport.get_write_buffer_size()
        if self._unsent_bytes not in (0, earlier):
            self.heard_at, self.head_began_at = time.monotonic(), None
            return
        is_owed_answer = self.request is not None or self.head_began_at is not None
        if reason and is_owed_answer and not transport.is_closing():
            head = b"HTTP/1.1 %d \r\nConnection: close\r\nContent-Type: application/json\r\n"
            body = reason.body()
            transport.write(head % reason.status + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        if self._unsent_bytes:
            transport.abort()
        else:
            transport.close()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log and repeat a header that it cannot read, and that may be a key."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            error = ApiError(f"A header or the URL is over {MAX_HEADER_BYTES:,} bytes.", status=431)
        elif exc.message.startswith("Too many headers"):
            error = ApiError(f"The request has over {MAX_HEADERS} headers.", status=431)
        else:
            reason = exc.message.partition("\n")[0].partition(": b")[0].rstrip(":.")
            error = ApiError(f"The request is not valid HTTP: {reason}.")
        response = error_response(error)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **options: Any) -> None:
        if not isinstance(options.get("exc_info"), web.RequestPayloadError):  # it has had its 400
            super().log_exception(*args, **options)
