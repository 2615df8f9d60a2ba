"""Reads Mooncake's traces and the gateway's recordings, whose prompts are the ids of blocks."""

from array import array
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from warmroute_core.scope import Scope
from warmroute_gateway.monitoring.recording import FORMAT_VERSION
from warmroute_loadtest.traces.lines import JsonLine, Timestamp, in_seconds
from warmroute_loadtest.traces.trace import Trace, TraceRequest
from warmroute_loadtest.traces.tree import PromptTree

_Tokens = Annotated[int, Meta(ge=0, le=10**8)]


class _HashedRow(msgspec.Struct):
    timestamp: Timestamp
    input_length: Annotated[int, Meta(ge=1, le=10**8)]
    output_length: _Tokens
    hash_ids: list[int]
    block_size: Annotated[int, Meta(ge=1, le=10**8)] = 512
    session: int | str | None = None
    session_id: int | str | None = None
    model: str = ""
    adapter: str | None = None
    tenant: str | None = None
    salt: int | str | None = None
    cached_tokens: _Tokens | None = None


class _SortKey(NamedTuple):
    """It orders requests of one time, so that the order of a file's lines never matters."""

    prompt_tokens: int
    ids: "array[int]"
    output_tokens: int
    labels: str


def read_hashed(name: str, lines: Iterable[JsonLine]) -> Trace:
    keys, rows = zip(*map(_read_row, lines), strict=True)
    times_s = in_seconds([row.timestamp for row in rows])
    timed = sorted(zip(times_s, keys, rows, strict=True), key=lambda each: each[:2])
    trees: dict[tuple[Scope, int], PromptTree] = {}
    requests = []
    for time_s, key, row in timed:
        salt = row.tenant if row.salt is None else str(row.salt)
        scope, size = Scope(row.model, row.adapter, salt), row.block_size
        if (scope, size) not in trees:
            trees[scope, size] = PromptTree(size)
        tip = trees[scope, size].insert(key.ids).tip
        prompt = tip.then(rest) if (rest := row.input_length % size) else tip
        session = row.session_id if row.session is None else row.session
        output = max(1, row.output_length)
        requests.append(
            TraceRequest(time_s, prompt, output, scope, row.tenant, session, row.cached_tokens)
        )
    return Trace(name, requests, max(size for _, size in trees))


def _read_row(line: JsonLine) -> tuple[_SortKey, _HashedRow]:
    if str(version := line.fields.get("version") or FORMAT_VERSION) != str(FORMAT_VERSION):
        raise line.error(f"`version` is {version!r}, and this release reads {FORMAT_VERSION}")
    row = line.read_as(_HashedRow)
    full, rest = divmod(row.input_length, row.block_size)
    if len(row.hash_ids) not in (full, full + bool(rest)):
        raise line.error(
            f"it has {len(row.hash_ids)} `hash_ids`, but {row.input_length} tokens make "
            f"{full + bool(rest)} blocks of {row.block_size}. For another size, add `block_size`"
        )
    ids, row.hash_ids = row.hash_ids[:full], []
    try:
        packed = array("Q", ids)
    except OverflowError:  # signed, or wider
        packed = array("Q", (each % 2**64 for each in ids))
    labels = repr((row.session, row.session_id, row.tenant))
    return _SortKey(row.input_length, packed, row.output_length, labels), row
