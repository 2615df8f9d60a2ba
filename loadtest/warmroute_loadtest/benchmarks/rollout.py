"""The hit rate of chats on real replicas: steady, and while each replica is restarted in turn.

Run `python -m warmroute_loadtest.benchmarks.rollout`.
"""

import asyncio
import contextlib
import json
import random
from typing import Any

import aiohttp
import click

from warmroute_core.ports import reserve_ports
from warmroute_loadtest.benchmarks.client import first_token, random_prompt
from warmroute_loadtest.benchmarks.processes import (
    ServerProcess,
    running_replica,
    running_warmroute,
)
from warmroute_replica.config import DEMO_MODEL

_TURN_TOKENS = 16
_STEADY_ROUNDS = 2


class _Chats:
    def __init__(self, http: aiohttp.ClientSession, count: int, tokens: int) -> None:
        self._http, self._rng = http, random.Random(0)
        self._prompts = [random_prompt(tokens, self._rng) for _ in range(count)]
        self._hits = self._tokens = 0

    async def take_turns(self) -> None:
        """One for each."""
        for prompt in self._prompts:
            prompt += random_prompt(_TURN_TOKENS, self._rng)
        answers = await asyncio.gather(*(first_token(self._http, each) for each in self._prompts))
        self._hits += sum(hit for _, hit in answers)
        self._tokens += sum(map(len, self._prompts))

    def take_hit_rate(self) -> float:
        rate, self._hits, self._tokens = self._hits / self._tokens, 0, 0
        return rate


async def _until_all_serve(gateway: ServerProcess) -> None:
    while True:
        async with gateway.http.get(f"http://127.0.0.1:{gateway.admin_port}/stats") as response:
            if all(each["state"] == "serving" for each in (await response.json())["replicas"]):
                return
        await asyncio.sleep(0.1)


async def measure(arguments: list[str], replicas: int, chats: int, tokens: int) -> dict[str, Any]:
    """Each chat has a turn as a replica gets SIGTERM, and another once its successor serves."""
    async with contextlib.AsyncExitStack() as everything:
        ports = reserve_ports(replicas)
        lives = {
            port: await everything.enter_async_context(contextlib.AsyncExitStack())
            for port in ports
        }

        async def start(port: int) -> ServerProcess:
            return await lives[port].enter_async_context(running_replica(*arguments, port=port))

        urls = [each.url for each in await asyncio.gather(*map(start, ports))]
        gateway = await everything.enter_async_context(running_warmroute("gateway", *urls))
        traffic = _Chats(gateway.http, chats, tokens)
        await traffic.take_turns()
        traffic.take_hit_rate()
        for _ in range(_STEADY_ROUNDS):
            await traffic.take_turns()
        steady = traffic.take_hit_rate()
        for port in ports:
            await asyncio.gather(lives[port].aclose(), traffic.take_turns())
            await start(port)
            await _until_all_serve(gateway)
            await traffic.take_turns()
        rollout = traffic.take_hit_rate()
    return {"steady_hit_rate": steady, "rollout_hit_rate": rollout, "kept": rollout / steady}


@click.command(
    help=__doc__, context_settings={"show_default": True, "ignore_unknown_options": True}
)
@click.argument("replica_arguments", nargs=-1)
@click.option("--replicas", type=click.IntRange(min=2), default=3)
@click.option("--chats", type=click.IntRange(min=1), default=9)
@click.option("--tokens", type=click.IntRange(min=100), default=256, help="In a chat's opening.")
def main(replica_arguments: tuple[str, ...], replicas: int, chats: int, tokens: int) -> None:
    arguments = [*(replica_arguments or [DEMO_MODEL]), "--threads=1", "--kv-blocks=1024"]
    click.echo(json.dumps(asyncio.run(measure(arguments, replicas, chats, tokens)), indent=2))


if __name__ == "__main__":
    main()
