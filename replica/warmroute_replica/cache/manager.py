"""Gives each sequence its blocks: from the prefix cache where it can, or else from the pool."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link, pack
from warmroute_core.scope import Scope
from warmroute_replica.cache.pool import BlockPool
from warmroute_replica.cache.prefix import Entry, PrefixCache


@dataclass(eq=False, slots=True)
class BlockTable:
    """One sequence's place in the cache. Its keys outlive its blocks, so preemption keeps them."""

    scope: Scope
    keys: list[int] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)
    """The packed tokens behind each key."""
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    """An array, because every step copies it whole."""
    entries: list[Entry] = field(default_factory=list)
    """For the leading blocks that are in the prefix cache."""
    sealed: bool = False
    """Whether its further blocks stay out of the prefix cache."""


class CacheManager:
    def __init__(self, blocks: int, chain: HashChain, *, prefix_caching: bool = True) -> None:
        self.block_size = chain.block_size
        self.pool = BlockPool(blocks)
        self.prefixes = PrefixCache(chain.block_size)
        self.prefix_caching = prefix_caching
        self._chain = chain

    def look_up(self, table: BlockTable, tokens: list[int]) -> list[Entry]:
        """The longest cached prefix that leaves a token to compute. The cache is not changed."""
        if not self.prefix_caching:
            return []
        self._extend_keys(table, tokens)
        hits: list[Entry] = []
        entry = None
        for index in range((len(tokens) - 1) // self.block_size):
            entry = self.prefixes.find(table.keys[index], table.scope, entry, table.contents[index])
            if entry is None:
                break
            hits.append(entry)
        return hits

    def admit(self, table: BlockTable, hits: list[Entry], length: int) -> bool:
        """Give an empty table its hits and room for `length` tokens, or change nothing."""
        references = self.pool.references
        shared = [
            max(entry.copies, key=references.__getitem__) if entry.copies[1:] else entry.copies[0]
            for entry in hits
        ]
        already_held = sum(1 for block in shared if references[block])
        if self._blocks_for(length) - already_held > self.pool.free:
            return False
        for block in shared:
            self.pool.retain(block)
        table.blocks, table.entries = array("i", shared), list(hits)
        return self.grow(table, length)

    def grow(self, table: BlockTable, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        needed = self._blocks_for(length) - len(table.blocks)
        if needed > self.pool.free:
            return False
        for _ in range(needed):
            block = self.pool.take()
            self.prefixes.evict(block)
            table.blocks.append(block)
        return True

    def commit(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offer for reuse the full blocks among the first `computed` tokens, now written."""
        full = computed // self.block_size
        if full == len(table.entries) or table.sealed or not self.prefix_caching:
            return
        self._extend_keys(table, tokens)
        for index in range(len(table.entries), full):
            parent = table.entries[-1] if index else None
            entry = self.prefixes.store(
                table.blocks[index], table.keys[index], table.scope, parent, table.contents[index]
            )
            if entry is None:
                return
            table.entries.append(entry)

    def release(self, table: BlockTable) -> None:
        """Give up a table's blocks. Cached ones can be hit until the pool hands them out again."""
        # Tail first: whoever can hit a block also hits its parents, so the tail is worth least.
        for block in reversed(table.blocks):
            self.pool.release(block)
            if block not in self.prefixes:
                self.pool.reuse_first(block)
        table.blocks, table.entries = array("i"), []

    def forget(self, is_stale: Callable[[Scope], bool]) -> None:
        """Drop some scopes from the prefix cache. Running sequences keep their blocks."""
        for block in self.prefixes.blocks_in(is_stale):
            self.prefixes.evict(block)
            self.pool.reuse_first(block)

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _extend_keys(self, table: BlockTable, tokens: list[int]) -> None:
        known = len(table.keys) * self.block_size
        if len(tokens) - known < self.block_size:
            return
        packed, step = pack(tokens[known:]), self.block_size * TOKEN_BYTES
        link = Link(table.keys[-1], b"") if table.keys else self._chain.start(table.scope)
        table.keys += self._chain.extend(link, packed)[0]
        table.contents += [packed[end - step : end] for end in range(step, len(packed) + 1, step)]
