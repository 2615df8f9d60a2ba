"""What one tenant's floods cost another tenant, and the gateway.

Run `python -m warmroute_loadtest.benchmarks.stalls COMMAND` with nothing else running. It needs
Linux. The floods go to one mock replica and the other tenant's requests to a second, so that any
wait is the gateway's.
"""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import os
import random
import re
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import click
import psutil
import uvloop

from warmroute_core.bodies import Json
from warmroute_loadtest.benchmarks import floods
from warmroute_loadtest.benchmarks.bystander import Bystander, meanwhile
from warmroute_loadtest.benchmarks.processes import (
    ServerProcess,
    running_mock,
    running_replica,
    running_warmroute,
)

_MIB = 2**20
_KV_BLOCKS = "--kv-blocks=16384"
_FEW_FILES = {resource.RLIMIT_NOFILE: 1024}
_SHORT_OF_FILES = "idle connections", "half-sent heads", "3,000 long streams"
_MEMORY_CAP = {resource.RLIMIT_DATA: 1024 * _MIB}
_ALONE_S = 3.0
_UNHEALTHY = re.compile(r"^warmroute_replica_healthy\{.*\} 0", re.MULTILINE)


@dataclass(slots=True)
class Rig:
    """A gateway over the two mocks, and the processes that flood it."""

    gateway: ServerProcess
    folder: Path
    flooders: ProcessPoolExecutor
    peak_bytes: int = 0
    """Resident, with its subprocesses. It is sampled, so a brief peak can be missed."""
    ejected: set[str] = field(default_factory=set)

    async def send(self, flood: floods.Flood) -> tuple[Counter[str], int]:
        arguments = flood, self.gateway.port, self.folder
        return await asyncio.wrap_future(self.flooders.submit(floods.send, *arguments))

    def resident_mib(self) -> int:
        return self.gateway.process.memory_info().rss // _MIB

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[Bystander]:
        quiet = Bystander(self.gateway.http, floods.QUIET, floods.QUIET)
        doings = quiet.keep_streaming(), quiet.keep_asking(), quiet.keep_probing()
        async with meanwhile(*doings, self._keep_weighing(), self._keep_scraping()):
            yield quiet

    async def _keep_weighing(self) -> None:
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = self.gateway.process, *self.gateway.process.children()
                own = (each.memory_info() for each in family)
                # Until it has started, a child is counted with all of its parent's memory.
                self.peak_bytes = max(
                    self.peak_bytes, sum({each.vms: each.rss for each in own}.values())
                )
            await asyncio.sleep(0.05)

    async def _keep_scraping(self) -> None:
        while True:
            self.ejected.update(_UNHEALTHY.findall(await self.gateway.metrics()))
            await asyncio.sleep(0.5)


@contextlib.asynccontextmanager
async def new_rig(tokenizer: str, ulimits: dict[int, int], *, records: bool) -> AsyncIterator[Rig]:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        floods.write_config(folder)
        options = [f"--config={folder / floods.CONFIG}", f"--secret={os.urandom(16).hex()}"]
        options += [f"--record={folder / floods.RECORDING}"] * records
        for own in (["--token-s=0.1"], ["--token-s=0.02", f"--name={floods.QUIET}"]):
            mock = await stack.enter_async_context(running_mock(tokenizer, _KV_BLOCKS, *own))
            options.append(mock.url)
        running = running_warmroute("gateway", *options, ulimits=ulimits)
        flooders = ProcessPoolExecutor(3, multiprocessing.get_context("spawn"))
        rig = Rig(await stack.enter_async_context(running), folder, stack.enter_context(flooders))
        await rig.send(floods.warm_up)
        yield rig


async def beside_one_flood(tokenizer: str, name: str) -> Json:
    ulimits = _FEW_FILES if name in _SHORT_OF_FILES else {}
    async with new_rig(tokenizer, ulimits, records=name == "rotations") as rig:
        began_at, began_cpu_s = time.perf_counter(), rig.gateway.cpu_s()
        async with rig.watched() as alone:
            await asyncio.sleep(_ALONE_S)
        cpu_s, resident_mib = rig.gateway.cpu_s(), rig.resident_mib()
        usual_share = (cpu_s - began_cpu_s) / (time.perf_counter() - began_at)
        began_at = time.perf_counter()
        async with rig.watched() as quiet:
            outcomes, at_once = await rig.send(floods.FLOODS[name])
        seconds = time.perf_counter() - began_at
        cpu_s = rig.gateway.cpu_s() - cpu_s - usual_share * seconds
        return _waits(quiet) | {
            "prompt_alone_s": round(statistics.median(alone.prompts_s), 3),
            "ejected": len(rig.ejected),
            "outcomes": outcomes,
            "answered_at_once": at_once,
            "seconds": round(seconds, 1),
            "cpu_ms_each": round(1000 * cpu_s / outcomes.total(), 2),
            "added_mib": rig.peak_bytes // _MIB - resident_mib,
        }


