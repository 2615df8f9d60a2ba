"""The prefixes that have been asked for lately, whether or not any replica still holds them."""

import weakref
from collections.abc import Iterable
from typing import Generic, TypeVar

from warmroute_gateway.routing.history import prefix_length
from warmroute_gateway.routing.target import Target

STRIDE = 8
"""Only every so many keys are kept."""

_V = TypeVar("_V")


class Lately(Generic[_V]):
    """A map in two generations, so that forgetting costs nothing for each entry."""

    def __init__(self) -> None:
        self._recent: dict[int, _V] = {}
        self._older: dict[int, _V] = {}

    def has(self, key: int) -> bool:
        return key in self._recent or key in self._older

    def get(self, key: int) -> _V | None:
        return self._recent.get(key) or self._older.get(key)

    def put(self, keys: Iterable[int], value: _V, max_entries: int) -> None:
        self._recent.update(dict.fromkeys(keys, value))
        if 2 * len(self._recent) > max_entries:
            self._older, self._recent = self._recent, {}


class Visit:
    """Where one prompt went."""

    __slots__ = ("_losses", "_target", "reach_tokens")

    def __init__(self, reach_tokens: int) -> None:
        self.reach_tokens = reach_tokens
        """How much of it some replica has been given to compute, for this request or an earlier."""
        self._target: weakref.ref[Target] | None = None
        self._losses = 0

    def went_to(self, target: Target, tokens: int) -> None:
        self._target, self._losses = weakref.ref(target), target.index.losses
        self.reach_tokens = tokens

    @property
    def is_lost(self) -> bool:
        """Whether that replica has since gone, left service, restarted or been reset."""
        if self._target is None:
            return False
        target = self._target()
        return not (target and target.healthy and target.index.losses == self._losses)


class Ghost:
    def __init__(self) -> None:
        self._visits: Lately[Visit] = Lately()

    def match(self, keys: list[int]) -> tuple[int, Visit | None]:
        """How many of a prompt's leading blocks have been seen, and their latest visit."""
        sample = keys[STRIDE - 1 :: STRIDE]
        seen = prefix_length(sample, self._visits.has)
        return seen * STRIDE, self._visits.get(sample[seen - 1]) if seen else None

    def remember(self, keys: list[int], visit: Visit, max_blocks: int) -> None:
        self._visits.put(keys[STRIDE - 1 :: STRIDE], visit, max_blocks // STRIDE)
