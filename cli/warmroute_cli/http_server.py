"""An application on a port: claiming the port, serving, and stopping without failing a request."""

import asyncio
import contextlib
import functools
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
    AcceptedConnection,
    Acceptor,
    ConnectionLimits,
    NewProtocol,
    server_limits,
)
from warmroute_cli.http_protocol import HttpConnection, cut_off
from warmroute_cli.tls import Certificate
from warmroute_core.errors import StartupError
from warmroute_core.http1 import parser
from warmroute_core.http_service import HttpService
from warmroute_core.overload.manager import OverloadManager
from warmroute_core.web import OVERLOAD, SHUTDOWN, Shutdown, error_response

log = logging.getLogger(__name__)

_BACKLOG = 4096
_READ_BUFFER_BYTES = 2**16
_NEVER_S = 10.0**9
_CUT_OFF_S = 0.5
_QUIET_S = 0.25
"""A client that has just had its answer may be sending its next request on that connection."""


@dataclass(frozen=True, slots=True)
class ServerConfig:
    """The options that every server has, under their own names."""

    host: str = "127.0.0.1"
    port: int = 8000
    shutdown_delay: float = 2.0
    shutdown_timeout: float = 300.0
    keep_alive_timeout: float = KEEP_ALIVE_TIMEOUT_S
    log_format: str = "plain"
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None

    def certificate(self) -> Certificate | None:
        """Raises `StartupError`."""
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        return Certificate(self.ssl_certfile, self.ssl_keyfile) if self.ssl_certfile else None


def url_of(claimed: socket.socket, server: ServerConfig | None = None) -> str:
    url = local_url(*claimed.getsockname()[:2])
    return url.replace("http", "https", 1) if server and server.ssl_certfile else url


def local_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@dataclass(frozen=True, slots=True)
class HttpServer:
    """An application that is being served."""

    shutdown: Shutdown
    server: Acceptor

    async def wind_down(self, delay_s: float, timeout_s: float) -> None:
        """Turn unready, serve on until whoever sends to us has noticed, and finish what is left."""
        shutdown = self.shutdown
        log.info("Stopping, once %d request(s) under way have ended", len(shutdown.requests))
        shutdown.begin()
        try:
            async with asyncio.timeout(timeout_s):
                await asyncio.sleep(delay_s)
                for wait in shutdown.before_close:
                    await wait()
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
    app: HttpService | web.Application,
    claimed: socket.socket,
    limits: Callable[[], ConnectionLimits] = server_limits,
    keep_alive_s: float = KEEP_ALIVE_TIMEOUT_S,
    *,
    is_shared: bool = False,
    certificate: Certificate | None = None,
) -> AsyncIterator[HttpServer]:
    """Serve on that socket. Leaving cuts off whatever `wind_down` has not seen to its end.

    `is_shared` says that other processes serve on it too, and should get their part of a burst.
    """
    overload: OverloadManager | None
    connect: NewProtocol
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(app, HttpService):
            overload, shutdown = app.overload, app.shutdown
            connect = functools.partial(HttpConnection, app)
        else:
            overload, shutdown = app.get(OVERLOAD), app.get(SHUTDOWN, Shutdown())
            connect = await stack.enter_async_context(_aiohttp_protocol(app))
        try:
            claimed.listen(_BACKLOG)
        except OSError as error:  # another process claimed it too, and was ready first
            raise StartupError(f"Cannot listen at {url_of(claimed)}: {error.strerror}.") from error
        acceptor = Acceptor(
            claimed, connect, limits, keep_alive_s, is_shared=is_shared, certificate=certificate
        )
        if certificate:
            stack.callback(asyncio.create_task(certificate.follow()).cancel)
        if isinstance(app, HttpService):
            stack.push_async_callback(cut_off, acceptor, _CUT_OFF_S)
        stack.callback(acceptor.close)
        if overload:
            overload.max_requests = lambda: acceptor.limits.requests
        yield HttpServer(shutdown, acceptor)


@contextlib.asynccontextmanager
async def _aiohttp_protocol(app: web.Application) -> AsyncIterator[NewProtocol]:
    app.middlewares.insert(0, _note_request)
    # Without `handler_cancellation`, work would go on for a client that has left.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_CUT_OFF_S)
    await runner.setup()
    try:
        assert runner.server
        yield functools.partial(_TimedConnection, runner.server)
    finally:
        await runner.cleanup()


@web.middleware
async def _note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection, status = cast("_TimedConnection", request.protocol), 500
    connection.request, connection.has_request, connection.head_began_at = request, True, None
    try:
        response = await handler(request)
        status = response.status
    finally:
        connection.request, must_close = None, connection.note_answered(status)
    if must_close:
        response.force_close()
    return response


class _TimedConnection(web.RequestHandler, AcceptedConnection):
    """aiohttp's, with what `Acceptor` needs to time it out."""

    def __init__(self, server: web.Server, acceptor: Acceptor) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_line_size=parser.MAX_HEADER_BYTES,
            max_field_size=parser.MAX_HEADER_BYTES,
            max_headers=parser.MAX_HEADERS,
            keepalive_timeout=_NEVER_S,
            read_bufsize=_READ_BUFFER_BYTES,
            auto_decompress=False,
        )
        AcceptedConnection.__init__(self, acceptor)
        self.request: web.BaseRequest | None = None
        self._last_body: StreamReader = EMPTY_PAYLOAD

    @property
    def is_busy(self) -> bool:
        return self.request is not None and self.request.content.is_eof()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.note_opened(cast("asyncio.Transport", transport))

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.note_closed()
        del self._last_body  # it refers back to this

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
            error = parser.header_too_long()
        elif exc.message.startswith("Too many headers"):
            error = parser.too_many_headers()
        else:
            error = parser.not_http(exc.message.partition("\n")[0].partition(": b")[0].rstrip(":."))
        response = error_response(error)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **options: Any) -> None:
        if not isinstance(options.get("exc_info"), web.RequestPayloadError):  # it has had its 400
            super().log_exception(*args, **options)
