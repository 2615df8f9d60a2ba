"""Writes to the disk cache, and keeps it within its limit. One thread drives it.

A file's time is when it was last used, so replicas that share a folder need no other record. Time
goes in epochs, and a file is touched once in each. Within one, a block counts as older than its
parent, so a prefix loses its tail first.
"""

import contextlib
import errno
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from warmroute_replica.transfer.folder import BlockFolder, file_bytes
from warmroute_replica.transfer.shelf import Shelf

_EPOCH_NS = 60 * 10**9
_BLOCK_NS = 100
_SWEEP_SHARE = 1 / 16
"""Of the limit: after writing so much, it looks at what other replicas have written."""
_KEPT_SHARE = 0.9
"""Of the limit, after a sweep that had to delete."""
_ABANDONED_NS = 600 * 10**9


class FolderLru(Shelf):
    """The only writer of a `BlockFolder` in this process. It deletes the least recently used."""

    def __init__(self, folder: BlockFolder, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._unswept_bytes = self._epoch_ns = 0
        self._touched: set[int] = set()
        """In this epoch. A block is touched after its parent."""
        self._known: set[int] = set()
        self._lost: list[int] = []

    def has(self, name: int) -> bool:
        return self._folder.has(name)

    def read(self, name: int, block: memoryview) -> bool:
        return self._folder.read(name, block)

    def write(
        self,
        prefix: Sequence[int],
        new: range,
        blocks: Mapping[int, memoryview],
        on_written: Callable[[int], None],
    ) -> None:
        for index in new:
            if (name := prefix[index]) in blocks:
                self._write_one(prefix, index, blocks[name])
                on_written(name)
        self._touch(prefix, new.stop)

    def _write_one(self, names: Sequence[int], index: int, block: memoryview) -> None:
        """Store the block that `names[index]` names. Raises `OSError` if that cannot be done."""
        size_bytes = file_bytes(len(block))
        is_full = self.used_bytes + size_bytes > self._limit_bytes
        if is_full or self._unswept_bytes > _SWEEP_SHARE * self._limit_bytes:
            self._shrink_to(self._limit_bytes - size_bytes)
        self._touch(names, index)
        try:
            self._folder.write(names[index], block, self._time_ns(index))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # so that later blocks find room
                self._shrink_to(self.used_bytes - size_bytes)
            raise
        self._touched.add(names[index])
        self._known.add(names[index])
        self.used_bytes += size_bytes
        self._unswept_bytes += size_bytes

    def _touch(self, names: Sequence[int], length: int) -> None:
        """Note that a prefix has been used."""
        if time.time_ns() - self._epoch_ns > _EPOCH_NS:
            self._begin_epoch()
        start = length
        while start and names[start - 1] not in self._touched:
            start -= 1
        for index in range(start, length):
            self._touched.add(names[index])
            try:
                self._folder.touch(names[index], self._time_ns(index))
                self._known.add(names[index])
            except OSError:
                self._lost.append(names[index])

    def sweep(self) -> None:
        self._shrink_to(self._limit_bytes)

    def _shrink_to(self, most_bytes: int) -> None:
        """Count the folder. If it has more than `most_bytes`, delete its oldest files."""
        files = sorted(self._folder.files(of_all_models=True))
        used_bytes, now_ns = sum(file.size_bytes for file in files), time.time_ns()
        goal_bytes = _KEPT_SHARE * most_bytes if used_bytes > most_bytes else most_bytes
        present = set()
        for file in files:
            is_abandoned = file.name is None and now_ns - file.used_ns > _ABANDONED_NS
            if used_bytes > goal_bytes or is_abandoned:
                with contextlib.suppress(OSError):
                    Path(file.path).unlink(missing_ok=True)
                    used_bytes -= file.size_bytes
            else:
                present.add(file.name)
        self._lost += self._known - present
        self._known &= present
        self.used_bytes, self._unswept_bytes = used_bytes, 0
        self._begin_epoch()

    def erase(self) -> None:
        for file in self._folder.files(of_all_models=False):
            Path(file.path).unlink(missing_ok=True)
        self.sweep()

    def take_lost(self) -> list[int]:
        lost, self._lost = self._lost, []
        return lost

    def _begin_epoch(self) -> None:
        self._epoch_ns = time.time_ns()
        self._touched.clear()

    def _time_ns(self, index: int) -> int:
        return self._epoch_ns - _BLOCK_NS * index
