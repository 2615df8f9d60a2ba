"""The lines of a gateway's recording, which a crash may have torn at its end or in its middle.

No other format is read so leniently: there a line that is cut short may be a mistake.
"""

import io
import re
import zlib
from collections.abc import Iterable, Iterator

import msgspec

from warmroute_gateway.monitoring.log_file import GZIP_HEADER, TORN_GZIP_HEADER
from warmroute_loadtest.traces.records import Notes

_TORN = (
    "Warning: a crash has torn {count} of the recording's lines. What was being written there is "
    "left out."
)
_GAP = b"\0"
"""Where bytes are missing. A file system leaves it after a power cut, and so does `_inflate`."""
_OPENING = b'{"version":1,"timestamp":'
_SECOND_KEY = b',"input_length":'
_HEAD_BYTES = 1024
_READ_BYTES = 2**16
_LOOK_AHEAD_BYTES = 64


def _any_start_of(text: bytes) -> bytes:
    """A pattern for what a tear can leave of a text, or for all of it."""
    return b"(?>%b)" % b"|".join(re.escape(text[:end]) for end in range(len(text), 0, -1))


_BEGUN_LINE = rb"%b(?:\d+%b?)?" % (_any_start_of(_OPENING), _any_start_of(_SECOND_KEY))
_RECORDING = re.compile(
    rb"(?:%b\n?|\0)*?(?:%b\d+%b|(?!\A)\Z)" % (_BEGUN_LINE, re.escape(_OPENING), _SECOND_KEY)
)
_LINE_START = re.compile(
    rb"(?=%b{0,8}(?:%b|\0|\s*\Z))(?=\{)" % (_any_start_of(_OPENING), re.escape(_OPENING))
)
_MEMBER_START = re.compile(rb"(?=\x1f)(?=(?:%b){0,4}(?:%b|\Z))" % (TORN_GZIP_HEADER, GZIP_HEADER))


def is_recording(head: bytes) -> bool:
    """Whether a file that starts so has a gateway's first line, or what tears have left of one."""
    try:
        text = b"".join(_text_of(io.BufferedReader(io.BytesIO(head))))
    except zlib.error:
        return False
    return bool(_RECORDING.match(text[:_HEAD_BYTES]))


def read_recording(file: io.BufferedReader, notes: Notes) -> Iterator[tuple[int, bytes]]:
    """Each line with its number, but for the torn ones. Raises `zlib.error` for other damage."""
    for number, line in enumerate(_lines(_text_of(file)), 1):
        if line.rfind(b"{") == 0 and _GAP not in line and not _is_torn(line):  # the usual case
            yield number, line + b"\n"
            continue
        parts = [part for each in line.split(_GAP) for part in _LINE_START.split(each) if part]
        whole = [part for part in parts if not _is_torn(part)]
        if len(whole) < len(parts) or _GAP in line:
            notes[_TORN] += 1
        yield from ((number, part + b"\n") for part in whole)


def _is_torn(line: bytes) -> bool:
    """Whether it is the beginning of a line of ours, with nothing else wrong."""
    if not ((line := line.rstrip()) and _OPENING.startswith(line[: len(_OPENING)])):
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def _lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    begun: list[bytes] = []
    for piece in pieces:
        *ended, rest = piece.split(b"\n")
        for line in ended:
            yield b"".join([*begun, line])
            begun = []
        begun.append(rest)
    yield b"".join(begun)


def _text_of(file: io.BufferedReader) -> Iterator[bytes]:
    if file.peek(1).startswith(b"\x1f"):
        return _inflate(_cut_before_members(file))
    return iter(lambda: file.read(_READ_BYTES), b"")


def _cut_before_members(file: io.BufferedReader) -> Iterator[bytes | None]:
    """A gzipped file in pieces, with None wherever a member of ours begins, and at its end."""
    data, is_last = b"", False
    while not is_last:
        data += (more := file.read(_READ_BYTES))
        is_last, start = not more, 0
        end = len(data) if is_last else max(0, len(data) - _LOOK_AHEAD_BYTES)
        for found in _MEMBER_START.finditer(data):
            if found.start() < end:
                yield data[start : (start := found.start())]
                yield None
        yield data[start:end]
        data = data[end:]
    yield None


def _inflate(pieces: Iterable[bytes | None]) -> Iterator[bytes]:
    member = None
    for piece in pieces:
        if piece is None:
            yield _GAP if member else b""
            member = None
            continue
        while piece := piece if member else piece.lstrip(b"\0"):  # gzip allows such padding
            member = member or zlib.decompressobj(wbits=31)
            yield member.decompress(piece)
            piece = member.unused_data
            if member.eof:
                member = None
