"""One of the simulator's engines, run against the event loop's clock."""

import asyncio
import itertools
import math
import time
from typing import NamedTuple

from warmroute_core.chain import HashChain, pack
from warmroute_core.events import Tier
from warmroute_core.scope import Scope
from warmroute_gateway.routing.prompt import Prompt
from warmroute_loadtest.benchmarks.routing.events import ModelledPublisher
from warmroute_loadtest.benchmarks.routing.offloading import OffloadingCache
from warmroute_loadtest.benchmarks.scale import BLOCK_SIZE, POOL_BLOCKS, SHRINK, STOCK_VLLM
from warmroute_loadtest.simulation.engine import Job, SimulatedEngine


class ModelledAnswer(NamedTuple):
    cached_tokens: asyncio.Future[int]
    """Comes with the first token."""
    end: asyncio.Future[None]


class ModelledReplica:
    """It takes and counts tokens as they are on the wire. No request is ever aborted."""

    def __init__(self, warp: float, host_pools: float) -> None:
        self.publisher = ModelledPublisher()
        sizes = {Tier.DEVICE: POOL_BLOCKS}
        sizes |= {Tier.HOST: math.ceil(host_pools * POOL_BLOCKS)} if host_pools else {}
        self.cache = OffloadingCache(sizes, self.publisher.add)
        self.engine = SimulatedEngine(STOCK_VLLM, self.cache, SHRINK * BLOCK_SIZE)
        self.has_tier = Tier.HOST in sizes
        self.queries = self.pool_hits = self.host_hits = 0
        self._warp, self._chain, self._numbers = warp, HashChain(BLOCK_SIZE), itertools.count()
        self._answers: dict[Job, ModelledAnswer] = {}
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, tokens: list[int], output_tokens: int) -> ModelledAnswer:
        keys, _ = self._chain.extend(self._chain.start(Scope("")), pack(tokens))
        self.publisher.learn(keys, tokens)
        prompt = Prompt(Scope(""), keys, SHRINK * len(tokens))
        now_s = self._catch_up()
        job = Job(next(self._numbers), prompt, now_s, SHRINK * output_tokens)
        answer = self._answers[job] = ModelledAnswer(asyncio.Future(), asyncio.Future())
        self.engine.add(job, now_s)
        self.engine.start(now_s)
        self._catch_up()
        return answer

    def _catch_up(self) -> float:
        """Each step begins when the last one ended, so a late timer does not slow the engine."""
        now_s = self._warp * time.monotonic()
        while (step_s := self.engine.next_s) <= now_s:
            firsts, ended = self.engine.finish()
            for job in firsts:
                self.queries += job.prompt.length // SHRINK
                self.pool_hits += job.pool_hit_tokens // SHRINK
                self.host_hits += (job.cached_tokens - job.pool_hit_tokens) // SHRINK
                self.cache.offload(job.prompt.keys)
                self._answers[job].cached_tokens.set_result(job.cached_tokens // SHRINK)
            for job in ended:
                self._answers.pop(job).end.set_result(None)
            self.engine.start(step_s)
        self.publisher.flush()
        if self._timer:
            self._timer.cancel()
        if step_s < math.inf:
            wait_s = max(0.001, (step_s - now_s) / self._warp)  # the loop's timers are no finer
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._catch_up)
        return now_s
