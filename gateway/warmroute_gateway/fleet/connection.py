"""One HTTP/1.1 connection for control traffic.

With aiohttp's client, a large fleet's probes would take several times the CPU.
"""

import asyncio
from typing import cast

import httptools

_MAX_HEAD_BYTES = 2**16
_READ_AHEAD_BYTES = 2**17


class ControlConnection(asyncio.Protocol):
    """Call `send`, and then `wait_for` and `take` until the answer `has_ended`."""

    def __init__(self) -> None:
        self._transport: asyncio.Transport | None = None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._failure: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._forget_answer()
        self.has_ended = True

    def _forget_answer(self) -> None:
        self.status = 0
        """Zero until the head has come."""
        self.has_begun = self.has_ended = self.is_gzipped = False
        self._is_framed = self._keeps_alive = False
        self._pieces: list[bytes] = []
        self._unread_bytes = self._wanted_bytes = 0

    @property
    def is_reusable(self) -> bool:
        return self._keeps_alive and self._transport is not None

    def send(self, request: bytes) -> None:
        self._forget_answer()
        if self._transport and not self._transport.is_closing():
            self._transport.write(request)

    async def wait_for(self, wanted_bytes: int) -> None:
        """Until the head and so many bytes have come, or the whole answer. Raises if it breaks."""
        self._wanted_bytes = wanted_bytes
        while not self._has_enough():
            if self._failure:
                raise self._failure
            if self._transport:
                self._transport.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def take(self) -> bytes:
        """What has come of the body since the last call."""
        body, self._pieces, self._unread_bytes = b"".join(self._pieces), [], 0
        return body

    def close(self) -> None:
        if transport := self._transport:
            self._transport = None
            transport.abort()

    def _has_enough(self) -> bool:
        return self.has_ended or (self.status > 0 and self._unread_bytes >= self._wanted_bytes)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, reason: str) -> None:
        self._failure = ValueError(reason)
        self.close()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.has_ended or not (self._parser and self._transport):
            self._fail("it answered before it was asked")
            return
        self.has_begun = True
        self._unread_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"its answer is not valid HTTP ({error})")
            return
        if not self.status and self._unread_bytes > _MAX_HEAD_BYTES:
            self._fail("its answer's headers are too long")
        elif self._has_enough():
            self._wake()
            if self._unread_bytes > _READ_AHEAD_BYTES and not self.has_ended:
                self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = self._parser = None  # each refers back to this
        if self.status and not (self._is_framed or self._failure or exc):
            self.has_ended = True
        self._failure = self._failure or exc or ValueError("it closed the connection")
        self._wake()

    # The parser's callbacks

    def on_message_begin(self) -> None:
        if self.has_ended:
            raise ValueError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        match name.lower():
            case b"content-length":
                self._is_framed = True
            case b"transfer-encoding":
                self._is_framed = b"chunked" in value.lower()
            case b"content-encoding":
                self.is_gzipped = value.lower() == b"gzip"

    def on_headers_complete(self) -> None:
        if self._parser and (status := self._parser.get_status_code()) >= 200:  # not interim
            self.status = status

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        if self._parser and self.status:
            self.has_ended, self._keeps_alive = True, self._parser.should_keep_alive()
