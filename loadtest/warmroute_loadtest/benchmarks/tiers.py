"""The time to first token of one long prompt on real replicas: computed, and from each tier.

Run `python -m warmroute_loadtest.benchmarks.tiers` with nothing else running.
"""

import asyncio
import json
import os
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from warmroute_loadtest.benchmarks.client import first_token, random_prompt
from warmroute_loadtest.benchmarks.processes import running_replica
from warmroute_replica.config import DEMO_MODEL

_BLOCK_SIZE = 16


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure(arguments: list[str], tokens: int, rounds: int, folder: Path) -> dict[str, Any]:
    """The pool holds one prompt, so each sends the one before it down a tier."""
    rng, results = random.Random(0), defaultdict(list)
    pool = f"--block-size={_BLOCK_SIZE}", f"--kv-blocks={tokens // _BLOCK_SIZE + 1}"
    async with (
        running_replica(*arguments, *pool, "--host-cache-gib=1") as host,
        running_replica(*arguments, *pool, f"--disk-cache={folder}") as disk,
    ):
        for _ in range(rounds):
            prompt, other = random_prompt(tokens, rng), random_prompt(tokens, rng)
            results["computed"].append(await first_token(host.http, prompt))
            results["device"].append(await first_token(host.http, prompt))
            await first_token(host.http, other)
            results["host"].append(await first_token(host.http, prompt))
            results["computed_and_saved"].append(await first_token(disk.http, prompt))
            await first_token(disk.http, other)
            await asyncio.sleep(0.5)  # for the writes, or it would read their buffers
            results["disk_in_page_cache"].append(await first_token(disk.http, prompt))
            await asyncio.to_thread(_drop_from_page_cache, folder)
            results["disk"].append(await first_token(disk.http, other))
    medians = {name: [*map(statistics.median, zip(*r, strict=True))] for name, r in results.items()}
    return {
        name: {"cached_tokens": hit, "ttft_s": ttft_s, "speed_up": medians["computed"][0] / ttft_s}
        for name, (ttft_s, hit) in medians.items()
    }


@click.command(
    help=__doc__, context_settings={"show_default": True, "ignore_unknown_options": True}
)
@click.argument("replica_arguments", nargs=-1)
@click.option("--tokens", type=click.IntRange(min=100), default=2000)
@click.option("--rounds", type=click.IntRange(min=1), default=5)
def main(replica_arguments: tuple[str, ...], tokens: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = measure([*replica_arguments] or [DEMO_MODEL], tokens, rounds, Path(folder))
        click.echo(json.dumps(asyncio.run(work), indent=2))


if __name__ == "__main__":
    main()
