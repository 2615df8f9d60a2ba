"""Replays a hashed trace through each ROUTER in turn, over a modelled fleet of stock vLLM.

Prompts are shrunk 32 times, the clock runs 10 times faster, and times are the model's seconds. So
each millisecond of a router's own delay, or this client's, reads as ten. Run it with nothing
else running.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

import click

from warmroute_core.errors import StartupError
from warmroute_loadtest.benchmarks import peers
from warmroute_loadtest.benchmarks.comparison import ROUNDS, compare
from warmroute_loadtest.benchmarks.processes import ServerProcess, running_module
from warmroute_loadtest.benchmarks.scale import LENGTH_FIELD, SHRINK, WARP
from warmroute_loadtest.benchmarks.stand_in import MODEL, load_tokenizer
from warmroute_loadtest.replay.driver import ReplayConfig, replay
from warmroute_loadtest.replay.payloads import PayloadBuilder
from warmroute_loadtest.traces.load import TraceConfig, load_trace
from warmroute_loadtest.traces.trace import Body, Trace, TraceError, TraceRequest
from warmroute_replica.config import DEMO_MODEL

_MAX_TOKENS = 128
_COUNTERS = re.compile(r"vllm:(\w+)_total\S+ (\d+)")


class _PlainClientBuilder(PayloadBuilder):
    """As most clients do, it asks for no usage, and does not know how long an answer will be."""

    def body_of(self, request: TraceRequest) -> Body:
        path, fields = super().body_of(request)
        del fields["stream_options"]
        return Body(path, fields | {LENGTH_FIELD: fields["max_tokens"], "max_tokens": _MAX_TOKENS})


@dataclass(frozen=True, slots=True)
class _RoutingRun:
    trace: Trace
    fleet_options: list[str]

    async def measure(self, command: str) -> dict[str, float]:
        async with (
            running_module(f"{__package__}.fleet", *self.fleet_options) as fleet,
            peers.running_router(command, fleet, {"prompt": "the", "stream": True}) as router,
        ):
            config = ReplayConfig((router.url,), MODEL, shrink=SHRINK)
            found = await replay(self.trace, config, _PlainClientBuilder)
            hit_rate = await _hit_rate(fleet)
        [run] = found["runs"]
        for problem in (*found["notes"], *(each["error"] for each in run["errors"])):
            click.echo(problem, err=True)
        if not (run["answered"] and found["finished"]):
            raise click.ClickException(f"The run through `{command}` gave no figures.")
        return {
            "hit rate": hit_rate,
            **{f"{name} TTFT, s": WARP * seconds for name, seconds in run["ttft_s"].items()},
            "mean answer, s": WARP * run["mean_total_s"],
            "failed": run["failed"],
        }


async def _hit_rate(fleet: ServerProcess) -> float:
    """By the replicas' own counters."""
    totals: Counter[str] = Counter()
    for url in await fleet.urls():
        async with fleet.http.get(f"{url}/metrics") as page:
            for name, tokens in _COUNTERS.findall(await page.text()):
                totals[name] += int(tokens)
    hits = totals["prefix_cache_hits"] + totals["external_prefix_cache_hits"]
    return hits / totals["prefix_cache_queries"]


@click.command(
    help=__doc__, epilog=peers.HELP, context_settings={"show_default": True}, params=[ROUNDS]
)
@click.argument("trace")
@click.argument("routers", nargs=-1, metavar="[ROUTER]...")
@click.option("--replicas", type=click.IntRange(min=1), default=16)
@click.option(
    "--host-pools", type=click.FloatRange(0, 1000), default=0, help="Each one's host tier."
)
@click.option("--speed", type=click.FloatRange(1e-3, 1e3), default=1, help="Multiplies the rate.")
@click.option("--requests", type=click.IntRange(min=1), help="Use only the first so many.")
@click.option("--tokenizer", default=DEMO_MODEL)
def main(
    trace: str,
    routers: tuple[str, ...],
    replicas: int,
    host_pools: float,
    speed: float,
    requests: int | None,
    tokenizer: str,
    rounds: int,
) -> None:
    fleet = [tokenizer, f"--replicas={replicas}", f"--warp={WARP}", f"--host-pools={host_pools}"]
    try:
        load_tokenizer(tokenizer)
        run = _RoutingRun(load_trace(TraceConfig(trace, requests, speed * WARP)), fleet)
        commands = peers.commands_of(routers or ("vllm-router", "warmroute"))
        compare({name: partial(run.measure, each) for name, each in commands.items()}, rounds)
    except (TraceError, StartupError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
