"""The routing decision alone: its time, the index's memory, and the longest stall under overload.

Run `python -m warmroute_loadtest.benchmarks.decisions` with nothing else running. It drives the
gateway's own routing classes with no sockets, over full caches.
"""

import gc
import json
import random
import statistics
import time
import tracemalloc

import click

from warmroute_core.chain import HashChain, pack
from warmroute_core.events import BlockStored
from warmroute_core.scope import Scope
from warmroute_gateway.routing.endpoint import Plan
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.queue import QueueEntry
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.router import Router
from warmroute_gateway.routing.speed import depth_sum

_BLOCK_SIZE = 16
_SYSTEM_TOKENS = 2000
_TURN_TOKENS = 320
_SCOPE = Scope("model")


class WarmFleet:
    """Replicas whose caches are full of chats that share a system prompt, as events announced."""

    def __init__(self, replicas: int, prompt_tokens: int, pool_tokens: int) -> None:
        self.random = random.Random(0)
        self.chain = HashChain(_BLOCK_SIZE)
        self.router = Router(_SCOPE.model, self.chain, "auto")
        self.now_s = 0.0
        self.chats: list[tuple[int, int]] = []
        """Each one's seed and length."""
        for number in range(replicas):
            endpoint = self.router.add_endpoint(str(number))
            endpoint.pool_tokens, endpoint.index.is_subscribed = pool_tokens, True
            endpoint.take_gauges(None)
            handles = 0
            for _ in range(pool_tokens // prompt_tokens):
                self.chats.append(chat := (len(self.chats), prompt_tokens))
                blocks = prompt_tokens // _BLOCK_SIZE
                hashes = list(range(handles, handles := handles + blocks))
                endpoint.apply(BlockStored(hashes, None, _tokens(*chat), _BLOCK_SIZE), self.now_s)
        for tokens in (100, 1000, 10_000) * 5:
            self.router.speed.learn(tokens, depth_sum(0, tokens), 0.02 + 30e-6 * tokens)

    def next_turn(self) -> RouteRequest:
        tokens = _tokens(*self.random.choice(self.chats))
        tokens += self.random.choices(range(50_000), k=_TURN_TOKENS)
        keys, _ = self.chain.extend(self.chain.start(_SCOPE), pack(tokens))
        self.now_s += 0.001
        return RouteRequest(Prompt(_SCOPE, keys, len(tokens)), self.now_s, streamed=True)

    def release(self, plan: Plan | QueueEntry | None) -> None:
        assert isinstance(plan, Plan)
        plan.leg.endpoint.release(plan.leg, self.now_s, was_prefilled=False)


def _tokens(seed: int, length: int) -> list[int]:
    return [0] * _SYSTEM_TOKENS + [seed + 1] * (length - _SYSTEM_TOKENS)


def measure_size(
    replicas: int, prompt_tokens: int, pool_tokens: int, *, memory: bool = True
) -> dict[str, float]:
    gc.collect()  # which empties the free lists, whose objects would not be traced
    if memory:
        tracemalloc.start()
    fleet = WarmFleet(replicas, prompt_tokens, pool_tokens)
    gc.collect()
    index_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    times_s = []
    for _ in range(200):
        request, start_s = fleet.next_turn(), time.perf_counter()
        fleet.release(fleet.router.route(request, fleet.now_s))
        times_s.append(time.perf_counter() - start_s)
    return {
        "replicas": replicas,
        "prompt_tokens": prompt_tokens,
        "decision_ms": round(statistics.median(times_s) * 1000, 3),
        "mean_decision_ms": round(statistics.mean(times_s) * 1000, 3),
    } | ({"index_mib": round(index_bytes / 2**20, 1)} if memory else {})


def measure_stall(replicas: int, held: int, pool_tokens: int) -> dict[str, float]:
    """The event loop waits for each call of the router, so the longest call is its stall."""
    fleet = WarmFleet(replicas, 12_000, pool_tokens)
    router, running, longest_s = fleet.router, [], 0.0
    gc.collect()
    for _ in range(300):
        while len(router.queue.entries) < held:
            request, start_s = fleet.next_turn(), time.perf_counter()
            if isinstance(plan := router.route(request, fleet.now_s), Plan):
                running.append(plan)
            longest_s = max(longest_s, time.perf_counter() - start_s)
        fleet.now_s += 0.05
        start_s = time.perf_counter()
        fleet.release(running.pop(0))
        running += [each.plan for each in router.route_held(fleet.now_s) if each.plan]
        longest_s = max(longest_s, time.perf_counter() - start_s)
    return {"replicas": replicas, "held": held, "longest_stall_ms": round(longest_s * 1000, 1)}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(min=1), default=16)
@click.option("--more-replicas", type=click.IntRange(min=1), help="By default, ten times as many.")
@click.option("--pool-tokens", type=click.IntRange(min=130_000), default=250_000)
@click.option("--held", type=click.IntRange(min=1), default=1000)
@click.option("--memory/--no-memory", default=True, help="Measuring it takes far longer.")
def main(
    replicas: int, more_replicas: int | None, pool_tokens: int, held: int, memory: bool
) -> None:
    for count in (replicas, more_replicas or 10 * replicas):
        for prompt_tokens in (12_000, 120_000):
            click.echo(json.dumps(measure_size(count, prompt_tokens, pool_tokens, memory=memory)))
        click.echo(json.dumps(measure_stall(count, held, pool_tokens)))


if __name__ == "__main__":
    main()
