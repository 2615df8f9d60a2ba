"""Makes a trace of requests that have text, and finds where that text spoils reuse."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from warmroute_core.errors import ApiError
from warmroute_core.scope import Scope
from warmroute_gateway.monitoring.changes import ChangeDetector
from warmroute_gateway.monitoring.positions import locate
from warmroute_gateway.pipeline.apis import MAX_TOKENS_NAMES, max_tokens_in
from warmroute_gateway.routing.prompt import MAX_TEXT_BYTES, Prompt
from warmroute_loadtest.progress import progress
from warmroute_loadtest.traces.api_requests import TextRequest
from warmroute_loadtest.traces.records import Notes
from warmroute_loadtest.traces.texts import PromptTokenizer, Tokenized
from warmroute_loadtest.traces.times import in_seconds
from warmroute_loadtest.traces.trace import (
    ASSUMED_OUTPUT_TOKENS,
    ApiPath,
    Body,
    PromptDivergence,
    Trace,
    TraceError,
    TraceRequest,
)
from warmroute_loadtest.traces.tree import Insertion, PromptTree

_NO_LIMIT = 2**62
_STORED = (
    "{count} of the requests go on from a previous_response_id. "
    "That history is not in the file, so it is left out."
)
_INCOMPLETE = (
    "For {count} of the requests, the log has under half as much text as the server counted. "
    "What it lacks, such as a system prompt, images or earlier turns, is left out."
)
_TEMPLATE_TOKENS = 100
"""More than a chat template adds to a short prompt."""


def timed(
    requests: Sequence[TextRequest], time_unit: str | None, notes: Notes
) -> list[tuple[float, TextRequest]]:
    """Requests of one time are ordered by their content, so the file's order never matters."""

    def order(each: tuple[float, TextRequest]) -> tuple[float, int, bytes]:
        data = msgspec.json.encode(each[1].body.fields, order="sorted")
        return each[0], len(data), data[-64:]

    if any(each.time.delay_ms is not None for each in requests):
        requests = [*map(_with_session, requests)]
    times_s = in_seconds([each.time for each in requests], time_unit, "ms", notes)
    return sorted(zip(times_s, requests, strict=True), key=order)


def _with_session(request: TextRequest) -> TextRequest:
    """Where later turns have delays, a first turn's `session_id` is aiperf's and not the API's."""
    session = request.body.fields.get("session_id")
    if request.time.session is None and isinstance(session, int | str):
        return request._replace(time=request.time._replace(session=session))
    return request


def read_bodies(
    name: str, requests: Sequence[tuple[float, TextRequest]], reader: PromptTokenizer, notes: Notes
) -> Trace:
    trace, finder = Trace(name, []), _DivergenceFinder()
    trees: dict[Scope, PromptTree] = defaultdict(lambda: PromptTree(1))
    for time_s, given in progress("Tokenising", "requests", requests):
        body = given.body
        model, salt = (body.fields.get(each) for each in ("model", "cache_salt"))
        scope = Scope(str(model or ""), salt=str(salt) if salt else None)
        try:
            text = reader.read(body)
        except ApiError as error:
            raise TraceError(f"{given.time.place}: {error}") from None
        insertion = trees[scope].insert(text.tokens)
        finder.examine(scope, body, text, insertion)
        limit = _limit_of(body)
        output_tokens = given.output_tokens or min(limit or _NO_LIMIT, ASSUMED_OUTPUT_TOKENS)
        if given.output_tokens:
            body = _limited(body, given.output_tokens)
        request = TraceRequest(time_s, insertion.tip, output_tokens, scope, body=body)
        request.session = given.time.session
        if given.prompt_tokens and given.cached_tokens is not None:
            request.cached_tokens = given.cached_tokens * len(text.tokens) // given.prompt_tokens
        trace.requests.append(request)
        if (given.prompt_tokens or 0) > 2 * len(text.tokens) + _TEMPLATE_TOKENS:
            notes[_INCOMPLETE] += 1
        if body.fields.get("previous_response_id"):
            notes[_STORED] += 1
    trace.divergences = sorted(finder.divergences.values(), key=lambda each: -each.tokens)
    return trace


def _limit_of(body: Body) -> int | None:
    """As an engine reads it, to which 20.0 and "20" are 20."""
    limits = {}
    for name in MAX_TOKENS_NAMES:
        with contextlib.suppress(msgspec.ValidationError):
            limits[name] = msgspec.convert(body.fields.get(name), int, strict=False)
    return max_tokens_in(limits)


def _limited(body: Body, tokens: int) -> Body:
    usual = "max_output_tokens" if body.path == ApiPath.RESPONSES else "max_tokens"
    name = next((each for each in MAX_TOKENS_NAMES if body.fields.get(each)), usual)
    return Body(body.path, body.fields | {name: tokens})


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
