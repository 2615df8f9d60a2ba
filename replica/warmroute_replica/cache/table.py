"""One sequence's place in the cache, and the copies between tiers that are ordered for it."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute_core.scope import Scope
from warmroute_replica.cache.entry import Entry
from warmroute_replica.cache.retention import Lease


@dataclass(eq=False, slots=True)
class BlockTable:
    """Its keys outlive its blocks, so preemption keeps them."""

    scope: Scope
    leases: tuple[Lease, ...] = ()
    """They start when it gives up its blocks."""
    keys: list[int] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)
    """The packed tokens behind each key."""
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    """An array, because every step copies it whole."""
    entries: list[Entry] = field(default_factory=list)
    """For the leading blocks that are in the prefix cache."""
    sealed: bool = False
    """Whether its further blocks stay out of the prefix cache."""
    names: list[int] = field(default_factory=list)
    """What each full block is called on disk."""
    found_on_disk: int = 0
    """How many of those seemed to be there when it arrived."""
    saved: int = 0
    """How many of its entries the disk has been told of."""


class PrefixHit(NamedTuple):
    """The leading blocks of a sequence that are cached, in their order."""

    entries: list[Entry]
    """In the pool."""
    slots: list[int]
    """In host memory."""
    disk_blocks: int

    @property
    def blocks(self) -> int:
        return len(self.entries) + len(self.slots) + self.disk_blocks


class BlockCopy(NamedTuple):
    block: int
    place: int
    """A slot in host memory, or a name on disk."""


@dataclass(eq=False, slots=True)
class Transfer:
    """Copies that run beside the steps, in this order. The table keeps its blocks meanwhile."""

    table: BlockTable
    spills: list[BlockCopy]
    """Of what its blocks held before, to host memory."""
    from_host: list[BlockCopy]
    from_disk: list[BlockCopy]


class SaveSpec(NamedTuple):
    """A prefix that the disk should have, and the blocks of it that the disk lacks."""

    names: list[int]
    length: int
    """How many of `names` it covers. The list goes on growing."""
    missing: dict[int, int]
    """From a position in `names` to the block of the pool that holds it."""
