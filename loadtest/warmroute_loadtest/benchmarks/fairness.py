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

from warmroute_loadtest.benchmarks.client import ANSWER_TOKENS, chat
from warmroute_loadtest.benchmarks.processes import running_warmroute
from warmroute_loadtest.words import text_of

_FLOODER, _QUIET = "flooder", "quiet"
"""Each is a tenant's name and its key."""


async def measure(
    http: aiohttp.ClientSession,
    tokens: int,
    flood_tokens: int,
    flood: int,
    samples: int,
    flood_answer_tokens: int = ANSWER_TOKENS,
) -> dict[str, float]:
    rng, flooder_s = random.Random(0), list[float]()

    is_over = False

    async def ttft_s(key: str, size: int, **fields: object) -> float:
        messages = [{"role": "user", "content": text_of(size, rng)}]
        return (await chat(http, messages, key, **fields)).ttft_s

    async def median_s(key: str, size: int, pause_s: float = 0) -> float:
        times_s = []
        for _ in range(samples):
            await asyncio.sleep(rng.uniform(0, pause_s))  # so that it meets a prefill at any point
            times_s.append(await ttft_s(key, size))
        return statistics.median(times_s)

    async def keep_flooding() -> None:
        answer = {"max_tokens": flood_answer_tokens, "ignore_eos": True}
        while not is_over:
            flooder_s.append(await ttft_s(_FLOODER, flood_tokens, **answer))

    prefill_s, alone_s = await median_s(_FLOODER, flood_tokens), await median_s(_QUIET, tokens)
    async with asyncio.TaskGroup() as group:
        for _ in range(flood):
            group.create_task(keep_flooding())
        flooded_s = await median_s(_QUIET, tokens, prefill_s)
        is_over = True  # and the flood's open requests must all finish
    return {
        "alone_s": alone_s,
        "flooded_s": flooded_s,
        "flooders_prefill_s": prefill_s,
        "flooders_own_s": statistics.median(flooder_s),
        "share_of_twice_alone_plus_a_prefill": flooded_s / (2 * alone_s + prefill_s),
        "share_of_one_and_a_half_alone_plus_a_prefill": flooded_s / (1.5 * alone_s + prefill_s),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--tokens", type=click.IntRange(min=1), default=400, help="In the quiet one's.")
@click.option("--flood-tokens", type=click.IntRange(min=1), default=400)
@click.option("--flood", type=click.IntRange(min=1), default=32, help="Requests kept open.")
@click.option("--samples", type=click.IntRange(min=3), default=15)
@click.option("--flood-answer-tokens", type=click.IntRange(min=1), default=ANSWER_TOKENS)
@click.option("--batch", is_flag=True, help="The flooder is a batch tenant.")
def main(model: str | None, batch: bool, **sizes: int) -> None:
    async def run(config: str) -> dict[str, float]:
        async with running_warmroute("up", *filter(None, [model]), f"--config={config}") as fleet:
            return await measure(fleet.http, **sizes)

    tenants: dict[str, dict[str, object]] = {
        name: {"keys": [f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"]}
        for name in (_FLOODER, _QUIET)
    }
    tenants[_FLOODER]["class"] = "batch" if batch else "interactive"
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps({"version": 1, "tenants": tenants}))
        click.echo(json.dumps(asyncio.run(run(str(config))), indent=2))


if __name__ == "__main__":
    main()