async def beside_all_floods(tokenizer: str, seconds: float) -> Json:
    """Three at a time, in a shuffled order, under a cap on memory."""
    rng, names, outcomes = random.Random(0), list[str](), Counter[str]()
    async with new_rig(tokenizer, _MEMORY_CAP, records=True) as rig:

        async def keep_flooding() -> None:
            while time.monotonic() < ends_at:
                names.extend([] if names else rng.sample(list(floods.FLOODS), len(floods.FLOODS)))
                outcomes.update((await rig.send(floods.FLOODS[names.pop()]))[0])

        start_mib, ends_at = rig.resident_mib(), time.monotonic() + seconds
        async with rig.watched() as quiet:
            await asyncio.gather(*(keep_flooding() for _ in range(3)))
        await asyncio.sleep(15)
        resident = {"start": start_mib, "peak": rig.peak_bytes // _MIB, "end": rig.resident_mib()}
    figures = {"ejected": len(rig.ejected), "outcomes": outcomes, "resident_mib": resident}
    return _waits(quiet) | figures


async def memory_over_salts(tokenizer: str, count: int, readings: int = 5) -> Json:
    """Resident MiB, by how many requests have been served, each with its own salt and ids."""
    flood = functools.partial(floods.unique_salts_and_ids, count=count // readings)
    async with new_rig(tokenizer, {}, records=False) as rig:
        served, figures = 0, {"0": rig.resident_mib()}
        for _ in range(readings):
            served += (await rig.send(flood))[0]["200"]
            figures[str(served)] = rig.resident_mib()
    return figures


async def beside_many_sequences(model: str, tokens: int = 49_152) -> Json:
    """On our own engine. 128 sequences slow every step, so the first is the one to compare with."""
    figures, fields = {}, dict[str, Json](plain={})
    fields["logit_bias"] = {"logit_bias": {str(token): 0.5 for token in range(tokens)}}
    fields["stop_token_ids"] = {"stop_token_ids": list(range(tokens))}
    async with running_replica(model, "--served-model-name=own") as replica:
        for name, own in fields.items():
            quiet, body = Bystander(replica.http, "own"), {"prompt": "A", "n": 128, "max_tokens": 1}
            async with meanwhile(quiet.keep_streaming()):
                await asyncio.sleep(_ALONE_S)
                quiet.gaps_s.clear()
                began_at, resident = time.perf_counter(), replica.process.memory_info().rss
                async with replica.http.post("/v1/completions", json=body | own) as response:
                    await response.read()
                seconds = time.perf_counter() - began_at
                await asyncio.sleep(1)
            figures[name] = {
                "longest_gap_s": round(max(quiet.gaps_s), 3),
                "seconds": round(seconds, 2),
                "added_mib": (replica.process.memory_info().rss - resident) // _MIB,
            }
    return figures


def _waits(quiet: Bystander) -> Json:
    waits = {"gap": quiet.gaps_s, "prompt": quiet.prompts_s, "health": quiet.health_s}
    return {f"longest_{name}_s": round(max(each), 3) for name, each in waits.items()}


@click.group(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.pass_context
def main(context: click.Context, model: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    context.obj = model


@main.command(help="Each flood by itself, on a new gateway. With no NAMES, all of them.")
@click.argument("names", nargs=-1, type=click.Choice(list(floods.FLOODS)), metavar="[NAMES]")
@click.pass_obj
def each(model: str, names: tuple[str, ...]) -> None:
    for name in names or floods.FLOODS:
        click.echo(json.dumps({name: uvloop.run(beside_one_flood(model, name))}))


@main.command(help="All the floods together, with the gateway capped at 1 GiB.")
@click.option("--minutes", type=click.FloatRange(min=0.1), default=10.0)
@click.pass_obj
def mixed(model: str, minutes: float) -> None:
    click.echo(json.dumps(uvloop.run(beside_all_floods(model, 60 * minutes))))


@main.command(help="The gateway's memory over unique salts and ids.")
@click.option("--count", type=click.IntRange(min=80), default=200_000)
@click.pass_obj
def salts(model: str, count: int) -> None:
    click.echo(json.dumps(uvloop.run(memory_over_salts(model, count))))


@main.command(help="Requests for 128 sequences, on a real replica with no gateway.")
@click.pass_obj
def engine(model: str) -> None:
    click.echo(json.dumps(uvloop.run(beside_many_sequences(model))))


if __name__ == "__main__":
    main()
