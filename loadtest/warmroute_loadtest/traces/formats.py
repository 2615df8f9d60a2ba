"""Tells from a record's fields which format it has, and hands it to that format's reader."""

import re
from collections.abc import Iterable, Iterator

from warmroute_core.errors import quote
from warmroute_loadtest.traces import api_requests, data_sets, hashed, litellm, weka
from warmroute_loadtest.traces.records import Notes, TraceRecord, spelling

_PROMPT_LENGTH = re.compile(r"(num_)?(input|prompt|context|request|prefill)_?(len|tok)\w*|isl|in")


def is_known_column(name: str) -> bool:
    return bool(
        name in ("hash_ids", "timestamp", *litellm.MARKS, *api_requests.WRAPPERS)
        or data_sets.is_column(name)
        or _PROMPT_LENGTH.fullmatch(name)
    )


def unpacked(records: Iterable[TraceRecord], notes: Notes) -> Iterator[TraceRecord]:
    """A record that only lists others gives way to them."""
    for record in records:
        if weka.is_conversation(record):
            yield from weka.requests_of(record, notes)
        elif batch := record.listed("requests"):  # as Anthropic's API takes it
            yield from unpacked(batch, notes)
        elif payloads := record.listed("payloads"):  # a session of aiperf's inputs.json
            session = {"session_id": record.fields.get("session_id") or record.place}
            yield from (TraceRecord(p.place, session | {"payload": p.fields}) for p in payloads)
        elif (page := record.listed("data")) and not (_has_text(record) or is_hashed(record)):
            yield from unpacked(page, notes)
        else:
            yield record


def is_hashed(record: TraceRecord) -> bool:
    names = record.respelled().fields.keys()
    has_length = "input_length" in names or names >= {"t", "in"}
    return "hash_ids" in names or (has_length and not _has_text(record))


def text_requests(
    records: Iterable[TraceRecord], notes: Notes
) -> Iterator[api_requests.TextRequest]:
    data_set = data_sets.DataSetReader(notes)
    for count, record in enumerate(records):
        is_log = litellm.is_log(record)
        if not count and not is_log and (length := _lone_length(record)):
            raise hashed.lengths_alone(length)
        if is_log:
            yield from litellm.read_log(record, notes)
        elif data_sets.is_row(record):
            yield from data_set.read(record)
        elif api_requests.is_request(record := _as_json(record)):
            yield api_requests.read_request(record, notes)
        elif "hash_ids" in record.fields:
            raise record.error("it has `hash_ids`, but those before it have text. Keep to one kind")
        else:
            raise record.error(
                "it has no `hash_ids`, and no `messages`, `prompt`, `input` or `text` to generate "
                f"from. It has {quote([k for k, v in record.fields.items() if v is not None], 200)}"
            )


def _as_json(record: TraceRecord) -> TraceRecord:
    return record.respelled() if record.is_table_row else record


def _has_text(record: TraceRecord) -> bool:
    return api_requests.is_request(_as_json(record)) or data_sets.is_row(record)


def _lone_length(record: TraceRecord) -> str | None:
    """The field that has its prompt's length, if it has no prompt."""
    for name, value in record.fields.items():
        is_number = isinstance(value, int) or (record.is_table_row and str(value).isdecimal())
        if spelling(name) == "input" and is_number and "messages" not in record.fields:
            return name
        is_length = _PROMPT_LENGTH.fullmatch(spelling(name)) and re.match(r"\d", str(value))
        if is_length and not _has_text(record):
            return name
    return None
