"""Two things about one real replica: how a cached share of the prompt shortens the time to first
token, and how long running streams wait while a long prompt is computed.

Run `python -m warmroute_loadtest.benchmarks.first_token` with nothing else running.
"""

import asyncio
import itertools
import json
import random
import statistics
import time
from typing import Any

import aiohttp
import click

from warmroute_loadtest.benchmarks.client import complete, first_token, random_prompt
from warmroute_loadtest.benchmarks.processes import running_replica
from warmroute_replica.config import DEMO_MODEL

_SHARES = (0, 0.25, 0.5, 0.75, 0.9, 0.95)
_STREAMS = 4
_WARM_TOKENS = 10


async def by_cached_share(
    http: aiohttp.ClientSession, tokens: int, rounds: int, rng: random.Random
) -> list[dict[str, float]]:
    """Each round sends a cold prompt, and then ones that begin as it does."""
    results: dict[float, list[tuple[float, int]]] = {share: [] for share in _SHARES}
    for _ in range(rounds):
        cold = random_prompt(tokens, rng)
        for share in _SHARES:
            kept = round(share * tokens)
            prompt = cold[:kept] + random_prompt(tokens - kept, rng) if share else cold
            results[share].append(await first_token(http, prompt))
    rows = [[*map(statistics.median, zip(*each, strict=True))] for each in results.values()]
    return [
        {
            "share": share,
            "cached_tokens": cached,
            "ttft_s": ttft_s,
            "speed_up": rows[0][0] / ttft_s,
            "bound": tokens / (tokens - cached),
        }
        for share, (ttft_s, cached) in zip(_SHARES, rows, strict=True)
    ]


async def during_prefill(
    http: aiohttp.ClientSession, tokens: int, rng: random.Random
) -> dict[str, float]:
    arrivals: list[list[float]] = [[] for _ in range(_STREAMS)]
    progress = asyncio.Condition()

    async def follow(times_s: list[float]) -> None:
        async for at_s, _ in complete(http, random_prompt(16, rng), tokens):
            times_s.append(at_s)
            async with progress:
                progress.notify_all()

    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(follow(each)) for each in arrivals]
        async with progress:
            await progress.wait_for(lambda: min(map(len, arrivals)) >= _WARM_TOKENS)
        start_s = time.perf_counter()
        ttft_s, _ = await first_token(http, random_prompt(tokens, rng))
        for stream in streams:
            stream.cancel()
    end_s = start_s + ttft_s
    before = [[at_s for at_s in each if at_s < start_s] for each in arrivals]
    during = [[at_s for at_s in each if start_s <= at_s < end_s] for each in arrivals]
    spans = [[old[-1], *new, end_s] for old, new in zip(before, during, strict=True)]
    return {
        "prefill_s": ttft_s,
        "fewest_tokens_meanwhile": min(map(len, during)),
        "usual_gap_s": statistics.median(_gaps(before)),
        "longest_gap_s": max(_gaps(spans)),
    }


def _gaps(streams: list[list[float]]) -> list[float]:
    return [later - earlier for each in streams for earlier, later in itertools.pairwise(each)]


async def measure(arguments: list[str], tokens: int, rounds: int) -> dict[str, Any]:
    rng = random.Random(0)
    async with running_replica(*arguments) as replica:
        return {
            "by_cached_share": await by_cached_share(replica.http, tokens, rounds, rng),
            "during_prefill": await during_prefill(replica.http, 2 * tokens, rng),
        }


@click.command(
    help=__doc__, context_settings={"show_default": True, "ignore_unknown_options": True}
)
@click.argument("replica_arguments", nargs=-1)
@click.option(
    "--tokens", type=click.IntRange(min=100), default=2000, help="The long prompt has twice this."
)
@click.option("--rounds", type=click.IntRange(min=1), default=5)
def main(replica_arguments: tuple[str, ...], tokens: int, rounds: int) -> None:
    arguments = [*replica_arguments] or [DEMO_MODEL]
    click.echo(json.dumps(asyncio.run(measure(arguments, tokens, rounds)), indent=2))


if __name__ == "__main__":
    main()
