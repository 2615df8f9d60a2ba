"""The prefix cache: a tree of computed content, found by key and verified by value."""

import bisect
import itertools
from collections.abc import Callable, Iterable

from warmroute_core.events import LOWER_TIERS, AllBlocksCleared, KVEvent, Tier
from warmroute_core.scope import Scope
from warmroute_replica.cache.entry import Entry, KVEventQueue


class PrefixCache:
    """An entry stays while any tier holds it and its parent stays.

    Callers evict children from the pool before parents, so what is in the pool is a tree too.
    """

    def __init__(self, block_size: int) -> None:
        self.by_block: dict[int, Entry] = {}
        self.by_address: dict[Tier, dict[int, Entry]] = {tier: {} for tier in LOWER_TIERS}
        self.on_dropped: dict[Tier, Callable[[int], None]] = {}
        """Tells a tier of an address whose entry went with its parent or its scope."""
        self._block_size = block_size
        self._by_key: dict[int, Entry] = {}  # in order of arrival, so parents come first
        self._handles = itertools.count()
        self._queue = KVEventQueue(block_size)

    def find(self, key: int, scope: Scope, parent: Entry | None, tokens: bytes) -> Entry | None:
        """The entry with exactly this content. The key only says where to look."""
        entry = self._by_key.get(key)
        if entry is None or entry.parent is not parent or entry.tokens != tokens:
            return None
        return entry if parent is not None or entry.scope == scope else None

    def known_blocks(self, keys: list[int]) -> int:
        """How many leading keys have an entry. It is quick because nothing is verified."""
        return bisect.bisect_left(keys, True, key=lambda key: key not in self._by_key)

    def store(
        self, block: int, key: int, scope: Scope, parent: Entry | None, tokens: bytes
    ) -> Entry | None:
        """Record a filled block. None if its parent has gone or other content has its key."""
        if parent is not None and not parent.pool_blocks:
            return None
        entry = self.find(key, scope, parent, tokens)
        if entry is None:
            if key in self._by_key:
                return None
            entry = Entry(next(self._handles), key, scope, parent, tokens, [], [], {})
            self._by_key[key] = entry
            if parent:
                parent.children.append(entry)
        if not entry.pool_blocks:
            self._queue.stored(entry, Tier.DEVICE)
        entry.pool_blocks.append(block)
        self.by_block[block] = entry
        return entry

    def store_in(self, tier: Tier, entry: Entry, address: int) -> None:
        """Record that a lower tier has an entry too."""
        entry.addresses[tier], self.by_address[tier][address] = address, entry
        self._queue.copied(entry, tier)

    def evict(self, block: int) -> None:
        """Forget what a block of the pool holds, if anything."""
        if entry := self.by_block.pop(block, None):
            entry.pool_blocks.remove(block)
            if not entry.pool_blocks:
                self._leave(entry, Tier.DEVICE)

    def evict_from(self, tier: Tier, addresses: Iterable[int]) -> None:
        for address in addresses:
            if entry := self.by_address[tier].pop(address, None):
                del entry.addresses[tier]
                self._leave(entry, tier)

    def entries(self) -> list[Entry]:
        """Parents first."""
        return list(self._by_key.values())

    def entries_in(self, is_wanted: Callable[[Scope], bool]) -> list[Entry]:
        """Children first."""
        return [entry for entry in reversed(self._by_key.values()) if is_wanted(entry.scope)]

    def remove(self, entry: Entry) -> None:
        """Forget an entry and all that follows it, in every tier."""
        doomed = [entry]
        for each in doomed:
            doomed += each.children
        for each in reversed(doomed):
            for tier in each.tiers:
                self._queue.removed(each, tier)
            self._unplace(each)
            del self._by_key[each.key]
        if entry.parent:
            entry.parent.children.remove(entry)

    def clear(self) -> None:
        for entry in self._by_key.values():
            self._unplace(entry)
        self._by_key.clear()
        self._queue.events.append(AllBlocksCleared())

    def take_events(self) -> list[KVEvent]:
        """What has changed since the last call: in each tier, first copies and last removals."""
        events, self._queue.events = self._queue.events, []
        return events

    def snapshot(self) -> list[KVEvent]:
        """Events that build the present content from nothing."""
        queue = KVEventQueue(self._block_size)
        copies: dict[Tier, list[Entry]] = {tier: [] for tier in Tier}
        for entry in self._by_key.values():
            first, *others = entry.tiers
            queue.stored(entry, first)
            for tier in others:
                copies[tier].append(entry)
        for tier, entries in copies.items():
            for entry in entries:
                queue.copied(entry, tier)
        return queue.events

    def _leave(self, entry: Entry, tier: Tier) -> None:
        self._queue.removed(entry, tier)
        if entry.pool_blocks or entry.addresses:
            return
        if entry.children:
            self.remove(entry)
            return
        del self._by_key[entry.key]
        if entry.parent:
            entry.parent.children.remove(entry)

    def _unplace(self, entry: Entry) -> None:
        for block in entry.pool_blocks:
            del self.by_block[block]
        for tier, address in entry.addresses.items():
            del self.by_address[tier][address]
            if notify := self.on_dropped.get(tier):
                notify(address)
        entry.pool_blocks, entry.children, entry.addresses = [], [], {}
