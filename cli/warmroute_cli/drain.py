"""`warmroute drain`: asks a gateway to empty one replica, and waits until it has."""

import asyncio
from typing import Any

import aiohttp
import click

_POLL_S = 0.2


async def run_drain(admin_url: str, token: str | None, replica: str, *, undo: bool) -> None:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(10)) as http:
        state = await _ask(http, "POST", admin_url, "/undrain" if undo else "/drain", replica)
        name, shown = state["replica"], None
        if undo:
            click.echo(f"{name} is no longer drained.")
            return
        if not state["others_in_service"]:
            click.echo("No other replica of its model is in service: requests get a 503.", err=True)
        while left := state["requests_in_flight"]:
            if left != shown:
                click.echo(f"{name} gets no new requests. Waiting for {left} to end.")
            shown = left
            await asyncio.sleep(_POLL_S)
            state = await _ask(http, "GET", admin_url, "/drain", replica)
            if not state["drained"]:
                raise click.ClickException(f"{name} has restarted, or its drain was undone.")
        click.echo(f"{name} is empty. It gets requests again when it restarts, or after --undo.")


async def _ask(
    http: aiohttp.ClientSession, method: str, admin_url: str, path: str, replica: str
) -> Any:
    options: dict[str, Any] = {"params" if method == "GET" else "json": {"replica": replica}}
    try:
        async with http.request(method, admin_url + path, **options) as response:
            answer = await response.json()
        if response.status != 200:
            raise click.ClickException(answer["error"]["message"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
        raise click.ClickException(
            f"No gateway's admin port answers at {admin_url} ({error or 'timed out'}). "
            "Check --host and --admin-port."
        ) from None
    return answer
