"""Carries control traffic to one replica over HTTP, with the credentials that it needs."""

import asyncio
import contextlib
import json
import zlib
from collections.abc import AsyncGenerator, Mapping
from urllib.parse import urlsplit

from warmroute_core.overload.loop_lag import LoopLag
from warmroute_core.web import SECRET_HEADER
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.engines.control import ERRORS, PROBE_TIMEOUT_S, RANK_HEADER, StatusError
from warmroute_gateway.fleet.connection import ControlConnection
from warmroute_gateway.fleet.tls import upstream_tls

MAX_PAGE_BYTES = 64 * 2**20
_CONNECT_TIMEOUT_S = 5.0
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class ControlClient:
    """It keeps one connection alive, for GETs. Only those are safe to send again if it is stale."""

    def __init__(self, url: str, config: GatewayConfig, lag: LoopLag) -> None:
        self.url = url
        self._parts = urlsplit(url)
        self._key, self._secret = config.upstream_key, config.secret
        self._ca_certs, self._lag = config.upstream_ca_certs, lag
        self._idle: ControlConnection | None = None
        self._keeps_connection = True

    async def ask(
        self,
        path: str,
        body: object = None,
        *,
        timeout_s: float = PROBE_TIMEOUT_S,
        with_secret: bool = False,
        rank: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        method = "GET"
        headers = {"Accept-Encoding": "gzip", **(headers or {})}  # metrics shrink to a tenth
        content = b"" if body is None else json.dumps(body).encode()
        if content:
            method = "POST"
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(content))}
        if rank is not None:
            headers[RANK_HEADER] = str(rank)
        request = self._head(method, path, headers, with_secret=with_secret) + content
        async with self._lag.timeout(timeout_s):
            connection = await self._exchange(request, may_repeat=not content)
        status, page, is_whole = connection.status, connection.take(), connection.has_ended
        self._keep_or_close(connection)
        if connection.is_gzipped:
            page = _inflate(page)
        if not is_whole or len(page) > MAX_PAGE_BYTES:
            raise ValueError(f"{path} is over {MAX_PAGE_BYTES >> 20} MiB")
        if status != 200:
            raise StatusError(f"{method} {path}", status, page)
        return page

    async def stream(self, path: str, silence_s: float) -> AsyncGenerator[bytes]:
        request = self._head("GET", path, {}, with_secret=True)
        async with self._lag.timeout(_CONNECT_TIMEOUT_S):
            connection = await self._connect()
        with contextlib.closing(connection):
            connection.send(request)
            async with self._lag.timeout(silence_s):
                await connection.wait_for(0)
            if connection.status == 401:
                raise ValueError("give the gateway and the replica the same --secret")
            if connection.status != 200:
                raise ValueError(f"GET {path} gave status {connection.status}")
            yield b""
            while True:
                if data := connection.take():
                    yield data
                elif connection.has_ended:
                    return
                else:
                    async with self._lag.timeout(silence_s):
                        await connection.wait_for(1)

    def close(self) -> None:
        """It can still be used, with a new connection each time."""
        self._keeps_connection = False
        if self._idle:
            self._idle.close()

    def _head(self, method: str, path: str, headers: dict[str, str], *, with_secret: bool) -> bytes:
        lines = [f"{method} {self._parts.path}{path} HTTP/1.1", f"Host: {self._parts.netloc}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if self._key:
            lines.append(f"Authorization: Bearer {self._key}")
        if with_secret and self._secret:
            lines.append(f"{SECRET_HEADER}: {self._secret}")
        if "\n" in (joined := "".join(lines)) or "\r" in joined:
            raise ValueError("--upstream-key and --secret may not hold a line break")
        return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")

    async def _exchange(self, request: bytes, *, may_repeat: bool) -> ControlConnection:
        if may_repeat and (idle := self._idle) and idle.is_reusable:
            self._idle = None
            try:
                return await _answered(idle, request)
            except ERRORS:
                if idle.has_begun:
                    raise
        return await _answered(await self._connect(), request)

    async def _connect(self) -> ControlConnection:
        tls = upstream_tls(self._ca_certs) if self._parts.scheme == "https" else None
        host, port = self._parts.hostname or "", self._parts.port or (443 if tls else 80)
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(ControlConnection, host, port, ssl=tls))[1]

    def _keep_or_close(self, connection: ControlConnection) -> None:
        has_one = self._idle and self._idle.is_reusable
        if self._keeps_connection and connection.is_reusable and not has_one:
            self._idle = connection
        else:
            connection.close()


async def _answered(connection: ControlConnection, request: bytes) -> ControlConnection:
    """With the whole answer, or more of it than a page may be."""
    try:
        connection.send(request)
        await connection.wait_for(MAX_PAGE_BYTES + 1)
    except BaseException:
        connection.close()
        raise
    return connection


def _inflate(page: bytes) -> bytes:
    """It stops just past the limit."""
    try:
        return zlib.decompressobj(_GZIP_FORMAT).decompress(page, MAX_PAGE_BYTES + 1)
    except zlib.error as error:
        raise ValueError(f"its answer is not valid gzip ({error})") from None
