"""What is kept in host memory and on disk, and whether each is worth reading."""

from collections import deque

from warmroute_core.chain import HashChain, Link, pack
from warmroute_core.scope import Scope
from warmroute_replica.cache.entry import Entry
from warmroute_replica.cache.pool import BlockPool
from warmroute_replica.cache.prefix import PrefixCache
from warmroute_replica.cache.table import BlockCopy, BlockTable, SaveSpec

_SAMPLES = 8
_ENOUGH_SAMPLES, _ENOUGH_TOKENS = 3, 4096
"""Either is enough to judge by. One short read is mostly overhead."""
_RETRY_S = 60.0
_SPARE, _SOLE = 0, 1
"""A slot's priority, by whether the pool has its content too."""


class ReadSpeed:
    """One tier's latest reads, beside the time that computing the same tokens would take."""

    def __init__(self, compute_token_s: float) -> None:
        self._compute_token_s = compute_token_s
        self._reads: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._measured_s = 0.0
        self.token_s: float | None = None
        self.is_too_slow = False

    def is_worth_reading(self, now_s: float) -> bool:
        """One that is too slow is measured again now and then."""
        return not self.is_too_slow or now_s - self._measured_s > _RETRY_S

    def learn(self, tokens: int, seconds: float, now_s: float) -> None:
        if not tokens:
            return
        if self.is_too_slow and seconds < tokens * self._compute_token_s:
            self._reads.clear()
        self._reads.append((tokens, seconds))
        self._measured_s = now_s
        total_tokens, total_s = map(sum, zip(*self._reads, strict=True))
        self.token_s = token_s = total_s / total_tokens
        is_sure = len(self._reads) >= _ENOUGH_SAMPLES or total_tokens >= _ENOUGH_TOKENS
        self.is_too_slow = is_sure and token_s >= self._compute_token_s


class HostTier:
    """Takes what the pool evicts. A slot is referenced while a copy to or from it is due."""

    def __init__(self, prefixes: PrefixCache, slots: int, compute_token_s: float) -> None:
        self.slots = BlockPool(slots)
        self.speed = ReadSpeed(compute_token_s)
        self._prefixes = prefixes
        prefixes.on_slot_emptied = self.slots.reuse_first

    def spill(self, leaving: list[Entry]) -> list[BlockCopy]:
        """Find room for entries that are about to leave the pool, the least valuable first."""
        slots, prefixes = self.slots, self._prefixes
        kept = [entry.slot for entry in leaving if entry.slot is not None]
        for slot in kept:
            slots.retain(slot)
        new = [entry for entry in leaving if entry.slot is None]
        new = new[max(0, len(new) - slots.free) :]
        copies = [BlockCopy(entry.copies[0], slots.take()) for entry in new]
        for copy in copies:
            prefixes.evict_from_host(copy.place)
        for entry, copy in zip(new, copies, strict=True):
            prefixes.store_in_host(entry, copy.place)
        for slot in (*kept, *(copy.place for copy in copies)):
            slots.prioritise(slot, _SOLE)
        for slot in kept:
            slots.release(slot)
        return copies

    def note_return(self, entries: list[Entry]) -> None:
        """These are in the pool. Their slots stay until needed, which may save a copy."""
        for entry in entries:
            if entry.slot is not None:
                self.slots.prioritise(entry.slot, _SPARE)

    def release(self, copies: list[BlockCopy]) -> None:
        for _, slot in copies:
            self.slots.release(slot)
            if slot not in self._prefixes.by_slot:
                self.slots.reuse_first(slot)


class DiskTier:
    """Gets every block as it is computed, so that a restart or another replica finds it."""

    def __init__(self, prefixes: PrefixCache, chain: HashChain, compute_token_s: float) -> None:
        """`chain` makes the names, so its seed must stand for the model."""
        self.speed = ReadSpeed(compute_token_s)
        self._prefixes = prefixes
        self._chain = chain
        self._saves: list[SaveSpec] = []

    def name_blocks(self, table: BlockTable, tokens: list[int]) -> None:
        """Bring `table.names` up to date. It touches nothing but the table."""
        scope, names = table.scope, table.names
        if names:
            link = Link(names[-1], b"")
        else:  # the model's name is left out, since its weights are in the seed
            link = self._chain.start(Scope("", scope.adapter, scope.salt, scope.adapter_digest))
        names += self._chain.extend(link, pack(tokens[len(names) * self._chain.block_size :]))[0]

    def save(self, table: BlockTable, tokens: list[int], just_read: range = range(0)) -> None:
        """Order the table's new entries to be kept. They count as on disk from now."""
        if table.saved == len(table.entries) or not table.entries[-1].copies:
            return
        self.name_blocks(table, tokens)
        missing = {}
        for index in range(table.saved, len(table.entries)):
            if (entry := table.entries[index]).name is None:
                self._prefixes.store_on_disk(entry, table.names[index])
                if index not in just_read:
                    missing[index] = table.blocks[index]
        table.saved = len(table.entries)
        self._saves.append(SaveSpec(table.names, table.saved, missing))

    def take_saves(self) -> list[SaveSpec]:
        """Their blocks must be copied before the pool hands out another."""
        saves, self._saves = self._saves, []
        return saves
