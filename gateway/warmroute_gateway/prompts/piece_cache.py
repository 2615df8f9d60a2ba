"""Remembered tokenisation: a chat's next turn pays only for its new text."""

import itertools
import sys
from collections import OrderedDict
from typing import NamedTuple

import msgspec
import xxhash

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link

MIN_BUDGET_BYTES, MAX_BUDGET_BYTES = 4 * 2**20, 128 * 2**20
_FLEETS_KEPT = 3
_PIECE_BYTES = 400
_KEY_BYTES = 8 + sys.getsizeof(2**63)


class Piece(NamedTuple):
    """What one piece of text adds to the chain, given all the text before it."""

    keys: list[int]
    length: int
    end: Link

    @property
    def size_bytes(self) -> int:
        return _PIECE_BYTES + _KEY_BYTES * len(self.keys) + len(self.end.tail)


class PieceLookup(msgspec.Struct, frozen=True):
    start: Link
    pieces: list[tuple[int, Piece | None]]
    """Each piece's digest, and the piece if it is remembered."""
    missing: list[str]
    """The text of the others, in order."""

    def up_to_first_missing(self) -> "PieceLookup":
        known = itertools.takewhile(lambda each: each[1] is not None, self.pieces)
        return PieceLookup(self.start, list(known), [])


class PieceCache:
    """Pieces by the digest of their scope and text so far. The least recently used go first."""

    def __init__(self, chain: HashChain, budget_bytes: int = MAX_BUDGET_BYTES) -> None:
        self._chain = chain
        self._budget_bytes = budget_bytes
        self._pieces: OrderedDict[int, Piece] = OrderedDict()
        self.size_bytes = 0

    def fit(self, capacity_tokens: int) -> None:
        """Keep a few times what the fleet can. Beside a cold prefill, tokenising is cheap."""
        wanted = _FLEETS_KEPT * _KEY_BYTES * capacity_tokens // self._chain.block_size
        self._budget_bytes = min(MAX_BUDGET_BYTES, max(MIN_BUDGET_BYTES, wanted))

    def recall(self, start: Link, texts: list[str], after: int | None = None) -> PieceLookup:
        """`after` is the digest of the piece before these, if there is one."""
        recall = PieceLookup(start, [], [])
        digest = xxhash.xxh3_64_intdigest(start.tail, start.key) if after is None else after
        for text in texts:
            digest = xxhash.xxh3_64_intdigest(text.encode(), digest)
            piece = self._pieces.get(digest)
            recall.pieces.append((digest, piece))
            if piece is None:
                recall.missing.append(text)
            else:
                self._pieces.move_to_end(digest)
        return recall

    def complete(self, recall: PieceLookup, tokens: list[bytes]) -> list[Piece]:
        """All the pieces, given the packed tokens of each missing one."""
        supplied = iter(tokens)
        pieces, link = [], recall.start
        for digest, piece in recall.pieces:
            if piece is None:
                new = next(supplied)
                new_keys, end = self._chain.extend(link, new)
                piece = Piece(new_keys, len(new) // TOKEN_BYTES, end)
                self._remember(digest, piece)
            pieces.append(piece)
            link = piece.end
        return pieces

    def _remember(self, digest: int, piece: Piece) -> None:
        if digest in self._pieces:
            return
        self._pieces[digest] = piece
        self.size_bytes += piece.size_bytes
        while self.size_bytes > self._budget_bytes:
            self.size_bytes -= self._pieces.popitem(last=False)[1].size_bytes
