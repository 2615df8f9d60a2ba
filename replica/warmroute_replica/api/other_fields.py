"""What becomes of the fields that the replica does not act on.

One that OpenAI, Anthropic or vLLM defines, and that would change the answer, is refused by name.
Any other is ignored, as vLLM does, since clients add their own and APIs gain new ones.
"""

import difflib
import json
import logging
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 200
_MAX_NAME_CHARS = 100

Unsupported = Mapping[str, tuple[Any, ...]]
"""Features that the replica lacks, each with the values besides null that ask nothing of it."""


@dataclass(frozen=True, slots=True)
class KnownFields:
    """The names that one kind of object in a request can have."""

    accepted: frozenset[str]
    """Acted on, or known not to change the answer."""
    unsupported: Unsupported = field(default_factory=dict)
    inner: Mapping[str, "KnownFields"] = field(default_factory=dict)
    """For those that hold an object, or a list of them."""


class FieldChecker:
    """Refuses unsupported fields, and logs each unknown name once. Any thread may use it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def check(self, given: Json, known: KnownFields, path: str = "") -> None:
        for name, value in given.items():
            if value is None:
                continue
            if name in known.inner:
                for place, each in _objects_in(value):
                    self.check(each, known.inner[name], f"{path}{name}{place}.")
            elif name in known.unsupported:
                if value not in (neutral := known.unsupported[name]):
                    raise _refusal(path + name, neutral)
            elif name not in known.accepted and len(self._logged) < MAX_LOGGED_NAMES:
                self._log_once(name[:_MAX_NAME_CHARS], known, path)

    def _log_once(self, name: str, known: KnownFields, path: str) -> None:
        with self._lock:
            if name in self._logged or len(self._logged) >= MAX_LOGGED_NAMES:
                return
            self._logged.add(name)
            is_last = len(self._logged) == MAX_LOGGED_NAMES
        similar = difflib.get_close_matches(name, known.accepted, n=1, cutoff=0.8)
        log.warning(
            "Ignoring the unknown field %s%s.%s%s",
            quote(name),
            f" in `{path.removesuffix('.')}`" if path else "",
            f" Was `{similar[0]}` meant?" if similar else "",
            " No further names will be logged." if is_last else "",
        )


def _objects_in(value: object) -> Iterator[tuple[str, Json]]:
    """Anything else is left for the reader of that field to refuse."""
    if isinstance(value, dict):
        yield "", value
    elif isinstance(value, list):
        yield from ((f"[{at}]", each) for at, each in enumerate(value) if isinstance(each, dict))


def _refusal(path: str, neutral: tuple[Any, ...]) -> ApiError:
    others = "".join(f", or send {json.dumps(each)}" for each in neutral)
    return ApiError(f"This replica does not support `{path}`. Leave it out{others}.", path)
