"""Reads JSON Lines, plain or gzipped, and says on which line anything is wrong."""

import gzip
import io
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from warmroute_loadtest.traces.trace import TraceError

_GZIP_MAGIC, _ZIP_MAGIC = b"\x1f\x8b", b"PK\x03\x04"
_UNIX_SECONDS = (1e9, 4e9)
"""From 2001 to 2096. As milliseconds, they would be a trace that starts on its twelfth day."""

Timestamp = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)] | datetime
_S = TypeVar("_S", bound=msgspec.Struct)
_decoder = msgspec.json.Decoder(dict[str, Any])


class JsonLine(NamedTuple):
    number: int
    fields: dict[str, Any]

    def error(self, problem: object) -> TraceError:
        return TraceError(f"line {self.number}: {problem}")

    def read_as(self, kind: type[_S]) -> _S:
        given = {name: value for name, value in self.fields.items() if value is not None}
        try:
            return msgspec.convert(given, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("$.", "")
            hint = ". Give milliseconds, or an RFC 3339 time" * problem.endswith("at `timestamp`")
            raise self.error(problem + hint) from None


def read_lines(path: Path) -> Iterator[JsonLine]:
    number = 0
    try:
        with path.open("rb") as file:
            if file.peek(4)[:4] == _ZIP_MAGIC:
                raise TraceError("it is a zip archive. Unpack it first")
            data = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
            text = io.TextIOWrapper(data, "utf-8-sig", "surrogateescape")
            for number, line in enumerate(text, 1):
                if line.strip():
                    yield _parse(number, line)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        message = f"line {number + 1}: the compressed file is cut off or damaged ({error})"
        raise TraceError(message) from None
    except OSError as error:
        raise TraceError(error.strerror) from None


def _parse(number: int, line: str) -> JsonLine:
    try:
        return JsonLine(number, _decoder.decode(line))
    except UnicodeError:
        problem = "it is not UTF-8 text. Save the file as UTF-8"
    except (msgspec.DecodeError, RecursionError) as error:
        problem = f"it is cut off, or is not one whole JSON object ({error})"
        if line.lstrip().startswith("["):
            problem = "it starts an array. `jq -c '.[]'` makes one line of each request"
    raise TraceError(f"line {number}: {problem}")


def in_seconds(timestamps: list[float | datetime]) -> list[float]:
    """Of one file. If it starts under the range of Unix seconds, all are milliseconds."""
    least, most = _UNIX_SECONDS
    may_be_unix = all(each >= least for each in timestamps if not isinstance(each, datetime))

    def seconds_of(timestamp: float | datetime) -> float:
        if isinstance(timestamp, datetime):
            return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
        return timestamp if may_be_unix and timestamp <= most else timestamp / 1000

    return [*map(seconds_of, timestamps)]
