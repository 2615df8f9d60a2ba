"""Reads traces whose prompts are the ids of blocks, such as Mooncake's and the gateway's own."""

import dataclasses
from array import array
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec
import xxhash
from msgspec import Meta

from warmroute_core.scope import Scope
from warmroute_gateway.monitoring.recording import FORMAT_VERSION
from warmroute_loadtest.traces.block_sizes import (
    MOONCAKE_BLOCK_SIZE,
    HashedLength,
    infer_block_size,
)
from warmroute_loadtest.traces.records import Notes, TokenCount, TraceRecord
from warmroute_loadtest.traces.times import Delay, RecordedTime, Timestamp, in_seconds
from warmroute_loadtest.traces.trace import ASSUMED_OUTPUT_TOKENS, Trace, TraceError, TraceRequest
from warmroute_loadtest.traces.tree import PromptTree

_OTHER_NAMES = {
    "input_length": ("in", "input_tokens", "prompt_tokens"),
    "output_length": ("out", "output_tokens", "completion_tokens"),
    "timestamp": ("t",),
}
_NO_PARENT = (-1, "-1")
_NO_IDS = "With no `hash_ids`, {count} of the requests count as sharing nothing."
_NO_OUTPUT = (
    f"With no `output_length`, {{count}} of the answers count as {ASSUMED_OUTPUT_TOKENS} tokens."
)


class _HashedRow(msgspec.Struct):
    input_length: Annotated[int, Meta(ge=1, le=10**8)]
    timestamp: Timestamp | None = None
    delay: Delay | None = None
    output_length: TokenCount | None = None
    hash_ids: list[int | str] | None = None
    hash_id_namespace: str | None = None
    block_size: Annotated[int, Meta(ge=1, le=10**8)] | None = None
    session: int | str | None = None
    session_id: int | str | None = None
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None
    model: str = ""
    adapter: str | None = None
    tenant: str | None = None
    salt: int | str | None = None
    cached_tokens: TokenCount | None = None


@dataclasses.dataclass(slots=True)
class _HashedPrompt:
    row: _HashedRow
    time: RecordedTime
    ids: "array[int]"
    size: int = 0


class _SortKey(NamedTuple):
    """It orders requests of one time, so that the order of a file's lines never matters."""

    time_s: float
    prompt_tokens: int
    ids: "array[int]"
    output_tokens: int
    labels: str


def read_hashed(
    name: str,
    records: Iterable[TraceRecord],
    notes: Notes,
    block_size: int | None,
    time_unit: str | None,
) -> Trace:
    """`block_size` is for the records that have none."""
    prompts = [_read_prompt(record, notes) for record in records]
    unsized = [each for each in prompts if each.ids and not each.row.block_size]
    lengths = [HashedLength(each.row.input_length, len(each.ids)) for each in unsized]
    block_size = block_size or infer_block_size(lengths, notes)
    has_ids = any(each.ids for each in prompts)
    for prompt in prompts:
        _cut_to_whole_blocks(prompt, block_size, notes)
    if _NO_IDS in notes and not has_ids:
        raise lengths_alone("input_length")
    # Another block size shows that this is not Mooncake's format, whose unit is known.
    usual = "ms" if block_size == MOONCAKE_BLOCK_SIZE else None
    if not usual and prompts[0].row.parent_chat_id is not None:
        usual = "s"  # Bailian's
    times_s = in_seconds([each.time for each in prompts], time_unit, usual, notes)
    timed = sorted(zip(map(_sort_key, times_s, prompts), prompts, strict=True), key=lambda e: e[0])
    trees: dict[tuple[Scope, str | None, int], PromptTree] = {}
    requests, chats = [], dict[str, str]()
    for key, prompt in timed:
        row, size = prompt.row, prompt.size
        scope = Scope(row.model, row.adapter, row.tenant if row.salt is None else str(row.salt))
        if (space := (scope, row.hash_id_namespace, size)) not in trees:
            trees[space] = PromptTree(size)
        tip = trees[space].insert(prompt.ids).tip
        tip = tip.then(rest) if (rest := row.input_length - tip.end) else tip
        session = _chat_of(row, chats) if prompt.time.session is None else prompt.time.session
        output = max(1, key.output_tokens)
        requests.append(
            TraceRequest(key.time_s, tip, output, scope, row.tenant, session, row.cached_tokens)
        )
    return Trace(name, requests, max(size for _, _, size in trees))


