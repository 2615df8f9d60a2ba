"""Paged attention in plain torch, for any device, behind transformers' attention hook.

All of a step's sequences are packed into one row of tokens. Each layer writes its new keys and
values to their slots, then attends through the block tables.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "warmroute_paged"

_MAX_GROUP_SLOTS = 8192
"""Bounds the keys and values gathered at once for a group of decoding sequences."""
_MAX_PADDING = 1.5
"""How much longer than its shortest member a group may be."""


def _hook(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Callable[..., Tensor],
    **arguments: Any,
) -> tuple[Tensor, None]:
    """`attend` is an argument of the model's forward call, which hands it down to here."""
    return attend(module, query, key, value, attention_mask=attention_mask, **arguments), None


AttentionInterface.register(IMPLEMENTATION, _hook)


@dataclass(frozen=True, slots=True)
class KVShape:
    layers: int
    heads: int
    head_size: int

    def token_bytes(self, dtype: torch.dtype) -> int:
        return self.layers * 2 * self.heads * self.head_size * dtype.itemsize


class KVStore:
    """The pool's tensors. Slot `block * block_size + offset` holds one token."""

    def __init__(
        self, shape: KVShape, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.block_size = block_size
        self.dtype = dtype
        self.device = device
        size_bytes = blocks * block_size * shape.token_bytes(dtype)
        if device.type == "cpu":  # numpy's zeros cost no memory until they are written
            memory = torch.from_numpy(np.zeros(size_bytes, np.uint8))
        else:
            memory = torch.zeros(size_bytes, dtype=torch.uint8, device=device)
        layers = memory.view(dtype).view(shape.layers, 2, -1, shape.heads, shape.head_size)
        self.layers = [(keys, values) for keys, values in layers]


@dataclass(frozen=True, slots=True)
class Extent:
    """One sequence's new positions in a step, and the blocks that cover all of it so far."""

    start: int
    end: int
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class _Member:
    row: int
    """Of its first new token, in the packed batch."""
    start: int
    slots: Tensor
    """For each position up to its last new one."""


@dataclass(frozen=True, slots=True)
class _Group:
    """Sequences that attend in one call: a single prefill chunk, or many decoding one token."""

    rows: slice | Tensor
    slots: Tensor
    """[sequences, keys]"""
    bias: Tensor | None
    """Zero where a query sees a key, and minus infinity elsewhere. None if it sees them all."""
    is_plain_causal: bool = False


class PagedBatch:
    """One step's attention. Indices and masks are built once and shared by the layers."""

    def __init__(self, store: KVStore, extents: list[Extent]) -> None:
        self._store = store
        offsets = torch.arange(store.block_size)
        rows = itertools.accumulate((extent.end - extent.start for extent in extents), initial=0)
        self._members = []
        for row, extent in zip(rows, extents, strict=False):
            slots = torch.tensor(extent.blocks)[:, None] * store.block_size + offsets
            self._members.append(_Member(row, extent.start, slots.view(-1)[: extent.end]))
        written = torch.cat([member.slots[member.start :] for member in self._members])
        self._written = written.to(store.device)
        self._groups: dict[int | None, list[_Group]] = {}

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> Tensor:
        """From `[1, heads, tokens, size]` to `[1, tokens, heads, size]`."""
        keys, values = self._store.layers[module.layer_idx]
        keys.index_copy_(0, self._written, key[0].transpose(0, 1))
        values.index_copy_(0, self._written, value[0].transpose(0, 1))
        if sliding_window not in self._groups:
            self._groups[sliding_window] = list(self._make_groups(sliding_window))

        kv_heads, size = keys.shape[1:]
        queries = query[0].transpose(0, 1).unflatten(1, (kv_heads, -1))
        scale = size**-0.5 if scaling is None else scaling
        output: Tensor = queries.new_empty(queries.shape)
        for group in self._groups[sliding_window]:
            shape, slots = (*group.slots.shape, kv_heads, size), group.slots.view(-1)
            seen_keys = keys.index_select(0, slots).view(shape).transpose(1, 2)
            seen_values = values.index_select(0, slots).view(shape).transpose(1, 2)
            if isinstance(group.rows, slice):
                # KV heads stand in for the batch, so the query heads of each share it uncopied.
                asked = queries[group.rows].permute(1, 2, 0, 3)
                shared = (-1, asked.shape[1], -1, -1)
                seen_keys = seen_keys.transpose(0, 1).expand(shared)
                seen_values = seen_values.transpose(0, 1).expand(shared)
                result = _attention(asked, seen_keys, seen_values, group, scale, softcap)
                output[group.rows] = result.permute(2, 0, 1, 3)
            else:
                # With one token each, the query heads of a KV head stand in for positions.
                asked = queries[group.rows]
                output[group.rows] = _attention(
                    asked, seen_keys, seen_values, group, scale, softcap
                )
        return output.flatten(1, 2)[None]

    def _make_groups(self, window: int | None) -> Iterator[_Group]:
        decoding = []
        for member in self._members:
            first_seen = max(0, member.start - window + 1) if window else 0
            if len(member.slots) - member.start == 1:
                decoding.append((member.row, member.slots[first_seen:]))
            else:
                yield self._prefill_group(member, first_seen, window)
        decoding.sort(key=lambda item: len(item[1]))
        batch: list[tuple[int, Tensor]] = []
        for row, slots in decoding:
            if batch and (
                len(slots) * (len(batch) + 1) > _MAX_GROUP_SLOTS
                or len(slots) > _MAX_PADDING * len(batch[0][1]) + 64
            ):
                yield self._decode_group(batch)
                batch = []
            batch.append((row, slots))
        if batch:
            yield self._decode_group(batch)

    def _prefill_group(self, member: _Member, first_seen: int, window: int | None) -> _Group:
        end, device = len(member.slots), self._store.device
        asking = torch.arange(member.start, end, device=device)[:, None]
        seen = torch.arange(first_seen, end, device=device)
        hidden = seen > asking
        if window:
            hidden |= seen <= asking - window
        return _Group(
            rows=slice(member.row, member.row + end - member.start),
            slots=member.slots[None, first_seen:].to(device),
            bias=self._bias(hidden),
            is_plain_causal=member.start == 0 and (not window or end <= window),
        )

    def _decode_group(self, batch: list[tuple[int, Tensor]]) -> _Group:
        device = self._store.device
        slots = torch.nn.utils.rnn.pad_sequence(
            [slots for _, slots in batch], batch_first=True, padding_value=-1
        )
        padding = slots < 0
        return _Group(
            rows=torch.tensor([row for row, _ in batch], device=device),
            # Padding repeats a slot of the same sequence: another's NaN would pass the mask.
            slots=torch.where(padding, slots[:, :1], slots).to(device),
            bias=self._bias(padding[:, None, None].to(device)) if padding.any() else None,
        )

    def _bias(self, hidden: Tensor) -> Tensor:
        return torch.zeros_like(hidden, dtype=self._store.dtype).masked_fill_(hidden, -torch.inf)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, group: _Group, scale: float, softcap: float | None
) -> Tensor:
    if softcap is None:
        bias = None if group.is_plain_causal else group.bias
        return scaled_dot_product_attention(
            query, key, value, bias, is_causal=group.is_plain_causal, scale=scale
        )
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    if group.bias is not None:
        scores += group.bias
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
