"""The events that a client has been sent, kept unread in case the stream breaks."""

import msgspec

from warmroute_core.resume import Resume

MAX_BYTES = 32 * 2**20
"""About 130,000 tokens. A longer stream cannot be resumed."""


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _StreamChunk(msgspec.Struct):
    id: str
    created: int
    choices: list[_Choice]


_decoder = msgspec.json.Decoder(_StreamChunk)


class Transcript:
    """For the streams of our own replicas, whose every choice has `token_ids`."""

    def __init__(self) -> None:
        self._events: bytearray | None = bytearray()

    def add(self, events: bytes) -> None:
        if self._events is not None:
            self._events += events
            if len(self._events) > MAX_BYTES:
                self._events = None

    def read(self) -> tuple[Resume, bool] | None:
        """Where the answer stands, and whether it has had its usage. None if it cannot go on."""
        lines = (self._events or b"").split(b"\n")
        try:
            events = [_decoder.decode(line[5:]) for line in lines if line.startswith(b"data:")]
        except (ValueError, RecursionError):
            return None
        if not events:
            return None
        tokens = [token for event in events for each in event.choices for token in each.token_ids]
        return Resume(events[0].id, events[0].created, tokens), not events[-1].choices
