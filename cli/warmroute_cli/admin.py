"""How the operator's commands reach a gateway's admin port."""

import asyncio
from dataclasses import dataclass
from typing import Any

import aiohttp
import click


@dataclass(frozen=True, slots=True)
class AdminClient:
    url: str
    token: str | None
    flags: str = "--host and --admin-port"
    """That gave the URL."""

    def ask(self, method: str, path: str, timeout_s: float = 10, **fields: str) -> Any:
        """`fields` are the query of a GET, or the body of a POST."""
        return asyncio.run(self._ask(method, path, timeout_s, fields))

    async def _ask(self, method: str, path: str, timeout_s: float, fields: dict[str, str]) -> Any:
        options: dict[str, Any] = {"params" if method == "GET" else "json": fields}
        options["headers"] = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        options["timeout"] = aiohttp.ClientTimeout(timeout_s)
        try:
            async with aiohttp.request(method, self.url + path, **options) as response:
                answer = await response.json()
            if response.status == 404 and path in answer["error"]["message"]:
                raise ValueError(f"it has no {path}")
            if response.status != 200:
                raise click.ClickException(answer["error"]["message"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise click.ClickException(
                f"No gateway's admin port answers at {self.url} ({str(error) or 'timed out'}). "
                f"Check {self.flags}."
            ) from None
        return answer
