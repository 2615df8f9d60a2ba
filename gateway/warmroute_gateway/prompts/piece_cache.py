"""Remembered tokenisation: a chat's next turn pays only for its new text."""

import sys
from collections import OrderedDict
from collections.abc import Iterable

import msgspec
import xxhash

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link

MIN_BUDGET_BYTES, MAX_BUDGET_BYTES = 4 * 2**20, 128 * 2**20
_FLEETS_KEPT = 3
_PIECE_BYTES = 400
_KEY_BYTES = 8 + sys.getsizeof(2**63)
_MOST_SKIPPED_PIECES = 2048
"""More would hold up other requests for milliseconds."""
_NOT_UTF8 = b"\xff"


class Piece(msgspec.Struct, frozen=True, gc=False):
    """What one piece of text adds to the chain, given all the text before it."""

    digest: int
    """Of the scope, and of the whole text up to its end."""
    parent: int | None
    """The digest of the piece before it."""
    keys: tuple[int, ...]
    end: Link
    end_tokens: int
    """Of the whole text up to its end."""

    @property
    def size_bytes(self) -> int:
        return _PIECE_BYTES + _KEY_BYTES * len(self.keys) + len(self.end.tail)


class PieceCache:
    """Pieces by their digests. The least recently used go first."""

    def __init__(self, chain: HashChain, budget_bytes: int = MAX_BUDGET_BYTES) -> None:
        self.chain = chain
        self._budget_bytes = budget_bytes
        self._pieces: OrderedDict[int, Piece] = OrderedDict()
        self.size_bytes = 0

    def fit(self, capacity_tokens: int) -> None:
        """Keep a few times what the fleet can. Beside a cold prefill, tokenising is cheap."""
        wanted = _FLEETS_KEPT * _KEY_BYTES * capacity_tokens // self.chain.block_size
        self._budget_bytes = min(MAX_BUDGET_BYTES, max(MIN_BUDGET_BYTES, wanted))

    def recall(self, digest: int, parent: int | None) -> Piece | None:
        piece = self._pieces.get(digest)
        if piece is None or piece.parent != parent:  # the same text, cut in another way
            return None
        self._pieces.move_to_end(digest)
        return piece

    def recall_up_to(self, digest: int | None) -> list[Piece]:
        """That piece and all before it, in order. Empty if any of them is not remembered."""
        pieces: list[Piece] = []
        find, refresh = self._pieces.get, self._pieces.move_to_end
        for _ in range(_MOST_SKIPPED_PIECES):
            if digest is None:
                return pieces[::-1]
            if (piece := find(digest)) is None:
                break
            refresh(digest)
            pieces.append(piece)
            digest = piece.parent
        return []

    def remember(self, piece: Piece) -> None:
        if self._pieces.setdefault(piece.digest, piece) is not piece:
            return
        self.size_bytes += piece.size_bytes
        while self.size_bytes > self._budget_bytes:
            self.size_bytes -= self._pieces.popitem(last=False)[1].size_bytes


class Trail:
    """One text's pieces so far. `look_up` and `complete` take turns to add more."""

    __slots__ = ("_cache", "_hash", "_pending", "end", "pieces", "tokens")

    def __init__(self, cache: PieceCache, start: Link) -> None:
        self._cache = cache
        self._hash = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(start.tail, start.key))
        self._pending: list[Piece | int] = []
        """What has been looked up. Of a missing piece there is only the digest."""
        self.pieces: list[Piece] = []
        self.end, self.tokens = start, 0

    def skip(self, beginning: bytes | memoryview) -> bool:
        """Take the text's beginning at one go, if it is remembered. Call before anything else."""
        skipped = self._hash.copy()
        skipped.update(beginning)
        if not (pieces := self._cache.recall_up_to(skipped.intdigest())):
            return False
        self._hash, self.pieces = skipped, pieces
        self.end, self.tokens = pieces[-1].end, pieces[-1].end_tokens
        return True

    def look_up(self, texts: list[str]) -> list[str]:
        """Gives those of the next pieces that are not remembered."""
        missing, parent = [], self.pieces[-1].digest if self.pieces else None
        for text in texts:
            self._hash.update(text.encode())
            digest = self._hash.intdigest()
            if (piece := self._cache.recall(digest, parent)) is None:
                missing.append(text)
            self._pending.append(piece or digest)
            parent = digest
        return missing

    def complete(self, tokens: Iterable[bytes]) -> int:
        """Add them, as far as each missing one's packed tokens are given. Gives how many."""
        supplied, pieces, count = iter(tokens), self.pieces, len(self.pieces)
        for piece in self._pending:
            if isinstance(piece, int):
                if (new := next(supplied, None)) is None:
                    break
                keys, end = self._cache.chain.extend(self.end, new)
                parent, length = pieces[-1].digest if pieces else None, len(new) // TOKEN_BYTES
                piece = Piece(piece, parent, tuple(keys), end, self.tokens + length)
                self._cache.remember(piece)
            pieces.append(piece)
            self.end, self.tokens = piece.end, piece.end_tokens
        self._pending.clear()
        return len(pieces) - count

    def note_unsafe_cut(self) -> None:
        """The tokens from here on may not be the text's own, so no `skip` may find them."""
        self._hash.update(_NOT_UTF8)
