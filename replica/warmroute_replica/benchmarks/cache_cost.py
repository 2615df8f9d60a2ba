"""What the prefix cache costs when no prompt is ever repeated.

Runs differ by more than the cache costs, so this times all of the scheduler's and the cache's work
as a share of the run, with the cache on and off. The pool is small, so blocks are evicted too.
Run `python -m warmroute_replica.benchmarks.cache_cost` with nothing else running.
"""

import json
import random
import time
from collections.abc import Callable
from typing import Any

import click

from warmroute_core.events import encode_events
from warmroute_core.scope import Scope
from warmroute_replica.config import DEMO_MODEL, LOAD_FORMATS, ReplicaConfig
from warmroute_replica.engine.engine import Engine
from warmroute_replica.engine.generation import EngineRequest

_AT_ONCE = 8
_ANSWER_TOKENS = 32


class Stopwatch:
    def __init__(self) -> None:
        self.total_s = 0.0

    def timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start_s = time.perf_counter()
            result = function(*arguments)
            self.total_s += time.perf_counter() - start_s
            return result

        return timed


def measure(config: ReplicaConfig, requests: int, tokens: int) -> dict[str, float]:
    engine, watch, rng = Engine(config), Stopwatch(), random.Random(0)
    for name in ("add", "schedule", "complete_chunk", "remove"):
        setattr(engine.scheduler, name, watch.timing(getattr(engine.scheduler, name)))
    publish = watch.timing(lambda: encode_events(engine.cache.prefixes.take_events()))
    prepare = watch.timing(engine.prepare)  # it hashes the prompt
    for _ in range(requests):
        request = EngineRequest(rng.choices(range(256), k=tokens), Scope("m"), _ANSWER_TOKENS)
        engine.add(*prepare(request))
    start_s = time.perf_counter()
    while engine.busy:
        engine.step()
        publish()
    run_s = time.perf_counter() - start_s
    return {"run_s": run_s, "bookkeeping_s": watch.total_s, "share": watch.total_s / run_s}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", default=DEMO_MODEL)
@click.option("--load-format", type=click.Choice(LOAD_FORMATS), default="auto")
@click.option("--requests", type=click.IntRange(min=1), default=48)
@click.option("--tokens", type=click.IntRange(min=1), default=512, help="In each prompt.")
def main(model: str, load_format: str, requests: int, tokens: int) -> None:
    report: dict[str, Any] = {}
    for name, is_on in (("on", True), ("off", False)):
        config = ReplicaConfig(
            model,
            load_format=load_format,
            kv_blocks=2 * _AT_ONCE * (tokens + _ANSWER_TOKENS) // 16,
            max_num_seqs=_AT_ONCE,
            enable_prefix_caching=is_on,
        )
        report[name] = measure(config, requests, tokens)
    report["cache_share"] = report["on"]["share"] - report["off"]["share"]
    click.echo(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
