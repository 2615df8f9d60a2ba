"""A modelled engine. It takes a prefill step by step, and skips over steps that only decode."""

import heapq
import math
from dataclasses import dataclass, field
from operator import attrgetter

from warmroute_core.events import Tier
from warmroute_gateway.routing.endpoint import Pull
from warmroute_gateway.routing.prompt import Prompt
from warmroute_loadtest.simulation.cache import Cache
from warmroute_loadtest.simulation.hardware import Hardware
from warmroute_replica.engine.policies import AGEING

_MAX_SEQUENCES = 256


@dataclass(eq=False, slots=True)
class Job:
    number: int
    prompt: Prompt
    arrival_s: float
    output_tokens: int
    pull: Pull | None = None
    peer: "SimulatedEngine | None" = None
    """From which it is to pull."""
    rank: tuple[float, int] = (0, 0)
    blocks: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    pool_hit_tokens: int = 0
    planned: int = 0
    """Its prompt's tokens that have KV by the end of the present step."""
    ready_s: float = 0.0
    """When its hit has been copied to the pool."""
    provider: "Job | None" = None
    """The one that is still computing its hit."""
    awaited_tokens: int = 0
    first_token_s: float = 0.0

    @property
    def mean_context(self) -> int:
        return self.prompt.length + self.output_tokens // 2


