"""Watches an answer for its first token, its usage and its id, parsing as little as it can."""

import re
from collections.abc import Callable
from typing import Annotated

import msgspec

from warmroute_gateway.pipeline.apis import StreamMarkers
from warmroute_gateway.routing.prompt import Usage

_USAGE_MARK = b'_tokens"'
"""In every API's usage. A text can hold it only at its very end, since its quotes are escaped."""
_OPENING_ERROR = re.compile(rb'data: ?\{"error": ?\{')
_ERROR_CODE = re.compile(rb'"code": ?([45]\d\d)\b')
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL)


_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None


class _Details(msgspec.Struct):
    cached_tokens: _Count = None


class _WireUsage(msgspec.Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None


class _Answer(msgspec.Struct):
    """A whole answer or an event, in any of the APIs."""

    id: str | None = None
    usage: _WireUsage | None = None
    choices: list[msgspec.Raw] | None = None
    response: "_Answer | None" = None
    message: "_Answer | None" = None


_decoder = msgspec.json.Decoder(_Answer)


class AnswerScanner:
    def __init__(
        self,
        on_first_token: Callable[[], None],
        markers: StreamMarkers,
        *,
        hides_usage: bool = False,
        keep: Callable[[bytes], None] | None = None,
    ) -> None:
        """`hides_usage` is for when we asked for the usage event and the client did not."""
        self.usage: Usage | None = None
        self.answer_id: str | None = None
        self.events = 0
        self.error_status: int | None = None
        """If the stream opened with an error event, under status 200."""
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._markers = markers
        self._hides_usage = hides_usage
        self._keep = keep
        self._latest = b""
        self._has_spoken = False

    def see_events(self, events: bytes) -> bytes:
        """Takes whole events, and gives those that the client is to get."""
        if self._on_first_token and not self._see_opening(events):
            return events
        if count := events.count(b"data:"):
            self.events += count
            self._latest = events
        if self._keep:
            self._keep(events)
        if _USAGE_MARK not in events:
            return events
        return b"".join(event for event in _EVENT.findall(events) if self._passes(event))

    def saw_end(self) -> bool:
        return bool(self._markers.end and self._markers.end.search(self._latest))

    def is_cut_short(self, rest: bytes) -> bool:
        """For a stream that HTTP calls whole. `rest` is what came after its last whole event."""
        markers, tail = self._markers, self._latest + rest
        ends = filter(None, (markers.end, markers.implicit_end))
        is_answer = bool(markers.answer and markers.answer in tail)
        return is_answer and not any(each.search(tail) for each in ends)

    def _see_opening(self, events: bytes) -> bool:
        """False if it is an error."""
        if self._on_first_token is None or self.error_status:
            return False
        if not self._has_spoken and (error := _OPENING_ERROR.match(events)):
            code = _ERROR_CODE.search(events, error.end())
            self.error_status = int(code[1]) if code else 500
            return False
        self._has_spoken = True
        if self._markers.token in events:
            notify, self._on_first_token = self._on_first_token, None
            notify()
        return True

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

    def _take(self, usage: _WireUsage) -> None:
        details = usage.prompt_tokens_details or usage.input_tokens_details
        cached = details.cached_tokens if details else usage.cache_read_input_tokens
        # Anthropic's input count leaves out what was read from the cache and written to it.
        counts = usage.prompt_tokens, usage.input_tokens, usage.cache_read_input_tokens
        prompt = sum(filter(None, (*counts, usage.cache_creation_input_tokens)))
        if not prompt and self.usage:  # its last event may give the output alone
            prompt, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        self.usage = Usage(prompt, usage.completion_tokens or usage.output_tokens or 0, cached)
