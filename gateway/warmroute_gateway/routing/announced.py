"""What an endpoint's KV events say it holds, in the gateway's own keys."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link, pack
from warmroute_core.events import BlockStored, Tier
from warmroute_core.scope import Scope
from warmroute_gateway.routing.directory import DirectoryEntry

_Block = tuple[int, bytes, *tuple[int, ...]]
"""One of the engine's blocks: the link at its end, then the keys of our blocks that end inside it.

There are millions, and plain tuples like these cost the garbage collector nothing.
"""


class NewKeys(NamedTuple):
    parent: int | None
    """The key before `keys`, or None at the start of a prompt."""
    keys: list[int]


class TierBlocks:
    """The blocks of one tier, oldest first."""

    def __init__(self, entry: DirectoryEntry) -> None:
        self._entry = entry
        self.blocks: dict[int, _Block] = {}
        self.key_counts: dict[int, int] = {}
        """For each key held, how many of the engine's blocks complete it."""

    def put(self, handle: int, block: _Block) -> None:
        if self.blocks.pop(handle, None) is None:
            key_counts = self.key_counts
            for key in block[2:]:
                key_counts[key] = count = key_counts.get(key, 0) + 1
                if self._entry.directory is not None and count == 1:
                    self._entry.add((key,))
        self.blocks[handle] = block

    def remove(self, handles: list[int]) -> list[int]:
        """Gives the keys that are no longer held."""
        gone, key_counts = [], self.key_counts
        for handle in handles:
            for key in reversed(self.blocks.pop(handle, ())[2:]):
                key_counts[key] -= 1
                if not key_counts[key]:
                    del key_counts[key]
                    gone.append(key)
        self._entry.remove(gone)
        return gone

    def trim(self, most_keys: int) -> None:
        while len(self.key_counts) > most_keys:
            self.remove(list(itertools.islice(self.blocks, 1 + len(self.blocks) // 64)))


class AnnouncedBlocks:
    def __init__(self, model: str, chain: HashChain, entry: DirectoryEntry) -> None:
        self._model, self._entry = model, entry
        self._chain = chain
        self.pool = TierBlocks(entry)
        self._duplicates: dict[int, int] = {}
        """Further copies of a block in the pool. vLLM announces each, and each one's removal."""
        self.in_pool = self.pool.key_counts
        """The keys that the KV pool holds."""
        self.lower: dict[Tier, TierBlocks] = {}
        """The tiers below the pool that have been heard of."""

    def store(self, event: BlockStored) -> NewKeys | None:
        """None unless it adds to the pool, after a parent that has been announced."""
        is_pool = event.medium is Tier.DEVICE
        held = self.pool
        if not is_pool:
            held = self.lower.setdefault(event.medium, TierBlocks(self._entry))
        if not event.token_ids:
            for handle in event.block_hashes:
                if block := self._find(handle):
                    held.put(handle, block)
            return None
        if event.parent_block_hash is None:
            link = self._chain.start(Scope(self._model, event.lora_name, event.cache_salt))
            parent_key = None
        elif parent := self._find(event.parent_block_hash):
            link = Link(*parent[:2])
            parent_key = link.key if link.key in self.in_pool else None
        else:
            return None
        stored = NewKeys(parent_key, [])
        packed, step = pack(event.token_ids), event.block_size * TOKEN_BYTES
        for index, handle in enumerate(event.block_hashes):
            keys, link = self._chain.extend(link, packed[index * step : (index + 1) * step])
            stored.keys.extend(keys)
            if handle not in held.blocks:
                held.put(handle, (link.key, link.tail, *keys))
            elif is_pool:
                self._duplicates[handle] = self._duplicates.get(handle, 0) + 1
        return stored if is_pool else None

    def remove(self, handles: list[int], tier: Tier) -> list[int]:
        """Gives the keys that have left the pool."""
        if tier is not Tier.DEVICE:
            if held := self.lower.get(tier):
                held.remove(handles)
            return []
        if self._duplicates:
            handles = [handle for handle in handles if not self._drop_duplicate(handle)]
        return self.pool.remove(handles)

    def keys(self) -> Iterator[int]:
        """Once for each tier that holds them."""
        for held in (self.pool, *self.lower.values()):
            yield from held.key_counts

    def clear(self) -> None:
        self._entry.remove(self.keys())
        for table in (self.pool.blocks, self.in_pool, self._duplicates, self.lower):
            table.clear()

    def _find(self, handle: int) -> _Block | None:
        for held in (self.pool, *self.lower.values()):
            if block := held.blocks.get(handle):
                return block
        return None

    def _drop_duplicate(self, handle: int) -> bool:
        if (duplicates := self._duplicates.pop(handle, 0)) > 1:
            self._duplicates[handle] = duplicates - 1
        return bool(duplicates)