def lengths_alone(field: str) -> TraceError:
    return TraceError(
        f"it has the prompts' lengths alone (`{field}`), with no text and no `hash_ids`. A cache "
        "reuses what prompts have in common, and lengths cannot show that. Use a log of the "
        "requests, a gateway's --record, or a workload that is like your traffic"
    )


def _read_prompt(record: TraceRecord, notes: Notes) -> _HashedPrompt:
    record = record.respelled()
    fields = record.fields
    version = fields.get("version") or FORMAT_VERSION
    if str(version).removesuffix(".0") != str(FORMAT_VERSION):
        raise record.error(f"`version` is {version!r}, and this release reads {FORMAT_VERSION}")
    is_weka = "in" in fields and "timestamp" not in fields
    for usual, others in _OTHER_NAMES.items():
        if usual not in fields and (other := next((n for n in others if n in fields), None)):
            fields[usual] = fields[other]
            record = record._replace(columns={**record.columns, usual: other})
    fields["hash_ids"] = record.decoded("hash_ids")
    row = record.read_as(_HashedRow)
    if row.output_length is None:
        notes[_NO_OUTPUT] += 1
    ids, row.hash_ids = row.hash_ids or [], row.hash_ids and []
    session = row.session_id if row.session is None else row.session
    time = RecordedTime(record.place, row.timestamp, session, row.delay, "s" if is_weka else None)
    return _HashedPrompt(row, time, _packed(ids))


def _packed(ids: list[int | str]) -> "array[int]":
    try:
        return array("Q", ids)  # type: ignore[arg-type]
    except (OverflowError, TypeError):  # signed, wider, or text
        return array("Q", (_as_number(each) % 2**64 for each in ids))


def _as_number(block_id: int | str) -> int:
    try:
        return int(block_id)
    except ValueError:
        return xxhash.xxh3_64_intdigest(str(block_id).encode())


def _cut_to_whole_blocks(prompt: _HashedPrompt, block_size: int, notes: Notes) -> None:
    tokens, ids = prompt.row.input_length, len(prompt.ids)
    prompt.size = size = prompt.row.block_size or block_size
    if not ids and (prompt.row.hash_ids is None or tokens >= size):
        notes[_NO_IDS] += 1
    elif not HashedLength(tokens, ids).fits(size):
        raise TraceError(
            f"{prompt.time.place}: it has {ids} `hash_ids`, but {tokens} tokens make "
            f"{-(-tokens // size)} blocks of {size}. If its blocks differ, give it a `block_size`"
        )
    del prompt.ids[tokens // size :]


def _sort_key(time_s: float, prompt: _HashedPrompt) -> _SortKey:
    row = prompt.row
    output = ASSUMED_OUTPUT_TOKENS if row.output_length is None else row.output_length
    labels = repr((row.session, row.session_id, row.tenant, row.chat_id))
    return _SortKey(time_s, row.input_length, prompt.ids, output, labels)


def _chat_of(row: _HashedRow, chats: dict[str, str]) -> str | None:
    """Bailian's requests name the turn before them. `chats` has each one's first turn."""
    if row.chat_id is None or row.parent_chat_id is None:
        return None
    first = str(row.chat_id if row.parent_chat_id in _NO_PARENT else row.parent_chat_id)
    return chats.setdefault(str(row.chat_id), chats.get(first, first))
