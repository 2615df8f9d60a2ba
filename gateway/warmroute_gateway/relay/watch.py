"""Watches an answer for its first token, its usage and its id, parsing as little as it can."""

import re
from collections.abc import Callable

import msgspec

from warmroute_gateway.routing.prompt import Usage

_USAGE_MARK = b'_tokens"'
"""In every API's usage. A text can hold it only at its very end, since its quotes are escaped."""
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL)


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Answer(msgspec.Struct):
    """A whole answer or an event, in any of the APIs."""

    id: str | None = None
    usage: _Usage | None = None
    choices: list[msgspec.Raw] | None = None
    response: "_Answer | None" = None
    message: "_Answer | None" = None


_decoder = msgspec.json.Decoder(_Answer)


class Watcher:
    def __init__(
        self,
        on_first_token: Callable[[], None],
        *,
        token_mark: bytes = b"",
        hides_usage: bool = False,
    ) -> None:
        """The first event that holds `token_mark` is the first token.

        `hides_usage` is for when we asked for the usage event and the client did not.
        """
        self.usage: Usage | None = None
        self.answer_id: str | None = None
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._token_mark = token_mark
        self._hides_usage = hides_usage

    def see_events(self, events: bytes) -> bytes:
        """Takes whole events, and gives those that the client is to get."""
        if self._on_first_token and self._token_mark in events:
            notify, self._on_first_token = self._on_first_token, None
            notify()
        if _USAGE_MARK not in events:
            return events
        return b"".join(event for event in _EVENT.findall(events) if self._passes(event))

    def see_body(self, body: bytes) -> _Answer | None:
        try:
            answer = _decoder.decode(body)
        except (ValueError, RecursionError):
            return None
        inner = answer.response or answer.message or answer
        self.answer_id = inner.id or self.answer_id
        if inner.usage:
            self._take(inner.usage)
        return answer

    def _passes(self, event: bytes) -> bool:
        answer = self.see_body(event.partition(b"data:")[2]) if _USAGE_MARK in event else None
        return not (self._hides_usage and answer and answer.usage and not answer.choices)

    def _take(self, usage: _Usage) -> None:
        details = usage.prompt_tokens_details or usage.input_tokens_details
        cached = details.cached_tokens if details else usage.cache_read_input_tokens
        # Anthropic's input count leaves out what was read from the cache and written to it.
        counts = usage.prompt_tokens, usage.input_tokens, usage.cache_read_input_tokens
        prompt = sum(filter(None, (*counts, usage.cache_creation_input_tokens)))
        if not prompt and self.usage:  # its last event may give the output alone
            prompt, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        self.usage = Usage(prompt, usage.completion_tokens or usage.output_tokens or 0, cached)
