"""A client that minds its own business during a flood, and notes how long it is kept waiting."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from warmroute_loadtest.words import text_of

_PROMPT_WORDS = 3600
"""About 20 KB."""
_PAUSE_S = 0.25


@dataclass(slots=True)
class Bystander:
    http: aiohttp.ClientSession
    model: str
    key: str = ""
    gaps_s: list[float] = field(default_factory=list)
    """Between the events of its steady stream."""
    prompts_s: list[float] = field(default_factory=list)
    health_s: list[float] = field(default_factory=list)

    async def keep_streaming(self) -> None:
        body = {"prompt": "Count.", "max_tokens": 1000, "stream": True, "ignore_eos": True}
        while True:
            async with self._post(body) as response:
                last_at = None
                async for _ in response.content.iter_any():
                    now_s = time.perf_counter()
                    self.gaps_s.append(now_s - (last_at or now_s))
                    last_at = now_s

    async def keep_asking(self) -> None:
        rng = random.Random()
        while True:
            body = {"prompt": text_of(_PROMPT_WORDS, rng), "max_tokens": 1, "stream": True}
            began_at = time.perf_counter()
            async with self._post(body) as response:
                await response.read()
            self.prompts_s.append(time.perf_counter() - began_at)
            await asyncio.sleep(_PAUSE_S)

    async def keep_probing(self) -> None:
        """On a new connection each time, as a kubelet does."""
        while True:
            began_at = time.perf_counter()
            async with self.http.get("/health", headers={"Connection": "close"}):
                self.health_s.append(time.perf_counter() - began_at)
            await asyncio.sleep(_PAUSE_S)

    def _post(
        self, body: dict[str, Any]
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body, headers = body | {"model": self.model}, {"Authorization": f"Bearer {self.key}"}
        return self.http.post("/v1/completions", json=body, headers=headers)


@contextlib.asynccontextmanager
async def meanwhile(*endless: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """If one of them fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, endless))
        yield
        for task in tasks:
            task.cancel()
