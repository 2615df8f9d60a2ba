"""Flattens the recordings of WEKA's kv-cache-tester, each of which is one agent's conversation."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_loadtest.traces.records import Notes, TraceRecord, spelling

_LOCAL_IDS = (
    "Each conversation's ids are its own, so what conversations share with each other, "
    "such as a system prompt, does not show."
)
_SAME_START = "Times are seconds from a conversation's start, so all conversations start together."


class _WekaConversation(msgspec.Struct):
    requests: list[Json]
    id: int | str | None = None
    block_size: Any = None
    hash_id_scope: str = "local"


class _WekaEntry(msgspec.Struct):
    """A request, or a subagent with its own."""

    t: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    requests: list[Json] | None = None


def is_conversation(record: TraceRecord) -> bool:
    requests = record.fields.get("requests")
    if not isinstance(requests, list):
        return False
    return "hash_id_scope" in record.fields or any(
        isinstance(each, dict) and "t" in each and "in" in each for each in requests
    )


def requests_of(record: TraceRecord, notes: Notes) -> Iterator[TraceRecord]:
    """As lines of a hashed trace."""
    conversation = record.read_as(_WekaConversation)
    name = str(record.place if conversation.id is None else conversation.id)
    shared = {"block_size": conversation.block_size}
    notes[_SAME_START] += 1
    if (scope := spelling(conversation.hash_id_scope)) not in ("local", "global"):
        raise record.error(f"`hash_id_scope` is {quote(scope, 40)}. Give local or global")
    if scope == "local":
        shared["hash_id_namespace"] = name
        notes[_LOCAL_IDS] += 1
    return _flattened(record, shared | {"session": name}, 0)


def _flattened(agent: TraceRecord, shared: Json, start_s: float) -> Iterator[TraceRecord]:
    entries = [(each, each.read_as(_WekaEntry)) for each in agent.listed("requests")]
    # Some recordings time a subagent's requests from its own start, and some do not.
    offset_s = start_s if any(entry.t < start_s for _, entry in entries) else 0
    for at, (record, entry) in enumerate(entries):
        if entry.requests is None:
            yield TraceRecord(record.place, record.fields | shared | {"t": offset_s + entry.t})
        else:
            session = {"session": f"{shared['session']}/{at}"}
            yield from _flattened(record, shared | session, offset_s + entry.t)
