"""Server-sent events: cutting a stream into whole ones, and reading and writing one."""

import re
from typing import Any

import msgspec

_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_MAX_EVENT_BYTES = 2**24
_DATA_LINE = re.compile(rb"(?:^|(?<=[\r\n]))(?:data|error): ?([^\r\n]*)")

each_event = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL).findall


def data_of(event: bytes) -> bytes:
    return b"\n".join(_DATA_LINE.findall(event))


def decode(event: bytes) -> Any:
    """Its JSON, or its text if that is not JSON. None if it has no data, as a comment has not."""
    data = data_of(event).strip()
    try:
        return msgspec.json.decode(data) if data else None
    except (ValueError, RecursionError):
        return data.decode(errors="replace")


def encode(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class EventSplitter:
    """Cuts a stream between events, so that a client never gets half of one."""

    def __init__(self) -> None:
        self.unfinished = b""

    def feed(self, data: bytes) -> bytes:
        """The whole events that `data` completes, byte for byte."""
        if self.unfinished:
            data = self.unfinished + data
        elif data.endswith(b"\n\n"):
            return data
        end = max(
            (at + len(blank) if (at := data.rfind(blank)) >= 0 else 0) for blank in _BLANK_LINES
        )
        if len(data) - end > _MAX_EVENT_BYTES:  # not events after all: stop holding them
            end = len(data)
        self.unfinished = data[end:]
        return data[:end]
