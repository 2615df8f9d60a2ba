"""The pool, the prefix cache and the scheduler, under random traffic and a model of the tensors.

Each slot of the modelled KV holds the scope and the exact prefix it was computed from. Any read
of a slot that is unwritten, overwritten or another's is then visible.
"""

import random
from collections import Counter

import pytest

from warmroute_core.chain import BLOCK_HASHES, HashChain, pack, unpack
from warmroute_core.events import BlockRemoved, BlockStored, EventDecoder, encode_events
from warmroute_core.scope import Scope
from warmroute_gateway.routing.index import Index
from warmroute_replica.cache.manager import CacheManager
from warmroute_replica.engine.scheduler import Scheduler, Sequence, StepLimits

HASHES = BLOCK_HASHES | {
    "few values": lambda block, parent: BLOCK_HASHES["xxhash"](block, parent) % 23,
    "ignores its parent": lambda block, parent: BLOCK_HASHES["xxhash"](block, 0),
    "constant": lambda block, parent: 0,
}


class World:
    def __init__(self, seed, block_hash):
        self.random = rng = random.Random(seed)
        self.block_size = rng.choice([1, 2, 3, 4, 8])
        self.cache = CacheManager(rng.randint(48, 120) // self.block_size, self.chain(block_hash))
        self.limits = StepLimits(rng.randint(3, 40), rng.randint(2, 8), rng.randint(1, 2))
        self.scheduler = Scheduler(self.cache, self.limits)
        self.slots = {}
        self.goals = {}
        self.past = [[]]
        self.digests = {"a": "0", "b": "0", "c": "0"}
        self.admitted = set()
        self.seen = Counter()
        self.gateway_chain = HashChain(rng.choice([self.block_size, 1, 4, 5]))
        self.indexes = [Index("m", self.gateway_chain)]
        self.announced = set()

    def chain(self, block_hash):
        return HashChain(self.block_size, block_hash)

    def arrive(self):
        rng = self.random
        adapter = rng.choice([None, None, None, *self.digests])
        scope = Scope("m", adapter, rng.choice([None, None, None, "a"]), self.digests.get(adapter))
        old = rng.choice(self.past[-6:])
        prompt = old[: rng.randint(0, 30)] + rng.choices([0, 1], k=rng.randint(0, 8)) or [1]
        for _ in range(rng.choice([1, 1, 3])):
            sequence = Sequence(prompt, scope, reads_cache=rng.random() > 0.1)
            self.goals[sequence] = len(prompt) + rng.randint(1, 10)
            self.scheduler.add(sequence)
        self.past.append(sequence.tokens)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        if self.random.random() < 0.2:
            self.scheduler.remove(sequence)
        del self.goals[sequence]

    def maybe_abort(self):
        if self.goals and self.random.random() < 0.06:
            self.end(self.random.choice(list(self.goals)))
            self.seen["aborts"] += 1

    def disturb(self):
        roll = self.random.random()
        if roll < 0.01:
            self.cache.prefixes.clear()
        elif roll < 0.03:
            new = self.digests["a"] = str(self.random.random())
            self.scheduler.retire(lambda s: s.adapter == "a" and s.adapter_digest != new)
        elif roll < 0.05:
            self.sync()
            self.indexes = [self.indexes[0], late := Index("m", self.gateway_chain)]
            for event in self.cache.prefixes.snapshot():
                late.apply(event, 0)

    def step(self):
        plan = self.scheduler.plan()
        assert plan.chunks or not self.goals, "work is waiting, and nothing was scheduled"
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= self.limits.tokens
        assert len(plan.chunks) <= self.limits.sequences
        scopes = [chunk.sequence.table.scope for chunk in plan.chunks]
        adapters = {(scope.adapter, scope.adapter_digest) for scope in scopes if scope.adapter}
        assert len(adapters) <= self.limits.adapters
        for sequence in plan.admitted:
            assert sequence not in self.admitted, "a hit was counted twice"
            assert sequence.cached_tokens < (sequence.prompt_tokens if sequence.reads_cache else 1)
            self.admitted.add(sequence)
            self.seen["hits"] += sequence.cached_tokens
        self.seen["preemptions"] += plan.preemptions
        self.maybe_abort()  # between scheduling and the forward pass, which then skips it
        for chunk in plan.chunks:
            if chunk.sequence in self.goals:
                self.forward(chunk)
        self.maybe_abort()  # during the step, which may be its last
        for chunk in plan.chunks:
            sequence = chunk.sequence
            if self.scheduler.complete(chunk):
                sequence.tokens.append(sum(sequence.tokens[-3:]) % 2)
                if len(sequence.tokens) == self.goals[sequence]:
                    self.end(sequence)

    def forward(self, chunk):
        table, tokens = chunk.sequence.table, chunk.sequence.tokens
        assert chunk.start < chunk.end
        for position in range(chunk.end):
            block = table.blocks[position // self.block_size]
            slot, content = (
                (block, position % self.block_size),
                (table.scope, tokens[: position + 1]),
            )
            if position < chunk.start:
                assert self.slots.get(slot) == content, "read KV that is unwritten or foreign"
            else:
                assert self.cache.pool.references[block] == 1, "wrote to a shared block"
                assert block not in self.cache.prefixes, "wrote to a cached block"
                self.slots[slot] = content

    def sync(self):
        for event in EventDecoder().feed(encode_events(self.cache.prefixes.take_events())):
            if isinstance(event, BlockStored):
                assert event.parent_block_hash in self.announced | {None}
                assert self.announced.isdisjoint(event.block_hashes)
                self.announced.update(event.block_hashes)
            elif isinstance(event, BlockRemoved):
                assert self.announced.issuperset(event.block_hashes)
                self.announced.difference_update(event.block_hashes)
                self.seen["evictions"] += 1
            else:
                self.announced.clear()
            for index in self.indexes:
                index.apply(event, 0)

    def check(self):
        pool = self.cache.pool
        held = Counter(block for sequence in self.goals for block in sequence.table.blocks)
        assert pool.references == [held[block] for block in range(pool.size)]
        assert pool.free == pool.size - len(held)

        expected_keys = set()
        for entry in self.cache.prefixes._by_key.values():
            prefix, ancestor = [], entry
            while ancestor:
                assert ancestor.copies, "an entry outlived its ancestor"
                prefix, ancestor = unpack(ancestor.tokens) + prefix, ancestor.parent
            for block in entry.copies:
                assert self.slots[block, self.block_size - 1] == (entry.scope, prefix)
            self.seen["twins"] += len(entry.copies) > 1
            start = self.gateway_chain.start(Scope("m", entry.scope.adapter, entry.scope.salt))
            expected_keys.update(self.gateway_chain.extend(start, pack(prefix))[0])
        self.sync()
        for index in self.indexes:
            assert set(index.mirror.copies) == expected_keys


@pytest.mark.parametrize("hash_name", HASHES)
def test_invariants_hold_under_random_traffic(hash_name):
    seen = Counter()
    for seed in range(30):
        world = World(seed, HASHES[hash_name])
        for _ in range(200):
            if len(world.goals) < 10 and world.random.random() < 0.4:
                world.arrive()
            world.disturb()
            world.step()
            world.check()
        for _ in range(2000):
            if world.goals:
                world.step()
        world.check()
        assert not world.goals, f"seed {seed} starved a sequence"
        assert world.cache.pool.free == world.cache.pool.size
        seen += world.seen
    assert seen.keys() == {"hits", "preemptions", "aborts", "evictions", "twins"}
