"""Cuts a stream of server-sent events between events, so that a client never gets half of one."""

_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_MAX_EVENT_BYTES = 2**24


class EventSplitter:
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
