"""Reads JSON Lines and JSON documents, and says where and why one is not JSON."""

import json
import re
import unicodedata
from collections.abc import Iterator

import msgspec

from warmroute_core.errors import quote
from warmroute_loadtest.traces.records import TraceRecord
from warmroute_loadtest.traces.trace import TraceError

_BETWEEN_VALUES = re.compile(r"[ \t\n\ufeff]*")
"""Files that were joined with `cat` can each have a byte-order mark."""
_SLIPS = {
    r"```": "a Markdown code fence. Remove it",
    r"//|/\*|#": "a comment, which JSON does not allow. Remove it",
    r"'|(True|False|None)\b": "Python's notation, not JSON. Write the file with json.dumps",
}


def read_json(lines: Iterator[tuple[int, str]]) -> Iterator[TraceRecord]:
    """An array stands for its items."""
    filled = (each for each in lines if each[1].strip())
    for count, (number, line) in enumerate(filled):
        try:
            values = [(number, msgspec.json.decode(line))]
        except (ValueError, RecursionError):
            if not count and _opens_document(line):
                yield from _records(_values(line + "".join(text for _, text in lines), number))
                return
            values = [*_values(line.rstrip("\n"), number, filled)]
        yield from _records(iter(values))


def _opens_document(line: str) -> bool:
    return line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ","))


def _records(values: Iterator[tuple[int, object]]) -> Iterator[TraceRecord]:
    for number, value in values:
        is_array = isinstance(value, list)
        for at, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"line {number}, item {at}" if is_array else f"line {number}"
            if not isinstance(item, dict):
                raise TraceError(f"{place}: it is {quote(item, 40)}, and not a JSON object")
            yield TraceRecord(place, item)


def _values(
    text: str, number: int, later_lines: Iterator[object] | None = None
) -> Iterator[tuple[int, object]]:
    """Each with the line that it starts on. Slower than msgspec, but it tells where it stopped."""
    decoder, start, end = json.JSONDecoder(), 0, 0
    while True:
        gap = _BETWEEN_VALUES.match(text, end)
        assert gap
        if gap.end() == len(text):
            return
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
            msgspec.json.encode(value)
        except json.JSONDecodeError as error:
            is_last = not later_lines or next(later_lines, None) is None
            raise _explained(error, start, number, is_last) from None
        except UnicodeEncodeError as error:
            half = quote(error.object[error.start])
            raise TraceError(f"line {number}: the escape {half} is half a character") from None
        except (ValueError, RecursionError):
            raise TraceError(
                f"line {number}: it has too deep a list or too long a number"
            ) from None
        yield number, value


def _explained(error: json.JSONDecodeError, start: int, number: int, is_last: bool) -> TraceError:
    """`start` and `number` are the offset and the line at which the value began."""
    text, at = error.doc, error.pos
    is_closing = error.msg.startswith("Expecting") and text[at : at + 1] in ("]", "}")
    is_after_comma = is_closing and text[:at].rstrip().endswith(",")
    at = text.rindex(",", 0, at) if is_after_comma else at
    rest = text[at : at + 40].partition("\n")[0]
    if at == len(text) or error.msg.startswith("Unterminated string"):
        if not is_last:
            problem = "the line ends before its JSON does, though others follow. Mend or remove it"
        elif text[start] == "[":
            problem = "it starts an array, which is cut off at the end of the file"
        else:
            problem = "it is cut off at the end of the file"
        return TraceError(f"line {number}: {problem}")
    number += text.count("\n", start, at)
    slip = next((slip for form, slip in _SLIPS.items() if re.match(form, rest)), None)
    if not (text[at].isascii() and text[at].isprintable()) and not text[at].isalnum():
        name = unicodedata.name(text[at], "control character").lower()
        slip = f"a {name} (U+{ord(text[at]):04X}), which JSON does not allow there"
        slip += ". Use a plain space" if unicodedata.category(text[at]) == "Zs" else ""
    elif is_after_comma or re.match(r",\s*($|[]}{])", rest):
        slip = "a trailing comma. Remove it"
    problem = f"has {slip}" if slip else f"is not valid JSON, at {quote(rest, 50)} ({error.msg})"
    column = at - text.rfind("\n", 0, at)
    return TraceError(f"line {number}: column {column} {problem}")
