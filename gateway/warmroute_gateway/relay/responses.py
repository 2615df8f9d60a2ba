"""The relay for `/v1/responses`: it turns a chat's answer into a response, and has each stored."""

import asyncio
import contextlib
import re

import msgspec

from warmroute_core.errors import ApiError
from warmroute_core.http1.messages import JSON_TYPE, HeaderLines
from warmroute_gateway.pipeline.attempt import Attempt, Reply
from warmroute_gateway.pipeline.body import Pieces
from warmroute_gateway.pipeline.engine_errors import message_in
from warmroute_gateway.pipeline.turn import Turn
from warmroute_gateway.prompts.edit import with_fields
from warmroute_gateway.relay import sse
from warmroute_gateway.relay.opening import error_status_of
from warmroute_gateway.relay.relay import Relay
from warmroute_gateway.responses.mender import EventMender
from warmroute_gateway.responses.writer import ChatChunk, ResponseWriter

_HAS_RESPONSE = re.compile(rb'"response": ?\{')
_FINAL_TYPES = ("response.completed", "response.incomplete")
_decode_chunk = msgspec.json.Decoder(ChatChunk).decode


class _ResponseEvent(msgspec.Struct):
    type: str
    response: msgspec.Raw


class ResponsesRelay(Relay):
    """A stream's last event waits until its response has been stored."""

    _attempt: Attempt
    _turn: Turn | None = None
    _writer: ResponseWriter | None = None
    """While a replica is sending a chat."""
    _mender: EventMender | None = None
    _final: bytes | None = None
    """The response in an engine's own last event."""
    _kept_back = b""
    _has_failed = False

    @property
    def chunk_transport(self) -> asyncio.Transport | None:
        return None if self._turn else super().chunk_transport

    async def send(self, attempt: Attempt, body: Pieces) -> Reply | None:
        turn, self._attempt = attempt.request.turn, attempt
        self._writer = turn.writer if turn and attempt.is_translated else None
        is_bare = attempt.replica.dialect.has_bare_response_events and not self._writer
        self._mender = EventMender(attempt.request.choice.name) if is_bare else None
        is_followed = turn and (self._writer or is_bare or turn.is_stored or turn.hides_previous)
        self._turn = turn if is_followed else None
        try:
            reply = await super().send(attempt, body)
        finally:
            attempt.answer_id = self._writer.id if self._writer else attempt.answer_id
        if not (self._turn and reply and reply.status == 200):
            return reply
        if attempt.error_status:  # under status 200, as a stream's only event
            return _as_refusal(reply, attempt.error_status) if self._writer else reply
        response = (
            self._whole(self._writer, reply.body) if self._writer else self._named(reply.body)
        )
        await self._turn.keep(response, attempt.replica.dialect)
        return reply._replace(body=response)

    def start(self, headers: HeaderLines, data: bytes) -> None:
        super().start(headers, self._rewritten(data))

    def write(self, data: bytes) -> bool:
        return super().write(self._rewritten(data))

    async def finish(self, data: bytes) -> None:
        data = self._rewritten(data)
        if self._writer and not self._has_failed:
            self._final = self._writer.end(self.scanner.usage)
            self._kept_back = self._writer.new_events()
        if self._turn and self._final:
            await self._turn.keep(self._final, self._attempt.replica.dialect)
        await super().finish(data + self._kept_back)

    async def fail(self, event: bytes) -> None:
        self._turn = self._writer = None
        await super().fail(event)

    def _rewritten(self, events: bytes) -> bytes:
        if writer := self._writer:
            return b"".join([self._translated(writer, each) for each in sse.each_event(events)])
        if (
            self._turn
            and self.has_whole_events
            and (self._final or self._mender or _HAS_RESPONSE.search(events))
        ):
            return b"".join(map(self._own_event, sse.each_event(events)))
        return events

    def _translated(self, writer: ResponseWriter, event: bytes) -> bytes:
        if self._has_failed or (data := sse.data_of(event).strip()) == b"[DONE]":
            return b""
        if not data:
            return event  # a comment, to keep the connection open
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError):
            return self._failed(_not_a_chat())
        said = None if chunk.choices else sse.decode(event)
        if said is not None and (status := error_status_of(event, said)):
            error = said["error"] if isinstance(chunk.error, dict) else said
            return self._failed(ApiError(str(error.get("message") or chunk.error), status=status))
        writer.take(chunk)
        return writer.new_events()

    def _failed(self, error: ApiError) -> bytes:
        self._has_failed = True
        return error.named_event()

    def _whole(self, writer: ResponseWriter, answer: bytes) -> bytes:
        try:
            chunk = _decode_chunk(answer)
        except (ValueError, RecursionError):
            raise _not_a_chat() from None
        if not chunk.choices:
            raise _not_a_chat()
        writer.take(chunk)
        return writer.end(self.scanner.usage)

    def _own_event(self, event: bytes) -> bytes:
        """Of an engine that speaks the Responses API."""
        if self._mender and isinstance(fields := sse.decode(event), dict):
            event = event.replace(
                sse.data_of(event), msgspec.json.encode(self._mender.mended(fields))
            )
        with contextlib.suppress(ValueError, RecursionError):
            said = msgspec.json.decode(sse.data_of(event), type=_ResponseEvent)
            response = self._named(given := bytes(said.response))
            event = event.replace(given, response)
            self._final = response if said.type in _FINAL_TYPES else self._final
        if not self._final:
            return event
        self._kept_back += event
        return b""

    def _named(self, response: bytes) -> bytes:
        """With the `previous_response_id` that its engine was not shown."""
        if self._turn and self._turn.hides_previous and response.lstrip().startswith(b"{"):
            with contextlib.suppress(ValueError, RecursionError):
                return with_fields(response, {"previous_response_id": self._turn.previous_id})
        return response


def _as_refusal(reply: Reply, status: int) -> Reply:
    headers = [each for each in reply.headers if each[0] != "content-type"]
    return Reply(status, [*headers, JSON_TYPE], ApiError(message_in(reply), status=status).body())


def _not_a_chat() -> ApiError:
    return ApiError("The replica's answer is not a chat completion.", status=502)
