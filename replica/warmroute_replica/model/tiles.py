"""Cuts a step's attention into tiles, for the CPU's kernel and the GPU's alike.

A tile is some tokens against one range of keys. A token may be in several tiles: once with the
others that share its prefix, so that the prefix is read once, and again for its own keys; or once
for each piece of a context that was split to keep every core busy. Each then gives a *part* of the
token's softmax, and the parts are merged.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmroute_replica.model.batch import AttentionSpan

TILE_FIELDS = 5
_MIN_SHARED_KEYS = 64
"""A shorter common run saves less than merging one more part costs."""
_SPLIT_MULTIPLE = 64
_ID_BYTES = 4

Indices = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class TileLimits:
    tokens: int
    """In one tile."""
    busy_tiles: int
    """How many it takes to occupy the device. With fewer, long ones are split."""
    min_split_keys: int
    narrow_tokens: int = 0
    """Tiles with no more tokens than this run in a launch of their own."""


class TilePlan(NamedTuple):
    positions: Indices
    """For each token."""
    slots: Indices
    """For each token, where its key and value go."""
    part_starts: Indices
    """For each token, and one more. A token that has no parts is in a single tile."""
    entry_rows: Indices
    """An entry is one token in one tile. This is its row in the batch."""
    entry_parts: Indices
    """The part that an entry gives, or -1 if it gives the token's whole output."""
    wide_tiles: Indices
    """Each is: first entry, entries, first key, end of keys, start of its block table."""
    narrow_tiles: Indices
    tables: Indices


class _Tile(NamedTuple):
    rows: range | list[int]
    key_start: int
    key_end: int
    table_start: int


class _Decoder(NamedTuple):
    row: int
    end: int
    table: bytes
    table_start: int


def plan_tiles(spans: list[AttentionSpan], block_size: int, limits: TileLimits) -> TilePlan:
    tiles, decoders, tables, table_starts = [], [], [], []
    positions: list[int] = []
    table_start = 0
    for row, start, end, blocks in spans:
        tables.append(blocks.tobytes())
        positions += range(start, end)
        table_starts += [table_start] * (end - start)
        if end - start == 1:
            decoders.append(_Decoder(row, end, tables[-1], table_start))
        else:
            for rows in _runs(range(row, row + end - start), limits.tokens):
                tiles.append(_Tile(rows, 0, start + rows[-1] - row + 1, table_start))
        table_start += len(blocks)
    tiles += _decoding_tiles(decoders, block_size, limits.tokens)

    entries: list[int] = []
    wide = _lay_out([t for t in tiles if len(t.rows) > limits.narrow_tokens], limits, entries)
    narrow = _lay_out([t for t in tiles if len(t.rows) <= limits.narrow_tokens], limits, entries)
    entry_rows, at = np.array(entries, np.int32), np.array(positions, np.int32)
    joined = np.frombuffer(bytearray().join(tables), np.int32)
    slots = joined[at // block_size + table_starts] * block_size + at % block_size
    part_starts, entry_parts = _number_parts(entry_rows)
    return TilePlan(at, slots, part_starts, entry_rows, entry_parts, wide, narrow, joined)


def _runs(rows: range | list[int], most: int) -> Iterator[range | list[int]]:
    return (rows[start : start + most] for start in range(0, len(rows), most))


def _decoding_tiles(decoders: list[_Decoder], block_size: int, most: int) -> Iterator[_Tile]:
    """Walk the tree that the block tables form. Each long branch is read once for all below it."""
    pending = [(decoders, 0, 0)]
    while pending:
        members, common_blocks, key_start = pending.pop()
        branches = defaultdict(list)
        at = common_blocks * _ID_BYTES
        for member in members:
            # The block that holds its new token is its own.
            is_leaf = common_blocks >= (member.end - 1) // block_size
            branches[member.row if is_leaf else member.table[at : at + _ID_BYTES]].append(member)
        for branch in branches.values():
            first = branch[0]
            if len(branch) == 1:
                yield _Tile([first.row], key_start, first.end, first.table_start)
                continue
            common = _common_blocks(branch, block_size)
            key_end = common * block_size
            if key_end - key_start < _MIN_SHARED_KEYS:
                key_end = key_start
            else:
                for rows in _runs([member.row for member in branch], most):
                    yield _Tile(rows, key_start, key_end, first.table_start)
            pending.append((branch, common, key_end))


def _common_blocks(members: list[_Decoder], block_size: int) -> int:
    tables = [member.table for member in members]
    low, high = min(tables), max(tables)  # what these two share, all do
    counts = range(1, (min(member.end for member in members) - 1) // block_size + 1)
    return bisect.bisect(counts, False, key=lambda n: low[: n * _ID_BYTES] != high[: n * _ID_BYTES])


def _lay_out(tiles: list[_Tile], limits: TileLimits, entries: list[int]) -> Indices:
    """Split the tiles that would keep the device waiting, and put the longest first."""
    keys = sum(tile.key_end - tile.key_start for tile in tiles)
    piece_keys = max(limits.min_split_keys, keys / limits.busy_tiles)
    fields: list[int] = []
    for rows, start, end, table_start in sorted(tiles, key=lambda t: t.key_start - t.key_end):
        step = end - start
        if step >= 1.5 * piece_keys:
            step = _SPLIT_MULTIPLE * math.ceil(step / round(step / piece_keys) / _SPLIT_MULTIPLE)
        for first in range(start, end, step):
            fields += len(entries), len(rows), first, min(end, first + step), table_start
            entries += rows
    return np.array(fields, np.int32).reshape(-1, TILE_FIELDS)


def _number_parts(entry_rows: Indices) -> tuple[Indices, Indices]:
    """A token's parts are consecutive."""
    counts = np.bincount(entry_rows)
    counts[counts == 1] = 0
    part_starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=part_starts[1:])
    by_row = np.argsort(entry_rows, kind="stable")
    entry_parts = np.full(len(entry_rows), -1, np.int32)
    entry_parts[by_row[counts[entry_rows[by_row]] > 0]] = np.arange(part_starts[-1])
    return part_starts, entry_parts
