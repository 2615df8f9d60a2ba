"""Kept-alive HTTP/1.1 connections to one replica, read by callback.

aiohttp's client wakes a task for each streamed event. Here the parser's callback hands the bytes
straight on, which halves the cost of a stream.
"""

import asyncio
import functools
import ssl
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from warmroute_core.errors import unavailable
from warmroute_core.overload.loop_lag import LoopLag
from warmroute_gateway.engines.control import is_own_shortage
from warmroute_gateway.pipeline.attempt import (
    ConnectTimeoutError,
    SilenceError,
    UnreachableError,
    UpstreamError,
)
from warmroute_gateway.pipeline.body import Pieces

_CONNECT_TIMEOUT_S = 5.0
_MAX_IDLE_CONNECTIONS = 256
_MAX_HEAD_BYTES = 2**16
HUNG_PATIENCE_S = 2.0


class Receiver(Protocol):
    """Gets one answer: its head, its body in pieces, and then its end or its failure."""

    patience_s: float
    """How long it will wait for progress."""

    @property
    def progress(self) -> int:
        """A count that rises while the answer is getting anywhere."""

    def on_head(self, status: int, headers: list[tuple[str, str]]) -> None: ...
    def on_data(self, data: bytes) -> None: ...
    def on_end(self, data: bytes) -> None: ...
    def on_failure(self, error: UpstreamError) -> None: ...


class StaleConnectionError(UpstreamError):
    """A kept-alive connection closed before any byte of the answer. That is nobody's fault."""


class Connection(asyncio.Protocol):
    def __init__(
        self, idle: "list[Connection]", connected: "set[Connection]", lag: LoopLag
    ) -> None:
        self._idle = idle
        self._clock = lag.attentive_s
        self._connected = connected
        self._heard_at: float | None = None
        """None while we are not reading."""
        self._reads = self._reads_swept = 0
        self._progress, self._progress_at = 0, 0.0
        self._transport: asyncio.Transport
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._answers = 0
        self.has_closed = False
        self._reset()

    def _reset(self) -> None:
        self._head_bytes = 0
        self._headers: list[tuple[str, str]] = []
        self._pieces: list[bytes] = []
        self._in_body = self._complete = self._ends_at_close = self._reusable = False

    @property
    def is_open(self) -> bool:
        return not (self.has_closed or self._transport.is_closing())

    def send(self, request: Pieces, receiver: Receiver) -> None:
        """After the loop's other new requests have been routed: in runs, both take less CPU."""
        self._receiver, self._progress = receiver, 0
        self._heard_at = self._progress_at = self._clock()
        asyncio.get_running_loop().call_soon(self._write, request, receiver)

    def _write(self, request: Pieces, receiver: Receiver) -> None:
        if self._receiver is receiver and self.is_open:
            self._transport.writelines(request)

    def pause(self, receiver: Receiver) -> None:
        if self._receiver is receiver and self.is_open:
            self._transport.pause_reading()
            self._heard_at = None

    def resume(self, receiver: Receiver) -> None:
        if self._receiver is receiver and self.is_open:
            self._transport.resume_reading()
            self._heard_at = self._progress_at = self._clock()

    def fail_if_silent(self, now_s: float, *, is_hung: bool) -> None:
        if (receiver := self._receiver) is None or self._heard_at is None:
            return
        if self._reads != self._reads_swept:
            self._reads_swept, self._heard_at = self._reads, now_s
        if receiver.progress != self._progress:
            self._progress, self._progress_at = receiver.progress, now_s
        if is_hung and now_s - self._heard_at > HUNG_PATIENCE_S:
            self.abandon(receiver)
            receiver.on_failure(UnreachableError("it has stopped answering"))
        elif now_s - self._progress_at > receiver.patience_s:
            self.abandon(receiver)
            sent = "nothing" if now_s - self._heard_at > receiver.patience_s else "no output"
            receiver.on_failure(SilenceError(f"it sent {sent} for {receiver.patience_s:g} s"))

    def abandon(self, receiver: Receiver | None) -> None:
        """Hang up, which makes the engine stop. Does nothing once the receiver's answer is over."""
        if self._receiver is receiver:
            self._receiver = None
            self._transport.abort()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connected.add(self)

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            self._transport.abort()
            return
        problem = None
        self._reads += 1
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            problem, self._reusable = f"its answer is not valid HTTP ({error})", False
        body, self._pieces = b"".join(self._pieces), []
        if self._complete:
            self._finish(receiver, body)
            return
        if body:
            receiver.on_data(body)
        elif not self._in_body:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                problem = "its answer's headers are too long"
        if problem:
            self.abandon(receiver)
            receiver.on_failure(UpstreamError(problem))

    def connection_lost(self, exc: Exception | None) -> None:
        self.has_closed = True
        self._connected.discard(self)
        del self._parser, self._transport  # each refers back to this
        if self in self._idle:
            self._idle.remove(self)
        receiver, self._receiver = self._receiver, None
        if receiver is None:
            return
        if self._ends_at_close and exc is None:
            receiver.on_end(b"")
        elif self._answers and not self._head_bytes and not self._in_body:
            receiver.on_failure(StaleConnectionError())
        else:
            receiver.on_failure(UpstreamError("it closed the connection"))

    def _finish(self, receiver: Receiver, body: bytes) -> None:
        reusable = self._reusable and not self._transport.get_write_buffer_size()
        self._receiver = None
        self._answers += 1
        self._reset()
        if reusable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(self)
        else:
            self._transport.abort()
        receiver.on_end(body)

    # The parser's callbacks

    def on_message_begin(self) -> None:
        if self._complete:
            raise UpstreamError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:  # trailers are dropped
            self._headers.append((name.decode().lower(), value.decode(errors="replace")))

    def on_headers_complete(self) -> None:
        status, headers, self._headers = self._parser.get_status_code(), self._headers, []
        if status < 200 or self._receiver is None:  # an interim answer
            return
        framed = any(
            name == "content-length" or (name == "transfer-encoding" and "chunked" in value.lower())
            for name, value in headers
        )
        self._in_body, self._ends_at_close = True, not framed
        self._receiver.on_head(status, headers)

    def on_body(self, body: bytes) -> None:
        if not self._in_body:
            raise UpstreamError("a body with an interim status")
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._complete, self._reusable = True, self._parser.should_keep_alive()


