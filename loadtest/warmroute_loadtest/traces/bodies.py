"""Reads real requests to OpenAI's and Anthropic's APIs, bare or wrapped as in a batch file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError
from warmroute_core.scope import Scope
from warmroute_gateway.monitoring.changes import ChangeDetector
from warmroute_gateway.monitoring.positions import locate
from warmroute_gateway.pipeline.apis import MAX_TOKENS_NAMES, max_tokens_in
from warmroute_gateway.routing.prompt import MAX_TEXT_BYTES, Prompt
from warmroute_loadtest.progress import progress
from warmroute_loadtest.traces.lines import JsonLine, Timestamp, in_seconds
from warmroute_loadtest.traces.texts import PromptTokenizer, Tokenized
from warmroute_loadtest.traces.trace import (
    ApiPath,
    Body,
    PromptDivergence,
    Trace,
    TraceRequest,
)
from warmroute_loadtest.traces.tree import Insertion, PromptTree

_ASSUMED_OUTPUT_TOKENS = 200
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")
_NO_LIMIT = 2**62


class _Envelope(msgspec.Struct):
    body: Json | None = None
    params: Json | None = None
    request: Json | None = None
    url: str | None = None
    timestamp: Timestamp | None = None
    output_length: Annotated[int, Meta(ge=0, le=10**8)] | None = None
    session: int | str | None = None


class _BodyRow(NamedTuple):
    line: JsonLine
    envelope: _Envelope
    body: Body


def read_bodies(
    name: str, lines: Iterable[JsonLine], reader: PromptTokenizer, most: int | None
) -> Trace:
    trace, finder = Trace(name, []), _DivergenceFinder()
    trees: dict[Scope, PromptTree] = defaultdict(lambda: PromptTree(1))
    rows = [_read_row(each) for line in lines for each in _unbatched(line)]
    timed = _timed(rows, trace)[:most]
    for time_s, (line, envelope, body) in progress("Tokenising", "requests", timed):
        model, salt = (body.fields.get(each) for each in ("model", "cache_salt"))
        scope = Scope(str(model or ""), salt=str(salt) if salt else None)
        try:
            text = reader.read(body)
        except ApiError as error:
            raise line.error(error) from None
        insertion = trees[scope].insert(text.tokens)
        finder.examine(scope, body, text, insertion)
        limit = max_tokens_in(body.fields)
        output_tokens = envelope.output_length or min(limit or _NO_LIMIT, _ASSUMED_OUTPUT_TOKENS)
        if envelope.output_length:
            body = _limited(body, envelope.output_length)
        request = TraceRequest(time_s, insertion.tip, output_tokens, scope, body=body)
        request.session = envelope.session
        trace.requests.append(request)
    trace.divergences = sorted(finder.divergences.values(), key=lambda each: -each.tokens)
    trace.notes += reader.notes
    if stored := sum(bool(row.body.fields.get("previous_response_id")) for _, row in timed):
        trace.notes.append(
            f"{stored:,} of the requests go on from a previous_response_id. "
            "That history is not in the file, so it is left out."
        )
    return trace


def _limited(body: Body, tokens: int) -> Body:
    usual = "max_output_tokens" if body.path == ApiPath.RESPONSES else "max_tokens"
    name = next((each for each in MAX_TOKENS_NAMES if body.fields.get(each)), usual)
    return Body(body.path, body.fields | {name: tokens})


def _timed(rows: list[_BodyRow], trace: Trace) -> list[tuple[float, _BodyRow]]:
    if not any(row.envelope.timestamp is not None for row in rows):
        trace.notes.append("The requests have no timestamps, so their pace is one a second.")
        return [(float(number), row) for number, row in enumerate(rows)]
    timestamps, ties = [], []
    for line, envelope, body in rows:
        if envelope.timestamp is None:
            raise line.error("it has no `timestamp`, though other lines do")
        data = msgspec.json.encode(body.fields, order="sorted")
        timestamps.append(envelope.timestamp)
        ties.append((len(data), data[-64:]))
    keys = zip(in_seconds(timestamps), ties, strict=True)
    return [(key[0], row) for key, row in sorted(zip(keys, rows, strict=True), key=lambda e: e[0])]


def _unbatched(line: JsonLine) -> Iterator[JsonLine]:
    """Anthropic's API takes a whole batch as one object."""
    batch = line.fields.get("requests")
    if isinstance(batch, list) and batch and all(isinstance(each, dict) for each in batch):
        yield from (JsonLine(line.number, each) for each in batch)
    else:
        yield line


def _read_row(line: JsonLine) -> _BodyRow:
    envelope = line.read_as(_Envelope)
    bare = {k: value for k, value in line.fields.items() if k not in _Envelope.__struct_fields__}
    fields = envelope.body or envelope.params or envelope.request or bare
    if "messages" in fields:
        is_anthropic = envelope.params or (envelope.url or "").endswith(ApiPath.MESSAGES)
        path = ApiPath.MESSAGES if is_anthropic or _looks_anthropic(fields) else ApiPath.CHAT
    elif "prompt" in fields:
        path = ApiPath.COMPLETIONS
    elif "input" in fields and "embeddings" not in (envelope.url or ""):
        path = ApiPath.RESPONSES
    else:
        raise line.error("it has no `hash_ids`, and no `messages`, `prompt` or `input` to generate")
    return _BodyRow(line, envelope, Body(path, fields))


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


class _DivergenceFinder:
    """As the gateway finds `prompt_changed`."""

    def __init__(self) -> None:
        self.divergences: dict[str, PromptDivergence] = {}
        self._changes = ChangeDetector()

    def examine(self, scope: Scope, body: Body, text: Tokenized, insertion: Insertion) -> None:
        tokens, data = len(text.tokens), text.data[:MAX_TEXT_BYTES]
        if insertion.shared == tokens or not data:
            return
        prompt = Prompt(scope, [], tokens, text=data)
        change = self._changes.examine(prompt, text.bytes_within(insertion.shared), _NO_LIMIT)
        if change and insertion.diverges:
            place = locate(body.fields, data, change.diverges_at, is_exact=change.is_exact)
            divergence = self.divergences.setdefault(place.field, PromptDivergence(place.field))
            divergence.offset = divergence.offset if place.offset is None else place.offset
            divergence.prompts += 1
            moved_tokens = tokens * change.moved_bytes // len(text.data)
            divergence.tokens += min(tokens - insertion.shared, moved_tokens)
