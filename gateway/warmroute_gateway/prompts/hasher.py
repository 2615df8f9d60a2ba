"""From text to keys, through one tokenizer and the memory of what it has tokenised."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmroute_core.chain import HashChain, pack
from warmroute_core.host import usable_cores
from warmroute_core.scope import Scope
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.piece_cache import PieceCache
from warmroute_gateway.prompts.splitter import TextSplitter
from warmroute_gateway.prompts.word_cache import WordCache
from warmroute_gateway.routing.prompt import MAX_TEXT_BYTES, Prompt

_CUTS_KEPT = 16
_INLINE_TOKENISE_CHARS = 8192
"""More would hold up other requests for milliseconds, so it goes to a thread."""


_T = TypeVar("_T")
_threads = ThreadPoolExecutor(min(8, max(1, usable_cores() - 1)), "tokenise")


async def off_loop(work: Callable[[], _T]) -> _T:
    """Run it on a thread. There are few enough of them to leave the event loop a core."""
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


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

    async def chain(self, scope: Scope, text: str, *, add_special_tokens: bool) -> Prompt:
        opening, closing = (self._opening, self._closing) if add_special_tokens else ([], [])
        keys, start = self._chain.extend(self._chain.start(scope), pack(opening))
        recall = self.pieces.recall(start, self._splitter.split(text))
        missing = recall.missing
        if sum(map(len, missing)) > _INLINE_TOKENISE_CHARS:
            tokens = await off_loop(lambda: self._encode(missing))
        elif self._words:
            tokens = list(map(self._words.encode, missing))
        else:
            tokens = self._encode(missing)
        length, ends = len(opening), []
        pieces = self.pieces.complete(recall, tokens)
        for piece in pieces:
            keys += piece.keys
            ends.append(length := length + piece.length)
        keys += self._chain.extend(pieces[-1].end, pack(closing))[0]
        data = text.encode()
        return Prompt(
            scope,
            keys,
            length + len(closing),
            cuts=tuple(ends[-_CUTS_KEPT:-1]),
            text=data[:MAX_TEXT_BYTES],
            text_bytes=len(data),
            recalled_bytes=len(data) - len("".join(missing).encode()),
        )

    def _encode(self, texts: list[str]) -> list[bytes]:
        return list(map(pack, self.tokenizer.encode_each(texts, add_special_tokens=False)))
