"""Everything that the gateway itself asks of a replica, with the credentials that it needs."""

import contextlib
import errno
from contextlib import AbstractAsyncContextManager

import aiohttp
import msgspec

from warmroute_core.errors import quote
from warmroute_core.web import SECRET_HEADER
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.relay.headers import RANK_HEADER

PROBE_TIMEOUT_S = 4.0
_MAX_PAGE_BYTES = 64 * 2**20

ERRORS = (aiohttp.ClientError, TimeoutError, ValueError)
"""What a request, or the reading of its answer, can raise."""


class StatusError(ValueError):
    def __init__(self, request: str, status: int, body: bytes) -> None:
        hint = ". Check --upstream-key and --secret" if status in (401, 403) else ""
        super().__init__(f"{request} gave status {status}{hint}")
        self.status = status
        self.body = body


class Control:
    def __init__(self, url: str, config: GatewayConfig, http: aiohttp.ClientSession) -> None:
        self.url = url
        self._http = http
        key, secret = config.upstream_key, config.secret
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._secret = {SECRET_HEADER: secret} if secret else {}

    def open(
        self,
        path: str,
        timeout: aiohttp.ClientTimeout,
        body: object = None,
        *,
        with_secret: bool = False,
        rank: int | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """A GET, or a POST of `body`. The secret is for our own replicas alone."""
        headers = self._headers | self._secret if with_secret else self._headers
        return self._http.request(
            "GET" if body is None else "POST",
            self.url + path,
            json=body,
            headers=headers if rank is None else headers | {RANK_HEADER: str(rank)},
            timeout=timeout,
            allow_redirects=False,
        )

    async def ask(
        self,
        path: str,
        body: object = None,
        *,
        timeout_s: float = PROBE_TIMEOUT_S,
        with_secret: bool = False,
        rank: int | None = None,
    ) -> bytes:
        timeout, page = aiohttp.ClientTimeout(timeout_s), bytearray()
        async with self.open(path, timeout, body, with_secret=with_secret, rank=rank) as response:
            async for data in response.content.iter_any():
                page += data
                if len(page) > _MAX_PAGE_BYTES:
                    raise ValueError(f"{path} is over {_MAX_PAGE_BYTES >> 20} MiB")
        if response.status != 200:
            raise StatusError(f"{response.method} {path}", response.status, bytes(page))
        return bytes(page)


def is_refusal(error: Exception) -> bool:
    """Nothing listens there, so its process has ended or is about to."""
    return isinstance(error, OSError) and error.errno == errno.ECONNREFUSED


def is_silence(error: Exception) -> bool:
    """The process is frozen, or its machine has gone."""
    is_lost = isinstance(error, OSError) and error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return is_lost or isinstance(error, TimeoutError)


def reason_for(error: Exception) -> str:
    if not isinstance(error, StatusError):
        return str(error) or "it does not answer"
    detail = error.body.decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        detail = msgspec.json.decode(error.body)["error"]["message"]
    return f"{error}: {quote(detail, 400)}"
