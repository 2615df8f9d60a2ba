"""Tokenises prompts, and refuses one that is far over the context without reading all of it."""

import math
from collections.abc import Callable

from warmroute_core.bodies import Json
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError
from warmroute_core.tokenizer import Tokenizer

_ALWAYS_COUNTED_CHARS = 2**18
"""So little is tokenised even if it cannot fit, for the client to learn by how much."""
_USUAL_TOKEN_CHARS = 6
"""More than in most text, so that a prompt which fits is seldom read twice."""
_SLICE_CHARS = 2**15
_TOKENS_PER_CUT = 64
"""Far more than cutting a text in the middle of a word can add."""
_ALWAYS_RENDERED_MESSAGES = 4096


class ContextLengthError(ApiError):
    """In vLLM's words, with the numbers for an API that has words of its own."""

    def __init__(self, limit: int, prompt_tokens: int, but: str, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, but {but}. "
            "Shorten the prompt or the answer.",
            param,
        )
        self.limit = limit
        self.prompt_tokens = prompt_tokens
        """The least that it could have, if it was too long to be worth tokenising."""


class PromptEncoder:
    """Any thread may use it. A prompt that it lets through may still be too long."""

    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer, self._limit = tokenizer, max_model_len

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        is_suspect = len(text) > max(_ALWAYS_COUNTED_CHARS, _USUAL_TOKEN_CHARS * self._limit)
        if is_suspect and (tokens := self._least_tokens(text)) > self._limit:
            raise self._too_many_chars(text, tokens, param)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_to_count(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """For a client that asks how long a prompt is, which it may do of one that is too long."""
        if len(text) > _ALWAYS_COUNTED_CHARS and (tokens := self._by_length(text)) > self._limit:
            raise self._too_many_chars(text, tokens, param)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def check_messages(self, body: Json, as_chat: Callable[[Json], Chat]) -> None:
        """Refuse a chat of very many messages if its last ones alone are too long.

        Not its first ones: a template may print less of a message once others follow it.
        """
        messages, count = body.get("messages"), _ALWAYS_RENDERED_MESSAGES // 4
        while isinstance(messages, list) and 4 * count < len(messages):
            last = messages[-count:]
            start = next((at for at, each in enumerate(last) if _is_users(each)), 0)
            try:
                text = self._tokenizer.render(as_chat(body | {"messages": last[start:]}))
            except ApiError:  # the whole chat may be valid, or else has its own error
                return
            # Twice, since with no system message a template may add one of its own.
            if (tokens := self._least_tokens(text, 2 * self._limit)) > 2 * self._limit:
                but = f"the prompt has {len(messages)} messages"
                raise ContextLengthError(self._limit, tokens, but, "messages")
            count *= 2

    def _least_tokens(self, text: str, enough: int | None = None) -> int:
        """A lower bound. Reading stops once that is over `enough`, by default the context."""
        enough = enough or self._limit
        if (tokens := self._by_length(text)) > enough:
            return tokens
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARS):
            piece = text[start : start + _SLICE_CHARS]
            tokens += len(self._tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            if tokens > enough:
                break
        return tokens

    def _by_length(self, text: str) -> int:
        return math.ceil(len(text) / self._tokenizer.longest_token_chars)

    def _too_many_chars(self, text: str, tokens: int, param: str) -> ContextLengthError:
        but = f"the prompt has {len(text)} characters"
        return ContextLengthError(self._limit, tokens, but, param)


def _is_users(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "user"
