"""From a file, plain or gzipped, or a folder of them, to records."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from warmroute_core.errors import quote
from warmroute_loadtest.traces.formats import is_known_column
from warmroute_loadtest.traces.json_text import read_json
from warmroute_loadtest.traces.recordings import is_recording, read_recording
from warmroute_loadtest.traces.records import Notes, TraceRecord
from warmroute_loadtest.traces.tables import find_header, read_table
from warmroute_loadtest.traces.trace import TraceError

_GZIP_MAGIC = b"\x1f\x8b"
_UNREAD_KINDS = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"PAR1": "Parquet. Export it as JSON Lines",
    b"version https://git-lfs": "only a pointer to a file in Git LFS. Run `git lfs pull`",
}
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_ADDED_SUFFIXES = re.compile(r"(\.gz|[.-]\d+)+$")
"""As in `traffic.jsonl.2.gz` and `traffic.jsonl-20260131`, which log rotation makes."""
_OPENS_JSON = re.compile(r'```|(?=[\[{])\[?\s*(\{\s*"|\{?$)')
_HEAD_LINES = 20


def read_records(path: Path, notes: Notes) -> Iterator[TraceRecord]:
    if not path.is_dir():
        yield from _read_file(path, notes)
        return
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path)
        if not file.is_file() or any(part.startswith(".") for part in name.parts):
            continue
        if _suffix(file) not in _JSON_SUFFIXES + _TABLE_SUFFIXES:
            notes["Left out {count} of the folder's files, as neither JSON nor CSV."] += 1
            continue
        try:
            for record in _read_file(file, notes):
                yield record._replace(place=f"{name}, {record.place}")
        except TraceError as error:
            raise TraceError(f"{name}, {error}") from None


def _suffix(path: Path) -> str:
    return Path(_ADDED_SUFFIXES.sub("", path.name.lower())).suffix


def _read_file(path: Path, notes: Notes) -> Iterator[TraceRecord]:
    rest, suffix = _read_lines(path, notes), _suffix(path)
    head = [*itertools.islice(rest, _HEAD_LINES)]
    lines = itertools.chain(head, rest)
    filled = [(number, line.strip()) for number, line in head if line.strip()]
    if suffix == ".txt" and filled and _is_prose(filled):
        notes["Each line of the file is taken to be a prompt."] += 1
        return (TraceRecord(f"line {n}", {"text": s.strip()}) for n, s in lines if s.strip())
    if not filled or filled[0][1].startswith(("{", "[", "```")) or suffix in _JSON_SUFFIXES:
        return read_json(lines)
    if header := find_header(head, is_known_column):
        return read_table(lines, header, notes)
    if suffix in _TABLE_SUFFIXES:
        raise TraceError(
            f"line {filled[0][0]}: no column is named `prompt`, `text`, `messages` or `hash_ids`. "
            f"The header is {quote(filled[0][1])}"
        )
    return read_json(lines)


def _is_prose(head: list[tuple[int, str]]) -> bool:
    """A prompt may open with a bracket, or have a word like `text` between two commas."""
    _, first = head[0]
    is_json = _OPENS_JSON.match(first) or any(line.startswith('{"') for _, line in head)
    is_table = ", " not in first and find_header(head[:1], is_known_column)
    return not (is_json or is_table)


def _read_lines(path: Path, notes: Notes) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with path.open("rb") as file:
            for magic, kind in _UNREAD_KINDS.items():
                if file.peek(len(magic)).startswith(magic):
                    raise TraceError(f"it is {kind}")
            if is_recording(file.peek()):
                for number, whole in read_recording(file, notes):
                    yield number, whole.decode()
                return
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            text = io.TextIOWrapper(data, "utf-8-sig", "surrogateescape")
            for number, line in enumerate(text, 1):
                line.encode()  # fails on an escaped byte, and so tells its line
                yield number, line
    except UnicodeError:
        remedy = "Save the file as UTF-8, with no compression other than gzip"
        raise TraceError(f"line {number}: it is not UTF-8 text. {remedy}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        message = f"line {number + 1}: the compressed file is cut off or damaged ({error})"
        raise TraceError(message) from None
    except OSError as error:
        raise TraceError(error.strerror) from None
