"""Reads a request's prompt as the replica will. It never fails a request: at worst, it guesses."""

import asyncio
from typing import Any

import msgspec

from warmroute_core.chain import TOKEN_BYTES, HashChain, pack
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError
from warmroute_core.scope import Scope
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.cuts import Cutter
from warmroute_gateway.prompts.memory import ChainMemory
from warmroute_gateway.routing.prompt import Prompt

_INLINE_RENDER_BYTES = 2**20
_INLINE_MESSAGES = 1000
_INLINE_TOKENISE_CHARS = 8192
"""Work beyond these would hold up other requests for milliseconds, so it goes to a thread."""
_UNKNOWN_LIMIT_TOKENS = 2**20


class TokenChainer:
    """Text to keys, through one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, chain: HashChain) -> None:
        self.tokenizer = tokenizer
        self._chain = chain
        self._cutter = Cutter(tokenizer)
        self._memory = ChainMemory(chain)
        [sample] = tokenizer.backend.encode_batch(["a"], add_special_tokens=True)
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        self._opening, self._closing = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]

    async def chain(
        self, scope: Scope, text: str, *, add_special_tokens: bool
    ) -> tuple[list[int], int]:
        """The keys, and the length in tokens."""
        opening, closing = (self._opening, self._closing) if add_special_tokens else ([], [])
        opening_keys, start = self._chain.extend(self._chain.start(scope), pack(opening))
        recall = self._memory.recall(start, self._cutter.split(text))
        encode, missing = self.tokenizer.encode_each, recall.missing
        if sum(map(len, missing)) > _INLINE_TOKENISE_CHARS:
            tokens = await asyncio.to_thread(encode, missing, add_special_tokens=False)
        else:
            tokens = encode(missing, add_special_tokens=False) if missing else []
        whole = self._memory.complete(recall, tokens)
        closing_keys, _ = self._chain.extend(whole.end, pack(closing))
        return opening_keys + whole.keys + closing_keys, len(opening) + whole.length + len(closing)


class PromptReader:
    def __init__(self, chain: HashChain) -> None:
        self._chain = chain
        self.chainer: TokenChainer | None = None
        """Without one, prompts are chained as text."""
        self.limit_tokens: int | None = None
        """The longest context in the fleet. Nothing past it is read."""

    async def read_chat(self, body: dict[str, Any], size_bytes: int, scope: Scope) -> Prompt:
        if self.chainer:
            try:
                given = {name: value for name, value in body.items() if value is not None}
                chat, render = msgspec.convert(given, Chat), self.chainer.tokenizer.render
                is_large = (
                    size_bytes > _INLINE_RENDER_BYTES or len(chat.messages) > _INLINE_MESSAGES
                )
                text = await asyncio.to_thread(render, chat) if is_large else render(chat)
            except (msgspec.ValidationError, ApiError):
                pass  # The replica may take what we cannot read, or will say what is wrong.
            else:
                special = body.get("add_special_tokens") is True
                return await self._from_text(self.chainer, body, scope, text, special)
        return self._guess(body, scope, [body.get("tools"), body.get("messages")])

    async def read_completion(self, body: dict[str, Any], size_bytes: int, scope: Scope) -> Prompt:
        prompt = body.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            prompt = prompt[0]  # a batch goes whole to where its first prompt is cached
        if isinstance(prompt, str) and self.chainer:
            special = body.get("add_special_tokens") is not False
            return await self._from_text(self.chainer, body, scope, prompt, special)
        if isinstance(prompt, list):
            try:
                packed = pack(prompt[: self._limit])
            except (TypeError, OverflowError):
                pass
            else:
                keys, _ = self._chain.extend(self._chain.start(scope), packed)
                return Prompt(scope, keys, len(prompt), max_tokens=_max_tokens(body))
        return self._guess(body, scope, prompt)

    async def read_nothing(self, body: dict[str, Any], size_bytes: int, scope: Scope) -> Prompt:
        """For routes that use no KV cache."""
        return Prompt(scope, [], 0)

    @property
    def _limit(self) -> int:
        return self.limit_tokens or _UNKNOWN_LIMIT_TOKENS

    async def _from_text(
        self, chainer: TokenChainer, body: dict[str, Any], scope: Scope, text: str, special: bool
    ) -> Prompt:
        if len(text) > self._limit * chainer.tokenizer.longest_token_chars:
            return Prompt(scope, [], self._limit)  # too long for any replica, however it is cut
        keys, length = await chainer.chain(scope, text, add_special_tokens=special)
        if length > self._limit:
            return Prompt(scope, [], self._limit)
        return Prompt(scope, keys, length, max_tokens=_max_tokens(body))

    def _guess(self, body: dict[str, Any], scope: Scope, content: object) -> Prompt:
        """Chain the content's JSON. A token is about as many bytes of text as a packed one."""
        data = msgspec.json.encode(content)[: self._limit * TOKEN_BYTES]
        keys, _ = self._chain.extend(self._chain.start(scope), data)
        length = len(data) // TOKEN_BYTES
        return Prompt(scope, keys, length, exact=False, max_tokens=_max_tokens(body))


def _max_tokens(body: dict[str, Any]) -> int | None:
    asked = body.get("max_completion_tokens") or body.get("max_tokens")
    return asked if isinstance(asked, int) and asked > 0 else None
