"""What oversized, large and endless traffic costs a gateway, over two mock replicas.

Run `python -m warmroute_loadtest.benchmarks.limits` with nothing else running. It needs Linux.
"""

import asyncio
import contextlib
import json
import random
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import click
import uvloop

from warmroute_loadtest.benchmarks.oversized import oversized_requests, send
from warmroute_loadtest.benchmarks.processes import ServerProcess, running_mock, running_warmroute
from warmroute_loadtest.words import text_of

_MIB = 2**20
CAP_MIB = 512
"""What the gateway may allocate beyond what it has when idle."""
_USUAL_PROMPT_TOKENS, _USUAL_STREAMS = 12_000, 200

Figures = dict[str, Any]


@contextlib.asynccontextmanager
async def capped_gateway(tokenizer: str, *mock_options: str) -> AsyncIterator[ServerProcess]:
    async with (
        running_mock(tokenizer, *mock_options) as first,
        running_mock(tokenizer, *mock_options) as second,
        running_warmroute("gateway", first.url, second.url) as gateway,
    ):
        await _complete(gateway, text_of(4000, random.Random(-1)), 1)  # starts its threads
        cap = gateway.process.memory_info().data + CAP_MIB * _MIB
        gateway.process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield gateway


async def refusals(tokenizer: str) -> Figures:
    figures = {}
    async with capped_gateway(tokenizer) as gateway:
        for name, pieces in oversized_requests().items():
            async with _metered(gateway) as cost:
                status, message = await send(gateway.port, pieces)
            await _complete(gateway, "It still serves.", 1)
            figures[name] = {"status": status, "message": message} | cost
    return figures


async def prompt_cost(tokenizer: str, tokens: int, count: int = 20) -> Figures:
    """Cold prompts, one at a time."""
    rng = random.Random(0)
    prompts = [text_of(tokens, rng) for _ in range(count)]
    blocks = f"--kv-blocks={count * tokens // 16}"
    async with capped_gateway(tokenizer, blocks) as gateway, _metered(gateway) as cost:
        for prompt in prompts:
            await _complete(gateway, prompt, 1)
    return cost


async def stream_cost(tokenizer: str, streams: int, tokens: int = 50) -> Figures:
    """All are open at once, with a token every 0.2 s."""
    rng, options = random.Random(0), ("--kv-blocks=65536", "--token-s=0.2")
    async with capped_gateway(tokenizer, *options) as gateway, _metered(gateway) as cost:
        prompts = (text_of(100, rng) for _ in range(streams))
        await asyncio.gather(*(_complete(gateway, each, tokens) for each in prompts))
    return cost


async def memory_over_time(tokenizer: str, prompts: int, readings: int = 5) -> Figures:
    """Resident MiB, by how many unique 128-token prompts have been served."""
    rng, clients, figures = random.Random(0), 16, {}
    async with capped_gateway(tokenizer) as gateway:

        async def serve_some() -> None:
            for _ in range(prompts // readings // clients):
                await _complete(gateway, text_of(128, rng), 1)

        for reading in range(readings + 1):
            resident = gateway.process.memory_info().rss
            figures[str(reading * prompts // readings)] = round(resident / _MIB, 1)
            await asyncio.gather(*(serve_some() for _ in range(clients * (reading < readings))))
    return figures


async def _complete(gateway: ServerProcess, prompt: str, tokens: int) -> None:
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True}
    async with gateway.http.post("/v1/completions", json=body) as response:
        if (await response.read()).count(b'"token_ids"') != tokens:
            raise click.ClickException("An answer was not whole.")


@contextlib.asynccontextmanager
async def _metered(gateway: ServerProcess) -> AsyncIterator[Figures]:
    """The figures are filled in at the end. Memory is sampled, so a brief peak can be missed."""
    process, cost = gateway.process, Figures()
    began_s, cpu_s = time.perf_counter(), sum(process.cpu_times()[:2])
    resident = peak = process.memory_info().rss

    async def sample() -> None:
        nonlocal peak
        while True:
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.005)

    sampling = asyncio.create_task(sample())
    try:
        yield cost
    finally:
        sampling.cancel()
    cost["seconds"] = round(time.perf_counter() - began_s, 3)
    cost["cpu_s"] = round(sum(process.cpu_times()[:2]) - cpu_s, 2)
    cost["added_mib"] = round((max(peak, process.memory_info().rss) - resident) / _MIB, 1)


async def _tenfold(measure: Callable[[int], Awaitable[Figures]], usual: int) -> Figures:
    """With a point between, since the smallest partly fits in memory that the process has free."""
    return {str(size): await measure(size) for size in (usual, 5 * usual, 10 * usual)}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--prompts", type=click.IntRange(min=80), default=100_000, help="Unique ones.")
def main(tokenizer: str, prompts: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def report(name: str, measuring: Coroutine[Any, Any, Figures]) -> None:
        click.echo(json.dumps({name: uvloop.run(measuring)}, indent=2))

    report("refusals", refusals(tokenizer))
    report("prompt_tokens", _tenfold(lambda n: prompt_cost(tokenizer, n), _USUAL_PROMPT_TOKENS))
    report("streams", _tenfold(lambda n: stream_cost(tokenizer, n), _USUAL_STREAMS))
    report("resident_mib", memory_over_time(tokenizer, prompts))


if __name__ == "__main__":
    main()
