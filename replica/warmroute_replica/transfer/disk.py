"""The disk cache, as the engine uses it. Whatever goes wrong here costs only hits."""

import bisect
import functools
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from warmroute_core.errors import StartupError
from warmroute_replica.cache.table import BlockCopy, SaveSpec
from warmroute_replica.model.store import KVStore
from warmroute_replica.transfer.copier import BlockCopier, Fence, new_copier, new_rows
from warmroute_replica.transfer.folder import BlockFolder, file_bytes
from warmroute_replica.transfer.folder_lru import FolderLru

log = logging.getLogger(__name__)

DISK_FAULTS = ("damaged", "read_failed", "timed_out", "write_failed", "too_slow_to_write")
_MAX_BACKLOG_BYTES = 2**30
_READ_BYTES = 32 * 2**20
_PATIENCE_S = 2.0
"""For one look-up, or for one read of `_READ_BYTES`."""
_FINDERS = 4
_WARNING_INTERVAL_S = 60.0


class DiskBackend:
    def __init__(
        self,
        store: KVStore,
        path: Path,
        limit_bytes: int,
        identity: int,
        on_loss: Callable[[list[int]], None],
    ) -> None:
        """`on_loss` is told, on any thread, of names that turn out not to be on disk."""
        if limit_bytes < (least_bytes := file_bytes(store.block_bytes)):
            raise StartupError(f"--disk-cache-gib is less than one block, {least_bytes:,} bytes.")
        self._folder = BlockFolder(path, identity)
        try:
            self._folder.create()
        except OSError as error:
            raise StartupError(f"Cannot keep the disk cache in {path}: {error}") from error
        self.lru = FolderLru(self._folder, limit_bytes)
        self.faults = dict.fromkeys(DISK_FAULTS, 0)
        self._store, self._on_loss = store, on_loss
        self._read_lane = new_copier(store, beside_steps=True)
        self._read_rows = new_rows(store, max(1, _READ_BYTES // store.block_bytes))
        self._unwritten: dict[int, tuple[Fence, memoryview]] = {}
        self._warned_s: dict[str, float] = {}
        self._finders = ThreadPoolExecutor(_FINDERS, "disk-finder")
        self._reader = ThreadPoolExecutor(1, "disk-reader")
        """One thread, so that a read which was given up ends before the rows are used again."""
        self._overdue: set[Future[int]] = set()
        self._writer = ThreadPoolExecutor(1, "disk-writer")
        self._submit(self.lru.sweep, limit_bytes)

    def find(self, names: list[int]) -> int:
        """About how many leading names it has. It waits for the disk, on any thread."""

        def is_missing(name: int) -> bool:
            return name not in self._unwritten and not self._folder.has(name)

        def search() -> int:
            return 0 if is_missing(names[0]) else bisect.bisect_left(names, True, 1, key=is_missing)

        return self._count_in_time(self._finders, search) if names else 0

    def save(self, save: SaveSpec, lane: BlockCopier) -> None:
        """Copy the blocks at once, and write them in the background."""
        room = max(1, _MAX_BACKLOG_BYTES // self._store.block_bytes) - len(self._unwritten)
        indices = list(save.missing)
        kept, dropped = indices[: max(0, room)], indices[max(0, room) :]
        if dropped:
            self._note("too_slow_to_write", "The disk is behind, so some blocks are not saved")
            self._on_loss([save.names[index] for index in dropped])
        rows, fence = new_rows(self._store, len(kept)), lambda: None
        if kept:
            lane.copy_out(
                [BlockCopy(save.missing[index], row) for row, index in enumerate(kept)], rows
            )
            fence = lane.fence()
        blocks = dict(zip(kept, _views(rows), strict=True))
        self._unwritten |= {save.names[index]: (fence, view) for index, view in blocks.items()}
        self._submit(self._write, save, blocks, fence)

    def load(self, copies: list[BlockCopy]) -> int:
        """Read blocks into the pool, up to the first that fails. Gives how many. For one thread."""
        rows, loaded = self._read_rows, 0
        for start in range(0, len(copies), len(rows)):
            piece = copies[start : start + len(rows)]
            count = self._count_in_time(self._reader, functools.partial(self._fill_rows, piece))
            read = [BlockCopy(block, row) for row, (block, _) in enumerate(piece[:count])]
            self._read_lane.copy_in(read, rows)
            self._read_lane.fence()()
            loaded += len(read)
            if len(read) < len(rows):
                break
        return loaded

    def erase(self) -> Future[None]:
        """Delete this model's entries, those that are still being written too."""
        return self._submit(self.lru.erase)

    def flush(self) -> Future[None]:
        """Done when all that has been saved so far is written."""
        return self._submit(lambda: None)

    def _count_in_time(self, threads: ThreadPoolExecutor, count: Callable[[], int]) -> int:
        """Zero if the disk is too long about it, or has yet to answer an earlier call that was."""
        if self._overdue:
            return 0
        job = threads.submit(count)
        try:
            return job.result(_PATIENCE_S)
        except TimeoutError:
            self._overdue.add(job)
            job.add_done_callback(self._overdue.discard)
            self._note("timed_out", "The disk cache is not answering, so prompts are computed")
            return 0

    def _fill_rows(self, copies: list[BlockCopy]) -> int:
        for row, ((_, name), view) in enumerate(zip(copies, _views(self._read_rows), strict=False)):
            if not self._read(name, view):
                return row
        return len(copies)

    def _read(self, name: int, view: memoryview) -> bool:
        if unwritten := self._unwritten.get(name):
            unwritten[0]()
            view[:] = unwritten[1]
            return True
        try:
            if self._folder.read(name, view):
                return True
            self._note("damaged", "An entry of the disk cache is damaged, so it is computed again")
        except FileNotFoundError:
            pass
        except OSError as error:
            self._note("read_failed", f"Cannot read the disk cache: {error}")
        return False

    def _write(self, save: SaveSpec, blocks: dict[int, memoryview], fence: Fence) -> None:
        fence()
        left = list(reversed(blocks))
        try:
            while left:
                self.lru.write(save.names, left[-1], blocks[left[-1]])
                self._unwritten.pop(save.names[left.pop()], None)
            self.lru.touch(save.names, save.length)
        except OSError as error:
            self._note("write_failed", f"Cannot write to the disk cache: {error}")
            names = [save.names[index] for index in left]
            for name in names:
                self._unwritten.pop(name, None)
            self._on_loss(names)

    def _submit(self, job: Callable[..., None], *arguments: object) -> Future[None]:
        def run() -> None:
            job(*arguments)
            if lost := [name for name in self.lru.take_lost() if name not in self._unwritten]:
                self._on_loss(lost)

        return self._writer.submit(run)

    def _note(self, fault: str, message: str) -> None:
        self.faults[fault] += 1
        if time.monotonic() - self._warned_s.get(fault, -math.inf) > _WARNING_INTERVAL_S:
            self._warned_s[fault] = time.monotonic()
            log.warning("%s", message)


def _views(rows: Tensor) -> list[memoryview]:
    return [row.data for row in rows.numpy()]
