"""The client's end of a stream. It can outlast one replica's answer, and be fed by the next."""

import asyncio
import logging

from warmroute_core.http1.messages import HeaderLines, HttpRequest
from warmroute_core.web import Shutdown

log = logging.getLogger(__name__)


class Downstream:
    def __init__(self, request: HttpRequest, shutdown: Shutdown, patience_s: float) -> None:
        """A client that reads nothing for `patience_s` is cut off."""
        self.request = request
        self.has_output = False
        """Whether the client has had any of an answer. Comments may have gone before that."""
        self.has_whole_events = True
        """If not, as when it is compressed, nothing can be added to it."""
        self._shutdown = shutdown
        self._patience_s = patience_s

    @property
    def has_begun(self) -> bool:
        return self.request.has_answer

    @property
    def chunk_transport(self) -> asyncio.Transport | None:
        """Where a whole chunk can be written as it came, if this client takes chunks."""
        return self.request.transport if self.request.is_http_1_1 else None

    def start(self, headers: HeaderLines, data: bytes) -> None:
        """As `write`, with the headers first if they have not gone."""
        request, head = self.request, b""
        if not request.has_answer:
            request.keeps_alive &= not self._shutdown.has_begun
            head = request.stream_head(headers)
        self._send(head + self._framed(data))

    def keep_alive(self, headers: HeaderLines) -> None:
        """So that no proxy gives up on a stream whose first token is slow to come."""
        self.start(headers, b":\n\n")

    def write(self, data: bytes) -> bool:
        """False if the client has fallen behind, and `catch_up` is due."""
        self._send(self._framed(data))
        return self.request.writable.is_set()

    async def catch_up(self) -> None:
        if self.request.writable.is_set():
            return
        try:
            async with asyncio.timeout(self._patience_s):
                await self.request.writable.wait()
        except TimeoutError:
            self.request.transport.abort()
            log.warning("The client was cut off: it read nothing for `limits.slow_reader_s`")
            raise ConnectionError from None

    async def finish(self, data: bytes) -> None:
        if self.request.transport.is_closing():
            raise ConnectionResetError
        self._send(self._framed(data) + (b"0\r\n\r\n" if self.request.is_http_1_1 else b""))
        await self.catch_up()

    async def fail(self, event: bytes) -> None:
        """End with an error event, or else in a way that cannot pass for a whole answer."""
        if self.has_whole_events:
            await self.finish(event)
        else:
            self.request.transport.close()

    def _framed(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self.request.is_http_1_1 else data

    def _send(self, wire: bytes) -> None:
        if not self.request.transport.is_closing():
            self.request.transport.write(wire)
