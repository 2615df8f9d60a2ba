"""Carries control traffic to one replica over HTTP, with the credentials that it needs."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

import aiohttp

from warmroute_core.overload.loop_lag import LoopLag
from warmroute_core.web import SECRET_HEADER
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.engines.control import PROBE_TIMEOUT_S, RANK_HEADER, StatusError

_MAX_PAGE_BYTES = 64 * 2**20


class ControlClient:
    def __init__(
        self, url: str, config: GatewayConfig, http: aiohttp.ClientSession, lag: LoopLag
    ) -> None:
        self._lag = lag
        self.url = url
        self._http = http
        key, secret = config.upstream_key, config.secret
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._with_secret = self._headers | ({SECRET_HEADER: secret} if secret else {})

    async def ask(
        self,
        path: str,
        body: object = None,
        *,
        timeout_s: float = PROBE_TIMEOUT_S,
        with_secret: bool = False,
        rank: int | None = None,
    ) -> bytes:
        headers, page = self._with_secret if with_secret else self._headers, bytearray()
        headers = headers if rank is None else headers | {RANK_HEADER: str(rank)}
        async with (
            self._lag.timeout(timeout_s),
            self._open(path, body, headers, aiohttp.ClientTimeout()) as response,
        ):
            async for data in response.content.iter_any():
                page += data
                if len(page) > _MAX_PAGE_BYTES:
                    raise ValueError(f"{path} is over {_MAX_PAGE_BYTES >> 20} MiB")
        if response.status != 200:
            raise StatusError(f"{response.method} {path}", response.status, bytes(page))
        return bytes(page)

    async def stream(self, path: str, silence_s: float) -> AsyncGenerator[bytes]:
        timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=silence_s)
        async with self._open(path, None, self._with_secret, timeout) as response:
            if response.status == 401:
                raise ValueError("give the gateway and the replica the same --secret")
            if response.status != 200:
                raise ValueError(f"GET {path} gave status {response.status}")
            yield b""
            async for data in response.content.iter_any():
                yield data

    @contextlib.asynccontextmanager
    async def _open(
        self, path: str, body: object, headers: dict[str, str], limit: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if body is None else "POST", self.url + path
        try:
            async with self._http.request(
                method, url, json=body, headers=headers, timeout=limit, allow_redirects=False
            ) as response:
                yield response
        except aiohttp.ClientError as error:  # so that callers need not know of aiohttp
            raise error if isinstance(error, OSError) else ValueError(str(error)) from None
