"""The block hash chain: one key for each full block, standing for it and all that precedes it."""

import hashlib
import secrets
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

import xxhash

from warmroute_core.scope import Scope

TOKEN_BYTES = array("I").itemsize

BlockHash = Callable[[bytes, int], int]
"""From a block's packed tokens and its parent's key to its own key."""


def _sha256(block: bytes, parent: int) -> int:
    return int.from_bytes(hashlib.sha256(parent.to_bytes(32) + block).digest())


BLOCK_HASHES: dict[str, BlockHash] = {"xxhash": xxhash.xxh3_64_intdigest, "sha256": _sha256}


def pack(tokens: Iterable[int]) -> bytes:
    return array("I", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


class Link(NamedTuple):
    """A place in a chain, from which it can be carried on."""

    key: int
    """Of the last full block, or of the scope when there is none."""
    tail: bytes
    """The packed tokens since then: fewer than a block."""


class HashChain:
    """Makes keys. Unless it is given a seed, they mean nothing to any other instance."""

    def __init__(
        self,
        block_size: int,
        block_hash: BlockHash = BLOCK_HASHES["xxhash"],
        seed: int | None = None,
    ) -> None:
        self.block_size = block_size
        self._hash = block_hash
        self._seed = secrets.randbits(64) if seed is None else seed

    def start(self, scope: Scope) -> Link:
        return Link(self._hash(scope.encode(), self._seed), b"")

    def extend(self, link: Link, packed: bytes) -> tuple[list[int], Link]:
        """The keys of the blocks that these tokens complete, and the place after them."""
        key, data = link.key, link.tail + packed
        step, block_hash = self.block_size * TOKEN_BYTES, self._hash
        end = len(data) - len(data) % step
        keys = [key := block_hash(data[at : at + step], key) for at in range(0, end, step)]
        return keys, Link(key, data[end:])
