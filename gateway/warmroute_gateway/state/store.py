"""The connection to Valkey or Redis, and whether it is answering."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis import asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from warmroute_core.errors import StartupError
from warmroute_core.overload.loop_lag import LoopLag

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PREFIX = f"warmroute:{FORMAT_VERSION}:"
"""Of every key. Releases with different formats can so use one store and not harm each other."""
PATIENCE_S = 0.5
LEASE_S = 2.0
"""How long what a gateway has in the store outlasts its last word: its leases and its counts."""
_CONNECT_S = 3.0
_CONNECTIONS = 8
_SCRIPTS = ("heartbeat", "limits", "owners", "stored_responses")


class StoreError(Exception):
    pass


class Store:
    def __init__(self, url: str, lag: LoopLag, on_loss: Callable[[], None]) -> None:
        """`on_loss` is called when it stops answering."""
        self.is_up = False
        self.name = urlsplit(url).netloc.rpartition("@")[2]
        """With no password."""
        self._lag, self._on_loss = lag, on_loss
        self._problem: str | None = None
        try:
            pool = redis.BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                protocol=2,  # not every server that speaks Redis's protocol has the later one
                retry=Retry(NoBackoff(), 0),
                socket_timeout=None,  # its timer can swallow a task's cancellation
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (RedisError, TypeError, ValueError) as error:
            raise StartupError(f"Cannot use the options in the URL of --state: {error}") from None
        self._client = redis.Redis.from_pool(pool)
        folder = resources.files(__package__)
        self._scripts = {
            name: self._client.register_script((folder / f"{name}.lua").read_text())
            for name in _SCRIPTS
        }

    async def connect(self, *, is_starting: bool = False) -> None:
        """With more time than a command gets, for DNS and TLS. Raises `StoreError`."""
        with contextlib.suppress(RedisError, OSError):  # the idle ones may be as dead as the last
            await self._client.connection_pool.disconnect(inuse_connections=False)
        try:
            await self._call(self._client.ping(), _CONNECT_S)
        except StoreError as error:
            if is_starting and isinstance(error.__cause__, AuthenticationError):
                message = f"The store at {self.name} refuses the user or password in --state."
                raise StartupError(message) from None
            if is_starting and isinstance(cause := error.__cause__, ResponseError):
                raise StartupError(f"The store at {self.name} refuses --state: {cause}") from None
            raise

    async def run(self, script: str, argument: object) -> Any:
        """One of the `.lua` files, which gets `argument` as JSON. Raises `StoreError`."""
        running = self._scripts[script]([PREFIX], [msgspec.json.encode(argument)])
        return await self._call(running, PATIENCE_S)

    def mark_up(self) -> None:
        if not self.is_up:
            log.info("Sharing state through the store at %s", self.name)
        self.is_up, self._problem = True, None

    def mark_down(self, problem: str) -> None:
        if not self._problem:
            log.warning(
                "The store at %s cannot be used, so this gateway routes and counts limits by "
                "itself: %s",
                self.name,
                problem,
            )
        self.is_up, self._problem = False, problem
        self._on_loss()

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, command: Awaitable[Any], patience_s: float) -> Any:
        try:
            async with self._lag.timeout(patience_s):
                return await command
        except (RedisError, OSError, asyncio.IncompleteReadError) as error:
            self.mark_down(str(error) or f"it did not answer within {patience_s:g} s")
            raise StoreError from error
