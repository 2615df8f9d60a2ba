"""Paged attention in plain torch: the reference, for any device.

Each layer writes its new keys and values to their slots, then gathers each sequence's context.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.store import KVStore

_MAX_GROUP_SLOTS = 8192
"""Bounds the keys and values gathered at once for a group of decoding sequences."""
_MAX_PADDING = 1.5
"""How much longer than its shortest member a group may be."""


@dataclass(frozen=True, slots=True)
class _Group:
    """Sequences that attend in one call: a single prefill chunk, or many decoding one token."""

    rows: slice | Tensor
    slots: Tensor
    """[sequences, keys]"""
    bias: Tensor | None
    """Zero where a query sees a key, and minus infinity elsewhere. None if it sees them all."""
    is_plain_causal: bool = False


class PlainAttention:
    """One step's attention. Indices and masks are built once and shared by the layers."""

    def __init__(self, store: KVStore, spans: list[AttentionSpan]) -> None:
        self._store = store
        offsets = torch.arange(store.block_size)
        self._spans: list[tuple[AttentionSpan, Tensor]] = []
        """Each with the slots of its positions, up to its last new one."""
        for span in spans:
            slots = torch.tensor(span.blocks)[:, None] * store.block_size + offsets
            self._spans.append((span, slots.view(-1)[: span.end]))
        written = torch.cat([slots[span.start :] for span, slots in self._spans])
        self._written = written.to(store.device)
        self._groups: dict[int, list[_Group]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scale, window, softcap = self._store.shape.layers[layer]
        keys, values = self._store.layers[layer]
        keys.index_copy_(0, self._written, key)
        values.index_copy_(0, self._written, value)
        if window not in self._groups:
            self._groups[window] = list(self._make_groups(window))

        kv_heads, size = keys.shape[1:]
        queries = query.unflatten(1, (kv_heads, -1))
        output: Tensor = queries.new_empty(queries.shape)
        for group in self._groups[window]:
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
                result = _attention(asked, seen_keys, seen_values, group, scale, softcap)
                output[group.rows] = result
        return output.flatten(1, 2)

    def _make_groups(self, window: int) -> Iterator[_Group]:
        decoding = []
        for span, slots in self._spans:
            first_seen = max(0, span.start - window + 1) if window else 0
            if span.end - span.start == 1:
                decoding.append((span.row, slots[first_seen:]))
            else:
                yield self._prefill_group(span, slots[first_seen:], window)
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

    def _prefill_group(self, span: AttentionSpan, slots: Tensor, window: int) -> _Group:
        (row, start, end, _), device = span, self._store.device
        asking = torch.arange(start, end, device=device)[:, None]
        seen = torch.arange(end - len(slots), end, device=device)
        hidden = seen > asking
        if window:
            hidden |= seen <= asking - window
        return _Group(
            rows=slice(row, row + end - start),
            slots=slots[None].to(device),
            bias=self._bias(hidden),
            is_plain_causal=start == 0 and (not window or end <= window),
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
    query: Tensor, key: Tensor, value: Tensor, group: _Group, scale: float, softcap: float
) -> Tensor:
    if not softcap:
        bias = None if group.is_plain_causal else group.bias
        return scaled_dot_product_attention(
            query, key, value, bias, is_causal=group.is_plain_causal, scale=scale
        )
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    if group.bias is not None:
        scores += group.bias
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
