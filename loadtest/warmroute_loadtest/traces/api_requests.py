"""Reads real requests to OpenAI's and Anthropic's APIs, bare or wrapped as in a batch file."""

from typing import NamedTuple

import msgspec

from warmroute_core.bodies import Json
from warmroute_loadtest.traces.records import Notes, TokenCount, TraceRecord
from warmroute_loadtest.traces.times import Delay, RecordedTime, Timestamp
from warmroute_loadtest.traces.trace import ApiPath, Body

WRAPPERS = ("body", "params", "request", "payload")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")
_PROMPT_PARTS = ("tools", "system", "instructions")


class TextRequest(NamedTuple):
    """What every format with text is read as."""

    time: RecordedTime
    body: Body
    output_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    """Of `prompt_tokens`, which is the server's own count."""


class _Envelope(msgspec.Struct):
    body: Json | None = None
    params: Json | None = None
    request: Json | None = None
    url: str | None = None
    timestamp: Timestamp | None = None
    output_length: TokenCount | None = None
    session: int | str | None = None


class _AiperfEnvelope(_Envelope):
    payload: Json | None = None
    extra: Json | None = None
    session_id: int | str | None = None
    delay: Delay | None = None


def is_request(record: TraceRecord) -> bool:
    fields = record.fields
    return any(fields.get(name) is not None for name in (*WRAPPERS, "messages", "prompt", "input"))


def read_request(record: TraceRecord, notes: Notes) -> TextRequest:
    decoded = {name: record.decoded(name) for name in WRAPPERS if name in record.fields}
    record = record._replace(fields=record.fields | decoded)
    # Elsewhere `session_id` is a field of the request, which orders nothing.
    is_aiperf = isinstance(decoded.get("payload"), dict) or "delay" in record.fields
    envelope = record.read_as(_AiperfEnvelope if is_aiperf else _Envelope)
    bare = {k: value for k, value in record.fields.items() if k not in envelope.__struct_fields__}
    fields = envelope.body or envelope.params or envelope.request or bare
    time = RecordedTime(record.place, envelope.timestamp, envelope.session)
    if isinstance(envelope, _AiperfEnvelope):
        fields = (envelope.payload or fields) | (envelope.extra or {})
        time = _aiperf_time(time, envelope, bare.get("metadata"))
    path = path_of(fields, ApiPath.MESSAGES if envelope.params else envelope.url or "")
    if not path:
        raise record.error(
            "it has no `hash_ids`, and no `messages`, `prompt` or `input` to generate"
        )
    _note_unread_parts(record, fields, notes)
    return TextRequest(time, Body(path, fields), envelope.output_length)


def path_of(fields: Json, url: str = "") -> ApiPath | None:
    if "messages" in fields:
        is_anthropic = url.endswith(ApiPath.MESSAGES) or _looks_anthropic(fields)
        return ApiPath.MESSAGES if is_anthropic else ApiPath.CHAT
    if "prompt" in fields:
        return ApiPath.COMPLETIONS
    return ApiPath.RESPONSES if "input" in fields and "embeddings" not in url else None


def _aiperf_time(time: RecordedTime, envelope: _AiperfEnvelope, metadata: object) -> RecordedTime:
    session = envelope.session_id if time.session is None else time.session
    time = time._replace(session=session, delay_ms=envelope.delay)
    # Its export of what it sent.
    if isinstance(metadata, dict) and isinstance(start := metadata.get("request_start_ns"), int):
        session = str(metadata.get("x_correlation_id") or "") or None
        return RecordedTime(time.place, float(start), session)
    return time


def _note_unread_parts(record: TraceRecord, fields: Json, notes: Notes) -> None:
    """A log that we do not know may keep parts of the prompt beside the request."""
    holders = {f"{k}.": value for k, value in record.fields.items() if isinstance(value, dict)}
    unread = [
        prefix + name
        for prefix, holder in ({"": record.fields} | holders).items()
        for name in _PROMPT_PARTS
        if holder.get(name) and not fields.get(name) and prefix != "response."
    ]
    for name in unread + ["functions"] * bool(fields.get("functions")):
        notes[f"Left `{name}` out of {{count}} of the prompts, as engines do not read it."] += 1


def _looks_anthropic(fields: Json) -> bool:
    """Anything else of Anthropic's is a valid chat too, with the same prompt."""

    def objects_in(value: object) -> list[Json]:
        return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    messages = objects_in(fields["messages"])
    blocks = (block for message in messages for block in objects_in(message.get("content")))
    return (
        any(name in fields for name in ("system", "stop_sequences"))
        or any("input_schema" in tool for tool in objects_in(fields.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
