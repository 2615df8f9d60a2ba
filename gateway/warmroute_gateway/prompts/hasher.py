"""From text to keys, through one tokenizer and the memory of what it has tokenised."""

from collections.abc import Iterator

from warmroute_core.chain import TOKEN_BYTES, HashChain, pack
from warmroute_core.overload.manager import INLINE_TEXT_BYTES, Allowance, current_allowance
from warmroute_core.scope import Scope
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.piece_cache import PieceCache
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
        keys, link = self._chain.extend(self._chain.start(scope), pack(opening))
        allowance, digest, is_exact = current_allowance.get(), None, True
        length, ends, read_chars, new_bytes = len(opening), [], 0, 0
        for batch, chars, is_safe in self._batches(text):
            if read_chars:
                await allowance.turn(_PIECE_COST_BYTES * len(batch) + chars // 32)
            recall = self.pieces.recall(link, batch, digest)
            gives_up = allowance.is_late and sum(map(len, recall.missing)) > _ALWAYS_TOKENISED_CHARS
            if gives_up:
                allowance.manager.actions["estimated"] += 1
                recall = recall.up_to_first_missing()
                chars = sum(map(len, batch[: len(recall.pieces)]))
            tokens = await self._tokenise(recall.missing, allowance) if recall.missing else []
            for piece in self.pieces.complete(recall, tokens):
                keys += piece.keys
                ends.append(length := length + piece.length)
                link = piece.end
            if length + len(closing) > limit_tokens:
                return None
            read_chars += chars
            new_bytes += len("".join(recall.missing).encode())
            if gives_up:
                break
            digest, is_exact = recall.pieces[-1][0], is_exact and is_safe
        # A token is about as many bytes of text as a packed one, so unread text stands for its own.
        rest = text[read_chars:].encode()[: max(0, limit_tokens - length) * TOKEN_BYTES]
        keys += self._chain.extend(link, rest or pack(closing))[0]
        data = text.encode()
        return Prompt(
            scope,
            keys,
            length + (len(rest) // TOKEN_BYTES or len(closing)),
            exact=is_exact and not rest,
            cuts=tuple(ends[-_CUTS_KEPT:-1]),
            text=data[:MAX_TEXT_BYTES],
            text_bytes=len(data),
            recalled_bytes=len(data) - new_bytes - len(rest),
        )

    def _batches(self, text: str) -> Iterator[tuple[list[str], int, bool]]:
        """Pieces, their length, and whether cutting after them leaves the tokens as they are."""
        batch: list[str] = []
        chars = 0
        for piece in self._splitter.split(text):
            if len(batch) == _BATCH_PIECES or (batch and chars + len(piece) > _BATCH_CHARS):
                yield batch, chars, True
                batch, chars = [], 0
            if len(piece) > LONGEST_PIECE_CHARS:
                *starts, last = range(0, len(piece), LONGEST_PIECE_CHARS)
                for start in starts:
                    yield [piece[start : start + LONGEST_PIECE_CHARS]], LONGEST_PIECE_CHARS, False
                piece = piece[last:]
            batch.append(piece)
            chars += len(piece)
        yield batch, chars, True

    async def _tokenise(self, texts: list[str], allowance: Allowance) -> list[bytes]:
        chars = sum(map(len, texts))
        if chars > INLINE_TEXT_BYTES or len(texts) > _INLINE_PIECES:
            return await allowance.in_thread(chars, lambda: self._encode(texts))
        return list(map(self._words.encode, texts)) if self._words else self._encode(texts)

    def _encode(self, texts: list[str]) -> list[bytes]:
        return list(map(pack, self.tokenizer.encode_each(texts, add_special_tokens=False)))