class SimulatedEngine:
    """A request holds KV for its whole answer from the start, so none is ever preempted."""

    def __init__(self, hardware: Hardware, cache: Cache, block_size: int) -> None:
        self.next_s = math.inf
        """When `finish` is due."""
        self._hardware, self._cache, self._block_size = hardware, cache, block_size
        self._copy_s = hardware.copy_s
        self._waiting: list[tuple[tuple[float, int], Job]] = []
        self._begun: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []
        """By the step in which each ends."""
        self._steps = self._arrivals = self._context = self._budget = 0
        self._prefill_s = self._link_free_s = 0.0
        self._stride: tuple[float, float, int] | None = None
        """The steps under way: their start, the time of each, and their number."""

    def add(self, job: Job, now_s: float) -> None:
        """`start` must follow."""
        score, prompt = 0.0, job.prompt
        if self._stride and (self._stride[2] > 1):
            start_s, step_s, steps = self._stride
            self._set_stride(start_s, step_s, min(steps, int((now_s - start_s) / step_s) + 1))
        if self._hardware.scheduling_policy == "cheapest":
            hit = sum(self._cache.hits(prompt.keys).values()) * self._block_size
            score = prompt.length - max(hit, job.pull.tokens if job.pull else 0)
            score += AGEING * self._hardware.step_tokens * self._steps
        self._arrivals += 1
        job.rank = (score, self._arrivals)
        heapq.heappush(self._waiting, (job.rank, job))

    def start(self, now_s: float) -> None:
        """Plan the next steps, unless some are under way."""
        if self._stride:
            return
        hardware, streams = self._hardware, len(self._decoding)
        self._budget, self._prefill_s = max(1, hardware.step_tokens - streams), 0.0
        self._plan_prompts(now_s)
        copied_s = min((e.ready_s for e in self._begun if e.ready_s > now_s), default=math.inf)
        if not (self._prefill_s or streams):
            self.next_s = copied_s
            return
        step_s = max(hardware.step_s, self._prefill_s + streams * hardware.token_s)
        step_s += hardware.context_s * self._context
        steps = 1.0
        if not self._prefill_s:
            steps = min(self._decoding[0][0] - self._steps, (copied_s - now_s) / step_s + 1)
        self._set_stride(now_s, step_s, int(steps))

    def finish(self) -> tuple[list[Job], list[Job]]:
        """Gives the jobs that have got their first token, and their last. `start` must follow."""
        self._steps += self._stride[2] if self._stride else 0
        self._stride, ended = None, []
        firsts = [each for each in self._begun if each.planned == each.prompt.length]
        for job in firsts:
            self._begun.remove(job)
            self._context += job.mean_context
            heapq.heappush(self._decoding, (self._steps + job.output_tokens - 1, job.number, job))
        while self._decoding and self._decoding[0][0] <= self._steps:
            ended.append(job := heapq.heappop(self._decoding)[2])
            self._context -= job.mean_context
            self._cache.release(job.blocks)
        return firsts, ended

    def request_counts(self) -> tuple[int, int]:
        """Those that are running, and those that wait."""
        return len(self._begun) + len(self._decoding), len(self._waiting)

    def lendable_blocks(self, keys: list[int]) -> int:
        """Those that it has computed, and has in its pool or its host tier."""
        hits = self._cache.hits(keys)
        blocks = hits[Tier.DEVICE] + hits.get(Tier.HOST, 0)
        for job in self._begun:
            done, own = job.planned // self._block_size, job.prompt.keys
            if done < blocks and own[done : done + 1] == keys[done : done + 1]:
                blocks = done
        return blocks

    def _pull(self, job: Job, peer: "SimulatedEngine") -> None:
        """A replica sends to one peer at a time. Each side's step comes first."""
        prompt, size = job.prompt, self._block_size
        end = min(peer.lendable_blocks(prompt.keys), (prompt.length - 1) // size) * size
        if end > job.planned:
            start_s = max(job.ready_s + self._hardware.step_s, peer._link_free_s)
            job.ready_s = peer._link_free_s = (
                start_s + (end - job.planned) * self._copy_s[Tier.PEER]
            )
            job.planned = end
            if not (job.pull and job.pull.is_prefill):
                job.cached_tokens = end

    def _set_stride(self, start_s: float, step_s: float, steps: int) -> None:
        self._stride, self.next_s = (start_s, step_s, steps), start_s + steps * step_s

    def _plan_prompts(self, now_s: float) -> None:
        waiting, has_room = self._waiting, True
        for begun in [*sorted(self._begun, key=attrgetter("rank")), None]:
            while self._budget and has_room and waiting:
                rank, job = waiting[0]
                if begun and begun.rank < rank:
                    break
                if has_room := self._admit(job, now_s):
                    heapq.heappop(waiting)
                    self._spend(job, now_s)
            if not self._budget:
                return
            if begun:
                self._spend(begun, now_s)

    def _admit(self, job: Job, now_s: float) -> bool:
        prompt, size = job.prompt, self._block_size
        if len(self._begun) + len(self._decoding) >= _MAX_SEQUENCES:
            return False
        count = -(-(prompt.length + job.output_tokens) // size)
        if not (admission := self._cache.admit(prompt.keys, count)):
            return False
        job.blocks, hits = admission
        job.cached_tokens = job.planned = (
            min(sum(hits.values()), (prompt.length - 1) // size) * size
        )
        job.pool_hit_tokens = min(hits[Tier.DEVICE] * size, job.cached_tokens)
        job.ready_s = now_s + size * sum(self._copy_s.get(t, 0) * n for t, n in hits.items())
        last = slice(job.planned // size - 1, job.planned // size)
        for other in self._begun:
            if other.planned < job.planned and other.prompt.keys[last] == prompt.keys[last]:
                job.provider, job.awaited_tokens = other, job.planned
        if job.peer:
            self._pull(job, job.peer)
        self._begun.append(job)
        return True

    def _spend(self, job: Job, now_s: float) -> None:
        """A job that waits for its provider lends it its turn."""
        chain = [job]
        while (provider := chain[-1].provider) and provider.planned < chain[-1].awaited_tokens:
            chain.append(provider)
        for each in reversed(chain):
            if each.ready_s > now_s or not self._budget:
                return
            end = min(each.prompt.length, each.planned + self._budget)
            self._prefill_s += self._hardware.prefill_s(each.planned, end)
            self._budget -= end - each.planned
            each.planned = end
