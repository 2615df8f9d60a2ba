"""Sets up the lower tiers, and carries out the copies that the cache orders."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warmroute_core.chain import BLOCK_HASHES, HashChain
from warmroute_core.errors import StartupError
from warmroute_core.host import available_bytes
from warmroute_replica.cache.table import Transfer
from warmroute_replica.cache.tiers import DiskTier, HostTier
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.scheduler import Scheduler
from warmroute_replica.engine.sequence import SchedulerOutput, Sequence
from warmroute_replica.model.startup import ReadyModel, compute_token_s
from warmroute_replica.model.store import KVStore, zero_bytes
from warmroute_replica.transfer.copier import Fence, new_copier
from warmroute_replica.transfer.disk import DiskBackend

Post = Callable[[Callable[[], None]], None]
"""Has the engine's thread call a function before its next step."""


class _Result(NamedTuple):
    host_s: float = 0.0
    disk_s: float = 0.0
    disk_blocks: int = 0


class TransferWorker:
    """Copies from host memory and from disk have a thread each, so neither holds up the other."""

    def __init__(
        self, config: ReplicaConfig, ready: ReadyModel, scheduler: Scheduler, post: Post
    ) -> None:
        store, cache = ready.runner.store, scheduler.cache
        self._scheduler, self._cache, self._post = scheduler, cache, post
        self.compute_token_s = compute_token_s(ready)
        self._step_lane = new_copier(store, beside_steps=False)
        self._host_thread = ThreadPoolExecutor(1, "host-cache")
        self._disk_thread = ThreadPoolExecutor(1, "disk-cache")
        self.disk: DiskBackend | None = None
        if config.host_cache_gib:
            self._host_rows = _host_rows(store, int(config.host_cache_gib * 2**30))
            self._host_lane = new_copier(store, beside_steps=True)
            cache.host = HostTier(cache.prefixes, len(self._host_rows), self.compute_token_s)
        if config.disk_cache and ready.identity is not None:
            path, limit_bytes = Path(config.disk_cache), int(config.disk_cache_gib * 2**30)
            self.disk = DiskBackend(store, path, limit_bytes, ready.identity, self._note_loss)
            chain = HashChain(store.block_size, BLOCK_HASHES["sha256"], ready.identity)
            cache.disk = DiskTier(cache.prefixes, chain, self.compute_token_s)

    def look_on_disk(self, sequence: Sequence) -> None:
        """For one that has not been added yet. Any thread may call this."""
        if not (self.disk and (tier := self._cache.disk) and sequence.reads_cache):
            return
        if tier.speed.is_worth_reading(time.monotonic()):
            tier.name_blocks(sequence.table, sequence.tokens)
            sequence.table.found_on_disk = self.disk.find(sequence.table.names)

    def before_step(self, plan: SchedulerOutput) -> None:
        if plan.spills:
            self._step_lane.copy_out(plan.spills, self._host_rows)
        for transfer in plan.transfers:
            fence = self._step_lane.fence()
            job = self._host_thread.submit(self._copy_in_memory, transfer, fence)
            if transfer.from_disk:
                job = self._disk_thread.submit(self._read_disk, transfer, job)
            job.add_done_callback(functools.partial(self._report, transfer))

    def save(self) -> None:
        """Call before the next plan, which may hand out the blocks."""
        if self.disk and self._cache.disk:
            for save in self._cache.disk.take_saves():
                self.disk.save(save, self._step_lane)

    def _copy_in_memory(self, transfer: Transfer, earlier: Fence) -> _Result:
        earlier()
        if not self._cache.host:
            return _Result()
        lane = self._host_lane
        lane.copy_out(transfer.spills, self._host_rows)
        lane.fence()()
        began_s = time.perf_counter()
        lane.copy_in(transfer.from_host, self._host_rows)
        lane.fence()()
        return _Result(host_s=time.perf_counter() - began_s)

    def _read_disk(self, transfer: Transfer, in_memory: Future[_Result]) -> _Result:
        assert self.disk
        host_s, began_s = in_memory.result().host_s, time.perf_counter()
        blocks = self.disk.load(transfer.from_disk)
        return _Result(host_s, time.perf_counter() - began_s, blocks)

    def _report(self, transfer: Transfer, job: Future[_Result]) -> None:
        def finish() -> None:
            # A failed copy in memory stops the engine here: what the slots hold is then unknown.
            result, cache = job.result(), self._cache
            if cache.host:
                tokens = len(transfer.from_host) * cache.block_size
                cache.host.speed.learn(tokens, result.host_s, cache.now_s)
            if cache.disk:
                tokens = result.disk_blocks * cache.block_size
                cache.disk.speed.learn(tokens, result.disk_s, cache.now_s)
            self._scheduler.finish(transfer, result.disk_blocks)
            self.save()

        self._post(finish)

    def _note_loss(self, names: list[int]) -> None:
        self._post(lambda: self._cache.prefixes.evict_from_disk(names))


def _host_rows(store: KVStore, size_bytes: int) -> Tensor:
    if size_bytes < store.block_bytes:
        raise StartupError(f"--host-cache-gib is less than one block, {store.block_bytes:,} bytes.")
    if size_bytes > (free_bytes := available_bytes()):
        raise StartupError(f"--host-cache-gib is over the {free_bytes / 2**30:.1f} GiB available.")
    slots = size_bytes // store.block_bytes
    rows = zero_bytes(slots * store.block_bytes, torch.device("cpu")).view(slots, -1)
    rows.numpy().fill(0)  # a page's first write takes longer than a copy to it
    if store.device.type == "cuda":
        # In place: torch's pinned allocator would round the size up to a power of two.
        try:
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(rows.data_ptr(), rows.nbytes, 0)
            )
        except torch.cuda.CudaError as error:
            raise StartupError(f"Cannot pin the memory of --host-cache-gib: {error}") from error
    return rows
