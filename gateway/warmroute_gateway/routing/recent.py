"""The prefixes that have been asked for lately, whether or not any replica still holds them."""

import weakref
from collections.abc import Iterable
from typing import Generic, TypeVar

from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.radix_tree import prefix_length

STRIDE = 8
"""Only every so many keys are kept."""

_V = TypeVar("_V")


class GenerationalMap(Generic[_V]):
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


class Placement:
    """Where one prompt went."""

    __slots__ = ("_endpoint", "_losses", "reach_tokens")

    def __init__(self, reach_tokens: int) -> None:
        self.reach_tokens = reach_tokens
        """How much of it some replica has been given to compute, for this request or an earlier."""
        self._endpoint: weakref.ref[Endpoint] | None = None
        self._losses = 0

    def went_to(self, endpoint: Endpoint, tokens: int) -> None:
        self._endpoint, self._losses = weakref.ref(endpoint), endpoint.index.losses
        self.reach_tokens = tokens

    @property
    def is_lost(self) -> bool:
        """Whether that replica has since gone, left service, restarted or been reset."""
        if self._endpoint is None:
            return False
        endpoint = self._endpoint()
        return not (endpoint and endpoint.healthy and endpoint.index.losses == self._losses)


class RecentPrefixes:
    def __init__(self) -> None:
        self._placements: GenerationalMap[Placement] = GenerationalMap()

    def match(self, keys: list[int]) -> tuple[int, Placement | None]:
        """How many of a prompt's leading blocks have been seen, and their latest placement."""
        sample = keys[STRIDE - 1 :: STRIDE]
        seen = prefix_length(sample, self._placements.has)
        return seen * STRIDE, self._placements.get(sample[seen - 1]) if seen else None

    def remember(self, keys: list[int], placement: Placement, max_blocks: int) -> None:
        self._placements.put(keys[STRIDE - 1 :: STRIDE], placement, max_blocks // STRIDE)
