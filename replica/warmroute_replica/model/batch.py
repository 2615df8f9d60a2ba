"""Packs the sequences of a step into one row of tokens."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from warmroute_replica.model.adapter import Adapter


class Work(NamedTuple):
    """One sequence's share of a step."""

    tokens: list[int]
    start: int
    """The position of the first of `tokens`."""
    blocks: "array[int]"
    logit_rows: int
    """For how many of the last tokens logits are wanted."""
    adapter: Adapter | None = None


class Extent(NamedTuple):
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
    extents: list[Extent]
    """In the order of their rows."""
    logit_rows: list[int]
    """In the order in which the work was given."""
    adapter_rows: dict[Adapter, slice]


def pack(works: list[Work]) -> Batch:
    """Sequences with one adapter sit side by side, so that it applies to one range of rows."""
    batch = Batch([], [], [], [], {})
    ends = [0] * len(works)
    for index in sorted(range(len(works)), key=lambda index: id(works[index].adapter)):
        tokens, start, blocks, _, adapter = works[index]
        row = len(batch.tokens)
        batch.tokens.extend(tokens)
        batch.positions.extend(range(start, start + len(tokens)))
        batch.extents.append(Extent(row, start, start + len(tokens), blocks))
        ends[index] = len(batch.tokens)
        if adapter:
            earlier = batch.adapter_rows.get(adapter)
            batch.adapter_rows[adapter] = slice(earlier.start if earlier else row, ends[index])
    for work, end in zip(works, ends, strict=True):
        batch.logit_rows.extend(range(end - work.logit_rows, end))
    return batch
