"""From text to keys, through one tokenizer and the memory of what it has tokenised."""

import functools
from collections.abc import Iterator

from warmroute_core.chain import TOKEN_BYTES, HashChain, pack
from warmroute_core.overload.manager import INLINE_TEXT_BYTES, current_allowance
from warmroute_core.scope import Scope
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.piece_cache import PieceCache, Trail
from warmroute_gateway.prompts.splitter import TextSplitter
from warmroute_gateway.prompts.word_cache import WordCache
from warmroute_gateway.routing.prompt import MAX_TEXT_BYTES, Prompt

_CUTS_KEPT = 16
_ALWAYS_TOKENISED_CHARS = 2048
"""So a chat's next turn is read exactly, however busy the gateway is."""
_INLINE_PIECES = 128
_BATCH_PIECES, _BATCH_CHARS = 512, 2**17
LONGEST_PIECE_CHARS = 2**17
"""Tokenising takes about 130 times the text's size. Text with no safe cut is cut here anyway."""
_PIECE_COST_BYTES = 32
_FIRST_TAIL_CHARS = 4096
"""Most turns add less than this to a chat."""
_MOST_SKIPPED_CHARS = 2**21
"""A longer text is only read in batches, with others served in between."""


class PromptHasher:
    def __init__(self, tokenizer: Tokenizer, chain: HashChain) -> None:
        self.tokenizer = tokenizer
        self._chain = chain
        self._splitter = TextSplitter(tokenizer)
        self._words = WordCache.if_exact(tokenizer)
        self.pieces = PieceCache(chain)
        [sample] = tokenizer.backend.encode_batch(["a"], add_special_tokens=True)
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        self._opening, self._closing = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]

    async def chain(
        self, scope: Scope, text: str, limit_tokens: int, *, add_special_tokens: bool
    ) -> Prompt | None:
        """A batch of pieces at a time, with others served in between. None once past the limit."""
        opening, closing = (self._opening, self._closing) if add_special_tokens else ([], [])
        keys: list[int] = []
        start = self._chain.start(scope)
        if opening:
            keys, start = self._chain.extend(start, pack(opening))
        allowance, trail, data = current_allowance.get(), Trail(self.pieces, start), text.encode()
        skipped_chars = read_chars = self._skip_known(trail, text, data)
        new_bytes, is_exact = 0, True
        for batch, chars, is_safe in self._batches(text, skipped_chars):
            if read_chars > skipped_chars:
                await allowance.turn(_PIECE_COST_BYTES * len(batch) + chars // 32)
            missing = "".join(texts := trail.look_up(batch))
            gives_up = len(missing) > _ALWAYS_TOKENISED_CHARS and allowance.is_late
            if gives_up:
                allowance.manager.actions["estimated"] += 1
                chars, missing = sum(map(len, batch[: trail.complete([])])), ""
            elif len(missing) > INLINE_TEXT_BYTES or len(texts) > _INLINE_PIECES:
                work = functools.partial(self._encode, texts)
                trail.complete(await allowance.in_thread(len(missing), work))
            else:
                trail.complete(
                    map(self._words.encode, texts) if self._words else self._encode(texts)
                )
            if len(opening) + trail.tokens + len(closing) > limit_tokens:
                return None
            read_chars += chars
            new_bytes += len(missing.encode())
            if gives_up:
                break
            if not is_safe:
                is_exact = False
                trail.note_unsafe_cut()
        for piece in trail.pieces:
            keys += piece.keys
        length = len(opening) + trail.tokens
        # A token is about as many bytes of text as a packed one, so unread text stands for its own.
        rest = text[read_chars:].encode()[: max(0, limit_tokens - length) * TOKEN_BYTES]
        if rest or closing:
            keys += self._chain.extend(trail.end, rest or pack(closing))[0]
        return Prompt(
            scope,
            keys,
            length + (len(rest) // TOKEN_BYTES or len(closing)),
            exact=is_exact and not rest,
            cuts=tuple([len(opening) + each.end_tokens for each in trail.pieces[-_CUTS_KEPT:-1]]),
            text=data[:MAX_TEXT_BYTES],
            text_bytes=len(data),
            recalled_bytes=len(data) - new_bytes - len(rest),
        )

    def _skip_known(self, trail: Trail, text: str, data: bytes) -> int:
        """Try cuts ever further from the end, for one that is remembered. Gives its place, or 0."""
        tail_chars = _FIRST_TAIL_CHARS
        while 2 * tail_chars < len(text) <= _MOST_SKIPPED_CHARS:
            if cut := self._splitter.marker_from(text, len(text) - tail_chars):
                size = cut if len(data) == len(text) else len(data) - len(text[cut:].encode())
                if trail.skip(memoryview(data)[:size]):
                    return cut
            tail_chars *= 4
        return 0

    def _batches(self, text: str, start: int) -> Iterator[tuple[list[str], int, bool]]:
        """Pieces, their length, and whether cutting after them leaves the tokens as they are."""
        batch: list[str] = []
        chars = 0
        for piece in self._splitter.split(text, start):
            if len(batch) == _BATCH_PIECES or (batch and chars + len(piece) > _BATCH_CHARS):
                yield batch, chars, True
                batch, chars = [], 0
            if len(piece) > LONGEST_PIECE_CHARS:
                *places, last = range(0, len(piece), LONGEST_PIECE_CHARS)
                for at in places:
                    yield [piece[at : at + LONGEST_PIECE_CHARS]], LONGEST_PIECE_CHARS, False
                piece = piece[last:]
            batch.append(piece)
            chars += len(piece)
        yield batch, chars, True

    def _encode(self, texts: list[str]) -> list[bytes]:
        return list(map(pack, self.tokenizer.encode_each(texts, add_special_tokens=False)))
