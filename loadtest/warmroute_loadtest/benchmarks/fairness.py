"""One tenant's time to first token, alone and while another floods two real replicas.

Run `python -m warmroute_loadtest.benchmarks.fairness` with nothing else running.
"""

import asyncio
import hashlib
import json
import random
import statistics
import tempfile
from pathlib import Path

import aiohttp
import click

from warmroute_loadtest.benchmarks.client import chat
from warmroute_loadtest.benchmarks.processes import running_warmroute
from warmroute_loadtest.words import text_of

_FLOODER, _QUIET = "flooder", "quiet"
"""Each is a tenant's name and its key."""


async def measure(
    http: aiohttp.ClientSession, tokens: int, flood_tokens: int, flood: int, samples: int
) -> dict[str, float]:
    rng, flooder_s = random.Random(0), list[float]()

    async def ttft_s(key: str, size: int) -> float:
        return (await chat(http, [{"role": "user", "content": text_of(size, rng)}], key)).ttft_s

    async def median_s(key: str, size: int, pause_s: float = 0) -> float:
        times_s = []
        for _ in range(samples):
            await asyncio.sleep(rng.uniform(0, pause_s))  # so that it meets a prefill at any point
            times_s.append(await ttft_s(key, size))
        return statistics.median(times_s)

    async def keep_flooding() -> None:
        while True:
            flooder_s.append(await ttft_s(_FLOODER, flood_tokens))

    prefill_s, alone_s = await median_s(_FLOODER, flood_tokens), await median_s(_QUIET, tokens)
    async with asyncio.TaskGroup() as group:
        flooding = [group.create_task(keep_flooding()) for _ in range(flood)]
        flooded_s = await median_s(_QUIET, tokens, prefill_s)
        for task in flooding:
            task.cancel()
    return {
        "alone_s": alone_s,
        "flooded_s": flooded_s,
        "flooders_prefill_s": prefill_s,
        "flooders_own_s": statistics.median(flooder_s),
        "share_of_twice_alone_plus_a_prefill": flooded_s / (2 * alone_s + prefill_s),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--tokens", type=click.IntRange(min=1), default=400, help="In the quiet one's.")
@click.option("--flood-tokens", type=click.IntRange(min=1), default=400)
@click.option("--flood", type=click.IntRange(min=1), default=32, help="Requests kept open.")
@click.option("--samples", type=click.IntRange(min=3), default=15)
def main(model: str | None, **sizes: int) -> None:
    async def run(config: str) -> dict[str, float]:
        async with running_warmroute("up", *filter(None, [model]), f"--config={config}") as fleet:
            return await measure(fleet.http, **sizes)

    tenants = {
        name: {"keys": [f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"]}
        for name in (_FLOODER, _QUIET)
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps({"version": 1, "tenants": tenants}))
        click.echo(json.dumps(asyncio.run(run(str(config))), indent=2))


if __name__ == "__main__":
    main()
