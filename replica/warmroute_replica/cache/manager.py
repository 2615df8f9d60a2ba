"""Gives each sequence its blocks: from the prefix cache where it can, or else from the pool."""

import itertools
from array import array
from collections.abc import Callable

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link, pack
from warmroute_core.scope import Scope
from warmroute_replica.cache.entry import Entry
from warmroute_replica.cache.pool import BlockPool
from warmroute_replica.cache.prefix import PrefixCache
from warmroute_replica.cache.retention import Retention
from warmroute_replica.cache.table import BlockCopy, BlockTable, PrefixHit, Transfer
from warmroute_replica.cache.tiers import DiskTier, HostTier


class KVCacheManager:
    def __init__(
        self,
        blocks: int,
        chain: HashChain,
        *,
        prefix_caching: bool = True,
        retention_share: float = 0.5,
    ) -> None:
        self.block_size = chain.block_size
        self.pool = BlockPool(blocks)
        self.prefixes = PrefixCache(chain.block_size)
        self.retention = Retention(self.pool, retention_share)
        self.host: HostTier | None = None
        self.disk: DiskTier | None = None
        self.prefix_caching = prefix_caching
        self.now_s = 0.0
        self._chain = chain
        self._spills: list[BlockCopy] = []

    def set_time(self, now_s: float) -> None:
        self.now_s = now_s
        self.retention.expire(now_s)

    def look_up(self, table: BlockTable, tokens: list[int]) -> PrefixHit:
        """The longest cached prefix that leaves a token to compute. The cache is not changed."""
        if not self.prefix_caching:
            return PrefixHit([], [], 0)
        self._extend_keys(table, tokens)
        most = (len(tokens) - 1) // self.block_size
        found: list[Entry] = []
        entry = None
        for index in range(most):
            entry = self.prefixes.find(table.keys[index], table.scope, entry, table.contents[index])
            if entry is None:
                break
            found.append(entry)
        if not (self.host or self.disk):
            return PrefixHit(found, [], 0)
        entries = list(itertools.takewhile(lambda each: each.copies, found))
        slots: list[int] = []
        if self.host and self.host.speed.is_worth_reading(self.now_s):
            for entry in found[len(entries) :]:
                if entry.slot is None:
                    break
                slots.append(entry.slot)
        start = end = len(entries) + len(slots)
        if self.disk and self.disk.speed.is_worth_reading(self.now_s):
            end = max(start, min(table.found_on_disk, most))
            while end < len(found) and found[end].name is not None:
                end += 1
        return PrefixHit(entries, slots, end - start)

    def guess_hit_tokens(self, table: BlockTable, tokens: list[int]) -> int:
        """Nearly what `look_up` would find, in a time that hardly grows with the length."""
        if not self.prefix_caching:
            return 0
        self._extend_keys(table, tokens)
        blocks = max(self.prefixes.known_blocks(table.keys), table.found_on_disk)
        return min(blocks, (len(tokens) - 1) // self.block_size) * self.block_size

    def admit(self, table: BlockTable, tokens: list[int], hit: PrefixHit) -> Transfer | None:
        """Give an empty table its hit and room for its tokens, or change nothing and give None.

        The transfer, which may be empty, must go to `finish` before the table is used or released.
        """
        references = self.pool.references
        shared = [
            max(entry.copies, key=references.__getitem__) if entry.copies[1:] else entry.copies[0]
            for entry in hit.entries
        ]
        already_held = sum(1 for block in shared if references[block])
        if self._blocks_for(len(tokens)) - already_held > self.pool.free:
            return None
        for block in shared:
            self.pool.retain(block)
        if self.host:
            for slot in hit.slots:
                self.host.slots.retain(slot)
        table.blocks, table.entries = array("i", shared), list(hit.entries)
        spills = self._take_blocks(table, self._blocks_for(len(tokens)) - len(shared))
        from_host = [*map(BlockCopy, table.blocks[len(shared) :], hit.slots)]
        on_disk = slice(hit.blocks - hit.disk_blocks, hit.blocks)
        if self.disk and hit.disk_blocks:
            self.disk.name_blocks(table, tokens)
        from_disk = [*map(BlockCopy, table.blocks[on_disk], table.names[on_disk])]
        return Transfer(table, spills, from_host, from_disk)

    def spill_before_step(self, transfer: Transfer) -> None:
        """In place of `finish`, for one that only spills: it is left to `take_spills`."""
        self._spills += transfer.spills

    def finish(self, transfer: Transfer, tokens: list[int], disk_blocks: int) -> int:
        """End a transfer that got so many blocks from disk. Gives the tokens that now have KV."""
        table = transfer.table
        start = len(table.entries) + len(transfer.from_host)
        if self.host:
            self.host.release(transfer.spills + transfer.from_host)
        # What follows a damaged entry may be damaged too, so it is all written again.
        self.prefixes.evict_from_disk(name for _, name in transfer.from_disk[disk_blocks:])
        self._store(table, tokens, start + disk_blocks)
        if self.disk:
            self.disk.save(table, tokens, just_read=range(start, start + disk_blocks))
        return (start + disk_blocks) * self.block_size

    def grow(self, table: BlockTable, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        needed = self._blocks_for(length) - len(table.blocks)
        if needed > self.pool.free:
            return False
        if needed:
            self._spills += self._take_blocks(table, needed)
        return True

    def take_spills(self) -> list[BlockCopy]:
        """To be copied to host memory ahead of the next step, and of any new transfer."""
        spills, self._spills = self._spills, []
        if self.host:
            self.host.release(spills)
        return spills

    def commit(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offer for reuse the full blocks among the first `computed` tokens, now written."""
        if (full := computed // self.block_size) > len(table.entries):
            self._store(table, tokens, full)
        if self.disk:
            self.disk.save(table, tokens)

    def release(self, table: BlockTable) -> None:
        """Give up a table's blocks. Cached ones can be hit until the pool hands them out again."""
        if table.entries and table.entries[-1].copies:
            self._start_leases(table)
        # Tail first: whoever can hit a block also hits its parents, so the tail is worth least.
        for block in reversed(table.blocks):
            self.pool.release(block)
            if block not in self.prefixes.by_block:
                self.pool.reuse_first(block)
        table.blocks, table.entries, table.saved = array("i"), [], 0

    def forget(self, is_stale: Callable[[Scope], bool]) -> None:
        """Drop some scopes from the prefix cache. Running sequences keep their blocks."""
        for entry in self.prefixes.entries_in(is_stale):
            self._give_up(entry)
            self.prefixes.remove(entry)

    def clear(self) -> None:
        for entry in self.prefixes.by_block.values():
            self._give_up(entry)
        self.prefixes.clear()

    def _give_up(self, entry: Entry) -> None:
        self.retention.revoke(entry)
        for block in entry.copies:
            self.pool.reuse_first(block)

    def _start_leases(self, table: BlockTable) -> None:
        for entry, block in zip(table.entries, table.blocks, strict=False):
            if entry.copies[1:]:  # the copy that is freed last outlives the children
                entry.copies.remove(block)
                entry.copies.append(block)
                self.retention.review(entry)
        for tokens, priority, ttl_s in table.leases:
            prefix = table.entries[: tokens // self.block_size]
            self.retention.grant(prefix, priority, self.now_s + ttl_s)

    def _take_blocks(self, table: BlockTable, count: int) -> list[BlockCopy]:
        """Gives the copies to host memory that must be made before the blocks are written."""
        blocks, by_block = [self.pool.take() for _ in range(count)], self.prefixes.by_block
        table.blocks.extend(blocks)
        evicted = []
        for block in blocks:
            if entry := by_block.get(block):
                if len(entry.copies) == 1:
                    evicted.append(entry)
                else:
                    self.prefixes.evict(block)
                    self.pool.prioritise(block, 0)
                    self.retention.review(entry)
        spills = self.host.spill(evicted) if self.host else []
        for entry in evicted:
            self.retention.revoke(entry)
            self.prefixes.evict(entry.copies[0])
        return spills

    def _store(self, table: BlockTable, tokens: list[int], full: int) -> None:
        if table.sealed or not self.prefix_caching:
            return
        self._extend_keys(table, tokens)
        first = len(table.entries)
        for index in range(first, full):
            parent = table.entries[-1] if index else None
            entry = self.prefixes.store(
                table.blocks[index], table.keys[index], table.scope, parent, table.contents[index]
            )
            if entry is None:
                break
            table.entries.append(entry)
        if self.host:
            self.host.note_return(table.entries[first:])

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
