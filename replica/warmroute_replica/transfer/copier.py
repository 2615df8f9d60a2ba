"""Copies whole blocks, with all their layers, between the pool and rows of host memory."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from warmroute_replica.cache.tiers import BlockCopy
from warmroute_replica.model.staging import to_device
from warmroute_replica.model.store import KVStore

_PIECE_BYTES = 128 * 2**20
_CPU_PIECE_BYTES = 4 * 2**20

Fence = Callable[[], None]
"""Waits for the copies that were ordered before it was made. Any thread may call it."""


class BlockCopier(Protocol):
    """Copies blocks out of the pool to rows, and back in. A copy's address is its row.

    For one thread. Its copies happen in order, and perhaps after the call has returned.
    """

    def copy_out(self, copies: list[BlockCopy], rows: Tensor) -> None: ...

    def copy_in(self, copies: list[BlockCopy], rows: Tensor) -> None: ...

    def fence(self) -> Fence: ...


def new_copier(store: KVStore, *, beside_steps: bool) -> BlockCopier:
    """One that is not `beside_steps` keeps its place among them."""
    return CpuCopier(store) if store.device.type == "cpu" else GpuCopier(store, beside_steps)


def new_rows(store: KVStore, count: int) -> Tensor:
    is_pinned = store.device.type == "cuda"
    return torch.empty((count, store.block_bytes), dtype=torch.uint8, pin_memory=is_pinned)


def in_rows(copies: list[BlockCopy]) -> list[BlockCopy]:
    """The same blocks, to or from the leading rows of a buffer."""
    return [BlockCopy(block, row) for row, (block, _) in enumerate(copies)]


def views_of(rows: Tensor) -> list[memoryview]:
    return [row.data for row in rows.numpy()]


class CpuCopier:
    """In numpy: on a second thread, torch would start more OpenMP threads, and slow the steps."""

    def __init__(self, store: KVStore) -> None:
        self._blocks = _by_block(store, torch.uint8).numpy()
        self._piece = max(1, _CPU_PIECE_BYTES // store.block_bytes)

    def copy_out(self, copies: list[BlockCopy], rows: Tensor) -> None:
        target = rows.numpy().reshape(-1, *self._blocks.shape[1:])
        for blocks, places in _pieces(copies, self._piece):
            target[places] = self._blocks[blocks]

    def copy_in(self, copies: list[BlockCopy], rows: Tensor) -> None:
        source = rows.numpy().reshape(-1, *self._blocks.shape[1:])
        for blocks, places in _pieces(copies, self._piece):
            self._blocks[blocks] = source[places]

    def fence(self) -> Fence:
        return lambda: None


class GpuCopier:
    """Gathers blocks in a buffer on the GPU, so that each copy over the bus is large."""

    def __init__(self, store: KVStore, beside_steps: bool) -> None:
        self._device = store.device
        self._module: Any = torch.get_device_module(store.device)
        self._blocks = _by_block(store, store.dtype)
        self._piece = max(1, _PIECE_BYTES // store.block_bytes)
        self._buffer = self._blocks.new_empty((self._piece, *self._blocks.shape[1:]))
        self._bytes = self._buffer.flatten(1).view(torch.uint8)
        self._pool_stream = self._module.Stream() if beside_steps else self._module.current_stream()
        self._bus_stream = self._module.Stream()

    def copy_out(self, copies: list[BlockCopy], rows: Tensor) -> None:
        for blocks, places in _pieces(copies, self._piece):
            with self._on(self._pool_stream, after=self._bus_stream):
                at = to_device(blocks, self._device)
                torch.index_select(self._blocks, 0, at, out=self._buffer[: len(blocks)])
            with self._on(self._bus_stream, after=self._pool_stream):
                for here, there in _runs(places):
                    rows[there].copy_(self._bytes[here], non_blocking=True)

    def copy_in(self, copies: list[BlockCopy], rows: Tensor) -> None:
        for blocks, places in _pieces(copies, self._piece):
            with self._on(self._pool_stream, after=self._bus_stream):
                for here, there in _runs(places):
                    self._bytes[here].copy_(rows[there], non_blocking=True)
                at = to_device(blocks, self._device)
                self._blocks.index_copy_(0, at, self._buffer[: len(blocks)])

    def fence(self) -> Fence:
        event = self._module.Event()
        with self._on(self._bus_stream, after=self._pool_stream):
            event.record()
        wait: Fence = event.synchronize
        return wait

    @contextlib.contextmanager
    def _on(self, stream: Any, *, after: Any) -> Iterator[None]:
        stream.wait_stream(after)
        with torch.inference_mode(), self._module.stream(stream):
            yield


def _by_block(store: KVStore, dtype: torch.dtype) -> Tensor:
    """The pool as `[block, layer and side, the block's part of that]`."""
    sides = 2 * len(store.layers)
    return store.memory.view(sides, store.blocks, -1).view(dtype).transpose(0, 1)


def _pieces(copies: list[BlockCopy], size: int) -> Iterator[tuple[Any, Any]]:
    """Blocks and rows, in the order of the rows."""
    pairs = np.array(sorted(copies, key=lambda copy: copy.address), np.int64)
    for start in range(0, len(pairs), size):
        yield pairs[start : start + size, 0].copy(), pairs[start : start + size, 1]


def _runs(places: Any) -> Iterator[tuple[slice, slice]]:
    """For each run of consecutive places: where it is in `places`, and the places themselves."""
    breaks = (np.flatnonzero(np.diff(places) != 1) + 1).tolist()
    for start, end in itertools.pairwise([0, *breaks, len(places)]):
        yield slice(start, end), slice(int(places[start]), int(places[start]) + end - start)
