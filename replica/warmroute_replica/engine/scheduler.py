"""Decides what each step computes.

There are no phases. A step spends a budget of tokens on sequences whose computed count trails
their length, which gives continuous batching, chunked prefill and prefix hits together.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute_core.scope import Scope
from warmroute_replica.cache.manager import BlockTable, CacheManager


class Sequence:
    """The tokens of one answer, prompt included, and how many of them have KV."""

    def __init__(self, prompt: list[int], scope: Scope, *, reads_cache: bool = True) -> None:
        self.tokens = list(prompt)
        self.prompt_tokens = len(prompt)
        self.table = BlockTable(scope)
        self.reads_cache = reads_cache
        self.computed = 0
        self.cached_tokens: int | None = None
        """Its hit when first admitted. Hits after a preemption are not counted."""


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


@dataclass(slots=True)
class Plan:
    budget_tokens: int
    """What is left to spend."""
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    """Those that run for the first time."""
    preemptions: int = 0

    def spend_on(self, sequence: Sequence) -> None:
        end = min(len(sequence.tokens), sequence.computed + self.budget_tokens)
        self.chunks.append(Chunk(sequence, sequence.computed, end))
        self.budget_tokens -= end - sequence.computed


@dataclass(frozen=True, slots=True)
class StepLimits:
    tokens: int
    sequences: int
    adapters: int


class Scheduler:
    """First come, first served. Every sequence must fit in the pool by itself."""

    def __init__(self, cache: CacheManager, limits: StepLimits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, finished or not. Safe at any time, and more than once."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                break
        self.cache.release(sequence.table)

    def plan(self) -> Plan:
        """Choose the next step and reserve its blocks. Nothing is cached until `complete`."""
        plan = Plan(self.limits.tokens)
        self._continue_running(plan)
        if not plan.preemptions:
            self._admit_waiting(plan)
        return plan

    def complete(self, chunk: Chunk) -> bool:
        """Record that a chunk's KV is written. True if its sequence is now due a new token."""
        sequence = chunk.sequence
        if not sequence.table.blocks:  # removed since the plan was made
            return False
        sequence.computed = chunk.end
        self.cache.commit(sequence.table, sequence.tokens, chunk.end)
        return chunk.end == len(sequence.tokens)

    def retire(self, is_stale: Callable[[Scope], bool]) -> None:
        """Drop some scopes from the cache, and keep their live sequences from adding to it."""
        self.cache.forget(is_stale)
        for sequence in (*self.running, *self.waiting):
            sequence.table.sealed |= is_stale(sequence.table.scope)

    def _continue_running(self, plan: Plan) -> None:
        while plan.budget_tokens and len(plan.chunks) < len(self.running):
            sequence = self.running[len(plan.chunks)]
            if self.cache.grow(sequence.table, len(sequence.tokens)):
                plan.spend_on(sequence)
            else:
                self._preempt_newest()
                plan.preemptions += 1

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self.cache.release(sequence.table)
        sequence.computed = 0
        self.waiting.insert(0, sequence)

    def _admit_waiting(self, plan: Plan) -> None:
        if not self.waiting:
            return
        adapters = {_adapter(sequence) for sequence in self.running} - {None}
        slot_awaited = False
        for sequence in list(self.waiting):
            if not plan.budget_tokens or len(self.running) >= self.limits.sequences:
                return
            if adapter := _adapter(sequence):
                # Once one waits for a slot, later adapters wait too, or no slot might ever empty.
                slot_awaited |= len(adapters | {adapter}) > self.limits.adapters
                if slot_awaited:
                    continue
            table, tokens = sequence.table, sequence.tokens
            hits = self.cache.look_up(table, tokens) if sequence.reads_cache else []
            if self._would_repeat_work(sequence, len(hits), plan):
                continue
            if not self.cache.admit(table, hits, len(tokens)):
                return
            sequence.computed = len(hits) * self.cache.block_size
            if sequence.cached_tokens is None:
                # A resumed answer can hit its own tokens too, and those are not the prompt's.
                size = self.cache.block_size
                most = (sequence.prompt_tokens - 1) // size * size
                sequence.cached_tokens = min(sequence.computed, most)
                plan.admitted.append(sequence)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            if adapter:
                adapters.add(adapter)
            plan.spend_on(sequence)

    def _would_repeat_work(self, sequence: Sequence, hit_blocks: int, plan: Plan) -> bool:
        """Whether this very step computes the next block that the sequence could hit."""
        keys, size = sequence.table.keys, self.cache.block_size
        block_end = (hit_blocks + 1) * size
        if hit_blocks >= len(keys) or block_end >= len(sequence.tokens):
            return False
        return any(
            chunk.start < block_end <= chunk.end
            and chunk.sequence.table.keys[hit_blocks : hit_blocks + 1] == [keys[hit_blocks]]
            for chunk in plan.chunks
        )


def _adapter(sequence: Sequence) -> tuple[str, str | None] | None:
    scope = sequence.table.scope
    return None if scope.adapter is None else (scope.adapter, scope.adapter_digest)
