"""Paged attention by attention.c."""

import ctypes

import torch
from torch import Tensor

from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.cpu.library import AttentionParams, Step
from warmroute_replica.model.store import KVStore
from warmroute_replica.model.tiles import TileLimits, plan_tiles

_TILE_QUERIES = 192
_TASKS_PER_THREAD = 3
_MIN_SPLIT_KEYS = 128


class CpuAttention:
    def __init__(self, library: ctypes.CDLL, store: KVStore, spans: list[AttentionSpan]) -> None:
        self._attend, self._store = library.attend, store
        shape, threads = store.shape, torch.get_num_threads()
        limits = TileLimits(
            tokens=max(1, _TILE_QUERIES // shape.group),
            busy_tiles=-(-threads * _TASKS_PER_THREAD // shape.kv_heads) if threads > 1 else 1,
            min_split_keys=_MIN_SPLIT_KEYS,
        )
        self._plan = plan = plan_tiles(spans, store.block_size, limits)
        parts_shape = int(plan.part_starts[-1]), shape.heads, shape.head_size + 2
        self._parts = torch.empty(parts_shape, dtype=torch.float32)
        arrays = plan._asdict()
        arrays["tiles"], _ = arrays.pop("wide_tiles"), arrays.pop("narrow_tiles")
        self.step = Step(
            **{name: array.ctypes.data for name, array in arrays.items()},
            parts=self._parts.data_ptr(),
            tokens=len(plan.positions),
            tile_count=len(plan.wide_tiles),
            block_size=store.block_size,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            size=shape.head_size,
            threads=threads,
        )

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        settings = AttentionParams(**self._store.shape.layers[layer]._asdict())
        keys, values = self._store.layers[layer]
        if not query.dtype == key.dtype == value.dtype == keys.dtype:
            raise TypeError(f"attention is given {query.dtype}, and the pool holds {keys.dtype}")
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        output = torch.empty_like(query)
        addresses = [each.data_ptr() for each in (output, query, key, value, keys, values)]
        self._attend(self.step, settings, *addresses)
        return output