class Upstream:
    def __init__(self, url: str, key: str | None, lag: LoopLag) -> None:
        self._lag = lag
        parts = urlsplit(url)
        self._tls = _tls_context() if parts.scheme == "https" else None
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._prefix = parts.path
        self.authority = parts.netloc
        self._key_line = f"Authorization: Bearer {key}\r\n" if key else ""
        self.idle: list[Connection] = []
        self._connected: set[Connection] = set()

    def request_head(self, path: str, header_lines: str, body_bytes: int) -> bytes:
        return (
            f"POST {self._prefix}{path} HTTP/1.1\r\nHost: {self.authority}\r\n"
            f"Content-Length: {body_bytes}\r\n{self._key_line}{header_lines}\r\n"
        ).encode(errors="surrogateescape")

    def take_idle(self) -> Connection | None:
        while self.idle:
            if (connection := self.idle.pop()).is_open:
                return connection
        return None

    async def connect(self) -> Connection:
        try:
            async with self._lag.timeout(_CONNECT_TIMEOUT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self.idle, self._connected, self._lag),
                    self._host,
                    self._port,
                    ssl=self._tls,
                )
        except OSError as error:
            if is_own_shortage(error):
                raise unavailable("The gateway has run out of file descriptors.") from error
            kind = ConnectTimeoutError if isinstance(error, TimeoutError) else UnreachableError
            raise kind(error.strerror or "it does not accept connections") from error
        if not connection.is_open:
            raise UpstreamError("it closed the connection")
        return connection

    def fail_silent(self, *, is_hung: bool) -> None:
        """End the exchanges that have waited too long. One sweep is cheaper than a timer each."""
        now_s = self._lag.attentive_s()
        for connection in list(self._connected):
            connection.fail_if_silent(now_s, is_hung=is_hung)

    def close(self) -> None:
        while connection := self.take_idle():
            connection.abandon(None)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
