"""The client's end of a stream. It can outlast one replica's answer, and be fed by the next."""

import asyncio
import logging
from collections.abc import Awaitable

from aiohttp import web
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict

from warmroute_core.web import SHUTDOWN

log = logging.getLogger(__name__)


class Downstream:
    def __init__(self, request: web.Request, patience_s: float) -> None:
        """A client that reads nothing for `patience_s` is cut off."""
        self.request = request
        self.response: web.StreamResponse | None = None
        """Set once the stream's headers have been sent."""
        self.has_output = False
        """Whether the client has had any of an answer. Comments may have gone before that."""
        self.has_whole_events = True
        """If not, as when it is compressed, nothing can be added to it."""
        self._patience_s = patience_s
        self._writer: AbstractStreamWriter | None = None
        self._transport: asyncio.Transport | None = None
        self._is_chunked = False

    @property
    def has_begun(self) -> bool:
        return self.response is not None

    async def start(self, headers: CIMultiDict[str]) -> None:
        """Does nothing the second time."""
        if self.response is None:
            response = self.response = web.StreamResponse(headers=headers)
            if self.request.app[SHUTDOWN].has_begun:
                response.force_close()
            self._writer = await response.prepare(self.request)
            self._is_chunked = "Transfer-Encoding" in response.headers
            await response.write(b"")  # makes sure that the headers have gone
            self._transport = self.request.transport

    async def keep_alive(self, headers: CIMultiDict[str]) -> None:
        """So that no proxy gives up on a stream whose first token is slow to come."""
        await self.start(headers)
        self.write(b":\n\n")

    def write(self, data: bytes) -> bool:
        """False if the client has fallen behind, and `catch_up` is due."""
        transport = self._transport
        if not data or transport is None or transport.is_closing():
            return True
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return not self.request.protocol.writing_paused

    async def catch_up(self) -> None:
        if self._writer and self.request.protocol.writing_paused:
            await self._patiently(self._writer.drain())

    async def finish(self, data: bytes) -> None:
        assert self.response is not None
        await self._patiently(self.response.write_eof(data))

    async def fail(self, event: bytes) -> None:
        """End with an error event, or else in a way that cannot pass for a whole answer."""
        if self.has_whole_events:
            await self.finish(event)
        elif self._transport:
            self._transport.close()

    async def _patiently(self, writing: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._patience_s):
                await writing
        except TimeoutError:
            if self._transport:
                self._transport.abort()
            log.warning("The client was cut off: it read nothing for `limits.slow_reader_s`")
            raise ConnectionError from None
