"""Host memory as a place for blocks: one row of a large buffer for each."""

import torch
from torch import Tensor

from warmroute_core.errors import StartupError
from warmroute_core.host import available_bytes
from warmroute_replica.cache.tiers import BlockCopy, SaveSpec
from warmroute_replica.model.store import KVStore, zero_bytes
from warmroute_replica.transfer.backend import StorageBackend
from warmroute_replica.transfer.copier import BlockCopier


class HostBackend(StorageBackend):
    def __init__(self, store: KVStore, size_bytes: int) -> None:
        self.rows = _host_rows(store, size_bytes)
        super().__init__(store, f"Host memory takes {len(self.rows)} more blocks.")

    def save(self, save: SaveSpec, copier: BlockCopier) -> None:
        copier.copy_out(save.copies, self.rows)

    def load(self, copies: list[BlockCopy]) -> int:
        self.copier.copy_in(copies, self.rows)
        self.copier.fence()()
        return len(copies)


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
