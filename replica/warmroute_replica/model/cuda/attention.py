"""Paged attention by the Triton kernels: the shapes of their tiles, and their launches."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.cuda import kernels
from warmroute_replica.model.cuda.layout import BufferLayout
from warmroute_replica.model.staging import to_device
from warmroute_replica.model.store import KVStore
from warmroute_replica.model.tiles import TILE_FIELDS, TileLimits, plan_tiles

_LEAST_SIDE = 16
"""Of a matrix that Triton multiplies."""
_LARGE_STEP_TOKENS = 256
_PROGRAMS_PER_PROCESSOR = 2
_MIN_SPLIT_KEYS = 256


class TileShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Gpu:
    """What the kernels must know of the device to choose their tiles."""

    processors: int
    shared_memory_bytes: int
    """The most that one program may have."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)

    def attention(self, store: KVStore, spans: list[AttentionSpan]) -> "TritonAttention":
        """For a step that no graph runs: its arrays are as long as they need to be."""
        tiling = self.tiling(store, spans[-1].row + spans[-1].end - spans[-1].start)
        plan = plan_tiles(spans, store.block_size, tiling.limits)
        layout = BufferLayout({name: array.size for name, array in plan._asdict().items()})
        packed = layout.pack(plan._asdict())
        assert packed is not None
        arrays = layout.views(to_device(packed, store.device, np.int32))
        return TritonAttention(store, tiling, arrays, parts=int(plan.part_starts[-1]))

    def tiling(self, store: KVStore, step_tokens: int) -> "Tiling":
        if store.dtype == torch.float32:  # without tensor cores, a larger tile spills its registers
            wide = TileShape(32, 32, 8, 3)
        elif step_tokens >= _LARGE_STEP_TOKENS:
            wide = TileShape(128, 128, 8, 3)
        else:
            wide = TileShape(64, 64, 4, 3)
        wide = self._fit(wide, store)
        narrow = self._fit(TileShape(_LEAST_SIDE, 64, 4, 3), store)
        limits = TileLimits(
            tokens=wide.queries // store.shape.group,
            busy_tiles=max(1, self.processors * _PROGRAMS_PER_PROCESSOR // store.shape.kv_heads),
            min_split_keys=_MIN_SPLIT_KEYS,
            narrow_tokens=narrow.queries // store.shape.group,
        )
        return Tiling(wide, narrow, limits)

    def _fit(self, tile: TileShape, store: KVStore) -> TileShape:
        """Shrink the shape that was fastest on an H100 until this card can hold it."""
        least_queries = max(_LEAST_SIDE, next_power_of_2(store.shape.group))
        row_bytes = _width(store.shape.head_size) * store.dtype.itemsize
        queries, keys = max(tile.queries, least_queries), tile.keys
        while (queries + 2 * tile.stages * keys) * row_bytes > self.shared_memory_bytes:
            if keys > _LEAST_SIDE and (2 * keys >= queries or queries == least_queries):
                keys //= 2
            elif queries > least_queries:
                queries //= 2
            else:
                return tile._replace(queries=queries, keys=keys, stages=1)
        return tile._replace(queries=queries, keys=keys)


@dataclass(frozen=True, slots=True)
class Tiling:
    wide: TileShape
    narrow: TileShape
    """For decoding, where a tile has one token's queries."""
    limits: TileLimits


class TritonAttention:
    def __init__(
        self, store: KVStore, tiling: Tiling, arrays: dict[str, Tensor], parts: int
    ) -> None:
        """`arrays` are a `TilePlan`'s, on the device. They may be padded."""
        self._store, self._tiling, self._arrays = store, tiling, arrays
        self._has_parts = parts > 0
        size = max(1, parts), store.shape.heads, store.shape.head_size
        self._parts = [
            torch.empty(each, dtype=torch.float32, device=store.device) for each in (size, size[:2])
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape, arrays, pools = self._store.shape, self._arrays, self._store.layers[layer]
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        tokens, row, width = len(query), shape.kv_heads * shape.head_size, _width(shape.head_size)
        output = torch.empty_like(query)
        kernels.store[tokens,](*pools, key, value, arrays["slots"], row, next_power_of_2(row))
        indices = [arrays[name] for name in ("entry_rows", "entry_parts", "positions", "tables")]
        for tiles, tile in (
            (arrays["wide_tiles"], self._tiling.wide),
            (arrays["narrow_tiles"], self._tiling.narrow),
        ):
            if programs := len(tiles) // TILE_FIELDS * shape.kv_heads:
                kernels.attend[programs,](
                    *(output, query, *pools, *self._parts, tiles, *indices),
                    *shape.layers[layer],
                    *(shape.kv_heads, shape.group, shape.head_size, width, self._store.block_size),
                    *(tile.queries, tile.keys),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                )
        if self._has_parts:
            kernels.merge[tokens, shape.heads](
                *(output, *self._parts, arrays["part_starts"], arrays["slots"]),
                *(shape.heads, shape.head_size, width),
            )
        return output


def _width(head_size: int) -> int:
    return int(max(_LEAST_SIDE, next_power_of_2(head_size)))
