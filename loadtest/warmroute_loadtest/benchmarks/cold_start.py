"""A new replica's first token for a prompt that another has written to a shared disk cache.

Run `python -m warmroute_loadtest.benchmarks.cold_start s3://BUCKET/PREFIX`, or name a folder.
"""

import asyncio
import json
import random
from typing import Any

import click

from warmroute_loadtest.benchmarks.client import first_token, random_prompt
from warmroute_loadtest.benchmarks.processes import running_replica
from warmroute_replica.config import DEMO_MODEL

_WRITING_S = 5.0


async def measure(arguments: list[str], tokens: int) -> dict[str, Any]:
    rng, found = random.Random(), {}
    prompt = random_prompt(tokens, rng)
    for name in ("computed", "read"):
        async with running_replica(*arguments) as replica:
            await first_token(replica.http, random_prompt(8, rng))  # a first step is slow
            ttft_s, hit = await first_token(replica.http, prompt)
            found[name] = {"ttft_s": ttft_s, "cached_tokens": hit}
            await asyncio.sleep(_WRITING_S)
    return {**found, "speed_up": found["computed"]["ttft_s"] / found["read"]["ttft_s"]}


@click.command(
    help=__doc__, context_settings={"show_default": True, "ignore_unknown_options": True}
)
@click.argument("disk_cache")
@click.argument("replica_arguments", nargs=-1)
@click.option("--tokens", type=click.IntRange(min=100), default=2000)
def main(disk_cache: str, replica_arguments: tuple[str, ...], tokens: int) -> None:
    arguments = [*(replica_arguments or [DEMO_MODEL]), f"--disk-cache={disk_cache}"]
    click.echo(json.dumps(asyncio.run(measure(arguments, tokens)), indent=2))


if __name__ == "__main__":
    main()
