"""Packs the sequences of a step into one row of tokens."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from warmroute_replica.model.adapter import Adapter


class BatchItem(NamedTuple):
    """One sequence's share of a step."""

    tokens: list[int]
    start: int
    """The position of the first of `tokens`."""
    blocks: "array[int]"
    logit_rows: int
    """For how many of the last tokens logits are wanted."""
    adapter: Adapter | None = None


class AttentionSpan(NamedTuple):
    """One sequence's new positions in a step, and the blocks that cover all of it so far."""

    row: int
    """Of its first new token."""
    start: int
    end: int
    blocks: "array[int]"


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: list[int]
    positions: list[int]
    spans: list[AttentionSpan]
    """In the order of their rows."""
    logit_rows: list[int]
    """In the order in which the work was given."""
    adapter_rows: dict[Adapter, slice]


def pack(items: list[BatchItem]) -> Batch:
    """Sequences with one adapter sit side by side, so that it applies to one range of rows."""
    batch = Batch([], [], [], [], {})
    ends = [0] * len(items)
    for index in sorted(range(len(items)), key=lambda index: id(items[index].adapter)):
        tokens, start, blocks, _, adapter = items[index]
        row = len(batch.tokens)
        batch.tokens.extend(tokens)
        batch.positions.extend(range(start, start + len(tokens)))
        batch.spans.append(AttentionSpan(row, start, start + len(tokens), blocks))
        ends[index] = len(batch.tokens)
        if adapter:
            earlier = batch.adapter_rows.get(adapter)
            batch.adapter_rows[adapter] = slice(earlier.start if earlier else row, ends[index])
    for item, end in zip(items, ends, strict=True):
        batch.logit_rows.extend(range(end - item.logit_rows, end))
    return batch
