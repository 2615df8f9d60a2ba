"""A stream's longest gap beside one long cold prompt, without a prefill replica and with one.

Run `python -m warmroute_loadtest.benchmarks.split` with nothing else running.
"""

import asyncio
import contextlib
import itertools
import json
import random
import time
from typing import Any

import aiohttp
import click

from warmroute_loadtest.benchmarks.client import ANSWER_TOKENS, complete, random_prompt
from warmroute_loadtest.benchmarks.processes import running_replica, running_warmroute
from warmroute_replica.config import DEMO_MODEL


async def _beside_a_stream(http: aiohttp.ClientSession, tokens: int) -> dict[str, Any]:
    rng, times_s, texts, has_begun = random.Random(0), [], list[str](), asyncio.Event()
    opening, prompt = random_prompt(32, rng), random_prompt(tokens, rng)

    async def stream() -> None:
        async for at_s, event in complete(http, opening, tokens):
            times_s.append(at_s)
            texts.extend(each["text"] for each in event["choices"])
            has_begun.set()

    streaming = asyncio.create_task(stream())
    await has_begun.wait()
    start_s = time.perf_counter()
    events = [each async for each in complete(http, prompt, ANSWER_TOKENS)]
    if streaming.done():
        raise click.ClickException("The stream ended before the long prompt did.")
    streaming.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await streaming
    return {
        "longest_gap_s": max(b - a for a, b in itertools.pairwise(times_s)),
        "long_ttft_s": events[0][0] - start_s,
        "long_text": "".join(each["text"] for _, event in events for each in event["choices"]),
        "stream_text": "".join(texts),
    }


async def measure(arguments: list[str], tokens: int) -> dict[str, Any]:
    runs = []
    async with running_replica(*arguments) as decode, running_replica(*arguments) as prefill:
        for more in ([], [f"--prefill={prefill.url}"]):
            async with running_warmroute("gateway", decode.url, *more) as gateway:
                runs.append(await _beside_a_stream(gateway.http, tokens))
            (await decode.http.post("/reset_prefix_cache")).release()
    shorter, longer = sorted((each.pop("stream_text") for each in runs), key=len)
    whole, split = runs
    return {
        "is_text_the_same": longer.startswith(shorter)
        and whole.pop("long_text") == split.pop("long_text"),
        "whole": whole,
        "split": split,
        "gap_ratio": split["longest_gap_s"] / whole["longest_gap_s"],
    }


@click.command(
    help=__doc__, context_settings={"show_default": True, "ignore_unknown_options": True}
)
@click.argument("replica_arguments", nargs=-1)
@click.option("--tokens", type=click.IntRange(min=600), default=4000)
def main(replica_arguments: tuple[str, ...], tokens: int) -> None:
    arguments = [*(replica_arguments or [DEMO_MODEL]), "--threads=1", f"--kv-blocks={tokens // 4}"]
    click.echo(json.dumps(asyncio.run(measure(arguments, tokens)), indent=2))


if __name__ == "__main__":
    main()
