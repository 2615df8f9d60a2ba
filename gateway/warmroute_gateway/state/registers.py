"""Named values that any gateway may set, and the last to be set wins: drains and adapters.

Each gateway has a whole copy. So a change made while the store is down spreads later, and a store
that comes back empty is filled again.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

_DELETION_KEPT_MS = 24 * 3600 * 1000


class _StampedValue(NamedTuple):
    stamp_ms: int
    value: Any
    """None once it has been deleted."""


class Registers:
    def __init__(self, on_news: Callable[[str, Any], None]) -> None:
        """`on_news` gets each name and value that another gateway has set."""
        self._on_news = on_news
        self._entries: dict[str, _StampedValue] = {}
        self._unsent: set[str] = set()

    @property
    def are_sent(self) -> bool:
        return not self._unsent

    def get(self, name: str) -> Any:
        return self._entries[name].value if name in self._entries else None

    def set(self, name: str, value: Any) -> None:
        """It wins over what it replaces, whatever the clocks say."""
        replaced_ms = self._entries[name].stamp_ms if name in self._entries else 0
        self._entries[name] = _StampedValue(
            max(_now_ms(), replaced_ms + 1), msgspec.to_builtins(value)
        )
        self._unsent.add(name)

    def unsent(self) -> dict[str, str]:
        return {name: msgspec.json.encode(self._entries[name]).decode() for name in self._unsent}

    def merge(self, stored: dict[str, bytes]) -> None:
        """Take in all that the store has, and note what it lacks."""
        theirs = {
            name: msgspec.json.decode(each, type=_StampedValue) for name, each in stored.items()
        }
        ours, self._unsent = self._entries, set()
        for name, entry in theirs.items():
            if name not in ours or (entry != ours[name] and entry.stamp_ms >= ours[name].stamp_ms):
                ours[name] = entry
                self._on_news(name, entry.value)
        for name, entry in list(ours.items()):
            if entry.value is None and entry.stamp_ms < forget_before_ms():
                del ours[name]
            elif entry != theirs.get(name):
                self._unsent.add(name)


def forget_before_ms() -> int:
    """A deletion is kept for a while, or a gateway that had missed it would undo it."""
    return _now_ms() - _DELETION_KEPT_MS


def _now_ms() -> int:
    return int(1000 * time.time())
