"""A modelled replica's cache: the real block pool, over lower tiers that take what it evicts."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from warmroute_core.chain import HashChain, Link, unpack
from warmroute_core.events import BlockRemoved, BlockStored, KVEvent, Tier
from warmroute_gateway.routing.radix_tree import prefix_length
from warmroute_replica.cache.pool import BlockPool


class KeyChain(HashChain):
    """For events that give each block's key in the place of its tokens."""

    def extend(self, link: Link, packed: bytes) -> tuple[list[int], Link]:
        keys = unpack(packed)
        return keys, Link(keys[-1], b"")


class Admission(NamedTuple):
    blocks: list[int]
    hits: dict[Tier, int]
    """In blocks."""


class Cache:
    def __init__(self, sizes: dict[Tier, int], announce: Callable[[KVEvent], None]) -> None:
        """`sizes` are in blocks, from the pool down."""
        self.pool = BlockPool(sizes[Tier.DEVICE])
        self._sizes, self._announce = sizes, announce
        self._blocks: dict[int, int] = {}
        self._keys: dict[int, int] = {}
        self._lower = {tier: OrderedDict[int, None]() for tier in sizes if tier is not Tier.DEVICE}

    def hits(self, keys: list[int]) -> dict[Tier, int]:
        end = prefix_length(keys, self._blocks.__contains__)
        hits = {Tier.DEVICE: end}
        for tier, held in self._lower.items():
            start, end = end, prefix_length(keys, held.__contains__, end)
            hits[tier] = end - start
        return hits

    def admit(self, keys: list[int], count: int) -> Admission | None:
        """Hold `count` blocks, the first of them for `keys`, or change nothing."""
        pool, hits = self.pool, self.hits(keys)
        known, references = hits[Tier.DEVICE], pool.references
        in_use = prefix_length(keys[:known], lambda key: references[self._blocks[key]] > 0)
        if count - in_use > pool.free:
            return None
        blocks = [self._blocks[key] for key in keys[:known]]
        for block in blocks:
            pool.retain(block)
        taken, new = [pool.take() for _ in range(count - known)], keys[known:]
        self._exchange(new, [self._keys.pop(block) for block in taken if block in self._keys])
        if new:
            self._blocks.update(zip(new, taken, strict=False))
            self._keys.update(zip(taken, new, strict=False))
            self._announce(BlockStored(new, keys[known - 1] if known else None, new, 1))
        return Admission(blocks + taken, hits)

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self.pool.release(block)
            if block not in self._keys:
                self.pool.reuse_first(block)

    def _exchange(self, stored: list[int], evicted: list[int]) -> None:
        """What the pool stores leaves the lower tiers, and what it evicts moves down them."""
        for tier, held in self._lower.items():
            self._remove([key for key in stored if key in held], tier)
        above, keys = Tier.DEVICE, evicted
        for tier, held in self._lower.items():
            if keys:
                held.update(dict.fromkeys(keys))
                self._announce(BlockStored(keys, None, [], 1, medium=tier))
                self._remove(keys, above)
            excess = len(held) - self._sizes[tier]
            above, keys = tier, [held.popitem(last=False)[0] for _ in range(excess)]
        self._remove(keys, above)

    def _remove(self, keys: list[int], tier: Tier) -> None:
        held = self._blocks if tier is Tier.DEVICE else self._lower[tier]
        for key in keys:
            held.pop(key, None)
        if keys:
            self._announce(BlockRemoved(keys, tier))
