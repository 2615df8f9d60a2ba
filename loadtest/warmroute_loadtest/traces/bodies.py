"""Reads real requests to OpenAI's and Anthropic's APIs, bare or wrapped as in a batch file."""

from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError
from warmroute_core.scope import Scope
from warmroute_gateway.api.apis import MAX_TOKENS_NAMES, max_tokens_in
from warmroute_gateway.monitoring.changes import ChangeDetector
from warmroute_gateway.monitoring.positions import locate
from warmroute_gateway.routing.prompt import MAX_TEXT_BYTES, Prompt
from warmroute_loadtest.progress import progress
from warmroute_loadtest.traces.lines import Line, Timestamp, in_seconds
from warmroute_loadtest.traces.texts import Text, TextReader
from warmroute_loadtest.traces.trace import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    Body,
    Request,
    Spoiler,
    Trace,
)
from warmroute_loadtest.traces.tree import Insertion, PromptTree

_ASSUMED_OUTPUT_TOKENS = 200
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")
_NO_LIMIT = 2**62


class _Wrapper(msgspec.Struct):
    body: Json | None = None
    params: Json | None = None
    request: Json | None = None
    url: str | None = None
    timestamp: Timestamp | None = None
    output_length: Annotated[int, Meta(ge=0, le=10**8)] | None = None
    session: int | str | None = None


class _Row(NamedTuple):
    line: Line
    wrapper: _Wrapper
    body: Body


def read_bodies(name: str, lines: Iterable[Line], reader: TextReader, most: int | None) -> Trace:
    trace, trees, finder = Trace(name, []), dict[Scope, PromptTree](), _SpoilerFinder()
    rows = [_read_row(each) for line in lines for each in _unbatched(line)]
    timed = _timed(rows, trace)[:most]
    for time_s, (line, wrapper, body) in progress("Tokenising", "requests", timed):
        model, salt = (body.fields.get(each) for each in ("model", "cache_salt"))
        scope = Scope(str(model or ""), salt=str(salt) if salt else None)
        try:
            text = reader.read(body)
        except ApiError as error:
            raise line.error(error) from None
        if scope not in trees:
            trees[scope] = PromptTree(1)
        insertion = trees[scope].insert(text.tokens)
        finder.examine(scope, body, text, insertion)
        limit = max_tokens_in(body.fields)
        output_tokens = wrapper.output_length or min(limit or _NO_LIMIT, _ASSUMED_OUTPUT_TOKENS)
        if wrapper.output_length:
            body = _limited(body, wrapper.output_length)
        trace.requests.append(
            Request(time_s, insertion.tip, output_tokens, scope, session=wrapper.session, body=body)
        )
    trace.spoilers = sorted(finder.spoilers.values(), key=lambda each: -each.tokens)
    trace.notes += reader.notes
    if stored := sum(bool(row.body.fields.get("previous_response_id")) for _, row in timed):
        trace.notes.append(
            f"{stored:,} of the requests go on from a previous_response_id. "
            "That history is not in the file, so it is left out."
        )
    return trace


def _limited(body: Body, tokens: int) -> Body:
    usual = "max_output_tokens" if body.path == RESPONSES_PATH else "max_tokens"
    name = next((each for each in MAX_TOKENS_NAMES if body.fields.get(each)), usual)
    return Body(body.path, body.fields | {name: tokens})


def _timed(rows: list[_Row], trace: Trace) -> list[tuple[float, _Row]]:
    if not any(row.wrapper.timestamp is not None for row in rows):
        trace.notes.append("The requests have no timestamps, so their pace is one a second.")
        return [(float(number), row) for number, row in enumerate(rows)]
    timestamps, ties = [], []
    for line, wrapper, body in rows:
        if wrapper.timestamp is None:
            raise line.error("it has no `timestamp`, though other lines do")
        data = msgspec.json.encode(body.fields, order="sorted")
        timestamps.append(wrapper.timestamp)
        ties.append((len(data), data[-64:]))
    keys = zip(in_seconds(timestamps), ties, strict=True)
    return [(key[0], row) for key, row in sorted(zip(keys, rows, strict=True), key=lambda e: e[0])]


def _unbatched(line: Line) -> Iterator[Line]:
    """Anthropic's API takes a whole batch as one object."""
    batch = line.fields.get("requests")
    if isinstance(batch, list) and batch and all(isinstance(each, dict) for each in batch):
        yield from (Line(line.number, each) for each in batch)
    else:
        yield line


def _read_row(line: Line) -> _Row:
    wrapper = line.read_as(_Wrapper)
    bare = {k: value for k, value in line.fields.items() if k not in _Wrapper.__struct_fields__}
    fields = wrapper.body or wrapper.params or wrapper.request or bare
    if "messages" in fields:
        is_anthropic = wrapper.params or (wrapper.url or "").endswith(MESSAGES_PATH)
        path = MESSAGES_PATH if is_anthropic or _looks_anthropic(fields) else CHAT_PATH
    elif "prompt" in fields:
        path = COMPLETIONS_PATH
    elif "input" in fields and "embeddings" not in (wrapper.url or ""):
        path = RESPONSES_PATH
    else:
        raise line.error("it has no `hash_ids`, and no `messages`, `prompt` or `input` to generate")
    return _Row(line, wrapper, Body(path, fields))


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


class _SpoilerFinder:
    """As the gateway finds `prompt_changed`."""

    def __init__(self) -> None:
        self.spoilers: dict[str, Spoiler] = {}
        self._changes = ChangeDetector()

    def examine(self, scope: Scope, body: Body, text: Text, insertion: Insertion) -> None:
        tokens, data = len(text.tokens), text.data[:MAX_TEXT_BYTES]
        if insertion.shared == tokens or not data:
            return
        prompt = Prompt(scope, [], tokens, text=data)
        change = self._changes.examine(prompt, text.bytes_within(insertion.shared), _NO_LIMIT)
        if change and insertion.parts:
            place = locate(body.fields, data, change.diverges_at, is_exact=change.is_exact)
            spoiler = self.spoilers.setdefault(place.field, Spoiler(place.field))
            spoiler.offset = spoiler.offset if place.offset is None else place.offset
            spoiler.prompts += 1
            moved_tokens = tokens * change.moved_bytes // len(text.data)
            spoiler.tokens += min(tokens - insertion.shared, moved_tokens)
