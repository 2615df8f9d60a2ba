"""The prefix cache: a tree of computed content, found by key and verified by value."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from warmroute_core.chain import unpack
from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored, KVEvent
from warmroute_core.scope import Scope

_MAX_EVENT_TOKENS = 4096


@dataclass(eq=False, slots=True)
class Entry:
    """One block's worth of tokens, after one exact prefix."""

    handle: int
    key: int
    scope: Scope
    parent: "Entry | None" = field(repr=False)
    tokens: bytes
    copies: list[int]
    """Blocks that hold it. Requests that compute it side by side each make one. Empty once gone."""


class PrefixCache:
    """Callers evict children before parents, so every entry's ancestors are present too."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._by_key: dict[int, Entry] = {}  # in order of arrival, so parents come first
        self._by_block: dict[int, Entry] = {}
        self._handles = itertools.count()
        self._events: list[KVEvent] = []

    def __contains__(self, block: int) -> bool:
        return block in self._by_block

    def find(self, key: int, scope: Scope, parent: Entry | None, tokens: bytes) -> Entry | None:
        """The entry with exactly this content. The key only says where to look."""
        entry = self._by_key.get(key)
        if entry is None or entry.parent is not parent or entry.tokens != tokens:
            return None
        return entry if parent is not None or entry.scope == scope else None

    def store(
        self, block: int, key: int, scope: Scope, parent: Entry | None, tokens: bytes
    ) -> Entry | None:
        """Record a computed block. None if its parent has gone or other content has its key."""
        if parent is not None and not parent.copies:
            return None
        entry = self.find(key, scope, parent, tokens)
        if entry is None:
            if key in self._by_key:
                return None
            entry = self._by_key[key] = Entry(next(self._handles), key, scope, parent, tokens, [])
            self._append_store(self._events, entry)
        entry.copies.append(block)
        self._by_block[block] = entry
        return entry

    def evict(self, block: int) -> None:
        """Forget what a block holds, if anything."""
        entry = self._by_block.pop(block, None)
        if entry is None:
            return
        entry.copies.remove(block)
        if entry.copies:
            return
        del self._by_key[entry.key]
        if self._events and isinstance(last := self._events[-1], BlockRemoved):
            last.block_hashes.append(entry.handle)
        else:
            self._events.append(BlockRemoved([entry.handle]))

    def blocks_in(self, is_wanted: Callable[[Scope], bool]) -> list[int]:
        """The blocks of some scopes, children first."""
        entries = reversed(self._by_key.values())
        return [block for entry in entries if is_wanted(entry.scope) for block in entry.copies]

    def clear(self) -> None:
        for entry in self._by_key.values():
            entry.copies.clear()
        self._by_key.clear()
        self._by_block.clear()
        self._events.append(AllBlocksCleared())

    def take_events(self) -> list[KVEvent]:
        """What has changed since the last call: only first copies and last removals."""
        events, self._events = self._events, []
        return events

    def snapshot(self) -> list[KVEvent]:
        """Events that build the present content from nothing."""
        events: list[KVEvent] = []
        for entry in self._by_key.values():
            self._append_store(events, entry)
        return events

    def _append_store(self, events: list[KVEvent], entry: Entry) -> None:
        parent = entry.parent.handle if entry.parent else None
        last = events[-1] if events else None
        if not (
            isinstance(last, BlockStored)
            and last.block_hashes[-1] == parent
            and len(last.token_ids) < _MAX_EVENT_TOKENS
        ):
            scope = entry.scope
            last = BlockStored([], parent, [], self._block_size, scope.adapter, scope.salt)
            events.append(last)
        last.block_hashes.append(entry.handle)
        last.token_ids += unpack(entry.tokens)
