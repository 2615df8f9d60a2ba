"""Follows an answer for its first output, its usage and its id, parsing as little as it can."""

import re
from collections.abc import Callable
from typing import Annotated

import msgspec

from warmroute_gateway.pipeline.apis import StreamMarkers
from warmroute_gateway.relay import sse
from warmroute_gateway.relay.opening import ENVELOPE, answer_id_in, error_status_of, is_output
from warmroute_gateway.routing.prompt import Usage

_USAGE_MARK = b'_tokens"'
"""In every API's usage. A text can hold it only at its very end, since its quotes are escaped."""
_FINISH_MARK = re.compile(rb'"finish_reason": ?"')
_LATE_MARK = re.compile(rb'_(?:tokens"|reason": ?")')
"""Either of those, in one quick search."""
_HIT_FIELD = re.compile(rb'"cached_tokens": ?\d+')
_MAX_OPENING_BYTES = 2**24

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
_fields_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


class AnswerScanner:
    """Passes a stream's events on in order. It keeps back two kinds, each for a short while.

    Those before the first output wait for it, so that until then another replica can take over.
    And if the usage event is to be hidden, the event before it waits for it, to take any other
    fields that the engine puts on whichever event comes last.
    """

    __slots__ = (  # they lie together in memory, which counts for code that runs for each token
        *("usage", "answer_id", "events", "error_status", "is_opening", "_on_first_token"),
        *("_markers", "_hides_usage", "_keep", "_opening", "_latest", "_finish"),
        *("is_usage_final", "opening_events", "_true_hit"),
    )

    def __init__(
        self,
        on_first_token: Callable[[], None],
        markers: StreamMarkers,
        *,
        hides_usage: bool = False,
        keep: Callable[[bytes], None] | None = None,
        true_hit: int | None = None,
    ) -> None:
        """`hides_usage` is for when we asked for the usage event and the client did not."""
        self.usage: Usage | None = None
        self.is_usage_final = False
        """Whether that counts the whole answer. Some streams give a count before their end."""
        self.answer_id: str | None = None
        self.events = self.opening_events = 0
        """Zero until the opening has ended."""
        self.error_status: int | None = None
        """If an error event came before any output, under status 200."""
        self.is_opening = True
        self._on_first_token = on_first_token
        self._markers = markers
        self._hides_usage = hides_usage
        self._keep, self._true_hit = keep, true_hit
        self._opening = bytearray()
        self._latest = self._finish = b""

    def see_events(self, events: bytes) -> bytes:
        """Takes whole events, and gives those that the client is to get now."""
        if self.is_opening and not (events := self._see_opening(events)):
            return b""
        if self.error_status:
            return events
        if count := events.count(b"data:"):
            self.events += count
            self._latest = events
        if self._keep:
            self._keep(events)
        is_ending = self._hides_usage and (self._finish or _FINISH_MARK.search(events))
        if is_ending or _USAGE_MARK in events:
            return b"".join(map(self._see_late_event, sse.each_event(self.with_true_hit(events))))
        return events

    def with_true_hit(self, data: bytes) -> bytes:
        if self._true_hit is None:
            return data
        return _HIT_FIELD.sub(b'"cached_tokens":%d' % self._true_hit, data)

    def see_if_ordinary(self, events: bytes) -> bool:
        """After the opening, the quick way for events that go on unchanged. False for any other."""
        if self._finish or _LATE_MARK.search(events) or not (count := events.count(b"data:")):
            return False
        self.events += count
        self._latest = events
        if self._keep:
            self._keep(events)
        return True

    def flush(self, rest: bytes) -> bytes:
        """What was kept back, once no more will come. `rest` follows the last whole event.

        It is nothing if the stream had no output and no proper end: that is no answer at all.
        """
        events, end = bytes(self._opening), self._markers.end
        has_end = not end or end.search(events) or b"[DONE]" in events
        is_unknown_shape = rest.strip()[:1] not in (b"", b":") and not _is_half_event(rest)
        if self.is_opening and (has_end or is_unknown_shape):
            self.is_opening = False
            return self.see_events(events) + self.flush(rest)
        finish, self._finish = self._finish, b""
        return finish

    def saw_end(self) -> bool:
        return bool(self._markers.end and self._markers.end.search(self._latest))

    def is_cut_short(self, rest: bytes) -> bool:
        """For a stream that HTTP calls whole. `rest` is what came after its last whole event."""
        markers, tail = self._markers, self._latest + rest
        ends = filter(None, (markers.end, markers.implicit_end))
        is_answer = bool(markers.answer and markers.answer in tail)
        return is_answer and not any(each.search(tail) for each in ends)

    def see_body(self, body: bytes) -> _Answer | None:
        try:
            answer = _decoder.decode(body)
        except (ValueError, RecursionError):
            return None
        inner = answer.response or answer.message or answer
        self.answer_id = inner.id or self.answer_id
        if inner.usage:
            self._take(inner.usage)
            self.is_usage_final = not (answer.choices or answer.message)
        return answer

    def _see_opening(self, events: bytes) -> bytes:
        """Nothing until an output or an error has come, and then all the events so far."""
        self._opening += events
        for event in sse.each_event(events):
            data = sse.decode(event)
            self.answer_id = self.answer_id or answer_id_in(data)
            if status := error_status_of(event, data):
                self.error_status = status
                break
            if is_output(event, data):
                self._on_first_token()
                break
            self.opening_events += data is not None
        else:
            if len(self._opening) < _MAX_OPENING_BYTES:
                return b""
        events, self._opening, self.is_opening = bytes(self._opening), bytearray(), False
        return events

    def _see_late_event(self, event: bytes) -> bytes:
        answer = self.see_body(sse.data_of(event)) if _USAGE_MARK in event else None
        if not self._hides_usage:
            return event
        finish, self._finish = self._finish, b""
        if answer and answer.usage and not answer.choices:
            return _without_usage(finish, event)
        if answer and answer.usage and not answer.usage.prompt_tokens:  # Ollama's, all zeros
            event = sse.encode({k: v for k, v in sse.decode(event).items() if k != "usage"})
        if _FINISH_MARK.search(event):
            self._finish = event
            return finish
        return finish + event

    def _take(self, usage: _WireUsage) -> None:
        details = usage.prompt_tokens_details or usage.input_tokens_details
        cached = details.cached_tokens if details else usage.cache_read_input_tokens
        # Anthropic's input count leaves out what was read from the cache and written to it.
        counts = usage.prompt_tokens, usage.input_tokens, usage.cache_read_input_tokens
        prompt = sum(filter(None, (*counts, usage.cache_creation_input_tokens)))
        if not prompt and self.usage:  # its last event may give the output alone
            prompt, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        self.usage = Usage(prompt, usage.completion_tokens or usage.output_tokens or 0, cached)


def _is_half_event(rest: bytes) -> bool:
    data = sse.decode(rest)
    return isinstance(data, str) and data.startswith("{")


def _without_usage(finish: bytes, usage_event: bytes) -> bytes:
    """The stream's last event, as it would be had we not asked for the usage."""
    fields = _fields_decoder.decode(sse.data_of(usage_event))
    extras = {k: v for k, v in fields.items() if k not in ENVELOPE and bytes(v) != b"null"}
    if not extras:
        return finish
    try:
        own = _fields_decoder.decode(sse.data_of(finish))
    except (ValueError, RecursionError):  # no event said that it was the last
        return finish + sse.encode({k: v for k, v in fields.items() if k != "usage"})
    missing = {k: v for k, v in extras.items() if bytes(own.get(k, b"null")) == b"null"}
    return sse.encode(own | missing) if missing else finish
