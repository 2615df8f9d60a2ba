"""Paged attention by attention.c."""

import ctypes

import torch
from torch import Tensor

from warmroute_replica.model.batch import Extent
from warmroute_replica.model.store import KVStore
from warmroute_replica.model.tiles import TileLimits, plan_tiles

_TILE_QUERIES = 192
_TASKS_PER_THREAD = 3
_MIN_SPLIT_KEYS = 128
_ARRAYS = ("positions", "slots", "tables", "wide_tiles", "entry_rows", "entry_parts", "part_starts")


class CpuAttention:
    def __init__(self, library: ctypes.CDLL, store: KVStore, extents: list[Extent]) -> None:
        self._attend, self._store = library.attend, store
        shape, threads = store.shape, torch.get_num_threads()
        limits = TileLimits(
            tokens=max(1, _TILE_QUERIES // shape.group),
            busy_tiles=-(-threads * _TASKS_PER_THREAD // shape.kv_heads) if threads > 1 else 1,
            min_split_keys=_MIN_SPLIT_KEYS,
        )
        self._plan = plan = plan_tiles(extents, store.block_size, limits)
        parts_shape = int(plan.part_starts[-1]), shape.heads, shape.head_size + 2
        self._parts = torch.empty(parts_shape, dtype=torch.float32)
        self._step = (ctypes.c_int64 * 15)(  # attention.c's Step
            *(getattr(plan, name).ctypes.data for name in _ARRAYS),
            self._parts.data_ptr(),
            *(len(plan.positions), len(plan.wide_tiles), store.block_size),
            *(shape.heads, shape.kv_heads, shape.head_size, threads),
        )

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scale, window, softcap = self._store.shape.layers[layer]
        keys, values = self._store.layers[layer]
        if not query.dtype == key.dtype == value.dtype == keys.dtype:
            raise TypeError(f"attention is given {query.dtype}, and the pool holds {keys.dtype}")
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        output = torch.empty_like(query)
        addresses = [each.data_ptr() for each in (output, query, key, value, keys, values)]
        if not self._attend(self._step, *addresses, window, scale, softcap):
            raise MemoryError
        return output
