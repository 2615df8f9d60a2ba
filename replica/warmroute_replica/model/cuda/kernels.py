# mypy: disable-error-code="untyped-decorator"
"""Triton kernels for paged attention over the tiles that tiles.py plans.

They read every size from device memory, so a captured launch serves any later plan.
"""

from __future__ import annotations

import triton
import triton.language as tl

from warmroute_replica.model import tiles as planner

_TILE_FIELDS = tl.constexpr(planner.TILE_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query that sees no key makes no NaN
_LOG2_E = tl.constexpr(1.4426950408889634)
_PARTS_AT_ONCE = tl.constexpr(16)


@triton.jit
def store(
    keys: tl.tensor,
    values: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    ROW: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for each token. A padding token's slot is -1."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    at = tl.arange(0, WIDTH)
    wanted = (at < ROW) & (slot >= 0)
    tl.store(keys + slot * ROW + at, tl.load(key + token * ROW + at, wanted), wanted)
    tl.store(values + slot * ROW + at, tl.load(value + token * ROW + at, wanted), wanted)


@triton.jit
def _absorb(
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    asked: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROW: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take the keys from `start` to `end` into a running softmax, whose scores are in base 2."""
    across = tl.arange(0, asked.shape[1])[None, :]
    for first in range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        # Past the end the last key stands in: another sequence's NaN would pass the mask.
        read = tl.minimum(seen, end - 1) if MASKS else seen
        slots = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        at = slots[:, None] * ROW + across
        some_keys = tl.load(keys + at, across < SIZE, 0.0)
        scores = tl.dot(asked, tl.trans(some_keys), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= SCALE * _LOG2_E
        if MASKS:
            distance = positions[:, None] - seen[None, :]
            is_visible = (distance >= 0) & (seen[None, :] < end)
            if WINDOW:
                is_visible &= distance < WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        some_values = tl.load(values + at, across < SIZE, 0.0)
        weighted *= fade[:, None]
        weighted = tl.dot(weights.to(asked.dtype), some_values, weighted, input_precision="ieee")
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
    return weighted, peak, total


@triton.jit
def attend(
    output: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    part_values: tl.tensor,
    part_logs: tl.tensor,
    tiles: tl.tensor,
    entry_rows: tl.tensor,
    entry_parts: tl.tensor,
    token_positions: tl.tensor,
    tables: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile and KV head. A query is a token and one head of that group."""
    tile = tiles + tl.program_id(0) // KV_HEADS * _TILE_FIELDS
    entries = tl.load(tile + 1)
    if entries == 0:  # padding
        return
    kv_head = tl.program_id(0) % KV_HEADS
    lanes = tl.arange(0, QUERIES)
    entry = tl.load(tile) + tl.minimum(lanes // GROUP, entries - 1)
    heads = kv_head * GROUP + lanes % GROUP
    rows = tl.load(entry_rows + entry)
    positions = tl.load(token_positions + rows)
    across = tl.arange(0, WIDTH)[None, :]
    own = (rows.to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * SIZE + across
    asked = tl.load(query + own, across < SIZE, 0.0)

    # Every query sees the keys from `clear_start` to `clear_end`, so those need no mask.
    start, end, earliest = tl.load(tile + 2), tl.load(tile + 3), tl.min(positions)
    clear_start = start
    if WINDOW:
        start = tl.maximum(start, earliest - WINDOW + 1)
        unclear = tl.maximum(tl.max(positions) - WINDOW + 1 - start, 0)
        clear_start = tl.minimum(start + tl.cdiv(unclear, KEYS) * KEYS, end)
    clear = tl.maximum(tl.minimum(end, earliest + 1) - clear_start, 0)
    clear_end = clear_start + clear // KEYS * KEYS
    bounds = start, clear_start, clear_end, end
    weighted = tl.zeros((QUERIES, WIDTH), tl.float32)
    peak, total = tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
    table = tables + tl.load(tile + 4)
    for stretch in tl.static_range(0 if WINDOW else 1, 3):
        weighted, peak, total = _absorb(
            weighted,
            peak,
            total,
            asked,
            positions,
            keys + kv_head * SIZE,
            values + kv_head * SIZE,
            table,
            bounds[stretch],
            bounds[stretch + 1],
            SCALE,
            WINDOW,
            SOFTCAP,
            KV_HEADS * SIZE,
            SIZE,
            BLOCK_SIZE,
            KEYS,
            stretch != 1,
        )

    total = tl.where(total == 0, 1.0, total)
    result = weighted / total[:, None]
    parts = tl.load(entry_parts + entry)
    is_real = lanes < entries * GROUP
    is_whole, is_part = is_real & (parts < 0), is_real & (parts >= 0)
    tl.store(output + own, result.to(asked.dtype), is_whole[:, None] & (across < SIZE))
    at = parts.to(tl.int64) * (KV_HEADS * GROUP) + heads
    tl.store(part_values + at[:, None] * SIZE + across, result, is_part[:, None] & (across < SIZE))
    tl.store(part_logs + at, peak + tl.log2(total), is_part)


@triton.jit
def merge(
    output: tl.tensor,
    part_values: tl.tensor,
    part_logs: tl.tensor,
    part_starts: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for each token and head. A padding token has no parts, and gets zeros."""
    token, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(part_starts + token), tl.load(part_starts + token + 1)
    if (end <= start) & (tl.load(slots + token) >= 0):
        return
    across = tl.arange(0, WIDTH)
    weighted = tl.zeros((WIDTH,), tl.float32)
    peak, total = tl.full((), _NO_PEAK, tl.float32), tl.full((), 0, tl.float32)
    for first in range(start, end, _PARTS_AT_ONCE):
        parts = first + tl.arange(0, _PARTS_AT_ONCE)
        at = parts.to(tl.int64) * HEADS + head
        logs = tl.load(part_logs + at, parts < end, float("-inf"))
        wanted = (parts < end)[:, None] & (across < SIZE)[None, :]
        some = tl.load(part_values + at[:, None] * SIZE + across[None, :], wanted, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * fade + tl.sum(some * weights[:, None], 0)
        peak, total = new_peak, total * fade + tl.sum(weights)
    result = weighted / tl.where(total == 0, 1.0, total)
    to = output + (token.to(tl.int64) * HEADS + head) * SIZE + across
    tl.store(to, result.to(output.dtype.element_ty), across < SIZE)
