"""An application on a port: claiming the port, serving, and stopping without failing a request."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from warmroute_core.errors import ApiError, StartupError
from warmroute_core.web import SHUTDOWN, error_response

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 32 * 2**10
MAX_HEADERS = 128
_BACKLOG = 4096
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
    server: asyncio.Server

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
async def serving(app: web.Application, claimed: socket.socket) -> AsyncIterator[HttpServer]:
    # Without `handler_cancellation`, work would go on for a client that has left.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_CUT_OFF_S)
    await runner.setup()
    loop = asyncio.get_running_loop()

    def connect() -> _RequestHandler:
        assert runner.server
        return _RequestHandler(
            runner.server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        try:
            claimed.listen(_BACKLOG)
        except OSError as error:  # another process claimed it too, and was ready first
            raise StartupError(f"Cannot listen at {url_of(claimed)}: {error.strerror}.") from error
        server = await loop.create_server(connect, sock=claimed, backlog=_BACKLOG)
        stack.callback(server.close)
        yield HttpServer(app, server)


class _RequestHandler(web.RequestHandler):
    """aiohttp would log and repeat a header that it cannot read, and that may be a key."""

    __slots__ = ()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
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
